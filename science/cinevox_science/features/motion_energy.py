"""Log motion energy of the spatio-temporal Gabor pyramid of Nishimoto et al. (2011).

Each filter is the product of three complex Gabor functions, of x, y and time. A frame is projected
once on the spatial factors, which all temporal frequencies share. The temporal factor is defined in
seconds and integrated over each frame's display interval, so the filters do not depend on the
frame rate.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import batched, chain

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import copy_to_device_async, to_device
from cinevox_science.compute.threads import map_in_threads, run_in_secondary_pool
from cinevox_science.features import gabor_pyramid as pyramid
from cinevox_science.features.extractor import (
    ExtractionCheckpoint,
    Extractor,
    ExtractorProvenance,
    FeatureSpace,
    Media,
    TimedFrame,
)
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.frame_format import GRAY_LEVEL, FrameFormat, FrameRequest

# In units of L*: about the amplitude of a grating of 0.5% contrast on mid-gray, the threshold of
# detection. Without it, black frames would be outliers, and rounding noise in uniform regions would
# have as much variance as visible motion.
AMPLITUDE_FLOOR = 0.1
MOTION_ENERGY = FeatureSpec(
    "motion-energy",
    tuple(pyramid.LAYER_FREQUENCIES),
    cost=0.02,
    row_offset=0.5,
    description=(
        f"Frames were resized to {pyramid.FRAME_SIZE} × {pyramid.FRAME_SIZE} pixels and converted "
        "to CIE L*. Motion energy was computed with the spatio-temporal Gabor filters of Nishimoto "
        "et al. (2011), at 0, 2 and 4 Hz and in eight directions (layers {layers}, named by their "
        "cycles per frame), integrated over each frame's time on screen. The logarithm of each "
        f"amplitude plus {AMPLITUDE_FLOOR:g} L* was averaged over each second."
    ),
)

_FRAME_FORMAT = FrameFormat.from_size(pyramid.FRAME_SIZE)
_BATCH_SIZE = 32
_BT709_LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
# CIE L* is linear below the cube of this value.
_LIGHTNESS_KNEE = 6 / 29


class MotionEnergyExtractor(Extractor):
    """Yields log(1 + amplitude / `AMPLITUDE_FLOOR`), averaged over each second.

    A drifting grating that matches a filter has its own amplitude in L*. The first and the last
    frame are extended in time, so the ends of a file cause no transients.
    """

    provenance = ExtractorProvenance(precisions=("float32",))

    def __init__(self) -> None:
        frequencies = list(chain.from_iterable(pyramid.LAYER_FREQUENCIES.values()))
        factors = [_build_spatial_factors(frequency) for frequency in frequencies]
        self._vertical_factors = [to_device(vertical, torch.complex64) for vertical, _ in factors]
        self._horizontal_factors = [to_device(across, torch.complex64) for _, across in factors]
        # Real and imaginary parts as columns, since the frames are real.
        columns = torch.cat([factor.flatten(0, 1) for factor in self._horizontal_factors]).T
        self._horizontal_matrix = torch.view_as_real(columns.contiguous()).flatten(1)
        levels = np.arange(256) / 255
        linear = np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
        self._linear_levels = to_device(linear)
        self._luminance_weights = to_device(np.array(_BT709_LUMINANCE_WEIGHTS))
        self._unit_indices = _build_unit_indices()

    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterator[dict[str, Tensor]]:
        start_row = checkpoint.row_count
        if start_row >= media.count_samples(1):
            return
        start_time = max(0, start_row + pyramid.TEMPORAL_SUPPORT_SECONDS[0])
        frames = media.iter_timed_frames(_FRAME_FORMAT, start_time)
        rows = range(start_row, media.count_samples(1))
        for row in self.iter_rows(frames, media.duration, rows):
            checkpoint.row_count += 1
            yield row

    def iter_rows(
        self, frames: Iterable[TimedFrame], duration: float, rows: range
    ) -> Iterator[dict[str, Tensor]]:
        """Yield {layer: (1, unit_count)} for each of `rows`, of a video of `duration` seconds.

        `frames` must cover the rows and the temporal filters' support before and after them.
        """
        batches = map_in_threads(self._project_frames, batched(frames, _BATCH_SIZE))
        responses, end_times = next(batches)
        for row in rows:
            times = _list_evaluation_times(row, duration)
            bounds = times[[0, -1]] + pyramid.TEMPORAL_SUPPORT_SECONDS
            while end_times[-1] < bounds[1] and (batch := next(batches, None)):
                responses = run_in_secondary_pool(torch.cat, [responses, batch[0]])
                end_times = np.append(end_times, batch[1])
            start, last = np.searchsorted(end_times[:-1], bounds)
            responses, end_times = responses[start:], end_times[start:]
            window = responses[: last - start + 1], end_times[: last - start]
            yield run_in_secondary_pool(self._compute_row, *window, times)

    def compute_baseline(self) -> dict[str, Tensor]:
        """Return the response to the mid-gray screen that is displayed between events."""
        frame = np.full((pyramid.FRAME_SIZE, pyramid.FRAME_SIZE, 3), GRAY_LEVEL, np.uint8)
        return next(self.iter_rows([(frame, 0, 1)], 1, range(1)))

    def _project_frames(self, frames: Sequence[TimedFrame]) -> tuple[Tensor, Array]:
        """Return the complex responses (frame_count, spatial_filter_count), ordered by scale,
        carrier, row and column, and the end of each frame's display in seconds."""
        pixels = copy_to_device_async(np.stack([frame for frame, _, _ in frames]))
        products = self._compute_lightness(pixels) @ self._horizontal_matrix
        sizes = [factor.shape[0] * factor.shape[1] for factor in self._horizontal_factors]
        scales = torch.view_as_complex(products.unflatten(2, (-1, 2))).split(sizes, 2)
        responses = [
            torch.einsum("cry,tycx->tcrx", vertical, scale.unflatten(2, vertical.shape[:2]))
            for vertical, scale in zip(self._vertical_factors, scales, strict=True)
        ]
        end_times = np.array([end_time for _, _, end_time in frames])
        return torch.cat([response.flatten(1) for response in responses], 1), end_times

    def _compute_lightness(self, pixels: Tensor) -> Tensor:
        """Convert uint8 sRGB (…, 3) to CIE L*, from 0 to 100."""
        linear = self._linear_levels.index_select(0, pixels.flatten().int()).view(pixels.shape)
        luminance = linear @ self._luminance_weights
        # The linear segment is the tangent of the cube root at the knee.
        clamped = luminance.clamp(min=_LIGHTNESS_KNEE**3)
        tangent = luminance.sub_(clamped).div_(3 * _LIGHTNESS_KNEE**2)
        return clamped.log_().div_(3).exp_().add_(tangent).mul_(116).sub_(16)

    def _compute_row(
        self, responses: Tensor, change_times: Array, times: Array
    ) -> dict[str, Tensor]:
        """Average over `times` the log energy of `responses`, whose frames replace each other at
        `change_times`. Times are in seconds."""
        weights = to_device(_compute_temporal_weights(change_times, times), torch.complex64)
        parts = torch.view_as_real(weights @ responses).square_()
        amplitudes = parts[..., 0].add(parts[..., 1]).sqrt_()
        means = amplitudes.div_(AMPLITUDE_FLOOR).log1p_().mean(1).flatten()
        return {layer: means[indices][None] for layer, indices in self._unit_indices.items()}


