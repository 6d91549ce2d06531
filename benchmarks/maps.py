"""/evaluate, and /maps by the paper's method, at the paper's size, through HTTP.

Fitting 2,000 components would take hours of video. So small models are fitted, and their stored
basis, weights and features are then replaced by random ones of full size. Random Gaussian β is a
hard case: about 2% of all units contribute to each voxel.
"""

import time

import numpy as np

from benchmarks.extraction import VIDEO, generate_random_gates, write_looped_video
from benchmarks.measurement import get_job_durations, measure_resources, run_server
from benchmarks.synthetic import UNIT_COUNTS
from cinevox_science.formats.gates import write_gates
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.settings import Settings
from cinevox_services.storage.arrays import StagedObjects
from tests.support.videos import write_quadrant_video

VOXEL_COUNT, SIGNIFICANT_COUNT, COMPONENT_COUNT, REPEAT_COUNT = 59_412, 20_000, 2000, 10
rng = np.random.default_rng(0)


def draw_normal(*shape):
    return rng.standard_normal(shape, np.float32)


class ResultEnlarger:
    def __init__(self, server):
        self.backend = Backend(Settings(data=server.data_directory))
        self.staged_objects = StagedObjects(self.backend.store, "benchmark")
        self.basis = self.write_random_matrix(COMPONENT_COUNT, sum(UNIT_COUNTS.values()), 8192)
        self.weights = self.write_random_matrix(COMPONENT_COUNT, VOXEL_COUNT, 8192)

    def write_random_matrix(self, row_count, column_count, block_width):
        writer = self.staged_objects.create_writer()
        for start in range(0, column_count, block_width):
            writer.append(draw_normal(min(block_width, column_count - start), row_count).T)
        return writer.manifest

    def enlarge_model(self, id):
        with self.backend.database.begin_write() as session:
            model = session.get(Result, id)
            model.details = {**model.details, "weights": [self.weights]}
            basis = session.get(Result, model.details["bases"][0])
            layers = [
                {"name": n, "units": u, "scale": 1, "components": 1, "explained": 1}
                for n, u in UNIT_COUNTS.items()
            ]
            mean = self.staged_objects.put_array(draw_normal(1, sum(UNIT_COUNTS.values())))
            basis.details = {
                **basis.details,
                "layers": layers,
                "mean": mean,
                "components": self.basis,
            }

    def enlarge_features(self, id, seconds):
        arrays, baseline = {}, {}
        for layer, unit_count in UNIT_COUNTS.items():
            writer = self.staged_objects.create_writer(axis=0)
            for start in range(0, seconds, 64):
                writer.append(
                    draw_normal(unit_count, min(64, seconds - start)).astype(np.float16).T
                )
            arrays[layer], baseline[layer] = (
                writer.manifest,
                self.staged_objects.put_array(draw_normal(1, unit_count)),
            )
        with self.backend.database.begin_write() as session:
            result = session.get(Result, id)
            result.arrays, result.details = arrays, {"grey": baseline}


def time_evaluation(server, client, directory, enlarger):
    network = {"network": "vgg16", "frame_size": 32}
    train, *tests = (
        client.upload_video(write_quadrant_video(directory / f"{i}.mp4", 480, i)[0])
        for i in range(6)
    )
    recording = client.upload_recording(draw_normal(240, VOXEL_COUNT), "s", video=train, tr=2)
    model = client.run("/models", recordings=[recording], **network)["id"]
    enlarger.enlarge_model(model)
    recordings = []
    for video in tests:
        enlarger.enlarge_features(client.run("/features", video=video, **network)["id"], 480)
        signal = client.run("/predict", model=model, video=video).array("prediction")
        signal *= (np.arange(VOXEL_COUNT) % 3 == 0) / signal.std(0)
        for _ in range(REPEAT_COUNT):
            responses = signal + 2 * draw_normal(240, VOXEL_COUNT)
            recordings.append(client.upload_recording(responses, "s", video=video, tr=2))
    for name, test_recordings in (
        ("one presentation", recordings[::REPEAT_COUNT]),
        (f"{REPEAT_COUNT} repeats", recordings),
    ):
        with measure_resources(server.process.pid) as measurement:
            result = client.run("/evaluate", model=model, recordings=test_recordings)
        print(
            f"/evaluate, {name}: {measurement.seconds:.1f} s, {measurement.peak_gb:.1f} GB, "
            f"{result['summary']['significant']:,} significant"
        )


def time_maps(server, client, directory, enlarger):
    (directory / "gates").write_bytes(write_gates(generate_random_gates()))
    network = client.upload_network(directory / "gates")
    train = client.upload_video(VIDEO)
    recording = client.upload_recording(draw_normal(30, VOXEL_COUNT), "m", video=train, tr=1)
    model = client.run("/models", recordings=[recording], network=network, hrf_peak=5)["id"]
    enlarger.enlarge_model(model)
    for loop_count, voxel_count in ((4, 10), (8, 10), (5, SIGNIFICANT_COUNT)):
        test = client.upload_video(
            write_looped_video(directory / f"test-{loop_count}.webm", loop_count)
        )
        recording = client.upload_recording(
            draw_normal(30 * loop_count, VOXEL_COUNT), "m", video=test, tr=1
        )
        evaluation = client.run("/evaluate", model=model, recordings=[recording])
        min_r = float(np.sort(evaluation.array("r"))[-voxel_count - 1])
        with measure_resources(server.process.pid) as measurement:
            result = client.run("/maps", evaluation=evaluation["id"], min_r=min_r, method="weights")
        extraction, gates, maps = (
            get_job_durations(client, k)[0] for k in ("features", "gates", "maps")
        )
        print(
            f"gates of {30 * loop_count} s of video: {gates:.1f} s against extraction "
            f"{extraction:.1f} s, {gates / extraction:.2f}×"
        )
    print(
        f"/maps of {result['summary']['voxels_mapped']:,} voxels: peak {measurement.peak_gb:.1f} GB"
    )

    basis, weights = (
        enlarger.backend.open_array(enlarger.basis),
        draw_normal(SIGNIFICANT_COUNT, COMPONENT_COUNT),
    )
    product_seconds, beta = 0.0, np.empty((SIGNIFICANT_COUNT, 2048), np.float32)
    for first in range(0, basis.shape[1], 2048):
        block = basis[:, first : first + 2048]
        start = time.perf_counter()
        np.matmul(weights, block, out=beta[:, : block.shape[1]])
        product_seconds += time.perf_counter() - start
    print(
        f"whole maps job {maps:.1f} s against B·W alone {product_seconds:.1f} s: "
        f"{maps / product_seconds:.2f}×"
    )


def main():
    with run_server() as (server, client, directory):
        enlarger = ResultEnlarger(server)
        time_evaluation(server, client, directory, enlarger)
        time_maps(server, client, directory, enlarger)


if __name__ == "__main__":
    main()
