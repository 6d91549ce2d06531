"""Splitting a video's packets at the keyframes from which a new decoder can continue.

One demuxer reads the file from its start, so packets and timestamps are those of a sequential
decode in every container.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction

import av
from av.bitstream import BitStreamFilterContext

from cinevox_science.formats.video_decoding import REORDER_DEPTH, Packet, iter_packets

# Consecutive segments overlap by about 11 frames, which are decoded twice.
MIN_PACKET_COUNT = 120
# An interval that starts in one segment must end in the next.
MIN_SECONDS = 2
MAX_BYTE_COUNT = 2**27
_PACKET_OVERHEAD_BYTES = 1024
# Their keyframes depend on no earlier packet, except for the headers that `_SplitRule` tracks.
_CODECS = (
    *("h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4"),
    *("vp8", "vp9", "libdav1d", "ffv1", "prores"),
)
# Parameter sets, and the start codes of sequence headers and of video object layers.
_HEADER_UNIT_TYPES = {"h264": "7-8", "hevc": "32-34"}
_HEADER_START_CODES = {
    "mpeg1video": rb"\0\0\x01\xb3",
    "mpeg2video": rb"\0\0\x01\xb3",
    "mpeg4": rb"\0\0\x01[\x20-\x2f]",
}
_H264_IDR_TYPE = "5"


@dataclass
class Segment:
    """Packets from a keyframe on, and the timestamp in seconds from which they give all frames.

    `start_time` is None for the first segment. The last has `remaining_packets`, which continue
    `packets` to the end of the file.
    """

    packets: list[Packet] = field(default_factory=list)
    start_time: Fraction | None = None
    byte_count: int = 0
    remaining_packets: Iterable[Packet] = ()


def iter_segments(stream: av.VideoStream) -> Iterator[Segment]:
    """Yield consecutive segments of `stream`; a single one if it cannot be split."""
    segment, packets = Segment(), iter_packets(stream)
    if stream.cctx.name in _CODECS:
        rule = _SplitRule(stream)
        # AVI has decoding times only, so the times of the frames after a keyframe are not settled
        # until the frames that they were reordered with have been displayed.
        margin = 0
        if stream.container.format.name == "avi" and stream.cctx.has_b_frames:
            margin = 2 * REORDER_DEPTH
        for packet in packets:
            if rule.add_packet(packet) and packet.pts is not None:
                yield segment
                segment = Segment(start_time=(packet.pts + margin) * stream.time_base)
            segment.packets.append(packet)
            segment.byte_count += packet.size + _PACKET_OVERHEAD_BYTES
            if segment.byte_count > MAX_BYTE_COUNT or packet.has_sidedata("new_extradata"):
                break
    segment.remaining_packets = packets
    yield segment


class _SplitRule:
    """Assumes that a segment's decoder has read the stream's first packet and no other."""

    def __init__(self, stream: av.VideoStream) -> None:
        codec = stream.cctx.name
        self._has_headers = _create_header_test(stream)
        # After another kind of keyframe, H.264 can be decoded only without error detection.
        self._is_idr = _create_unit_test(stream, _H264_IDR_TYPE) if codec == "h264" else None
        self._min_tick_count = MIN_SECONDS / stream.time_base
        self._packet_count = self._split_index = 0
        self._requires_headers = False
        self._split_timestamp, self._max_timestamp = math.inf, -math.inf

    def add_packet(self, packet: Packet) -> bool:
        """Register the next packet, and return whether a segment starts with it."""
        has_headers = bool(self._packet_count and packet.size) and self._has_headers(packet)
        self._requires_headers |= has_headers
        self._packet_count += 1
        if packet.pts is None:
            return False
        is_split = (
            packet.is_keyframe
            and self._packet_count - self._split_index > MIN_PACKET_COUNT
            and packet.pts > self._max_timestamp
            and packet.pts - self._split_timestamp >= self._min_tick_count
            and has_headers == self._requires_headers
            and (self._is_idr is None or self._is_idr(packet))
        )
        if is_split:
            self._split_index, self._split_timestamp = self._packet_count - 1, packet.pts
        self._split_timestamp = min(self._split_timestamp, packet.pts)
        self._max_timestamp = max(self._max_timestamp, packet.pts)
        return is_split


def _create_header_test(stream: av.VideoStream) -> Callable[[Packet], bool]:
    if unit_types := _HEADER_UNIT_TYPES.get(stream.cctx.name):
        return _create_unit_test(stream, unit_types)
    start_code = _HEADER_START_CODES.get(stream.cctx.name)
    return lambda packet: bool(start_code and re.search(start_code, memoryview(packet)))


def _create_unit_test(stream: av.VideoStream, unit_types: str) -> Callable[[Packet], bool]:
    """Return a test for whether a packet contains a NAL unit of one of `unit_types`."""
    unit_filter = BitStreamFilterContext(f"filter_units=pass_types={unit_types}", stream)
    return lambda packet: bool(unit_filter.filter(packet))
