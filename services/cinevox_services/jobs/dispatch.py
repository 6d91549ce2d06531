"""Publication of ready jobs to the broker, which wakes the idle workers of their queues."""

import logging
from functools import cache

from kombu.exceptions import OperationalError
from sqlalchemy import ColumnElement, and_, exists, select, update
from sqlalchemy.orm import aliased

from cinevox_services.backend import Backend
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import Job, JobDependency
from cinevox_services.jobs.broker import TASK_NAME
from cinevox_services.schemas.enums import JobState

_log = logging.getLogger(__name__)
_RETRY_POLICY = {"max_retries": 1}


@cache
def is_ready() -> ColumnElement[bool]:
    """The SQL condition that a job is queued, is past its backoff, and has only succeeded
    dependencies."""
    dependency = aliased(Job)
    is_blocked = exists().where(
        JobDependency.job_id == Job.id,
        JobDependency.dependency_id == dependency.id,
        dependency.state != JobState.SUCCEEDED,
    )
    return and_(Job.state == JobState.QUEUED, Job.not_before <= CurrentTime(), ~is_blocked)


def publish_ready_jobs(backend: Backend) -> None:
    is_unpublished = and_(Job.published_at.is_(None), is_ready())
    with backend.database.begin_read() as session:
        if not session.scalar(select(exists().where(is_unpublished))):
            return
    with backend.database.begin_write() as session:
        statement = update(Job).where(is_unpublished).values(published_at=CurrentTime())
        jobs = session.execute(statement.returning(Job.id, Job.queue)).all()
    try:
        for id, queue in jobs:
            backend.celery.send_task(TASK_NAME, [id], queue=str(queue), retry_policy=_RETRY_POLICY)
    except OperationalError as error:
        _log.warning("The broker is unavailable; recovery will republish the jobs: %s", error)
