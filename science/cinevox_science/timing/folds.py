"""Cross-validation folds are assigned by video time, so that no second of video is in two folds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.timing.copies import VideoCopy, find_copies
from cinevox_science.timing.repeats import RepeatGroup

FOLD_COUNT = 5
# A volume mostly reflects the stimulus this long before its acquisition.
_RESPONSE_LAG_SECONDS = 4.0
# Videos are clips if none has more than this fraction of the volumes.
_CLIP_FRACTION = 0.05
_COPY_MARGIN_SECONDS = 1.0


def locate_volumes(groups: Sequence[RepeatGroup]) -> tuple[Array, Array]:
    """Return the video, and the time in it in seconds, that each volume of the concatenated
    `groups` responds to. A copy of a video interval is replaced by its source."""
    videos, video_times = map(np.array, zip(*_iter_video_times(groups), strict=True))
    copies = find_copies([repeat.run for group in groups for repeat in group.repeats])
    return _map_to_sources(videos, video_times, copies)


def assign_folds(groups: Sequence[RepeatGroup]) -> Array:
    """Return the fold of each volume of the concatenated `groups`, (volume_count,). Folds consist
    of entire videos, or of contiguous blocks if there are fewer than `FOLD_COUNT` videos. A copy of
    a video interval is in the fold of its source."""
    videos, video_times = locate_volumes(groups)
    _, video_indices, volume_counts = np.unique(videos, return_inverse=True, return_counts=True)
    if len(volume_counts) > len(groups) and volume_counts.max() <= _CLIP_FRACTION * len(videos):
        return _assign_clip_folds(groups, video_indices, volume_counts)
    if len(volume_counts) >= FOLD_COUNT:
        video_folds, fold_sizes = np.empty(len(volume_counts), int), np.zeros(FOLD_COUNT)
        for video_index in np.argsort(-volume_counts, kind="stable"):
            video_folds[video_index] = fold_sizes.argmin()
            fold_sizes[video_folds[video_index]] += volume_counts[video_index]
        return np.asarray(video_folds[video_indices])
    sort_keys = video_indices * (np.round(video_times).max() + 1) + np.round(video_times)
    return np.asarray(np.searchsorted(np.sort(sort_keys), sort_keys) * FOLD_COUNT // len(sort_keys))


def _map_to_sources(
    videos: Array, times: Array, copies: Sequence[VideoCopy]
) -> tuple[Array, Array]:
    """Replace each of `videos` and `times`, in seconds, by the first occurrence of its frame."""
    copies_by_video = defaultdict(list)
    for copy in copies:
        copies_by_video[copy.interval.video].append(copy)
    videos, times = videos.astype(object), times.copy()
    # A source precedes its copy, so this order resolves copies of copies.
    for video in sorted(copies_by_video, reverse=True):
        own_copies = copies_by_video[video]
        starts, stops, lags = np.array(
            [(copy.interval.start, copy.interval.stop, copy.lag) for copy in own_copies]
        ).T
        sources = np.array([copy.source for copy in own_copies], object)
        indices = np.flatnonzero(videos == video)
        while indices.size:
            distances = np.maximum(starts - times[indices, None], times[indices, None] - stops)
            nearest, is_copy = distances.argmin(1), distances.min(1) <= _COPY_MARGIN_SECONDS
            # The remainder of a copied video, such as its static ends, must not form a fold.
            if (is_external := sources[nearest] != video)[is_copy].sum() > len(indices) / 2:
                is_copy |= is_external
            indices, nearest = indices[is_copy], nearest[is_copy]
            videos[indices] = sources[nearest]
            times[indices] += lags[nearest]
            indices = indices[videos[indices] == video]
    return videos, np.maximum(times, 0)


def _assign_clip_folds(
    groups: Sequence[RepeatGroup], video_indices: Array, volume_counts: Array
) -> Array:
    """Divide clips in order of first presentation. Interleaved folds would leave no room for the
    gap between training and test volumes. The result is independent of the order of `groups`."""
    stops = np.cumsum([len(group.times) for group in groups])
    sequences = sorted(part.tolist() for part in np.split(video_indices, stops[:-1]))
    order = np.argsort(np.unique(np.concatenate(sequences), return_index=True)[1])
    video_folds, preceding_counts = np.empty_like(order), np.cumsum(np.r_[0, volume_counts[order]])
    video_folds[order] = preceding_counts[:-1] * FOLD_COUNT // len(video_indices)
    return np.asarray(video_folds[video_indices])


def _iter_video_times(groups: Sequence[RepeatGroup]) -> Iterator[tuple[str, float]]:
    """Yield the video, and the time in it in seconds, that each volume responds to."""
    for group in groups:
        times, onsets = group.times - _RESPONSE_LAG_SECONDS, [event.onset for event in group.events]
        for time, started_count in zip(times, np.searchsorted(onsets, times, "right"), strict=True):
            event = group.events[max(started_count - 1, 0)]
            yield event.video, event.start + min(max(time - event.onset, 0.0), event.duration)
