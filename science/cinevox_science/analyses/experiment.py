"""Experiments in silico: each voxel's predicted amplitude for many stimuli, and contrasts.

A stimulus is presented alone, between periods of gray screen and silence. Its amplitude is the
area between the predicted response and that to the gray screen, divided by its duration. The HRF
and the smoothing filters have unit area, so the amplitude does not depend on them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.basis import Reduction
from cinevox_science.analyses.dependence import list_other_sources
from cinevox_science.analyses.experiment_design import Contrast, ExperimentDesign
from cinevox_science.analyses.model import FittedModel
from cinevox_science.analyses.result import AnalysisResult, Groups, find_regions
from cinevox_science.arrays import Array, Matrix, MemorySink, Sink, iter_column_blocks
from cinevox_science.encoding.fitting import apply_weights
from cinevox_science.encoding.hemodynamics import compute_row_edges
from cinevox_science.encoding.reduction import project_features
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.stimulus_features import MAX_POST_STIMULUS_SECONDS, StimulusRows
from cinevox_science.geometry.regions import Atlas, Region
from cinevox_science.progress import Progress, ignore_progress
from cinevox_science.statistics.inference import (
    SIGNIFICANT_Q,
    compute_q_values,
)
from cinevox_science.statistics.tables import Row, build_region_row, compute_region_z
from cinevox_science.timing.runs import Event

_MAX_UNREPORTED_RESIDUAL = 0.02
_TEST_NOTE = (
    "The tests are across stimuli, and describe the model's predictions, not the brain. They "
    "ignore the model's error, so a voxel that it cannot predict may have a small p. Check `cv_r`, "
    "or an evaluation."
)
_ABSENT_PARTS = {"picture": "no picture", "sound": "no sound", "words": "no words"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Experiment(AnalysisResult):
    """Amplitudes are in standard deviations of the training responses. Excluded voxels are NaN.

    Attributes:
        pooled_subjects: The other subjects whose responses entered the weights.
        stimuli, sets, contrasts: The labels of the arrays' rows.
        amplitude: (stimulus_count, voxel_count).
        mean_amplitude, cv_r: (voxel_count,): the mean over the rows, and the model's accuracy.
        set_amplitude: (set_count, voxel_count), the mean over each set.
        contrast: (contrast_count, voxel_count), the difference of two means. `contrast_t`,
            `contrast_p` and `contrast_q` are Welch's two-sided test across stimuli.
        region_amplitude: (stimulus_count, region_count), in the order of `regions`.
    """

    subject: str | None
    pooled_subjects: list[str]
    stimuli: list[str]
    sets: list[str]
    contrasts: list[Row] = field(default_factory=list)
    amplitude: Matrix
    mean_amplitude: Array
    cv_r: Array
    set_amplitude: Array | None = None
    contrast: Array | None = None
    contrast_t: Array | None = None
    contrast_p: Array | None = None
    contrast_q: Array | None = None
    region_amplitude: Array | None = None


def score_stimulus_rows(reduction: Reduction, rows: StimulusRows) -> Array:
    """Return the scores (stimulus_count, component_count) of `rows` minus the baseline's, in one
    pass over the basis."""
    scores, baseline = project_features(reduction.basis, [rows.values, rows.baseline])
    if not (is_finite := np.isfinite(scores).all(1)).all():
        raise InputError(
            f"The features of {rows.names[is_finite.argmin()]} are not finite. If they exceed "
            '65504, the maximum of float16, fit the model with precision="float32".'
        )
    return np.asarray(scores - baseline)


def score_feature_set(
    reduction: Reduction, features: FeatureSet, durations: Mapping[str, float]
) -> Array:
    """As `score_stimulus_rows`, for user-supplied features of the stimuli in `durations`. They are
    at their baseline outside each stimulus."""
    space, means = reduction.project_videos(features, list(durations), ignore_progress), []
    for name, duration in durations.items():
        deviations = space.scores[name] - space.baseline
        event = Event(name, 0, 0, duration)
        edges = compute_row_edges(len(deviations), space.rate, space.offset, event)
        means.append(np.diff(edges) @ deviations / duration)
    return np.array(means, np.float32)


def list_space_notes(network: str, modality: str, absent_count: int, residuals: Array) -> list[str]:
    """`absent_count` stimuli lack the part that `network` reads; see `StimulusRows.residuals`."""
    notes = []
    if absent_count:
        notes.append(
            f"{absent_count:,} stimuli have {_ABSENT_PARTS[modality]}, so {network} is at its "
            "baseline for them."
        )
    if unsettled_count := int(np.sum(residuals > _MAX_UNREPORTED_RESIDUAL)):
        notes.append(
            f"After {unsettled_count:,} stimuli, {network} retained up to {residuals.max():.0%} of "
            "its largest deviation from baseline. The amplitudes exclude its response from "
            f"{MAX_POST_STIMULUS_SECONDS} s after a stimulus on."
        )
    return notes


def compute_amplitudes(
    model: FittedModel,
    scores: Mapping[str, Array],
    design: ExperimentDesign,
    *,
    atlas: Atlas | None = None,
    groups: Groups = None,
    subject: str | None = None,
    alignment: Alignment | None = None,
    notes: Sequence[str] = (),
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> Experiment:
    """`scores` has one row per stimulus of `design`, for each of the model's reductions. A
    common-space model is mapped to `subject`'s voxels."""
    weights, space = model.get_weights(subject, alignment)
    alignment, cv_r, notes = model.resolve_alignment(alignment), model.cv_r, list(notes)
    if alignment and subject is not None:
        cv_r = alignment.common_space.transforms[subject].average_by_voxel(cv_r)
    elif alignment:
        if atlas:
            raise InputError("The common space has no regions, so `atlas` requires `subject`.")
        notes.append("This is in the common space. Give `subject` for that subject's voxels.")
    regions = find_regions(atlas, groups, space)
    regressors = np.hstack([scores[name] for name in model.reductions])
    row_count, component_count = regressors.shape
    sink, blocks = create_sink(), list[dict[str, Array]]()
    membership = _build_membership(regions, weights.shape[1])
    region_sums, region_counts = np.zeros((row_count, len(regions))), np.zeros(len(regions))
    for block in iter_column_blocks(
        weights.shape[1], 4 * max(row_count, weights.shape[0]), progress
    ):
        # The copies for all delays and time constants have the same area.
        copies = weights[:, block].reshape(-1, component_count, block.stop - block.start)
        sink.append(amplitude := apply_weights(regressors, copies.sum(0)))
        blocks.append(_summarize_amplitudes(amplitude, design))
        region_sums += np.nan_to_num(amplitude) @ membership[block]
        region_counts += np.isfinite(amplitude[0]) @ membership[block]
    arrays = {
        name: np.concatenate([block[name] for block in blocks], -1, dtype=np.float32)
        for name in blocks[0]
    }
    if excluded_count := int(np.isnan(arrays["mean_amplitude"]).sum()):
        notes.append(f"{excluded_count:,} voxels were excluded from the model and are NaN.")
    if design.contrasts:
        q = [compute_q_values(p) for p in arrays["contrast_p"]]
        arrays["contrast_q"] = np.array(q, np.float32)
        notes.append(_TEST_NOTE)
    table = []
    if regions:
        region_means = region_sums / np.where(region_counts > 0, region_counts, np.nan)
        arrays["region_amplitude"] = region_means.astype(np.float32)
        table = _build_region_table(regions, region_means, arrays["mean_amplitude"], cv_r, design)
    subject = subject or (None if alignment else model.subject)
    return Experiment(
        subject=subject,
        pooled_subjects=list_other_sources(model, subject),
        stimuli=design.stimuli,
        sets=list(design.sets),
        contrasts=[_summarize_contrast(c, i, arrays) for i, c in enumerate(design.contrasts)],
        amplitude=sink.finish(),
        cv_r=cv_r,
        space=space,
        regions=table,
        notes=notes,
        **arrays,
    )


