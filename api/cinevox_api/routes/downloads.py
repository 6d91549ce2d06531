"""A result's arrays and region table as files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from cinevox_api.download_names import build_filename, sanitize_download_name
from cinevox_api.reporting.formatting import flatten_dict
from cinevox_api.resources import BackendDep, load_result
from cinevox_api.routes.figures import PngResponse, get_figure, load_space
from cinevox_science.arrays import Array, Matrix, iter_column_blocks
from cinevox_science.figures import series
from cinevox_science.formats import export
from cinevox_science.formats.export import RowAxis
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.formats.tables import encode_csv_line
from cinevox_science.geometry.space import LEFT, RIGHT, Space
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.errors import NotFoundError, RequestError
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.schemas.axes import ArrayAxes
from cinevox_services.schemas.base import Json, RequestModel
from cinevox_services.storage.arrays import StoredArray, build_npy_header

router = APIRouter(tags=["results"])

Hemisphere = Annotated[Literal["left", "right"] | None, Query(description="For GIFTI files.")]
HEMISPHERE_STRUCTURES = {"left": LEFT, "right": RIGHT}
_TIME_SERIES_NAMES = ("prediction", "measured")
_BLOCK_VALUE_COUNT = 2**22
_LOCAL_VERIFICATION_BYTES = 2**32
_S3_VERIFICATION_BYTES = 2**28
_RANGE_VERIFICATION_BYTES = 2**23

type _Chunks = Iterator[bytes | memoryview]
type _NamedFile = tuple[_Chunks, str]


class DownloadResponse(StreamingResponse):
    media_type = "application/octet-stream"


class ArrayQuery(RequestModel):
    format: Literal["npy", "native", "gifti", "csv", "png"] = "npy"
    hemisphere: Hemisphere = None
    voxel: int | None = Query(None, ge=0, description="Only this index of the last axis.")
    row: int | None = Query(None, ge=0, description="Only this index of the first axis, as npy.")
    run: int | None = Query(
        None, ge=0, description="Only the volumes of this entry of an evaluation's `runs`."
    )


class IndexQuery(RequestModel):
    format: Literal["native", "gifti"] = "native"
    hemisphere: Hemisphere = None


type _Query = ArrayQuery | IndexQuery


@dataclass(frozen=True)
class _RowRange:
    """The rows `start_index` to `stop_index` of a stored matrix."""

    array: StoredArray
    start_index: int
    stop_index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stop_index - self.start_index, self.array.shape[-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def __getitem__(self, index: tuple[slice, slice], /) -> Array:
        return self.array[self.start_index : self.stop_index, index[1]][index[0]]


type _Source = StoredArray | _RowRange


def list_download_formats(details: Json, name: str = "") -> list[str]:
    """Return the formats of the array `name`, by default those of the result's own voxels."""
    if (geometry := ArrayAxes.from_details(details, name).geometry) is None:
        return ["npy", "csv"]
    has_cortex, has_figure = bool(list_hemispheres(geometry)), "geometry" in details
    return ["npy", "native", *["gifti"] * has_cortex, "csv", *["png"] * has_figure]


def list_hemispheres(geometry: Json | None) -> list[str]:
    structures = geometry["space"]["vertices"] if geometry else {}
    return [side for side, name in (("left", LEFT), ("right", RIGHT)) if name in structures]


