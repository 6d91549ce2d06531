"""Cross-validation of a design with more features than volumes, without refitting any fold.

With G = (XXᵀ + αI)⁻¹, the held-out errors of a fold h are (Gₕₕ)⁻¹ (Gy)ₕ. So each alpha has one
square predictor matrix that gives the held-out predictions of all folds, and a voxel needs only
the predictors of the one or two alphas that `ErrorEstimator` cannot eliminate. A fold's
excluded dimensions are part of h, but are not scored.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cinevox_science.compute.device import to_device
from cinevox_science.compute.linalg import matmul
from cinevox_science.compute.threads import map_across_cores
from cinevox_science.encoding.ridge.error_estimates import ErrorEstimator
from cinevox_science.encoding.ridge.folds import Fold
from cinevox_science.progress import Progress

# Each alpha's predictor stays in memory.
_MAX_ALPHA_COUNT = 20
# Alphas are in units of the largest eigenvalue. Below this one, Gₕₕ may be nearly singular.
_MIN_ALPHA = 1e-9
# Above this alpha, predictions are proportional to 1 / α and would be lost to cancellation.
_PROPORTIONAL_ALPHA = 1e7


def supports_alphas(alphas: Tensor) -> bool:
    return len(alphas) <= _MAX_ALPHA_COUNT and bool(alphas.min() >= _MIN_ALPHA)


class WideScorer:
    """`eigenvectors` and `eigenvalues` are the full spectrum of XXᵀ. `can_prune` builds the
    `ErrorEstimator`."""

    def __init__(
        self,
        eigenvectors: Tensor,
        eigenvalues: Tensor,
        folds: Sequence[Fold],
        alphas: Tensor,
        progress: Progress,
        can_prune: bool,
    ) -> None:
        # With the volumes sorted by fold, each fold is a slice.
        volume_indices = np.concatenate([fold.test_indices for fold in folds])
        self._volume_indices = to_device(volume_indices, torch.int64)
        self._fold_sizes = [len(fold.test_indices) for fold in folds]
        vectors = eigenvectors.double()
        basis = vectors[self._volume_indices].T.contiguous()
        fold_bases = [
            torch.hstack([test_basis, fold.project_excluded(vectors).T])
            for fold, test_basis in zip(folds, basis.split(self._fold_sizes, 1), strict=True)
        ]

        def build_predictor(alpha: Tensor) -> Tensor:
            capped_alpha, blocks = alpha.clamp_max(_PROPORTIONAL_ALPHA), []
            roots = (capped_alpha / (eigenvalues.double() + capped_alpha)).sqrt()[:, None]
            for fold_basis, size in zip(fold_bases, self._fold_sizes, strict=True):
                factor = fold_basis * roots
                inverse = torch.cholesky_inverse(torch.linalg.cholesky(matmul(factor.T, factor)))
                block, test_basis = matmul(factor, inverse[:, :size]), fold_basis[:, :size]
                blocks.append(torch.addcmul(test_basis, block, roots, value=-1, out=block).float())
            return torch.hstack(blocks).mul_(capped_alpha / alpha)

        self._predictors: list[Tensor] = []
        for predictor in map_across_cores(build_predictor, alphas.unbind()):
            self._predictors.append(predictor)
            progress(len(self._predictors) / len(alphas))
        self._estimator = ErrorEstimator(basis.float(), self._predictors) if can_prune else None

    def compute_moments(self, responses: Tensor, projected: Tensor) -> Tensor:
        """As `TallScorer.compute_moments`. With `can_prune`, alphas that cannot be a voxel's best
        may have an infinite sum of squares."""
        sorted_responses = responses[self._volume_indices].T.contiguous()
        moments = projected.new_zeros(
            2 + len(self._fold_sizes), len(self._predictors), len(projected)
        )
        squares = moments[1].fill_(torch.inf)

        def score_candidates(candidate_mask: Tensor) -> None:
            for alpha_index, predictor in enumerate(self._predictors):
                voxel_indices = candidate_mask[alpha_index].nonzero()[:, 0]
                predicted = matmul(projected.index_select(0, voxel_indices), predictor)
                products = sorted_responses.index_select(0, voxel_indices).mul_(predicted)
                alpha_moments = [predicted.sum(1), predicted.square_().sum(1)]
                alpha_moments += [part.sum(1) for part in products.split(self._fold_sizes, 1)]
                moments[:, alpha_index, voxel_indices] = torch.stack(alpha_moments)

        if self._estimator:
            errors, bound = self._estimator.estimate_errors(projected)
            score_candidates(errors == errors.amin(0))
            min_errors = (squares - 2 * moments[2:].sum(0)).amin(0)
            score_candidates(squares.isinf() & (errors - bound < min_errors))
        else:
            score_candidates(squares.isinf())
        return moments

    def compute_error_reductions(self, responses: Tensor, projected: Tensor) -> Tensor:
        """As `TallScorer.compute_error_reductions`."""
        doubled_responses, reductions = 2 * responses[self._volume_indices].T.contiguous(), []
        for predictor in self._predictors:
            predicted = matmul(projected, predictor)
            by_volume = (doubled_responses - predicted).mul_(predicted).T
            reductions.append(
                torch.stack([part.sum(0) for part in by_volume.split(self._fold_sizes)])
            )
        return torch.stack(reductions, 1)
