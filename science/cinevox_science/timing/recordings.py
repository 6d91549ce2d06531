"""Recordings, and the checks on them that the gateway and the library share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cinevox_science.arrays import Matrix
from cinevox_science.errors import InputError
from cinevox_science.geometry.space import Space, format_space, has_same_voxels
from cinevox_science.timing.holdout import check_distinct, check_held_out, exclude_training_video
from cinevox_science.timing.matching import check_matched_runs, hold_out_last_quarter
from cinevox_science.timing.runs import ROUNDING_TOLERANCE, Run, check_span, merge_intervals

MIN_TRAINING_SECONDS = 10


@dataclass(frozen=True, eq=False)
class RecordingInfo:
    """A recording without its values. `space_description` is from `Space.to_description`."""

    run: Run
    subject: str
    space_description: dict[str, Any] = field(repr=False)

    def select_span(self, start: float = 0.0, stop: float | None = None) -> Self:
        """Restrict the recording to `start` until `stop`, in seconds from its first volume."""
        if not 0 <= start < (math.inf if stop is None else stop):
            raise InputError(f"A span requires 0 <= start < stop; got {start=}, {stop=}.")
        return replace(self, run=replace(self.run, start=start, stop=stop))


@dataclass(frozen=True, eq=False)
class Recording(RecordingInfo):
    """One run of one subject. `responses` has shape (volume_count, voxel_count)."""

    responses: Matrix = field(repr=False)
    space: Space = field(repr=False)
    notes: Sequence[str] = ()
    video_digests: Mapping[str, str] = field(default_factory=dict, repr=False)
    video_durations: Mapping[str, float] = field(default_factory=dict, repr=False)


type BySubject[T] = Mapping[str, Sequence[T]]


def list_runs(recordings: Iterable[RecordingInfo]) -> list[Run]:
    return [recording.run for recording in recordings]


def split_recordings(recordings: Sequence[Recording]) -> tuple[list[Run], list[Matrix]]:
    return list_runs(recordings), [recording.responses for recording in recordings]


def list_videos(recordings: Iterable[RecordingInfo]) -> list[str]:
    return sorted({event.video for run in list_runs(recordings) for event in run.events})


def get_only_subject(recordings: Sequence[RecordingInfo], advice: str) -> str:
    subjects = list(dict.fromkeys(recording.subject for recording in recordings))
    if len(subjects) > 1:
        raise InputError(f"`recordings` must be of one subject; got {subjects}. {advice}")
    return subjects[0]


def check_recordings(recordings: Sequence[RecordingInfo], requires_video: bool = True) -> None:
    """Reject spans that are too short or overlap, and a subject with several spaces."""
    if not recordings:
        raise InputError("`recordings` is empty; expected at least one.")
    check_subject_spaces(recordings, recordings)
    for recording in recordings:
        check_span(recording.run, requires_video)
    check_distinct(list_runs(recordings))


def check_subject_spaces(
    recordings: Iterable[RecordingInfo], references: Iterable[RecordingInfo]
) -> None:
    """Require that each recording's subject is in `references`, with the same voxels."""
    spaces = {reference.subject: reference.space_description for reference in references}
    for recording in recordings:
        check_subject(recording.subject, spaces)
        if not has_same_voxels(expected := spaces[recording.subject], recording.space_description):
            raise InputError(
                f"The recordings of {recording.subject!r} are in different spaces: one has "
                f"{format_space(expected)}, and another has "
                f"{format_space(recording.space_description)}."
            )


def check_subject(subject: str, known_subjects: Iterable[str]) -> None:
    if subject not in (subjects := sorted(set(known_subjects))):
        raise InputError(
            f"The model or alignment is of subject {', '.join(map(repr, subjects))}, "
            f"not {subject!r}."
        )


def select_held_out_volumes[T: RecordingInfo](
    training: Sequence[RecordingInfo], test: Sequence[T]
) -> tuple[list[T], list[str]]:
    """Apply `exclude_training_video` to recordings."""
    runs, notes = exclude_training_video(list_runs(training), list_runs(test))
    return [replace(recording, run=run) for recording, run in zip(test, runs, strict=True)], notes


def list_training_rows(
    recordings: Sequence[RecordingInfo], rate: float, max_row_count: float = math.inf
) -> list[tuple[str, int, int]]:
    """List (video, start, stop) of the feature rows, at `rate` per second, that were shown."""
    intervals = merge_intervals(i for run in list_runs(recordings) for i in run.intervals)

    def to_row_index(seconds: float) -> int:
        return math.ceil(seconds * rate - ROUNDING_TOLERANCE)

    rows = [(i.video, to_row_index(i.start), to_row_index(i.stop)) for i in intervals]
    row_count = sum(stop - start for _, start, stop in rows)
    if not MIN_TRAINING_SECONDS * rate <= row_count <= max_row_count:
        raise InputError(
            f"The recordings show {row_count / rate:,g} s of distinct video; a fit takes from "
            f"{MIN_TRAINING_SECONDS} to {max_row_count / rate:,g} s."
        )
    return rows


def split_alignment_recordings[T: RecordingInfo](
    subjects: BySubject[T],
    test: BySubject[T] | None,
    base_subjects: BySubject[T] | None = None,
    base_test: BySubject[T] | None = None,
) -> tuple[BySubject[T], BySubject[T]]:
    """Validate an alignment's inputs, and return its training and test recordings by subject.

    `base_subjects` and `base_test` are the inputs that defined the space that `subjects` join.
    Without any test recordings, the last quarter of the time is held out.
    """
    if test and test.keys() != subjects.keys():
        raise InputError(f"`test` names {sorted(test)}; expected `subjects`, {sorted(subjects)}.")
    if not base_subjects and len(subjects) < 2:
        raise InputError(f"Aligning takes at least two subjects or a `base`; got {list(subjects)}.")
    if test and base_subjects and not base_test:
        raise InputError("`base` held out the last quarter of its time, so omit `test`.")
    training = dict(sorted({**(base_subjects or {}), **subjects}.items()))
    test = dict(sorted({**(base_test or {}), **test}.items())) if test else {}
    for split in filter(None, (training, test)):
        for subject, recordings in split.items():
            check_recordings(recordings, requires_video=False)
            if others := {recording.subject for recording in recordings} - {subject}:
                raise InputError(f"A recording under {subject!r} is of subject {min(others)!r}.")
        check_matched_runs({subject: list_runs(split[subject]) for subject in split})
    runs = {subject: list_runs(recordings) for subject, recordings in training.items()}
    check_distinct([run for subject_runs in runs.values() for run in subject_runs])
    for subject, recordings in test.items():
        check_subject_spaces(recordings, training[subject])
        check_held_out(runs[subject], list_runs(recordings), min_gap_seconds=0)
    if test or base_test:
        return training, test
    by_run = {(r.run.name, r.run.source): r for rs in training.values() for r in rs}
    first, last = (
        {s: [replace(by_run[run.name, run.source], run=run) for run in part[s]] for s in part}
        for part in hold_out_last_quarter(runs)
    )
    return first, last
