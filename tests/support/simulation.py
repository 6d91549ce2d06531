"""Simulated responses, computed by direct convolution on a fine time grid."""

import numpy as np
from scipy.signal import fftconvolve, lfilter
from scipy.stats import gamma

STEP_SECONDS = 0.01


def compute_hrf(peak=5.0):
    """Sample the double-gamma HRF that peaks at `peak` seconds, normalized to a sum of 1."""
    times = (np.arange(0, 70, STEP_SECONDS) + STEP_SECONDS / 2) * 5 / peak
    hrf = gamma.pdf(times, 6) - gamma.pdf(times, 16) / 6
    return hrf / hrf.sum()


def sample_stimulus(space, events, times):
    """Return the nearest row of the `FeatureScores` `space` at each of `times`, in seconds, as
    (time_count, component_count). The baseline applies outside `events` and before row 0."""
    stimulus = np.repeat(space.baseline, len(times), 0)
    for event in events:
        scores, video_times = space.scores[event.video], times - event.onset + event.start
        row_indices = np.round((video_times - space.offset) * space.rate).astype(int)
        mask = (times >= event.onset) & (times < event.end) & (row_indices >= 0)
        stimulus[mask] = scores[np.minimum(row_indices[mask], len(scores) - 1)]
    return stimulus


def simulate_bold(rows, times, peak=5.0, offset=0.0):
    """Return the response (time_count, column_count) at `times`, in seconds, to `rows`. Row k is
    constant over the second centered on k + `offset`, which is 0.5 for the frames of a video."""
    grid = np.arange(0, len(rows), STEP_SECONDS) + STEP_SECONDS / 2
    stimulus = rows[np.minimum(np.round(grid - offset).astype(int), len(rows) - 1)]
    response = fftconvolve(stimulus, compute_hrf(peak)[:, None], axes=0)
    response_times = (np.arange(len(response)) + 1) * STEP_SECONDS
    return np.stack([np.interp(times, response_times, column, 0, 0) for column in response.T], 1)


def generate_ar1_noise(rng, shape, coefficient):
    """Generate stationary noise of unit variance, autocorrelated along the first axis."""
    noise = lfilter([1], [1, -coefficient], rng.normal(size=(shape[0] + 50, *shape[1:])), axis=0)
    return (noise[50:] * np.sqrt(1 - coefficient**2)).astype(np.float32)


def compute_column_correlations(a, b):
    return np.array([np.corrcoef(x, y)[0, 1] for x, y in zip(a.T, b.T, strict=True)])
