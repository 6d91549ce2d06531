"""Decoding and resizing in background threads, with exactly the result of a sequential decode.

Each segment has its own decoder, which continues into the next segment. The first frames of a
segment must equal those of that continuation. After a difference or any error the video is decoded
sequentially from its start, so damage is always reported by the sequential decoder.
"""

import logging
import math
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache
from itertools import chain, islice, pairwise
from pathlib import Path

import av
import joblib
import numpy as np

from cinevox_science.errors import InputError
from cinevox_science.formats.frame_format import FrameSelection
from cinevox_science.formats.frame_prefetching import SamplePrefetcher
from cinevox_science.formats.frame_samplers import IndexedSample, apply_selections
from cinevox_science.formats.video_container import open_video
from cinevox_science.formats.video_decoding import (
    DisplayedFrame,
    Packet,
    get_first_frame_time,
    iter_displayed_frames,
    iter_packets,
)
from cinevox_science.formats.video_segments import Segment, iter_segments

_log = logging.getLogger(__name__)

_MAX_WORKER_COUNT = 24
# Limits on the total over all workers.
_MAX_DECODER_BYTES = 2**31
_MAX_PACKET_BYTES = 2**29
# Reference frames, the reordering window and one interval.
_FRAMES_PER_DECODER = 32
_COMPARED_FRAME_COUNT = 2

type _Signature = list[tuple[object, ...]]


class SegmentMismatchError(Exception):
    """A segment's frames cannot be shown to equal those of a sequential decode."""


def iter_samples(
    path: Path,
    selections: Sequence[FrameSelection],
    decoding_version: int,
    worker_count: int | None = None,
) -> Generator[IndexedSample]:
    """Yield the samples of all `selections` from one pass over the video, each in order.

    `worker_count` is the number of segments that are decoded at once; by default it follows the
    cores. Segments before the selections' start are not decoded, except for the last of them.
    """
    selections = list(selections)
    if worker_count != 1 or any(selection.start for selection in selections):
        try:
            with closing(
                _decode_segments(path, tuple(selections), decoding_version, worker_count)
            ) as samples:
                for index, sample in samples:
                    selections[index] = replace(selections[index], start=sample.stop)
                    yield index, sample
            return
        except (SegmentMismatchError, InputError, av.FFmpegError) as error:
            _log.info("Falling back to sequential decoding of %s: %s", path.name, error)
    with open_video(path) as (_, stream):
        yield from _decode_sequentially(
            path, stream, iter_packets(stream), selections, decoding_version
        )


def _decode_sequentially(
    path: Path,
    stream: av.VideoStream,
    packets: Iterable[Packet],
    selections: Sequence[FrameSelection],
    decoding_version: int,
) -> Iterator[IndexedSample]:
    with closing(SamplePrefetcher()) as prefetcher:
        frames = iter_displayed_frames(path, stream, prefetcher.limit_packets(packets))
        prefetcher.start_thread(apply_selections(frames, selections, decoding_version))
        yield from prefetcher


