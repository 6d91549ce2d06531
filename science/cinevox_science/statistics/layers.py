"""Held-out accuracy per layer, and the layer-by-region table."""

from collections.abc import Sequence

import numpy as np

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.geometry.regions import Region
from cinevox_science.statistics.correlation import average_correlations, correlate_columns
from cinevox_science.statistics.evaluation import LazyPrediction, PredictionScores, Predictor
from cinevox_science.statistics.inference import SIGNIFICANT_Q, compute_nan_mean
from cinevox_science.statistics.tables import Row, compute_region_z


def compute_layer_accuracy(scores: PredictionScores, predictors: Sequence[Predictor]) -> Array:
    """Return the r (voxel_count,) of one layer's `predictors`, one per fold of `scores`."""
    prediction, block_r = LazyPrediction(scores.folds, predictors), []
    starts = np.cumsum([len(group.times) for group in scores.repeat_groups])[:-1]
    for block in iter_column_blocks(prediction.shape[1], prediction.row_count):
        pair = prediction[:, block], scores.read_measured(block)
        run_r = map(correlate_columns, *(np.split(series, starts) for series in pair))
        block_r.append(average_correlations(np.array(list(run_r))))
    return np.concatenate(block_r)


def build_layer_columns(region: Region, layers: Sequence[str], arrays: dict[str, Array]) -> Row:
    """Return a region's mean accuracy per layer, and the best layers of its significant voxels.

    `arrays` contains `layer_r` (layer_count, voxel_count), and `best_layer` and `q` (voxel_count,).
    """
    best_layer, q = (arrays[name][region.voxel_indices] for name in ("best_layer", "q"))
    best_layer = best_layer[q < SIGNIFICANT_Q]
    fractions = [compute_nan_mean(1.0 * (best_layer == index + 1)) for index in range(len(layers))]
    layer_r = np.tanh(compute_region_z(region, arrays["layer_r"]))
    return {
        "layer_r": dict(zip(layers, layer_r, strict=True)),
        "best_layer_share": dict(zip(layers, fractions, strict=True)),
        "mean_best_layer": compute_nan_mean(best_layer),
    }
