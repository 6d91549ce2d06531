"""The fraction of a voxel's predicted variance that comes from each feature space and layer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from cinevox_science.compute.device import to_device
from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding.reduction import Basis
from cinevox_science.progress import Progress, scale_progress


def is_split_by_layer(basis: Basis) -> bool:
    """A basis whose units were scaled singly is not orthonormal, and is one entry."""
    return len(basis.layers) > 1 and all(layer.max_norm is None for layer in basis.layers)


class VarianceSplit:
    """A part's fraction is its covariance with the whole prediction, over that one's variance.

    The fractions sum to 1. `scores` (row_count, component_count) are the training scores of the
    concatenated `bases` on one time grid. A basis's fraction is divided among its layers by their
    covariance with its own part, wᵀ·B·Bᵀ·Λ·w, for a layer's columns B and the `variances` Λ.
    """

    def __init__(
        self, bases: Sequence[Basis], variances: Tensor, scores: Tensor, progress: Progress
    ) -> None:
        edges = accumulate((basis.components.shape[0] for basis in bases), initial=0)
        self.component_slices = [slice(*pair) for pair in pairwise(edges)]
        centered = scores - scores.mean(0)
        self.variances = variances
        self._covariance = matmul(centered.T, centered) if len(bases) > 1 else None
        self._layer_grams = [
            _compute_layer_grams(
                basis, scale_progress(progress, index / len(bases), (index + 1) / len(bases))
            )
            for index, basis in enumerate(bases)
        ]

    def compute_space_fractions(self, weights: Tensor) -> Tensor:
        """Return (basis_count, voxel_count) for `weights` (component_count, voxel_count)."""
        if self._covariance is None:
            return torch.ones_like(weights[:1])
        terms = weights * matmul(self._covariance, weights)
        return torch.stack([terms[rows].sum(0) for rows in self.component_slices]) / terms.sum(0)

    def compute_layer_fractions(self, weights: Tensor) -> Tensor:
        """Return (layer_count, voxel_count); see `is_split_by_layer`."""
        parts, space_fractions = [], self.compute_space_fractions(weights)
        for rows, grams, fraction in zip(
            self.component_slices, self._layer_grams, space_fractions, strict=True
        ):
            scaled = weights[rows] * self.variances[rows, None]
            terms = [(scaled * matmul(gram, weights[rows])).sum(0) for gram in grams]
            parts += [(term / sum(terms)).nan_to_num(0) * fraction for term in terms] or [fraction]
        return torch.stack(parts)


def _compute_layer_grams(basis: Basis, progress: Progress) -> list[Tensor]:
    """Return B·Bᵀ of each layer. They sum to the identity, so the largest layer is not read."""
    if not is_split_by_layer(basis):
        return []
    largest, size = max(basis.layers, key=lambda layer: layer.units), basis.components.shape[0]
    identity = to_device(np.eye(size, dtype=np.float32))
    grams = {layer.name: torch.zeros_like(identity) for layer in basis.layers}
    for layer, _, columns in basis.iter_unit_blocks(progress):
        if layer is not largest:
            block = to_device(basis.components[:, columns], copy=False)
            grams[layer.name] += matmul(block, block.T)
    grams[largest.name] = identity - sum(grams.values())
    return list(grams.values())
