"""Sequential decoding: from packets to frames with their display times.

Times are exact fractions, so rounding errors do not accumulate.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, cast

import av
from av.bitstream import BitStreamFilterContext
from av.container import InputContainer

from cinevox_science.errors import InputError
from cinevox_science.formats import video_container
from cinevox_science.formats.video_container import (
    build_damage_error,
    get_frame_interval,
    open_video,
)

type Packet = av.Packet[av.VideoStream]
REORDER_DEPTH = 8


class DisplayedFrame(NamedTuple):
    """Times are in seconds from the video's first frame."""

    frame: av.VideoFrame
    start_time: Fraction | float
    end_time: Fraction | float


def iter_packets(stream: av.VideoStream) -> Iterator[Packet]:
    """Empty packets flush the decoder, so only the last is yielded, which has no timestamp."""
    for packet in cast(InputContainer, stream.container).demux(stream):
        if packet.size or (packet.pts is None and packet.dts is None):
            yield packet


def decode_frames(stream: av.VideoStream, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
    """Decode `packets` with the decoder of `stream`. Raises `InputError` at damage."""
    origin, elapsed_seconds = None, 0.0
    is_before_keyframe = stream.container.format.name in video_container.HEADERLESS_FORMATS
    try:
        for packet in packets:
            if not stream.cctx.is_open and not _has_open_first_gop(stream, packet):
                # Without this, decoders conceal damage and raise no error.
                stream.cctx.options["err_detect"] = "explode"
            is_before_keyframe = is_before_keyframe and not packet.is_keyframe
            try:
                frames = stream.cctx.decode(packet)
            except av.InvalidDataError:
                if is_before_keyframe and origin is None:
                    continue
                raise
            for frame in frames:
                if frame.time is not None:
                    origin = frame.time if origin is None else origin
                    elapsed_seconds = frame.time - origin
                if frame.is_corrupt:
                    raise build_damage_error(elapsed_seconds)
                yield frame
    except av.FFmpegError as error:
        raise build_damage_error(elapsed_seconds) from error


def _has_open_first_gop(stream: av.VideoStream, first_packet: Packet) -> bool:
    """Whether an H.264 stream starts without an IDR frame, as after a cut.

    The decoder then releases reference frames from before the cut, which `err_detect=explode`
    reports as damage. Actual damage still sets `frame.is_corrupt`. AVI is excluded because it lacks
    the presentation timestamps that locate the first displayed frame.
    """
    if stream.cctx.name != "h264" or stream.container.format.name == "avi" or not first_packet.size:
        return False
    try:
        return not BitStreamFilterContext("filter_units=pass_types=5", stream).filter(first_packet)
    except av.FFmpegError:
        return False


def get_first_frame_time(path: Path) -> Fraction:
    """Return the timestamp of the first displayed frame, in seconds."""
    with open_video(path) as (_, stream):
        for _, time in _iter_timed_frames(stream, iter_packets(stream)):
            return time
    raise InputError("The video contains no decodable frame.")


def _iter_timed_frames(
    stream: av.VideoStream, packets: Iterable[Packet]
) -> Iterator[tuple[av.VideoFrame, Fraction]]:
    """Yield frames with their presentation times, in seconds.

    AVI timestamps are in decoding order, so with B-frames they are permuted relative to the
    decoder's output. Sorting them over a short window has no effect on other files.
    """
    interval = get_frame_interval(stream)
    frames: deque[av.VideoFrame] = deque()
    times: list[Fraction] = []
    time = -interval
    for frame in decode_frames(stream, packets):
        time = time + interval if frame.pts is None else frame.pts * stream.time_base
        frames.append(frame)
        heapq.heappush(times, time)
        if len(frames) > REORDER_DEPTH:
            yield frames.popleft(), heapq.heappop(times)
    yield from zip(frames, sorted(times), strict=True)


def iter_displayed_frames(
    path: Path, stream: av.VideoStream, packets: Iterable[Packet], origin: Fraction | None = None
) -> Iterator[DisplayedFrame]:
    """Yield the frames of `packets`, which end with the file. The last may be yielded twice.

    `origin` is the result of `get_first_frame_time`; None if `packets` start with the file.
    """
    timed_frames = _iter_timed_frames(stream, packets)
    if (first_timed_frame := next(timed_frames, None)) is None:
        return
    frame, time = first_timed_frame
    origin = time if origin is None else origin
    for next_frame, next_time in timed_frames:
        yield DisplayedFrame(frame, time - origin, next_time - origin)
        frame, time = next_frame, next_time
    duration = max(frame.duration * stream.time_base, get_frame_interval(stream))
    # Decoders and demuxers differ by up to one frame on the duration of the last frame.
    yield DisplayedFrame(frame, time - origin, end_time := time - origin + 2 * duration)
    # More samples are requested. If no coded frame was lost, empty packets repeat the last one.
    summary = video_container.summarize_packets(path, math.inf)
    if time + duration > summary.last_coded_time and origin <= summary.entry_time + duration:
        # Stored durations may include the undecodable B-frames that follow the first keyframe.
        start_time = summary.start_time if summary.has_leading_keyframe else origin
        yield DisplayedFrame(frame, end_time, summary.end_time - start_time)
