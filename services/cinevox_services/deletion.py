"""Deletion of resources. Requested results block the deletion of their inputs; cached results are
deleted with their inputs.

A cached result is the result of a job that was never requested. These functions run under the write
lock, so their statement count does not depend on the number of cached results.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, delete, exists, func, select
from sqlalchemy.orm import Session

from cinevox_services.db.models import Blob, FeatureUpload, Job, Reference, Resource, Result
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import ConflictError
from cinevox_services.jobs.transitions import get_active_dependents, has_active_dependent
from cinevox_services.naming.dependents import build_dependents_error
from cinevox_services.schemas.enums import ACTIVE_STATES, UPLOADED_PREFIX, JobKind


def delete_resource(session: Session, resource: Resource) -> list[str]:
    """Delete the rows of `resource`. Return its object keys, to be deleted after the commit."""
    if isinstance(resource, Job):
        _require_deletable_job(session, resource)
        session.delete(resource)
        return []
    if isinstance(resource, Result) and resource.details.get("built_in"):
        raise ConflictError(f"{resource.id} is built in and cannot be deleted.")
    if resource.id.startswith(UPLOADED_PREFIX):
        raise ConflictError(f"{resource.id} is deleted with its last item of /features/uploads.")
    cached_ids, blocking_ids = _find_dependents(session, resource.id)
    if blocking_ids:
        raise build_dependents_error(session, resource, blocking_ids)
    inputs = select(Reference.input_id).where(Reference.dependent_id == resource.id)
    bases = select(Result.id).where(Result.id.in_(inputs), Result.kind == JobKind.BASIS)
    basis_ids = session.scalars(bases).all()
    keys = delete_rows(session, {resource.id, *cached_ids})
    if not isinstance(resource, Result):
        session.delete(resource)
    if isinstance(resource, FeatureUpload):
        session.flush()
        if not session.scalar(select(exists().where(FeatureUpload.name == resource.name))):
            keys += delete_rows(session, [resource.network])
    # A basis occupies several gigabytes, so it is deleted with the last model that references it.
    for basis_id in basis_ids:
        cached_ids, blocking_ids = _find_dependents(session, basis_id)
        if not blocking_ids:
            keys += delete_rows(session, {basis_id, *cached_ids})
    return keys


def is_unreferenced_cache_entry() -> ColumnElement[bool]:
    """The SQL condition that `Job` was never requested, and that nothing references its result."""
    return ~Job.is_requested & ~exists().where(Reference.input_id == Job.result)


def evict_cached_results(session: Session, max_bytes: int) -> list[str]:
    """Evict the least recently requested cached results until at most `max_bytes` remain.

    Returns their object keys. A basis that a model references is never evicted, because recomputing
    it can flip the signs of its components.
    """
    rows = session.execute(
        select(Job.result, func.sum(Blob.size), has_active_dependent())
        .join(Blob, Blob.owner == Job.result)
        .where(is_unreferenced_cache_entry())
        .group_by(Job.id)
        .order_by(Job.last_requested_at)
    ).all()
    excess_bytes, evicted_ids = sum(size for _, size, _ in rows) - max_bytes, []
    for id, size, has_dependent in rows:
        if excess_bytes > 0 and id and not has_dependent:
            evicted_ids.append(id)
            excess_bytes -= size
    return delete_rows(session, evicted_ids)


def _require_deletable_job(session: Session, job: Job) -> None:
    if job.state in ACTIVE_STATES:
        raise ConflictError(f"Job {job.id} is {job.state}. Cancel it first.")
    if job.result:
        raise build_dependents_error(session, job, [job.result])


def _find_dependents(session: Session, resource_id: str) -> tuple[set[str], list[str]]:
    """Return the ids of the cached results derived from a resource, and those of the resources
    that block its deletion."""
    cached_ids: set[str] = set()
    blocking_ids: set[str] = set()
    dependent_id = Reference.dependent_id
    is_cached = exists().where(Job.result == dependent_id, ~Job.is_requested)
    frontier = {resource_id}
    while frontier:
        query = select(dependent_id, is_cached).where(
            Reference.input_id.in_(select_strings(frontier))
        )
        rows = session.execute(query.distinct()).all()
        blocking_ids.update(id for id, is_cached_result in rows if not is_cached_result)
        frontier = {id for id, is_cached_result in rows if is_cached_result} - cached_ids
        cached_ids |= frontier
    producers = select(Job.id).where(Job.result.in_(select_strings({resource_id, *cached_ids})))
    blocking_ids.update(get_active_dependents(session, session.scalars(producers).all()))
    return cached_ids, sorted(blocking_ids)


def delete_rows(session: Session, resource_ids: Collection[str]) -> list[str]:
    """Delete the resources' blobs, references, jobs and `Result` rows. Return the object keys."""
    ids = select_strings(resource_ids)
    keys = session.scalars(delete(Blob).where(Blob.owner.in_(ids)).returning(Blob.key)).all()
    session.execute(delete(Reference).where(Reference.dependent_id.in_(ids)))
    session.execute(delete(Job).where(Job.result.in_(ids)))
    session.execute(delete(Result).where(Result.id.in_(ids)))
    return list(keys)
