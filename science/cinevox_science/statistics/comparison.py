"""Comparison of two models on the same test runs (section 2.6)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.geometry.regions import Region
from cinevox_science.statistics.correlation import to_fisher_z
from cinevox_science.statistics.group import (
    compute_corrected_t_test,
    compute_region_tests,
    compute_voxel_tests,
)
from cinevox_science.statistics.inference import (
    compute_nan_mean,
    compute_t_test,
    compute_welch_p_value,
)
from cinevox_science.statistics.tables import Row

_IMPROVEMENT_P_THRESHOLD = 0.01


@dataclass(frozen=True)
class ComparisonStatistics:
    """`unit` is the sampling unit of the region tests: "subject" or "run"."""

    arrays: dict[str, Array]
    overall: Row
    regions: list[Row]
    contrasts: list[Row]
    unit: str


def compare_correlations(
    r_a: Array,
    r_b: Array,
    subjects: Sequence[str],
    regions: Sequence[Region],
    inflation: Array | None = None,
) -> ComparisonStatistics:
    """Test the difference of two models' correlations. Positive values favor `r_a`.

    `r_a` and `r_b` are (row_count, voxel_count), with one row per test video of each subject;
    `subjects` names each row's subject. `p_voxels` and `p_voxels_won` are the paper's tests across
    voxels, which are far too liberal and only descriptive.

    If the rows share training data, `inflation` (voxel_count,) is the factor on the variance of
    their mean. Several subjects then give one value each to the voxel tests too.
    """
    samples = to_fisher_z(r_a) - to_fisher_z(r_b)
    run_samples, unit = samples, "subject" if len(set(subjects)) > 1 else "run"
    if unit == "subject":
        subject_masks = np.unique(subjects)[:, None] == subjects
        samples = np.array([compute_nan_mean(samples[mask]) for mask in subject_masks])
    voxel_tests = compute_voxel_tests(run_samples if inflation is None else samples, inflation)
    delta_z = voxel_tests["mean"]
    improved_mask = (delta_z > 0) & (voxel_tests["p"] < _IMPROVEMENT_P_THRESHOLD)
    rows, contrasts = compute_region_tests(samples, regions, inflation)

    voxel_indices = {region.name: region.voxel_indices for region in regions}
    for row in rows:
        row["delta_z"] = row.pop("mean")
        row["p_voxels"] = compute_t_test(delta_z[voxel_indices[row["region"]]]).p
    for row in contrasts:
        a, b = voxel_indices[row["a"]], voxel_indices[row["b"]]
        row["p_voxels"] = compute_welch_p_value(delta_z[a], delta_z[b])
        a, b = a[improved_mask[a]], b[improved_mask[b]]
        row["p_voxels_won"] = compute_welch_p_value(delta_z[a], delta_z[b])

    factor = 1 if inflation is None else compute_nan_mean(inflation)
    overall = vars(compute_corrected_t_test(compute_nan_mean(samples, 1), factor))
    overall["delta_z"] = overall.pop("mean")
    arrays = {"delta_z": delta_z, **{name: voxel_tests[name] for name in ("t", "p", "q")}}
    return ComparisonStatistics(arrays, overall, rows, contrasts, unit)
