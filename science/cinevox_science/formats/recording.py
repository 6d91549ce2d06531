"""fMRI time series, read in chunks of a (volume_count, voxel_count) matrix."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.cifti2.cifti2_axes import SeriesAxis

from cinevox_science.arrays import BLOCK_ELEMENT_COUNT, Array
from cinevox_science.errors import InputError
from cinevox_science.formats import brain_files, surfaces
from cinevox_science.formats.containers import MatrixSource, is_container, open_container
from cinevox_science.formats.hemispheres import assign_hemispheres, parse_hemisphere
from cinevox_science.formats.limits import MAX_GRID_VOXEL_COUNT, Limits
from cinevox_science.formats.mgh import MghFile, is_mgh, open_mgh
from cinevox_science.formats.number_tables import read_number_table
from cinevox_science.formats.sidecar import Sidecar, resolve_repetition_time
from cinevox_science.formats.unsupported import reject_unsupported_format
from cinevox_science.geometry.orientation import reorient_space
from cinevox_science.geometry.space import Space

ChunkReader = Callable[[slice], Array]


@dataclass(frozen=True)
class ReadOptions:
    """Options of `open_recording`.

    Attributes:
        tr: Repetition time in seconds; overrides the header and `sidecar`.
        mask: A NIfTI or MGH volume whose nonzero voxels are read.
        right: The right hemisphere of a surface recording.
        variable: The array to read from an .npz, HDF5 or MAT file.
        time_axis: 0 or 1, for arrays and tables.
        matches_stimulus: Whether a run of (volume_count, tr) is as long as its stimulus.
        temporary_directory: The parent of the temporary directory for decompressed files.
        filename, right_filename: The original file names. They determine the hemisphere of a
            surface file that does not declare it.
    """

    tr: float | None = None
    sidecar: Sidecar = field(default_factory=Sidecar)
    mask: Path | None = None
    right: Path | None = None
    variable: str | None = None
    time_axis: int | None = None
    matches_stimulus: Callable[[int, float], bool] | None = None
    limits: Limits = field(default_factory=Limits)
    temporary_directory: Path | None = None
    filename: str = ""
    right_filename: str = ""


@dataclass(frozen=True)
class TimeSeries:
    """An open recording; `tr` is in seconds. `read_chunk` takes a slice along `chunk_axis` (0 for
    volumes, 1 for voxels) and returns (volume_count, voxel_count). `chunk_axis` is the file's
    slowest-varying axis, so that the file is read once. `header_start` is the header's time of the
    first volume, and its unit."""

    volume_count: int
    tr: float
    space: Space
    read_chunk: ChunkReader
    notes: list[str] = field(default_factory=list)
    chunk_axis: int = 0
    variable: str | None = None
    header_start: tuple[float, str] = (0.0, "sec")

    def iter_chunks(self) -> Iterator[Array]:
        """Yield consecutive float32 chunks (volume_count, voxel_count) along `chunk_axis`."""
        voxel_count = len(self.space.positions)
        # A volume is read in full before it is masked.
        volume_size = math.prod(self.space.shape) if self.space.kind == "volume" else voxel_count
        step = max(
            1, BLOCK_ELEMENT_COUNT // (self.volume_count if self.chunk_axis else volume_size)
        )
        for start in range(0, voxel_count if self.chunk_axis else self.volume_count, step):
            with np.errstate(over="ignore"):
                yield np.asarray(self.read_chunk(slice(start, start + step)), np.float32)


@contextmanager
def open_recording(path: Path, options: ReadOptions) -> Iterator[TimeSeries]:
    """Open a recording in any supported format, detected from its content."""
    if path.stat().st_size == 0:
        raise InputError("The file is empty.")
    with ExitStack() as stack:
        if surfaces.is_gifti(path):
            series = _load_gifti(path, options)
        elif is_mgh(path):
            series = _load_mgh(stack.enter_context(open_mgh(path, "recording")), options, stack)
        elif options.right:
            raise InputError("`right` requires a GIFTI or surface MGH `file`.")
        elif brain_files.is_nifti(path):
            image = stack.enter_context(brain_files.open_nifti(path, "recording"))
            axes = surfaces.get_cifti_axes(image)
            series = _load_cifti(image, axes, options) if axes else _load_nifti(image, options)
        else:
            series = _load_matrix(_open_matrix_source(path, options, stack), options)
        kind = series.space.kind
        if options.mask and kind != "volume":
            raise InputError(f"`mask` requires a NIfTI or MGH volume; got {kind} data.")
        if options.variable and not series.variable:
            raise InputError(f"`variable`={options.variable!r} requires an .npz, HDF5 or MAT file.")
        if options.time_axis is not None and kind != "array":
            raise InputError(f"`time_axis` requires an array or a table; got {kind} data.")
        options.limits.check_size(series.volume_count, len(series.space.positions))
        yield series


def _open_matrix_source(path: Path, options: ReadOptions, stack: ExitStack) -> MatrixSource:
    if brain_files.is_npy(path):
        array = brain_files.open_npy(path, "recording")
        if array.ndim != 2 or array.size == 0:
            raise InputError(f"The array has shape {array.shape}; expected (volumes, voxels).")
        return MatrixSource.from_array(array)
    reject_unsupported_format(path, options.filename, "recording")
    directory = Path(stack.enter_context(TemporaryDirectory(dir=options.temporary_directory)))
    if not is_container(path):
        return read_number_table(path, options.limits, directory)
    return stack.enter_context(open_container(path, options.variable, options.limits, directory))


def _load_matrix(source: MatrixSource, options: ReadOptions) -> TimeSeries:
    options.limits.check_matrix_size(*source.shape)
    tr, notes = resolve_repetition_time(options.tr, options.sidecar)
    time_axis, axis_notes = _find_time_axis(source, tr, options)
    stored_time_axis = time_axis ^ source.is_transposed

    def read_chunk(span: slice) -> Array:
        chunk: Array = source.values[:, span] if source.contiguous_axis else source.values[span]
        return chunk.T if stored_time_axis else chunk

    volume_count, voxel_count = source.shape[time_axis], source.shape[1 - time_axis]
    space = Space.from_voxel_count(voxel_count, [] if time_axis else source.column_names)
    notes += source.notes + axis_notes
    chunk_axis = source.contiguous_axis ^ stored_time_axis
    return TimeSeries(volume_count, tr, space, read_chunk, notes, chunk_axis, source.variable)


def _find_time_axis(source: MatrixSource, tr: float, options: ReadOptions) -> tuple[int, list[str]]:
    """Return the time axis, and a note if it was assumed or inferred from the stimulus."""
    shape = source.shape
    axis = source.time_axis if options.time_axis is None else options.time_axis
    if source.time_axis not in (None, axis):
        raise InputError(f"`time_axis` is {axis}, but {source.axis_evidence}.")
    if axis is not None:
        return axis, []
    if options.matches_stimulus is None:
        return 0, [f"With no video to check against, {shape} was read as (volumes, voxels)."]
    has_matching_rows, has_matching_columns = (options.matches_stimulus(size, tr) for size in shape)
    if not has_matching_columns:
        return 0, []
    if has_matching_rows:
        raise InputError(f"Both axes of shape {shape} match the video. Send `time_axis`, 0 or 1.")
    if source.axis_evidence:
        raise InputError(
            f"The table's {shape[0]:,} rows do not match the video at a TR of {tr:g} s. Its "
            f"{shape[1]:,} columns would, but {source.axis_evidence}. Check `tr` and the "
            "video; if every column is a volume, send `time_axis` 1."
        )
    return 1, [f"Only the second axis of {shape} matches the video, so it was read as time."]


def _load_nifti(image: nib.Nifti1Image, options: ReadOptions) -> TimeSeries:
    space, read_chunk = _open_masked_volumes(image, options)
    # str() undoes float32's rounding: 1.317 is stored as 1.3170000314.
    header_tr = float(str(np.float32(image.header["pixdim"][4]))), image.header.get_xyzt_units()[1]
    tr, notes = resolve_repetition_time(options.tr, options.sidecar, header_tr)
    start = float(str(np.float32(image.header["toffset"]))), header_tr[1]
    return TimeSeries(int(image.shape[3]), tr, space, read_chunk, notes, header_start=start)


def _load_mgh(mgh: MghFile, options: ReadOptions, stack: ExitStack) -> TimeSeries:
    if mgh.is_surface:
        return _load_surface_mgh(mgh, options, stack)
    if options.right:
        raise InputError(f"`right` requires surface data, but `file` has shape {mgh.image.shape}.")
    space, read_chunk = _open_masked_volumes(mgh.image, options)
    tr, notes = resolve_repetition_time(options.tr, options.sidecar, mgh.read_repetition_time())
    return TimeSeries(mgh.image.shape[3], tr, space, read_chunk, notes)


def _load_surface_mgh(mgh: MghFile, options: ReadOptions, stack: ExitStack) -> TimeSeries:
    files = [mgh]
    if options.right and is_mgh(options.right):
        files.append(stack.enter_context(open_mgh(options.right, "right hemisphere")))
    if options.right and (len(files) == 1 or not files[1].is_surface):
        raise InputError("`right` must be surface data in MGH format, like `file`.")
    sides, notes = _resolve_sides([None] * len(files), options)
    volume_count = _require_equal_lengths([_count_volumes(file.image) for file in files])
    vertex_counts = {side: file.vertex_count for side, file in zip(sides, files, strict=True)}
    options.limits.check_size(volume_count, sum(vertex_counts.values()))
    header_trs = [file.read_repetition_time() for file in files]
    if header_trs[0] != header_trs[-1] and options.tr is None:
        listing = " and ".join(f"{value:g} ms" for value, _ in header_trs)
        raise InputError(f"The hemispheres declare TRs of {listing}. Send `tr`, in seconds.")
    tr, tr_notes = resolve_repetition_time(options.tr, options.sidecar, header_trs[0])

    def read_chunk(volume_slice: slice) -> Array:
        return np.hstack([_read_flat_volumes(file.image, volume_slice) for file in files])

    space = Space.from_meshes(vertex_counts)
    return TimeSeries(volume_count, tr, space, read_chunk, notes + tr_notes)


def _resolve_sides(sides: list[str | None], options: ReadOptions) -> tuple[list[str], list[str]]:
    """Return the hemispheres, from the declared `sides` or else the file names, and notes."""
    pairs = zip(sides, (options.filename, options.right_filename), strict=False)
    return assign_hemispheres([side or parse_hemisphere(filename) for side, filename in pairs])


def _count_volumes(image: nib.Nifti1Image) -> int:
    if len(image.shape) != 4 or image.shape[3] < 2:
        raise InputError(f"The image is not a time series of volumes; its shape is {image.shape}.")
    return int(image.shape[3])


def _require_equal_lengths(volume_counts: list[int]) -> int:
    if len(set(volume_counts)) > 1:
        raise InputError(f"The hemispheres must have equal volume counts; got {volume_counts}.")
    return volume_counts[0]


def _open_masked_volumes(image: nib.Nifti1Image, options: ReadOptions) -> tuple[Space, ChunkReader]:
    """Return the masked space of a 4-D image, checked against the limits, and its reader."""
    volume_count = _count_volumes(image)
    space = brain_files.build_full_grid_space(image, MAX_GRID_VOXEL_COUNT)
    if options.mask:
        space = replace(space, positions=_read_mask_positions(options.mask, space))
    options.limits.check_size(volume_count, len(space.positions))
    file_indices = space.fortran_indices
    return space, lambda volume_slice: _read_flat_volumes(image, volume_slice).take(file_indices, 1)


def _read_flat_volumes(image: nib.Nifti1Image, volume_slice: slice) -> Array:
    """Return (volume_count, voxel_count), with voxels in the file's Fortran order."""
    volumes: Array = image.dataobj[..., volume_slice].T
    return volumes.reshape(len(volumes), -1)


