"""A safetensors file that is written and read in blocks, and ends in its own checksum.

Axes are reversed in the file, so that a block of columns (voxels or units) is one range of bytes.
The last tensor, `sha256`, is the SHA-256 of all preceding bytes.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from safetensors import SafetensorError, safe_open

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError

_CHECKSUM_KEY, _CHECKSUM_SIZE = "sha256", 32
_BLOCK_BYTES = 2**25
_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8", "U8": "|u1"}
_DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


@runtime_checkable
class Tensor(Protocol):
    """An array, or a `Matrix` with a `dtype`, which treats a single axis as one row."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: tuple[slice, slice], /) -> Array: ...


@dataclass(frozen=True)
class FileTensor:
    """A `Tensor` whose column-major values start at byte `offset` of `path`."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        start, stop, _ = index[1].indices(self.shape[-1])
        row_count = math.prod(self.shape[:-1])
        offset = self.offset + start * row_count * self.dtype.itemsize
        values = np.fromfile(self.path, self.dtype, (stop - start) * row_count, offset=offset)
        return values.reshape(-1, row_count).T[index[0]]


def load_tensor(tensor: Tensor) -> Array:
    return _view_as_matrix(tensor)[:, :].reshape(tensor.shape, order="F")


def iter_tensor_blocks(tensor: Tensor) -> Iterator[Array]:
    """Yield consecutive blocks (row_count, block_column_count) of bounded size."""
    matrix, row_count = _view_as_matrix(tensor), math.prod(tensor.shape[:-1])
    width = max(1, _BLOCK_BYTES // (row_count * tensor.dtype.itemsize))
    for start in range(0, tensor.shape[-1], width):
        yield matrix[:, start : start + width]


def _view_as_matrix(tensor: Tensor) -> Tensor:
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(-1, tensor.shape[-1], order="F")
    return tensor


def encode_tensor_file(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> tuple[Iterator[bytes], int]:
    """Return the file's chunks and its size in bytes."""
    # In order of decreasing item size, every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, tensor in {**ordered, _CHECKSUM_KEY: np.empty(_CHECKSUM_SIZE, np.uint8)}.items():
        start, offset = offset, offset + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape[::-1],
            "data_offsets": [start, offset],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text

    def iter_chunks() -> Iterator[bytes]:
        digest = hashlib.sha256(prefix)
        yield prefix
        for tensor in ordered.values():
            for block in iter_tensor_blocks(tensor):
                digest.update(chunk := block.tobytes("F"))
                yield chunk
        yield digest.digest()

    return iter_chunks(), len(prefix) + offset


def read_metadata(path: Path) -> dict[str, str]:
    """Also validates the header against the file's size."""
    try:
        with safe_open(path, "numpy") as file:
            return dict(file.metadata() or {})
    except SafetensorError as error:
        raise InputError(
            f"The file is not safetensors, or is truncated or corrupt: {error}"
        ) from error


def open_tensors(path: Path) -> dict[str, FileTensor]:
    """Verify the checksum of a file that passed `read_metadata`, and return its tensors."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        file.seek(0)
        digest, remaining_bytes = hashlib.sha256(), path.stat().st_size - _CHECKSUM_SIZE
        while chunk := file.read(min(remaining_bytes, 2**22)):
            digest.update(chunk)
            remaining_bytes -= len(chunk)
        if (expected := file.read().hex()) != digest.hexdigest():
            raise InputError(
                f"The file is corrupt, or was modified: its SHA-256 starts with "
                f"{digest.hexdigest()[:12]}, but the stored one with {expected[:12]}."
            )
    tensors = {}
    for name in header.keys() - {"__metadata__", _CHECKSUM_KEY}:
        dtype, shape = header[name]["dtype"], tuple(header[name]["shape"][::-1])
        if dtype not in _DTYPES or not shape or 0 in shape:
            raise InputError(
                f"The tensor {name!r} is {dtype} with shape {shape}; expected at least one value "
                f"of {', '.join(_DTYPES)}."
            )
        offset = 8 + header_size + header[name]["data_offsets"][0]
        tensors[name] = FileTensor(path, offset, shape, np.dtype(_DTYPES[dtype]))
    return tensors
