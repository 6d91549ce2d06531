"""The client's exceptions. `exit_code` is the command's exit status."""

from collections.abc import Iterator
from contextlib import contextmanager


class CinevoxError(Exception):
    """`status` is the HTTP status code, if any."""

    exit_code = 1

    def __init__(self, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.status = status


class JobFailed(CinevoxError):
    """A job failed or was cancelled."""


class Refused(CinevoxError):
    """A request, a file or a study was rejected."""

    exit_code = 3


class Unreachable(CinevoxError):
    """The server does not respond, or is temporarily unavailable."""

    exit_code = 4


class NotAllowed(CinevoxError):
    """The API key is missing or unknown, or its role lacks permission."""

    exit_code = 5


@contextmanager
def convert_read_errors(path: object, *error_types: type[Exception]) -> Iterator[None]:
    """Raise `Refused`, naming `path`, in place of an `OSError` or one of `error_types`."""
    error_types += (OSError,)
    try:
        yield
    except error_types as error:
        raise Refused(f"Cannot read {path}: {getattr(error, 'strerror', '') or error}.") from error
