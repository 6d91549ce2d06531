"""Voxels simulated from units with known windows, under various HRFs and noise processes."""

import numpy as np
from scipy.signal import lfilter
from scipy.stats import gamma

from cinevox_science.encoding.fitting import TrainingData
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.maps.likelihood.estimation import UnitSource, compute_likelihoods
from cinevox_science.maps.likelihood.hypotheses import list_window_hypotheses
from cinevox_science.progress import ignore_progress
from cinevox_science.timing.runs import Event, Run
from tests.support.simulation import generate_ar1_noise

TR = 2
NO_MEMORY_SECONDS = 0.2
HRF_SHAPES = ("canonical", "glover", "gamma")
NOISE_KINDS = ("white", "ar1", "strong ar1", "slow plus white")


def sample_hrf(shape, peak, times):
    """`glover` follows Glover (1999); `gamma` is a delayed gamma density with no undershoot."""
    scaled = np.maximum(times, 0) * 5 / peak
    if shape == "canonical":
        return gamma.pdf(scaled, 6) - gamma.pdf(scaled, 16) / 6
    if shape == "gamma":
        return gamma.pdf(scaled, 3, loc=2.5, scale=1.25)
    lobes = [
        (scaled * 1.04 / d) ** a * np.exp((d - scaled * 1.04) / 0.9)
        for d, a in ((5.4, 6), (10.8, 12))
    ]
    return lobes[0] - 0.35 * lobes[1]


def convolve_rows(drives, shape="canonical", peak=5.0, tau=0.0):
    """Return the volumes (run_count, volume_count, voxel_count) for `drives` (run_count, seconds,
    voxel_count), whose row k lasts from k to k + 1 s, after a leaky integrator of `tau` seconds."""
    kernel = sample_hrf(shape, peak, np.arange(0.05, 120, 0.1))
    kernel = lfilter([1], [1, -np.exp(-0.1 / tau)], kernel) if tau else kernel
    row_weights = np.concatenate([[0], kernel.reshape(-1, 10).sum(1), [0]])
    lags = np.subtract.outer(np.arange(0, drives.shape[1], TR), np.arange(drives.shape[1]))
    return row_weights.take(lags, mode="clip").astype(np.float32) @ drives


def add_noise(signal, noise_std, rng, kind="ar1", shared_fraction=0.0):
    """Add noise of `noise_std` times each voxel's deviation. All voxels have `shared_fraction` of
    its variance in common."""
    shape = signal.shape[1], len(signal), signal.shape[2] + 1
    coefficients = dict(zip(NOISE_KINDS, ([0], [0.3], [0.6], [0, 0.9]), strict=True))[kind]
    noise = sum(generate_ar1_noise(rng, shape, c) for c in coefficients) / len(coefficients) ** 0.5
    noise = (1 - shared_fraction) ** 0.5 * noise[..., 1:] + shared_fraction**0.5 * noise[..., :1]
    return (signal / signal.std((0, 1)) + noise_std * noise.swapaxes(0, 1)).astype(np.float32)


def compute_accumulation(gates, lag_count, stride=7):
    """Eq. 9 by brute force, (lag_count, unit_count), for `gates` (frame_count, unit_count)."""
    ends = range(lag_count, len(gates) + 1, stride)
    return 1 - sum(np.cumprod(1 - gates[end - lag_count : end][::-1], 0) for end in ends) / len(
        ends
    )


def compute_windows(accumulation):
    """Return seconds at 5 frames a second; infinity if 95% is not reached."""
    return np.where(accumulation[-1] < 0.95, np.inf, ((accumulation >= 0.95).argmax(0) + 1) / 5)


class UnitPool:
    """The units of a feedforward and a recurrent network, each (run_count, seconds, unit_count).
    `windows` are the recurrent units' in seconds, and `levels` their layers."""

    def __init__(self, feedforward, recurrent, windows, levels):
        self.windows, self.levels, self._units, self._active_masks = windows, levels, [], []
        for units in (feedforward, recurrent):
            std, medians = units.std((0, 1)), np.zeros(len(levels))
            for level in np.unique(levels):
                medians[levels == level] = np.median(std[levels == level])
            self._active_masks.append(std > medians / 2 + 1e-6)
            standardized = (units - units.mean((0, 1))) / (std + 1e-9)
            self._units.append(np.ascontiguousarray(standardized.transpose(2, 0, 1), np.float32))

    def draw_drives(self, rng, voxel_count, window=None, level=None):
        """Mix 30 units per voxel: feedforward ones if `window` is 0, or else recurrent ones within
        a factor of 1.25 of `window`, if given. Returns the drives (run_count, seconds,
        voxel_count), and each voxel's geometric mean window and mean level."""
        source = int(window != 0)
        mask = self._active_masks[source] & (self.levels == level if level else True)
        if window:
            mask &= np.abs(np.log(self.windows / window)) <= np.log(1.25)
        indices = rng.choice(np.flatnonzero(mask), (voxel_count, 30))
        weights = rng.normal(size=indices.shape).astype(np.float32)
        drives = np.stack(
            [
                np.tensordot(w, self._units[source][i], 1)
                for w, i in zip(weights, indices, strict=True)
            ],
            -1,
        )
        windows = self.windows[indices] if source else np.full(indices.shape, NO_MEMORY_SECONDS)
        levels = np.average(self.levels[indices], 1, weights**2)
        return drives / drives.std((0, 1)), np.exp(np.log(windows).mean(1)), levels


def compute_window_likelihoods(feedforward, recurrent, bands, responses):
    """The features are {layer: (run_count, seconds, unit_count)}, and `bands` is `WindowBands`."""
    names, seconds = list(map(str, range(len(responses)))), TR * responses.shape[1]
    runs = [Run(name, TR, responses.shape[1], (Event(name, 0, 0, seconds),)) for name in names]
    feedforward, recurrent = (
        FeatureSet({n: {layer: x[int(n), :seconds] for layer, x in layers.items()} for n in names})
        for layers in (feedforward, recurrent)
    )
    return compute_likelihoods(
        {"trw": list_window_hypotheses(bands.windows, "recurrent", "cnn")},
        {"cnn": UnitSource(feedforward), "recurrent": UnitSource(recurrent, bands.band_indices)},
        TrainingData(runs, responses).repeat_groups,
        lambda group: group.read_repeats(slice(None))[0],
        ignore_progress,
    )["trw"]
