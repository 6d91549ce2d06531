"""`cinevox migrate`, `backup`, `restore` and `verify`."""

import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from pathlib import Path

from obstore.exceptions import BaseError
from sqlalchemy import inspect, make_url
from sqlalchemy.exc import DBAPIError

from cinevox_services.backend import Backend
from cinevox_services.db.database import Database
from cinevox_services.errors import StoreMismatchError
from cinevox_services.settings import Settings, get_store_directory, load_settings_or_exit
from cinevox_services.storage import backup
from cinevox_services.storage.backup_state import read_backup_state
from cinevox_services.storage.checksums import ObjectRecord
from cinevox_services.storage.verification import VerificationReport, verify_objects

_COUNTED_TABLES = ("videos", "recordings", "atlases", "results")


def main(command: str, directory: str = "") -> None:
    settings, path = load_settings_or_exit(), Path(directory).expanduser()
    try:
        if command == "backup":
            _run_backup(settings, path)
        elif command == "restore":
            _run_restore(settings, path)
        elif command == "verify":
            _run_verification(settings, path if directory else None)
        else:
            Backend(settings).prepare()
    except StoreMismatchError as error:
        sys.exit(str(error))
    except (OSError, sqlite3.Error, DBAPIError, BaseError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        sys.exit(f"`cinevox {command}` failed: {str(cause).partition('Debug source')[0].strip()}")


def _run_backup(settings: Settings, directory: Path) -> None:
    report = backup.create_backup(_open_existing_installation(settings), directory)
    _print_report(report)
    if report.errors:
        state = read_backup_state(directory)
        outcome = (
            "retains its previous snapshot" if state and state.is_complete else "is incomplete"
        )
        sys.exit(f"Backup failed: {len(report.errors):,} corrupted objects. {directory} {outcome}.")
    print(f"Backup complete in {directory}. {_format_counts(report)}")


def _run_restore(settings: Settings, directory: Path) -> None:
    backup.require_complete_backup(directory)
    report = backup.restore_backup(directory, Backend(settings))
    state = read_backup_state(directory)
    _print_report(report, include_instructions=False)
    if report.errors:
        sys.exit(
            f"Restore failed: corrupted objects in {directory}: {len(report.errors):,}. Nothing "
            "was restored. Restore another backup, or run `cinevox serve --data` on a copy of "
            "this one, repair or delete the listed resources, and restore from that copy."
        )
    if state and state.is_updating:
        print("The last update of this backup did not finish. Its previous snapshot was restored.")
    timestamp = f" of {state.snapshot_time:%F %T} UTC" if state and state.snapshot_time else ""
    print(f"Restored the snapshot{timestamp}. {_format_counts(report)}")


def _run_verification(settings: Settings, backup_directory: Path | None) -> None:
    backend = _open_existing_installation(settings)
    backend.prepare()
    with backup.open_backup(backup_directory) if backup_directory else nullcontext() as source:
        report = verify_objects(backend, backup=source.store if source else None)
    _print_report(report)
    counts = f"Repaired: {len(report.repaired):,}. Corrupted: {len(report.errors):,}."
    print(f"Verified: {_format_objects(report.verified)}. {counts}")
    if report.errors:
        sys.exit(1)


def _open_existing_installation(settings: Settings) -> Backend:
    """Unlike `Backend`, create no files if there is no installation at the URLs of `settings`."""
    url = make_url(settings.database_url)
    hint = "Check --data, CINEVOX_DATA, CINEVOX_DATABASE_URL and CINEVOX_STORE_URL."
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file():
        raise StoreMismatchError(f"There is no installation: {url.database} does not exist. {hint}")
    if (directory := get_store_directory(settings.store_url)) and not directory.is_dir():
        raise StoreMismatchError(f"There is no installation: {directory} does not exist. {hint}")
    with closing(Database(settings.database_url)) as database:
        if not inspect(database.engine).has_table("identity"):
            raise StoreMismatchError(f"Database {url.database} contains no installation. {hint}")
    return Backend(settings)


def _print_report(report: VerificationReport, *, include_instructions: bool = True) -> None:
    for error in report.errors:
        print(error if include_instructions else error.summary, file=sys.stderr)
    for record in report.repaired:
        print(f"Repaired object {record.key} of {record.owner}.")
    for record in report.zero_filled:
        print(
            f"Object {record.key} of {record.owner} has no checksum and contains only zeros "
            f"({record.size:,} bytes). It is corrupted unless that array is all zeros.",
            file=sys.stderr,
        )
    if records := report.size_checked:
        print(f"Without a checksum until now, checked by size: {_format_objects(records)}.")


def _format_counts(report: backup.CopyReport) -> str:
    counts = ", ".join(f"{table}: {report.row_counts[table]:,}" for table in _COUNTED_TABLES)
    verified, copied = _format_objects(report.verified), _format_objects(report.copied)
    return f"{counts.capitalize()}. Verified: {verified}. Copied: {copied}."


def _format_objects(records: Sequence[ObjectRecord]) -> str:
    noun = "object" if len(records) == 1 else "objects"
    return f"{len(records):,} {noun} ({sum(record.size for record in records):,} bytes)"


if __name__ == "__main__":
    main(*sys.argv[1:])
