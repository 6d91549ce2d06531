"""Conversion of features in video time to regressors at the acquisition times of volumes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import gammainc

from cinevox_science.arrays import Array
from cinevox_science.timing.runs import ROUNDING_TOLERANCE, Event

CANONICAL_PEAK_SECONDS = 5.0
PEAK_GRID = (2.0, 3.0, 4.0, 5.0, 6.0, 7.0)
# Even with a peak of 10 s, less than 1e-4 of the HRF's integral lies after this time.
_HRF_SUPPORT_SECONDS = 72
# After this multiple of the peak time, the step response is within 2e-4 of its final value.
_SETTLING_PEAK_RATIO = 6.4


@dataclass(frozen=True)
class Hemodynamics:
    """The double-gamma HRF, stretched to peak at `peak` seconds; or, if `delays` (in seconds) is
    not empty, one delayed copy of the features per delay.

    A copy is the features' mean over `window_seconds`, centered on its delay. A fit sets this to
    the TR, so that every second of video enters a regressor. Earlier models have 0.

    With `is_convolved` the features are regressors already, and are only interpolated.
    """

    peak: float = CANONICAL_PEAK_SECONDS
    delays: tuple[float, ...] = ()
    window_seconds: float = 0.0
    is_convolved: bool = False

    def compute_step_responses(self, lags: Array, rate: float) -> list[Array]:
        """Return, per copy of the features, the response `lags` seconds after a unit step in
        features of `rate` rows per second."""
        if self.delays:
            width = self.get_window_width(rate)
            return [np.clip((lags - delay) / width + 0.5, 0, 1) for delay in self.delays]
        scaled_lags = np.maximum(lags, 0) * CANONICAL_PEAK_SECONDS / self.peak
        return [(6 * gammainc(6, scaled_lags) - gammainc(16, scaled_lags)) / 5]

    def get_window_width(self, rate: float) -> float:
        """Return the seconds that a delayed copy averages, at `rate` rows per second.

        It is at least one row, which interpolates linearly between rows, and at least one second,
        which limits aliasing.
        """
        return max(self.window_seconds, 1 / rate, 1)

    def compute_settling_time(self, rate: float) -> float:
        """Return the seconds after the end of a stimulus until the regressors are at baseline."""
        if self.is_convolved:
            return 0.0
        if self.delays:
            return max(self.delays) + self.get_window_width(rate) / 2
        return _SETTLING_PEAK_RATIO * self.peak


@dataclass(frozen=True)
class FeatureScores:
    """PCA scores of one feature space.

    Attributes:
        scores: (row_count, component_count) for each video. The last row extends to the end of
            the video.
        baseline: (1, component_count), which applies outside events and before row 0 begins.
        offset: Time of row 0, in seconds. Row k is centered on `offset + k / rate`.
        rate: Rows per second.
    """

    scores: Mapping[str, Array]
    baseline: Array
    offset: float = 0.0
    rate: float = 1.0


def build_design_matrix(
    spaces: Sequence[FeatureScores],
    events: Sequence[Event],
    times: Array,
    hemodynamics: Hemodynamics,
) -> Array:
    """Build regressors (time_count, delay_count * component_count) at `times`, in seconds.

    Within each delay, the components of `spaces` are concatenated in order.
    """
    if hemodynamics.is_convolved:
        return np.hstack([_interpolate_scores(space, events, times) for space in spaces])
    designs = [_convolve_scores(space, events, times, hemodynamics) for space in spaces]
    return np.concatenate(designs, 2).reshape(len(times), -1)


def compute_row_edges(row_count: int, rate: float, offset: float, event: Event) -> Array:
    """Return the run times (row_count + 1,) between which `event` shows each row of its video."""
    edges = np.append((np.arange(row_count) - 0.5) / rate + offset, np.inf)
    return np.asarray(np.clip(edges - event.start, 0, event.duration) + event.onset)


def _interpolate_scores(space: FeatureScores, events: Sequence[Event], times: Array) -> Array:
    """Interpolate linearly between rows. A row that covers k / rate to (k + 1) / rate is read at
    the start of that interval, so that with one row per TR, row k belongs to volume k."""
    offset = 0.0 if math.isclose(space.offset, 0.5 / space.rate) else space.offset
    design = np.tile(space.baseline.astype(np.float32), (len(times), 1))
    for event in events:
        scores = space.scores[event.video]
        volumes = slice(*np.searchsorted(times + ROUNDING_TOLERANCE, [event.onset, event.end]))
        positions = (times[volumes] - event.onset + event.start - offset) * space.rate
        rows, fractions = np.divmod(np.clip(positions, 0, len(scores) - 1), 1)
        lower, upper = (scores.take(rows.astype(int) + step, 0, mode="clip") for step in (0, 1))
        design[volumes] = lower + fractions[:, None] * (upper - lower)
    return design


def _compute_kernels(
    hemodynamics: Hemodynamics, rate: float, times: Sequence[float], edges: Sequence[float]
) -> list[Array]:
    """Return, per copy, the response (time_count, row_count) to each row between `edges`."""
    steps = hemodynamics.compute_step_responses(np.subtract.outer(times, edges), rate)
    return [-np.diff(step).astype(np.float32) for step in steps]


# The HRF dominates the cost of a narrow design, and spaces, runs and outer folds share its values.
_get_cached_kernels = lru_cache(maxsize=128)(_compute_kernels)


def _convolve_scores(
    space: FeatureScores, events: Sequence[Event], times: Array, hemodynamics: Hemodynamics
) -> Array:
    """Convolve exactly: each row adds the difference of the step responses at its two edges.

    A step response is constant outside the lags from `min_lag` to `max_lag` seconds.
    """
    delays, ramp_seconds = hemodynamics.delays or (0,), hemodynamics.get_window_width(space.rate)
    min_lag = min(0, *delays) - ramp_seconds
    max_lag = max(_HRF_SUPPORT_SECONDS, max(delays) + ramp_seconds)
    batch_size = 256 if space.rate <= 1 else 16  # Bounds the memory of `lags`.
    design = np.tile(space.baseline.astype(np.float32), (len(times), len(delays), 1))
    compute_kernels = _compute_kernels if hemodynamics.delays else _get_cached_kernels
    for event in events:
        scores = space.scores[event.video]
        edges = compute_row_edges(len(scores), space.rate, space.offset, event)
        start, stop = np.searchsorted(times, [event.onset + min_lag, event.end + max_lag])
        for batch_start in range(start, stop, batch_size):
            batch = slice(batch_start, min(batch_start + batch_size, stop))
            row_start = max(np.searchsorted(edges, times[batch][0] - max_lag) - 1, 0)
            row_stop = np.searchsorted(edges, times[batch][-1] - min_lag)
            key = tuple(times[batch].tolist()), tuple(edges[row_start : row_stop + 1].tolist())
            deviations = scores[row_start:row_stop] - space.baseline
            for index, kernel in enumerate(compute_kernels(hemodynamics, space.rate, *key)):
                design[batch, index] += kernel @ deviations
    return design
