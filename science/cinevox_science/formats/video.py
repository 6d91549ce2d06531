"""Video files: their properties, and the frame displayed at each sample time.

Time 0 is the first frame.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats import video_container
from cinevox_science.formats.frame_format import FrameFormat, FrameRequest, FrameSelection
from cinevox_science.formats.frame_pipeline import iter_samples
from cinevox_science.formats.frame_resizing import orient_shape
from cinevox_science.formats.video_color import ColorConverter
from cinevox_science.formats.video_container import open_video
from cinevox_science.formats.video_decoding import decode_frames, iter_packets

MAX_PIXEL_COUNT = 8192 * 4320
MAX_SECONDS = 6 * 3600
# Incremented when the decoded frames of a supported video change. Stored models require every
# earlier version; see `ColorConverter` for the differences.
DECODING_VERSION = 2


@dataclass(frozen=True)
class VideoInfo:
    """`duration` is in seconds, `frame_rate` in Hz, and the size in pixels as displayed."""

    duration: float
    width: int
    height: int
    frame_rate: float


def count_samples(duration: float, rate: float) -> int:
    """Count the times 0, 1/rate, 2/rate … within `duration` seconds; `rate` is in Hz.

    Containers round to milliseconds, which must not add a sample at the end.
    """
    return max(1, math.ceil((duration - 0.002) * rate))


def probe_video(
    path: Path, max_pixels: int = MAX_PIXEL_COUNT, max_seconds: float = MAX_SECONDS
) -> VideoInfo:
    """Measure a video from its packets, because a header's duration may be absent or wrong."""
    with open_video(path) as (_, stream):
        if (width := stream.cctx.width) * (height := stream.cctx.height) > max_pixels:
            raise InputError(
                f"The frames are {width}×{height}; the limit is {max_pixels:,} pixels. "
                "Downscale the video."
            )
        stream.cctx.options["max_pixels"] = str(max_pixels)
        if (frame := next(decode_frames(stream, iter_packets(stream)), None)) is None:
            raise InputError("The video contains no decodable frame.")
        height, width = orient_shape(frame.height, frame.width, frame)
        first_time = (frame.pts or 0) * float(stream.time_base)
    # Reject an unsupported color encoding at upload, not in the first job.
    ColorConverter(1, DECODING_VERSION).convert_frame(frame)
    packets = video_container.validate_packets(path, max_seconds)
    # After a cut, frames before the first keyframe lack their references and are not displayed.
    duration = packets.end_time - max(packets.start_time, min(first_time, packets.entry_time))
    return VideoInfo(duration, width, height, packets.frame_count / packets.duration)


def sample_frames(
    path: Path,
    rate: int,
    size: FrameFormat | int,
    stop_index: int,
    start_index: int = 0,
    *,
    decoding_version: int = DECODING_VERSION,
) -> Iterator[Array]:
    """Yield the frame displayed at index / `rate` seconds, as uint8 RGB (size, size, 3), for each
    index in range(start_index, stop_index)."""
    request = FrameRequest("sampled", FrameFormat.from_size(size), rate)
    for _, sample in iter_samples(
        path, [FrameSelection(request, start_index, stop_index)], decoding_version
    ):
        yield sample.frames[0][0]
