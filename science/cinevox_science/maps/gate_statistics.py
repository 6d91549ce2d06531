"""Statistics of each unit's gate over videos: its temporal accumulation and its power spectrum.

Eq. 9 telescopes: the fraction of a state that comes from its last n frames is 1 − ∏Q over those
frames, where Q = 1 − G. Q is computed as sigmoid(−logit), so it is accurate where G rounds to 1.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device, to_device, to_numpy
from cinevox_science.compute.linalg import matmul_in_thread
from cinevox_science.compute.threads import map_in_threads, run_in_secondary_pool
from cinevox_science.features.extractor import Media
from cinevox_science.features.networks.process_memory import ProcessMemory
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.maps.window_products import MIN_PRODUCT, WindowProducts
from cinevox_science.progress import Progress, ignore_progress

SEGMENT_FRAME_COUNT = 256
MIN_SEGMENT_FRAME_COUNT = 64
_BAND_HZ = (0.02, 1.0)
_MIN_AMPLITUDE = 1e-6
_BLOCK_UNIT_COUNT = {"cpu": 1024, "cuda": 32768}
_MAX_STRIDE = 384
_MIN_LOGIT = math.log(MIN_PRODUCT)


class GateStatistics:
    """Accumulates the gates' logits frame by frame, buffering a few hundred frames as `dtype`.

    `lag_count` and `segment_frames`, the length of a Welch segment, are in frames.
    """

    def __init__(
        self,
        unit_count: int,
        lag_count: int,
        segment_frames: int = SEGMENT_FRAME_COUNT,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.segment_frames, self._dtype, self._segment_count = segment_frames, dtype, 0
        self._products = WindowProducts(lag_count)
        self._hop = segment_frames - segment_frames // 2
        # The buffer contains a stride of frames between two margins.
        self._stride = _MAX_STRIDE // self._hop * self._hop
        self._left_margin = self._products.left_margin
        self._right_margin = max(self._products.right_margin, segment_frames - self._hop)
        self._frequencies, self._fourier_basis = _build_welch_basis(segment_frames)
        self._product_sums = self._frequencies.new_zeros(unit_count, lag_count)
        self._window_counts = self._frequencies.new_zeros(lag_count)
        self._power = self._frequencies.new_zeros(unit_count, len(self._frequencies))

    def add_video(self, logits: Iterable[Tensor]) -> None:
        """`logits` yields one tensor (unit_count,) per frame."""
        shape = self._left_margin + self._stride + self._right_margin, len(self._power)
        buffer = self._power.new_empty(shape, dtype=self._dtype)
        # It contains Q's logits. Q is zero outside a video, so a window across an end adds nothing.
        buffer[: self._left_margin] = _MIN_LOGIT
        row_count, frame_count = self._left_margin, 0
        for frame in logits:
            run_in_secondary_pool(_store_negated_logits, frame, buffer[row_count])
            row_count, frame_count = row_count + 1, frame_count + 1
            if row_count == len(buffer):
                row_count = self._consume_stride(buffer, row_count)
        while row_count > self._left_margin:
            row_count = self._consume_stride(buffer, row_count)
        lags = torch.arange(len(self._window_counts), device=buffer.device)
        self._window_counts += (frame_count - lags).relu()

    def compute_accumulation(self, unit_slice: slice) -> Array:
        """Return (lag_count, unit_count): row n − 1 is the mean fraction of a state that comes
        from its last n frames."""
        negative_means = self._product_sums[unit_slice] / -self._window_counts
        return to_numpy(negative_means.add_(1).clamp_(0, 1).T)

    def compute_exponent(self, unit_slice: slice) -> Array:
        """Return the spectrum's negative log-log slope (unit_count,). It is NaN for constant
        gates, and if the segments are shorter than `MIN_SEGMENT_FRAME_COUNT`."""
        power = self._power[unit_slice]
        if self.segment_frames < MIN_SEGMENT_FRAME_COUNT or not self._segment_count:
            return np.full(len(power), np.nan, np.float32)
        regressor = self._frequencies.log() - self._frequencies.log().mean()
        slope = power.clamp(min=1e-30).log() @ (regressor / regressor.square().sum())
        varying_mask = power.mean(1) / self._segment_count > _MIN_AMPLITUDE**2
        return to_numpy(torch.where(varying_mask, -slope, torch.nan))

    def _consume_stride(self, buffer: Tensor, row_count: int) -> int:
        """Accumulate the next stride's windows and segments; return the remaining row count."""
        start, stride = self._left_margin, min(self._stride, row_count - self._left_margin)
        stop = min(start + stride, row_count - self.segment_frames + 1)
        segment_count = len(range(start, stop, self._hop))
        block_size = _BLOCK_UNIT_COUNT[get_device().type]

        def accumulate_block(first_unit_index: int) -> None:
            unit_slice = slice(first_unit_index, first_unit_index + block_size)
            logits = buffer[:row_count, unit_slice].contiguous().T.contiguous()
            series = self._power.new_empty(len(logits), start + stride + self._right_margin)
            series[:, :row_count].copy_(logits).sigmoid_()
            series[:, row_count:] = 0
            self._product_sums[unit_slice] += self._products.compute_sums(series, stride)
            if segment_count:
                self._power[unit_slice] += self._sum_spectra(series[:, start:], segment_count)

        list(map_in_threads(accumulate_block, range(0, buffer.shape[1], block_size)))
        self._segment_count += segment_count
        for row_index in range(stride, row_count):
            buffer[row_index - stride] = buffer[row_index]
        return row_count - stride

    def _sum_spectra(self, series: Tensor, segment_count: int) -> Tensor:
        segments = series.unfold(1, self.segment_frames, self._hop)[:, :segment_count]
        spectra = matmul_in_thread(segments - segments[..., :1], self._fourier_basis).square_()
        return spectra.view(len(series), 2 * segment_count, len(self._frequencies)).sum(1)


