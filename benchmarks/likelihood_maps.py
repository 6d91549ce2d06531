"""The default maps (`level` and `trw` by likelihood) at the paper's size, on synthetic features.

It times the science package, on features in memory. The reference is the product of the basis and
the weights, a lower bound on the paper's method, extrapolated from a tenth of the units.
Usage: python -m benchmarks.likelihood_maps [FRACTION_OF_UNITS_AND_VOXELS]
"""

import sys

import numpy as np

from benchmarks import synthetic
from benchmarks.measurement import measure_resources
from cinevox_science import FeatureSet, load_recording
from cinevox_science.analyses.gates import GateMemory
from cinevox_science.analyses.likelihood_maps import TrainingFeatures, map_by_likelihood
from cinevox_science.maps.memory import UnitMemory
from cinevox_science.progress import ignore_progress

VIDEO_COUNT, VIDEO_SECONDS, VOXEL_COUNT, COMPONENT_COUNT, LAG_COUNT = 18, 480, 20_000, 2000, 300
VIDEOS = [f"video-{index}" for index in range(VIDEO_COUNT)]
rng = np.random.default_rng(0)


def generate_features(unit_counts, seed):
    """The videos are overlapping windows of one series, which bounds the memory."""
    row_count, layers = VIDEO_SECONDS + 10 * VIDEO_COUNT, {}
    for layer, unit_count in unit_counts.items():
        blocks = synthetic.iter_synthetic_features(row_count, unit_count, 0.955, seed)
        layers[layer] = np.vstack([block.T for block in blocks]).T
    values = {
        video: {layer: rows[10 * index :][:VIDEO_SECONDS] for layer, rows in layers.items()}
        for index, video in enumerate(VIDEOS)
    }
    return FeatureSet(values, digests={video: video for video in VIDEOS}, is_tabular=False)


def generate_memory(unit_counts):
    """Constant gates, with windows from 0.2 s to beyond the horizon."""
    lags, accumulation = np.arange(1, LAG_COUNT + 1, dtype=np.float32)[:, None], {}
    for layer, unit_count in unit_counts.items():
        time_constants = np.exp(rng.uniform(-1, 5, unit_count)).astype(np.float32)
        accumulation[layer] = 1 - np.exp(-lags / time_constants)
    exponent = {layer: rng.random((1, count), np.float32) for layer, count in unit_counts.items()}
    return GateMemory(units=UnitMemory(accumulation, exponent), horizon=60, segment_frames=256)


def time_basis_product(unit_count, voxel_count):
    weights = rng.standard_normal((voxel_count, COMPONENT_COUNT), np.float32)
    block = rng.standard_normal((COMPONENT_COUNT, 2048), np.float32)
    block_count, beta = max(1, unit_count // 10 // 2048), weights @ block
    with measure_resources() as usage:
        for _ in range(block_count):
            np.matmul(weights, block, out=beta)
    return usage.seconds * unit_count / (2048 * block_count)


def main(fraction):
    unit_counts = {layer: round(n * fraction) for layer, n in synthetic.UNIT_COUNTS.items()}
    own, feedforward = (generate_features(unit_counts, seed) for seed in (0, 1))
    memory, voxel_count = generate_memory(unit_counts), round(VOXEL_COUNT * fraction)
    shape = VIDEO_SECONDS // 2, voxel_count
    recordings = [
        load_recording(
            rng.standard_normal(shape, np.float32),
            "s",
            video=video,
            durations={video: VIDEO_SECONDS},
            tr=2,
        )
        for video in VIDEOS
    ]
    levels = {layer: level for level, layer in enumerate(unit_counts, 1)}
    features, mask = TrainingFeatures(own, feedforward, False), np.ones(voxel_count, bool)
    with measure_resources() as usage:
        maps, _ = map_by_likelihood(
            ["level", "trw"], recordings, True, mask, features, levels, memory, ignore_progress
        )
    assert np.isfinite(maps["trw"]).all()
    product_seconds = time_basis_product(sum(unit_counts.values()), voxel_count)
    print(
        f"{voxel_count:,} voxels, {sum(unit_counts.values()):,} units: {usage.seconds:.0f} s, "
        f"{usage.peak_gb:.1f} GB with the inputs; B·W alone {product_seconds:.0f} s, "
        f"{product_seconds / usage.seconds:.1f}×"
    )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
