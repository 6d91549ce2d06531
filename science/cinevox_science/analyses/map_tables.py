"""Region tables and contrasts of `level`, `trw`, `ple` and `timescale`.

Weak voxels are pulled toward the prior, so a region is estimated from its voxels' likelihoods, and
not from their estimates. The columns `raw_*` and `p_voxels` only describe the voxels' estimates.
"""

from collections.abc import Sequence

import numpy as np
import scipy  # Loads `scipy.stats`, which is slow to import, on first use.

from cinevox_science.arrays import Array
from cinevox_science.geometry.regions import Region, list_contrast_pairs
from cinevox_science.maps.likelihood.posterior import (
    Likelihoods,
    RegionEstimate,
)
from cinevox_science.statistics.group import add_q_values
from cinevox_science.statistics.inference import (
    compute_nan_mean,
    compute_t_test,
    compute_welch_p_value,
)
from cinevox_science.statistics.tables import Row, build_region_row


def build_map_table(
    name: str,
    values: Array,
    r: Array,
    regions: Sequence[Region],
    censored: Array | None = None,
    likelihoods: Likelihoods | None = None,
    max_value: float = np.inf,
) -> tuple[list[Row], list[Row]]:
    """Return the rows of the regions that have mapped voxels, and the contrasts between them.

    `values`, `r` and the 0/1 map `censored` are (voxel_count,). Censored voxels count at the
    horizon, `max_value`, so with any of them a mean is a lower bound.
    """
    regions = [region for region in regions if build_region_row(region, values)["voxels"]]
    rows, contrasts, mapped_r = (
        dict[Region, Row](),
        list[Row](),
        np.where(np.isnan(values), np.nan, r),
    )
    estimates = (
        estimate_regions(likelihoods, index_mapped_voxels(values), regions) if likelihoods else {}
    )
    for region in regions:
        row, indices = build_region_row(region, values) | {"map": name}, region.voxel_indices
        if likelihoods:
            quantiles = estimates[region].compute_quantiles()
            bounded = np.minimum(likelihoods.convert_values(quantiles), max_value)
            row |= dict(zip(("estimate", "low", "high"), bounded, strict=True))
        test = compute_t_test(values[indices])
        row |= {"raw_mean": test.mean, "raw_se_voxels": test.se}
        row |= {
            "raw_median": np.nanmedian(values[indices]),
            "r": compute_nan_mean(mapped_r[indices]),
        }
        rows[region] = row | (
            {} if censored is None else {"censored": compute_nan_mean(censored[indices])}
        )
    for a, b in list_contrast_pairs(regions):
        row = {"map": name, "a": a.name, "b": b.name}
        if likelihoods:
            row["difference"] = rows[a]["estimate"] - rows[b]["estimate"]
            row["p"] = estimates[a].compute_p_value(estimates[b]) if row["difference"] else 1.0
        row["raw_difference"] = rows[a]["raw_mean"] - rows[b]["raw_mean"]
        p_voxels = compute_welch_p_value(values[a.voxel_indices], values[b.voxel_indices])
        contrasts.append(row | ({} if likelihoods else {"p_voxels": p_voxels}))
    return list(rows.values()), add_q_values(contrasts) if likelihoods else contrasts


def build_group_map_table(
    likelihoods: Sequence[Likelihoods], columns: Array, regions: Sequence[Region], max_value: float
) -> tuple[list[Row], list[Row]]:
    """Summarize the subjects' region estimates, and test their differences across subjects.

    `columns` (subject_count, voxel_count) is the output of `index_mapped_voxels` per subject.
    """
    voxel_means, scale = compute_nan_mean(columns), likelihoods[0].scale
    regions = [region for region in regions if build_region_row(region, voxel_means)["voxels"]]
    values = {region: np.full(len(columns), np.nan) for region in regions}
    for index, subject in enumerate(likelihoods):
        for region, estimate in estimate_regions(subject, columns[index], regions).items():
            values[region][index] = min(
                subject.convert_values(np.array(estimate.mean)).item(), max_value
            )
    rows, contrasts = [], []
    for region in regions:
        test = compute_t_test(values[region])
        rows.append(
            build_region_row(region, voxel_means) | {"n": test.n, "mean": test.mean, "se": test.se}
        )
    for a, b in list_contrast_pairs(regions):
        test = compute_t_test(values[a] - values[b])
        scaled = compute_t_test(scale.transform(values[a]) - scale.transform(values[b]))
        # The subjects share the hypotheses, so their resolution does not average out.
        t = scaled.mean / np.hypot(scaled.se, scale.resolution)
        with np.errstate(divide="ignore", invalid="ignore"):
            degrees = (test.n - 1) * (
                1 + (scale.resolution / scaled.se) ** 2
            ) ** 2  # Satterthwaite.
        row = {"a": a.name, "b": b.name, "difference": test.mean, "n": test.n, "se": test.se}
        contrasts.append(row | {"p": 2 * scipy.stats.t.sf(abs(t), degrees)})
    return rows, add_q_values(contrasts)


def index_mapped_voxels(values: Array) -> Array:
    """Return each voxel's column in the `Likelihoods` of the map `values`; NaN if it has none."""
    return np.where(np.isnan(values), np.nan, np.cumsum(~np.isnan(values)) - 1)


def estimate_regions(
    likelihoods: Likelihoods, columns: Array, regions: Sequence[Region]
) -> dict[Region, RegionEstimate]:
    """Estimate those of `regions` that have mapped voxels. See `index_mapped_voxels`."""
    selections = {region: columns[region.voxel_indices] for region in regions}
    indices = {
        r: s[~np.isnan(s)].astype(int) for r, s in selections.items() if not np.isnan(s).all()
    }
    return dict(zip(indices, likelihoods.estimate_regions([*indices.values()]), strict=True))
