"""Güçlü and van Gerven's sizes, on synthetic data: hyperalignment, and a per-layer fit."""

import numpy as np
from scipy.linalg import orthogonal_procrustes
from sqlalchemy import select

from benchmarks.maps import draw_normal
from benchmarks.measurement import measure_resources, run_server
from cinevox_science.alignment.procrustes import (
    CONVERGENCE_TOLERANCE,
    MAX_ITERATION_COUNT,
    fit_hyperalignment,
)
from cinevox_services.backend import Backend
from cinevox_services.db.models import Job, Result
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.settings import Settings
from cinevox_services.storage.arrays import StagedObjects
from tests.support.videos import write_video

VOLUME_COUNT = 7128
# Table 1: V1, V2, V3, V3A, V3B and MT, left then right, for each subject.
VOXEL_COUNTS = (
    (494, 726, 598, 92, 104, 197, 514, 781, 562, 160, 152, 152),
    (470, 733, 734, 135, 83, 83, 573, 928, 670, 202, 140, 116),
    (653, 746, 504, 164, 88, 166, 713, 650, 637, 118, 138, 64),
)
# C3D's seven layers, and vim-2's voxels.
UNIT_COUNTS = (12_544, 25_088, 50_176, 25_088, 8192, 4096, 4096)
GRID_VOXEL_COUNT = 73_728


def hyperalign_with_scipy(subjects):
    voxel_count = max(responses.shape[1] for responses in subjects)
    padded = [
        np.pad(responses, ((0, 0), (0, voxel_count - responses.shape[1]))) for responses in subjects
    ]
    template, energy = padded[int(np.argmax([x.shape[1] for x in subjects]))], 0
    for _ in range(MAX_ITERATION_COUNT):
        template = np.mean([x @ orthogonal_procrustes(x, template)[0] for x in padded], 0)
        energy, previous_energy = np.sum(template**2, dtype=float), energy
        if abs(energy - previous_energy) <= CONVERGENCE_TOLERANCE * energy:
            break
    return energy


def time_alignment():
    regions = []
    for voxel_counts in zip(*VOXEL_COUNTS, strict=True):
        signal = draw_normal(VOLUME_COUNT, 40)
        noisy = [
            signal @ draw_normal(40, voxel_count) / 40**0.5
            + 2 * draw_normal(VOLUME_COUNT, voxel_count)
            for voxel_count in voxel_counts
        ]
        regions.append([(x - x.mean(0)) / x.std(0) for x in noisy])
    with measure_resources() as measurement:
        rotations = [fit_hyperalignment(subjects) for subjects in regions]
    with measure_resources() as peer_measurement:
        expected_energy = sum(hyperalign_with_scipy(subjects) for subjects in regions)
    energy = sum(
        np.sum(
            np.mean([x @ rotation for x, rotation in zip(*pair, strict=True)], 0) ** 2, dtype=float
        )
        for pair in zip(regions, rotations, strict=True)
    )
    print(
        f"hyperalignment: Cinevox {measurement.seconds:.1f} s, "
        f"SciPy in float32 {peer_measurement.seconds:.1f} s: "
        f"{peer_measurement.seconds / measurement.seconds:.2f}×; "
        f"objective ratio {energy / expected_energy:.5f}"
    )


def time_per_layer_fit():
    """Twelve runs of 600 s. Features are extracted from constant videos, and then replaced."""
    with run_server() as (server, client, directory):
        backend = Backend(Settings(data=server.data_directory))
        staged_objects = StagedObjects(backend.store, "benchmark")
        layers = [f"layer{index}" for index in range(len(UNIT_COUNTS))]
        # A spectrum that falls as 1/k, approximately as in natural video.
        mixing = [
            draw_normal(2000, unit_count) / np.sqrt(np.arange(1, 2001, dtype=np.float32))[:, None]
            for unit_count in UNIT_COUNTS
        ]
        features, recordings = [], []
        for run_index in range(12):
            frames = [np.full((32, 32, 3), 20 * run_index, np.uint8)] * 600
            video = client.upload_video(write_video(directory / "run.mp4", frames, 1))
            features.append(client.run("/features", video=video, network="vgg16", frame_size=32))
            recordings.append(
                client.upload_recording(
                    draw_normal(600, GRID_VOXEL_COUNT), "s", video=video, tr=1, skip=6
                )
            )
        _replace_features(backend, staged_objects, features, layers, mixing)
        with measure_resources(server.process.pid) as measurement:
            model = client.run(
                "/models", recordings=recordings, network="vgg16", frame_size=32, per_layer=True
            )
        print(
            f"per-layer fit: {measurement.seconds:.0f} s, peak {measurement.peak_gb:.1f} GB, "
            f"{model['summary']['components']:,} components"
        )


def _replace_features(backend, staged_objects, features, layers, mixing):
    """Give vgg16 and its extractions C3D's layer sizes, and update the job keys."""
    for extraction in features:
        layer_mixing = list(zip(layers, mixing, strict=True))
        arrays = {
            layer: staged_objects.put_array((draw_normal(600, 2000) @ matrix).astype(np.float16))
            for layer, matrix in layer_mixing
        }
        baseline = {
            layer: staged_objects.put_array(np.zeros((1, matrix.shape[1]), np.float32))
            for layer, matrix in layer_mixing
        }
        with backend.database.begin_write() as session:
            network, result = session.get(Result, "vgg16"), session.get(Result, extraction["id"])
            network.summary = {**network.summary, "layers": layers}
            result.summary = {**result.summary, "layers": layers}
            result.arrays, result.details = arrays, {"grey": baseline}
            job = session.scalar(select(Job).filter_by(result=result.id))
            parameters = {**job.parameters, "layers": layers}
            result.provenance = {**result.provenance, "parameters": parameters}
            job.key = JobSpec("features", "", parameters, 0, []).key


if __name__ == "__main__":
    time_alignment()
    time_per_layer_fit()
