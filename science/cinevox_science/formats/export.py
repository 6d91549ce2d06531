"""Streaming encoders that write arrays with a voxel axis in the recording's geometry."""

import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
import orjson
from nibabel.cifti2.cifti2 import Cifti2Header
from nibabel.cifti2.cifti2_axes import ScalarAxis, SeriesAxis
from nibabel.cifti2.parse_cifti2 import Cifti2Extension
from nibabel.gifti.gifti import GiftiDataArray, GiftiMetaData

from cinevox_science.arrays import Array, Matrix, iter_column_blocks
from cinevox_science.formats.surfaces import HEMISPHERES, convert_space_to_axis
from cinevox_science.formats.tables import encode_csv_line
from cinevox_science.geometry.space import Space, encode_positions, gather_by_position

_NIFTI1_MAX_SIZE = 32767
# (has parcels, is a time series) -> (file suffix, NIfTI intent code, intent name).
_CIFTI_KINDS = {
    (False, False): ("dscalar", 3006, "ConnDenseScalar"),
    (False, True): ("dtseries", 3002, "ConnDenseSeries"),
    (True, False): ("pscalar", 3008, "ConnParcelScalr"),
    (True, True): ("ptseries", 3004, "ConnParcelSries"),
}


@dataclass(frozen=True)
class RowAxis:
    """An array's first axis: time points `step` seconds apart from `start` seconds or, if `step`
    is None, maps called `names`. A single map has one name. If `is_irregular`, `names` are the true
    times, and `start` and `step` only serve the formats that require a regular axis."""

    names: Sequence[str]
    step: float | None = None
    start: float = 0.0
    is_irregular: bool = False

    @classmethod
    def from_time_step(cls, row_count: int, step: float, start: float = 0.0) -> "RowAxis":
        return cls([f"{start + index * step:.10g}" for index in range(row_count)], step, start)

    @classmethod
    def concatenate_times(cls, axes: Sequence["RowAxis"]) -> "RowAxis":
        """Join the time axes of consecutive runs. `step` is None unless they all have the same."""
        first, names = axes[0], [name for axis in axes for name in axis.names]
        step = first.step if all(axis.step == first.step for axis in axes) else None
        is_regular = step and names == cls.from_time_step(len(names), step, first.start).names
        return cls(names, step, first.start if step else 0.0, not is_regular)


def get_cifti_suffix(space: Space, rows: RowAxis) -> str:
    return f".{_CIFTI_KINDS[space.kind == 'parcels', bool(rows.step)][0]}.nii"


def encode_cifti(values: Matrix, space: Space, rows: RowAxis) -> Iterator[bytes]:
    """Encode `values`, of shape (row_count, voxel_count), as float32 CIFTI."""
    row_count, voxel_count = len(rows.names), len(space.positions)
    axis = SeriesAxis(rows.start, rows.step, row_count) if rows.step else ScalarAxis(rows.names)
    header = nib.Nifti2Header()
    header.set_data_shape((1, 1, 1, 1, row_count, voxel_count))
    _, intent_code, intent_name = _CIFTI_KINDS[space.kind == "parcels", bool(rows.step)]
    header.set_intent(intent_code, name=intent_name)
    cifti_header = Cifti2Header.from_axes((axis, convert_space_to_axis(space)))
    header.extensions.append(Cifti2Extension.from_bytes(cifti_header.to_xml()))
    yield _encode_header(header)
    for voxel_slice in iter_column_blocks(voxel_count, 4 * row_count):
        yield values[:, voxel_slice].astype(np.float32).tobytes("F")


def encode_gzipped_nifti(volumes: Iterable[Array], space: Space, rows: RowAxis) -> Iterator[bytes]:
    """Encode `volumes`, each of shape (voxel_count,), as float32 NIfTI; NaN outside the mask."""
    shape = (*space.shape, len(rows.names)) if len(rows.names) != 1 or rows.step else space.shape
    header: Any = nib.Nifti1Header() if max(shape) <= _NIFTI1_MAX_SIZE else nib.Nifti2Header()
    header.set_data_shape(shape)
    header.set_sform(space.affine, space.affine_code)
    # The qform cannot represent shear. It sets the voxel sizes, and some programs read only it.
    header.set_qform(space.affine, space.affine_code)
    header.set_xyzt_units("mm", "sec" if rows.step else "unknown")
    header["pixdim"][4], header["toffset"] = rows.step or 1, rows.start
    compressor = zlib.compressobj(1, wbits=31)
    yield compressor.compress(_encode_header(header))
    grid, file_indices = np.full(np.prod(space.shape), np.nan, np.float32), space.fortran_indices
    for volume in volumes:
        grid[file_indices] = volume
        yield compressor.compress(grid.data)
    yield compressor.flush()


