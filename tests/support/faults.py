"""Fault injection: mixed jobs on two workers, compared with a run without faults."""

import random
import signal
import socket
import subprocess
import time

import httpx
import numpy as np
import psutil
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from cinevox import CinevoxError
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from cinevox_services.jobs.broker import TASK_NAME
from cinevox_services.storage.garbage_collection import delete_orphaned_objects
from tests.support.deployment import (
    DistributedDeployment,
    convert_to_environment,
    kill_process_tree,
)
from tests.support.harness import ServerHarness

LEASE_SECONDS = 8
WORKER_NAMES = ("worker 1", "worker 2")


def upload_random_gates(harness, rng):
    """Upload a process-memory network with untrained gates, and return its id."""
    gates = {layer: rng.uniform(-0.01, 0.01, shape) for layer, shape in GATE_SHAPES.items()}
    path = harness.directory / "random-gates"
    path.write_bytes(write_gates(gates))
    return harness.client.upload_network(path)


def prepare_requests(harness, request_count, video_seconds, frame_size):
    """Upload the inputs of `request_count` requests, and return each as (route, body).

    Ids are content hashes, so all except the model's are equal on every deployment.
    """
    rng = np.random.default_rng(0)
    recurrent_network = upload_random_gates(harness, rng)
    seeds = range(500, 501 + request_count // 4)
    videos = [harness.create_video(video_seconds, seed)[0] for seed in seeds]
    recordings = [
        harness.client.upload_recording(
            rng.normal(size=(video_seconds, 300)), "s", video=video, tr=1
        )
        for video in videos
    ]
    fit_options = {"network": "vgg16", "frame_size": frame_size}
    feature_options = {"network": recurrent_network, "frame_size": 32, "layers": ["block5"]}
    model = harness.client.run("/models", recordings=recordings[:1], **fit_options)["id"]
    requests = []
    for video, recording in zip(videos[1:], recordings[1:], strict=True):
        requests += [
            ("/features", {"video": video, **feature_options}),
            ("/models", {"recordings": [recording], **fit_options}),
            ("/predict", {"model": model, "video": video}),
            ("/evaluate", {"model": model, "recordings": [recording]}),
        ]
    return requests


def read_job_outputs(harness, job_ids):
    return [
        {name: result.array(name).tobytes() for name in result["arrays"]}
        for result in map(harness.client.wait, job_ids)
    ]


class FaultInjector:
    def __init__(self, harness, s3_outage_seconds):
        self.harness, self.deployment, self.servers = (
            harness,
            harness.server,
            harness.server.servers,
        )
        self.s3_outage_seconds = s3_outage_seconds
        self.rng = random.Random(0)

    def kill_worker(self):
        name = self.rng.choice(WORKER_NAMES)
        kill_process_tree(self.deployment.processes[name])
        self.deployment.start_process(name)

    def suspend_worker_past_lease(self):
        worker = psutil.Process(self.deployment.processes[self.rng.choice(WORKER_NAMES)].pid)
        processes = [worker, *worker.children(recursive=True)]
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 3)
        for process in processes:
            process.send_signal(signal.SIGCONT)

    def flush_and_restart_redis(self):
        command = ["redis-cli", "-e", "-p", self.servers.ports["6379"], "flushall"]
        environment = self.servers.get_environment("redis")
        subprocess.run(command, env=environment, check=True, capture_output=True)
        self._restart_service("redis", outage_seconds=1)

    def restart_postgres(self):
        self._restart_service("postgres", outage_seconds=2)

    def restart_s3(self):
        self._restart_service("seaweedfs", self.s3_outage_seconds)

    def kill_gateway_during_upload(self):
        request_lines = [
            "POST /videos HTTP/1.1",
            "Host: x",
            f"Authorization: Bearer {self.deployment.key}",
            "Content-Type: multipart/form-data; boundary=b",
            f"Content-Length: {10**8}",
            "",
            "--b",
            'Content-Disposition: form-data; name="file"; filename="a.mp4"',
        ]
        with socket.create_connection(
            ("127.0.0.1", httpx.URL(self.deployment.url).port)
        ) as connection:
            connection.sendall("\r\n".join([*request_lines, "", ""]).encode() + bytes(2 * 10**7))
            kill_process_tree(self.deployment.processes["gateway"])
        self.deployment.start_process("gateway")

    def duplicate_messages(self):
        for job_id, queue in self.harness.run_query("SELECT id, queue FROM jobs"):
            self.harness.backend.celery.send_task(TASK_NAME, [job_id], queue=queue)

    def schedule_faults(self, round_count):
        """Return `round_count` random permutations of the seven faults, concatenated."""
        faults = [
            self.kill_worker,
            self.suspend_worker_past_lease,
            self.flush_and_restart_redis,
            self.restart_postgres,
            self.restart_s3,
            self.kill_gateway_during_upload,
            self.duplicate_messages,
        ]
        return [fault for _ in range(round_count) for fault in self.rng.sample(faults, len(faults))]

    def _restart_service(self, service_name, outage_seconds):
        self.servers.stop_service(service_name)
        time.sleep(outage_seconds)
        self.servers.start_service(service_name)