def _build_spatial_factors(frequency: float) -> tuple[Array, Array]:
    """Return the vertical and the horizontal factors, each (carrier_count, center_count, side)."""
    offsets = np.linspace(0, 1, pyramid.FRAME_SIZE) - pyramid.compute_centers(frequency)[:, None]
    std = pyramid.compute_spatial_std(frequency)
    envelopes = np.exp(-0.5 * (offsets / std) ** 2)
    envelopes[envelopes < 1e-9] = 0  # Subnormal products are slow.
    envelopes /= envelopes.sum(1).max()
    vertical, horizontal = [], []
    for direction in pyramid.CARRIER_DIRECTIONS:
        wavenumber = 0 if direction is None else 2 * np.pi * frequency
        angle = math.radians(direction or 0)
        # Rows increase downward.
        vertical.append(envelopes * np.exp(-1j * wavenumber * math.sin(angle) * offsets))
        # A real grating has half of its amplitude at each of two opposite frequencies.
        horizontal.append(2 * envelopes * np.exp(1j * wavenumber * math.cos(angle) * offsets))
    return np.array(vertical), np.array(horizontal)


@cache
def _build_temporal_integrals() -> CubicSpline:
    """Return the antiderivatives (frequency_count, …) of the temporal filters, by lag in seconds.

    They interpolate the cumulative sums of the paper's taps, so that at the paper's frame rate the
    filters are the paper's. The sinc is the gain of one frame's display time.
    """
    frequencies = np.array(pyramid.TEMPORAL_FREQUENCIES)[:, None]
    edges = np.linspace(*pyramid.TEMPORAL_SUPPORT_SECONDS, pyramid.TEMPORAL_TAP_COUNT + 1)
    lags: Array = (edges[:-1] + edges[1:]) / 2
    envelope: Array = np.exp(-0.5 * (lags / pyramid.TEMPORAL_STD_SECONDS) ** 2)
    gains: Array = np.sinc(frequencies / pyramid.FRAME_RATE) / envelope.sum()
    taps: Array = gains * envelope * np.exp(-2j * np.pi * frequencies * lags)
    return CubicSpline(edges, np.cumsum(np.pad(taps, [(0, 0), (1, 0)]), 1), axis=1)


