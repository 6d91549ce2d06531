"""The noise ceiling: the correlation that the true signal would have with the mean of repeats."""

from collections.abc import Sequence

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.statistics.correlation import average_correlations, correlate_columns

_SIMULATION_COUNT = 1000
_CEILING_GRID = np.linspace(0, 1, 101)


def estimate_noise_ceiling(repeats: Array) -> Array:
    """Estimate the ceiling (voxel_count,) from (repeat_count, volume_count, voxel_count)."""
    noise_variance = repeats.var(0, ddof=1).mean(0) / len(repeats)
    signal_variance = np.maximum(repeats.mean(0).var(0) - noise_variance, 0)
    return np.asarray(np.sqrt(signal_variance / (signal_variance + noise_variance)))


def compute_ceiling_interval(ceiling: Array, volume_counts: Sequence[int]) -> tuple[Array, Array]:
    """Return the bounds of the 95% interval of a perfect model's r, on runs of `volume_counts`.
    `ceiling` and both bounds have the same shape.

    Signal and noise are drawn once, as independent normals, and mixed for a grid of ceilings.
    """
    rng, gain, run_r = np.random.default_rng(0), _CEILING_GRID[:, None], []
    for volume_count in volume_counts:
        signal, noise = rng.standard_normal((2, volume_count, _SIMULATION_COUNT), np.float32)
        chance_r = correlate_columns(signal, noise)
        noise_gain = np.sqrt(1 - gain**2) * noise.std(0) / signal.std(0)
        variance = gain**2 + noise_gain**2 + 2 * gain * noise_gain * chance_r
        run_r.append((gain + noise_gain * chance_r) / np.sqrt(variance))
    low, high = np.percentile(average_correlations(np.array(run_r)), [2.5, 97.5], axis=1)
    return np.interp(ceiling, _CEILING_GRID, low), np.interp(ceiling, _CEILING_GRID, high)
