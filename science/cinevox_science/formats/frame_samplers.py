"""Samplers receive a video's frames in display order, and produce the samples of one selection.

A sample depends only on the frames that are displayed during it, so a sampler can start anywhere.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats.frame_format import FrameSelection, Sample
from cinevox_science.formats.frame_resizing import FrameResizer
from cinevox_science.formats.video_decoding import DisplayedFrame
from cinevox_science.formats.video_intervals import select_frames

type IndexedSample = tuple[int, Sample]
"""A sample with the index of its selection."""

# Limits the decoded frames that one interval keeps in memory, in Hz.
_MAX_FRAME_RATE = 240


def apply_selections(
    frames: Iterable[DisplayedFrame], selections: Sequence[FrameSelection], decoding_version: int
) -> Iterator[IndexedSample]:
    """Yield the samples of all `selections`, reading no more `frames` than they require."""
    samplers = {
        index: _SAMPLERS[selection.request.kind](selection, decoding_version)
        for index, selection in enumerate(selections)
        if selection.start < selection.stop
    }
    for frame in frames if samplers else ():
        for index, sampler in list(samplers.items()):
            yield from ((index, sample) for sample in sampler.add_frame(frame))
            if sampler.position >= sampler.selection.stop:
                del samplers[index]
        if not samplers:
            return
    for index, sampler in samplers.items():
        yield index, sampler.flush_sample()


class _Sampler(ABC):
    def __init__(self, selection: FrameSelection, decoding_version: int) -> None:
        self.selection, self.position = selection, selection.start
        self._resizer = FrameResizer(selection.request.frame_format, decoding_version)
        self._last_frame: av.VideoFrame | None = None
        self._last_pixels: Array = np.empty(0)

    @abstractmethod
    def add_frame(self, displayed: DisplayedFrame) -> Iterator[Sample]:
        """Yield the samples that are complete with this frame, and advance `position`."""

    def flush_sample(self) -> Sample:
        """Return the last sample if the frames end before `selection.stop`."""
        raise _build_end_error(self.position / (self.selection.request.rate or 1))

    def _resize_frame(self, frame: av.VideoFrame) -> Array:
        if frame is not self._last_frame:
            self._last_frame, self._last_pixels = frame, self._resizer.resize_frame(frame)
        return self._last_pixels

    def _create_sample(self, frames: Iterable[tuple[av.VideoFrame, float]]) -> Sample:
        self.position += 1
        resized_frames = [(self._resize_frame(frame), weight) for frame, weight in frames]
        return Sample(self.position - 1, self.position, resized_frames)


class _PointSampler(_Sampler):
    def add_frame(self, displayed: DisplayedFrame) -> Iterator[Sample]:
        stop = min(self.selection.stop, self.selection.request.get_position(displayed.end_time))
        while self.position < stop:
            yield self._create_sample([(displayed.frame, 1.0)])


class _TimedSampler(_Sampler):
    _latest_end_time = 0.0

    def add_frame(self, displayed: DisplayedFrame) -> Iterator[Sample]:
        start_time = max(float(displayed.start_time), self._latest_end_time)
        end_time = min(float(displayed.end_time), self.selection.duration)
        if self.position < end_time <= self.selection.stop:
            yield Sample(start_time, end_time, [(self._resize_frame(displayed.frame), 1.0)])
        self._latest_end_time = max(self._latest_end_time, end_time)
        self.position = max(self.position, end_time)


class _IntervalSampler(_Sampler):
    def __init__(self, selection: FrameSelection, decoding_version: int) -> None:
        super().__init__(selection, decoding_version)
        self._rate, self._duration = selection.request.rate, Fraction(selection.duration)
        self._time = Fraction(selection.start) / self._rate
        self._frames, self._durations = list[av.VideoFrame](), list[float]()
        self._reformatter = VideoReformatter()

    def add_frame(self, displayed: DisplayedFrame) -> Iterator[Sample]:
        end_time = Fraction(displayed.end_time)
        while self.position < self.selection.stop and _count_ticks(end_time) > _count_ticks(
            self._time
        ):
            interval_end = min(Fraction(self.position + 1) / self._rate, self._duration)
            start_time, self._time = self._time, min(end_time, interval_end)
            self._frames.append(displayed.frame)
            self._durations.append(float(self._time - start_time))
            if self._time < interval_end:
                break
            yield self._close_interval()

    def flush_sample(self) -> Sample:
        # Decoded timestamps may end slightly before the duration that was measured from packets.
        if self.position < self.selection.stop - 1 or not self._frames:
            raise _build_end_error(self._time)
        return self._close_interval()

    def _close_interval(self) -> Sample:
        frames, durations, self._frames, self._durations = self._frames, self._durations, [], []
        return self._create_sample(select_frames(frames, durations, self._reformatter))


_SAMPLERS: dict[str, type[_Sampler]] = {
    "sampled": _PointSampler,
    "timed": _TimedSampler,
    "weighted": _IntervalSampler,
}


def _count_ticks(time: Fraction) -> int:
    return math.ceil(time * _MAX_FRAME_RATE)


def _build_end_error(time: Fraction | float) -> InputError:
    return InputError(f"The video is damaged: its frames end at second {float(time):.1f}.")
