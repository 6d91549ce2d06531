"""The frames that represent each interval of a video, weighted by their time on screen.

Continuous motion is represented by its middle frame. An abrupt change starts another segment with
its own frame, so that a stimulus briefer than an interval is neither missed nor overweighted.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from cinevox_science.arrays import Array

_THUMBNAIL_SIZE = 64
# Pixel differences up to this many 8-bit levels are compression or sensor noise.
_NOISE_LEVEL = 8
# A change is abrupt if its `_compute_distance` is at least `_MIN_DISTANCE`, and exceeds either the
# interval's net change or its third largest change, times the respective ratio.
_MIN_DISTANCE = 256
_NET_CHANGE_RATIO = 0.8
_OUTLIER_RATIO = 3


def select_frames(
    frames: Sequence[av.VideoFrame], durations: Sequence[float], reformatter: VideoReformatter
) -> Iterator[tuple[av.VideoFrame, float]]:
    """Yield the frames that represent one interval, with weights in the unit of `durations`."""
    for start, stop in pairwise([0, *_find_abrupt_changes(frames, reformatter), len(frames)]):
        end_times = np.cumsum(durations[start:stop])
        # The tolerance keeps rounded timestamps from deciding a tie.
        index = start + int(np.searchsorted(end_times, 0.51 * end_times[-1]))
        yield frames[index], float(end_times[-1])


def _find_abrupt_changes(
    frames: Sequence[av.VideoFrame], reformatter: VideoReformatter
) -> list[int]:
    """Return the indices of the frames that do not continue their predecessor."""
    if len(frames) <= 2:
        return list(range(1, len(frames)))
    thumbnails = [_create_thumbnail(frame, reformatter) for frame in frames]
    distances = [_compute_distance(*pair) for pair in pairwise(thumbnails)]
    threshold = _NET_CHANGE_RATIO * _compute_distance(thumbnails[0], thumbnails[-1])
    if len(distances) >= 3:
        threshold = min(threshold, _OUTLIER_RATIO * sorted(distances)[-3])
    threshold = max(threshold, _MIN_DISTANCE)
    return [index for index, distance in enumerate(distances, 1) if distance >= threshold]


def _create_thumbnail(frame: av.VideoFrame, reformatter: VideoReformatter) -> Array:
    """Point sampling retains fine textures, which averaging would turn into uniform gray."""
    size, flags = _THUMBNAIL_SIZE, Interpolation.POINT | Interpolation.BITEXACT
    thumbnail = reformatter.reformat(frame, size, size, "rgb24", interpolation=flags, threads=1)
    return thumbnail.to_ndarray().astype(np.int16)


def _compute_distance(first: Array, second: Array) -> int:
    """Sum the absolute differences of two thumbnails, in 8-bit levels above `_NOISE_LEVEL`."""
    return int(np.maximum(np.abs(first - second) - _NOISE_LEVEL, 0).sum())
