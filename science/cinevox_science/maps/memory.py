"""Each voxel's level in the hierarchy, and its temporal receptive window."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array, Matrix, iter_column_blocks
from cinevox_science.encoding.reduction import Basis
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.maps.contributions import find_contributions
from cinevox_science.progress import Progress, ignore_progress, scale_progress

WINDOW_FRACTION = 0.95
# Bounds the contributing units in memory; each further batch costs another pass over the basis.
_VOXEL_BATCH_SIZE = 8192


@dataclass(frozen=True)
class UnitMemory:
    """By layer: `accumulation` (lag_count, unit_count) and `exponent` (1, unit_count)."""

    accumulation: Mapping[str, Matrix]
    exponent: Mapping[str, Matrix]


def map_voxels(
    basis: Basis,
    weights: Matrix,
    voxel_mask: Array,
    levels: Mapping[str, int],
    memory: UnitMemory | None = None,
    *,
    scale_by_unit_count: bool = True,
    progress: Progress = ignore_progress,
) -> dict[str, Array]:
    """Compute the map `level`, and with `memory` also `trw` (in seconds), `trw_censored`, `ple`
    and `accumulation`. The last is (lag_count, voxel_count), and the others are (voxel_count,).

    Args:
        basis: The model's PCA basis.
        weights: (delay_count * component_count, voxel_count); summed over delays.
        voxel_mask: (voxel_count,). Voxels outside it are NaN.
        levels: Each layer's level in the hierarchy.
        memory: The gate statistics of the units.
        scale_by_unit_count: See `find_contributions`.
        progress: Receives the completed fraction.
    """
    voxel_indices, component_count = np.flatnonzero(voxel_mask), basis.components.shape[0]
    shape = (weights.shape[0] // component_count, component_count, -1)
    blocks = iter_column_blocks(len(voxel_mask), weights.shape[0])
    summed_weights = np.hstack(
        [weights[:, block][:, voxel_mask[block]].reshape(shape).sum(0) for block in blocks]
    )
    maps: dict[str, Array] = {}
    batch_count = -(-len(voxel_indices) // _VOXEL_BATCH_SIZE)
    for index, batch in enumerate(np.array_split(np.arange(len(voxel_indices)), batch_count)):
        batch_progress = scale_progress(progress, index / batch_count, (index + 1) / batch_count)
        search_progress = scale_progress(batch_progress, 0, 0.9)
        units = find_contributions(
            basis,
            summed_weights[:, batch],
            scale_by_unit_count=scale_by_unit_count,
            progress=search_progress,
        )
        batch_maps = {"level": units.compute_mean_level(levels)}
        if memory:
            average_progress = scale_progress(batch_progress, 0.9, 1)
            accumulation = units.average_properties(memory.accumulation, average_progress)
            batch_maps["accumulation"] = accumulation
            batch_maps["trw"], batch_maps["trw_censored"] = compute_receptive_window(accumulation)
            batch_maps["ple"] = units.average_properties(memory.exponent)[0]
        del units  # Frees the entries before the next batch.
        for name, values in batch_maps.items():
            if name not in maps:
                maps[name] = np.full((*values.shape[:-1], len(voxel_mask)), np.nan, np.float32)
            maps[name][..., voxel_indices[batch]] = values
    return maps


def compute_receptive_window(accumulation: Array) -> tuple[Array, Array]:
    """Return the seconds until `accumulation` (lag_count, voxel_count) reaches 95%, and the mask
    of the voxels that are censored at the horizon (the last lag)."""
    reached_mask = accumulation >= WINDOW_FRACTION
    censored_mask = np.asarray(~reached_mask.any(0))
    lag_counts = np.where(censored_mask, len(accumulation), reached_mask.argmax(0) + 1)
    return lag_counts / GATE_FRAME_RATE, censored_mask