def _read_mask_positions(path: Path, space: Space) -> Array:
    with ExitStack() as stack:
        if is_mgh(path):
            image = stack.enter_context(open_mgh(path, "mask")).image
        else:
            if not brain_files.is_nifti(path):
                reject_unsupported_format(path, "", "mask")
            image = stack.enter_context(brain_files.open_nifti(path, "mask"))
        grid = brain_files.build_full_grid_space(image, MAX_GRID_VOXEL_COUNT)
        positions = np.flatnonzero(np.nan_to_num(brain_files.read_single_volume(image, "mask")))
    mask_space = reorient_space(replace(grid, positions=positions), space, "mask")
    if not positions.size:
        raise InputError("`mask` selects no voxel: all its values are 0 or NaN.")
    return np.sort(mask_space.positions)


def _load_cifti(image: nib.Nifti1Image, axes: tuple[Any, Any], options: ReadOptions) -> TimeSeries:
    time_axis, voxel_axis = axes
    if not isinstance(time_axis, SeriesAxis):
        raise InputError("The CIFTI file is not a time series; expected a dtseries or ptseries.")
    header_tr = float(time_axis.step), time_axis.unit.lower()
    tr, notes = resolve_repetition_time(options.tr, options.sidecar, header_tr)
    space, data = surfaces.convert_axis_to_space(voxel_axis), image.dataobj
    series = TimeSeries(len(time_axis), tr, space, lambda span: data[0, 0, 0, 0, :, span], notes, 1)
    return replace(series, header_start=(float(time_axis.start), header_tr[1]))


