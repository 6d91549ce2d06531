"""A stimulus as an experiment presents it: alone, between periods of gray screen and silence."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import Media
from cinevox_science.formats.frame_format import GRAY_LEVEL, FrameRequest, FrameSelection, Sample
from cinevox_science.formats.frame_samplers import apply_selections
from cinevox_science.formats.media import read_image
from cinevox_science.formats.video_container import open_video
from cinevox_science.formats.video_decoding import (
    DisplayedFrame,
    iter_displayed_frames,
    iter_packets,
)
from cinevox_science.formats.words import TimedWord

# It covers the support of temporal filters that are centered on their row.
PRE_STIMULUS_SECONDS = 1
# Decoded timestamps may end slightly before the duration that was measured from packets.
_END_TOLERANCE_SECONDS = 0.2
_GRAY_FRAME_SHAPE = (64, 64, 3)


@dataclass(frozen=True)
class Stimulus:
    """A stimulus, as one feature space reads it.

    Attributes:
        duration: The seconds for which it is presented.
        load_media: Returns its file or words, and may be called from any thread. None if it lacks
            the part that the space reads, as an image lacks sound.
    """

    name: str
    duration: float
    is_image: bool
    load_media: Callable[[], Media] | None


@dataclass(frozen=True, kw_only=True)
class PaddedMedia(Media):
    """`source` from `PRE_STIMULUS_SECONDS` on. It has no file of its own."""

    source: Media
    is_image: bool

    def iter_audio(self, rate: int, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        stop, shift = round(self.duration * rate) if stop is None else stop, PRE_STIMULUS_SECONDS
        return self.source.iter_audio(rate, start - shift * rate, stop - shift * rate)

    def get_words(self) -> tuple[TimedWord, ...]:
        words = self.source.get_words()
        return tuple(word._replace(onset=word.onset + PRE_STIMULUS_SECONDS) for word in words)

    def _iter_samples(
        self, request: FrameRequest, start: float, stop: int | None = None
    ) -> Iterator[Sample]:
        stop_position = self._select_frames(request).stop if stop is None else stop
        selection = FrameSelection(request, start, stop_position, self.duration)
        with closing(self._iter_padded_frames()) as frames:
            for _, sample in apply_selections(frames, [selection], self.decoding_version):
                yield sample

    def _iter_padded_frames(self) -> Generator[DisplayedFrame]:
        gray = av.VideoFrame.from_ndarray(np.full(_GRAY_FRAME_SHAPE, GRAY_LEVEL, np.uint8), "rgb24")
        # Without rounding, a duration of 0.2 s would end after the sample at 1/5 s.
        duration = Fraction(self.source.duration).limit_denominator(10**6)
        time = onset = Fraction(PRE_STIMULUS_SECONDS)
        yield DisplayedFrame(gray, Fraction(0), onset)
        with closing(self._iter_source_frames(duration)) as frames:
            for frame, _, end_time in frames:
                start_time, time = time, max(time, onset + min(Fraction(end_time), duration))
                yield DisplayedFrame(frame, start_time, time)
                if end_time >= duration:
                    break
        if time < onset + duration - _END_TOLERANCE_SECONDS:
            raise InputError(
                f"The video is damaged: its frames end at second {float(time - onset):.1f}."
            )
        yield DisplayedFrame(gray, time, Fraction(self.duration) + 1)

    def _iter_source_frames(self, duration: Fraction) -> Generator[DisplayedFrame]:
        path = self.source.path
        if self.is_image:
            yield DisplayedFrame(read_image_frame(path), Fraction(0), duration)
            return
        with open_video(path) as (_, stream):
            yield from iter_displayed_frames(path, stream, iter_packets(stream))


def pad_media(source: Media, is_image: bool, post_stimulus_seconds: int) -> PaddedMedia:
    """The padded duration is a whole number of seconds."""
    duration = PRE_STIMULUS_SECONDS + source.count_samples(1) + post_stimulus_seconds
    return PaddedMedia(
        Path(os.devnull), duration, source.decoding_version, source=source, is_image=is_image
    )


def read_image_frame(path: Path) -> av.VideoFrame:
    """Return the frame that a lossless video of the still image would decode to."""
    return av.VideoFrame.from_ndarray(read_image(path), "rgb24")
