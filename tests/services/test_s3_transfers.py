"""Downloads from SeaweedFS through a faulty connection, and the retries of the jobs that read."""

from datetime import timedelta

import numpy as np
import pytest

from cinevox_services.backend import Backend
from cinevox_services.db.models import Job
from cinevox_services.jobs.attempts import Attempt
from cinevox_services.jobs.submission import JobSpec, get_or_create_job
from cinevox_services.settings import Settings
from cinevox_services.storage import s3
from cinevox_services.storage.arrays import StagedObjects
from cinevox_workers.runtime import execution
from cinevox_workers.runtime.errors import BackendUnavailableError
from tests.support.proxy import FaultProxy

CONTENT = np.random.default_rng(0).bytes(3 * 2**20 + 5)


@pytest.fixture
def proxy(servers):
    with FaultProxy(servers.ports["8333"]) as proxy:
        yield proxy


@pytest.fixture
def backend(servers, proxy, tmp_path, monkeypatch):
    # Every fault then occurs after obstore has stopped retrying, as in a long download.
    monkeypatch.setattr(s3, "RETRY_TIMEOUT", timedelta(0))
    url = servers.create_urls()["store_url"].replace(f":{proxy.upstream_port}", f":{proxy.port}")
    backend = Backend(Settings(data=tmp_path, store_url=url))
    backend.prepare()
    yield backend
    backend.database.close()


@pytest.fixture
def object_key(backend):
    staged_objects = StagedObjects(backend.store, "uploads/upload_1")
    key = staged_objects.put_bytes(CONTENT)
    with backend.database.begin_write() as session:
        staged_objects.commit_objects(session, "video_1")
    return key


def test_download_resumes_after_connection_loss(backend, proxy, object_key, tmp_path):
    proxy.max_response_bytes = 400_000
    assert backend.store.fetch_file(object_key, tmp_path).read_bytes() == CONTENT
    assert proxy.connection_count >= 6
    assert backend.store.read_range(object_key, 7, 2**21, len(CONTENT)) == CONTENT[7 : 2**21]


def test_download_resumes_after_request_timeout(backend, proxy, object_key, monkeypatch):
    monkeypatch.setattr(s3, "REQUEST_TIMEOUT", timedelta(seconds=1))
    proxy.delay_seconds, proxy.connection_count = 0.05, 0
    assert b"".join(Backend(backend.settings).store.stream_object(object_key)) == CONTENT
    assert proxy.connection_count >= 3


def test_io_error_retries_are_limited_except_during_outage(backend, proxy, object_key, monkeypatch):
    monkeypatch.setattr(execution, "_backend", backend, raising=False)
    monkeypatch.setitem(execution.TASKS, "test", lambda context: context.fetch_file(object_key))
    with backend.database.begin_write() as session:
        job_id = get_or_create_job(session, JobSpec("test", "test", {}, 1, []), 1).id

    def run_attempts(attempt_count, message):
        for _ in range(attempt_count):
            attempt = Attempt.claim_job(backend, job_id)
            with pytest.raises(BackendUnavailableError, match=message):
                execution.execute_attempt(job_id, attempt.number)
            attempt.preempt_job()

    proxy.blocked_request = b"HTTP"
    run_attempts(2 * execution.MAX_IO_ERRORS, "object store is unavailable")
    proxy.blocked_request = object_key.encode()
    run_attempts(execution.MAX_IO_ERRORS - 1, "request to the object store failed")
    execution.execute_attempt(job_id, Attempt.claim_job(backend, job_id).number)
    with backend.database.begin_read() as session:
        job = session.get(Job, job_id)
    assert job.state == "failed"
    assert "failed in 5 attempts, although it is available" in job.error