@router.get(
    "/results/{id}/arrays/{name}",
    response_class=DownloadResponse,
    responses={200: {"content": {"image/png": {}, "text/csv": {}}}},
)
def get_array(
    backend: BackendDep, id: str, name: str, query: Annotated[ArrayQuery, Query()]
) -> Response:
    """One array of a result. Time is the first axis and voxels the last; NaN means no value."""
    result = load_result(backend, id)
    if name not in result.arrays:
        names = ", ".join(result.arrays) or "none"
        raise NotFoundError(f"{id} has no array {name!r}; it has {names}.")
    _check_format(result, query, name)
    stored_array = backend.open_array(result.arrays[name])
    array: _Source = stored_array
    rows, stem = build_row_axis(result, name), name
    if query.run is not None:
        array, rows = _select_run(result, name, stored_array, query.run)
        stem = f"{name}-run-{query.run}"
    if query.format == "png" and query.row is None:
        response = _plot_array(backend, result, array, rows, name, query.voxel)
        stem += "" if query.voxel is None else f"-{query.voxel}"
        filename = build_filename(result, f"{stem}.png")
        response.headers["Content-Disposition"] = f'inline; filename="{filename}"'
        return response
    if query.row is not None:
        content, filename = _encode_row(array, stem, query.row, query)
    elif query.voxel is not None:
        content, filename = _encode_voxel(array, rows, stem, query.voxel, query.format)
    else:
        verify_before_response(backend, [key for key, _ in stored_array.iter_tiles()])
        axes = ArrayAxes.from_details(result.details, name)
        content, filename = _encode_array(backend, axes, array, rows, stem, query)
    return build_download_response(content, build_filename(result, filename))


def _encode_array(
    backend: Backend, axes: ArrayAxes, array: _Source, rows: RowAxis, name: str, query: ArrayQuery
) -> _NamedFile:
    space = load_space(backend, axes.geometry) if axes.geometry and query.format != "npy" else None
    if query.format == "csv":
        space = space or Space.from_voxel_count(array.shape[-1])
        if isinstance(array, StoredArray) and len(array.shape) == 1:
            return export.encode_map_csv(array.load(), space, name), f"{name}.csv"
        voxel_names = axes.columns or export.get_voxel_names(space)
        return export.encode_rows_csv(_iter_rows(backend, array), rows, voxel_names), f"{name}.csv"
    if space is not None and space.kind != "array":
        return _encode_brain_file(backend, array, space, rows, name, query)
    dtype = get_download_dtype(array.dtype)
    if isinstance(array, StoredArray):
        return array.iter_npy_chunks(dtype), f"{name}.npy"
    blocks = iter_column_blocks(array.shape[1], 4 * array.shape[0])
    chunks = (array[:, block].astype(dtype).tobytes("F") for block in blocks)
    return chain([build_npy_header(array.shape, dtype)], chunks), f"{name}.npy"


@router.get("/results/{id}/voxels", response_class=DownloadResponse)
def get_voxel_indices(
    backend: BackendDep, id: str, query: Annotated[IndexQuery, Query()]
) -> Response:
    """A map in which each voxel's value is its index on the arrays' last axis."""
    result = load_result(backend, id)
    space = _load_optional_space(backend, result)
    if space is None or space.kind == "array":
        raise RequestError(f"{id} has no geometry.")
    _check_format(result, query)
    indices, rows = np.arange(len(space.positions))[None], RowAxis(["voxel"])
    content, filename = _encode_brain_file(backend, indices, space, rows, "voxels", query)
    return build_download_response(content, build_filename(result, filename))


@router.get(
    "/results/{id}/regions",
    response_class=DownloadResponse,
    responses={200: {"content": {"text/csv": {}}}},
)
def get_region_table(backend: BackendDep, id: str) -> Response:
    """A result's `regions` as CSV."""
    result = load_result(backend, id)
    if not result.regions:
        raise NotFoundError(f"{id} has no region table. Send the analysis with an `atlas`.")
    subject = {"subject": result.summary["subject"]} if result.summary.get("subject") else {}
    rows = [subject | dict(flatten_dict(row)) for row in result.regions]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [encode_csv_line(map(row.get, columns)) for row in rows]
    content = iter([encode_csv_line(columns), *lines])
    return build_download_response(content, build_filename(result, "regions.csv"))


def verify_before_response(
    backend: Backend, keys: Sequence[str], byte_range: tuple[int, int] | None = None
) -> None:
    """Raise `CorruptedObjectError` while the response's status can still report it.

    The bytes verified here are limited, to bound the latency. Corruption beyond the limit aborts
    the connection before the affected block is sent.
    """
    limit = _LOCAL_VERIFICATION_BYTES if backend.store.directory else _S3_VERIFICATION_BYTES
    remaining_bytes = _RANGE_VERIFICATION_BYTES if byte_range else limit
    for chunk in chain.from_iterable(backend.store.stream_object(key, byte_range) for key in keys):
        remaining_bytes -= len(chunk)
        if remaining_bytes <= 0:
            return


