"""Per-voxel mixing of a subject's model with a model of other subjects."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_numpy
from cinevox_science.encoding.banded.averaging import (
    ModelAverager,
    build_hypotheses,
    compute_fold_moments,
    estimate_effective_count,
)
from cinevox_science.encoding.banded.folds import FoldOrder
from cinevox_science.encoding.fitting import TrainingData
from cinevox_science.encoding.isolation import GAP_SECONDS
from cinevox_science.encoding.ridge.folds import Fold
from cinevox_science.timing.folds import locate_volumes

_FRACTION_COUNT = 9


def match_folds(data: TrainingData, pool: TrainingData) -> Array:
    """Return, for each volume of `data`, the index of the fold in which `pool` responds to the same
    video time. It is the number of folds where `pool` has no volume within `GAP_SECONDS` of it."""
    groups = [group.repeat_group for group in (*data.repeat_groups, *pool.repeat_groups)]
    videos, times = locate_volumes(groups)
    keys = np.unique(videos, return_inverse=True)[1] * (times.max() + 2 * GAP_SECONDS) + times
    keys, pool_keys = np.split(keys, [len(data.folds)])
    distances, indices = KDTree(pool_keys[:, None]).query(keys[:, None])
    labels, fold_indices = np.unique(pool.folds, return_inverse=True)
    nearest_folds: Array = fold_indices[indices]
    nearest_folds[distances > GAP_SECONDS] = len(labels)
    return nearest_folds


class PoolMixer:
    """Fits a prior on the two models' coefficients to a sample, then mixes any voxel blocks.

    `responses` are the subject's training responses. `subject` and `pooled` are both models'
    held-out predictions of them. All are (volume_count, voxel_count), and `folds` is as
    in `BandedRidge`. With `volume_mask`, only its volumes determine the coefficients.
    """

    def __init__(
        self,
        folds: Sequence[Fold] | Array,
        subject: Array,
        pooled: Array,
        responses: Array,
        volume_mask: Array | None = None,
    ) -> None:
        self._order = FoldOrder(folds)
        mask = np.ones(len(responses), bool) if volume_mask is None else volume_mask
        self._mask = self._order.sort(mask[:, None])[0]
        series = self._stack_series(subject, pooled, responses) * self._mask
        fractions = torch.linspace(0, 1, _FRACTION_COUNT, device=series.device)
        selected = series[..., self._mask > 0]
        # The gain is unrestricted, because the other subjects' responses may have another scale.
        self._averager = ModelAverager(
            build_hypotheses(torch.stack([1 - fractions, fractions], 1), series.new_zeros(2, 1)),
            compute_fold_moments(series, self._order.slices),
            self._order.slices,
            estimate_effective_count(selected[:, 0] - selected[:, 1], selected[:, 2]),
        )

    def fit(self, subject: Array, pooled: Array, responses: Array) -> tuple[Array, Array]:
        """Return the nonnegative coefficients (2, voxel_count) on the subject's and the pooled
        weights, and the mixture's held-out predictions (volume_count, voxel_count)."""
        series = self._stack_series(subject, pooled, responses)
        coefficients, held_out = self._averager.average(series, self._mask)
        return to_numpy(coefficients[-1].T), to_numpy(self._order.restore(held_out).T)

    def _stack_series(self, subject: Array, pooled: Array, responses: Array) -> Tensor:
        return torch.stack([self._order.sort(x) for x in (subject, pooled, responses)], 1)