def _build_membership(regions: Sequence[Region], voxel_count: int) -> scipy.sparse.csr_array:
    """Return the indicator matrix (voxel_count, region_count)."""
    indices = np.concatenate([np.empty(0, int), *(region.voxel_indices for region in regions)])
    offsets = np.cumsum([0, *(len(region.voxel_indices) for region in regions)])
    shape = voxel_count, len(regions)
    return scipy.sparse.csc_array((np.ones(len(indices)), indices, offsets), shape).tocsr()


def _summarize_amplitudes(amplitude: Array, design: ExperimentDesign) -> dict[str, Array]:
    """Reduce `amplitude` (stimulus_count, column_count) to the means and contrasts of `design`."""
    amplitude = amplitude.astype(np.float64)
    arrays = {"mean_amplitude": amplitude.mean(0)}
    if design.sets:
        arrays["set_amplitude"] = np.array([amplitude[i].mean(0) for i in design.sets.values()])
    if design.contrasts:
        tests = [_test_contrast(amplitude, contrast) for contrast in design.contrasts]
        names = "contrast", "contrast_t", "contrast_p"
        arrays |= dict(zip(names, np.stack(tests, 1), strict=True))
    return arrays


def _test_contrast(amplitude: Array, contrast: Contrast) -> Array:
    """Return the difference, and Welch's t and p, as (3, column_count). The test is NaN if a side
    has one stimulus, or if both sides are constant."""
    a, b = amplitude[contrast.a_indices], amplitude[contrast.b_indices]
    difference = a.mean(0) - b.mean(0)
    if min(len(a), len(b)) < 2:
        return np.vstack([difference, np.full((2, len(difference)), np.nan)])
    a_std, b_std = a.std(0, ddof=1), b.std(0, ddof=1)
    # Equal stimuli differ by the rounding error of float32.
    a_std[a_std + b_std <= 1e-6 * np.abs(amplitude).max(0)] = np.nan
    t, p = scipy.stats.ttest_ind_from_stats(difference, a_std, len(a), 0, b_std, len(b), False)
    return np.array([difference, t, p])


