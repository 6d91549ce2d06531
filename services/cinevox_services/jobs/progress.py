"""The progress of jobs, including their direct and indirect dependencies."""

from collections.abc import Sequence

from sqlalchemy import bindparam, case, func, or_, select
from sqlalchemy.orm import Session, aliased

from cinevox_services.db.models import Job, JobDependency
from cinevox_services.schemas.enums import JobState

_edges = (
    select(
        JobDependency.job_id.label("root_id"), JobDependency.dependency_id.label("dependency_id")
    )
    .where(JobDependency.job_id.in_(bindparam("job_ids", expanding=True)))
    .cte(recursive=True)
)
_is_next_edge = JobDependency.job_id == _edges.c.dependency_id
_closure = _edges.union(select(_edges.c.root_id, JobDependency.dependency_id).where(_is_next_edge))
_root = aliased(Job)
_running_label = func.min(case((Job.state == JobState.RUNNING, Job.label)))
_DEPENDENCY_TOTALS = (
    select(_root.id, func.sum(Job.cost * Job.progress), func.sum(Job.cost), _running_label)
    .join_from(_closure, Job, Job.id == _closure.c.dependency_id)
    .join(_root, _root.id == _closure.c.root_id)
    .where(or_(Job.finished_at.is_(None), Job.finished_at >= _root.created_at))
    .group_by(_root.id)
)


def compute_overall_progress(session: Session, jobs: Sequence[Job]) -> dict[str, tuple[float, str]]:
    """Return the completed fraction, weighted by cost, and the stage of each active job, by id.

    Dependencies that finished before the job was created are excluded.
    """
    job_ids = [job.id for job in jobs]
    rows = session.execute(_DEPENDENCY_TOTALS, {"job_ids": job_ids}) if jobs else ()
    totals, progress = {id: columns for id, *columns in rows}, {}
    for job in jobs:
        completed_cost, total_cost, running_label = totals.get(job.id, (0, 0, None))
        fraction = (completed_cost + job.cost * job.progress) / (total_cost + job.cost)
        default_stage = f"waiting: {running_label}" if running_label else "waiting for a worker"
        progress[job.id] = fraction, job.stage or default_stage
    return progress
