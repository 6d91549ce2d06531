"""The feature space `audio-spectrum`: the soundtrack's log-mel bands and its envelope.

A value is the mean over one second of 10 log10(1 + power / floor), in dB. Silence is therefore 0,
and differences far below the floor, such as digital silence against dither, add no variance.

The envelope is the last column of the one layer. As a layer of its own it would be scaled to half
of the variance, even for stimuli of constant loudness. All principal components are retained,
because loudness alone accounts for most of the variance.
"""

import math
from collections.abc import Iterator

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from cinevox_science.arrays import Array
from cinevox_science.compute.threads import prefetch_items
from cinevox_science.features.extractor import (
    ExtractionCheckpoint,
    Extractor,
    ExtractorProvenance,
    FeatureSpace,
    Media,
)
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.audio import iter_batches

SAMPLE_RATE = 16_000
WINDOW_SIZE, HOP_SIZE = 400, 160
BAND_COUNT = 64
MIN_FREQUENCY, MAX_FREQUENCY = 50.0, 8000.0
# Mean squares relative to full scale: -70 dB for a band, and -60 dB for the whole spectrum.
BAND_FLOOR, ENVELOPE_FLOOR = 1e-7, 1e-6
SPEC = FeatureSpec(
    "audio-spectrum",
    ("spectrum",),
    cost=0.002,
    row_offset=0.5,
    modality="sound",
    retains_all_components=True,
    description=(
        "The sound was mixed to mono at 16 kHz, and its power spectrum computed every 10 ms in a "
        "25 ms Hann window. The features were the power in 64 mel bands from 50 Hz to 8 kHz, and "
        "the total power as the envelope. Power was expressed as 10 log10(1 + power / floor), with "
        "floors of -70 and -60 dB relative to full scale, and averaged over each second."
    ),
)

_WINDOWS_PER_ROW = SAMPLE_RATE // HOP_SIZE
# Window j is centered on the middle of hop j, so a row's windows are symmetric about its center.
_MARGIN = (WINDOW_SIZE - HOP_SIZE) // 2
_BATCH_ROW_COUNT = 8


class SpectrumExtractor(Extractor):
    provenance = ExtractorProvenance(precisions=("float32",))

    def __init__(self) -> None:
        window = np.hanning(WINDOW_SIZE + 1)[:-1]
        # With these scales, the bins' powers sum to the windowed mean square.
        bin_scales = np.full(WINDOW_SIZE // 2 + 1, 2 / (WINDOW_SIZE * window @ window))
        bin_scales[[0, -1]] /= 2
        filters = np.column_stack([_build_mel_filters() / BAND_FLOOR, np.ones_like(bin_scales)])
        filters[:, -1] /= ENVELOPE_FLOOR
        self._window = window.astype(np.float32)
        self._filters = (bin_scales[:, None] * filters).astype(np.float32)

    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterator[dict[str, Array]]:
        row_count, start = media.count_samples(SPEC.rate), checkpoint.row_count
        # The last row averages only the windows whose hop starts within the stimulus.
        window_count = min(
            row_count * _WINDOWS_PER_ROW, math.ceil(media.duration * _WINDOWS_PER_ROW)
        )
        blocks = media.iter_audio(
            SAMPLE_RATE, start * SAMPLE_RATE - _MARGIN, window_count * HOP_SIZE + _MARGIN
        )
        batches = iter_batches(blocks, _BATCH_ROW_COUNT * SAMPLE_RATE, 2 * _MARGIN)
        for samples in prefetch_items(batches):
            rows = self._compute_rows(samples)
            checkpoint.row_count += len(rows)
            yield {"spectrum": rows}

    def compute_baseline(self) -> dict[str, Array]:
        return {"spectrum": np.zeros((1, BAND_COUNT + 1))}

    def _compute_rows(self, samples: Array) -> Array:
        """Return (row_count, BAND_COUNT + 1) for `samples`, which include both margins."""
        windows = sliding_window_view(samples, WINDOW_SIZE)[::HOP_SIZE]
        spectra = scipy.fft.rfft(windows * self._window, overwrite_x=True)
        power = np.square(spectra.real) + np.square(spectra.imag)
        levels = np.log10(1 + power @ self._filters)
        starts = np.arange(0, len(levels), _WINDOWS_PER_ROW)
        counts = np.diff(starts, append=len(levels))
        return np.asarray(10 * np.add.reduceat(levels, starts) / counts[:, None], np.float32)


def _build_mel_filters() -> Array:
    """Return triangular filters (bin_count, BAND_COUNT) with a peak of 1, on Slaney's mel scale:
    linear up to 15 mel at 1 kHz, and logarithmic above."""
    mels_per_log_unit = 27 / math.log(6.4)
    max_mel = 15 + mels_per_log_unit * math.log(MAX_FREQUENCY / 1000)
    mels = np.linspace(15 * MIN_FREQUENCY / 1000, max_mel, BAND_COUNT + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) / mels_per_log_unit))
    frequencies = np.fft.rfftfreq(WINDOW_SIZE, 1 / SAMPLE_RATE)
    filters = [np.interp(frequencies, band, (0, 1, 0)) for band in sliding_window_view(edges, 3)]
    return np.column_stack(filters)


FEATURE_SPACE = FeatureSpace(lambda variant: SPEC, lambda options: SpectrumExtractor())
