"""Replacement of a wide layer by a factor of its Gram matrix, which all folds' PCAs share.

The factor's rows have the same distances as the layer's, so a PCA of any subset of them gives the
same scores. It has at most one column per row, and the units are read once.
"""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import scipy.linalg
import torch

from cinevox_science.arrays import Array, ConcatenatedRows, Matrix, iter_column_blocks
from cinevox_science.compute.blocks import map_within_memory
from cinevox_science.compute.device import get_device, to_device, to_numpy
from cinevox_science.compute.linalg import add_gram
from cinevox_science.compute.threads import prefetch_items
from cinevox_science.encoding.eigenvectors import uses_exact_solver
from cinevox_science.encoding.smoothing import TemporaryFileSink
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.progress import Progress, ignore_progress, scale_progress

# Below this ratio of units to rows, the factorization costs more than it saves.
_MIN_UNIT_RATIO = 1.5
# Below this fraction of the largest squared norm, a row's residual is rounding error.
_RANK_TOLERANCE = 1e-6


def embed_features(features: FeatureSet, progress: Progress = ignore_progress) -> FeatureSet:
    """Return features with the same PCA scores as `features`, for any training rows."""
    videos = [*features.values.values(), features.baseline]
    edges = list(accumulate([*map(features.count_rows, features.values), 1], initial=0))
    # Each fold scales tabular columns by its own statistics, which changes the distances.
    if features.is_tabular or not uses_exact_solver(edges[-1]):
        return features
    outputs: list[dict[str, Matrix]] = [dict(layers) for layers in videos]
    unit_offset, total_count = 0, sum(features.unit_counts.values())
    for layer, unit_count in features.unit_counts.items():
        if unit_count >= _MIN_UNIT_RATIO * edges[-1]:
            fractions = unit_offset / total_count, (unit_offset + unit_count) / total_count
            factor = _factorize_gram(
                [layers[layer] for layers in videos], scale_progress(progress, *fractions)
            )
            for output, (start, stop) in zip(outputs, pairwise(edges), strict=True):
                output[layer] = factor[start:stop]
        unit_offset += unit_count
    embedded = copy.copy(features)
    embedded.baseline = outputs.pop()
    embedded.values = dict(zip(features.values, outputs, strict=True))
    embedded.unit_counts = {layer: matrix.shape[1] for layer, matrix in embedded.baseline.items()}
    return embedded


def _factorize_gram(parts: Sequence[Matrix], progress: Progress) -> Array:
    """Return the pivoted Cholesky factor (row_count, rank) of the Gram matrix of the concatenated
    `parts`. Centering them changes no distance, and limits the rounding error."""
    rows = ConcatenatedRows(parts)
    row_count, unit_count = rows.shape
    gram = torch.zeros(row_count, row_count, device=get_device())
    unit_slices = iter_column_blocks(unit_count, row_count, progress)

    def add_units(block: Array, units: slice) -> None:
        stored = to_device(block[:, units].T, None, copy=False).contiguous()
        centered = stored.float() - stored[:, :1].float()  # Makes constant units exactly zero.
        add_gram(gram, centered.sub_(centered.mean(1, keepdim=True)))

    for block in prefetch_items(rows[:, units] for units in unit_slices):
        list(map_within_memory(partial(add_units, block), slice(0, block.shape[1]), 12 * row_count))
    lower = to_numpy(gram)
    upper, pivots, rank, _ = scipy.linalg.lapack.spstrf(
        lower.T, _RANK_TOLERANCE * lower.diagonal().max(), overwrite_a=True
    )
    sink, order = TemporaryFileSink(), np.argsort(pivots)
    # A constant layer keeps one column of zeros, which the PCA then rejects by name.
    for columns in iter_column_blocks(max(rank, 1), row_count):
        sink.append(np.triu(upper[columns], columns.start).T[order])
    return sink.finish()
