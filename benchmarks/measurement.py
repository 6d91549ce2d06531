"""Timing, memory measurement and server setup for the benchmarks."""

import threading
import time
import timeit
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from sqlalchemy import insert

from cinevox.local import LocalServer
from cinevox_services.db.models import Job, generate_id

NO_BFLOAT16_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}


def list_environments():
    """Name the default environment and, if this CPU has bfloat16, one that disables it."""
    import torch

    from cinevox_science.compute.device import get_fast_dtype

    has_bfloat16 = get_fast_dtype() == torch.bfloat16
    return [("default", {}), *[("without bfloat16", NO_BFLOAT16_ENVIRONMENT)] * has_bfloat16]


@dataclass
class Measurement:
    seconds: float = 0.0
    peak_gb: float = 0.0


@contextmanager
def measure_resources(pid=None, include_children=True):
    """Measure wall time and the peak RSS of the largest process in the tree rooted at `pid`."""
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)] if include_children else [root]
    result, stop_event = Measurement(), threading.Event()

    def sample_memory():
        while not stop_event.wait(0.1):
            rss_bytes = [process.memory_info().rss for process in processes if process.is_running()]
            result.peak_gb = max(result.peak_gb, max(rss_bytes) / 1e9)

    threading.Thread(target=sample_memory, daemon=True).start()
    start = time.perf_counter()
    try:
        yield result
    finally:
        result.seconds = time.perf_counter() - start
        stop_event.set()


@cache
def measure_matmul_rate():
    """Return the float32 matrix product rate in GFLOP/s, as the best of five runs."""
    a, b = np.random.default_rng(0).random((2, 3000, 3000), np.float32)
    return 2 * 3000**3 / min(timeit.repeat(lambda: a @ b, number=1, repeat=5)) / 1e9


def print_comparison(case, cinevox, peer, gflop):
    """Print two `Measurement`s. `gflop` is Cinevox's operation count for the case, in 1e9."""
    matmul_rate = measure_matmul_rate()
    print(
        f"{case}: {cinevox.seconds:.1f} s and {cinevox.peak_gb:.1f} GB against "
        f"{peer.seconds:.1f} s and {peer.peak_gb:.1f} GB, {peer.seconds / cinevox.seconds:.1f}×; "
        f"{gflop / cinevox.seconds / matmul_rate:.0%} of {matmul_rate:.0f} GFLOP/s"
    )


@contextmanager
def run_server(settings=None):
    """Yield a new embedded server, its client and a temporary directory."""
    with (
        TemporaryDirectory() as directory,
        LocalServer(Path(directory, "server"), settings) as server,
        server.create_client(progress=False) as client,
    ):
        yield server, client, Path(directory)


def get_job_durations(client, kind):
    """Return the run time in seconds of each job of `kind`, newest first."""
    durations = (
        datetime.fromisoformat(job["finished_at"]) - datetime.fromisoformat(job["started_at"])
        for job in client.items("jobs")
        if job["kind"] == kind
    )
    return [duration.total_seconds() for duration in durations]


def add_idle_jobs(session, job_count, **fields):
    fields |= {"kind": "model", "label": "", "parameters": {}, "queue": "algebra", "cost": 1}
    fields |= {"is_requested": True, "is_urgent": False}
    rows = [{"id": generate_id("job"), "created_at": index, **fields} for index in range(job_count)]
    session.execute(insert(Job), rows)
