"""A model's accuracy on held-out runs, and its significance (sections 2.5–2.6)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cinevox_science.arrays import Array, Matrix, MemorySink, Sink, iter_column_blocks
from cinevox_science.compute.threads import map_across_cores
from cinevox_science.encoding.fitting import apply_weights
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.errors import InputError
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.statistics.ceiling import compute_ceiling_interval, estimate_noise_ceiling
from cinevox_science.statistics.correlation import average_correlations, correlate_columns
from cinevox_science.statistics.inference import compute_q_values
from cinevox_science.statistics.permutation import DRAW_COUNT, BlockPermutation
from cinevox_science.statistics.phase import SpectralBasis, compute_phase_p_values
from cinevox_science.timing.repeats import RepeatGroup, group_repeats
from cinevox_science.timing.runs import Run

type NullMethod = Literal["phase", "block"]

# A voxel whose repeats do not correlate at this level has a noise ceiling of zero.
RELIABILITY_P_THRESHOLD = 0.05
# A p from so few exceedances is too coarse for the false discovery rate, and is refined.
_MAX_COARSE_EXCEEDANCE_COUNT = 5
_EXTRA_DRAW_COUNT_RANGE = (40_000, 990_000)
# Scoring makes dozens of passes, which are faster on series that fit in the CPU cache.
_PART_VOXEL_COUNT = 256


@dataclass(frozen=True)
class Predictor:
    """`weights` (regressor_count, voxel_count) apply to the design matrix of `spaces`."""

    spaces: Sequence[FeatureScores]
    hemodynamics: Hemodynamics
    weights: Matrix


class LazyPrediction:
    """A `Matrix` of predictions, in which the repeat groups of each of `folds` are predicted by its
    entry in `predictors`. With `drift_only`, the confounds are not projected out.

    Attributes:
        designs, weights: One matrix per fold.
        row_count: The number of values per voxel that determines the width of a block.
    """

    def __init__(
        self,
        folds: Sequence[Sequence[PreprocessedRepeats]],
        predictors: Sequence[Predictor],
        drift_only: bool = False,
    ) -> None:
        self.designs = [
            np.vstack([group.build_design(p.spaces, p.hemodynamics, drift_only) for group in fold])
            for fold, p in zip(folds, predictors, strict=True)
        ]
        self.weights = [predictor.weights for predictor in predictors]
        self.shape = (sum(map(len, self.designs)), self.weights[0].shape[1])
        self.row_count = max(self.shape[0], sum(weights.shape[0] for weights in self.weights))

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        pairs = zip(self.designs, self.weights, strict=True)
        return np.vstack([apply_weights(x, weights[:, index[1]]) for x, weights in pairs])[index[0]]


@dataclass(frozen=True)
class PredictionScores:
    """The result of `score_folds`.

    Attributes:
        arrays: `r`, `r2`, `p`, `q` and, with repeats, `ceiling`, `ceiling_low` and `ceiling_high`,
            each (voxel_count,); and `run_r`, with one row per repeat group.
        prediction: (volume_count, voxel_count), with the repeat groups concatenated in order.
            Excluded volumes within a group are NaN.
        measured: The mean z-scores of the repeats, in the same layout.
        folds: The repeat groups of each fold.
        model_prediction: `prediction` without the rows of excluded volumes.
        permutation: The test, if `null_method` was "block".
    """

    arrays: dict[str, Array]
    prediction: Matrix
    measured: Matrix
    folds: Sequence[Sequence[PreprocessedRepeats]]
    model_prediction: LazyPrediction
    permutation: BlockPermutation | None

    @property
    def preprocessed(self) -> list[PreprocessedRepeats]:
        return [group for fold in self.folds for group in fold]

    @property
    def repeat_groups(self) -> list[RepeatGroup]:
        return [group.repeat_group for group in self.preprocessed]

    def read_measured(self, block: slice) -> Array:
        """Return the columns `block` of `measured`, without the rows of excluded volumes."""
        return np.asarray(self.measured[:, block][_list_output_rows(self.repeat_groups)])


class _RowSelection:
    def __init__(self, matrix: Matrix, row_indices: Array) -> None:
        self._matrix, self._row_indices = matrix, row_indices
        self.shape = (len(row_indices), matrix.shape[1])

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        row_indices: Array = self._row_indices[index[0]]
        block: Array = self._matrix[:, index[1]][row_indices]
        return block


def score_predictions(
    runs: Sequence[Run],
    recordings: Sequence[Matrix],
    spaces: Sequence[FeatureScores],
    hemodynamics: Hemodynamics,
    weights: Matrix,
    *,
    detrend: bool = True,
    null_method: NullMethod = "phase",
) -> PredictionScores:
    """Score one model on `recordings`, which contains one (volume_count, voxel_count) matrix per
    run."""
    groups = [PreprocessedRepeats(group, recordings, detrend) for group in group_repeats(runs)]
    return score_folds([groups], [Predictor(spaces, hemodynamics, weights)], null_method)


def score_folds(
    folds: Sequence[Sequence[PreprocessedRepeats]],
    predictors: Sequence[Predictor],
    null_method: NullMethod = "phase",
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
    null_scale: Array | None = None,
) -> PredictionScores:
    """Score the repeat groups of all `folds` together, each predicted by its fold's entry in
    `predictors`. `create_sink` creates the sinks of the predicted and the measured series.
    `null_scale` (voxel_count,) multiplies the null distribution of the accuracy."""
    if null_method not in ("phase", "block"):
        raise InputError(f"`null_method` is {null_method!r}; expected 'phase' or 'block'.")
    groups, is_phase = [group for fold in folds for group in fold], null_method == "phase"
    repeat_groups, model = [g.repeat_group for g in groups], LazyPrediction(folds, predictors)
    bases = [SpectralBasis(group.repeat_group.times, group.distinct_bases) for group in groups]
    volume_counts, voxel_count = [len(group.times) for group in repeat_groups], model.shape[1]
    prediction_sink, measured_sink = create_sink(), create_sink()
    run_r, ceilings = np.full((2, len(groups), voxel_count), np.nan, np.float32)
    p, reliability_p, r2 = np.ones((3, voxel_count))
    null_scale = np.ones(voxel_count) if null_scale is None else null_scale
    row_indices = _list_output_rows(repeat_groups)
    row_count = max(model.row_count, sum(len(g.times) * len(g.repeats) for g in repeat_groups))
    scoring_progress = scale_progress(progress, 0, 1 if is_phase else 0.6)

    def score_voxels(
        voxels: slice, predictions: Sequence[Array], repeats: Sequence[Array], outputs: Array
    ) -> None:
        """Fill the scores of `voxels`, and `outputs`: their predicted and measured series."""
        means, repeat_spectra = [series.mean(0) for series in repeats], []
        for index, series in enumerate(repeats):
            run_r[index, voxels] = correlate_columns(predictions[index], means[index])
            if len(series) > 1:
                ceilings[index, voxels] = estimate_noise_ceiling(series)
                halves = series[::2].mean(0), series[1::2].mean(0)
                repeat_spectra.append(bases[index].compute_cross_spectrum(*halves))
        if repeat_spectra:
            reliability_p[voxels] = compute_phase_p_values(repeat_spectra)
        if is_phase:
            spectra = map(SpectralBasis.compute_cross_spectrum, bases, predictions, means)
            p[voxels] = compute_phase_p_values(spectra, null_scale[voxels])
        r2[voxels] = _compute_r2(predictions, means)
        outputs[0, row_indices], outputs[1, row_indices] = np.vstack(predictions), np.vstack(means)
        excluded_mask = np.isnan(run_r[:, voxels]).any(0)
        for array in (run_r[:, voxels], ceilings[:, voxels], outputs):
            array[..., excluded_mask] = np.nan

    def score_block(block: slice) -> Array:
        predictions = np.split(model[:, block], np.cumsum(volume_counts)[:-1])
        repeats, width = [group.read_repeats(block) for group in groups], block.stop - block.start
        outputs = np.full((2, width, row_indices[-1] + 1), np.nan, np.float32).mT

        def score_part(start: int) -> None:
            part = slice(start, min(start + _PART_VOXEL_COUNT, width))
            score_voxels(
                slice(block.start + part.start, block.start + part.stop),
                [series[:, part] for series in predictions],
                [series[..., part] for series in repeats],
                outputs[..., part],
            )

        list(map_across_cores(score_part, range(0, width, _PART_VOXEL_COUNT)))
        return outputs

    for block in iter_column_blocks(voxel_count, row_count, scoring_progress):
        for sink, series in zip((prediction_sink, measured_sink), score_block(block), strict=True):
            sink.append(series)

    if np.isnan(r := average_correlations(run_r)).all():
        raise InputError(
            f"No voxel can be scored: for all {voxel_count} voxels, the response or the prediction "
            "is constant or not finite in at least one test run."
        )
    prediction, measured, permutation = prediction_sink.finish(), measured_sink.finish(), None
    if not is_phase:
        permutation = BlockPermutation(volume_counts, [group.tr for group in repeat_groups])
        # Permuting a prediction after confound removal would move part of it back into the
        # confounds' subspace, where the responses are zero. The null would be too narrow.
        permuted: Matrix = _RowSelection(prediction, row_indices)
        if any(group.has_confounds for group in groups):
            permuted = LazyPrediction(folds, predictors, drift_only=True)
        pair = permuted, _RowSelection(measured, row_indices)
        p = _compute_block_p_values(
            permutation, *pair, ~np.isnan(r), null_scale, scale_progress(progress, 0.6, 1)
        )
    p[np.isnan(r)] = r2[np.isnan(r)] = np.nan
    arrays = {"r": r, "r2": r2, "run_r": run_r, "p": p, "q": compute_q_values(p)}
    if indices := [index for index, group in enumerate(repeat_groups) if len(group.repeats) > 1]:
        estimate = average_correlations(ceilings[indices])
        ceiling = estimate * (reliability_p < RELIABILITY_P_THRESHOLD)
        # An undetected signal may still be as large as its estimate, so the upper bound uses that.
        low, high = compute_ceiling_interval(
            np.stack([ceiling, estimate]), [volume_counts[index] for index in indices]
        )
        arrays |= {"ceiling": ceiling, "ceiling_low": low[0], "ceiling_high": high[1]}
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    return PredictionScores(arrays, prediction, measured, folds, model, permutation)


def _compute_r2(predictions: Sequence[Array], responses: Sequence[Array]) -> Array:
    """Return the explained fraction of the sum of squares of all the centered `responses`."""
    pairs = zip(predictions, responses, strict=True)
    explained = sum(np.einsum("tv,tv->v", x, 2 * y - x) for x, y in pairs)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(explained / sum(np.einsum("tv,tv->v", y, y) for y in responses))


def _list_output_rows(groups: Sequence[RepeatGroup]) -> Array:
    """Return the row of each volume of `groups` in series that have a row for every TR."""
    steps = [np.diff(group.volume_offsets, prepend=-1) for group in groups]
    return np.asarray(np.cumsum(np.concatenate(steps)) - 1)


def _compute_block_p_values(
    test: BlockPermutation,
    predicted: Matrix,
    measured: Matrix,
    mask: Array,
    null_scale: Array,
    progress: Progress,
) -> Array:
    """Return one-sided p for the voxels in `mask`. The observed order counts as one draw, so no p
    is zero."""
    exceedance_counts, draw_counts = np.ones((2, len(mask)))

    def add_draws(voxel_mask: Array, draw_count: int, seed: int, progress: Progress) -> None:
        for block in iter_column_blocks(len(mask), predicted.shape[0], progress):
            if (block_mask := voxel_mask[block]).any():
                pair = predicted[:, block][:, block_mask], measured[:, block][:, block_mask]
                new_counts = test.count_exceedances(
                    *pair, draw_count, seed, null_scale[block][block_mask]
                )
                exceedance_counts[block][block_mask] += new_counts
                draw_counts[block][block_mask] += draw_count

    add_draws(mask, DRAW_COUNT, 0, scale_progress(progress, 0, 0.5))
    if (coarse_mask := mask & (exceedance_counts <= _MAX_COARSE_EXCEEDANCE_COUNT)).any():
        # Enough draws for these voxels to reach q = 0.001, regardless of their number.
        draw_count = int(np.clip(1000 * mask.sum() // coarse_mask.sum(), *_EXTRA_DRAW_COUNT_RANGE))
        add_draws(coarse_mask, draw_count, 1, scale_progress(progress, 0.5, 1))
    return np.where(mask, exceedance_counts / draw_counts, np.nan)
