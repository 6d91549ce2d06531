"""Temporary directories. The process that owns one holds a file lock on `NAME.lock`.

Unlike a process id, a lock is valid across containers and hosts that share the data directory.
The operating system releases it when its process exits.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cinevox_services.settings import Settings


@contextmanager
def create_temporary_directory(settings: Settings) -> Iterator[str]:
    """Create a temporary directory, and delete it on exit."""
    directory = settings.temporary_directory / f"{os.getpid()}-{secrets.token_hex(8)}"
    with _lock_directory(directory, blocking=True):
        directory.mkdir(mode=0o700)
        yield str(directory)


def delete_abandoned_directories(settings: Settings) -> None:
    """Delete the temporary directories whose owner processes have exited."""
    paths = settings.temporary_directory.glob("[0-9]*-*")
    for directory in {path.with_suffix("") for path in paths}:
        with suppress(Timeout), _lock_directory(directory, blocking=False):
            pass


@contextmanager
def _lock_directory(directory: Path, *, blocking: bool) -> Iterator[None]:
    """Hold the lock of `directory`. On exit, delete the directory and the lock file."""
    lock_path = directory.with_suffix(".lock")
    # A streaming response enters and exits in different threads.
    with FileLock(lock_path, mode=0o600, thread_local=False, blocking=blocking):
        try:
            yield
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            lock_path.unlink(missing_ok=True)
