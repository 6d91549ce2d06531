"""Weights by column of user-supplied features, in the columns' own units."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.compute.device import to_device
from cinevox_science.encoding.reduction import Basis
from cinevox_science.features.feature_set import FeatureSet


def list_column_names(basis: Basis, columns: Sequence[str], prefix: str) -> list[str]:
    """An unnamed column is its index, after its layer's name if there are several layers."""
    if len(basis.layers) > 1:
        columns = [f"{layer.name}/{i}" for layer in basis.layers for i in range(layer.units)]
    names = columns or map(str, range(basis.components.shape[1]))
    return [f"{prefix}/{name}" if prefix else name for name in names]


def load_column_loadings(basis: Basis) -> Tensor:
    """Return the change of each score per unit of each column, (column_count, component_count)."""
    scales = np.concatenate([np.full((layer.units, 1), layer.scale) for layer in basis.layers])
    return to_device(basis.components[:, :].T * scales)


def compute_column_stds(
    basis: Basis, features: FeatureSet, rows: Sequence[tuple[str, int, int]]
) -> Array:
    """Return the standard deviation of each column of `basis` over `rows`: (video, start, stop)."""
    stds, row_count = [], sum(stop - start for _, start, stop in rows)
    for layer in basis.layers:
        for units in iter_column_blocks(layer.units, row_count):
            parts = [
                features.values[v][layer.name][:, units][start:stop] for v, start, stop in rows
            ]
            stds.append(np.vstack(parts).std(0, np.float64))
    return np.concatenate(stds)
