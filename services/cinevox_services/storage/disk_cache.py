"""A worker's disk cache of S3 objects, with a size limit and LRU eviction."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

# Files accessed this recently are not evicted, so a job larger than the cache does not thrash it.
_IN_USE_SECONDS = 600
_SCAN_INTERVAL_SECONDS = 5


class DiskCache:
    """Objects are immutable, so entries are never stale. Workers may share `directory`."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory, self._max_bytes = directory, max_bytes
        self._free_bytes, self._scanned_at = 0, -float("inf")

    def get(self, key: str, size: int, fetch: Callable[[], Iterable[memoryview]]) -> Path | None:
        """Return the cached file, calling `fetch` on a miss, or None if `size` bytes do not fit."""
        path = self._get_path(key)
        with suppress(FileNotFoundError):
            file_stat = path.stat()
            # The access time orders eviction. Changing the modification time would invalidate
            # cached checksum verifications.
            os.utime(path, ns=(time.time_ns(), file_stat.st_mtime_ns))
            # After a power failure, a renamed file can be truncated.
            if file_stat.st_size == size:
                return path
        if time.monotonic() - self._scanned_at > _SCAN_INTERVAL_SECONDS:
            self._free_bytes, self._scanned_at = self._evict_files(size), time.monotonic()
        if size > self._free_bytes:
            return None
        with NamedTemporaryFile(dir=self._directory, delete_on_close=False) as file:
            file.writelines(fetch())
            file.close()
            self._free_bytes -= size
            return Path(file.name).replace(path)

    def delete(self, key: str) -> None:
        self._get_path(key).unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return self._directory / key.replace("/", "-")

    def _evict_files(self, required_bytes: int) -> int:
        """Evict least recently used files until `required_bytes` fit. Return the free bytes."""
        entries = []
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                entries.append((path.stat().st_atime, path.stat().st_size, path))
        used_bytes = sum(size for _, size, _ in entries)
        capacity = min(self._max_bytes, (used_bytes + shutil.disk_usage(self._directory).free) // 2)
        target_bytes = capacity - max(required_bytes, capacity // 10)
        for access_time, size, path in sorted(entries):
            if used_bytes <= target_bytes or access_time > time.time() - _IN_USE_SECONDS:
                break
            path.unlink(missing_ok=True)
            used_bytes -= size
        return capacity - used_bytes