def _summarize_contrast(contrast: Contrast, index: int, arrays: Mapping[str, Array]) -> Row:
    is_significant, t = arrays["contrast_q"][index] < SIGNIFICANT_Q, arrays["contrast_t"][index]
    is_tested = bool(np.isfinite(t).any())
    return {
        "name": contrast.name,
        "a_stimuli": len(contrast.a_indices),
        "b_stimuli": len(contrast.b_indices),
        "predicted_a_larger": int(np.sum(is_significant & (t > 0))) if is_tested else None,
        "predicted_b_larger": int(np.sum(is_significant & (t < 0))) if is_tested else None,
    }


def _build_region_table(
    regions: Sequence[Region],
    means: Array,
    voxel_means: Array,
    cv_r: Array,
    design: ExperimentDesign,
) -> list[Row]:
    """`means` is (stimulus_count, region_count). q is corrected across the rows of one contrast."""
    arrays = _summarize_amplitudes(means, design)
    if design.contrasts:
        arrays["contrast_q"] = np.array([compute_q_values(p) for p in arrays["contrast_p"]])
    mean_amplitudes, rows = arrays.pop("mean_amplitude"), []
    for index, region in enumerate(regions):
        row = build_region_row(region, voxel_means)
        row["cv_r"] = np.tanh(compute_region_z(region, cv_r))
        row["mean_amplitude"] = mean_amplitudes[index]
        for name, values in arrays.items():
            labels = design.sets if name == "set_amplitude" else (c.name for c in design.contrasts)
            row[name] = dict(zip(labels, values[:, index], strict=True))
        rows.append(row)
    return rows
