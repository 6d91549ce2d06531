import os
import socket
import subprocess
import sys

import pytest
import torch
from sqlalchemy import select

from cinevox_science.compute.device import get_device, get_device_name
from cinevox_science.errors import DeviceError
from cinevox_services.backend import Backend
from cinevox_services.db.models import Job, Worker
from cinevox_services.jobs.dispatch import publish_ready_jobs
from cinevox_services.jobs.submission import JobSpec, submit_job
from cinevox_services.schemas.enums import Queue
from cinevox_services.settings import Settings
from tests.support.deployment import run_cli

requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="requires no GPU")


def test_worker_device_is_listed_and_exported(harness):
    (worker,) = harness.client.get("/workers")["items"]
    assert (worker["host"], worker["device"]) == (socket.gethostname(), get_device_name())
    labels = f'device="{worker["device"]}",host="{worker["host"]}",worker="{worker["id"]}"'
    assert f"cinevox_worker_info{{{labels}}} 1.0" in harness.http.get("/metrics").text


@pytest.mark.long
def test_idle_worker_exits_after_the_jobs_of_its_queues(tmp_path):
    backend = Backend(Settings(data=tmp_path))
    backend.prepare()
    # The worker fails a job of an unknown kind without computing.
    for index, queue in enumerate((Queue.NETWORK, Queue.COMPUTE, Queue.NETWORK)):
        submit_job(backend, JobSpec("unknown", "", {"index": index}, 1, [], queue=queue))
    publish_ready_jobs(backend)
    process = run_cli("worker", "--exit-when-idle", data=tmp_path, queues="network", idle_seconds=0)
    assert process.returncode == 0, process.stderr
    with backend.database.begin_read() as session:
        jobs = sorted(session.execute(select(Job.queue, Job.state)))
        assert jobs == [("algebra", "queued"), *[("network", "failed")] * 2]
        assert session.scalar(select(Worker)) is None
    backend.close()


@requires_no_gpu
def test_worker_with_an_unusable_gpu_exits_and_names_the_cause(tmp_path):
    command = [sys.executable, "-m", "cinevox", "worker", "--data", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 1
    last_line = process.stderr.splitlines()[-1]
    assert last_line.startswith("The worker cannot run. CUDA_VISIBLE_DEVICES is 0, but torch")
    assert "Traceback" not in process.stderr


@requires_no_gpu
def test_cpu_is_used_only_if_no_gpu_is_assigned(monkeypatch):
    for visible_devices in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
        assert get_device.__wrapped__().type == "cpu"
    for visible_devices in ("0", "1,2", "GPU-8932f937", "MIG-41b3359c"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
        with pytest.raises(DeviceError, match=f"{visible_devices}, but torch .* cannot use"):
            get_device.__wrapped__()
