"""The temporal kernels and the noise processes that a voxel may have."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy  # Loads `scipy.signal`, which is slow to import, on first use.

from cinevox_science.arrays import Array
from cinevox_science.features.memory_bank import compute_gate

# Likelihoods are interpolated between these. At a spacing of 1 s the spline overshoots, and halves
# windows near 6 s; a spacing of 0.25 s changes them by about 1%.
PEAKS = (3.0, 3.5, 4.0, 4.5, 5.0, 5.5, 6.0, 6.5, 7.0)
STEP_SECONDS = 0.05
SUPPORT_SECONDS = 120


@dataclass(frozen=True)
class HrfShape:
    """A gamma density of `order`, minus `undershoot` times one that peaks `undershoot_lag` times as
    late. `prior` is the shape's prior probability."""

    order: float
    undershoot: float
    undershoot_lag: float
    prior: float


HRF_SHAPES = (
    HrfShape(6, 1 / 6, 3, 3 / 6),  # Canonical.
    HrfShape(6, 0, 3, 1 / 6),
    HrfShape(11, 0, 3, 1 / 6),
    HrfShape(7.5, 0.48, 2.15, 1 / 6),  # Narrow, with an early and deep undershoot.
)


@dataclass(frozen=True)
class NoiseProcess:
    """White noise plus an AR(1) process whose autocorrelation decays over `decay_seconds`."""

    white_fraction: float
    decay_seconds: float

    def compute_covariance(self, times: Array) -> Array:
        """Return (time_count, time_count) for `times` in seconds. The variance is 1."""
        correlation = scipy.linalg.toeplitz(np.exp((times[0] - times) / self.decay_seconds))
        white = self.white_fraction * np.eye(len(times))
        return np.asarray(white + (1 - self.white_fraction) * correlation, np.float32)


NOISE_PROCESSES = (
    NoiseProcess(1, 1),
    NoiseProcess(0, 1.7),
    NoiseProcess(0, 4),
    NoiseProcess(0.5, 7),
    NoiseProcess(0.5, 20),
    NoiseProcess(0.1, 12),
)


@cache
def compute_step_response(shape_index: int, peak: float, tau: float) -> Array:
    """Sample, every `STEP_SECONDS`, the step response of an HRF that peaks at `peak` seconds after
    a leaky integrator with a time constant of `tau` seconds."""
    shape, times = HRF_SHAPES[shape_index], np.arange(0, SUPPORT_SECONDS, STEP_SECONDS)
    response = scipy.special.gammainc(shape.order, times * (shape.order - 1) / peak)
    undershoot = scipy.special.gammainc(16, times * 15 / (shape.undershoot_lag * peak))
    response -= shape.undershoot * undershoot
    if tau:
        gate = compute_gate(tau, 1 / STEP_SECONDS)
        response = scipy.signal.lfilter([gate / 2] * 2, [1, gate - 1], response)
    return np.asarray(response, np.float32)