def encode_gifti(
    volumes: Iterable[Array], space: Space, rows: RowAxis, side: str
) -> Iterator[bytes]:
    """Encode `volumes`, each of shape (voxel_count,), on the whole mesh of the hemisphere `side`.
    Vertices outside `space` are NaN."""
    mesh = encode_positions(side, np.arange(space.vertices[side]))
    voxel_indices = gather_by_position(mesh, space.positions, np.arange(len(space.positions)), -1)
    (gifti_name,) = (name for name, structure in HEMISPHERES.items() if structure == side)
    timing = {"TimeStep": f"{rows.step:g}"} if rows.step else {}
    intent = "NIFTI_INTENT_TIME_SERIES" if rows.step else "NIFTI_INTENT_NONE"
    yield b'<?xml version="1.0" encoding="UTF-8"?>\n'
    yield b'<GIFTI Version="1.0" NumberOfDataArrays="%d">' % len(rows.names)
    yield GiftiMetaData(AnatomicalStructurePrimary=gifti_name, **timing).to_xml()
    for name, volume in zip(rows.names, volumes, strict=True):
        values = np.where(voxel_indices >= 0, volume[voxel_indices], np.nan).astype(np.float32)
        yield GiftiDataArray(values, intent, meta=GiftiMetaData(Name=name, **timing)).to_xml()
    yield b"</GIFTI>"


def encode_map_csv(values: Array, space: Space, name: str) -> Iterator[bytes]:
    """Encode `values`, of shape (voxel_count,), as one line per voxel with its coordinates."""
    columns = {"voxel": np.arange(len(values)), **_build_coordinate_columns(space), name: values}
    yield encode_csv_line(columns)
    for voxel_slice in iter_column_blocks(len(values), 4096):
        block = (column[voxel_slice] for column in columns.values())
        yield b"".join(map(encode_csv_line, zip(*block, strict=True)))


def encode_rows_csv(
    volumes: Iterable[Array], rows: RowAxis, voxels: Iterable[object]
) -> Iterator[bytes]:
    """Encode `volumes`, each of shape (voxel_count,), as one line each. `voxels` contains the
    column names."""
    yield encode_csv_line(["time" if rows.step or rows.is_irregular else "row", *voxels])
    for name, volume in zip(rows.names, volumes, strict=True):
        # orjson writes the shortest exact decimals, many times faster than string formatting.
        cells = orjson.dumps(np.ascontiguousarray(volume), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        yield b"%s,%s\r\n" % (encode_csv_line([name]).rstrip(), cells.replace(b"null", b"NaN"))


def get_voxel_names(space: Space) -> Sequence[object]:
    """Return the parcel names or, for other spaces, the voxel indices."""
    if space.parcels is None:
        return range(len(space.positions))
    return list(convert_space_to_axis(space).name)


def _build_coordinate_columns(space: Space) -> dict[str, Array]:
    if space.kind == "volume":
        return dict(zip("ijk", np.unravel_index(space.positions, space.shape), strict=True))
    if space.kind == "array":
        return {}
    axis = convert_space_to_axis(space)
    if space.kind == "parcels":
        return {"parcel": axis.name}
    # CIFTI uses -1 for an index that does not apply; its CSV cell is empty.
    indices = np.vstack([axis.vertex, axis.voxel.T])
    cells = np.where(indices < 0, np.array(None), indices)
    names = ("vertex", *"ijk") if space.shape else ("vertex",)
    return {"structure": space.structures, **dict(zip(names, cells, strict=False))}


def _encode_header(header: nib.Nifti1Header) -> bytes:
    header.set_data_dtype(np.float32)
    header.write_to(buffer := io.BytesIO())
    return buffer.getvalue().ljust(header.get_data_offset(), b"\0")