def _load_gifti(path: Path, options: ReadOptions) -> TimeSeries:
    if options.right and not surfaces.is_gifti(options.right):
        raise InputError("`right` must be a GIFTI file, like `file`.")
    files = [surfaces.read_gifti(file_path) for file_path in (path, options.right) if file_path]
    sides, notes = _resolve_sides([side for _, side in files], options)
    volumes_by_side = {}
    for side, (image, _) in zip(sides, files, strict=True):
        arrays = [array.data for array in image.darrays]
        shapes = sorted({array.shape for array in arrays})
        if len(shapes) > 1 or (len(arrays) > 1) == (len(shapes[0]) > 1):
            raise InputError(f"The GIFTI file is not a time series; its arrays are {shapes}.")
        volumes_by_side[side] = arrays if len(arrays) > 1 else list(arrays[0].T)
    volume_count = _require_equal_lengths(list(map(len, volumes_by_side.values())))
    tr, tr_notes = resolve_repetition_time(options.tr, options.sidecar)
    space = Space.from_meshes({side: len(volumes[0]) for side, volumes in volumes_by_side.items()})

    def read_chunk(volume_slice: slice) -> Array:
        return np.hstack([volumes[volume_slice] for volumes in volumes_by_side.values()])

    return TimeSeries(volume_count, tr, space, read_chunk, notes + tr_notes)
