"""Test one model against another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.analyses.dependence import (
    POOL_NOTE,
    average_pool_weights,
    compute_subject_inflation,
    list_pooled_subjects,
)
from cinevox_science.analyses.evaluation import Evaluation
from cinevox_science.analyses.result import AnalysisResult, Groups, find_regions
from cinevox_science.analyses.validation import check_comparison
from cinevox_science.arrays import Array
from cinevox_science.geometry.matching import list_matching_notes
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import Space, compute_union_space, gather_by_position
from cinevox_science.statistics.comparison import compare_correlations
from cinevox_science.statistics.dependence import compute_fold_inflation
from cinevox_science.statistics.inference import SIGNIFICANT_Q, compute_nan_mean
from cinevox_science.statistics.tables import Row


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(AnalysisResult):
    """Model a against model b. Positive values favor a.

    Attributes:
        delta_z, t, p, q: The difference in Fisher's z and its paired test, (voxel_count,).
        a_better, b_better: Counts of significant voxels.
        unit: The sampling unit of the `overall`, region and contrast tests: "subject" or "run".
        folds: The smallest fold count, if a model was cross-validated.
        se_factor: The mean factor on the standard errors, if the samples share training data.
        pooled_subjects, pool_weight: Those of one subject's models, for tests across subjects.
    """

    space: Space
    evaluation_ids: list[str]
    subject: str | None
    subjects: int
    test_videos: int
    hrf_peak: dict[str, list[float | None]]
    a_better: int
    b_better: int
    unit: str
    overall: Row
    contrasts: list[Row]
    delta_z: Array
    t: Array
    p: Array
    q: Array
    folds: int | None = None
    se_factor: float | None = None
    pooled_subjects: list[str] | None = None
    pool_weight: Array | None = None


def compare_models(
    a: Sequence[Evaluation],
    b: Sequence[Evaluation],
    *,
    atlas: Atlas | None = None,
    groups: Groups = None,
) -> Comparison:
    """Compare evaluations in pairs: `a[i]` and `b[i]` must have tested the same recordings."""
    check_comparison(a, b)
    space = compute_union_space([evaluation.space for evaluation in a])

    def stack_correlations(evaluations: Sequence[Evaluation]) -> Array:
        # A pair may list the same test videos in different orders.
        return np.vstack(
            [
                gather_by_position(
                    space.positions, e.space.positions, e.run_r[np.argsort(e.repeat_groups)]
                )
                for e in evaluations
            ]
        )

    subjects = [evaluation.subject for evaluation in a for _ in evaluation.repeat_groups]
    regions = find_regions(atlas, groups, space, [evaluation.space for evaluation in a])
    fold_count = min(filter(None, (getattr(e, "folds", None) for e in (*a, *b))), default=None)
    is_group, inflation = len(set(subjects)) > 1, None
    if is_group:
        sides = [compute_subject_inflation(side, space, bool(fold_count)) for side in (a, b)]
        factors = [factor for factor in sides if factor is not None]
        inflation = np.max(factors, 0) if factors else None
    if fold_count and inflation is None:
        factor = 1.0 if is_group else compute_fold_inflation(fold_count)
        inflation = np.full(len(space.positions), factor)
    se_factor = None if inflation is None else float(compute_nan_mean(np.sqrt(inflation)))
    pooled_subjects = [] if is_group else list_pooled_subjects([*a, *b])
    tests = compare_correlations(
        stack_correlations(a), stack_correlations(b), subjects, regions, inflation
    )
    peaks = {"a": [e.hrf_peak for e in a], "b": [e.hrf_peak for e in b]}
    notes = list_matching_notes(list({e.subject: e.space for e in a}.values()))
    if peaks["a"] != peaks["b"]:
        notes.append(
            f"The models' HRFs peak at different times (a: {peaks['a']}, b: {peaks['b']}), and a "
            "late peak can imitate memory. To compare the networks alone, fit both with the same "
            "`hrf_peak`, or with `canonical`."
        )
    if is_group and se_factor and se_factor > 1:
        notes.append(POOL_NOTE.format(se_factor))
    if fold_count == 2 and not is_group:
        notes.append("Two folds of one subject allow no test: `t`, `p` and `q` are NaN.")
    if len(subjects) < 2:
        notes.append("One subject with one test video allows no test: `t`, `p` and `q` are NaN.")
    significant_delta = tests.arrays["delta_z"][tests.arrays["q"] < SIGNIFICANT_Q]
    return Comparison(
        evaluation_ids=[evaluation.id for evaluation in (*a, *b)],
        subject=subjects[0] if tests.unit == "run" else None,
        subjects=len(set(subjects)),
        test_videos=len(subjects),
        hrf_peak=peaks,
        a_better=int(np.sum(significant_delta > 0)),
        b_better=int(np.sum(significant_delta < 0)),
        folds=fold_count,
        se_factor=se_factor,
        pooled_subjects=pooled_subjects or None,
        pool_weight=average_pool_weights([*a, *b], space).astype("f4") if pooled_subjects else None,
        unit=tests.unit,
        overall=tests.overall,
        contrasts=tests.contrasts,
        space=space,
        regions=tests.regions,
        notes=notes,
        **tests.arrays,
    )
