"""Job state transitions, and their propagation to dependents and dependencies.

These run under the write lock. Their statement count grows with the depth of the dependency graph,
never with the number of jobs in it.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, delete, exists, select, update
from sqlalchemy.orm import Session, aliased

from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import Blob, Job, JobDependency, Reference
from cinevox_services.db.sql import select_strings
from cinevox_services.db.validation import escape_invalid_characters
from cinevox_services.errors import ConflictError
from cinevox_services.naming.dependents import build_dependents_error
from cinevox_services.schemas.enums import ACTIVE_STATES, JobState

_MAX_CRASH_COUNT = 3
_CRASH_ERROR = (
    f"The job's process crashed or was killed {_MAX_CRASH_COUNT} times. The usual cause is "
    "insufficient memory: use a smaller frame_size, fewer voxels or a larger machine."
)


def get_active_dependents(session: Session, job_ids: Collection[str]) -> list[str]:
    """Return the ids of the active jobs that depend directly on any of `job_ids`."""
    is_edge = JobDependency.dependency_id.in_(select_strings(job_ids))
    query = select(Job.id).where(Job.id.in_(select(JobDependency.job_id).where(is_edge)))
    return list(session.scalars(query.where(Job.state.in_(ACTIVE_STATES))))


def has_active_dependent() -> ColumnElement[bool]:
    """The SQL condition that a queued or running job depends on `Job`."""
    dependent = aliased(Job)
    state = select(dependent.state).where(dependent.id == JobDependency.job_id).scalar_subquery()
    return exists().where(JobDependency.dependency_id == Job.id, state.in_(ACTIVE_STATES))


def finalize_jobs(
    session: Session, job_ids: Collection[str], state: JobState, error: str | None = None
) -> None:
    """Move the jobs to the final `state`, and release their checkpoints and inputs."""
    ids = select_strings(job_ids)
    statement = update(Job).where(Job.id.in_(ids)).values(state=state, finished_at=CurrentTime())
    statement = statement.values(error=error, stage=None, lease_until=None, checkpoint={})
    session.execute(statement if state == JobState.SUCCEEDED else statement.values(key=None))
    session.execute(delete(Blob).where(Blob.owner.in_(ids)))
    session.execute(delete(Reference).where(Reference.dependent_id.in_(ids)))


def fail_job(session: Session, job: Job, error: str) -> None:
    """Fail `job` and its transitive dependents, whose errors include the label of `job`."""
    # The message may quote a file's content, and must be stored whatever it contains.
    error = escape_invalid_characters(error)
    finalize_jobs(session, [job.id], JobState.FAILED, error)
    failed_ids, frontier = [job.id], [job.id]
    while frontier := get_active_dependents(session, frontier):
        finalize_jobs(session, frontier, JobState.FAILED, f"{job.label} failed. {error}")
        failed_ids += frontier
    _cancel_unused_dependencies(session, failed_ids)


def cancel_job_tree(session: Session, job: Job) -> None:
    if job.state == JobState.CANCELLED:
        return
    if job.state not in ACTIVE_STATES:
        raise ConflictError(f"Job {job.id} has already {job.state}.")
    if dependent_ids := get_active_dependents(session, [job.id]):
        raise build_dependents_error(session, job, dependent_ids)
    finalize_jobs(session, [job.id], JobState.CANCELLED)
    _cancel_unused_dependencies(session, [job.id])


def requeue_job(
    session: Session, job: Job, delay_seconds: float = 0.0, stage: str | None = None
) -> None:
    stage = stage and escape_invalid_characters(stage)
    job.state, job.stage, job.lease_until, job.published_at = JobState.QUEUED, stage, None, None
    job.not_before = session.execute(select(CurrentTime())).scalar_one() + delay_seconds


def record_crash(session: Session, job: Job) -> None:
    job.crash_count += 1
    if job.crash_count < _MAX_CRASH_COUNT:
        requeue_job(session, job)
    else:
        fail_job(session, job, _CRASH_ERROR)


def _cancel_unused_dependencies(session: Session, finished_ids: Collection[str]) -> None:
    """Recursively cancel the dependencies of `finished_ids` that were never requested and have no
    active dependent."""
    is_edge = JobDependency.job_id.in_(select_strings(finished_ids))
    query = select(Job.id).where(Job.id.in_(select(JobDependency.dependency_id).where(is_edge)))
    query = query.where(Job.state.in_(ACTIVE_STATES), ~Job.is_requested, ~has_active_dependent())
    if unused_ids := session.scalars(query).all():
        finalize_jobs(session, unused_ids, JobState.CANCELLED)
        _cancel_unused_dependencies(session, unused_ids)
