"""Owner-only permissions for the files and directories that Cinevox creates."""

import logging
import stat
from contextlib import suppress
from pathlib import Path

_log = logging.getLogger(__name__)

_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def restrict_to_owner(path: Path) -> None:
    """Remove the permissions of the group and of others from `path`, if it exists."""
    try:
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & _GROUP_AND_OTHERS:
            path.chmod(mode & ~_GROUP_AND_OTHERS)
    except FileNotFoundError:
        pass
    except OSError as error:
        # For example a read-only mount, or a file that another user owns.
        _log.warning("Cannot restrict %s to its owner: %s", path, error.strerror)


def create_private_directory(path: Path) -> None:
    """Create `path` with mode 0700, or restrict it if it exists. Parents keep their modes."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    restrict_to_owner(path)


def create_private_file(path: Path) -> None:
    """Create an empty `path` with mode 0600, or restrict it if it exists.

    An existing file is not opened: closing it would release this process's SQLite locks on it.
    """
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    restrict_to_owner(path)


def create_private_database(path: Path) -> None:
    """Create or restrict an SQLite file. SQLite gives new auxiliary files the same mode."""
    create_private_file(path)
    for suffix in ("-wal", "-shm", "-journal"):
        restrict_to_owner(path.with_name(path.name + suffix))
