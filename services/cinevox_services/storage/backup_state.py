"""The state file of a backup, and detection of incomplete backups."""

import os
import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

from cinevox_services.errors import StoreMismatchError

_STATE_FILE = "backup.json"


class BackupState(BaseModel):
    """An update keeps the previous snapshot complete until it atomically replaces that snapshot."""

    is_complete: bool
    is_updating: bool = False
    snapshot_time: datetime | None = None

    def write_file(self, directory: Path) -> None:
        temporary_path = directory / f"{_STATE_FILE}.tmp"
        temporary_path.touch(mode=0o600)
        temporary_path.write_text(self.model_dump_json())
        flush_to_disk(temporary_path)
        temporary_path.replace(directory / _STATE_FILE)
        flush_to_disk(directory)


def read_backup_state(directory: Path) -> BackupState | None:
    """Return None unless `directory` has a valid state file."""
    try:
        return BackupState.model_validate_json((directory / _STATE_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def reject_incomplete_backup(directory: Path, *, requires_identity: bool = False) -> None:
    """Raise if `directory` is an incomplete backup. Call this before migrating its database."""
    if _is_incomplete_backup(directory) or (requires_identity and not read_identity(directory)):
        raise StoreMismatchError(
            f"{directory} is an incomplete backup: `cinevox backup` failed or was interrupted. "
            "Run it again to complete the backup."
        )


def _is_incomplete_backup(directory: Path) -> bool:
    if state := read_backup_state(directory):
        return not state.is_complete
    if (directory / "queue.db").exists():
        return False
    # Backups at revision 1 have no state file. Their last step inserts all rows in one transaction.
    if _query_column(directory, "alembic_version", "version_num") != ["1"]:
        return False
    # Opening an incomplete backup at revision 1 gave it an identity, but no resources.
    has_objects = any(path.is_file() for path in directory.glob("objects/*/*/*"))
    has_blobs = _query_column(directory, "blobs", "key")
    has_resources = has_blobs or _query_column(directory, "results", "id")
    return read_identity(directory) is None or (has_objects and not has_resources)


def read_identity(directory: Path) -> str | None:
    """Return the identity in `directory`'s database, without creating or migrating it."""
    return next(iter(_query_column(directory, "identity", "id")), None)


def _query_column(directory: Path, table: str, column: str) -> list[str]:
    """Return at most one value of `column`, and none if the database or `table` is absent."""
    if not (directory / "catalog.db").is_file():
        return []
    with closing(connect_read_only(directory / "catalog.db")) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
            return []
        return [value for (value,) in connection.execute(f"SELECT {column} FROM {table} LIMIT 1")]


def connect_read_only(path: Path) -> sqlite3.Connection:
    """`immutable` allows a read-only directory, but would ignore a write-ahead log."""
    has_log = path.with_name(f"{path.name}-wal").exists()
    options = "mode=ro" if has_log else "immutable=1"
    return sqlite3.connect(f"{path.resolve().as_uri()}?{options}", uri=True)


def flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
