"""Verification and repair of committed objects."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sqlalchemy import true

from cinevox_services.backend import Backend
from cinevox_services.db.models import Blob
from cinevox_services.db.sql import select_strings
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.storage.checksums import CorruptedObjectError, ObjectRecord
from cinevox_services.storage.object_index import select_records
from cinevox_services.storage.store import Store


@dataclass
class VerificationReport:
    """`size_checked` and `zero_filled` list the objects that had no checksum or SHA-256."""

    verified: list[ObjectRecord] = field(default_factory=list)
    size_checked: list[ObjectRecord] = field(default_factory=list)
    zero_filled: list[ObjectRecord] = field(default_factory=list)
    repaired: list[ObjectRecord] = field(default_factory=list)
    errors: list[CorruptedObjectError] = field(default_factory=list)
    new_checksums: dict[ObjectRecord, bytes] = field(default_factory=dict)

    def add_object(self, record: ObjectRecord, checksums: bytes) -> None:
        """Add an object whose content has `checksums`."""
        if record.checksums is not None or record.sha256:
            self.verified.append(record)
        elif record.is_zero_filled(checksums):
            # It may be corrupted, and storing its checksums would prevent a repair.
            self.zero_filled.append(record)
            return
        else:
            self.size_checked.append(record)
        if record.checksums is None:
            self.new_checksums[record] = checksums


def verify_objects(
    backend: Backend, owner: str | None = None, backup: Store | None = None
) -> VerificationReport:
    """Verify the objects of `owner`, or all objects, and store any missing checksums.

    Corrupted objects are replaced by their copies in `backup`, if those are intact.
    """
    with backend.database.begin_read() as session:
        records = select_records(session, true() if owner is None else Blob.owner == owner)
    report = VerificationReport()
    for record in records:
        try:
            report.add_object(record, backend.store.verify_object(record))
        except CorruptedObjectError as error:
            report.errors.append(error)
    report.errors = exclude_deleted_objects(backend, report.errors)
    if backup:
        records = [error.record for error in report.errors]
        report.repaired = [record for record in records if _restore_object(backend, record, backup)]
        repaired_records = set(report.repaired)
        report.errors = [error for error in report.errors if error.record not in repaired_records]
    backend.store.index.add_checksums(report.new_checksums)
    return report


def exclude_deleted_objects(
    backend: Backend, errors: Sequence[CorruptedObjectError]
) -> list[CorruptedObjectError]:
    """An object is legitimately missing if its owner was deleted after the records were read."""
    if not errors:
        return []
    keys = select_strings(error.record.key for error in errors)
    with backend.database.begin_read() as session:
        existing_keys = {record.key for record in select_records(session, Blob.key.in_(keys))}
    return [error for error in errors if error.record.key in existing_keys]


def repair_from_file(backend: Backend, owner: str, key: str, file: Path) -> None:
    """Move `file`, which has the correct content, to `key` if that object is corrupted."""
    if any(error.record.key == key for error in verify_objects(backend, owner).errors):
        backend.store.move_file(key, file)


def _restore_object(backend: Backend, record: ObjectRecord, backup: Store) -> bool:
    """Replace the object by its copy in `backup`. Return False if that is missing or corrupted."""
    backup_record = backup.index.get_record(record.key)
    if backup_record is None:
        return False
    expected = replace(record, checksums=record.checksums or backup_record.checksums)
    with create_temporary_directory(backend.settings) as directory:
        try:
            backup.verify_object(expected, path := Path(directory, "object"))
        except CorruptedObjectError:
            return False
        backend.store.move_file(record.key, path)
    return True