def _decode_segments(
    path: Path,
    selections: Sequence[FrameSelection],
    decoding_version: int,
    worker_count: int | None,
) -> Generator[IndexedSample]:
    with open_video(path) as (_, stream), ExitStack() as stack:
        segments = iter_segments(stream)
        first_segment = next(segments)
        if first_segment.remaining_packets:
            packets = chain(first_segment.packets, first_segment.remaining_packets)
            yield from _decode_sequentially(path, stream, packets, selections, decoding_version)
            return
        first_packet, origin = first_segment.packets[0], get_first_frame_time(path)
        tasks = _plan_tasks(chain([first_segment], segments), origin, selections)
        del first_segment
        worker_count = worker_count or _choose_worker_count(stream)
        idle_streams: list[av.VideoStream] = []
        running: deque[tuple[_SegmentTask, av.VideoStream, SamplePrefetcher]] = deque()
        expected_signature: _Signature | None = None
        try:
            while True:
                while (
                    len(running) < worker_count
                    and sum(task.segment.byte_count for task, _, _ in running) < _MAX_PACKET_BYTES
                    and (task := next(tasks, None))
                ):
                    if not idle_streams:
                        idle_streams.append(stack.enter_context(open_video(path))[1])
                        idle_streams[-1].cctx.thread_count = max(1, _count_cores() // worker_count)
                    running.append(
                        (task, decoder := idle_streams.pop(), prefetcher := SamplePrefetcher())
                    )
                    frames = task.iter_frames(path, decoder, first_packet, origin, prefetcher)
                    prefetcher.start_thread(task.iter_samples(frames, decoding_version))
                if not running:
                    return
                task, decoder, prefetcher = running[0]
                prefetcher.wait_for_batch()
                if expected_signature is not None and task.first_signature != expected_signature:
                    raise SegmentMismatchError(
                        f"The frames at second {float(task.start_time):g} differ."
                    )
                yield from prefetcher
                prefetcher.close()
                running.popleft()
                idle_streams.append(decoder)
                expected_signature = task.next_signature
        finally:
            for _, _, prefetcher in running:
                prefetcher.close()


@dataclass
class _SegmentTask:
    """Produces `selections`, which are the samples from `start_time` to `stop_time` seconds.

    The signatures describe the first frames that are displayed from those times on.
    """

    segment: Segment
    next_segment: Segment | None
    start_time: Fraction
    stop_time: Fraction | float
    selections: list[FrameSelection]
    requires_next_signature: bool
    first_signature: _Signature = field(default_factory=list)
    next_signature: _Signature = field(default_factory=list)

    def iter_samples(
        self, frames: Iterator[DisplayedFrame], decoding_version: int
    ) -> Iterator[IndexedSample]:
        first_frames = deque(islice(frames, _COMPARED_FRAME_COUNT))
        self.first_signature = [_describe_frame(frame) for frame in first_frames]
        # Unlike `chain` over a list, this releases each frame.
        frames = chain((first_frames.popleft() for _ in self.first_signature), frames)
        frames = map(self._extend_next_signature, frames)
        yield from apply_selections(frames, self.selections, decoding_version)
        while self.requires_next_signature and len(self.next_signature) < _COMPARED_FRAME_COUNT:
            if next(frames, None) is None:
                break

    def iter_frames(
        self,
        path: Path,
        stream: av.VideoStream,
        first_packet: Packet,
        origin: Fraction,
        prefetcher: SamplePrefetcher,
    ) -> Iterator[DisplayedFrame]:
        decoder = stream.cctx
        if self.segment.start_time is not None and not decoder.is_open:
            # The first packet may contain headers, or name an encoder whose bugs FFmpeg emulates.
            decoder.options["err_detect"] = "explode"
            with suppress(av.InvalidDataError):
                decoder.decode(first_packet)
        if decoder.is_open:
            decoder.flush_buffers()
        reorder_depth, packets = (
            decoder.reorder_depth,
            prefetcher.limit_packets(self._iter_packets()),
        )
        for frame in iter_displayed_frames(path, stream, packets, origin):
            # A decoder may drop a frame when it discovers a greater depth.
            if decoder.reorder_depth != reorder_depth:
                raise SegmentMismatchError(f"The reordering depth rose above {reorder_depth}.")
            if frame.end_time > self.start_time:
                yield frame

    def _iter_packets(self) -> Iterator[Packet]:
        yield from self.segment.packets
        yield from self.segment.remaining_packets
        if self.next_segment:
            yield from self.next_segment.packets
            # Only the last packet of the file is empty.
            if self.next_segment.packets[-1].size:
                raise SegmentMismatchError(
                    f"The segment at {float(self.stop_time):g} s is too short."
                )

    def _extend_next_signature(self, frame: DisplayedFrame) -> DisplayedFrame:
        if len(self.next_signature) < _COMPARED_FRAME_COUNT and frame.end_time > self.stop_time:
            self.next_signature.append(_describe_frame(frame))
        return frame


def _plan_tasks(
    segments: Iterator[Segment], origin: Fraction, selections: Sequence[FrameSelection]
) -> Iterator[_SegmentTask]:
    """Yield a task for each segment with samples, and for the segment before the first of them."""
    preceding_task: list[_SegmentTask] = []
    has_started = False
    for segment, next_segment in pairwise(chain(segments, [None])):
        assert segment is not None
        start_time = Fraction(0) if segment.start_time is None else segment.start_time - origin
        stop_time: Fraction | float = math.inf
        parts = [
            replace(s, start=max(s.start, s.request.get_position(start_time))) for s in selections
        ]
        if next_segment and next_segment.start_time is not None:
            stop_time = next_segment.start_time - origin
            parts = [replace(s, stop=min(s.stop, s.request.get_position(stop_time))) for s in parts]
        is_last = all(part.stop == s.stop for part, s in zip(parts, selections, strict=True))
        task = _SegmentTask(segment, next_segment, start_time, stop_time, parts, not is_last)
        if has_started := has_started or any(part.start < part.stop for part in parts):
            yield from preceding_task
            yield task
        preceding_task = [] if has_started else [task]
        if is_last:
            return


def _describe_frame(displayed: DisplayedFrame) -> tuple[object, ...]:
    """Return the times of a frame, and checksums of all that determines its resized pixels."""
    frame, checksums = displayed.frame, []
    sample_bytes = math.ceil(frame.format.components[0].bits / 8)
    for plane in frame.planes:
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        checksums.append(zlib.crc32(rows[:, : plane.width * sample_bytes].tobytes()))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    colors = frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries
    return *displayed[1:], checksums, colors, frame.interlaced_frame, matrix and bytes(matrix)


@cache
def _count_cores() -> int:
    """Unlike `os.cpu_count`, joblib respects CPU affinity and container quotas."""
    return int(joblib.cpu_count())


def _choose_worker_count(stream: av.VideoStream) -> int:
    """There are more workers than cores, since a segment that ends early waits for its turn."""
    decoder = stream.cctx
    bits_per_pixel = decoder.format.padded_bits_per_pixel if decoder.format else 48
    decoder_bytes = _FRAMES_PER_DECODER * decoder.width * decoder.height * bits_per_pixel // 8
    max_count = min(_MAX_DECODER_BYTES // max(decoder_bytes, 1), _MAX_WORKER_COUNT)
    return max(1, min(3 * _count_cores() // 2, max_count))
