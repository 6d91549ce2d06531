"""Deletion of the cached results that this installation can compute again."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.layout import UPLOADED_ARCHITECTURE
from cinevox_science.features.policy import RepositoryPolicy
from cinevox_science.features.spec import FeatureSpec
from cinevox_services.backend import Backend
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.disk_reserve import refill_reserve, write_with_reserve
from cinevox_services.db.models import Job, Reference, Result
from cinevox_services.db.sql import select_strings
from cinevox_services.deletion import delete_rows, is_unreferenced_cache_entry
from cinevox_services.jobs.recovery import list_active_workers
from cinevox_services.jobs.transitions import has_active_dependent
from cinevox_services.jobs.versions import get_current_version, get_features_version
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.enums import JobKind, Queue
from cinevox_services.storage.verification import verify_objects


@dataclass(frozen=True)
class CacheEntry:
    """`reason` says why the result cannot be recomputed, and is None if it can."""

    id: str
    kind: str
    title: str
    size_bytes: int
    reason: str | None


def list_cache_entries(backend: Backend, unused_days: float) -> list[CacheEntry]:
    """Return the cached results that nothing uses, and verify the inputs of each."""
    is_unused = _is_unused(unused_days)
    columns = Result.id, Result.kind, Result.title, Result.size_bytes, Result.provenance, Job.queue
    with backend.database.begin_read() as session:
        query = select(*columns).join_from(Result, Job).where(is_unused)
        rows = session.execute(query.order_by(Job.last_requested_at)).all()
        input_ids = defaultdict(list)
        is_edge = Reference.dependent_id.in_(select_strings(row.id for row in rows))
        for reference in session.scalars(select(Reference).where(is_edge)):
            input_ids[reference.dependent_id].append(reference.input_id)
        workers = list_active_workers(session)
    devices = {worker.device for worker in workers if Queue.NETWORK in worker.queues}
    find_input_error = cache(lambda id: _find_input_error(backend, id))
    entries = []
    for id, kind, title, size_bytes, provenance, queue in rows:
        reason = _find_method_error(kind, provenance)
        # Networks compute in a precision that depends on the device.
        if queue == Queue.NETWORK and (device := provenance.get("device")) not in devices:
            reason = reason or f"It was computed on {device}, which no active worker has."
        reason = reason or next(filter(None, map(find_input_error, input_ids[id])), None)
        entries.append(CacheEntry(id, kind, title, size_bytes, reason))
    return entries


def delete_cache_entries(backend: Backend, ids: list[str], unused_days: float) -> set[str]:
    """Delete those of `ids` that are still unused, and return their ids."""

    def delete_unused_rows(session: Session) -> tuple[set[str], list[str]]:
        query = select(Result.id).join(Job).where(Result.id.in_(select_strings(ids)))
        unused_ids = set(session.scalars(query.where(_is_unused(unused_days))))
        return unused_ids, delete_rows(session, unused_ids)

    deleted_ids, object_keys = write_with_reserve(backend.database, delete_unused_rows)
    backend.store.delete_objects(object_keys)
    refill_reserve(backend.database)
    return deleted_ids


def _is_unused(unused_days: float) -> ColumnElement[bool]:
    is_old = Job.last_requested_at <= CurrentTime() - unused_days * 86400
    return is_unreferenced_cache_entry() & ~has_active_dependent() & is_old


def _find_method_error(kind: str, provenance: Json) -> str | None:
    if kind not in JobKind:
        return f"This release has no method for the kind {kind!r}."
    version = get_features_version(provenance.get("parameters", {}))
    if version > (max_version := get_current_version(JobKind.FEATURES)):
        return f"It has features_version={version}; this release supports at most {max_version}."
    return None


def _find_input_error(backend: Backend, input_id: str) -> str | None:
    with backend.database.begin_read() as session:
        query = select(Result.summary).filter_by(id=input_id, kind=JobKind.NETWORK)
        network_summary = session.scalar(query)
    if network_summary:
        spec, settings = FeatureSpec.from_summary(network_summary), backend.settings
        if not (spec.architecture == UPLOADED_ARCHITECTURE or registry.is_registered(spec.name)):
            return f"The feature space {spec.architecture} is not installed."
        policy = RepositoryPolicy(settings.allowed_repositories, settings.max_model_bytes)
        try:
            policy.check_spec(spec)
        except InputError as error:
            return str(error)
    if verify_objects(backend, input_id).errors:
        return f"Its input {input_id} is missing from the store, or corrupted."
    return None
