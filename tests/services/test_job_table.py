"""The job table's invariants, on a real database, store and broker. The tests act as the worker."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import select, update

from cinevox_api.app import create_app, prepare_backend
from cinevox_services.backend import Backend
from cinevox_services.db.models import Base, Job, Result, Worker, generate_id
from cinevox_services.errors import RequestError, StoreMismatchError
from cinevox_services.jobs.attempts import Attempt, LeaseLostError
from cinevox_services.jobs.dispatch import is_ready, publish_ready_jobs
from cinevox_services.jobs.recovery import recover_stalled_jobs
from cinevox_services.jobs.submission import JobSpec, get_or_create_job
from cinevox_services.keys import add_key
from cinevox_services.schemas.enums import JobKind, JobState, Queue
from cinevox_services.settings import Settings
from cinevox_services.storage.arrays import StagedObjects
from cinevox_services.storage.garbage_collection import delete_orphaned_objects


def build_spec(label, dependencies=()):
    return JobSpec(JobKind.GROUP, label, {"label": label}, 1, [], dependencies)


def create_job(backend, label, dependencies=(), queue_limit=10):
    with backend.database.begin_write() as session:
        return get_or_create_job(session, build_spec(label, dependencies), queue_limit).id


def complete_attempt(attempt):
    """Commit a result with one object, and return the object's key."""
    staged_objects = StagedObjects(attempt.backend.store, f"jobs/{attempt.job_id}/{attempt.number}")
    key = staged_objects.put_bytes(b"output")
    result = Result(id=generate_id("result"), kind=JobKind.GROUP, title="", summary={})
    attempt.record_success(result, staged_objects)
    return key


def count_messages(backend):
    with backend.celery.connection_for_write() as connection:
        return connection.default_channel.queue_declare("algebra").message_count


def test_migrations_match_models(backend):
    with backend.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_concurrent_deliveries_claim_once(backend):
    job_id = create_job(backend, "a")
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: Attempt.claim_job(backend, job_id), range(8)))
    assert sum(claim is not None for claim in claims) == 1


def test_expired_attempt_is_fenced(backend):
    job_id = create_job(backend, "a")
    stale_attempt = Attempt.claim_job(backend, job_id)
    time.sleep(0.1)
    recover_stalled_jobs(backend)
    current_attempt = Attempt.claim_job(backend, job_id)
    for write in (
        stale_attempt.renew_lease,
        stale_attempt.record_crash,
        stale_attempt.record_io_error,
        lambda: stale_attempt.record_failure("stale"),
        lambda: complete_attempt(stale_attempt),
    ):
        with pytest.raises(LeaseLostError):
            write()
    assert [current_attempt.record_io_error(), current_attempt.record_io_error()] == [1, 2]
    committed_key = complete_attempt(current_attempt)
    backend.store.put_object("unrelated/object", b"content")
    delete_orphaned_objects(backend, grace_seconds=-1)
    keys = {entry["path"] for entry in backend.store.list_objects()}
    assert keys == {committed_key, "identity", "unrelated/object"}
    with backend.database.begin_read() as session:
        assert len(session.scalars(select(Result)).all()) == 1


def test_job_is_published_once_after_dependencies_succeed(backend):
    job_id = create_job(backend, "fit", [build_spec("dependency")])
    publish_ready_jobs(backend)
    publish_ready_jobs(backend)
    assert count_messages(backend) == 1
    assert Attempt.claim_job(backend, job_id) is None
    complete_attempt(Attempt.claim_job(backend, create_job(backend, "dependency")))
    publish_ready_jobs(backend)
    assert count_messages(backend) == 2


def test_lost_message_is_republished_only_if_worker_is_idle(backend):
    job_id = create_job(backend, "a")
    for idle_since, expected_count in ((None, 0), (0.0, 1)):
        with backend.database.begin_write() as session:
            session.get(Job, job_id).published_at = 0
            session.merge(
                Worker(id="worker", queues=["algebra"], seen_at=time.time(), idle_since=idle_since)
            )
        recover_stalled_jobs(backend)
        assert count_messages(backend) == expected_count


def test_queue_limit_rejects_new_job(backend):
    job_id = create_job(backend, "a")
    assert create_job(backend, "a", queue_limit=1) == job_id
    with pytest.raises(RequestError, match="limit"):
        create_job(backend, "b", queue_limit=1)


def test_enum_columns_store_values_and_load_members(backend):
    job_id = create_job(backend, "a")
    with backend.database.begin_read() as session:
        job = session.get(Job, job_id)
        row = session.connection().exec_driver_sql("SELECT kind, state, queue FROM jobs").one()
    assert row == ("group", "queued", "algebra")
    assert job.kind is JobKind.GROUP and job.state is JobState.QUEUED and job.queue is Queue.COMPUTE


@pytest.mark.parametrize("backend", ["embedded"], indirect=True)
def test_unknown_kind_is_claimable_and_listed(backend):
    prepare_backend(backend)
    job_id = create_job(backend, "a")
    with backend.database.begin_write() as session:
        add_key(session, "test", "admin", "secret")
        session.execute(update(Job).values(kind="future"))
    complete_attempt(Attempt.claim_job(backend, job_id))
    with backend.database.begin_write() as session:
        session.execute(update(Result).filter_by(kind=JobKind.GROUP).values(kind="future"))
    http = TestClient(create_app(backend), headers={"Authorization": "Bearer secret"})
    for route in ("/jobs", "/results"):
        assert "future" in {resource["kind"] for resource in http.get(route).json()["items"]}
    assert 'kind="future"' in http.get("/metrics").text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 1), st.data())
def test_stored_array_slices_match_numpy(backend, row_count, column_count, axis, data):
    array = np.random.default_rng(0).normal(size=(row_count, column_count)).astype(np.float16)
    writer = StagedObjects(backend.store, "jobs/test").create_writer(axis)
    for tile in np.array_split(array, data.draw(st.integers(1, array.shape[axis])), axis):
        writer.append(tile)
    stored_array = writer.finish()
    start = data.draw(st.integers(0, column_count - 1))
    stop = data.draw(st.integers(start + 1, column_count + 2))
    assert np.array_equal(stored_array[:, start:stop], array[:, start:stop])
    npy_bytes = b"".join(stored_array.iter_npy_chunks(np.dtype("f4")))
    assert np.array_equal(np.load(io.BytesIO(npy_bytes)), array)


def test_prepare_rejects_store_of_another_database(backend, tmp_path):
    other_backend = Backend(Settings(data=tmp_path / "other", store_url=backend.settings.store_url))
    with pytest.raises(StoreMismatchError, match="have different identities"):
        other_backend.prepare()


def test_request_does_not_wait_for_the_predecessor_of_another(backend):
    spec = replace(build_spec("trunk"), kind=JobKind.FEATURES)
    with backend.database.begin_write() as session:
        first = get_or_create_job(session, replace(spec, predecessors=[build_spec("a")]), 10)
        assert session.scalar(select(Job.id).where(is_ready())) != first.id
        assert get_or_create_job(session, spec, 10).id == first.id
        assert first.id in session.scalars(select(Job.id).where(is_ready())).all()
