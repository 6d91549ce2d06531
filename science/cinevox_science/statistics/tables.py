"""Region tables of one subject's accuracy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.geometry.regions import Region
from cinevox_science.statistics.correlation import to_fisher_z
from cinevox_science.statistics.inference import (
    SIGNIFICANT_Q,
    compute_nan_mean,
    compute_t_test,
)

Row = dict[str, Any]


def build_region_row(region: Region, values: Array) -> Row:
    """Return a row's common columns. `voxels` counts the region's `values` (voxel_count,) that are
    not NaN."""
    voxel_count = int(np.sum(~np.isnan(values[region.voxel_indices])))
    return {"region": region.name, "group": region.is_group, "voxels": voxel_count}


def compute_region_z(region: Region, r: Array) -> Any:
    """Average the Fisher z of `r` (..., voxel_count) over the region's voxels, ignoring NaN."""
    return compute_nan_mean(to_fisher_z(r[..., region.voxel_indices]), -1)


def build_accuracy_table(arrays: Mapping[str, Array], regions: Sequence[Region]) -> list[Row]:
    """Tabulate `PredictionScores.arrays`. Means are computed in Fisher's z, and the standard error
    of r is across test videos."""
    rows = []
    for region in regions:
        test = compute_t_test(compute_region_z(region, arrays["run_r"]))
        r = np.tanh(test.mean)
        row = build_region_row(region, arrays["r"]) | {"r": r, "se": test.se * (1 - r**2)}
        row["significant"] = np.sum(arrays["q"][region.voxel_indices] < SIGNIFICANT_Q)
        names = sorted(arrays.keys() & {"ceiling", "ceiling_low", "ceiling_high"})
        rows.append(row | {name: np.tanh(compute_region_z(region, arrays[name])) for name in names})
    return rows
