"""Recovery from lost workers and messages. It is idempotent, and any gateway may run it."""

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from cinevox_services.backend import Backend
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import Job, Worker
from cinevox_services.jobs import transitions
from cinevox_services.jobs.dispatch import is_ready, publish_ready_jobs
from cinevox_services.schemas.enums import JobState

HEARTBEAT_SECONDS = 2.0
_HEARTBEAT_TIMEOUT_SECONDS = 15.0
_UNCLAIMED_SECONDS = 5.0


def list_active_workers(session: Session) -> list[Worker]:
    is_active = Worker.seen_at > CurrentTime() - _HEARTBEAT_TIMEOUT_SECONDS
    return list(session.scalars(select(Worker).where(is_active).order_by(Worker.id)))


def recover_stalled_jobs(backend: Backend) -> None:
    """Record a crash for each job whose lease has expired, and republish lost messages."""
    with backend.database.begin_write() as session:
        expired = select(Job).where(Job.state == JobState.RUNNING, Job.lease_until < CurrentTime())
        for job in session.scalars(expired).all():
            if job.state == JobState.RUNNING:
                transitions.record_crash(session, job)
        is_stale = Worker.seen_at < CurrentTime() - _HEARTBEAT_TIMEOUT_SECONDS
        session.execute(delete(Worker).where(is_stale))
        # If a job is ready while a worker on its queue stays idle, the broker lost the message.
        cutoff = CurrentTime() - _UNCLAIMED_SECONDS
        queue_lists = session.scalars(select(Worker.queues).where(Worker.idle_since < cutoff))
        if queues := {queue for queue_list in queue_lists for queue in queue_list}:
            is_lost = is_ready() & (Job.published_at < cutoff) & Job.queue.in_(queues)
            session.execute(update(Job).where(is_lost).values(published_at=None))
    publish_ready_jobs(backend)


def reset_jobs_after_restart(session: Session) -> None:
    """Invalidate all leases, messages and heartbeats. Requires that no worker is running."""
    session.execute(update(Job).filter_by(state=JobState.RUNNING).values(lease_until=0))
    session.execute(update(Job).filter_by(state=JobState.QUEUED).values(published_at=None))
    session.execute(delete(Worker))