def _compute_temporal_weights(change_times: Array, times: Array) -> Array:
    """Integrate each temporal filter, centered on each of `times`, over each frame's display.

    The first and the last frame are unbounded. Returns (frequency_count, time_count, frame_count).
    """
    edges = np.concatenate([[-np.inf], change_times, [np.inf]])
    min_lag, max_lag = pyramid.TEMPORAL_SUPPORT_SECONDS
    lags: Array = edges - times[:, None]
    lags = lags.clip(min_lag, max_lag)
    weights: Array = np.diff(_build_temporal_integrals()(lags))
    return weights


def _list_evaluation_times(row: int, duration: float) -> Array:
    """Return times at the paper's frame rate within the row's second and the video."""
    seconds = min(1, duration - row)
    count = max(1, round(seconds * pyramid.FRAME_RATE))
    times: Array = row + (np.arange(count) + 0.5) * seconds / count
    return times


def _build_unit_indices() -> dict[str, Tensor]:
    """Return each layer's indices into the flattened (frequency_count, spatial_filter_count)."""
    frequencies = list(chain.from_iterable(pyramid.LAYER_FREQUENCIES.values()))
    carrier_count = len(pyramid.CARRIER_DIRECTIONS)
    sizes = [carrier_count * len(pyramid.compute_centers(f)) ** 2 for f in frequencies]
    table = np.arange(len(pyramid.TEMPORAL_FREQUENCIES) * sum(sizes)).reshape(-1, sum(sizes))
    scales = dict(zip(frequencies, np.hsplit(table, np.cumsum(sizes[:-1])), strict=True))
    indices = {}
    for layer, layer_frequencies in pyramid.LAYER_FREQUENCIES.items():
        blocks = [
            scales[frequency][pyramid.TEMPORAL_FREQUENCIES.index(temporal_frequency)].reshape(
                carrier_count, -1
            )[pyramid.CARRIER_DIRECTIONS.index(direction)]
            for frequency in layer_frequencies
            for direction, temporal_frequency in pyramid.FILTER_TYPES
        ]
        indices[layer] = to_device(np.concatenate(blocks), torch.int64)
    return indices


FEATURE_SPACE = FeatureSpace(
    lambda variant: MOTION_ENERGY,
    lambda options: MotionEnergyExtractor(),
    get_frame_request=lambda options: FrameRequest("timed", _FRAME_FORMAT),
)
