"""Verified reads of byte ranges from objects on a local disk."""

import mmap
import os
import time
from pathlib import Path

from cinevox_services.storage.checksums import BLOCK_BYTES, ObjectRecord

_MIN_MAPPED_BYTES = 2**18
_CACHE_TTL_SECONDS = 600


class FileReader:
    """A fit reads each block several times, so a successful verification is cached until the file
    is modified or replaced, and for at most `_CACHE_TTL_SECONDS`."""

    def __init__(self) -> None:
        self._verified_blocks: dict[tuple[str, int, int], bytearray] = {}
        self._expiry_time = 0.0

    def read_range(self, path: Path, record: ObjectRecord, start: int, stop: int) -> memoryview:
        with path.open("rb", buffering=0) as file:
            file_stat = os.fstat(file.fileno())
            record.verify_size(file_stat.st_size)
            is_verified = self._get_block_flags(record, file_stat)
            blocks = slice(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
            if record.checksums is None or 0 not in is_verified[blocks]:
                return _read_range(file.fileno(), start, stop)
            aligned_start, aligned_stop = record.align_range(start, stop)
            content = _read_range(file.fileno(), aligned_start, aligned_stop)
        record.verify_blocks(content, aligned_start)
        is_verified[blocks] = b"\1" * (blocks.stop - blocks.start)
        return content[start - aligned_start : stop - aligned_start]

    def _get_block_flags(self, record: ObjectRecord, file_stat: os.stat_result) -> bytearray:
        if time.monotonic() >= self._expiry_time:
            self._verified_blocks, self._expiry_time = {}, time.monotonic() + _CACHE_TTL_SECONDS
        version = record.key, file_stat.st_ino, file_stat.st_mtime_ns
        return self._verified_blocks.setdefault(version, bytearray(-(-record.size // BLOCK_BYTES)))


def _read_range(descriptor: int, start: int, stop: int) -> memoryview:
    if stop - start < _MIN_MAPPED_BYTES:
        return memoryview(os.pread(descriptor, stop - start, start))
    padding = start % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    length = stop - start + padding
    pages = mmap.mmap(descriptor, length, flags, mmap.PROT_READ, offset=start - padding)
    return memoryview(pages)[padding:]
