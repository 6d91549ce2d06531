"""/cross-validate on simulated data: its cost against one fit, and its false-positive rates.

Usage: python -m benchmarks.outer_folds [cost] [significance] [pool]
"""

import sys
import time

import numpy as np
import scipy.stats

from cinevox_science import (
    EncodingModel,
    FeatureSet,
    compare_models,
    cross_validate,
    summarize_group,
)
from cinevox_science.encoding import hemodynamics
from tests.support.folds import SimulatedFilms
from tests.support.null import NOISE_KINDS

# Each case has the widths of its tabular spaces or of its network's layers, and its voxel count.
COST_CASES = {
    "three spaces, 268 voxels": ((3, 2, 859), False, 268),
    "three spaces, 30,000 voxels": ((3, 2, 859), False, 30_000),
    "one space, 30,000 voxels": ((100,), False, 30_000),
    "VGG16's shape at 64 pixels, 2,000 voxels": ((32768, 16384, 8192, 2048), True, 2000),
    "VGG16's shape at 96 pixels, 30,000 voxels": ((73728, 36864, 18432, 4608), True, 30_000),
}
NULL_CASES = {
    "4 runs, 20 features": {},
    "4 runs, 400 features": {"widths": (400,)},
    "4 runs, 3 features": {"widths": (3,)},
    "4 runs, 1 feature": {"widths": (1,)},
    "4 runs, 3 spaces": {"widths": (2, 10, 100)},
    "2 runs": {"video_count": 2},
    "8 runs": {"video_count": 8, "duration": 100},
    "1 run, in 5 blocks": {"video_count": 1, "duration": 600},
}


def measure_cpu_seconds(function, *arguments):
    hemodynamics._get_cached_kernels.cache_clear()
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def expand_to_network(films, widths):
    """Return layers that are rectified random projections of the first space."""
    latents = {video: rows["features"] for video, rows in films.features["space0"].values.items()}
    values = {video: {} for video in latents}
    for width in widths:
        weights = films.rng.standard_normal((200, width), np.float32)
        weights /= np.arange(1, 201, dtype=np.float32)[:, None] ** 0.5
        for video, rows in latents.items():
            values[video][str(width)] = np.maximum(rows @ weights, 0).astype(np.float16)
    return FeatureSet(values, origin="network")


def print_costs():
    for name, (widths, is_network, voxel_count) in COST_CASES.items():
        films = SimulatedFilms(0, duration=480, widths=(200,) if is_network else widths)
        features = expand_to_network(films, widths) if is_network else films.features
        runs = films.simulate_runs(voxel_count, 0.5 * films.draw_signals(voxel_count))
        fit_seconds = measure_cpu_seconds(EncodingModel().fit, features, runs)
        seconds = measure_cpu_seconds(cross_validate, EncodingModel(), features, runs)
        print(f"{name}: {seconds:.1f} against {fit_seconds:.1f} s, {seconds / fit_seconds:.2f}×")


def format_rates(p):
    return f"{np.mean(np.less(p, 0.05)):.1%}, {np.mean(np.less(p, 0.01)):.1%}"


def print_significance():
    for name, options in NULL_CASES.items():
        results = []
        for seed, noise_kind in enumerate(NOISE_KINDS, 100):
            films = SimulatedFilms(seed, **options)
            results.append(films.cross_validate(films.simulate_runs(5000, noise_kind=noise_kind)))
        p = np.concatenate([result.p for result in results])
        uncorrected_p = scipy.stats.norm.sf(scipy.stats.norm.isf(p) * 2**0.5)
        print(
            f"{name}: mean r {np.mean([result.r for result in results]):.3f}; p < 0.05 and 0.01 in "
            f"{format_rates(p)}; uncorrected about {format_rates(uncorrected_p)}"
        )


def print_pooled_tests():
    for subject_count in (3, 8):
        films, names = SimulatedFilms(200, duration=120, widths=(10, 10)), range(subject_count)
        subjects = [films.simulate_runs(1000, subject=str(name)) for name in names]
        a, b = (films.cross_validate_pooled(subjects, [label]) for label in films.features)
        group, comparison = summarize_group(a, "r"), compare_models(a, b)
        uncorrected_p = scipy.stats.ttest_1samp([result.r for result in a], 0).pvalue
        print(
            f"{subject_count} subjects, noise: /group {format_rates(group.p)}, uncorrected "
            f"{format_rates(uncorrected_p)}; /compare {format_rates(comparison.p)}"
        )
        # Two cohorts with the same signal differ by the true standard error.
        signals, groups = 0.3 * films.draw_signals(1000), []
        for _ in range(2):
            subjects = [films.simulate_runs(1000, signals, str(name)) for name in names]
            groups.append(summarize_group(films.cross_validate_pooled(subjects, ["space0"]), "r"))
        true_se = np.std(groups[0].mean - groups[1].mean) / 2**0.5
        reported_se = np.sqrt(np.mean([group.se**2 for group in groups]))
        print(
            f"{subject_count} subjects, signal: standard error {true_se:.4f}, reported as "
            f"{reported_se:.4f} with a factor of {groups[0].se_factor:.2f}"
        )


if __name__ == "__main__":
    sections = {"cost": print_costs, "significance": print_significance, "pool": print_pooled_tests}
    for section in sys.argv[1:] or sections:
        sections[section]()