def run_under_faults(
    servers,
    reference_harness,
    directory,
    *,
    request_count,
    round_count,
    video_seconds,
    frame_size=64,
    s3_outage_seconds=20,
):
    """Assert that the results equal `reference_harness`'s. Return each job's attempt count."""
    workload = request_count, video_seconds, frame_size
    reference_requests = prepare_requests(reference_harness, *workload)
    reference_job_ids = [
        reference_harness.submit_job(route, **body) for route, body in reference_requests
    ]
    expected_outputs = read_job_outputs(reference_harness, reference_job_ids)
    settings = convert_to_environment(lease_seconds=LEASE_SECONDS)
    with (
        DistributedDeployment(servers, directory / "data", settings, WORKER_NAMES) as deployment,
        ServerHarness(deployment) as harness,
    ):
        requests = prepare_requests(harness, *workload)
        faults = FaultInjector(harness, s3_outage_seconds).schedule_faults(round_count)
        video_ids = harness.run_query("SELECT id FROM videos ORDER BY id")
        job_ids = []
        # Requests are submitted before each fault, so that every fault occurs during a job.
        request_batches = np.array_split(np.arange(request_count), len(faults))
        for inject_fault, request_indices in zip(faults, request_batches, strict=True):
            job_ids += [_submit_with_retry(harness, *requests[index]) for index in request_indices]
            harness.wait_until(
                job_ids[-1],
                lambda _: harness.run_query("SELECT 1 FROM jobs WHERE state = 'running'"),
            )
            inject_fault()
        assert read_job_outputs(harness, job_ids) == expected_outputs
        states, result_ids, attempt_counts = zip(
            *harness.run_query("SELECT state, result, attempt FROM jobs"), strict=True
        )
        assert set(states) == {"succeeded"}
        stored_results = harness.run_query("SELECT id FROM results WHERE kind != 'network'")
        assert sorted(result_ids) == sorted(result_id for (result_id,) in stored_results)
        assert harness.run_query("SELECT id FROM videos ORDER BY id") == video_ids
        delete_orphaned_objects(harness.backend, -1)
        assert harness.list_objects() == harness.list_registered_objects()
        _wait_for_empty_spools(deployment.data_directory)
        return attempt_counts


@retry(stop=stop_after_attempt(100), wait=wait_fixed(0.2), reraise=True)
def _wait_for_empty_spools(data_directory):
    """A worker deletes the frames that it kept for another's job at its next heartbeat."""
    key_directories = {*data_directory.glob("*/spool/uploads/*/")}
    assert {*data_directory.glob("*/spool/*/*")} == key_directories
    assert not list(data_directory.glob("*/spool/uploads/*/*"))


@retry(
    retry=retry_if_exception_type(CinevoxError),
    stop=stop_after_attempt(50),
    wait=wait_fixed(0.2),
    reraise=True,
)
def _submit_with_retry(harness, route, body):
    return harness.client.post(route, **body)["id"]