def _store_negated_logits(logits: Tensor, row: Tensor) -> None:
    row.copy_(logits).neg_().clamp_(min=_MIN_LOGIT)


def record_gates(
    network: ProcessMemory,
    videos: Sequence[Media],
    frame_size: int,
    lag_count: int,
    progress: Progress = ignore_progress,
) -> tuple[GateStatistics, dict[str, slice]]:
    """Return the statistics of all units over `videos`, and each layer's slice of the units.

    `frame_size` is in pixels, and `lag_count` in frames at `GATE_FRAME_RATE`.
    """
    frame_counts = [video.count_samples(GATE_FRAME_RATE) for video in videos]
    activations = network.compute_static_response(np.zeros((frame_size, frame_size, 3), np.uint8))
    edges = np.cumsum([0, *(layer.numel() for layer in activations)]).tolist()
    segment_frames = min(SEGMENT_FRAME_COUNT, max(frame_counts))
    statistics = GateStatistics(edges[-1], lag_count, segment_frames, network.dtype)

    def iter_logits(video: Media, previous_frame_count: int) -> Iterator[Tensor]:
        steps = network.iter_steps(video.sample_frames(GATE_FRAME_RATE, frame_size))
        for frame_count, (_, logits) in enumerate(steps, previous_frame_count + 1):
            yield run_in_secondary_pool(_flatten_layers, logits)
            progress(frame_count / sum(frame_counts))

    for index, video in enumerate(videos):
        statistics.add_video(iter_logits(video, sum(frame_counts[:index])))
    return statistics, dict(zip(network.layers, map(slice, edges, edges[1:]), strict=True))


def _flatten_layers(layers: Sequence[Tensor]) -> Tensor:
    return torch.cat([layer.flatten() for layer in layers])


def _build_welch_basis(frame_count: int) -> tuple[Tensor, Tensor]:
    """Return the band's frequencies in Hz, and a matrix (frame_count, cosines then sines) that
    removes a segment's mean, applies the Hann window and computes the Fourier transform."""
    frequencies = np.fft.rfftfreq(frame_count, 1 / GATE_FRAME_RATE)
    frequencies = frequencies[(frequencies >= _BAND_HZ[0]) & (frequencies <= _BAND_HZ[1])]
    phase = 2 * np.pi * np.outer(np.arange(frame_count) / GATE_FRAME_RATE, frequencies)
    window = np.hanning(frame_count + 1)[:-1, None] / math.sqrt(frame_count)
    basis = window * np.hstack([np.cos(phase), np.sin(phase)])
    return to_device(frequencies), to_device(basis - basis.mean(0))
