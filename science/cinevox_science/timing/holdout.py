"""Checks that test data are independent of training data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from cinevox_science.errors import InputError
from cinevox_science.timing.copies import VideoCopy, find_copies, locate_fingerprints
from cinevox_science.timing.runs import (
    EVENT_LOG_TOLERANCE_SECONDS,
    MIN_VOLUME_COUNT,
    RESPONSE_TAIL_SECONDS,
    ROUNDING_TOLERANCE,
    Run,
    VideoInterval,
    merge_intervals,
)
from cinevox_science.timing.shared_clips import find_declared_copies

MIN_GAP_SECONDS = 10.0
MAX_SHARED_FRACTION = 0.1


class SharedVideoError(InputError):
    """A test run shows too much training video for the remainder to be scored."""


def check_distinct(runs: Sequence[Run]) -> None:
    """Reject volumes that are listed twice, which would be treated as noise-free repeats."""
    for a, b in combinations(runs, 2):
        if a.source == b.source and _compute_gap_seconds(a, b) < -ROUNDING_TOLERANCE:
            raise InputError(f"Recordings {a.name} and {b.name} list the same volumes twice.")


def check_held_out(
    training_runs: Sequence[Run], test_runs: Sequence[Run], min_gap_seconds: float = MIN_GAP_SECONDS
) -> None:
    """Reject test runs that show too much of the training intervals of a video, or whose volumes
    are within `min_gap_seconds` seconds of training volumes. It compares no frames."""
    declared_copies = find_declared_copies(test_runs, training_runs)
    _exclude_copies(test_runs, _list_identical_intervals(training_runs) + declared_copies)
    for test_run, training_run in product(test_runs, training_runs):
        gap_seconds = _compute_gap_seconds(test_run, training_run)
        if (
            test_run.source == training_run.source
            and gap_seconds < min_gap_seconds - ROUNDING_TOLERANCE
        ):
            raise InputError(
                f"The test volumes of {test_run.name} are within {max(gap_seconds, 0):g} s of "
                f"volumes used in training or alignment. Keep {MIN_GAP_SECONDS:g} s between them, "
                "because responses and noise are autocorrelated."
            )


def exclude_training_video(
    training_runs: Sequence[Run], test_runs: Sequence[Run]
) -> tuple[list[Run], list[str]]:
    """Return `test_runs` without the responses to video that `training_runs` show too, and notes.

    Raises `SharedVideoError` if that is `MAX_SHARED_FRACTION` or more of a test run's video.
    """
    copies = _list_identical_intervals(training_runs) + find_copies(test_runs, training_runs)
    runs, notes = _exclude_copies(test_runs, copies)
    known_videos = locate_fingerprints([*training_runs, *test_runs]).keys()
    unknown_videos = {i.video for run in (*training_runs, *test_runs) for i in run.intervals}
    if known_videos and (unknown_videos := unknown_videos - known_videos):
        notes.append(
            f"The files of {', '.join(sorted(unknown_videos)[:5])} are not available, so they "
            "were not checked for copies of training video."
        )
    return runs, notes


def find_shared_spans(
    references: Sequence[Run], runs: Sequence[Run]
) -> list[list[tuple[float, float]]]:
    """Return, for each of `runs`, the (start, stop) in run time at which it shows video that
    `references` show too."""
    copies = _list_identical_intervals(references) + find_copies(runs, references)
    return [
        [(span.start, span.stop) for span in spans] for spans, _ in _iter_overlaps(runs, copies)
    ]


def _list_identical_intervals(runs: Sequence[Run]) -> list[VideoCopy]:
    intervals = merge_intervals(interval for run in runs for interval in run.intervals)
    return [VideoCopy(interval, interval.video, 0.0) for interval in intervals]


def _exclude_copies(
    runs: Sequence[Run], copies: Sequence[VideoCopy]
) -> tuple[list[Run], list[str]]:
    remaining_runs, notes = [], []
    for run, (spans, overlaps) in zip(runs, _iter_overlaps(runs, copies), strict=True):
        if spans:
            longest = max(overlaps, key=lambda copy: copy.interval.stop - copy.interval.start)
            run, note = _exclude_spans(run, spans, longest)
            notes.append(note)
        remaining_runs.append(run)
    return remaining_runs, notes


def _iter_overlaps(
    runs: Sequence[Run], copies: Sequence[VideoCopy]
) -> Iterator[tuple[list[VideoInterval], list[VideoCopy]]]:
    """Yield the parts of `copies` that each run shows: merged in run time, and in video time."""
    copies_by_video = defaultdict(list)
    for copy in copies:
        copies_by_video[copy.interval.video].append(copy)
    for run in runs:
        spans, overlaps = [], []
        for onset, shown in run.presentations:
            for copy in copies_by_video[shown.video]:
                start = max(shown.start, copy.interval.start)
                stop = min(shown.stop, copy.interval.stop)
                if stop - start > EVENT_LOG_TOLERANCE_SECONDS:
                    shift = onset - shown.start
                    spans.append(VideoInterval(run.name, start + shift, stop + shift))
                    overlaps.append(replace(copy, interval=VideoInterval(shown.video, start, stop)))
        yield merge_intervals(spans), overlaps


def _exclude_spans(run: Run, spans: Sequence[VideoInterval], example: VideoCopy) -> tuple[Run, str]:
    """Exclude the responses to `spans`, which are in run time. Return the run and a note."""
    shared_seconds, total_seconds = (
        sum(interval.stop - interval.start for interval in part) for part in (spans, run.intervals)
    )
    excluded_spans = tuple((span.start, span.stop + RESPONSE_TAIL_SECONDS) for span in spans)
    run, interval = replace(run, excluded_spans=excluded_spans), example.interval
    is_excluded = run.is_excluded(np.array(run.volume_indices))
    copy_name = "" if interval.video == example.source else f" in the copy {interval.video}"
    copy_name += f" as the shared clip {example.clip_name!r}" * bool(example.clip_name)
    description = (
        f"Training or alignment used seconds {interval.start + example.lag:g} to "
        f"{interval.stop + example.lag:g} of video {example.source}, which recording {run.name} "
        f"shows{copy_name}. In total {shared_seconds:.1f} s of its {total_seconds:.1f} s are "
        "shared."
    )
    is_too_short = np.sum(~is_excluded) < MIN_VOLUME_COUNT
    if shared_seconds >= MAX_SHARED_FRACTION * total_seconds - ROUNDING_TOLERANCE or is_too_short:
        raise SharedVideoError(
            f"{description} Accuracy on training stimuli is inflated: evaluate on another video, "
            "or exclude a span from the fit."
        )
    return run, (
        f"{description} Its {is_excluded.sum()} volumes during those seconds and the "
        f"{RESPONSE_TAIL_SECONDS:g} s after them were excluded."
    )


def _compute_gap_seconds(a: Run, b: Run) -> float:
    """Return the time from one span's last volume to the other's first; -1 if they overlap."""
    indices_a, indices_b = a.volume_indices, b.volume_indices
    index_gap = max(indices_a[0] - indices_b[-1], indices_b[0] - indices_a[-1])
    return index_gap * a.tr if index_gap > 0 else -1.0
