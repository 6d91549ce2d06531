"""Waiting for the database and the store, which may start later than Cinevox after a reboot."""

import logging
import sqlite3
import sys
from collections.abc import Callable
from typing import cast

from obstore.exceptions import GenericError
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from cinevox_services.db.database import DATABASE_CONNECTION_ERRORS
from cinevox_services.errors import StoreMismatchError

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


def prepare_or_exit(prepare: Callable[[], None]) -> None:
    """Call `prepare` until the database and the store respond. Exit on a permanent error."""
    last_message = None

    def log_changed_error(state: RetryCallState) -> None:
        nonlocal last_message
        error = state.outcome.exception() if state.outcome else None
        if error and (message := str(error.__cause__ or error)) != last_message:
            _log.warning("Waiting for the database or the object store: %s", message)
            last_message = message

    retry, wait = retry_if_exception(_is_transient), wait_fixed(_RETRY_SECONDS)
    try:
        Retrying(retry=retry, wait=wait, before_sleep=log_changed_error)(prepare)
    except StoreMismatchError as error:
        sys.exit(str(error))
    except DATABASE_CONNECTION_ERRORS as error:
        cause = cast(sqlite3.Error, error.__cause__)
        sys.exit(f"Cannot write the SQLite database: {cause} ({cause.sqlite_errorname}).")


def _is_transient(error: BaseException) -> bool:
    """All connection errors are transient, except SQLite errors other than a busy database."""
    cause = error.__cause__
    is_permanent = isinstance(cause, sqlite3.Error) and "BUSY" not in cause.sqlite_errorname
    return isinstance(error, (*DATABASE_CONNECTION_ERRORS, GenericError)) and not is_permanent