def build_download_response(content: _Chunks, filename: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{sanitize_download_name(filename)}"'}
    media_type = "text/csv; charset=utf-8" if filename.endswith(".csv") else None
    return DownloadResponse(content, headers=headers, media_type=media_type)


def get_download_dtype(stored_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 for float16, since sums of float16 values overflow in client code."""
    return np.dtype(np.float32) if stored_dtype == np.float16 else stored_dtype


def get_summary_labels(summary: Json, name: str) -> list[str] | None:
    """Return the labels of the array `name`, if it has one row per layer or feature space."""
    if name == "layer_r":
        return summary.get("layers")
    is_per_space = name == "space_weights" or name.endswith(("_split", "_unique"))
    return summary.get("features") if is_per_space else None


def build_row_axis(result: Result, name: str) -> RowAxis:
    """Return the labels of the first axis of the array `name`: times in seconds, or names."""
    row_count, *other_sizes = result.arrays[name]["shape"]
    if not other_sizes:
        return RowAxis([name])
    if name in result.details.get("axes", {}):
        labels = ArrayAxes.from_details(result.details, name).rows
        return RowAxis(labels or [str(row_index) for row_index in range(row_count)])
    if name == "accumulation":
        return RowAxis.from_time_step(row_count, 1 / GATE_FRAME_RATE, 1 / GATE_FRAME_RATE)
    if labels := get_summary_labels(result.summary, name):
        return RowAxis(labels)
    if name == "tail":
        tr = result.summary["tr"]
        return RowAxis.from_time_step(row_count, tr, result.summary["volumes"] * tr)
    if run_axes := _list_run_axes(result, name):
        return RowAxis.concatenate_times(run_axes)
    return RowAxis([f"{name} {row_index}" for row_index in range(row_count)])


def _list_run_axes(result: Result, name: str) -> list[RowAxis]:
    """Return the times of each run of a time series, in seconds from its first recording's start.
    Other arrays have no runs."""
    runs = result.summary.get("runs", [result.summary]) if name in _TIME_SERIES_NAMES else []
    return [RowAxis.from_time_step(run["volumes"], run["tr"], run.get("start", 0)) for run in runs]


def _select_run(
    result: Result, name: str, array: StoredArray, run_index: int
) -> tuple[_RowRange, RowAxis]:
    run_axes = _list_run_axes(result, name)
    if run_index >= len(run_axes):
        raise RequestError(f"`run` is {run_index}, but {name} has {len(run_axes)} runs.")
    start_index = sum(len(axis.names) for axis in run_axes[:run_index])
    rows = run_axes[run_index]
    return _RowRange(array, start_index, start_index + len(rows.names)), rows


def _load_optional_space(backend: Backend, result: Result) -> Space | None:
    return load_space(backend, result.details["geometry"]) if "geometry" in result.details else None


def _check_format(result: Result, query: _Query, name: str = "") -> None:
    if query.format not in (formats := list_download_formats(result.details, name)):
        raise RequestError(f"`format` is {query.format}; {result.id} has {', '.join(formats)}.")
    if query.hemisphere and not (query.format in ("native", "gifti") and "gifti" in formats):
        raise RequestError(
            "`hemisphere` requires a surface result and the format gifti or native; got "
            f"format={query.format!r} for {result.id}, which has {', '.join(formats)}."
        )


def _plot_array(
    backend: Backend,
    result: Result,
    array: _Source,
    rows: RowAxis,
    name: str,
    voxel_index: int | None,
) -> Response:
    if voxel_index is not None:
        values = _read_column(array, name, voxel_index)[:, 0]
        return PngResponse(series.plot_series(values, rows, f"{name}, voxel {voxel_index}"))
    if len(array.shape) == 1:
        return get_figure(backend, result.id, name)
    return PngResponse(series.plot_carpet(array, rows, name))


def _read_column(array: _Source, name: str, voxel_index: int) -> Array:
    if voxel_index >= array.shape[-1]:
        raise RequestError(f"`voxel` is {voxel_index}, but {name} has only {array.shape[-1]}.")
    return array[:, voxel_index : voxel_index + 1].astype(get_download_dtype(array.dtype))


def _encode_row(array: _Source, name: str, row_index: int, query: ArrayQuery) -> _NamedFile:
    if query.format != "npy" or query.voxel is not None or len(array.shape) != 2:
        raise RequestError(
            "`row` requires a 2-D array, format='npy' and no `voxel`; got "
            f"shape={array.shape}, format={query.format!r}, voxel={query.voxel}."
        )
    (row_count, voxel_count), dtype = array.shape, get_download_dtype(array.dtype)
    if row_index >= row_count:
        raise RequestError(f"`row` is {row_index}, but {name} has only {row_count}.")
    blocks = iter_column_blocks(voxel_count, 4 * row_count)
    chunks = [array[row_index : row_index + 1, block].astype(dtype).tobytes() for block in blocks]
    return iter([build_npy_header((voxel_count,), dtype), *chunks]), f"{name}-row-{row_index}.npy"


def _encode_voxel(
    array: _Source, rows: RowAxis, name: str, voxel_index: int, format: str
) -> _NamedFile:
    column = _read_column(array, name, voxel_index)
    if format == "csv":
        return export.encode_rows_csv(column, rows, [voxel_index]), f"{name}-{voxel_index}.csv"
    if format != "npy":
        raise RequestError(f"`voxel` requires the format npy, csv or png; got {format}.")
    header = build_npy_header(array.shape[:-1], column.dtype)
    return iter([header, column.tobytes()]), f"{name}-{voxel_index}.npy"


def _encode_brain_file(
    backend: Backend, array: Matrix, space: Space, rows: RowAxis, name: str, query: _Query
) -> _NamedFile:
    volumes = _iter_rows(backend, array)
    if space.kind == "volume":
        return export.encode_gzipped_nifti(volumes, space, rows), f"{name}.nii.gz"
    sides = [side for side, cortex in HEMISPHERE_STRUCTURES.items() if cortex in space.vertices]
    is_single_gifti = space.format == "gifti" and len(sides) == 1
    if not (query.format == "gifti" or query.hemisphere or is_single_gifti):
        return export.encode_cifti(array, space, rows), name + export.get_cifti_suffix(space, rows)
    side = query.hemisphere or (sides[0] if len(sides) == 1 else None)
    if side is None or side not in sides:
        raise RequestError(f"GIFTI requires `hemisphere` to be {' or '.join(sides)}; got {side}.")
    content = export.encode_gifti(volumes, space, rows, HEMISPHERE_STRUCTURES[side])
    return content, f"{name}.{side[0].upper()}.func.gii"


def _iter_rows(backend: Backend, array: Matrix) -> Iterator[Array]:
    """Arrays are stored in column blocks, so a large one is transposed in a temporary file."""
    row_count, voxel_count = int(np.prod(array.shape[:-1])), array.shape[-1]
    if row_count * voxel_count <= _BLOCK_VALUE_COUNT:
        yield from array[:, :]
        return
    blocks = list(iter_column_blocks(voxel_count, 4 * row_count))
    with (
        create_temporary_directory(backend.settings) as directory,
        Path(directory, "rows").open("w+b") as file,
    ):
        for block in blocks:
            file.write(array[:, block].astype(np.float32).tobytes("C"))
        step = max(1, _BLOCK_VALUE_COUNT // voxel_count)
        for start_index in range(0, row_count, step):
            height, chunks = min(step, row_count - start_index), []
            for block in blocks:
                width = block.stop - block.start
                file.seek(4 * (block.start * row_count + start_index * width))
                chunks.append(np.frombuffer(file.read(4 * height * width), np.float32))
            yield from np.hstack([chunk.reshape(height, -1) for chunk in chunks])
