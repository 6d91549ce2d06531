"""Backup and restore. A backup is a data directory that `cinevox serve` can open.

Objects are copied first, and the database rows last in one transaction. An interrupted update
therefore leaves the previous snapshot intact.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from sqlalchemy import delete, insert, select
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from cinevox_services.backend import Backend
from cinevox_services.db.models import Base, Blob, Identity
from cinevox_services.errors import StoreMismatchError
from cinevox_services.jobs.recovery import reset_jobs_after_restart
from cinevox_services.runtime import temporary_directories
from cinevox_services.schemas.base import Json
from cinevox_services.settings import Settings
from cinevox_services.storage import backup_state
from cinevox_services.storage.backup_state import BackupState
from cinevox_services.storage.checksums import CorruptedObjectError, ObjectRecord
from cinevox_services.storage.garbage_collection import delete_orphaned_objects
from cinevox_services.storage.object_index import select_records
from cinevox_services.storage.store import Store
from cinevox_services.storage.verification import VerificationReport, exclude_deleted_objects

_MAX_SNAPSHOT_COUNT = 20


class _StaleSnapshotError(StoreMismatchError):
    """A resource was deleted while the objects of a snapshot were being copied."""


@dataclass
class CopyReport(VerificationReport):
    """The copy is committed only if `errors` is empty."""

    copied: list[ObjectRecord] = field(default_factory=list)
    row_counts: dict[str, int] = field(default_factory=dict)
    snapshot_time: datetime | None = None


def create_backup(source: Backend, directory: Path) -> CopyReport:
    source.prepare()
    settings = _build_settings(directory)
    is_source = settings.data == source.settings.data
    if is_source or settings.store_url == source.settings.store_url or settings.queue_file.exists():
        raise StoreMismatchError(f"{directory} was served and may have newer data; use a new path.")
    settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with FileLock(settings.data / "lock", blocking=False, mode=0o600):
            return _update_backup(source, settings)
    except Timeout:
        raise StoreMismatchError(f"{directory} is locked by another backup or server.") from None


def require_complete_backup(directory: Path) -> None:
    has_database = (directory / "catalog.db").is_file()
    backup_state.reject_incomplete_backup(directory, requires_identity=has_database)
    if not has_database:
        raise StoreMismatchError(f"{directory} is not a backup: it has no catalog.db.")
    if not (directory / "objects").is_dir():
        raise StoreMismatchError(f"{directory} is not a complete backup: `objects/` is missing.")


@contextmanager
def open_backup(directory: Path) -> Iterator[Backend]:
    """Open a complete backup without modifying it: a temporary copy of its database is migrated."""
    require_complete_backup(directory)
    with TemporaryDirectory() as temporary_directory:
        with (
            closing(backup_state.connect_read_only(directory / "catalog.db")) as original,
            closing(sqlite3.connect(Path(temporary_directory, "catalog.db"))) as copy,
        ):
            original.backup(copy)
            if (result := copy.execute("PRAGMA integrity_check").fetchone()[0]) != "ok":
                raise StoreMismatchError(f"{directory / 'catalog.db'} is corrupted: {result}")
        backend = Backend(_build_settings(Path(temporary_directory)))
        backend.store = Store((directory.resolve() / "objects").as_uri(), backend.database)
        with closing(backend.database):
            backend.database.migrate_schema()
            yield backend


def restore_backup(directory: Path, target: Backend) -> CopyReport:
    with open_backup(directory) as source:
        target.database.migrate_schema()
        with target.database.begin_read() as session:
            has_objects = session.scalar(select(Blob.key).limit(1)) is not None
        allowed_identities = (None, _get_identity(source), _get_identity(target))
        if has_objects or target.read_store_identity() not in allowed_identities:
            raise StoreMismatchError("This installation already contains data. Use an empty one.")
        return _copy_installation(source, target)


def _update_backup(source: Backend, settings: Settings) -> CopyReport:
    directory = settings.data
    identity = backup_state.read_identity(directory)
    identity_path = directory / "objects" / "identity"
    store_identity = identity_path.read_text() if identity_path.exists() else None
    if (identity or store_identity) not in (None, _get_identity(source)):
        raise StoreMismatchError(f"{directory} contains another installation; use a new path.")
    previous_state = backup_state.read_backup_state(directory) if identity else None
    state = previous_state or BackupState(is_complete=identity is not None)
    state.model_copy(update={"is_updating": True}).write_file(directory)
    target = Backend(settings)
    with closing(target.database):
        temporary_directories.delete_abandoned_directories(settings)
        target.database.migrate_schema()
        report = _copy_installation(source, target)
        if not report.errors:
            BackupState(is_complete=True, snapshot_time=report.snapshot_time).write_file(directory)
            source.store.index.add_checksums(report.new_checksums)
            delete_orphaned_objects(target, grace_seconds=0)
    return report


def _build_settings(directory: Path) -> Settings:
    return Settings(data=directory, database_url="", store_url="", broker_url="")


def _get_identity(backend: Backend) -> str | None:
    with backend.database.begin_read() as session:
        return session.scalar(select(Identity.id))


def _copy_installation(source: Backend, target: Backend) -> CopyReport:
    """Copy a consistent snapshot. Objects are copied once, even if the snapshot is retried."""
    is_stale = retry_if_exception_type(_StaleSnapshotError)
    retrying = Retrying(retry=is_stale, stop=stop_after_attempt(_MAX_SNAPSHOT_COUNT), reraise=True)
    return retrying(_copy_snapshot, source, target, {})


def _copy_snapshot(
    source: Backend, target: Backend, outcomes: dict[str, tuple[bytes, bool]]
) -> CopyReport:
    """`outcomes` caches the results of `_copy_object` by key, across snapshots."""
    report = CopyReport(snapshot_time=datetime.now(UTC))
    with source.database.begin_snapshot() as session:
        rows = {
            table.name: [dict(row) for row in session.execute(select(table)).mappings()]
            for table in Base.metadata.sorted_tables
        }
        records = select_records(session)
    errors = []
    for record in records:
        try:
            if record.key not in outcomes:
                outcomes[record.key] = _copy_object(source, target, record)
            checksums, is_copied = outcomes[record.key]
            report.add_object(record, checksums)
            report.copied += [record] if is_copied else []
        except CorruptedObjectError as error:
            errors.append(error)
    report.row_counts = {name: len(table_rows) for name, table_rows in rows.items()}
    report.errors = exclude_deleted_objects(source, errors)
    if not errors:
        new_checksums = {record.key: value for record, value in report.new_checksums.items()}
        for blob in rows["blobs"]:
            blob["checksums"] = new_checksums.get(blob["key"], blob["checksums"])
        _replace_rows(target, rows)
    elif not report.errors:
        raise _StaleSnapshotError(f"Deletions invalidated {_MAX_SNAPSHOT_COUNT} snapshots. Retry.")
    return report


def _copy_object(source: Backend, target: Backend, record: ObjectRecord) -> tuple[bytes, bool]:
    """Copy an object unless it is intact in `target`. Return (checksums, is_copied)."""
    # The target's record may lack checksums, if they were added after the previous backup.
    previous_record = target.store.index.get_record(record.key)
    target_checksums = None
    with suppress(CorruptedObjectError):
        target_checksums = target.store.verify_object(previous_record or record)
    if target_checksums is not None:
        if target_checksums == (record.checksums or source.store.verify_object(record)):
            return target_checksums, False
        if previous_record and not record.sha256 and not record.is_zero_filled(target_checksums):
            raise CorruptedObjectError(
                record,
                "it differs from its copy in the backup, and predates checksums, so either may be "
                "the intact one. Keep this backup, and back up to a new directory",
            )
    with temporary_directories.create_temporary_directory(target.settings) as directory:
        path = Path(directory, "object")
        checksums = source.store.verify_object(record, path)
        target.store.move_file(record.key, path)
    return checksums, True


def _replace_rows(target: Backend, rows: dict[str, list[Json]]) -> None:
    target.write_store_identity(rows["identity"][0]["id"])
    if target.store.directory:
        # After a power failure, the rows must not refer to objects that were only in the cache.
        files = [Path("identity"), *(Path(blob["key"]) for blob in rows["blobs"])]
        for path in (*files, *{parent for file in files for parent in file.parents}):
            backup_state.flush_to_disk(target.store.directory / path)
    tables = Base.metadata.sorted_tables
    with target.database.begin_write() as session:
        for table in reversed(tables):
            session.execute(delete(table))
        for table in tables:
            if rows[table.name]:
                session.execute(insert(table), rows[table.name])
        reset_jobs_after_restart(session)
