"""Job status, cancellation and deletion."""

import asyncio
import time
from collections.abc import AsyncIterable, Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.sse import EventSourceResponse
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from cinevox_api import resources
from cinevox_api.resources import BackendDep, Page, PageQuery, ResponseModel, Timestamp
from cinevox_services.db.database import build_not_found_error, get_or_raise, is_valid_id
from cinevox_services.db.disk_reserve import write_with_reserve
from cinevox_services.db.models import Job
from cinevox_services.errors import NotFoundError
from cinevox_services.jobs import transitions
from cinevox_services.jobs.progress import compute_overall_progress
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.enums import ACTIVE_STATES, JobState

router = APIRouter(tags=["jobs"])

_SELECT_BY_IDS = select(Job).where(Job.id.in_(bindparam("ids", expanding=True)))


class JobResponse(ResponseModel):
    kind: str
    label: str
    name: str | None
    route: str | None
    state: JobState
    progress: float
    stage: str | None
    result: str | None
    error: str | None
    started_at: Timestamp | None
    finished_at: Timestamp | None

    @classmethod
    def from_jobs(cls, session: Session, jobs: Sequence[Job]) -> list[JobResponse]:
        active_jobs = [job for job in jobs if job.state in ACTIVE_STATES]
        progress = compute_overall_progress(session, active_jobs)
        responses = [cls.model_validate(job) for job in jobs]
        for response in responses:
            response.progress, response.stage = progress.get(response.id, (response.progress, None))
        return responses

    @classmethod
    def from_job(cls, session: Session, job: Job) -> JobResponse:
        return cls.from_jobs(session, [job])[0]


class JobPageQuery(PageQuery):
    state: JobState | None = None


def fetch_jobs(session: Session, ids: set[str]) -> dict[str, JobResponse]:
    jobs = session.scalars(_SELECT_BY_IDS, {"ids": list(filter(is_valid_id, ids))}).all()
    return {response.id: response for response in JobResponse.from_jobs(session, jobs)}


async def _load_job(request: Request, id: str) -> JobResponse:
    job: JobResponse | None = await request.app.state.job_loader.load_value(id)
    if job is None:
        raise build_not_found_error(Job, id)
    return job


@router.get("/jobs")
def list_jobs(backend: BackendDep, paging: Annotated[JobPageQuery, Query()]) -> Page[JobResponse]:
    query = select(Job).filter_by(state=paging.state) if paging.state else select(Job)
    with backend.database.begin_read() as session:
        jobs, cursor = resources.fetch_page(session, Job, query, paging)
        return Page(items=JobResponse.from_jobs(session, jobs), next=cursor)


@router.get("/jobs/{id}")
async def get_job(
    request: Request, id: str, wait: Annotated[float, Query(ge=0, le=86400)] = 0
) -> JobResponse:
    """A job. With `wait`, the request blocks until the job ends or `wait` seconds elapse."""
    deadline, job = time.monotonic() + wait, await _load_job(request, id)
    while job.state in ACTIVE_STATES and (remaining_seconds := deadline - time.monotonic()) > 0:
        # The interval grows with the job's age: low latency for short jobs, low load for long.
        age_seconds = abs(time.time() - job.created_at.timestamp())
        await asyncio.sleep(min(0.02 + age_seconds / 50, 0.5, remaining_seconds))
        job = await _load_job(request, id)
    return job


@router.get("/jobs/{id}/events", response_class=EventSourceResponse)
async def follow_job(
    request: Request, job: Annotated[JobResponse, Depends(_load_job)]
) -> AsyncIterable[JobResponse]:
    """The job as server-sent events: one now and one on each change, until it ends."""
    yield job
    while job.state in ACTIVE_STATES:
        await asyncio.sleep(0.2)
        try:
            previous_job, job = job, await _load_job(request, job.id)
        except NotFoundError:
            return
        if job != previous_job:
            yield job


@router.get("/jobs/{id}/request")
def get_job_request(backend: BackendDep, id: str) -> Json:
    """The body of the job's request. Post it to the job's `route` to run the job again."""
    with backend.database.begin_read() as session:
        request_body = get_or_raise(session, Job, id).request_body
    if request_body is None:
        raise NotFoundError(f"Job {id} has no stored request: its `route` is null.")
    return request_body


@router.post("/jobs/{id}/cancel")
def cancel_job(backend: BackendDep, id: str) -> JobResponse:
    """Cancel a job, and the dependencies that no other job requires."""

    def cancel_in_transaction(session: Session) -> JobResponse:
        job = get_or_raise(session, Job, id)
        transitions.cancel_job_tree(session, job)
        return JobResponse.from_job(session, job)

    # An active job blocks the deletion of its inputs, so cancellation must work on a full disk.
    return write_with_reserve(backend.database, cancel_in_transaction)


@router.delete("/jobs/{id}", status_code=204)
def delete_job(backend: BackendDep, id: str) -> None:
    """Delete a failed or cancelled job. A job that succeeded is deleted with its result."""
    resources.delete_and_clean_up(backend, lambda session: get_or_raise(session, Job, id))
