"""The fine structure of a sound's spectrum over time, which survives re-encoding."""

from pathlib import Path

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import uniform_filter1d

from cinevox_science.arrays import Array
from cinevox_science.formats.audio import iter_batches, iter_samples

# Stored fingerprints depend on these values; a change requires a migration that deletes them.
_AUDIO_RATE = 8000
# The window spans several descriptors, so that an offset between two of them still matches.
_WINDOW_SIZE = 6400
_MIN_FREQUENCY, _MAX_FREQUENCY = 100.0, 3600.0
_SMOOTHING_BAND_COUNT = 9
# Floors of a band's power: relative to the mean band, and to full scale.
_RELATIVE_FLOOR, _ABSOLUTE_FLOOR = 1e-3, 1e-12
_LEVELS_PER_DECIBEL = 2
_BATCH_SIZE = 256


def describe_sound(path: Path, duration: float, rate: int, shape: tuple[int, int]) -> Array:
    """Return uint8 of `shape`, (sample_count, band_count), with `rate` samples per second.

    A value is 128 plus a band's level relative to the neighbouring bands. It therefore depends
    neither on gain nor on equalization, and sounds that share only their onsets differ.
    """
    (sample_count, band_count), hop_size = shape, _AUDIO_RATE // rate
    margin = (_WINDOW_SIZE - hop_size) // 2
    window = np.hanning(_WINDOW_SIZE).astype(np.float32)
    window /= np.sqrt(_WINDOW_SIZE * window @ window)
    frequencies = np.geomspace(_MIN_FREQUENCY, _MAX_FREQUENCY, band_count + 1)
    edges = np.round(frequencies * _WINDOW_SIZE / _AUDIO_RATE).astype(int)
    blocks = iter_samples(path, duration, _AUDIO_RATE, -margin, sample_count * hop_size + margin)
    batches = []
    for samples in iter_batches(blocks, _BATCH_SIZE * hop_size, 2 * margin):
        spectra = scipy.fft.rfft(sliding_window_view(samples, _WINDOW_SIZE)[::hop_size] * window)
        power = np.add.reduceat(np.abs(spectra) ** 2, edges, axis=1)[:, :-1]
        power += _RELATIVE_FLOOR * power.mean(1, keepdims=True) + _ABSOLUTE_FLOOR
        levels = 10 * _LEVELS_PER_DECIBEL * np.log10(power)
        levels -= uniform_filter1d(levels, _SMOOTHING_BAND_COUNT)
        batches.append((128 + levels).round().clip(0, 255).astype(np.uint8))
    return np.vstack(batches)
