"""The adapter from a network that processes frames to an `Extractor`."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from cinevox_science.features.extractor import (
    ExtractionCheckpoint,
    Extractor,
    ExtractorOptions,
    ExtractorProvenance,
    Media,
)
from cinevox_science.features.networks.interface import INTERVAL_RATE, Activations, Network
from cinevox_science.features.spec import DEFAULT_FRAME_SIZE
from cinevox_science.formats.frame_format import GRAY_LEVEL, FrameFormat, FrameRequest

_RowsAndStates = Iterator[tuple[Activations, Activations | None]]


class FrameExtractor(Extractor):
    """Yields one row per second, with units in the order channel, row, column.

    `frame_format` must give squares of `options.frame_size`. By default frames are stretched.
    """

    def __init__(
        self, network: Network, options: ExtractorOptions, frame_format: FrameFormat | None = None
    ) -> None:
        self.network, self.frame_size = network, options.frame_size or DEFAULT_FRAME_SIZE
        self.frame_format = frame_format or FrameFormat.from_size(self.frame_size)
        self.provenance, self.sampling = get_provenance(network), options.sampling
        self.options = options
        self.storage_dtype = np.float32 if options.precision == "float32" else np.float16

    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterator[dict[str, Tensor]]:
        iter_rows = self._iter_mean_rows if self.sampling == "mean" else self._iter_point_rows
        for activations, state in iter_rows(media, checkpoint):
            checkpoint.row_count, checkpoint.state = checkpoint.row_count + 1, state
            yield dict(zip(self.network.layers, activations, strict=True))

    def _iter_mean_rows(self, media: Media, checkpoint: ExtractionCheckpoint) -> _RowsAndStates:
        start = checkpoint.row_count * INTERVAL_RATE
        intervals = media.iter_weighted_frames(INTERVAL_RATE, self.frame_format, start)
        return self.network.iter_mean_activations(intervals, checkpoint.state)

    def _iter_point_rows(self, media: Media, checkpoint: ExtractionCheckpoint) -> _RowsAndStates:
        network, rate = self.network, self.network.frame_rate
        last_row_start = (media.count_samples(1) - 1) * rate
        stop = min(last_row_start + network.frames_per_row, media.count_samples(rate))
        # A stateful network resumes at the frame after the one that produced its state.
        start = checkpoint.row_count * rate - (rate - 1 if checkpoint.state else 0)
        frames = media.sample_frames(rate, self.frame_format, min(start, stop), stop)
        for activations in network.iter_activations(frames, checkpoint.state):
            yield activations, activations if network.is_stateful else None

    def compute_baseline(self) -> dict[str, Tensor]:
        """Return the response to the mid-gray screen that is displayed between events."""
        frame = np.full((self.frame_size, self.frame_size, 3), GRAY_LEVEL, np.uint8)
        activations = self.network.compute_static_response(frame)
        return dict(zip(self.network.layers, activations, strict=True))


def get_frame_request(options: ExtractorOptions, point_rate: int = 1) -> FrameRequest:
    """Return the frames that a `FrameExtractor` reads; `point_rate` is `Network.frame_rate`."""
    frame_format = FrameFormat.from_size(options.frame_size or DEFAULT_FRAME_SIZE)
    if options.sampling == "mean":
        return FrameRequest("weighted", frame_format, INTERVAL_RATE)
    return FrameRequest("sampled", frame_format, point_rate)


def get_provenance(network: Network) -> ExtractorProvenance:
    precisions = str(network.dtype).removeprefix("torch."), *["int8"] * network.uses_int8
    return ExtractorProvenance(network.source, precisions)
