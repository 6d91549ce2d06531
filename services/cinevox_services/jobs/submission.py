"""Insertion of jobs into the job table. Jobs with equal content keys are deduplicated."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import delete, func, insert, select, update
from sqlalchemy.orm import Session

from cinevox_services.backend import Backend
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.database import require_resources
from cinevox_services.db.models import Job, JobDependency, Reference, generate_id
from cinevox_services.db.sql import select_pairs, select_strings
from cinevox_services.errors import RequestError
from cinevox_services.jobs.versions import get_current_version, get_features_version
from cinevox_services.naming import name_job
from cinevox_services.request_context import KEY_ID
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.enums import JobKind, JobState, Queue

_SPEC_COLUMNS = ("kind", "key", "label", "parameters", "queue", "cost")


def compute_content_key(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class JobSpec:
    """The specification of a job.

    `parameters` fully determine the result, and refer to immutable inputs by id. `input_ids` lists
    those ids, which blocks their deletion. `cost` is the estimated duration in seconds.
    `upload_id` is the feature upload that the job reads. Other jobs refer to it by a name whose
    values can change, so it enters the key and the inputs of every job that depends on this one.
    `predecessors` are awaited like dependencies, but only make this job faster, and enter no key.
    With `is_cached` the result can be evicted, as that of a dependency can.
    """

    kind: JobKind
    label: str
    parameters: Json
    cost: float
    input_ids: Sequence[str | None]
    dependencies: Sequence[JobSpec] = ()
    queue: Queue = Queue.COMPUTE
    is_urgent: bool = False
    upload_id: str | None = None
    predecessors: Sequence[JobSpec] = ()
    is_cached: bool = False

    @property
    def awaited_specs(self) -> list[JobSpec]:
        return [*self.dependencies, *self.predecessors]

    @property
    def version(self) -> int:
        if self.kind == JobKind.FEATURES:
            return get_features_version(self.parameters)
        return get_current_version(self.kind)

    @cached_property
    def dependency_versions(self) -> set[tuple[str, int]]:
        """(kind, version) of the direct and indirect dependencies whose version is above 1."""
        versions = {(spec.kind, spec.version) for spec in self.dependencies if spec.version > 1}
        return versions.union(*(spec.dependency_versions for spec in self.dependencies))

    @cached_property
    def upload_ids(self) -> set[str]:
        """The `upload_id` of this spec and of its direct and indirect dependencies."""
        ids = {self.upload_id} if self.upload_id else set()
        return ids.union(*(spec.upload_ids for spec in self.dependencies))

    @cached_property
    def key(self) -> str:
        versions = sorted(self.dependency_versions)
        return compute_content_key(
            self.version, self.kind, self.parameters, *versions, *sorted(self.upload_ids)
        )

    @cached_property
    def graph(self) -> dict[str, JobSpec]:
        """This spec and its direct and indirect dependencies, by key."""
        specs = {self.key: self}
        for dependency in self.awaited_specs:
            specs |= dependency.graph
        return specs


def submit_job(
    backend: Backend,
    spec: JobSpec,
    http_request: tuple[str, Json] | None = None,
    name: str | None = None,
) -> Job:
    """Run `get_or_create_job` in a new write transaction.

    `http_request` is the route and the body that requested the job, stored for resubmission.
    `name` becomes the title of its result.
    """
    _ = spec.graph  # Computes and caches the keys before the write lock is taken.
    with backend.database.begin_write() as session:
        job = get_or_create_job(session, spec, backend.settings.max_queued_requests)
        if http_request and job.state != JobState.SUCCEEDED:
            job.route, job.request_body = http_request
        if name:
            name_job(session, job, name)
        return job


def get_or_create_job(session: Session, spec: JobSpec, queue_limit: int) -> Job:
    """Return the active or succeeded job for `spec`, or create it and its dependencies.

    `spec` may come from an earlier transaction: if an input has been deleted since, this raises
    `NotFoundError`. The statement count does not depend on the number of dependencies.
    """
    key_query = select(Job.key, Job.id).where(Job.key.in_(select_strings(spec.graph)))
    existing_ids = {key: id for key, id in session.execute(key_query) if key}
    if spec.key not in existing_ids:
        query = select(func.count()).where(Job.state == JobState.QUEUED, Job.is_requested)
        if session.execute(query).scalar_one() >= queue_limit:
            raise RequestError(f"Queue limit reached: {queue_limit:,} requests. Retry later.")
    job_ids = _assign_job_ids(spec, existing_ids)
    reused_ids = select_strings(id for key, id in job_ids.items() if key in existing_ids)
    statement = update(Job).where(Job.id.in_(reused_ids)).values(last_requested_at=CurrentTime())
    session.execute(statement.values({Job.is_urgent: True}) if spec.is_urgent else statement)
    if existing_ids:
        _adopt_shared_jobs(session, existing_ids.values())
        _remove_predecessors(session, spec, existing_ids)
    if new_specs := [spec.graph[key] for key in job_ids if key not in existing_ids]:
        _insert_jobs(session, new_specs, job_ids, spec.is_urgent)
    job = session.get_one(Job, job_ids[spec.key])
    job.is_requested |= not spec.is_cached
    session.flush()
    return job


def _adopt_shared_jobs(session: Session, job_ids: Iterable[str]) -> None:
    """Move the queued `job_ids` to the requesting key from keys that have more queued jobs."""
    is_queued = Job.state == JobState.QUEUED
    query = select(Job.api_key_id, func.count()).where(is_queued).group_by(Job.api_key_id)
    counts = dict(session.execute(query).all())
    if key_ids := [id for id, count in counts.items() if count > counts.get(KEY_ID.get(), 0)]:
        is_shared = Job.id.in_(select_strings(job_ids)) & Job.api_key_id.in_(key_ids)
        session.execute(update(Job).where(is_shared, is_queued).values(api_key_id=KEY_ID.get()))


def _remove_predecessors(session: Session, spec: JobSpec, existing_ids: Mapping[str, str]) -> None:
    """A request must not wait for a predecessor that only another request needs."""
    specs = ((spec.graph[key], id) for key, id in existing_ids.items())
    ids = [id for s, id in specs if s.kind == JobKind.FEATURES and not s.awaited_specs]
    session.execute(delete(JobDependency).where(JobDependency.job_id.in_(select_strings(ids))))


def _assign_job_ids(spec: JobSpec, existing_ids: Mapping[str, str]) -> dict[str, str]:
    """Map keys to job ids, for `spec` and for the dependencies of each job that is new."""
    job_ids: dict[str, str] = {}
    pending = [spec]
    for current in pending:  # Breadth-first: the loop also visits the elements that it appends.
        if current.key in existing_ids:
            job_ids[current.key] = existing_ids[current.key]
        elif current.key not in job_ids:
            job_ids[current.key] = generate_id("job")
            pending.extend(spec.graph[current.key].awaited_specs)
    return job_ids


def _insert_jobs(
    session: Session, specs: Sequence[JobSpec], job_ids: Mapping[str, str], is_urgent: bool
) -> None:
    references = {
        (job_ids[spec.key], id)
        for spec in specs
        for id in (*spec.input_ids, *spec.upload_ids)
        if id
    }
    edges = {(job_ids[spec.key], job_ids[dep.key]) for spec in specs for dep in spec.awaited_specs}
    require_resources(session, {input_id for _, input_id in references})
    rows = [
        {name: getattr(spec, name) for name in _SPEC_COLUMNS}
        | {"id": job_ids[spec.key], Job.is_urgent.key: is_urgent, "is_requested": False}
        | {"api_key_id": KEY_ID.get()}
        for spec in specs
    ]
    session.execute(insert(Job), rows)
    for table, pairs in ((JobDependency, edges), (Reference, references)):
        session.execute(insert(table).from_select(list(table.__table__.c), select_pairs(pairs)))
