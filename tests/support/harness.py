"""Test access to a running server's API, database, store and processes, and a simulated study."""

import io
import os
import socket
import time
import zlib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from sqlalchemy import text

from cinevox.local import LocalServer
from cinevox_services.backend import Backend
from cinevox_services.settings import Settings
from tests.support.deployment import (
    DistributedDeployment,
    convert_to_environment,
    kill_process_tree,
)
from tests.support.simulation import simulate_bold
from tests.support.videos import write_quadrant_video

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
DEPLOYMENTS = ("embedded", "distributed")
on_both_deployments = pytest.mark.parametrize("harness", DEPLOYMENTS, indirect=True)
LONG_IF_DISTRIBUTED = ("embedded", pytest.param("distributed", marks=pytest.mark.long))
_WAIT_TIMEOUT_SECONDS = 120
_HTTP_TIMEOUT_SECONDS = 300
_seed_counts = Counter()


def generate_seed():
    """Return a new seed that depends on the running test, but not on the order of the tests."""
    test_id = os.environ.get("PYTEST_CURRENT_TEST", "").partition("@")[0].partition(" (")[0]
    _seed_counts[test_id] += 1
    return zlib.crc32(f"{test_id} {_seed_counts[test_id]}".encode())


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def create_http_client(base_url, **options):
    """Create a client without credentials. A loaded machine exceeds httpx's default of 5 s."""
    return httpx.Client(
        base_url=base_url, timeout=_HTTP_TIMEOUT_SECONDS, trust_env=False, **options
    )


def assert_problem_response(response, status=422):
    """Assert that `response` is problem JSON with `status`, and return its `detail`."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    return response.json()["detail"]


class ServerHarness:
    """A context manager, which closes its connections on exit."""

    def __init__(self, server):
        self.server = server
        self.directory = server.data_directory.parent
        self.backend = Backend(Settings(data=server.data_directory, **getattr(server, "urls", {})))
        self.client = server.create_client(progress=False)
        headers = {"Authorization": f"Bearer {server.key}"}
        self.http = create_http_client(server.url, headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in (self.http, self.client.connection, self.backend):
            connection.close()

    def create_video(self, duration_seconds, seed=None):
        """Upload a video. Return its id and its quadrant states, shape (duration_seconds, 4)."""
        seed = generate_seed() if seed is None else seed
        path = self.directory / f"quadrants-{seed}.mp4"
        _, quadrant_states = write_quadrant_video(path, duration_seconds, seed)
        return self.client.upload_video(path), quadrant_states

    def submit_job(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 202, response.text
        assert response.headers["location"] == f"/jobs/{response.json()['id']}"
        return response.json()["id"]

    def send_upload_headers(self, content_length, api_key):
        """Send an upload's headers without its body, and return the response's status code."""
        headers = f"Host: x\r\nAuthorization: Bearer {api_key}\r\nContent-Length: {content_length}"
        address = ("127.0.0.1", httpx.URL(self.server.url).port)
        with socket.create_connection(address, timeout=_HTTP_TIMEOUT_SECONDS) as connection:
            connection.sendall(f"POST /videos HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            return int(connection.recv(12)[-3:])

    def get_job(self, job_id, wait=0):
        return self.http.get(f"/jobs/{job_id}", params={"wait": wait}).json()

    def wait_until(self, job_id, condition):
        """Poll the job until `condition(job)` is true, and return the job."""
        deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
        while not condition(job := self.get_job(job_id)):
            assert time.monotonic() < deadline, job
            time.sleep(0.05)
        return job

    def run_query(self, query):
        with self.backend.database.begin_read() as session:
            return [tuple(row) for row in session.execute(text(query))]

    def list_objects(self):
        return {entry["path"] for entry in self.backend.store.list_objects()} - {"identity"}

    def list_registered_objects(self):
        return {key for (key,) in self.run_query("SELECT key FROM blobs")}

    def list_processes(self):
        is_distributed = isinstance(self.server, DistributedDeployment)
        subprocesses = self.server.processes.values() if is_distributed else [self.server.process]
        roots = [psutil.Process(process.pid) for process in subprocesses]
        return [*roots, *(child for root in roots for child in root.children(recursive=True))]

    def get_compute_process(self):
        (process,) = (
            process
            for process in self.list_processes()
            if process.status() != "zombie" and "--multiprocessing-fork" in process.cmdline()
        )
        return process


@contextmanager
def run_deployment(request, deployment, **settings):
    data_directory = request.getfixturevalue("tmp_path_factory").mktemp(deployment) / "data"
    environment = convert_to_environment(**settings)
    if deployment == "distributed":
        servers = request.getfixturevalue("servers")
        with (
            DistributedDeployment(servers, data_directory, environment) as stack,
            ServerHarness(stack) as harness,
        ):
            yield harness
    else:
        with LocalServer(data_directory, environment) as server, ServerHarness(server) as harness:
            yield harness
            # A graceful shutdown takes seconds, and test_jobs.py covers it.
            kill_process_tree(server.process)


class SimulatedStudy:
    """Forty simulated voxels that each respond to one video quadrant; the last is constant."""

    TR = 1.5
    NETWORK_OPTIONS = {"network": "vgg16", "frame_size": 32}  # noqa: RUF012

    def __init__(self, harness):
        self.harness = harness
        self.train_video, self.train_quadrant_states = harness.create_video(240, seed=1)
        self.test_video, self.test_quadrant_states = harness.create_video(150, seed=2)
        self.train_recording = self.upload_recording(
            self.train_video, self.train_quadrant_states, seed=1
        )
        self.test_recording = self.upload_recording(
            self.test_video, self.test_quadrant_states, seed=2
        )
        self.model = harness.client.run(
            "/models", recordings=[self.train_recording], **self.NETWORK_OPTIONS
        )

    def compute_signal(self, quadrant_states, onset=0.0, tr=TR):
        """Return noise-free responses, shape (volume_count, 40). `onset` and `tr` are seconds."""
        volume_times = np.arange(0, len(quadrant_states) + onset, tr) - onset
        response = simulate_bold(quadrant_states, volume_times, 4, offset=0.5)
        return np.tile(response / response[10:].std(0), 10)

    def simulate_responses(self, quadrant_states, seed, onset=0.0, noise=0.5):
        signal = self.compute_signal(quadrant_states, onset)
        responses = 500 + signal + noise * np.random.default_rng(seed).normal(size=signal.shape)
        responses[:, -1] = 0
        return responses.astype(np.float32)

    def upload_recording(self, video, quadrant_states, seed, subject="simulated", onset=0.0):
        responses = self.simulate_responses(quadrant_states, seed, onset)
        return self.harness.client.upload_recording(
            responses, subject, video=video, tr=self.TR, onset=onset
        )
