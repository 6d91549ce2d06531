"""The likelihood of a voxel's ridge weights under Gaussian receptive fields.

Ridge spreads weights over correlated units and toward units of high variance, so their magnitudes
do not locate a voxel. Its effect is known, however. If the true weights are isotropic, the fitted
weight of a component with variance λ has a variance proportional to h = λ / (λ + α). A receptive
field g adds unit weights a[channel] · g[position] with random `a`, and so the fitted weights,
divided by √h, have the covariance I + c·FᵀF. F is the basis pooled by g and multiplied by √h.

The basis is first reduced to a few random channel combinations on a small grid, so the cost per
voxel does not depend on the unit count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import BLOCK_ELEMENT_COUNT, Array
from cinevox_science.compute.device import to_device
from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding.reduction import Basis
from cinevox_science.tuning.hypotheses import Hypotheses
from cinevox_science.tuning.layout import UnitGrid

_MAX_GRID_SIDE = 14
_MAX_CHANNEL_COUNT, _MAX_TOTAL_CHANNEL_COUNT = 32, 128
# The candidates of α, relative to the variance of the first component.
_RELATIVE_PENALTIES = 10 ** np.arange(-4, 1.1, 0.5)
# The variance that a receptive field adds, relative to the isotropic part. The prior is uniform.
_SIGNAL_RATIOS = (0.1, 0.5, 2.5, 12.0, 60.0)
_EPSILON = 1e-6
# With these sizes the intermediate tensors fit in a CPU's cache.
_HYPOTHESIS_BATCH_SIZE = 48
VOXEL_BATCH_SIZE = 128


@dataclass(frozen=True)
class _Sketch:
    """`components` is (side², channel_count, component_count); `centers` is as in `UnitGrid`."""

    components: Tensor
    centers: Array


def select_penalty_indices(variances: Tensor, weights: Tensor) -> Tensor:
    """Return, for each column of `weights` (component_count, voxel_count), the index of the most
    likely of `_RELATIVE_PENALTIES`. A model's `alpha` has a scale that depends on its options."""
    shrinkages = _compute_shrinkages(variances)
    norms = matmul(1 / shrinkages, weights.square())
    return (len(variances) * norms.log() + shrinkages.log().sum(1, keepdim=True)).argmin(0)


