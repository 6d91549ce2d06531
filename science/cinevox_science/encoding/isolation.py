"""Isolation of each fold's training data from the noise in its test volumes.

Two paths would otherwise let a model predict held-out noise. Noise is autocorrelated, so volumes
next to the test volumes share it. And a run's drift and confounds are fitted to all its volumes, so
the residuals of the training volumes determine those components of the test volumes: for example,
the two parts sum to zero.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import convolve1d

from cinevox_science.arrays import Array
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.encoding.ridge.folds import Fold
from cinevox_science.errors import InputError
from cinevox_science.timing.runs import ROUNDING_TOLERANCE

GAP_SECONDS = 8.0
# A direction is refitted if averaging the repeats' projections removes this fraction of it. The
# confounds of one repeat among many leak little, and together would span the training volumes.
_MIN_REMOVED_FRACTION = 0.3
_RANK_TOLERANCE = 1e-5
# The time constant of the noise autocorrelation that `_build_excluded_basis` allows for.
_NOISE_TIME_CONSTANT_SECONDS = 5.0
# Directions whose covariance with the test noise is below this fraction of the maximum are kept.
_MIN_COVARIANCE = 0.01


def isolate_folds(groups: Sequence[PreprocessedRepeats], labels: Array) -> list[Fold]:
    """Build the folds of `labels` (volume_count,), which follows the concatenated `groups`.

    A fold excludes the volumes within `GAP_SECONDS` of its test volumes, and refits the drift and
    confounds on its training volumes. If short clips interleave the folds, the gap narrows until
    half of the other volumes remain.
    """
    stops = np.cumsum([len(group.repeat_group.times) for group in groups])
    group_indices = np.split(np.arange(len(labels)), stops[:-1])
    nuisance = [_build_shared_nuisance(group) for group in groups]
    folds, max_training_rank = [], 0
    for label in np.unique(labels):
        test_mask = labels == label
        distances = np.concatenate(
            [
                _compute_test_distances(group.repeat_group.times, test_mask[indices])
                for group, indices in zip(groups, group_indices, strict=True)
            ]
        )
        median_distance = np.quantile(distances[~test_mask], 0.5, method="higher")
        training_mask = (distances > GAP_SECONDS + ROUNDING_TOLERANCE) | (
            distances >= median_distance - ROUNDING_TOLERANCE
        )
        bases, training_rank = [], int(training_mask.sum())
        for group, indices, basis in zip(groups, group_indices, nuisance, strict=True):
            row_mask = training_mask[indices]
            if row_mask.all():
                training_rank -= basis.shape[1]
            elif row_mask.any():
                excluded_basis = _build_excluded_basis(
                    basis, row_mask, test_mask[indices], group.repeat_group.tr
                )
                bases.append((indices[row_mask], excluded_basis))
                training_rank -= excluded_basis.shape[1]
        gap_indices = np.flatnonzero(~training_mask & ~test_mask)
        folds.append(Fold(np.flatnonzero(test_mask), gap_indices, bases))
        max_training_rank = max(max_training_rank, training_rank)
    if not max_training_rank:
        raise InputError(
            f"The {len(labels)} training volumes are too few to cross-validate after "
            f"{sum(basis.shape[1] for basis in nuisance)} drift and confound columns are removed. "
            "Add training data, or select fewer `confound_columns`."
        )
    return folds


def _compute_test_distances(times: Array, test_mask: Array) -> Array:
    """Return the seconds from each of the ascending `times` to the nearest test volume."""
    previous_times = np.maximum.accumulate(np.where(test_mask, times, -np.inf))
    next_times = np.minimum.accumulate(np.where(test_mask, times, np.inf)[::-1])[::-1]
    seconds_since: Array = times - previous_times
    seconds_until: Array = next_times - times
    distances: Array = np.minimum(seconds_since, seconds_until)
    return distances


def _build_shared_nuisance(group: PreprocessedRepeats) -> Array:
    """Return orthonormal columns (volume_count, column_count) for the drift and confounds that
    were removed from the mean of the repeats."""
    bases = list(group.nuisance_bases.values())
    return _orthonormalize(np.hstack(bases), (_MIN_REMOVED_FRACTION * len(bases)) ** 0.5)


def _build_excluded_basis(
    nuisance: Array, training_mask: Array, test_mask: Array, tr: float
) -> Array:
    """Return orthonormal columns (training_count, column_count) to remove from a group's training
    volumes. `nuisance` is (volume_count, nuisance_count), and `tr` is in seconds.

    Removing N = `nuisance` from a run adds the noise −Nₕ Nᵀy to its test volumes h. Its covariance
    with the run is ΣN Nₕᵀ, for a noise covariance Σ. The columns span N, which suffices for white
    noise. They also span that covariance for an exponential Σ, in at most half of the remaining
    dimensions.
    """
    basis = _orthonormalize(nuisance[training_mask], _RANK_TOLERANCE)
    radius = int(np.ceil(8 * _NOISE_TIME_CONSTANT_SECONDS / tr))
    kernel = np.exp(-np.abs(np.arange(-radius, radius + 1)) * tr / _NOISE_TIME_CONSTANT_SECONDS)
    smoothed = convolve1d(nuisance, kernel / kernel.sum(), axis=0, mode="constant")
    covariance = smoothed[training_mask] @ np.linalg.qr(nuisance[test_mask], mode="r").T
    covariance -= basis @ (basis.T @ covariance)
    max_count = (len(basis) - basis.shape[1]) // 2
    return np.hstack([basis, _orthonormalize(covariance, _MIN_COVARIANCE)[:, :max_count]])


def _orthonormalize(columns: Array, min_singular_value: float) -> Array:
    vectors, singular_values, _ = np.linalg.svd(columns.astype(np.float64), full_matrices=False)
    rank_mask: Array = singular_values > min_singular_value
    basis: Array = vectors[:, rank_mask]
    return basis
