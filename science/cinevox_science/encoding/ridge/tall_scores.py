"""Cross-validation of every alpha from one eigendecomposition per fold.

Products with the design are computed once, and each fold's contribution is subtracted. No held-out
prediction is materialized: see `_FoldScorer`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cinevox_science.compute.linalg import eigh, matmul
from cinevox_science.encoding.ridge.folds import Fold
from cinevox_science.progress import Progress

# Eigenvalues below this fraction of the largest are rounding error.
EIGENVALUE_TOLERANCE = 1e-12
# Equal eigenvalues are separated by this fraction, which changes no float32 result.
_EIGENVALUE_SEPARATION = 1e-9
# If rounding error would be amplified by more than this factor, the fold is scored in float64.
_MAX_AMPLIFICATION = 2000


class _FoldScorer:
    """Scores one fold's predictions R(d∘z) for all alphas at the cost of about one.

    z is a voxel's training responses in the fold's eigenbasis, R is the held-out `readout`,
    and dᵢ = 1 / (λᵢ + α). With M = RᵀR, the squared norm is Σᵢⱼ Mᵢⱼ zᵢ zⱼ dᵢ dⱼ. Since
    dᵢ dⱼ = (dᵢ − dⱼ) / (λⱼ − λᵢ), that is Σᵢ Mᵢᵢ zᵢ² dᵢ² + 2 Σᵢ dᵢ zᵢ (Cz)ᵢ, where the coupling
    Cᵢⱼ = Mᵢⱼ / (λⱼ − λᵢ) does not depend on α. C is antisymmetric, so a constant can be subtracted
    from d in the second sum; for α > 1 that constant is most of d.
    """

    def __init__(self, design: Tensor, spectrum: Tensor, fold: Fold, alphas: Tensor) -> None:
        test_design, excluded_design = fold.select_test(design), fold.project_excluded(design)
        removed_design = torch.cat([test_design, excluded_design])
        eigenvalues, axes = eigh(spectrum.diag() - matmul(removed_design.T, removed_design))
        rank_mask = eigenvalues > EIGENVALUE_TOLERANCE
        eigenvalues, axes = eigenvalues[rank_mask], axes[:, rank_mask]
        scale = eigenvalues.sqrt()  # Gives z the magnitude of the responses.
        readout, min_alpha = matmul(test_design, axes * scale), alphas.min()
        self._axes, self._readout = (axes / scale).float(), readout.float()
        self._fold, self._eigenvalues = fold, eigenvalues.float()[:, None]
        self._excluded_design = matmul(excluded_design, axes / scale).float()
        poles = eigenvalues + _EIGENVALUE_SEPARATION * (eigenvalues.double() + min_alpha).cumsum(0)
        coupling = matmul(readout.T, readout).double()
        diagonal = coupling.diagonal().clone()
        coupling /= (poles - poles[:, None]).fill_diagonal_(torch.inf)
        amplification = coupling.abs().amax(1) / (poles + min_alpha) if len(poles) else poles
        dtype = torch.float64 if (amplification > _MAX_AMPLIFICATION).any() else torch.float32
        filters, large_alpha_mask = 1 / (poles + alphas[:, None]), alphas[:, None] > 1
        cross_weights = torch.where(large_alpha_mask, -poles * filters / alphas[:, None], filters)
        self._coupling, self._cross_weights = coupling.to(dtype), (2 * cross_weights).to(dtype)
        self._filters, self._diagonal_weights = filters.float(), (diagonal * filters**2).float()
        self._sum_weights = (readout.sum(0) * filters).float()

    def compute_moments(self, responses: Tensor, projected: Tensor) -> Tensor:
        test_z = matmul(self._readout.T, self._fold.select_test(responses))
        z = matmul(self._axes.T, projected.T).addcdiv_(test_z, self._eigenvalues, value=-1)
        if len(self._excluded_design):
            z -= matmul(self._excluded_design.T, self._fold.project_excluded(responses))
        cast_z = z.to(self._coupling.dtype)
        cross_terms = matmul(self._cross_weights, matmul(self._coupling, cast_z).mul_(cast_z))
        sums, products = matmul(self._sum_weights, z), matmul(self._filters, test_z.mul_(z))
        squares = matmul(self._diagonal_weights, z.square_()) + cross_terms.float()
        return torch.stack([sums, squares, products])


class TallScorer:
    """`design` (volume_count, axis_count) has orthogonal columns, whose squared norms are
    `eigenvalues`, at most 1."""

    def __init__(
        self,
        design: Tensor,
        eigenvalues: Tensor,
        folds: Sequence[Fold],
        alphas: Tensor,
        progress: Progress,
    ) -> None:
        self._alpha_count = len(alphas)
        self._folds: list[_FoldScorer] = []
        for fold in folds:
            self._folds.append(_FoldScorer(design, eigenvalues, fold, alphas))
            progress(len(self._folds) / len(folds))

    def compute_moments(self, responses: Tensor, projected: Tensor) -> Tensor:
        """Return (2 + fold_count, alpha_count, voxel_count): the held-out predictions' sums and
        sums of squares, and then each fold's products with the responses.

        `responses` is (volume_count, voxel_count), and `projected` is its transpose times the
        design.
        """
        moments = projected.new_zeros(2 + len(self._folds), self._alpha_count, len(projected))
        for index, fold in enumerate(self._folds, 2):
            fold_moments = fold.compute_moments(responses, projected)
            moments[:2] += fold_moments[:2]
            moments[index] = fold_moments[2]
        return moments

    def compute_error_reductions(self, responses: Tensor, projected: Tensor) -> Tensor:
        """Return each fold's decrease in squared error, (fold_count, alpha_count, voxel_count).
        The arguments are those of `compute_moments`."""
        moments = (fold.compute_moments(responses, projected) for fold in self._folds)
        return torch.stack([2 * products - squares for _, squares, products in moments])
