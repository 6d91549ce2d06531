"""The Celery worker: claims jobs, renews their leases, and supervises the compute process."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

from celery.exceptions import WorkerShutdown
from celery.signals import worker_shutting_down
from sqlalchemy import delete, select
from structlog.contextvars import bound_contextvars
from tenacity import Retrying, retry_if_exception_type, stop_when_event_set, wait_fixed

from cinevox_science.errors import DeviceError
from cinevox_services.backend import Backend
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.database import DATABASE_CONNECTION_ERRORS
from cinevox_services.db.models import Job, Worker, generate_id
from cinevox_services.jobs.attempts import Attempt, LeaseLostError
from cinevox_services.jobs.broker import TASK_NAME
from cinevox_services.jobs.dispatch import publish_ready_jobs
from cinevox_services.jobs.recovery import HEARTBEAT_SECONDS
from cinevox_services.jobs.scheduling import find_next_job, has_pending_jobs
from cinevox_services.runtime.startup import prepare_or_exit
from cinevox_services.schemas.enums import JobKind
from cinevox_services.settings import Settings
from cinevox_services.storage.frame_cache import delete_unused_frames
from cinevox_workers.runtime.compute_process import ComputeProcess

_log = logging.getLogger(__name__)

_RENEWAL_SECONDS = 1.0
# An eigendecomposition has no progress callback, so it cannot detect a cancellation.
_CANCEL_GRACE_SECONDS = 2.0
_RESUMABLE_KINDS = (JobKind.EXPERIMENT, JobKind.FEATURES, JobKind.NETWORK)


def run_worker(settings: Settings, exit_when_idle: bool = False) -> None:
    backend = Backend(settings)
    prepare_or_exit(backend.prepare)
    supervisor = Supervisor(backend)

    def run_job(_job_id: str) -> None:
        supervisor.run_ready_jobs()

    backend.celery.task(run_job, name=TASK_NAME)
    worker_shutting_down.connect(lambda **_: supervisor.stop_event.set(), weak=False)
    options = "--pool solo --concurrency 1 --without-mingle --without-gossip --without-heartbeat"
    options += f" --queues {','.join(settings.queues)}"
    try:
        supervisor.require_device()
        threading.Thread(target=supervisor.send_heartbeats, daemon=True).start()
        if exit_when_idle:
            threading.Thread(target=supervisor.stop_when_idle, daemon=True).start()
        backend.celery.worker_main(["--quiet", "worker", *options.split()])
    finally:
        supervisor.close()
    sys.exit(supervisor.exit_message)  # Celery discards the argument of `WorkerShutdown`.


class Supervisor:
    def __init__(self, backend: Backend) -> None:
        self.stop_event = threading.Event()
        self.exit_message: str | None = None
        self._backend = backend
        self._id = generate_id("worker")
        self._process = ComputeProcess(backend.settings)
        self._busy_at, self._is_busy = time.monotonic(), False
        self._device_name: str | None = None

    def require_device(self) -> None:
        """Exit if the compute process cannot use its GPU, so that other workers get the jobs."""
        try:
            with suppress(BrokenProcessPool):
                self._device_name = self._process.get_device_name()
        except DeviceError as error:
            self.exit_message = f"The worker cannot run. {error}"
            raise WorkerShutdown(self.exit_message) from None

    def run_ready_jobs(self) -> None:
        """Run jobs in the scheduler's order until none is ready, whichever the message named."""
        self._is_busy = True
        # If the database is unavailable, `recover_stalled_jobs` republishes the jobs later.
        with suppress(*DATABASE_CONNECTION_ERRORS):
            while not self.stop_event.is_set() and (job := find_next_job(self._backend)):
                self._run_attempt(job)
        self._is_busy = False

    def _run_attempt(self, job: Job) -> None:
        self.require_device()
        if not self.stop_event.is_set() and (attempt := Attempt.claim_job(self._backend, job.id)):
            with bound_contextvars(job_id=job.id):
                _log.info("Started attempt %d", attempt.number)
                self._supervise_attempt(attempt, is_resumable=job.kind in _RESUMABLE_KINDS)
            publish_ready_jobs(self._backend)

    def stop_when_idle(self) -> None:
        """Stop the worker once it has had no running or pending job for `idle_seconds`."""
        timeout, pending_at = self._backend.settings.idle_seconds, time.monotonic()
        while not self.stop_event.wait(_RENEWAL_SECONDS):
            with suppress(*DATABASE_CONNECTION_ERRORS):
                if has_pending_jobs(self._backend) or self._is_busy:
                    pending_at = time.monotonic()
                elif time.monotonic() - max(pending_at, self._busy_at) >= timeout:
                    _log.info("Exiting after %g s without a job", timeout)
                    os.kill(os.getpid(), signal.SIGTERM)

    def send_heartbeats(self) -> None:
        while not self.stop_event.is_set():
            with (
                suppress(*DATABASE_CONNECTION_ERRORS),
                self._backend.database.begin_write() as session,
            ):
                now = session.execute(select(CurrentTime())).scalar_one()
                idle_seconds = time.monotonic() - self._busy_at
                row = Worker(id=self._id, queues=self._backend.settings.queues, seen_at=now)
                row.host, row.device = socket.gethostname(), self._device_name
                row.idle_since = now - idle_seconds if idle_seconds > 2 * _RENEWAL_SECONDS else None
                session.merge(row)
            # Another host may have run the jobs for which this one kept frames.
            with suppress(*DATABASE_CONNECTION_ERRORS, OSError):
                delete_unused_frames(self._backend)
            self.stop_event.wait(HEARTBEAT_SECONDS)

    def close(self) -> None:
        self.stop_event.set()
        self._process.kill()
        with suppress(*DATABASE_CONNECTION_ERRORS), self._backend.database.begin_write() as session:
            session.execute(delete(Worker).filter_by(id=self._id))

    def _supervise_attempt(self, attempt: Attempt, *, is_resumable: bool) -> None:
        future = self._process.submit(attempt.job_id, attempt.number)
        try:
            self._maintain_lease(attempt, future, self.stop_event.is_set)
            if self.stop_event.is_set():
                self._release_job(attempt, future, is_resumable=is_resumable)
            elif isinstance(future.exception(), BrokenProcessPool):
                _log.warning("The compute process has died")
                self._process.restart()
                self._retry_database_write(attempt.record_crash)
            elif error := future.exception():
                _log.warning("The job will be retried: %s", error)
                self._retry_database_write(
                    attempt.requeue_with_backoff, f"waiting to retry: {error}"
                )
        except LeaseLostError:
            if not wait([future], _CANCEL_GRACE_SECONDS).done and not self.stop_event.is_set():
                self._process.restart()

    def _retry_database_write(self, write: Callable[..., None], *arguments: str) -> None:
        """Retry during a database outage, because an expired lease would count as a crash."""
        is_outage = retry_if_exception_type(DATABASE_CONNECTION_ERRORS)
        interval, stop = wait_fixed(_RENEWAL_SECONDS), stop_when_event_set(self.stop_event)
        Retrying(retry=is_outage, wait=interval, stop=stop, reraise=True)(write, *arguments)

    def _release_job(self, attempt: Attempt, future: Future[None], *, is_resumable: bool) -> None:
        """Requeue the job at shutdown. Raises `LeaseLostError` if the task ended the attempt."""
        if is_resumable:
            self._process.request_checkpoint()
            _log.info("Waiting for a checkpoint")
            deadline = time.monotonic() + self._backend.settings.shutdown_seconds
            self._maintain_lease(attempt, future, lambda: time.monotonic() >= deadline)
        self._process.kill()
        attempt.preempt_job()

    def _maintain_lease(
        self, attempt: Attempt, future: Future[None], should_stop: Callable[[], bool]
    ) -> None:
        """Renew the lease periodically until `future` is done or `should_stop` returns True."""
        while not should_stop():
            self._busy_at = time.monotonic()
            if wait([future], _RENEWAL_SECONDS).done:
                return
            with suppress(*DATABASE_CONNECTION_ERRORS):
                attempt.renew_lease()
