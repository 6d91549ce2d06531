"""The memory of the units of `vgg16-memory`, which is known without recording any gates."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array, Matrix
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.memory_bank import BANK_TIME_CONSTANTS, compute_accumulation
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.maps.memory import UnitMemory


@dataclass(frozen=True)
class FixedMemory:
    """`horizon` is the longest window in seconds."""

    horizon: float

    @property
    def lag_count(self) -> int:
        return round(self.horizon * GATE_FRAME_RATE)

    def build_unit_memory(self, unit_counts: Mapping[str, int]) -> UnitMemory:
        """`unit_counts` is by layer. The exponents are NaN, since the gates are constant."""
        curves = [compute_accumulation(tau, self.lag_count) for tau in BANK_TIME_CONSTANTS]
        table = np.array(curves, np.float32).T
        return UnitMemory(
            {layer: _RepeatedColumns(table, count) for layer, count in unit_counts.items()},
            {layer: np.full((1, count), np.nan, "f4") for layer, count in unit_counts.items()},
        )


def select_input_units(features: FeatureSet) -> FeatureSet:
    """Return a view of the units of `vgg16-memory` whose time constant is zero."""
    counts = {layer: n // len(BANK_TIME_CONSTANTS) for layer, n in features.unit_counts.items()}

    def select_columns(layers: Mapping[str, Matrix]) -> dict[str, Matrix]:
        return {layer: _LeadingColumns(layers[layer], count) for layer, count in counts.items()}

    inputs = copy.copy(features)
    inputs.values = {video: select_columns(layers) for video, layers in features.values.items()}
    inputs.baseline, inputs.unit_counts = select_columns(features.baseline), counts
    return inputs


class _RepeatedColumns:
    """A `Matrix` of `column_count` columns, which repeats each of `table`'s equally often."""

    def __init__(self, table: Array, column_count: int) -> None:
        self._table, self.shape = table, (len(table), column_count)

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        columns = np.arange(*index[1].indices(self.shape[1]))
        return np.asarray(self._table[index[0], columns * self._table.shape[1] // self.shape[1]])


class _LeadingColumns:
    """A `Matrix` of the first `column_count` columns of `matrix`, which are read on demand."""

    def __init__(self, matrix: Matrix, column_count: int) -> None:
        self._matrix, self.shape = matrix, (matrix.shape[0], column_count)

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        start, stop, _ = index[1].indices(self.shape[1])
        return self._matrix[index[0], start:stop]
