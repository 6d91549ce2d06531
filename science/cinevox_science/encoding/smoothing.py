"""Temporally smoothed copies of features: the control for a recurrent network's memory."""

from collections.abc import Sequence
from dataclasses import replace
from tempfile import TemporaryFile

import numpy as np

from cinevox_science.arrays import Array, Matrix, Sink, iter_column_blocks
from cinevox_science.encoding.hemodynamics import FeatureScores
from cinevox_science.features.memory_bank import compute_gate, update_state


class TemporaryFileSink:
    """Keeps the weights of one time constant on disk, until the returned matrix is released."""

    def __init__(self) -> None:
        self._file, self._row_count = TemporaryFile(), 0  # noqa: SIM115

    def append(self, block: Array) -> None:
        self._file.write(block.astype(np.float32, copy=False).tobytes("F"))
        self._row_count = len(block)

    def finish(self) -> Array:
        with self._file as file:
            file.flush()
            return np.memmap(file, np.float32).reshape(-1, self._row_count).T


def select_weights(weights: Sequence[Matrix], indices: Array, sink: Sink) -> Matrix:
    """Write column v of `weights[indices[v]]` to `sink`, for each voxel v."""
    row_count, voxel_count = weights[0].shape
    for block in iter_column_blocks(voxel_count, row_count):
        sink.append(np.choose(indices[block], [matrix[:, block] for matrix in weights]))
    return sink.finish()


def apply_exponential_filter(space: FeatureScores, tau: float) -> FeatureScores:
    """Apply Eq. 1 with the constant gate 1 − exp(−1 / (`tau` × rate)), with `tau` in seconds. Each
    video starts from the baseline."""
    if not tau:
        return space
    gate, scores = compute_gate(tau, space.rate), {}
    for video, rows in space.scores.items():
        state, scores[video] = space.baseline[0].astype(float), np.empty(rows.shape, np.float32)
        for index, row in enumerate(rows):
            scores[video][index] = state = update_state(state, row, gate)
    return replace(space, scores=scores)


def smooth_spaces(
    spaces: Sequence[FeatureScores], time_constants: Sequence[float]
) -> list[list[FeatureScores]]:
    """Return one copy of `spaces` for each of `time_constants`, in seconds."""
    return [[apply_exponential_filter(space, tau) for space in spaces] for tau in time_constants]
