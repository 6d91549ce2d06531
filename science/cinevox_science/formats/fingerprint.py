"""A stimulus's fingerprint: descriptors of its frames and sound, which survive re-encoding."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from weakref import WeakValueDictionary

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats.frame_format import FrameFormat, FrameRequest

# Stored fingerprints depend on these values; a change requires a migration that deletes them.
SAMPLE_RATE = 5
_FRAME_SIZE, _GRID_SIZE = 64, 8
DESCRIPTOR_SIZE = 2 * _GRID_SIZE**2
SOUND_VIEW_INDEX = 2
FRAME_REQUEST = FrameRequest("sampled", FrameFormat.from_size(_FRAME_SIZE), SAMPLE_RATE)

_LUMA_WEIGHTS = np.array([0.2126, 0.7152, 0.0722], np.float32)
# Black in a limited-range video that is tagged as full-range is 16.
_MAX_BAR_LUMINANCE = 24
_BATCH_SIZE = 512
_fingerprints_by_digest: WeakValueDictionary[str, Array] = WeakValueDictionary()


def compute_fingerprint(
    path: Path, duration: float, frames: Iterable[Array] | None = None
) -> Array:
    """Return uint8 (view_count, sample_count, DESCRIPTOR_SIZE) for `duration` seconds.

    View 0 describes whole frames, view 1 frames without their black bars, and view 2 the sound.
    A view that does not apply is zero, or absent if no later view applies.
    `frames` are those of `FRAME_REQUEST`; by default they are decoded from `path`.
    """
    from cinevox_science.formats.sound_descriptors import describe_sound
    from cinevox_science.formats.video import count_samples, sample_frames
    from cinevox_science.formats.video_container import has_video_stream

    sample_count = count_samples(duration, SAMPLE_RATE)
    shape = sample_count, DESCRIPTOR_SIZE
    zero_view: Array = np.zeros(shape, np.uint8)
    views = [zero_view]
    if frames or has_video_stream(path):
        frames = frames or sample_frames(path, SAMPLE_RATE, _FRAME_SIZE, sample_count)
        views = _describe_frame_views(frames, sample_count)
    # Missing or damaged sound fails only the jobs that extract features from it.
    with suppress(InputError):
        sound_view = describe_sound(path, duration, SAMPLE_RATE, shape)
        views += [zero_view] * (SOUND_VIEW_INDEX - len(views)) + [sound_view]
    return np.stack(views)


def get_or_compute_fingerprint(
    path: Path, duration: float, digest: str, frames: Iterable[Array] | None = None
) -> Array | None:
    """Cache `compute_fingerprint` by the file's `digest`, while the result is referenced. Returns
    None for a stimulus without a file."""
    fingerprint = _fingerprints_by_digest.get(digest)
    if fingerprint is None and path.is_file():
        fingerprint = _fingerprints_by_digest[digest] = compute_fingerprint(path, duration, frames)
    return fingerprint


def _describe_frame_views(frames: Iterable[Array], sample_count: int) -> list[Array]:
    """Describe the whole frames and, if they have black bars, the frames without them.

    A descriptor has the mean and the standard deviation of the luminance in each cell of a grid.
    """
    with TemporaryFile() as file:
        luminance = np.memmap(file, np.uint8, "w+", shape=(sample_count, _FRAME_SIZE, _FRAME_SIZE))
        for index, frame in enumerate(frames):
            luminance[index] = frame @ _LUMA_WEIGHTS + 0.5
        mean_frame = luminance.mean(0)
        widths = _measure_bars(mean_frame.mean(1)), _measure_bars(mean_frame.mean(0))
        margins = [(0, 0), widths] if any(widths) else [(0, 0)]
        return [_describe_frames(luminance, *margin) for margin in margins]


def _measure_bars(profile: Array) -> int:
    """Return the width in pixels of the uniformly black bars at both ends of `profile`, the mean
    luminance along one axis; 0 if there are none."""
    widths = []
    for values in (profile[: _FRAME_SIZE * 3 // 8], profile[::-1][: _FRAME_SIZE * 3 // 8]):
        excess = values - values[0]
        edge = int(np.argmax(np.abs(excess) > 2))
        if values[0] > _MAX_BAR_LUMINANCE or not edge:
            return 0
        # Resizing blurs the edge; it lies where the luminance reaches half of its step.
        step = excess[edge : edge + 3]
        widths.append(edge + int(np.argmax(step >= step.max() / 2)))
    return min(widths)


def _describe_frames(luminance: Array, row_margin: int, column_margin: int) -> Array:
    row_weights, column_weights = (
        _build_cell_weights(row_margin),
        _build_cell_weights(column_margin),
    )
    descriptors = np.empty((len(luminance), DESCRIPTOR_SIZE), np.uint8)
    for start in range(0, len(luminance), _BATCH_SIZE):
        frames = np.asarray(luminance[start : start + _BATCH_SIZE], np.float32)
        mean = row_weights @ frames @ column_weights.T
        variance = row_weights @ frames**2 @ column_weights.T - mean**2
        contrast = np.sqrt(variance.clip(0))
        values = np.hstack([mean, contrast])
        descriptors[start : start + _BATCH_SIZE] = values.reshape(len(frames), -1).round()
    return descriptors


def _build_cell_weights(margin: int) -> Array:
    """Return the weights (_GRID_SIZE, _FRAME_SIZE) that average the pixels of each cell. The pixel
    next to a `margin` is excluded, since it is blended with the bar."""
    edges, pixels = (
        np.linspace(margin, _FRAME_SIZE - margin, _GRID_SIZE + 1),
        np.arange(_FRAME_SIZE),
    )
    if margin:
        edges[[0, -1]] += 1, -1
    weights = np.diff(np.clip(edges[:, None] - pixels, 0, 1), axis=0)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)
