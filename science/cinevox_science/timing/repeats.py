"""Grouping of repeated runs, and their alignment in video time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.timing.runs import EVENT_LOG_TOLERANCE_SECONDS, Event, Run

# Runs are repeats if aligning them discards at most this fraction of any run's stimulus.
_MAX_DISCARDED_FRACTION = 0.2
_INTEGER_SHIFT_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class Repeat:
    """One run of a repeat group, at `index` in the list of runs.

    `volume_positions` contains the volume index in `run` of each of the group's times. The indices
    are integers unless onsets differ by a fraction of a volume.
    """

    index: int
    run: Run
    volume_positions: Array


@dataclass(frozen=True, eq=False)
class RepeatGroup:
    """One event sequence and its repeats. `times` are in seconds from the first repeat's start.
    They are `tr` apart, except across a run's `excluded_spans`."""

    events: tuple[Event, ...]
    tr: float
    times: Array
    repeats: tuple[Repeat, ...]

    @property
    def volume_offsets(self) -> Array:
        """The number of volumes from the first of `times` to each."""
        return np.asarray(np.round((self.times - self.times[0]) / self.tr), int)

    @property
    def segment_lengths(self) -> list[int]:
        """The volume count of each gapless part of `times`."""
        starts = np.flatnonzero(np.diff(self.volume_offsets) > 1) + 1
        return [len(segment) for segment in np.split(self.times, starts)]


def group_repeats(runs: Sequence[Run]) -> list[RepeatGroup]:
    """Group one subject's runs by their events, in order of first occurrence."""
    index_groups: list[list[int]] = []
    for run_index, run in enumerate(runs):
        for run_indices in index_groups:
            if is_repeat([runs[index] for index in run_indices], run):
                run_indices.append(run_index)
                break
        else:
            index_groups.append([run_index])
    return [align_repeats(runs, run_indices) for run_indices in index_groups]


def is_repeat(group: Sequence[Run], run: Run) -> bool:
    """Return whether `run` has the TR and the events of the runs in `group`, up to a time shift."""
    reference = group[0]
    if abs(reference.tr - run.tr) > 1e-4 or len(reference.events) != len(run.events):
        return False
    if not run.events:
        return run.volume_indices == reference.volume_indices
    lag = run.events[0].onset - reference.events[0].onset
    for a, b in zip(reference.events, run.events, strict=True):
        timing_errors = (b.onset - lag - a.onset, b.start - a.start, b.duration - a.duration)
        if a.video != b.video or max(map(abs, timing_errors)) > EVENT_LOG_TOLERANCE_SECONDS:
            return False
    starts, stops = np.array([_get_covered_interval(member) for member in (*group, run)]).T
    min_overlap = (1 - _MAX_DISCARDED_FRACTION) * (stops - starts).max()
    return bool(stops.min() - starts.max() >= min_overlap > 0)


def _get_covered_interval(run: Run) -> tuple[float, float]:
    """Return the interval of the events that the used volumes cover, in seconds from the first
    onset."""
    onset, stop = run.events[0].onset, min(run.volume_indices.stop * run.tr, run.events[-1].end)
    return max(0.0, run.volume_indices.start * run.tr - onset), stop - onset


def align_repeats(runs: Sequence[Run], run_indices: Sequence[int]) -> RepeatGroup:
    """Build the group of the times common to the runs at `run_indices`. Runs without events are
    aligned at their first volume."""
    reference, shifts = runs[run_indices[0]], {}
    positions = np.array(reference.volume_indices, np.float64)
    for index in run_indices:
        events, volume_indices = runs[index].events, runs[index].volume_indices
        shift = (events[0].onset - reference.events[0].onset) / reference.tr if events else 0
        is_integer = abs(shift - round(shift)) < _INTEGER_SHIFT_TOLERANCE
        shifts[index] = round(shift) if is_integer else shift
        shifted = positions + shifts[index]
        mask = (shifted >= volume_indices[0]) & (shifted <= volume_indices[-1])
        positions = positions[mask & ~runs[index].is_excluded(shifted)]
    repeats = tuple(Repeat(index, runs[index], positions + shifts[index]) for index in run_indices)
    return RepeatGroup(reference.events, reference.tr, positions * reference.tr, repeats)
