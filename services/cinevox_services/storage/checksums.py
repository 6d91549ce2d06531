"""Block checksums of stored objects, so that a byte range is verified without reading the rest.

An object's checksums are the concatenated XXH3-64 digests of its consecutive blocks. They detect
accidental corruption, not tampering. `BLOCK_BYTES` and the algorithm are part of the stored format.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_digest

from cinevox_services.errors import RequestError

BLOCK_BYTES = 2**18
CHUNK_BYTES = 4 * BLOCK_BYTES
_DIGEST_BYTES = 8
_ZERO_BLOCK_DIGEST = xxh3_64_digest(bytes(BLOCK_BYTES))


@dataclass(frozen=True)
class ObjectRecord:
    """The expected content of the object `key`.

    An object that predates block checksums has `checksums=None`. It then has `sha256` if it is a
    video or a network's weights. `owner` is None until the object is committed.
    """

    key: str
    size: int
    checksums: bytes | None
    owner: str | None = None
    sha256: str | None = None

    def align_range(self, start: int, stop: int) -> tuple[int, int]:
        """Extend the byte range [start, stop) to block boundaries."""
        return start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, self.size)

    def is_zero_filled(self, checksums: bytes) -> bool:
        """Whether `checksums` are those of `size` zero bytes."""
        return checksums == compute_zero_checksums(self.size)

    def verify_size(self, size: int) -> None:
        if size != self.size:
            raise CorruptedObjectError(self, f"it has {size:,} bytes, expected {self.size:,}")

    def verify_blocks(self, content: memoryview, offset: int) -> None:
        """Verify `content`, which consists of whole blocks and starts at byte `offset`."""
        if self.checksums is None:
            return
        for start in range(0, len(content), BLOCK_BYTES):
            index = (offset + start) // BLOCK_BYTES * _DIGEST_BYTES
            expected = self.checksums[index : index + _DIGEST_BYTES]
            if xxh3_64_digest(content[start : start + BLOCK_BYTES]) != expected:
                reason = f"checksum mismatch in the block at byte {offset + start:,}"
                raise CorruptedObjectError(self, reason)


class CorruptedObjectError(RequestError):
    """A stored object is missing, or differs from its record."""

    status = 500

    def __init__(self, record: ObjectRecord, reason: str) -> None:
        self.record = record
        owner = record.owner or "a new resource"
        self.summary = f"Object {record.key} of {owner} is corrupted: {reason}."
        super().__init__(f"{self.summary} {_get_repair_instruction(record)}")


def _get_repair_instruction(record: ObjectRecord) -> str:
    if record.owner is None or record.owner.startswith("job_"):
        return "Send the request again."
    if record.key.startswith("uploads/"):
        action = "Upload the same file again with the same fields"
    else:
        action = f"Delete {record.owner} and send its request again"
    return f"{action}, or run `cinevox verify --repair-from BACKUP`."


def compute_checksums(content: bytes | memoryview | Path) -> bytes:
    """Return the concatenated block digests of a buffer or a file."""
    if isinstance(content, Path):
        return b"".join(map(compute_checksums, iter_file_chunks(content)))
    view = memoryview(content)
    starts = range(0, len(view), BLOCK_BYTES)
    return b"".join(xxh3_64_digest(view[start : start + BLOCK_BYTES]) for start in starts)


def iter_file_chunks(path: Path, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
    """Yield the bytes [start, stop) of `path`. Each chunk except the last has `CHUNK_BYTES`."""
    stop = path.stat().st_size if stop is None else stop
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, stop, CHUNK_BYTES):
            yield memoryview(file.read(min(CHUNK_BYTES, stop - offset)))


def compute_zero_checksums(size: int) -> bytes:
    """Return the checksums of `size` zero bytes."""
    block_count, remainder = divmod(size, BLOCK_BYTES)
    return _ZERO_BLOCK_DIGEST * block_count + compute_checksums(bytes(remainder))
