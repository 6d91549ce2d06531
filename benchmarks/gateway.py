"""The gateway on Postgres, Redis and SeaweedFS. The clients run on the same machine."""

import asyncio
import time
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import psutil
from sqlalchemy import text

from benchmarks.measurement import add_idle_jobs, measure_resources
from tests.support.deployment import BackendServers, DistributedDeployment
from tests.support.harness import ServerHarness
from tests.support.videos import generate_numbered_frames, write_video

CLIENT_COUNT, POLL_COUNT, JOB_COUNT = 200, 20, 100_000


def format_percentiles(latencies):
    return "median {:.0f} ms, p99 {:.0f} ms".format(*np.percentile(latencies, [50, 99]) * 1000)


def time_dispatch(harness):
    latencies = []
    for video in [harness.create_video(8)[0] for _ in range(30)]:
        submitted_at = time.time()
        job_id = harness.submit_job("/features", video=video, network="vgg16", frame_size=32)
        job = harness.get_job(job_id, wait=60)
        latencies.append(datetime.fromisoformat(job["started_at"]).timestamp() - submitted_at)
        time.sleep(0.2)
    print(f"from sending a request to its start: {format_percentiles(latencies)}")


async def poll_route(stack, path, offset, latencies):
    """Poll once a second on a raw socket: an HTTP library would use more CPU than the gateway."""
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(stack.url).port)
    request = f"GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {stack.key}\r\n\r\n"
    start = time.perf_counter() + offset
    for scheduled_at in start + np.arange(POLL_COUNT):
        await asyncio.sleep(scheduled_at - time.perf_counter())
        writer.write(request.encode())
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert headers.startswith(b"http/1.1 200")
        await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
        latencies.append(time.perf_counter() - scheduled_at)
    writer.close()


def time_polling(harness):
    video, _ = harness.create_video(3000)
    recording = harness.client.upload_recording(np.eye(3000, 3), "s", video=video, tr=1)
    job_id, latencies = harness.submit_job("/models", recordings=[recording], network="vgg16"), []
    harness.wait_until(job_id, lambda job: job["progress"] > 0)

    async def run_clients():
        offsets = 0.5 + np.random.default_rng(0).random(CLIENT_COUNT)
        await asyncio.gather(
            *(
                poll_route(harness.server, f"/jobs/{job_id}", offset, latencies)
                for offset in offsets
            )
        )

    asyncio.run(run_clients())
    assert harness.http.post(f"/jobs/{job_id}/cancel").json()["state"] == "cancelled"
    print(
        f"{CLIENT_COUNT} clients polling a fit during extraction: {format_percentiles(latencies)}"
    )


def time_lists(harness):
    with harness.backend.database.begin_write() as session:
        session.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
        add_idle_jobs(session, JOB_COUNT, state="cancelled")
        session.execute(text("ANALYZE"))
    for name, filters in (("all", {}), ("by state", {"state": "succeeded"})):
        latencies, paging = [], {}
        for _ in range(200):
            response = harness.http.get("/jobs", params=filters | paging)
            latencies.append(response.elapsed.total_seconds())
            paging = {"cursor": cursor} if (cursor := response.json()["next"]) else {}
        print(f"pages of 100 among {JOB_COUNT:,} jobs, {name}: {format_percentiles(latencies)}")


def time_upload(harness):
    """Upload a short video padded to 5 GB with a `free` box, which demuxers skip."""
    path = write_video(harness.directory / "large.mp4", generate_numbered_frames(10))
    with path.open("ab") as file:
        file.write((1).to_bytes(4) + b"free" + (5 * 10**9 + 16).to_bytes(8))
        file.truncate(file.tell() + 5 * 10**9)
    gateway_pid = harness.server.processes["gateway"].pid
    baseline_gb = psutil.Process(gateway_pid).memory_info().rss / 1e9
    with measure_resources(gateway_pid) as usage:
        harness.client.upload_video(path)
    print(
        f"5 GB upload: {usage.seconds:.0f} s, {1000 * (usage.peak_gb - baseline_gb):.0f} MB added"
    )


def main():
    with (
        BackendServers() as servers,
        TemporaryDirectory() as directory,
        DistributedDeployment(servers, Path(directory, "data")) as stack,
    ):
        for run_case in (time_dispatch, time_polling, time_lists, time_upload):
            run_case(ServerHarness(stack))


if __name__ == "__main__":
    main()
