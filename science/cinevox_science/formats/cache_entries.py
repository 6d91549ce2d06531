"""Cache entries: append-only files of records, each with its size and CRC-32."""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_RECORD_HEADER = struct.Struct("<II")
_MAX_RECORD_BYTES = 2**28
# Other processes write to the directory, so its size is measured again after this many bytes.
_SCAN_INTERVAL_BYTES = 2**26


class EntryWriter:
    """Raises `FileExistsError` if the entry exists. Stops writing when the cache is full."""

    def __init__(self, path: Path, measure_free_bytes: Callable[[], int]) -> None:
        self._file, self._measure_free_bytes = path.open("xb"), measure_free_bytes
        self._allowed_bytes = 0

    def append_record(self, body: bytes | bytearray) -> None:
        if self._file.closed:
            return
        try:
            if self._reserve_bytes(_RECORD_HEADER.size + len(body)):
                self._file.writelines((_RECORD_HEADER.pack(len(body), zlib.crc32(body)), body))
                self._file.flush()
            else:
                self.close()
        except OSError:
            self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _reserve_bytes(self, byte_count: int) -> bool:
        if byte_count > self._allowed_bytes:
            free_bytes = self._measure_free_bytes()
            self._allowed_bytes = min(free_bytes, max(byte_count, _SCAN_INTERVAL_BYTES))
        self._allowed_bytes -= byte_count
        return self._allowed_bytes >= 0


def iter_records(path: Path) -> Iterator[bytes]:
    """Yield the bodies before the first missing, incomplete or corrupted record."""
    with suppress(OSError), path.open("rb") as file:
        while len(header := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
            size, checksum = _RECORD_HEADER.unpack(header)
            body = file.read(min(size, _MAX_RECORD_BYTES))
            if not body or len(body) != size or zlib.crc32(body) != checksum:
                return
            yield body
