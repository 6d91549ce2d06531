"""The outer folds of a cross-validation. Each is a training set and a test set of spans, which a
fit and an evaluation would accept."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy  # Loads `scipy.sparse` on first use.

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.timing.folds import FOLD_COUNT, locate_volumes
from cinevox_science.timing.holdout import MIN_GAP_SECONDS, find_shared_spans
from cinevox_science.timing.recordings import RecordingInfo, list_runs
from cinevox_science.timing.repeats import RepeatGroup, group_repeats
from cinevox_science.timing.runs import MIN_VOLUME_COUNT, RESPONSE_TAIL_SECONDS, Run

type FoldUnit = Literal["run", "video", "block"]
type TimeSpan = tuple[float, float]

DEFAULT_MAX_FOLD_COUNT = 20
# Runs that share this fraction of the shorter one's video are in one fold.
_LINKING_FRACTION = 0.5
# A video with a larger fraction of the volumes would leave its fold too little training data.
_MAX_VIDEO_FRACTION = 2 / 3
_MIN_BLOCK_SECONDS = 30.0
# A test span is detrended and correlated alone, which lowers r if it is short. One under this
# duration is scored only if it has at least half the duration of its fold's longest.
_LONG_SPAN_SECONDS = 60.0


@dataclass(frozen=True)
class OuterFold[T: RecordingInfo]:
    """No volume of `training` or `pool` responds to the video that `test` is scored on."""

    training: list[T]
    pool: list[T]
    test: list[T]


def split_into_folds[T: RecordingInfo](
    recordings: Sequence[T], pool: Sequence[T], max_fold_count: int = DEFAULT_MAX_FOLD_COUNT
) -> tuple[FoldUnit, list[OuterFold[T]]]:
    """Hold out each run with its repeats and copies. If the runs share too much video for that,
    or there is only one, hold out each video, or else contiguous blocks of video."""
    if max_fold_count < 2:
        raise InputError(f"`max_folds` must be at least 2; got {max_fold_count}.")
    groups = group_repeats(list_runs(recordings))
    videos, video_times = locate_volumes(groups)
    _, first_indices, video_indices = np.unique(videos, return_index=True, return_inverse=True)
    video_indices = np.argsort(np.argsort(first_indices))[video_indices]
    # Video time on one axis, with the videos in order of first presentation.
    positions = video_indices * (np.ceil(video_times.max()) + 100) + video_times
    unit: FoldUnit = "run"
    if not (splits := _split_runs(recordings, groups, positions, max_fold_count)):
        unit, labels = _label_volumes(groups, video_indices, positions, max_fold_count)
        tests = [
            _drop_short_spans([*_iter_spans(recordings, groups, labels == label)])
            for label in np.unique(labels)
        ]
        splits = [(_remove_test_video(recordings, test), test) for test in tests if test]
    if len(splits) < 2 or not all(training for training, _ in splits):
        raise InputError(
            f"The recordings have {len(videos)} volumes, apart from repeats. That is too few to "
            f"cross-validate with a gap of {MIN_GAP_SECONDS:g} s before and "
            f"{RESPONSE_TAIL_SECONDS:g} s after each presentation of a fold's test video."
        )
    folds = [OuterFold(training, _remove_test_video(pool, test), test) for training, test in splits]
    if pool and not all(fold.pool for fold in folds):
        raise InputError(
            "`pool` shows only one fold's test video, so that fold could not use it. Add the "
            "pooled subjects' other recordings."
        )
    return unit, folds


def _split_runs[T: RecordingInfo](
    recordings: Sequence[T], groups: Sequence[RepeatGroup], positions: Array, max_fold_count: int
) -> list[tuple[list[T], list[T]]]:
    """Return each fold's training and test recordings, or no folds if the runs share too much.
    Video that recurs in several folds is used for training only."""
    labels = _link_groups(groups, positions)
    if (count := labels.max() + 1) < 2:
        return []
    labels = labels * min(count, max_fold_count) // count
    run_labels = {r.index: k for g, k in zip(groups, labels, strict=True) for r in g.repeats}
    splits = []
    for label in np.unique(labels):
        test = [r for index, r in enumerate(recordings) if run_labels[index] == label]
        others = [r for index, r in enumerate(recordings) if run_labels[index] != label]
        training = [part for r in others for part in _cut_spans(r, _list_gaps(r.run, test))]
        shared_spans = find_shared_spans(list_runs(training), list_runs(test))
        for index, spans in enumerate(shared_spans):
            excluded = tuple((start, stop + RESPONSE_TAIL_SECONDS) for start, stop in spans)
            run = replace(test[index].run, excluded_spans=excluded)
            is_scored = ~run.is_excluded(np.array(run.volume_indices))
            if is_scored.mean() < _LINKING_FRACTION or is_scored.sum() < MIN_VOLUME_COUNT:
                return []
            test[index] = replace(test[index], run=run)
        splits.append((training, test))
    return splits


def _link_groups(groups: Sequence[RepeatGroup], positions: Array) -> Array:
    """Label the connected components of the groups that show mostly the same video."""
    group_indices = np.repeat(np.arange(len(groups)), [len(group.times) for group in groups])
    bin_seconds = max(1.0, *(group.tr for group in groups))
    _, bins = np.unique(positions // bin_seconds, return_inverse=True)
    counts = scipy.sparse.csr_array((np.ones(len(bins)), (group_indices, bins)))
    overlaps = (counts.sign() @ counts.sign().T).toarray()
    sizes = overlaps.diagonal()
    is_linked = overlaps >= _LINKING_FRACTION * np.minimum.outer(sizes, sizes)
    return np.asarray(scipy.sparse.csgraph.connected_components(is_linked)[1])


def _label_volumes(
    groups: Sequence[RepeatGroup], video_indices: Array, positions: Array, max_fold_count: int
) -> tuple[FoldUnit, Array]:
    """Return the fold of each volume of the concatenated `groups`."""
    min_count = max(_get_block_volume_count(r.run) for group in groups for r in group.repeats)
    counts = np.bincount(video_indices)
    is_balanced = counts.min() >= min_count and counts.max() <= _MAX_VIDEO_FRACTION * counts.sum()
    if is_balanced and len(counts) <= max_fold_count:
        return "video", video_indices
    longest_count = max(len(group.times) for group in groups)
    fold_count = max(2, min(longest_count // min_count, FOLD_COUNT, max_fold_count))
    keys = np.round(positions)
    return "block", np.searchsorted(np.sort(keys), keys) * fold_count // len(keys)


def _iter_spans[T: RecordingInfo](
    recordings: Sequence[T], groups: Sequence[RepeatGroup], volume_mask: Array
) -> Iterator[T]:
    """Yield each repeat's span for each usable interval of `volume_mask`, which follows the
    concatenated `groups`."""
    stops = np.cumsum([len(group.times) for group in groups])
    for group, mask in zip(groups, np.split(volume_mask, stops[:-1]), strict=True):
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            for repeat in group.repeats:
                first, last = repeat.volume_positions[[start, stop - 1]].tolist()
                span = recordings[repeat.index].select_span(first * group.tr, (last + 1) * group.tr)
                # A block may be shorter than planned, since its edges are whole seconds of video.
                if stop - start >= 0.8 * _get_block_volume_count(span.run) and _is_usable(span.run):
                    yield span


def _drop_short_spans[T: RecordingInfo](spans: Sequence[T]) -> list[T]:
    durations = [len(run.volume_indices) * run.tr for run in list_runs(spans)]
    min_seconds = min(_LONG_SPAN_SECONDS, max(durations, default=0) / 2)
    return [span for span, seconds in zip(spans, durations, strict=True) if seconds >= min_seconds]


def _remove_test_video[T: RecordingInfo](recordings: Sequence[T], test: Sequence[T]) -> list[T]:
    """Return the spans of `recordings` that neither respond to the video that `test` is scored on,
    nor are adjacent to its volumes."""
    scored_runs = []
    for run in list_runs(test):
        # Volumes also respond to the video that precedes them.
        spans = _subtract_spans((run.start, run.stop or math.inf), run.excluded_spans)
        for start, stop in spans:
            lead = RESPONSE_TAIL_SECONDS if start > run.start else MIN_GAP_SECONDS
            scored_runs.append(replace(run, start=max(0.0, start - lead), stop=stop))
    shared_spans, parts = find_shared_spans(scored_runs, list_runs(recordings)), []
    for recording, spans in zip(recordings, shared_spans, strict=True):
        responses = [(start, stop + RESPONSE_TAIL_SECONDS) for start, stop in spans]
        parts += _cut_spans(recording, responses + _list_gaps(recording.run, test))
    return parts


def _list_gaps(run: Run, test: Sequence[RecordingInfo]) -> list[TimeSpan]:
    """Return the spans of `run` that are within or next to test spans of the same responses."""
    indices = [other.volume_indices for other in list_runs(test) if other.source == run.source]
    return [
        (i.start * run.tr - MIN_GAP_SECONDS, i.stop * run.tr + RESPONSE_TAIL_SECONDS)
        for i in indices
    ]


def _cut_spans[T: RecordingInfo](recording: T, removed: Sequence[TimeSpan]) -> list[T]:
    """Return the usable parts of `recording` outside `removed`, which are in run time."""
    run = recording.run
    whole = run.start, run.stop or run.volume_count * run.tr
    if (spans := _subtract_spans(whole, removed)) == [whole]:
        return [recording]
    parts = [recording.select_span(*span) for span in spans]
    return [part for part in parts if _is_usable(part.run)]


def _subtract_spans(whole: TimeSpan, removed: Sequence[TimeSpan]) -> list[TimeSpan]:
    (start, stop), spans = whole, []
    for removed_start, removed_stop in [*sorted(removed), (stop, stop)]:
        if start < min(removed_start, stop):
            spans.append((start, min(removed_start, stop)))
        start = max(start, removed_stop)
    return spans


def _is_usable(run: Run) -> bool:
    return len(run.volume_indices) >= _get_min_volume_count(run) and bool(run.intervals)


def _get_block_volume_count(run: Run) -> int:
    """Return the volume count of the shortest block that is worth scoring."""
    return max(math.ceil(_MIN_BLOCK_SECONDS / run.tr), 2 * _get_min_volume_count(run))


def _get_min_volume_count(run: Run) -> int:
    """The confounds are fitted within each span, so they must not span its volumes."""
    return MIN_VOLUME_COUNT + (0 if run.confounds is None else run.confounds.shape[1])