class ReceptiveFieldLikelihood:
    """Scores the weights of one reduction.

    Args:
        variances: (component_count,), of the training scores.
        penalty_index: The typical value of `select_penalty_indices` in the model's voxels.
        field_size: The (width, height) that `grids` cover, in frame heights.
    """

    def __init__(
        self,
        basis: Basis,
        variances: Tensor,
        penalty_index: int,
        grids: Sequence[UnitGrid],
        field_size: tuple[float, float],
        hypotheses: Hypotheses,
    ) -> None:
        channel_count = max(1, min(_MAX_CHANNEL_COUNT, _MAX_TOTAL_CHANNEL_COUNT // len(grids)))
        self._sketches = [_sketch_grid(basis, grid, channel_count) for grid in grids]
        self._poolings = [
            to_device(hypotheses.build_pooling(sketch.centers, field_size))
            for sketch in self._sketches
        ]
        self._scales = _compute_shrinkages(variances)[penalty_index].sqrt()[:, None]
        starts = range(0, hypotheses.count, _HYPOTHESIS_BATCH_SIZE)
        self._batches = [slice(start, start + _HYPOTHESIS_BATCH_SIZE) for start in starts]
        eigenvalues, self._rotations = self._decompose_covariances()
        traces = eigenvalues.sum(1)[:, None, None]
        gains = to_device(np.array(_SIGNAL_RATIOS))[:, None] * len(variances) / traces
        # A receptive field over constant units, such as a black border, adds no variance.
        gains = gains.where(traces > _EPSILON * traces.max(), 0)
        self._filters = gains / (1 + gains * eigenvalues[:, None])
        self._log_determinants = (gains * eigenvalues[:, None]).log1p().sum(2, keepdim=True)

    def compute_log_likelihoods(self, weights: Tensor) -> Tensor:
        """Return (hypothesis_count, voxel_count), up to a constant for each voxel."""
        weights = weights / (weights / self._scales).norm(dim=0).clamp(min=1e-30)
        cells = [_multiply_last_axis(sketch.components, weights) for sketch in self._sketches]
        explained = []
        for batch in self._batches:
            projections = matmul(self._rotations[batch], self._pool_cells(cells, batch))
            explained.append(matmul(self._filters[batch], projections.square_()))
        log_residuals = (1 - torch.cat(explained)).clamp_(min=_EPSILON).log_()
        return log_residuals.mul_(len(weights)).add_(self._log_determinants).mul_(-0.5).logsumexp(1)

    def _decompose_covariances(self) -> tuple[Tensor, Tensor]:
        """Return each hypothesis's leading eigenvalues of F·Fᵀ, and its eigenvectors as rows."""
        cells, grams = [sketch.components for sketch in self._sketches], []
        for batch in self._batches:
            pooled = self._pool_cells(cells, batch).mul_(self._scales.T)
            grams.append(matmul(pooled, pooled.mT))
        eigenvalues, eigenvectors = torch.linalg.eigh(torch.cat(grams))
        leading = slice(-len(self._scales), None)
        return eigenvalues[:, leading].clamp(min=0), eigenvectors.mT[:, leading].contiguous()

    def _pool_cells(self, cells: Sequence[Tensor], hypotheses: slice) -> Tensor:
        """Pool each grid's (side², channel_count, n) into (hypothesis_count, channel_count, n)."""
        pooled = [
            matmul(pooling[hypotheses], values.flatten(1)).unflatten(1, values.shape[1:])
            for pooling, values in zip(self._poolings, cells, strict=True)
        ]
        return torch.cat(pooled, 1)


def _multiply_last_axis(values: Tensor, matrix: Tensor) -> Tensor:
    return matmul(values.flatten(0, 1), matrix).reshape(*values.shape[:2], -1)


def _compute_shrinkages(variances: Tensor) -> Tensor:
    """Return h, (penalty_count, component_count)."""
    relative = (variances / variances.max()).clamp(min=_EPSILON**2)
    return relative / (relative + to_device(_RELATIVE_PENALTIES)[:, None])


def _sketch_grid(basis: Basis, grid: UnitGrid, max_channel_count: int) -> _Sketch:
    """Sum the basis over a coarser grid, and project its channels on random orthonormal axes.

    All positions have the same axes, so the error of the projection favors none of them.
    """
    offsets = accumulate((layer.units for layer in basis.layers), initial=0)
    start = dict(zip((layer.name for layer in basis.layers), offsets, strict=False))[grid.layer]
    start += grid.first_unit
    side, component_count = len(grid.centers), basis.components.shape[0]
    overlaps = _compute_overlaps(side, min(side, _MAX_GRID_SIDE))
    axes = np.random.default_rng(0).normal(size=(grid.channel_count, max_channel_count))
    axes = np.linalg.qr(axes)[0]
    # With this factor, independent channels contribute the same variance as without projection.
    channel_axes = to_device(axes * (grid.channel_count / axes.shape[1]) ** 0.5)
    cell_sums = to_device(overlaps)
    total = cell_sums.new_zeros(axes.shape[1], len(overlaps) ** 2 * component_count)
    step = max(1, BLOCK_ELEMENT_COUNT // (component_count * side**2))
    for first in range(0, grid.channel_count, step):
        channels = slice(first, min(first + step, grid.channel_count))
        columns = slice(start + channels.start * side**2, start + channels.stop * side**2)
        block = to_device(basis.components[:, columns].T).reshape(-1, side, side * component_count)
        block = cell_sums @ (cell_sums @ block).unflatten(2, (side, component_count))
        total += matmul(channel_axes[channels].T, block.flatten(1))
    components = total.reshape(axes.shape[1], -1, component_count).transpose(0, 1).contiguous()
    return _Sketch(components, overlaps @ grid.centers / overlaps.sum(1))


def _compute_overlaps(side: int, coarse_side: int) -> Array:
    """Return the fraction (coarse_side, side) of each fine cell that is in each coarse cell."""
    coarse_edges = np.linspace(0, side, coarse_side + 1)[:, None]
    covered: Array = np.clip(coarse_edges - np.arange(side), 0, 1)
    return np.diff(covered, axis=0)
