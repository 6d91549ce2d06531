"""Empirical Bayes averaging of predictors, from their held-out errors.

A hypothesis is a vector of nonnegative coefficients on the predictors. Its error in a voxel follows
from the Gram matrix of the held-out predictions and the responses, so hundreds of hypotheses cost
less than one more predictor. The prior over hypotheses is fitted to a sample of voxels. Each voxel
gets its posterior mean, which overfits far less than the hypothesis of least error.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cinevox_science.compute.linalg import matmul

# Under a strong penalty, predictions are proportional to 1 / penalty, so a factor on them
# replaces a candidate.
_FACTORS = (1 / 16, 1 / 4, 0.5, 0.7, 1, 1.4, 2, 4)
# A larger gain can suit folds that lack an outlying stimulus, but the full fit would overshoot.
_MAX_GAIN = 1.2
_EM_ITERATION_COUNT = 30
# The prior is fitted as if the sample had this many further voxels, distributed uniformly.
_PSEUDO_VOXEL_COUNT = 8
_SEGMENT_COUNT = 12
# Below this fraction of the responses' sum of squares, an error is float32 rounding.
_MIN_RELATIVE_ERROR = 1e-6
_EPSILON = 1e-20


def build_hypotheses(mixtures: Tensor, gains: Tensor) -> Tensor:
    """Return the multiples of the rows of `mixtures` (mixture_count, predictor_count) that amplify
    no band. `gains` (predictor_count, band_count) is the fraction of a band's dominant components
    that each predictor retains."""
    hypotheses = torch.cat([mixtures * factor for factor in _FACTORS])
    return hypotheses[(hypotheses @ gains).amax(1) <= _MAX_GAIN]


def compute_log_likelihood(error_reduction: Tensor, effective_count: float) -> Tensor:
    """Return the Gaussian log likelihood, relative to a zero prediction, of `effective_count`
    independent volumes. `error_reduction` is a fraction of the responses' sum of squares."""
    return (1 - error_reduction).clamp_min_(_MIN_RELATIVE_ERROR).log_().mul_(-effective_count / 2)


def estimate_effective_count(held_out: Tensor, responses: Tensor) -> float:
    """Return the number of independent volumes that a difference in held-out error is worth.

    Both arguments are (voxel_count, volume_count), with each fold's volumes in time order. The
    products of predictions and residuals are summed within long segments. Their variance, over
    that of independent volumes, measures autocorrelation and differences between stimuli. It is
    doubled, because each pair of folds enters the error twice, with their roles exchanged.
    """
    squares, volume_count = held_out.square(), held_out.shape[1]
    slopes = (held_out * responses).sum(1) / squares.sum(1).clamp_min(_EPSILON)
    residuals = responses - slopes[:, None] * held_out
    segment_count = min(_SEGMENT_COUNT, volume_count)
    segments = (held_out * residuals).tensor_split(segment_count, 1)
    observed = torch.stack([segment.sum(1) for segment in segments]).square().sum(0)
    expected = squares.sum(1) * residuals.square().mean(1) * (1 - 1 / segment_count)
    inflation = float((observed / expected.clamp_min(_EPSILON)).mean())
    return volume_count / (2 * max(inflation, 1))


def compute_fold_moments(series: Tensor, folds: Sequence[slice]) -> Tensor:
    """Return each fold's Gram matrix (fold_count, voxel_count, series_count, series_count) of
    `series` (voxel_count, series_count, volume_count): the held-out predictions of each
    predictor, and then the responses."""
    return torch.stack([series[..., fold] @ series[..., fold].mT for fold in folds])


def correlate_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return the Pearson correlation of corresponding rows; 0 where either is constant."""
    a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    return torch.cosine_similarity(a, b, eps=_EPSILON)


class ModelAverager:
    """Fits the prior to the `compute_fold_moments` of a sample, then averages any voxels.

    `hypotheses` is (hypothesis_count, predictor_count).
    """

    def __init__(
        self,
        hypotheses: Tensor,
        sample_moments: Tensor,
        folds: Sequence[slice],
        effective_count: float,
    ) -> None:
        self._folds, self._effective_count = folds, effective_count
        self._hypotheses = hypotheses
        residuals = torch.nn.functional.pad(self._hypotheses, (0, 1), value=-1)
        size = residuals.shape[1]
        rows, columns = torch.triu_indices(size, size, device=hypotheses.device)[:, :-1]
        self._moment_indices = rows * size + columns
        multiplicities = 1 + (rows != columns)
        self._forms = (-multiplicities * residuals[:, rows] * residuals[:, columns]).T
        likelihood = self._compute_likelihood(sample_moments.sum(0), 1)
        self._prior = torch.ones_like(likelihood[0])
        for _ in range(_EM_ITERATION_COUNT):
            counts = self._prior * ((1 / (likelihood @ self._prior)) @ likelihood)
            self._prior = counts + _PSEUDO_VOXEL_COUNT / len(counts)

    def average(self, series: Tensor, mask: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        """Return the coefficients and the averaged held-out predictions (voxel_count,
        volume_count) for `series`, as in `compute_fold_moments`.

        The coefficients are (voxel_count, predictor_count) for each fold, and then for the full
        fit. A fold's coefficients depend on the errors in the other folds only. With
        `mask` (volume_count,), only the errors in its volumes count.
        """
        moments = compute_fold_moments(series if mask is None else series * mask, self._folds)
        total, held_out = moments.sum(0), torch.empty_like(series[:, -1])
        coefficients = []
        for fold, fold_moments in zip(self._folds, moments, strict=True):
            fraction = 1 - (fold.stop - fold.start) / series.shape[2]
            coefficients.append(self._compute_posterior_mean(total - fold_moments, fraction))
            held_out[:, fold] = (coefficients[-1][:, None] @ series[:, :-1, fold])[:, 0]
        return [*coefficients, self._compute_posterior_mean(total, 1)], held_out

    def _compute_posterior_mean(self, moments: Tensor, volume_fraction: float) -> Tensor:
        posterior = self._compute_likelihood(moments, volume_fraction).mul_(self._prior)
        return matmul(posterior, self._hypotheses) / posterior.sum(1, keepdim=True)

    def _compute_likelihood(self, moments: Tensor, volume_fraction: float) -> Tensor:
        """Return (voxel_count, hypothesis_count), with a maximum of 1 in each row."""
        relative = moments.flatten(1).index_select(1, self._moment_indices)
        relative /= moments[:, -1, -1:].clamp_min(_EPSILON)
        count = self._effective_count * volume_fraction
        log_likelihood = compute_log_likelihood(matmul(relative, self._forms), count)
        # The lower bound avoids subnormal numbers, whose arithmetic is slow.
        return log_likelihood.sub_(log_likelihood.amax(1, keepdim=True)).clamp_min_(-40).exp_()
