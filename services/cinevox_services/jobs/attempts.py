"""One attempt at a job: claimed once, leased, and fenced by its attempt number."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import delete, func, insert, literal, select, update
from sqlalchemy.orm import Session

from cinevox_services.backend import Backend
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import Blob, Job, Reference, Result
from cinevox_services.db.sql import select_strings
from cinevox_services.jobs import transitions
from cinevox_services.jobs.dispatch import is_ready
from cinevox_services.naming import assign_title
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.enums import JobState
from cinevox_services.storage.arrays import StagedObjects

_MAX_BACKOFF_SECONDS = 30


class LeaseLostError(Exception):
    """The job was cancelled, or another attempt has claimed it."""


@dataclass(frozen=True)
class Attempt:
    backend: Backend
    job_id: str
    number: int

    @classmethod
    def claim_job(cls, backend: Backend, job_id: str) -> Attempt | None:
        """Start an attempt. Return None if the job is not ready, as on a duplicate delivery."""
        statement = update(Job).values(
            state=JobState.RUNNING,
            stage="starting",
            attempt=Job.attempt + 1,
            lease_until=CurrentTime() + backend.settings.lease_seconds,
            claimed_at=CurrentTime(),
            started_at=func.coalesce(Job.started_at, CurrentTime()),
        )
        statement = statement.where(Job.id == job_id, is_ready())
        with backend.database.begin_write() as session:
            number = session.scalar(statement.returning(Job.attempt))
        return None if number is None else cls(backend, job_id, number)

    def renew_lease(self) -> None:
        with self._open_fenced_transaction() as (_, job):
            job.lease_until = CurrentTime() + self.backend.settings.lease_seconds

    def report_progress(self, progress: float, stage: str) -> None:
        with self._open_fenced_transaction() as (_, job):
            job.progress, job.stage = max(job.progress, progress), stage

    def save_checkpoint(self, state: Json, staged_objects: StagedObjects) -> None:
        """Commit `staged_objects` and store `state`, from which a later attempt resumes.

        `state["file"]` may be the key of an object, which the next checkpoint deletes.
        """
        with self._open_fenced_transaction() as (session, job):
            obsolete_keys = _release_checkpoint_file(session, job)
            staged_objects.commit_objects(session, job.id)
            job.checkpoint = state
        self.backend.store.delete_objects(obsolete_keys)

    def record_success(
        self, result: Result, staged_objects: StagedObjects, retained_ids: Sequence[str] = ()
    ) -> None:
        """Commit `result` atomically. It references the job's inputs and `retained_ids`."""
        with self._open_fenced_transaction() as (session, job):
            obsolete_keys = _release_checkpoint_file(session, job)
            result.name = job.name
            session.add(result)
            session.execute(update(Blob).filter_by(owner=job.id).values(owner=result.id))
            staged_objects.commit_objects(session, result.id)
            inputs = select(Reference.input_id).where(Reference.dependent_id == job.id)
            input_ids = inputs.union(select_strings(retained_ids)).subquery()
            references = select(literal(result.id), input_ids)
            session.execute(insert(Reference).from_select(list(Reference.__table__.c), references))
            session.flush()
            assign_title(session, result)
            job.result, job.progress = result.id, 1.0
            transitions.finalize_jobs(session, [job.id], JobState.SUCCEEDED)
        self.backend.store.delete_objects(obsolete_keys)

    def record_failure(self, error: str) -> None:
        with self._open_fenced_transaction() as (session, job):
            transitions.fail_job(session, job, error)

    def record_crash(self) -> None:
        with self._open_fenced_transaction() as (session, job):
            transitions.record_crash(session, job)

    def record_io_error(self) -> int:
        """Increment the job's count of attempts that failed on I/O, and return the new count."""
        with self._open_fenced_transaction() as (_, job):
            job.io_error_count += 1
            return job.io_error_count

    def requeue_with_backoff(self, stage: str | None = None) -> None:
        """Requeue the job after an outage, which does not count as a crash."""
        with self._open_fenced_transaction() as (session, job):
            transitions.requeue_job(session, job, min(self.number, _MAX_BACKOFF_SECONDS), stage)

    def preempt_job(self) -> None:
        """Requeue the job for an immediate claim, keeping its checkpoint and its crash count."""
        with self._open_fenced_transaction() as (session, job):
            transitions.requeue_job(session, job)

    @contextmanager
    def _open_fenced_transaction(self) -> Iterator[tuple[Session, Job]]:
        with self.backend.database.begin_write() as session:
            query = select(Job).filter_by(id=self.job_id, attempt=self.number)
            job = session.scalar(query.filter_by(state=JobState.RUNNING))
            if job is None:
                raise LeaseLostError
            yield session, job


def _release_checkpoint_file(session: Session, job: Job) -> list[str]:
    keys = [job.checkpoint["file"]] if job.checkpoint.get("file") else []
    session.execute(delete(Blob).where(Blob.key.in_(keys)))
    return keys
