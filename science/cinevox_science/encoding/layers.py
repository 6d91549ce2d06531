"""Single-layer models, and the selection of each voxel's best layer."""

from collections.abc import Sequence

import numpy as np

from cinevox_science.arrays import Array, Matrix


def find_best_layer(layer_r: Array) -> Array:
    """Return each voxel's 1-based best layer, from cross-validated `layer_r` (layer_count,
    voxel_count). The result is NaN where all layers are NaN."""
    best_layer = np.nan_to_num(layer_r, nan=-np.inf).argmax(0) + 1
    return np.where(np.isnan(layer_r).all(0), np.nan, best_layer).astype(np.float32)


def compute_nested_r(fold_terms: Array, volume_count: int, training_factor: float = 1) -> Array:
    """Return the cross-validated r (voxel_count,) of selecting each voxel's best layer.

    The maximum over layers is positive on noise, so each fold's term comes from the layer that is
    best without that fold. `fold_terms` (layer_count, fold_count, voxel_count) sum to each layer's
    r. A fold's noise enters that sum twice, about equally: as test data in its own term, and as
    training data in the other folds' terms. Its term is therefore subtracted twice; the second
    time only within the range of noise, because one fold may contain most of a voxel's signal.
    `training_factor` multiplies that second term.

    Beyond the range of noise, the resulting reduction of the maximum falls with 1 - r², like the
    sampling error of r: without noise the folds' terms still differ, but the maximum is unbiased.
    """
    noise_bound = 2 / volume_count**0.5
    layer_r: Array = fold_terms.sum(1)
    other_terms = layer_r[:, None] - fold_terms
    scores = np.nan_to_num(
        other_terms - training_factor * fold_terms.clip(-noise_bound, noise_bound), nan=-np.inf
    )
    nested_r: Array = np.take_along_axis(fold_terms, scores.argmax(0)[None], 0)[0].sum(0)
    max_r: Array = np.fmax.reduce(layer_r)
    error_ratio: Array = (1 - max_r**2) / (1 - noise_bound**2)
    return np.asarray(max_r - (max_r - nested_r) * error_ratio.clip(0, 1))


def select_by_layer(values: Array, best_layer: Array) -> Array:
    """Index `values` (layer_count, ..., voxel_count) at each voxel's 1-based `best_layer`."""
    layer_indices = np.nan_to_num(best_layer, nan=1).astype(int) - 1
    return np.asarray(values[layer_indices, ..., np.arange(len(best_layer))].T)


class BestLayerWeights:
    """The weights for the concatenated components of all layers; zero outside each voxel's layer.

    Args:
        weights: (delay_count * component_count, voxel_count) for each layer.
        best_layer: (voxel_count,), 1-based.
        delay_count: The number of row blocks in each matrix; 1 for an HRF.
    """

    def __init__(self, weights: Sequence[Matrix], best_layer: Array, delay_count: int) -> None:
        self._weights, self._best_layer, self._delay_count = weights, best_layer, delay_count
        self.shape = (sum(matrix.shape[0] for matrix in weights), len(best_layer))

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        layers = self._best_layer[index[1]]
        blocks = [
            (matrix[:, index[1]] * (layers == layer)).reshape(self._delay_count, -1, len(layers))
            for layer, matrix in enumerate(self._weights, 1)
        ]
        return np.concatenate(blocks, 1).reshape(-1, len(layers))[index[0]]
