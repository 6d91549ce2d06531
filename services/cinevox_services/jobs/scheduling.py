"""The order in which workers claim jobs: urgent jobs first, round-robin between API keys, and each
key's oldest job first.

The order is read from the job table. A queue message only wakes a worker.
"""

import math

from sqlalchemy import ColumnElement, Select, exists, select
from sqlalchemy.orm import Session

from cinevox_services.backend import Backend
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import Job, Reference
from cinevox_services.jobs.dispatch import is_ready
from cinevox_services.schemas.enums import JobKind, JobState

# An idle worker claims a job within this time of its publication.
_CLAIM_SECONDS = 0.5


def find_next_job(backend: Backend) -> Job | None:
    """Return the ready job that this worker should claim."""
    with backend.database.begin_read() as session:
        return _select_next_job(session, Job.queue.in_(backend.settings.queues))


def should_preempt(backend: Backend, job_id: str) -> bool:
    """Whether the running `job_id`, which has just saved a checkpoint, should be requeued.

    It yields to an urgent job unless it is one, and to another key's equally urgent job with less
    remaining work. Two long jobs therefore never alternate at every checkpoint. Training yields
    only to urgent jobs, because resuming it costs a pass over all clips.
    """
    with backend.database.begin_read() as session:
        running, waiting = (
            session.get(Job, job_id),
            _select_next_job(session, Job.queue.in_(backend.settings.queues)),
        )
        now = session.execute(select(CurrentTime())).scalar_one()
    if not (running and waiting) or (waiting.published_at or now) > now - _CLAIM_SECONDS:
        return False
    if waiting.is_urgent != running.is_urgent:
        return waiting.is_urgent
    if running.kind == JobKind.NETWORK:
        return False
    is_shorter = _estimate_remaining_seconds(waiting) < _estimate_remaining_seconds(running)
    return waiting.api_key_id != running.api_key_id and is_shorter


def has_pending_jobs(backend: Backend) -> bool:
    """Whether a job in this worker's queues is ready, or can become ready without a new worker."""
    is_queued = (Job.state == JobState.QUEUED) & Job.queue.in_(backend.settings.queues)
    is_available = exists().where(is_queued, is_ready() | (Job.not_before > CurrentTime()))
    is_any_running = exists().where(Job.state == JobState.RUNNING)
    with backend.database.begin_read() as session:
        return bool(
            session.scalar(select(is_available | exists().where(is_queued) & is_any_running))
        )


def _estimate_remaining_seconds(job: Job) -> float:
    return job.cost * (1 - job.progress)


def _select_next_job(session: Session, is_in_queues: ColumnElement[bool]) -> Job | None:
    for is_urgent in (True, False):
        is_queued = (Job.state == JobState.QUEUED) & (Job.is_urgent == is_urgent)
        key_ids = session.scalars(select(Job.api_key_id).where(is_queued).distinct()).all()
        turns = []
        for key_id in key_ids:
            jobs = select(Job).where(Job.api_key_id == key_id, is_in_queues)
            ready_jobs = jobs.where(is_queued, is_ready()).order_by(Job.created_at).limit(1)
            if oldest_job := session.scalar(ready_jobs):
                claimed_jobs = jobs.where(Job.claimed_at.is_not(None))
                last_job = session.scalar(claimed_jobs.order_by(Job.claimed_at.desc()).limit(1))
                last_claim_time = (last_job and last_job.claimed_at) or -math.inf
                job = _select_job_of_same_video(session, last_job, ready_jobs) or oldest_job
                turns.append((last_claim_time, oldest_job.created_at, job))
        if turns:
            return min(turns, key=lambda turn: turn[:2])[2]
    return None


def _select_job_of_same_video(
    session: Session, last_job: Job | None, ready_jobs: Select[Job]
) -> Job | None:
    """The extractions of one video are consecutive, so that their shared frames are freed early."""
    if last_job is None or last_job.kind != JobKind.FEATURES:
        return None
    # Only active jobs reference the video under a job id, so this set is small.
    query = select(Job.id).join(Reference, Reference.dependent_id == Job.id)
    query = query.where(Reference.input_id == last_job.parameters["video"])
    job_ids = session.scalars(query.where(Job.kind == JobKind.FEATURES)).all()
    return session.scalar(ready_jobs.where(Job.id.in_(job_ids))) if job_ids else None
