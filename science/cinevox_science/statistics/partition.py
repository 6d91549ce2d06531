"""The partition of held-out explained variance over feature spaces, and its tests.

For centered responses y and a prediction ŷ = Σ ŷⱼ over the spaces j, R² = 1 − ‖y − ŷ‖² / ‖y‖² is
the sum of the terms ŷⱼ · (2y − ŷ) / ‖y‖². A space's unique variance is the decrease in R² when the
model is fitted without it. Both are sums over time, so they are tested across segments of time.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtr

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.encoding.fitting import apply_weights
from cinevox_science.geometry.regions import Region
from cinevox_science.progress import Progress
from cinevox_science.statistics.evaluation import LazyPrediction, PredictionScores
from cinevox_science.statistics.inference import (
    SIGNIFICANT_Q,
    compute_nan_mean,
    compute_q_values,
    compute_t_test,
)
from cinevox_science.statistics.tables import Row

# Segments this long are nearly independent, since responses and noise decorrelate within seconds.
_MIN_SEGMENT_SECONDS = 30
_SEGMENT_COUNT_RANGE = (2, 20)


class VariancePartition:
    """Partitions the `r2` of `scores` over the feature spaces `labels`.

    Args:
        column_spaces: For each fold, the index in `labels` of each column of its design.
        reduced: For each space, the prediction of the model without it; or empty.
        null_scale: (voxel_count,), the factor on the standard errors.

    Attributes:
        segment_count: The number of equal, contiguous segments that the tests treat as samples.
    """

    def __init__(
        self,
        scores: PredictionScores,
        labels: Sequence[str],
        column_spaces: Sequence[Array],
        reduced: Sequence[LazyPrediction],
        null_scale: Array,
        progress: Progress,
    ) -> None:
        self._labels, self._r2, model = labels, scores.arrays["r2"], scores.model_prediction
        seconds = sum(len(group.times) * group.tr for group in scores.repeat_groups)
        self.segment_count = int(np.clip(seconds // _MIN_SEGMENT_SECONDS, *_SEGMENT_COUNT_RANGE))
        self._null_scale = null_scale
        shape = (self.segment_count, len(labels), len(self._r2))
        names = ("split", "unique") if reduced else ("split",)
        # Each segment's estimate; their mean is the estimate from all volumes.
        self._estimates = {name: np.empty(shape, np.float32) for name in names}
        starts = np.arange(self.segment_count) * model.shape[0] // self.segment_count
        for block in iter_column_blocks(len(self._r2), model.row_count, progress):
            measured, weights = scores.read_measured(block), [w[:, block] for w in model.weights]
            scale = self.segment_count / np.einsum("tv,tv->v", measured, measured)
            residual = measured - np.vstack([*map(apply_weights, model.designs, weights)])
            for index in range(len(labels)):
                masks = [indices == index for indices in column_spaces]
                folds = zip(model.designs, weights, masks, strict=True)
                part = np.vstack([apply_weights(x[:, mask], w[mask]) for x, w, mask in folds])
                terms = {"split": part * (measured + residual)}
                if reduced:
                    terms["unique"] = (measured - reduced[index][:, block]) ** 2 - residual**2
                for name, values in terms.items():
                    self._estimates[name][:, index, block] = scale * np.add.reduceat(values, starts)

    def compute_arrays(self) -> dict[str, Array]:
        """Return the arrays of an `Evaluation` that concern several spaces."""
        arrays = {}
        for name, estimates in self._estimates.items():
            p = np.array([_test_mean(x, self._null_scale)[1] for x in estimates.swapaxes(0, 1)])
            arrays[f"r2_{name}"] = estimates.mean(0)
            arrays[f"p_{name}"], arrays[f"q_{name}"] = p, np.array([*map(compute_q_values, p)])
        if "r2_unique" in arrays:
            arrays["r2_shared"] = self._r2 - arrays["r2_unique"].sum(0)
        winners = np.nan_to_num(arrays["r2_split"]).argmax(0) + 1
        arrays["winning_space"] = np.where(self._r2 > 0, winners, np.nan)
        return {name: array.astype(np.float32) for name, array in arrays.items()}

    def build_region_columns(self, region: Region, arrays: Mapping[str, Array]) -> Row:
        """Return a region's mean partition by label, with standard errors and one-sided p.

        `winning_space_p` tests the largest mean of `r2_split` against the second, two-sided, which
        allows for their selection. `winning_space_fraction` counts significant voxels.
        """
        indices, by_label = region.voxel_indices, {}
        means = {name: compute_nan_mean(e[..., indices], -1) for name, e in self._estimates.items()}
        scale = compute_nan_mean(self._null_scale[indices])
        for name, samples in means.items():
            by_label[f"r2_{name}"] = samples.mean(0)
            by_label[f"r2_{name}_se"], by_label[f"r2_{name}_p"] = _test_mean(samples, scale)
        winners = arrays["winning_space"][indices][arrays["q"][indices] < SIGNIFICANT_Q]
        numbers = np.arange(len(self._labels)) + 1
        is_winner = winners[~np.isnan(winners), None] == numbers
        by_label["winning_space_fraction"] = compute_nan_mean(is_winner.astype(float))
        row: Row = {k: dict(zip(self._labels, v, strict=True)) for k, v in by_label.items()}
        if "r2_shared" in arrays:
            row["r2_shared"] = compute_nan_mean(arrays["r2_shared"][indices])
        first, second = np.argsort(-by_label["r2_split"])[:2]
        _, p = _test_mean(means["split"][:, first] - means["split"][:, second], scale)
        has_winner = by_label["r2_split"].sum() > 0
        row["winning_space"] = self._labels[first] if has_winner else None
        return row | {"winning_space_p": float(2 * p) if has_winner else np.nan}


def _test_mean(samples: Array, scale: Array) -> tuple[Array, Array]:
    """Return `scale` times the standard error of the mean over the first axis, and the p of that
    mean's being above 0. A space without weights has p = 1."""
    test = compute_t_test(samples)
    return test.se * scale, np.where(test.mean == 0, 1, stdtr(test.n - 1, -test.t / scale))
