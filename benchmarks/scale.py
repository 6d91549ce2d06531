"""A fit at the paper's size for one subject through HTTP, a tenth of that, and predictions.

Small videos are extracted, and their stored features replaced by synthetic ones of full width.
Usage: python -m benchmarks.scale [FRACTION ...]
"""

import sys
import time

import numpy as np

from benchmarks import synthetic
from benchmarks.measurement import get_job_durations, measure_resources, run_server
from cinevox_services.db.models import Result
from cinevox_services.storage.arrays import StagedObjects
from tests.support.data import DATA_DIRECTORY
from tests.support.harness import ServerHarness
from tests.support.videos import write_video

VIDEO_COUNT, VOXEL_COUNT, SPECTRUM_SLOPE = 18, 59_412, 0.955


def store_synthetic_features(harness, videos, video_seconds):
    """Store features as extraction does: tiles of 64 s, each with all of a layer's units."""
    manifests = {harness.client.features(video=video, network="vgg16").id: {} for video in videos}
    staged_objects = StagedObjects(harness.backend.store, "benchmark")
    row_count = video_seconds * len(videos)
    for seed, (layer, unit_count) in enumerate(synthetic.UNIT_COUNTS.items()):
        features = np.empty((unit_count, row_count), np.float16)
        blocks = synthetic.iter_synthetic_features(row_count, unit_count, SPECTRUM_SLOPE, seed)
        for index, block in enumerate(blocks):
            features[index * 8192 :][:8192] = block.T
        for arrays, rows in zip(manifests.values(), np.split(features.T, len(videos)), strict=True):
            writer = staged_objects.create_writer(axis=0)
            for start in range(0, video_seconds, 64):
                writer.append(rows[start : start + 64])
            arrays[layer] = writer.manifest
    with harness.backend.database.begin_write() as session:
        for result_id, arrays in manifests.items():
            session.get(Result, result_id).arrays = arrays


def time_predictions(client, model, clip_path):
    for index in range(4):
        # A trailing `free` box gives each copy of the clip a new content hash.
        padding = (8 + index).to_bytes(4) + b"free" + bytes(index)
        clip_path.write_bytes((DATA_DIRECTORY / "videos" / "bikes.mp4").read_bytes() + padding)
        video, start = client.upload_video(clip_path), time.perf_counter()
        client.predict(model=model, video=video)
        total_seconds = time.perf_counter() - start
        extraction_seconds = get_job_durations(client, "features")[0]
        print(
            f"  /predict {index + 1} on a new 10 s clip: {extraction_seconds:.2f} s of extraction "
            f"+ {total_seconds - extraction_seconds:.2f} s"
        )


def time_fit(duration_fraction):
    video_seconds, rng = round(480 * duration_fraction), np.random.default_rng(0)
    with run_server() as (server, client, directory):
        videos = []
        for index in range(VIDEO_COUNT):
            # Each video repeats one frame, so its extraction time is negligible.
            frames = [np.full((32, 32, 3), 10 * index, np.uint8)] * video_seconds
            path = write_video(directory / f"{index}.mp4", frames, 1, qp="0")
            videos.append(client.upload_video(path))
        store_synthetic_features(ServerHarness(server), videos, video_seconds)
        shape = (video_seconds // 2, VOXEL_COUNT)
        recordings = [
            client.upload_recording(rng.random(shape, np.float32), "s", video=video, tr=2)
            for video in videos * 2
        ]
        with measure_resources(server.process.pid) as usage:
            model = client.fit(recordings=recordings, network="vgg16")
        print(
            f"{video_seconds * VIDEO_COUNT:,} s, {model.summary['components']:,} components: "
            f"{usage.seconds:.0f} s (PCA {get_job_durations(client, 'basis')[0]:.0f} s), "
            f"{usage.peak_gb:.1f} GB"
        )
        time_predictions(client, model, directory / "clip.mp4")


if __name__ == "__main__":
    for fraction in sys.argv[1:] or (0.1, 1):
        time_fit(float(fraction))
