"""Loading large runs, and rejecting oversized input, with each process limited to 2 GB."""

import os
import resource

import numpy as np
import psutil

from benchmarks.measurement import add_idle_jobs, measure_resources, run_server
from cinevox_science.formats import export, surfaces
from tests.support import brains
from tests.support.data import DATA_DIRECTORY
from tests.support.harness import ServerHarness, assert_problem_response
from tests.support.oversized import iter_oversized_uploads, send_upload

MEMORY_LIMIT_BYTES = 2 * 10**9
VOXEL_COUNT = 91_282


class NoiseMatrix:
    def __init__(self, volume_count):
        self.shape = (volume_count, VOXEL_COUNT)

    def __getitem__(self, index):
        shape = [len(range(size)[span]) for span, size in zip(index, self.shape, strict=True)]
        return np.random.default_rng(0).random(shape, np.float32)


def write_recording(path, volume_count):
    with path.open("wb") as file:
        if path.suffix == ".nii":
            space = surfaces.convert_axis_to_space(brains.build_grayordinate_axis(DATA_DIRECTORY))
            file.writelines(
                export.encode_cifti(
                    NoiseMatrix(volume_count), space, export.RowAxis.from_time_step(volume_count, 1)
                )
            )
        else:
            header = {"descr": "<f4", "fortran_order": False, "shape": (volume_count, VOXEL_COUNT)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(NoiseMatrix(100)[:, :].tobytes() for _ in range(volume_count // 100))


def measure_loading(client, gateway, path):
    """Upload ten runs, then one run ten times as long, so both use the same disk space."""
    for volume_count, run_count in ((1200, 10), (12_000, 1)):
        write_recording(path, volume_count)
        os.sync()
        initial_rss, initial_cpu_seconds = gateway.memory_info().rss, get_user_cpu_seconds(gateway)
        with measure_resources(gateway.pid, include_children=False) as timing:
            recording_ids = [
                client.upload_recording(path, f"s{index}", tr=1) for index in range(run_count)
            ]
        cpu_seconds = get_user_cpu_seconds(gateway) - initial_cpu_seconds
        print(
            f"{path.name}, {volume_count:,} volumes: {timing.seconds / run_count:.1f} s a run, "
            f"{cpu_seconds / run_count:.1f} s outside the kernel, "
            f"{1000 * timing.peak_gb - initial_rss / 1e6:.0f} MB added"
        )
        for recording_id in recording_ids:
            assert client.get(f"/recordings/{recording_id}")["volumes"] == volume_count
            client.delete(f"/recordings/{recording_id}")


def get_user_cpu_seconds(gateway):
    """Return the total user CPU time of the client, the gateway and its sandboxes."""
    times = [process.cpu_times() for process in (psutil.Process(), gateway, *gateway.children())]
    return sum(cpu.user + cpu.children_user for cpu in times)


def measure_upload_size_limit(harness):
    with measure_resources() as timing:
        assert harness.send_upload_headers(10**11, harness.server.key) == 413
    print(f"an upload of 100 GB: rejected in {timing.seconds:.2f} s")


def measure_queue_limit(harness):
    with harness.backend.database.begin_write() as session:
        add_idle_jobs(session, 10_000, not_before=1e12)
    response = harness.http.post(
        "/features", json={"video": harness.create_video(2)[0], "network": "vgg16"}
    )
    assert "Queue limit reached: 10,000" in assert_problem_response(response)
    print(f"a full queue: rejected in {response.elapsed.total_seconds():.2f} s")


def main():
    with run_server() as (server, client, directory):
        harness = ServerHarness(server)
        (gateway,) = (
            process
            for process in harness.list_processes()
            if process.cmdline()[-1] == "cinevox_api"
        )
        harness.create_video(2)
        # The sandbox's children inherit this, and cannot raise it.
        for process in (gateway, *gateway.children()):
            process.rlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
        for name, route, content, expected_message in iter_oversized_uploads(directory):
            response = send_upload(harness.http, route, content)
            assert expected_message in assert_problem_response(response)
            print(f"{name}: rejected in {response.elapsed.total_seconds():.2f} s")
        clips = [{"video": f"video_{index}", "label": index % 2} for index in range(20_001)]
        body = {"architecture": "c3d", "train": clips[1:], "validation": clips[:1]}
        response = harness.http.post("/networks/train", json=body)
        assert "20,000" in assert_problem_response(response)
        print(f"videos in a request: rejected in {response.elapsed.total_seconds():.2f} s")

        for name in ("run.dtseries.nii", "run.npy"):
            measure_loading(client, gateway, directory / name)
        measure_upload_size_limit(harness)
        measure_queue_limit(harness)


if __name__ == "__main__":
    main()
