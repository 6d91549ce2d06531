"""Each voxel's contributing units (Eq. 8): those whose |β| exceeds half of the voxel's maximum.

β = B·W is never materialized. One pass retains the entries above half of the running maximum.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from cinevox_science.arrays import Array, Matrix
from cinevox_science.compute.device import get_device, to_device, to_numpy
from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding.reduction import Basis
from cinevox_science.progress import Progress, ignore_progress

CONTRIBUTION_THRESHOLD = 0.5


@dataclass(frozen=True)
class _SparseBlock:
    """The entries for a layer's `unit_slice`, sorted by voxel. Voxel v has `entry_counts[v]` of
    them; `unit_indices` are relative to the slice, and `magnitudes` are |β|."""

    layer: str
    unit_slice: slice
    entry_counts: Array
    unit_indices: Array
    magnitudes: Array

    def prune_entries(self, thresholds: Array) -> "_SparseBlock":
        indices = np.flatnonzero(self.magnitudes > np.repeat(thresholds, self.entry_counts))
        entry_counts = np.diff(np.searchsorted(indices, np.cumsum(self.entry_counts)), prepend=0)
        entries = self.unit_indices[indices], self.magnitudes[indices]
        return _SparseBlock(self.layer, self.unit_slice, entry_counts, *entries)


@dataclass(frozen=True)
class Contributions:
    blocks: list[_SparseBlock]

    def compute_mean_level(self, levels: Mapping[str, int]) -> Array:
        """Section 2.7: return the mean level of each voxel's contributing units, (voxel_count,)."""
        entry_counts: Array = np.array([block.entry_counts for block in self.blocks])
        block_levels: Array = np.array([levels[block.layer] for block in self.blocks])
        mean_levels: Array = block_levels @ entry_counts / entry_counts.sum(0)
        return mean_levels

    def average_properties(
        self, properties: Mapping[str, Matrix], progress: Progress = ignore_progress
    ) -> Array:
        """Eq. 10: average each layer's `properties` (row_count, unit_count) with the weights |β|.

        Returns (row_count, voxel_count). Units with a NaN property are excluded.
        """
        row_count = next(iter(properties.values())).shape[0]
        sums = torch.zeros(len(self.blocks[0].entry_counts), row_count + 1, device=get_device())
        for index, block in enumerate(self.blocks):
            if len(block.magnitudes):
                table = to_device(properties[block.layer][:, block.unit_slice]).T
                table = functional.pad(table, (0, 1), value=1).contiguous()
                table[table.isnan().any(1)] = 0
                offsets = to_device(np.cumsum(block.entry_counts) - block.entry_counts, torch.int32)
                indices = to_device(block.unit_indices, torch.int32)
                weights = to_device(block.magnitudes)
                sums += functional.embedding_bag(
                    indices, table, offsets, mode="sum", per_sample_weights=weights
                )
            progress((index + 1) / len(self.blocks))
        return to_numpy((sums[:, :-1] / sums[:, -1:]).T)


def find_contributions(
    basis: Basis,
    weights: Array,
    *,
    scale_by_unit_count: bool = True,
    progress: Progress = ignore_progress,
) -> Contributions:
    """Find the contributing units of `weights` (component_count, voxel_count).

    With `scale_by_unit_count`, β is multiplied by √(its layer's unit count), so that the
    layer's size does not determine whether its units contribute.
    """
    voxel_weights = to_device(weights).T.contiguous()
    thresholds, blocks = voxel_weights.new_zeros(len(voxel_weights)), []
    for layer, unit_slice, columns in basis.iter_unit_blocks(progress, len(voxel_weights)):
        components = to_device(basis.components[:, columns])
        scale = layer.units**0.5 if scale_by_unit_count else 1
        magnitudes = matmul(voxel_weights, components.mul_(scale)).abs_()
        thresholds = torch.maximum(thresholds, magnitudes.amax(1) * CONTRIBUTION_THRESHOLD)
        blocks.append(_SparseBlock(layer.name, unit_slice, *_find_entries(magnitudes, thresholds)))
    final_thresholds = to_numpy(thresholds)
    for index, block in enumerate(blocks):  # In place, which frees each unpruned block.
        blocks[index] = block.prune_entries(final_thresholds)
    return Contributions(blocks)


def _find_entries(magnitudes: torch.Tensor, thresholds: torch.Tensor) -> tuple[Array, Array, Array]:
    """Return the entry counts, unit indices and values of `magnitudes` above `thresholds`."""
    voxel_count, unit_count = magnitudes.shape
    if magnitudes.is_cuda:
        device_indices = (magnitudes > thresholds[:, None]).flatten().nonzero()[:, 0]
        indices, values = to_numpy(device_indices), to_numpy(magnitudes.flatten()[device_indices])
    else:
        # numpy scans a sparse mask several times faster than torch does.
        indices = np.flatnonzero(magnitudes.numpy() > thresholds.numpy()[:, None])
        values = magnitudes.numpy().ravel()[indices]
    offsets = np.arange(voxel_count + 1) * unit_count
    entry_counts = np.diff(np.searchsorted(indices, offsets))
    return entry_counts, (indices - np.repeat(offsets[:-1], entry_counts)).astype(np.uint16), values
