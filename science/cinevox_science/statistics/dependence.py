"""Variance inflation of statistics whose samples share training data."""

from collections.abc import Collection, Sequence

import numpy as np

from cinevox_science.arrays import Array

_MIN_VARIANCE = 1e-9
# The factor on the null standard deviation of a sum over folds. Fold i's score is a sum of terms
# yᵢᵀHᵢⱼyⱼ over the folds j that it trained on, and Hⱼᵢ is close to Hᵢⱼᵀ. Each term thus occurs
# twice, which doubles the variance for any fold count.
FOLD_NULL_SCALE = 2**0.5


def compute_fold_inflation(fold_count: int) -> float:
    """Return the factor by which a t test across folds underestimates the variance of their mean.

    A doubled variance means that folds correlate at 1 / (`fold_count` − 1), which also narrows
    their spread. Two folds allow no test, and give NaN.
    """
    return 2 * (fold_count - 1) / (fold_count - 2) if fold_count > 2 else np.nan


def compute_pool_inflation(
    subjects: Sequence[str],
    pools: Sequence[Collection[str]],
    pool_weight: Array,
    is_cross_validated: bool,
) -> Array:
    """Return the factor (voxel_count,) by which a t test across `subjects` underestimates the
    variance of their mean accuracy. `pools` has each subject's pooled subjects. The factor is
    NaN where the subjects' accuracies are equal whatever the noise.

    To first order, an accuracy is linear in the noise of its test data and, about equally, in that
    of its training data. A fraction `pool_weight` (voxel_count,) of the latter is the pool's, which
    the spread across subjects does not show. In a cross-validation both are the same data.
    """
    names = sorted({*subjects, *(name for pool in pools for name in pool)})
    own = np.array([[name == subject for name in names] for subject in subjects], float)
    pooled = np.array([[name in pool for name in names] for pool in pools], float)
    sizes = pooled.sum(1, keepdims=True)
    pool_loadings: Array = pooled / sizes.clip(min=1) - own
    transfer = np.where(sizes > 0, pool_loadings, 0)
    # The loadings of the accuracies on independent noises are `base + pool_weight * transfer`.
    base = 2 * own if is_cross_validated else np.hstack([own, own])
    transfer = transfer if is_cross_validated else np.hstack([0 * own, transfer])

    def compute_squared_norms(a: Array, b: Array) -> Array:
        coefficients = np.array([np.vdot(b, b), 2 * np.vdot(a, b), np.vdot(a, a)])
        return np.asarray(np.polyval(coefficients, pool_weight))

    count, means = len(subjects), (base.mean(0), transfer.mean(0))
    estimated = compute_squared_norms(base - means[0], transfer - means[1]) / (count * (count - 1))
    estimated = np.where(estimated > _MIN_VARIANCE, estimated, np.nan)
    ratios: Array = compute_squared_norms(*means) / estimated
    clipped_ratios: Array = np.maximum(ratios, 1)
    return np.asarray(clipped_ratios)
