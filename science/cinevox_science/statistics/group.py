"""Tests across samples: subjects, or one subject's test videos.

`inflation` (voxel_count,) is the factor on the variance of the mean if the samples are dependent.
It is NaN where they allow no test.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy  # Loads `scipy.stats`, which is slow to import, on first use.

from cinevox_science.arrays import Array
from cinevox_science.geometry.regions import Region, list_contrast_pairs
from cinevox_science.statistics.inference import (
    MeanTest,
    compute_nan_mean,
    compute_q_values,
    compute_t_test,
)
from cinevox_science.statistics.tables import Row, build_region_row


def compute_corrected_t_test(samples: Array, inflation: Any) -> MeanTest:
    """As `compute_t_test`, with the variance of the mean multiplied by `inflation`."""
    test, scale = compute_t_test(samples), np.sqrt(inflation)
    t = test.t / scale
    return replace(test, se=test.se * scale, t=t, p=2 * scipy.stats.t.sf(np.abs(t), test.n - 1))


def compute_voxel_tests(samples: Array, inflation: Array | None = None) -> dict[str, Array]:
    """Return mean, se, n, t, p and q for each voxel of `samples` (sample_count, voxel_count)."""
    test = compute_corrected_t_test(samples, 1 if inflation is None else inflation)
    arrays = {**vars(test), "q": compute_q_values(test.p)}
    return {name: values.astype(np.float32) for name, values in arrays.items()}


def compute_region_tests(
    samples: Array, regions: Sequence[Region], inflation: Array | None = None
) -> tuple[list[Row], list[Row]]:
    """Return the rows of the regions and their paired contrasts, from each sample's region means.
    `samples` is (sample_count, voxel_count)."""
    voxel_means, means, factors, rows, contrasts = compute_nan_mean(samples), {}, {}, [], []
    for region in regions:
        if (row := build_region_row(region, voxel_means))["voxels"]:
            indices = region.voxel_indices
            means[region] = compute_nan_mean(samples[:, indices], 1)
            factors[region] = 1 if inflation is None else compute_nan_mean(inflation[indices])
            rows.append(row | vars(compute_corrected_t_test(means[region], factors[region])))
    for a, b in list_contrast_pairs(list(means)):
        test = vars(compute_corrected_t_test(means[a] - means[b], max(factors[a], factors[b])))
        contrasts.append({"a": a.name, "b": b.name, "difference": test.pop("mean"), **test})
    return add_q_values(rows), add_q_values(contrasts)


def add_q_values(rows: list[Row]) -> list[Row]:
    q_values = compute_q_values(np.array([row["p"] for row in rows], float))
    return [{**row, "q": q} for row, q in zip(rows, q_values, strict=True)]
