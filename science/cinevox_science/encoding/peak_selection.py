"""Selection of the HRF's peak, which departs from the canonical one only on evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import stdtrit

from cinevox_science.arrays import Array
from cinevox_science.compute.threads import map_single_threaded
from cinevox_science.encoding.fitting import TrainingData
from cinevox_science.encoding.hemodynamics import (
    CANONICAL_PEAK_SECONDS,
    PEAK_GRID,
    FeatureScores,
    Hemodynamics,
)
from cinevox_science.progress import Progress, ignore_progress, scale_progress

SIGNIFICANCE_LEVEL = 0.05
# Up to this rank, splitting each operation among threads is slower than one design per core.
_MAX_SINGLE_THREADED_RANK = 800


class PeakEvidence:
    """Paired tests between HRF peaks, with folds as the sampling unit.

    Voxels share the stimulus and much of their noise, so more voxels are no more evidence.

    Args:
        fold_scores: By peak in seconds, each fold's term (fold_count,) of the cross-validated
            explained variance.
        fold_sizes: (fold_count,), the numbers of test volumes.
    """

    def __init__(self, fold_scores: Mapping[float, Array], fold_sizes: Array) -> None:
        self._fold_scores, self._fold_fractions = fold_scores, fold_sizes / fold_sizes.sum()
        self.scores = {peak: float(terms.sum()) for peak, terms in sorted(fold_scores.items())}
        self.best_peak = max(self.scores, key=self.scores.__getitem__)

    def is_rejected(self, peak: float) -> bool:
        """Whether `peak` scores significantly below `best_peak` in a one-sided t test.

        Folds share training data, so the variance of their mean is 1 / k + 1 / (k − 1) times
        that of one fold, not 1 / k times (Nadeau and Bengio's correction).
        """
        differences = self._fold_scores[self.best_peak] - self._fold_scores[peak]
        total, fold_count = differences.sum(), len(differences)
        residuals = differences - total * self._fold_fractions
        variance = fold_count / (fold_count - 1) * np.sum(residuals**2)
        standard_error = np.sqrt(variance * (1 + fold_count / (fold_count - 1)))
        return bool(total > stdtrit(fold_count - 1, 1 - SIGNIFICANCE_LEVEL) * standard_error)

    def select_peak(self) -> float:
        """Return the first peak that is not rejected, from the canonical one to `best_peak`."""
        low, high = sorted((CANONICAL_PEAK_SECONDS, self.best_peak))
        peaks = [peak for peak in self.scores if low <= peak <= high and not self.is_rejected(peak)]
        return min(peaks, key=lambda peak: abs(peak - CANONICAL_PEAK_SECONDS))

    def list_notes(self) -> list[str]:
        peak, notes = self.select_peak(), []
        if peak in (PEAK_GRID[0], PEAK_GRID[-1]):
            notes.append(
                f"The fitted HRF peaks at {peak:g} s, the edge of the range searched. That often "
                "means a timing offset: check each recording's `onset`."
            )
        if alternatives := [
            f"{other:g}"
            for other in self.scores
            if abs(other - peak) >= 2 and not self.is_rejected(other)
        ]:
            notes.append(
                f"The training data barely constrain the HRF's peak: they allow {peak:g} s, which "
                f"the model uses, but also {', '.join(alternatives)} s. Predictions for new videos "
                "may be mistimed. Add training data, or set `hrf_peak`."
            )
        return notes


def equalize_spaces(data: TrainingData, spaces: Sequence[FeatureScores]) -> list[FeatureScores]:
    """Scale each space's regressors in `data` to a total variance of 1, so that under the search's
    single penalty, as in banded ridge, its units have no effect."""
    equalized = []
    for space in spaces:
        variance = data.build_design([space], Hemodynamics()).var(0, np.float64).sum()
        scale = float(variance) ** -0.5 if variance else 1.0
        scores = {video: rows * scale for video, rows in space.scores.items()}
        equalized.append(replace(space, scores=scores, baseline=space.baseline * scale))
    return equalized


def score_peaks(
    data: TrainingData,
    space_groups: Sequence[Sequence[FeatureScores]],
    candidates: Sequence[Hemodynamics],
    progress: Progress = ignore_progress,
) -> PeakEvidence:
    """Cross-validate each candidate on a sample of voxels. Each of `space_groups` contains the
    feature spaces of one model.

    A voxel's weight is its explained variance, averaged over all candidates so that it favors
    none. With equal weights, the noise that unresponsive voxels share would hide the differences.
    """
    sample, _ = data.get_sample(scale_progress(progress, 0, 0.2))

    def score_design(design: tuple[Sequence[FeatureScores], Hemodynamics]) -> Array:
        return data.build_ridge(*design, use_float32=True).compute_fold_scores(sample)

    column_count = max(sum(space.baseline.shape[1] for space in group) for group in space_groups)
    is_small = min(column_count, len(sample)) <= _MAX_SINGLE_THREADED_RANK
    map_designs = map_single_threaded if is_small else map
    group_scores: list[Array] = []
    for design_scores in map_designs(score_design, [*product(space_groups, candidates)]):
        group_scores.append(design_scores)
        progress(0.2 + 0.8 * len(group_scores) / len(space_groups) / len(candidates))
    # The axes are group, candidate, fold, alpha and voxel.
    scores = np.reshape(group_scores, (len(space_groups), len(candidates), *group_scores[0].shape))
    weights = np.maximum(scores.sum(2).max(2).mean(1, np.float64), np.finfo(np.float32).tiny)
    mean_scores = np.einsum("gcfav,gv->cgfa", scores, weights / weights.sum())
    fold_scores = {
        candidate.peak: np.sum([*map(_select_common_alpha, candidate_scores)], 0)
        for candidate, candidate_scores in zip(candidates, mean_scores, strict=True)
    }
    return PeakEvidence(fold_scores, np.unique(data.folds, return_counts=True)[1])


def _select_common_alpha(scores: Array) -> Array:
    """Return `scores` (fold_count, alpha_count) at the alpha that maximizes their sum.

    With one alpha per voxel, selection bias in noise voxels favors late HRF peaks. The maximum is
    interpolated between alphas, or the ranking of designs would depend on the alpha grid.
    """
    grid = np.arange(scores.shape[1])
    interpolated = CubicSpline(grid, scores, axis=1)(np.linspace(0, grid[-1], 20 * len(grid)))
    return np.asarray(interpolated[:, interpolated.sum(0).argmax()])
