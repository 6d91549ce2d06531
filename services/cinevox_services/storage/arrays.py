"""Arrays of one or two axes, stored as immutable tiles.

A tile is raw little-endian values in column order, so a range of columns (voxels or units) is one
range of bytes. A manifest in the database lists the tiles. They are concatenated along `axis`: 0
for an array written in time order, 1 for an array written in blocks of columns.
"""

import io
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy.orm import Session

from cinevox_services.db.models import Blob
from cinevox_services.schemas.base import Json
from cinevox_services.storage.checksums import ObjectRecord, compute_checksums
from cinevox_services.storage.store import Store

_STREAM_VALUE_COUNT = 2**22


def build_npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": len(shape) > 1, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def encode_tile(block: NDArray[Any], dtype: str) -> memoryview:
    """Return the bytes of `block` (row_count, column_count) as `dtype`, in column-major order."""
    return np.ascontiguousarray(block.T, dtype).data.cast("B")


class StoredArray:
    """`array[rows, start:stop]` reads only those columns. The result may be read-only."""

    def __init__(self, store: Store, manifest: Json) -> None:
        self._store = store
        self.manifest = manifest
        self.shape: tuple[int, ...] = tuple(manifest["shape"])
        self.dtype = np.dtype(manifest["dtype"])

    def __getitem__(self, index: tuple[slice, slice]) -> NDArray[Any]:
        start, stop, _ = index[1].indices(self.shape[-1])
        axis, blocks, offset = self.manifest["axis"], [], 0
        for key, row_count, column_count in self.manifest["tiles"]:
            first, last = max(start - offset, 0), min(stop - offset, column_count)
            if first < last:
                stride = row_count * self.dtype.itemsize
                data = self._store.read_range(
                    key, first * stride, last * stride, column_count * stride
                )
                blocks.append(np.frombuffer(data, self.dtype).reshape(-1, row_count))
            offset += column_count if axis == 1 else 0
        transposed = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, 1 - axis)
        return transposed.T[index[0]]

    def read_rows(self, rows: slice) -> NDArray[Any]:
        """Like `array[rows, :]`. If tiled along axis 0, only the tiles in `rows` are read."""
        if self.manifest["axis"] == 1:
            blocks = [self[rows, columns].copy() for _, (_, columns) in self.iter_tiles()]
            return np.concatenate(blocks, axis=1)
        tiles, first_row = [], rows.start
        for tile, (_, (extent, _)) in zip(self.manifest["tiles"], self.iter_tiles(), strict=True):
            if extent.start < rows.stop and rows.start < extent.stop:
                tiles.append(tile)
                first_row = min(first_row, extent.start)
        subset = StoredArray(self._store, {**self.manifest, "tiles": tiles})
        return subset[rows.start - first_row : rows.stop - first_row, :]

    def load(self) -> NDArray[Any]:
        return np.require(self[:, :], requirements="W").reshape(self.shape)

    def iter_tiles(self) -> Iterator[tuple[str, tuple[slice, slice]]]:
        """Yield each tile's object key and its index in the array."""
        offset = 0
        for key, *shape in self.manifest["tiles"]:
            extent = slice(offset, offset := offset + shape[self.manifest["axis"]])
            yield key, (slice(None), extent) if self.manifest["axis"] else (extent, slice(None))

    def iter_npy_chunks(self, dtype: np.dtype[Any]) -> Iterator[bytes]:
        """Yield the bytes of a .npy file: the header, then blocks of columns as `dtype`."""
        yield build_npy_header(self.shape, dtype)
        block_width = max(1, _STREAM_VALUE_COUNT // int(np.prod(self.shape[:-1])))
        for start in range(0, self.shape[-1], block_width):
            yield self[:, start : start + block_width].astype(dtype, copy=False).tobytes("F")


class StagedObjects:
    """The objects of a resource that is not in the database yet. Nothing references them until
    `commit_objects`, so garbage collection deletes them after a crash."""

    def __init__(self, store: Store, prefix: str) -> None:
        self.store = store
        self._prefix = prefix
        self._records: dict[str, ObjectRecord] = {}

    def put_bytes(self, content: bytes | memoryview) -> str:
        key = self._stage_object(len(content), compute_checksums(content))
        self.store.put_object(key, content)
        return key

    def move_file(self, file: Path) -> str:
        """Move `file` into the store, and return its key."""
        key = self._stage_object(file.stat().st_size, compute_checksums(file))
        self.store.move_file(key, file)
        return key

    def _stage_object(self, size: int, checksums: bytes) -> str:
        key = f"{self._prefix}/{secrets.token_hex(8)}"
        self._records[key] = self.store.index.staged[key] = ObjectRecord(key, size, checksums)
        return key

    def create_writer(self, axis: int = 1, manifest: Json | None = None) -> ArrayWriter:
        """Create a writer that appends along `axis`, or that resumes from `manifest`."""
        empty_manifest = {"axis": axis, "shape": [0, 0], "dtype": None, "tiles": []}
        return ArrayWriter(self, manifest or empty_manifest)

    def put_array(self, array: NDArray[Any]) -> Json:
        """Store a 1-D or 2-D `array` as one tile, and return its manifest."""
        writer = self.create_writer()
        writer.append(np.atleast_2d(array))
        return {**writer.manifest, "shape": list(array.shape)}

    def commit_objects(self, session: Session, owner_id: str) -> None:
        """Insert a `Blob` row for each staged object, owned by `owner_id`. Unstages them before the
        commit, because a commit that raises a connection error may have succeeded."""
        session.add_all(
            Blob(key=record.key, owner=owner_id, size=record.size, checksums=record.checksums)
            for record in self._unstage_objects()
        )

    def discard_objects(self) -> None:
        self.store.delete_objects(record.key for record in self._unstage_objects())

    def _unstage_objects(self) -> list[ObjectRecord]:
        records, self._records = list(self._records.values()), {}
        for record in records:
            del self.store.index.staged[record.key]
        return records


class ArrayWriter:
    def __init__(self, staged_objects: StagedObjects, manifest: Json) -> None:
        self._staged_objects = staged_objects
        self.manifest = manifest

    def append(self, block: NDArray[Any]) -> None:
        """Append a 2-D `block` along the manifest's axis, in the dtype of the first block."""
        self.manifest["dtype"] = self.manifest["dtype"] or block.dtype.newbyteorder("<").str
        key = self._staged_objects.put_bytes(encode_tile(block, self.manifest["dtype"]))
        self._add_tile(key, block.shape)

    def append_file(self, tile: Path, shape: tuple[int, ...], dtype: str) -> None:
        """Move the file `tile`, the output of `encode_tile` for a 2-D `shape`, into the store."""
        self.manifest["dtype"] = dtype
        self._add_tile(self._staged_objects.move_file(tile), shape)

    def _add_tile(self, key: str, tile_shape: tuple[int, ...]) -> None:
        axis, shape = self.manifest["axis"], self.manifest["shape"]
        self.manifest["tiles"].append([key, *tile_shape])
        shape[axis] += tile_shape[axis]
        shape[1 - axis] = tile_shape[1 - axis]

    def finish(self) -> StoredArray:
        return StoredArray(self._staged_objects.store, self.manifest)
