"""Disk space reserved for an SQLite database, which requires free space even to delete rows."""

import os
import shutil
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session
from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt

from cinevox_services.db.database import Database
from cinevox_services.runtime.permissions import create_private_file

_MAX_RESERVE_BYTES = 16 * 2**20
_MAX_DISK_FRACTION = 0.05
_reserve_lock = threading.Lock()


def write_with_reserve[Value](database: Database, operation: Callable[[Session], Value]) -> Value:
    """Run `operation` in a write transaction. If the disk is full, free space and retry twice."""
    is_retryable = retry_if_exception(_is_out_of_space)

    def free_space(state: RetryCallState) -> None:
        if state.attempt_number == 2:
            release_reserve(database)
        _restart_log(database)

    @retry(retry=is_retryable, stop=stop_after_attempt(3), before_sleep=free_space, reraise=True)
    def run_transaction() -> Value:
        with database.begin_write() as session:
            return operation(session)

    return run_transaction()


def release_reserve(database: Database) -> None:
    """Return the reserved space to the file system."""
    if database.file:
        with _reserve_lock:
            _get_reserve_path(database.file).unlink(missing_ok=True)


def refill_reserve(database: Database) -> None:
    """Grow the reserve towards its full size. It uses at most half of the available space."""
    if not database.file:
        return
    path = _get_reserve_path(database.file)
    with _reserve_lock, suppress(OSError):
        create_private_file(path)
        size, usage = path.stat().st_size, shutil.disk_usage(path)
        limits = (_MAX_RESERVE_BYTES, usage.total * _MAX_DISK_FRACTION, (usage.free + size) / 2)
        try:
            with path.open("ab") as file:
                # A file system with compression would allocate no blocks for zeros.
                file.write(os.urandom(max(0, int(min(limits)) - size)))
        except OSError:
            # A quota, which `disk_usage` does not report.
            os.truncate(path, size)


def get_unreserved_bytes(directory: Path) -> int:
    """Return the free space beyond a full reserve, which may be released at the moment."""
    usage = shutil.disk_usage(directory)
    return max(0, usage.free - int(min(_MAX_RESERVE_BYTES, usage.total * _MAX_DISK_FRACTION)))


def _get_reserve_path(database_file: Path) -> Path:
    return database_file.with_name(f"{database_file.name}-reserve")


def _restart_log(database: Database) -> None:
    """Checkpoint the write-ahead log, so that the next transaction reuses its disk blocks."""
    # The checkpoint itself fails if the database file must grow.
    with suppress(OperationalError), database.engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA wal_checkpoint(RESTART)")


def _is_out_of_space(error: BaseException) -> bool:
    """SQLite reports an exceeded quota, and a full disk under its index file, as I/O errors."""
    cause = error.orig if isinstance(error, OperationalError) else None
    return isinstance(cause, sqlite3.Error) and cause.sqlite_errorname.startswith(
        ("SQLITE_FULL", "SQLITE_IOERR")
    )
