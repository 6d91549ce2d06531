"""Running one attempt at a job, inside the compute process."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import torch
from obstore.exceptions import GenericError
from structlog.contextvars import bind_contextvars

from cinevox_science.errors import InputError
from cinevox_services.backend import Backend
from cinevox_services.db.database import DATABASE_CONNECTION_ERRORS
from cinevox_services.jobs.attempts import Attempt, LeaseLostError
from cinevox_services.runtime.temporary_directories import (
    create_temporary_directory,
    delete_abandoned_directories,
)
from cinevox_services.settings import Settings
from cinevox_services.storage.checksums import CorruptedObjectError
from cinevox_services.storage.store import is_disk_full
from cinevox_workers.context import JobPreemptedError, TaskContext
from cinevox_workers.output import build_result_row
from cinevox_workers.runtime.errors import BackendUnavailableError
from cinevox_workers.tasks import TASKS

_logger = logging.getLogger(__name__)
_backend: Backend

MAX_IO_ERRORS = 5


def connect_backend(settings: Settings) -> None:
    global _backend
    _backend = Backend(settings)
    _backend.store.enable_disk_cache(settings.data / "copies", settings.max_local_copy_bytes)


def execute_attempt(job_id: str, number: int) -> None:
    bind_contextvars(job_id=job_id)
    attempt = Attempt(_backend, job_id, number)
    with suppress(LeaseLostError):
        try:
            _run_task(attempt)
        except LeaseLostError:
            raise
        except JobPreemptedError:
            attempt.preempt_job()
        except torch.AcceleratorError:
            # The CUDA context stays unusable. The supervisor starts another process and retries.
            _logger.exception("The GPU has failed")
            os._exit(1)
        except (InputError, CorruptedObjectError) as error:
            _logger.info("Failed: %s", error)
            attempt.record_failure(str(error))
        except Exception as error:
            if is_disk_full(error):
                attempt.record_failure(
                    "The disk is full. Free disk space and send the request again."
                )
            elif isinstance(error, (*DATABASE_CONNECTION_ERRORS, GenericError)):
                _handle_io_error(attempt, error)
            else:
                _logger.exception("Failed unexpectedly")
                attempt.record_failure(f"Unexpected {type(error).__name__}: {error}")


def _handle_io_error(attempt: Attempt, error: Exception) -> None:
    """Requeue the job: without limit during an outage, else up to `MAX_IO_ERRORS` times."""
    component = "object store" if isinstance(error, GenericError) else "database"
    message = str(error.__cause__ or error).partition("\n")[0]
    _logger.warning("A request to the %s failed: %s", component, message)
    try:
        if isinstance(error, GenericError):
            _probe_store(attempt)
        error_count = attempt.record_io_error()
        if error_count >= MAX_IO_ERRORS:
            attempt.record_failure(
                f"Requests to the {component} failed in {error_count} attempts, although it is "
                f"available. Last error: {message}"
            )
            return
    except DATABASE_CONNECTION_ERRORS:
        raise BackendUnavailableError("the database is unavailable") from None
    except GenericError:
        raise BackendUnavailableError("the object store is unavailable or full") from None
    raise BackendUnavailableError(
        f"a request to the {component} failed ({error_count} of at most {MAX_IO_ERRORS} times)"
    )


def _probe_store(attempt: Attempt) -> None:
    """Raise `GenericError` unless a small object can be read and another written."""
    _backend.read_store_identity()
    key = f"jobs/{attempt.job_id}/{attempt.number}/probe"
    _backend.store.put_object(key, b"probe")
    _backend.store.delete_objects([key])


def _run_task(attempt: Attempt) -> None:
    delete_abandoned_directories(_backend.settings)
    with create_temporary_directory(_backend.settings) as directory:
        context = TaskContext(attempt, Path(directory))
        try:
            if context.kind not in TASKS:
                raise InputError(f"This worker has no task for {context.kind!r}. Upgrade it.")
            output = TASKS[context.kind](context)
            attempt.record_success(
                build_result_row(output, context),
                context.staged_objects,
                output.retained_result_ids,
            )
            _logger.info("Succeeded")
        finally:
            with suppress(GenericError):
                context.staged_objects.discard_objects()
