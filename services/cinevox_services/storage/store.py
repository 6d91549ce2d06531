"""The object store: a directory, or S3. An object's content never changes.

Every read is verified against the object's record, and raises `CorruptedObjectError` on a mismatch.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import obstore
from obstore.store import LocalStore, ObjectStore

from cinevox_services.db.database import DATABASE_CONNECTION_ERRORS, Database
from cinevox_services.settings import get_store_directory
from cinevox_services.storage import checksums, s3
from cinevox_services.storage.checksums import CorruptedObjectError, ObjectRecord
from cinevox_services.storage.disk_cache import DiskCache
from cinevox_services.storage.file_reader import FileReader
from cinevox_services.storage.object_index import ObjectIndex

if TYPE_CHECKING:
    from obstore import ObjectMeta

_PART_BYTES = 16 * 2**20


def is_disk_full(error: BaseException) -> bool:
    """Match the error message, because obstore and SQLite raise no specific exception type."""
    return any(text in str(error) for text in ("No space left on device", "disk is full"))


class Store:
    def __init__(self, url: str, database: Database | None = None) -> None:
        """`database` contains the records of the committed objects."""
        self.index = ObjectIndex(database)
        self.directory = get_store_directory(url)
        self._client: ObjectStore
        self._cache: DiskCache | None = None
        self._file_reader = FileReader()
        if self.directory:
            self._client = LocalStore(self.directory, mkdir=True, automatic_cleanup=True)
        else:
            self._client = s3.create_client(url)

    def put_object(self, key: str, content: Path | bytes | memoryview) -> None:
        obstore.put(self._client, key, content, chunk_size=_PART_BYTES, max_concurrency=2)

    def move_file(self, key: str, file: Path) -> None:
        """Move `file` to `key`. Within one file system, it is renamed without a copy."""
        if self.directory:
            (self.directory / key).parent.mkdir(parents=True, exist_ok=True)
            file.touch()  # Garbage collection uses the modification time.
            shutil.move(file, self.directory / key)
        else:
            self.put_object(key, file)
            file.unlink()

    def enable_disk_cache(self, directory: Path, max_bytes: int) -> None:
        self._cache = None if self.directory else DiskCache(directory, max_bytes)

    def read_range(self, key: str, start: int, stop: int, size: int) -> memoryview:
        """Read the bytes [start, stop) of an object of `size` bytes. Local files are mapped."""
        record = self._get_record(key) or ObjectRecord(key, size, None)
        if self.directory:
            with _convert_not_found(record):
                return self._file_reader.read_range(self.directory / key, record, start, stop)
        if self._cache and (path := self._cache.get(key, size, lambda: self.iter_chunks(record))):
            try:
                return self._file_reader.read_range(path, record, start, stop)
            except CorruptedObjectError, FileNotFoundError:
                # Only the cached copy is corrupted or evicted.
                self._cache.delete(key)
        return memoryview(b"".join(self.iter_chunks(record, (start, stop))))

    def stream_object(
        self, key: str, byte_range: tuple[int, int] | None = None
    ) -> Iterator[memoryview]:
        """Yield the whole object in chunks, or only `byte_range`, which is (start, stop)."""
        if record := self._get_record(key):
            return self.iter_chunks(record, byte_range)
        content = obstore.get(
            self._client, key, options={"range": byte_range} if byte_range else None
        )
        return map(memoryview, content.stream())

    def iter_chunks(
        self, record: ObjectRecord, byte_range: tuple[int, int] | None = None
    ) -> Iterator[memoryview]:
        """Like `stream`. Each chunk is verified against `record` before it is yielded."""
        start, stop = byte_range or (0, record.size)
        offset, end = (start, stop) if record.checksums is None else record.align_range(start, stop)
        with _convert_not_found(record):
            if self.directory:
                record.verify_size((self.directory / record.key).stat().st_size)
                chunks = checksums.iter_file_chunks(self.directory / record.key, offset, end)
            else:
                chunks = s3.iter_object_chunks(self._client, record, offset, end)
            for chunk in chunks:
                record.verify_blocks(chunk, offset)
                yield chunk[max(start - offset, 0) : stop - offset]
                offset += len(chunk)

    def verify_object(self, record: ObjectRecord, copy_path: Path | None = None) -> bytes:
        """Verify a whole object and return its checksums. Optionally copy it to `copy_path`."""
        sha256 = hashlib.sha256() if record.sha256 and record.checksums is None else None
        digests = bytearray()
        with copy_path.open("wb") if copy_path else nullcontext() as copy:
            for chunk in self.iter_chunks(record):
                if copy:
                    copy.write(chunk)
                if sha256:
                    sha256.update(chunk)
                if record.checksums is None:
                    digests += checksums.compute_checksums(chunk)
        if sha256 and sha256.hexdigest() != record.sha256:
            reason = f"its SHA-256 is {sha256.hexdigest()}, expected {record.sha256}"
            raise CorruptedObjectError(record, reason)
        return record.checksums or bytes(digests)

    def fetch_file(self, key: str, directory: Path) -> Path:
        """Return the object's verified file in a local store, or download it to `directory`."""
        record = self._get_record(key)
        if record is None:
            raise FileNotFoundError(f"Object {key} has been deleted.")
        path = self.directory / key if self.directory else directory / key.replace("/", "-")
        self.verify_object(record, None if self.directory else path)
        return path

    def delete_objects(self, keys: Iterable[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                obstore.delete(self._client, key)

    def list_objects(self) -> Iterator[ObjectMeta]:
        for page in obstore.list(self._client):
            yield from page

    def check_connection(self) -> None:
        obstore.list_with_delimiter(self._client, "ready")

    def _get_record(self, key: str) -> ObjectRecord | None:
        """A SHA-256 cannot verify a range, so block checksums are derived from it on first use."""
        record = self.index.get_record(key)
        if record and record.sha256 and record.checksums is None:
            digests = self.verify_object(record)
            with suppress(*DATABASE_CONNECTION_ERRORS):
                self.index.add_checksums({record: digests})
            return replace(record, checksums=digests)
        return record


@contextmanager
def _convert_not_found(record: ObjectRecord) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise CorruptedObjectError(record, "it is missing from the store") from error
