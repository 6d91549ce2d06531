"""Jobs on a distributed deployment complete correctly through crashes and outages."""

import time
from contextlib import ExitStack

import pytest

from tests.support.deployment import (
    BackendServers,
    DistributedDeployment,
    list_missing_programs,
)
from tests.support.faults import run_under_faults
from tests.support.harness import ServerHarness
from tests.support.requirements import skip_or_fail


@pytest.fixture(scope="module")
def restartable_servers():
    """Backend servers for this module alone, so that restarts do not affect other tests."""
    if list_missing_programs():
        skip_or_fail("servers")
    with BackendServers() as servers:
        yield servers


# Includes two cold starts and about a minute of outages.
@pytest.mark.timeout(600)
@pytest.mark.long
def test_results_are_unchanged_by_faults(restartable_servers, embedded_server, tmp_path):
    # 28 requests give each of the seven faults one extraction to interrupt.
    attempt_counts = run_under_faults(
        restartable_servers,
        embedded_server,
        tmp_path,
        request_count=28,
        round_count=1,
        video_seconds=50,
        frame_size=32,
    )
    assert max(attempt_counts) > 1


@pytest.mark.long
def test_worker_started_during_outage_waits_for_backend(restartable_servers, tmp_path):
    deployment = DistributedDeployment(restartable_servers, tmp_path / "data")
    with ExitStack() as cleanup:
        cleanup.push(deployment)
        deployment.start_process("gateway")
        harness = cleanup.enter_context(ServerHarness(deployment))
        job_id = harness.submit_job(
            "/features", video=harness.create_video(5)[0], network="vgg16", frame_size=32
        )
        restartable_servers.stop_service("seaweedfs")
        worker = deployment.start_process("worker")
        while "Waiting for the database" not in deployment.log_path.read_text():
            assert worker.poll() is None
            time.sleep(0.2)
        restartable_servers.start_service("seaweedfs")
        assert len(harness.client.wait(job_id).array("block5")) == 5
