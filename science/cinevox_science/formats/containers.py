"""Files of named arrays: .npz, HDF5, and MAT v5 and v7.3."""

import math
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import scipy  # Its `io` submodule is slow to import, and loads on first access.
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from cinevox_science.errors import InputError
from cinevox_science.formats import brain_files
from cinevox_science.formats.brain_files import convert_parser_errors, has_file_signature
from cinevox_science.formats.limits import Limits, check_in_memory_size

_MAX_LISTED_COUNT = 20
# No supported compression exceeds this ratio. HDF5 can declare values that it never stored.
_MAX_COMPRESSION_RATIO = 2000
_NON_NUMERIC_MATLAB_CLASSES = ("char", "sparse", "function", "object", "opaque")


@dataclass(frozen=True)
class MatrixSource:
    """A 2-D array whose time axis may be undetermined.

    `values` is cheapest to read in slices along `contiguous_axis`. If `is_transposed`, the file
    stores the transpose of the user's array; `shape` and `time_axis` refer to the user's array.
    `axis_evidence` describes what determined `time_axis` or, if that is None, why axis 1 must not
    be inferred to be time.
    """

    values: Any
    contiguous_axis: int = 0
    is_transposed: bool = False
    time_axis: int | None = None
    axis_evidence: str = ""
    variable: str | None = None
    column_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_array(cls, array: Any) -> "MatrixSource":
        return cls(array, contiguous_axis=int(array.flags.f_contiguous))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[:: -1 if self.is_transposed else 1])


class _Variable(NamedTuple):
    shape: tuple[int, ...]
    open_source: Callable[[], MatrixSource]


def is_container(path: Path) -> bool:
    return has_file_signature(path, b"PK\x03\x04", b"MATLAB") or h5py.is_hdf5(path)


