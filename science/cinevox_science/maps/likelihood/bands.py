"""The recurrent network's units, sorted into bands by their own temporal receptive windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.features.memory_bank import compute_accumulation
from cinevox_science.maps.likelihood.hypotheses import Hypothesis
from cinevox_science.maps.memory import UnitMemory, compute_receptive_window

# In seconds, about √2 apart. Units that are censored at the horizon form a band of their own.
_EDGES = (0.5, 0.9, 1.3, 1.9, 2.7, 3.9, 5.5, 7.7, 10.9, 15.5, 21.9, 30.9, 43.9, 61.9, 86.9)
_CENSORED_WINDOW_PER_HORIZON = 1.5
# The span of fewer units is too specific to stand for their window.
_MIN_UNIT_COUNT = 20


@dataclass(frozen=True)
class WindowBands:
    """Each layer's `band_indices`, (unit_count,), and the means over each band's units.

    Attributes:
        windows: The geometric mean in seconds, of the bands that have enough units.
        accumulation: (band_count, lag_count).
        exponents: (band_count,); NaN if all gates of the band are constant.
    """

    band_indices: dict[str, Array]
    windows: dict[int, float]
    accumulation: Array
    exponents: Array

    def compute_properties(self, hypotheses: Sequence[Hypothesis]) -> tuple[Array, Array]:
        """Return each hypothesis's accumulation (hypothesis_count, lag_count) and exponent."""
        curves, exponents = [], []
        for hypothesis in hypotheses:
            bands = [group.band for group in hypothesis.groups]
            constant = compute_accumulation(hypothesis.tau, self.accumulation.shape[1])
            curves.append(
                np.mean([constant if b is None else self.accumulation[b] for b in bands], 0)
            )
            values = self.exponents[[band for band in bands if band is not None]]
            exponents.append(np.nan if np.isnan(values).all() else np.nanmean(values))
        return np.array(curves, np.float32), np.array(exponents, np.float32)


def assign_bands(memory: UnitMemory, layers: Sequence[str]) -> WindowBands:
    band_count, lag_count = len(_EDGES) + 2, memory.accumulation[layers[0]].shape[0]
    # Per band: unit count, log window, count of exponents, exponent, and the accumulation.
    sums, band_indices = np.zeros((4 + lag_count, band_count)), {}
    for layer in layers:
        band_indices[layer] = indices = np.empty(memory.accumulation[layer].shape[1], int)
        for block in iter_column_blocks(len(indices), lag_count):
            curves, exponents = (
                memory.accumulation[layer][:, block],
                memory.exponent[layer][:, block],
            )
            windows, censored_mask = compute_receptive_window(curves)
            indices[block] = np.where(censored_mask, band_count - 1, np.digitize(windows, _EDGES))
            windows[censored_mask] *= _CENSORED_WINDOW_PER_HORIZON
            rows = [np.ones_like(windows), np.log(windows), ~np.isnan(exponents)]
            sums += (
                np.vstack([*rows, np.nan_to_num(exponents), curves])
                @ np.eye(band_count)[indices[block]]
            )
    with np.errstate(invalid="ignore"):
        means, exponent_means = sums / sums[0], sums[3] / sums[2]
    bands = np.flatnonzero(sums[0] >= _MIN_UNIT_COUNT).tolist()
    band_windows = {band: float(np.exp(means[1, band])) for band in bands}
    return WindowBands(band_indices, band_windows, means[4:].T, exponent_means)
