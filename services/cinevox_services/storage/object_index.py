"""Lookup of the objects' expected sizes and checksums in the database."""

import time
from collections.abc import Mapping
from dataclasses import replace

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from cinevox_services.db.database import Database
from cinevox_services.db.models import Blob, Result, Video
from cinevox_services.storage.checksums import ObjectRecord

_CACHE_TTL_SECONDS = 600
# Another process may add the checksums at any time.
_MISSING_CHECKSUMS_TTL_SECONDS = 5
_MAX_CACHED_RECORDS = 20_000


def select_records(session: Session, *conditions: ColumnElement[bool]) -> list[ObjectRecord]:
    """Return the records of the `Blob` rows that satisfy all `conditions`."""
    query = (
        select(Blob, Video.sha256, Result.digest, Result.details)
        .outerjoin(Video, Video.id == Blob.owner)
        .outerjoin(Result, (Result.id == Blob.owner) & Result.digest.is_not(None))
        .where(*conditions)
        .order_by(Blob.key)
    )
    records = []
    for blob, video_sha256, digest, details in session.execute(query):
        sha256 = digest if digest and details.get("weights") == blob.key else video_sha256
        records.append(ObjectRecord(blob.key, blob.size, blob.checksums, blob.owner, sha256))
    return records


class ObjectIndex:
    """`staged` contains the records of this process's uncommitted objects."""

    def __init__(self, database: Database | None) -> None:
        self.staged: dict[str, ObjectRecord] = {}
        self._database = database
        self._cache: dict[str, tuple[float, ObjectRecord | None]] = {}

    def get_record(self, key: str) -> ObjectRecord | None:
        if (record := self.staged.get(key)) or self._database is None:
            return record
        expiry_time, record = self._cache.get(key, (0.0, None))
        if time.monotonic() >= expiry_time:
            with self._database.begin_read() as session:
                record = next(iter(select_records(session, Blob.key == key)), None)
            self._cache_record(key, record)
        return record

    def add_checksums(self, checksums: Mapping[ObjectRecord, bytes]) -> None:
        """Store the checksums of objects that have none."""
        for record, value in checksums.items():
            self._cache_record(record.key, replace(record, checksums=value))
        if self._database and checksums:
            with self._database.begin_write() as session:
                for record, value in checksums.items():
                    statement = update(Blob).filter_by(key=record.key, checksums=None)
                    session.execute(statement.values(checksums=value))

    def _cache_record(self, key: str, record: ObjectRecord | None) -> None:
        if len(self._cache) >= _MAX_CACHED_RECORDS:
            self._cache = {}
        has_checksums = record is not None and record.checksums is not None
        ttl_seconds = _CACHE_TTL_SECONDS if has_checksums else _MISSING_CHECKSUMS_TTL_SECONDS
        self._cache[key] = time.monotonic() + ttl_seconds, record
