"""Ridge regression (Eqs. 6–7) with each voxel's alpha chosen by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import eigh, matmul
from cinevox_science.encoding.ridge.folds import Fold, list_folds
from cinevox_science.encoding.ridge.tall_scores import EIGENVALUE_TOLERANCE, TallScorer
from cinevox_science.encoding.ridge.wide_scores import WideScorer, supports_alphas
from cinevox_science.errors import InputError
from cinevox_science.progress import Progress, ignore_progress

RELATIVE_ALPHAS = np.logspace(-5, 2, 15)
# An estimate of the device memory that a fit allocates for each voxel and volume.
BYTES_PER_RESPONSE = 64


@dataclass(frozen=True)
class CrossValidation:
    """Each voxel's best alpha, and its held-out correlation and fraction of explained variance.
    `fold_terms` (fold_count, voxel_count) sum to `r`, if the responses are centered."""

    alpha: Array
    r: Array
    explained_variance: Array
    fold_terms: Array


class Ridge:
    """Factorizes a design once, then fits any number of voxel blocks. There is no intercept.

    Args:
        design: (volume_count, feature_count).
        folds: Folds whose test volumes partition the design, or each volume's fold label.
        alphas: By default, 1e-5 to 1e2 times the design's largest squared singular value.
        progress: Receives the completed fraction of the factorization.
        use_float32: Factorize in float32, which halves the time and suffices to compare designs.

    Attributes:
        axes: (feature_count, axis_count); the columns span the weights.
    """

    def __init__(
        self,
        design: Array,
        folds: Sequence[Fold] | Array,
        alphas: Array | None = None,
        progress: Progress = ignore_progress,
        use_float32: bool = False,
    ) -> None:
        x = to_device(design, torch.float32 if use_float32 else torch.float64)
        is_wide = design.shape[1] > design.shape[0]
        gram = matmul(x, x.T) if is_wide else matmul(x.T, x)
        if not gram.trace() > 0:
            raise InputError(f"The features do not vary over the {len(x)} training volumes.")
        eigenvalues, eigenvectors = eigh(gram)
        scale = float(eigenvalues[-1])  # In units of this eigenvalue, nothing overflows float32.
        self.alphas = np.asarray(RELATIVE_ALPHAS * scale if alphas is None else alphas, np.float64)
        penalties, eigenvalues = to_device(self.alphas / scale, torch.float64), eigenvalues / scale
        rank_mask = eigenvalues > EIGENVALUE_TOLERANCE
        folds = list_folds(folds) if isinstance(folds, np.ndarray) else folds
        x /= scale**0.5
        self._scorer: TallScorer | WideScorer
        if is_wide and supports_alphas(penalties):
            eigenvalues, projection = eigenvalues * rank_mask, eigenvectors
            axes = matmul(x.T.float(), (eigenvectors * rank_mask).float())
            self._scorer = WideScorer(
                projection, eigenvalues, folds, penalties, progress, not use_float32
            )
        else:
            eigenvalues, axes = eigenvalues[rank_mask], eigenvectors[:, rank_mask]
            axes = matmul(x.T, axes / eigenvalues.sqrt()) if is_wide else axes
            projection = matmul(x, axes)
            self._scorer = TallScorer(projection, eigenvalues, folds, penalties, progress)
        # Yᵀ times the projection is YᵀX (Yᵀ for `WideScorer`) in the full design's eigenbasis.
        self._projection, self.axes = projection.float(), axes.float() / scale**0.5
        self._filters = (1 / (eigenvalues + penalties[:, None])).float()

    def compute_fold_scores(self, responses: Array) -> Array:
        """Return (fold_count, alpha_count, voxel_count) terms, whose sum over the folds is the
        cross-validated fraction of explained variance of `responses` (volume_count,
        voxel_count)."""
        y = to_device(responses, copy=False)
        reductions = self._scorer.compute_error_reductions(y, matmul(y.T, self._projection))
        return to_numpy(reductions / y.square().sum(0))

    def fit(self, responses: Array) -> tuple[Array, CrossValidation]:
        """Fit weights (feature_count, voxel_count) to all of `responses` (volume_count,
        voxel_count), at each voxel's alpha of least held-out error."""
        coordinates, validation = self.solve(responses)
        return to_numpy(matmul(coordinates, self.axes.T).T), validation

    def solve(self, responses: Array) -> tuple[Tensor, CrossValidation]:
        """As `fit`, with the weights as coordinates on `axes`, (voxel_count, axis_count)."""
        y = to_device(responses, copy=False)
        projected = matmul(y.T, self._projection)
        moments = self._scorer.compute_moments(y, projected)
        error_reduction, alpha_indices = _compute_error_reduction(moments).max(0)
        selected = moments.gather(1, alpha_indices.expand(len(moments), 1, -1))[:, 0]
        sums, squares, products = selected[0], selected[1], selected[2:].sum(0)
        mean = y.mean(0)
        centered_squares = (y - mean).square_().sum(0)
        norm_product = (squares - sums**2 / len(y)).sqrt() * centered_squares.sqrt()
        r = to_numpy((products - sums * mean) / norm_product)
        explained_variance = to_numpy(error_reduction / (centered_squares + len(y) * mean**2))
        alpha, fold_terms = self.alphas[to_numpy(alpha_indices)], selected[2:] / norm_product
        validation = CrossValidation(alpha, r, explained_variance, to_numpy(fold_terms))
        return projected.mul_(self._filters.index_select(0, alpha_indices)), validation


def _compute_error_reduction(moments: Tensor) -> Tensor:
    """Return the decrease in squared error. The error's constant term is omitted, because adding
    it would round off small differences."""
    return 2 * moments[2:].sum(0) - moments[1]
