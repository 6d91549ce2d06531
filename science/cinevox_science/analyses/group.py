"""Summarize one map across subjects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cinevox_science.analyses.dependence import POOL_NOTE, compute_subject_inflation
from cinevox_science.analyses.map_tables import build_group_map_table, index_mapped_voxels
from cinevox_science.analyses.result import AnalysisResult, Groups, find_regions
from cinevox_science.analyses.validation import (
    check_group,
    check_group_member,
    check_group_methods,
    find_feature_row,
    is_tested_against_zero,
)
from cinevox_science.arrays import Array
from cinevox_science.geometry.matching import check_same_grid, list_matching_notes
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import Space, compute_union_space, gather_by_position
from cinevox_science.statistics.group import (
    compute_region_tests,
    compute_voxel_tests,
)
from cinevox_science.statistics.inference import compute_nan_mean
from cinevox_science.statistics.tables import Row

# The maps of accuracy on held-out data.
_ACCURACY_NAMES = ("r", "r2", "r2_split", "r2_unique", "r2_shared", "cv_r", "delta_z")


class SubjectResult(Protocol):
    """A result with maps of one subject. It may also have a `horizon`, in seconds, `likelihoods`,
    `method`, `features`, `folds` and `pooled_subjects`."""

    @property
    def subject(self) -> str | None: ...
    @property
    def space(self) -> Space: ...
    @property
    def arrays(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, kw_only=True, repr=False)
class GroupSummary(AnalysisResult):
    """One-sample tests across `subjects` of the map `array`. Arrays are (voxel_count,).

    `se_factor` is the mean factor on the standard errors of pooled subjects, and `is_tested` is
    False if they allow no test.
    """

    array: str
    feature: str | None
    se_factor: float | None
    is_tested: bool
    subjects: list[str]
    region_values: str
    contrasts: list[Row]
    n: Array
    mean: Array
    se: Array
    t: Array
    p: Array
    q: Array


def summarize_group(
    results: Sequence[SubjectResult],
    array: str,
    *,
    feature: str | None = None,
    atlas: Atlas | None = None,
    groups: Groups = None,
) -> GroupSummary:
    """Test the per-voxel map named `array` across `results`, which has one result per subject.

    `feature` is the label of the space whose row of an array such as `r2_split` is tested.
    """
    maps = []
    for index, result in enumerate(results):
        name, shapes = f"results[{index}]", {key: a.shape for key, a in result.arrays.items()}
        check_group_member(name, result.subject, shapes, array)
        row_index = find_feature_row(name, getattr(result, "features", None), array, feature)
        values = result.arrays[array]
        maps.append(values if row_index is None else values[row_index])
    subjects, spaces = [str(r.subject) for r in results], [r.space for r in results]
    check_group(subjects, [getattr(result, "horizon", None) for result in results], array)
    check_same_grid({str(result.subject): result.space.to_description() for result in results})
    space = compute_union_space(spaces)
    regions = find_regions(atlas, groups, space, spaces)

    def stack_maps(maps: Iterable[Array]) -> Array:
        pairs = zip(spaces, maps, strict=True)
        return np.array([gather_by_position(space.positions, s.positions, m) for s, m in pairs])

    samples, notes = stack_maps(maps), list_matching_notes(spaces)
    likelihoods: list[Any] = [getattr(result, "likelihoods", {}).get(array) for result in results]
    check_group_methods([*map(bool, likelihoods)], array)
    inflation, se_factor, is_tested = None, None, True
    if not (all(likelihoods) or all(_is_independent_of_pool(r, array) for r in results)):
        is_cross_validated = array == "cv_r" or any(getattr(r, "folds", None) for r in results)
        inflation = compute_subject_inflation(results, space, is_cross_validated)
    if inflation is not None and array in _ACCURACY_NAMES:
        se_factor = float(compute_nan_mean(np.sqrt(inflation)))
        notes.append(POOL_NOTE.format(se_factor))
    elif inflation is not None:
        inflation, is_tested = inflation * np.nan, False
        notes.append(
            f"The subjects' maps of `{array}` derive from shared training data, so they allow no "
            "test or standard error. For those, fit one model per subject, without `pool`."
        )
    if all(likelihoods):
        columns = stack_maps(index_mapped_voxels(result.arrays[array]) for result in results)
        max_value = getattr(results[0], "horizon", np.inf) if array == "trw" else np.inf
        rows, contrasts = build_group_map_table(likelihoods, columns, regions, max_value)
    else:
        rows, contrasts = compute_region_tests(samples, regions, inflation)
    arrays = compute_voxel_tests(samples, inflation)
    if not is_tested_against_zero(array):
        arrays |= dict.fromkeys(("t", "p", "q"), np.full_like(arrays["mean"], np.nan))
        rows = [{key: row[key] for key in row if key not in ("t", "p", "q")} for row in rows]
        notes.append(
            f"Zero is no null hypothesis for `{array}`, so `t`, `p` and `q` are NaN. Regions are "
            "tested against each other."
        )
    if array == "trw":
        censored = stack_maps(result.arrays["trw_censored"] for result in results)
        indices = {region.name: region.voxel_indices for region in regions}
        for row in rows:
            row["censored"] = compute_nan_mean(
                compute_nan_mean(censored[:, indices[row["region"]]], 1)
            )
        if fraction := compute_nan_mean(censored.ravel()):
            notes.append(f"{fraction:.0%} of the windows are censored, so means are lower bounds.")
    return GroupSummary(
        array=array,
        feature=feature,
        se_factor=se_factor,
        is_tested=is_tested,
        subjects=subjects,
        region_values="likelihood" if all(likelihoods) else "voxel means",
        contrasts=contrasts,
        space=space,
        regions=rows,
        notes=notes,
        **arrays,
    )


def _is_independent_of_pool(result: SubjectResult, array: str) -> bool:
    """Noise ceilings and likelihood maps use only the subject's own responses."""
    is_likelihood_map = getattr(result, "method", None) == "likelihood" and array != "r"
    return is_likelihood_map or array.startswith("ceiling")