@contextmanager
def open_container(
    path: Path,
    variable_name: str | None,
    limits: Limits,
    temporary_directory: Path,
    role: str = "recording",
) -> Iterator[MatrixSource]:
    """Open the array `variable_name` or, if None, the file's only multidimensional array.

    `role` names the file in errors. The caller checks the shape, unless that is "recording".
    """
    with ExitStack() as stack, convert_parser_errors(role):
        if h5py.is_hdf5(path):
            variables = _scan_hdf5(stack.enter_context(h5py.File(path, "r", locking=False)), path)
        elif has_file_signature(path, b"PK"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            variables = _scan_npz(archive, temporary_directory / "array.npy", role)
        else:
            variables = _scan_mat(path)
        name = _select_variable(variables, variable_name)
        shape = variables[name].shape
        if role == "recording" and (len(shape) != 2 or not all(shape)):
            raise InputError(f"The array {name} has shape {shape}; expected (volumes, voxels).")
        limits.check_matrix_size(math.prod(shape[:1]), math.prod(shape[1:]))
        source = variables[name].open_source()
        brain_files.require_real_dtype(source.values.dtype, f"array {name}")
        yield replace(source, variable=name)


def _select_variable(variables: Mapping[str, _Variable], requested_name: str | None) -> str:
    shapes = {name: variable.shape for name, variable in variables.items()}
    listing = ", ".join(f"{name} {shapes[name]}" for name in list(shapes)[:_MAX_LISTED_COUNT])
    listing += " and more" if len(shapes) > _MAX_LISTED_COUNT else ""
    if requested_name is not None:
        for name in shapes:
            if name.replace(".", "/") == requested_name.strip("/").replace(".", "/"):
                return name
        raise InputError(f"The file has no array {requested_name!r}. It has {listing or 'none'}.")
    matrix_names = [name for name in shapes if sum(size > 1 for size in shapes[name]) > 1]
    if len(matrix_names) == 1 or len(shapes) == 1:
        return (matrix_names or list(shapes))[0]
    if not shapes:
        raise InputError("The file contains no array of numbers.")
    raise InputError(f"The file contains several arrays: {listing}. Select one with `variable`.")


def _scan_npz(archive: zipfile.ZipFile, output_path: Path, role: str) -> dict[str, _Variable]:
    def extract_member(member: str, declared_bytes: int) -> MatrixSource:
        if (actual_bytes := archive.getinfo(member).file_size) > declared_bytes:
            raise InputError(f"{member} has {actual_bytes:,} bytes; expected {declared_bytes:,}.")
        with archive.open(member) as member_file, output_path.open("wb") as output_file:
            shutil.copyfileobj(member_file, output_file)
        return MatrixSource.from_array(brain_files.open_npy(output_path, role))

    variables = {}
    for member in (name for name in archive.namelist() if name.endswith(".npy")):
        with archive.open(member) as file:
            is_version_1 = read_magic(file) == (1, 0)
            read_header = read_array_header_1_0 if is_version_1 else read_array_header_2_0
            shape, _, dtype = read_header(file)
            byte_count = file.tell() + math.prod(shape) * dtype.itemsize
        if dtype.kind in "biufc":
            open_source = partial(extract_member, member, byte_count)
            variables[member.removesuffix(".npy")] = _Variable(shape, open_source)
    return variables


def _scan_hdf5(file: h5py.File, path: Path) -> dict[str, _Variable]:
    is_matlab = has_file_signature(path, b"MATLAB")
    variables = {}

    def open_dataset(dataset: h5py.Dataset) -> MatrixSource:
        if dataset.external or dataset.is_virtual:
            raise InputError(f"The array {dataset.name} is stored in other files. Save it in one.")
        if dataset.nbytes > _MAX_COMPRESSION_RATIO * path.stat().st_size + 10**8:
            raise InputError(f"{dataset.name} declares {dataset.nbytes:,} bytes but stores fewer.")
        # Slicing across long chunks would decompress each chunk many times.
        axis = int(np.argmin(np.divide(dataset.chunks, dataset.shape))) if dataset.chunks else 0
        return MatrixSource(dataset, axis, is_transposed=is_matlab)

    def visit_node(key: str | bytes, node: Any) -> None:
        # h5py passes a name that is not UTF-8 as bytes.
        name = key.decode(errors="backslashreplace") if isinstance(key, bytes) else key
        if not isinstance(node, h5py.Dataset) or node.shape is None or name.startswith("#"):
            return
        if node.dtype.kind in "biufc" and node.attrs.get("MATLAB_class") != b"char":
            shape = node.shape[::-1] if is_matlab else node.shape
            variables[name] = _Variable(shape, partial(open_dataset, node))

    file.visititems(visit_node)  # This follows no soft or external link.
    return variables


def _scan_mat(path: Path) -> dict[str, _Variable]:
    def open_array(name: str, shape: tuple[int, ...]) -> MatrixSource:
        check_in_memory_size(math.prod(shape), "MAT v5", "v7.3")
        return MatrixSource.from_array(scipy.io.loadmat(path, variable_names=[name])[name])

    def iter_members(name: str, value: Any) -> Iterator[tuple[str, _Variable]]:
        if isinstance(value, dict):
            for key, member in value.items():
                yield from iter_members(f"{name}.{key}", member)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            yield name, _Variable(value.shape, partial(MatrixSource.from_array, value))
        elif isinstance(value, list) or np.ndim(value) == 1:
            for index, member in enumerate(value, 1):
                yield from iter_members(f"{name}{{{index}}}", member)

    variables: dict[str, _Variable] = {}
    for name, shape, matlab_class in scipy.io.whosmat(path):
        if matlab_class in ("struct", "cell"):
            value = scipy.io.loadmat(path, variable_names=[name], simplify_cells=True)[name]
            variables.update(iter_members(name, value))
        elif matlab_class not in _NON_NUMERIC_MATLAB_CLASSES:
            variables[name] = _Variable(shape, partial(open_array, name, shape))
    return variables
