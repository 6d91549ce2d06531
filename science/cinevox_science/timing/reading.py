"""Reading a run's file, with the checks against its events and confounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cinevox_science.arrays import Array
from cinevox_science.formats.confounds import check_confounds, read_confounds
from cinevox_science.formats.missing_volumes import MissingVolumeDetector
from cinevox_science.formats.recording import ReadOptions, open_recording
from cinevox_science.formats.sidecar import resolve_start_time
from cinevox_science.geometry.space import Space
from cinevox_science.timing.runs import Event, Run, check_run, matches_event_duration

_MAX_LISTED_CONFOUNDS = 8


@dataclass(frozen=True)
class RunFile[T]:
    """`chunks` are consecutive along `axis` of (volume_count, voxel_count). `start_time` is that
    of the first volume, in seconds; it has been subtracted from the onsets of `run`."""

    run: Run
    start_time: float
    space: Space
    variable: str | None
    notes: list[str]
    chunks: list[T]
    axis: int


def read_run_file[T](
    path: Path,
    options: ReadOptions,
    events: Sequence[Event],
    skipped_volume_count: int,
    confounds: tuple[str, Sequence[str] | None] | None,
    store_chunk: Callable[[Array], T],
) -> RunFile[T]:
    """`events` are on the time axis of the sidecar or header. `confounds` is a table's text and
    the columns to use."""
    if events:
        # Only arrays and tables use this, and they have no header.
        run_events = _shift_events(events, options.sidecar.start_time or 0.0)
        options = replace(options, matches_stimulus=partial(matches_event_duration, run_events))
    with open_recording(path, options) as series:
        start_time, notes = resolve_start_time(
            options.sidecar, *series.header_start, series.tr, bool(events)
        )
        run_events = _shift_events(events, start_time)
        run = Run(path.name, series.tr, series.volume_count, run_events, skipped_volume_count)
        notes += series.notes + check_run(run)
        if confounds:
            values, names = read_confounds(*confounds)
            check_confounds(values, series.volume_count)
            run, extra_count = replace(run, confounds=values), len(names) - _MAX_LISTED_CONFOUNDS
            suffix = f" and {extra_count} more" if extra_count > 0 else ""
            listed = ", ".join(names[:_MAX_LISTED_CONFOUNDS])
            notes.append(f"These confounds are regressed out: {listed}{suffix}.")
        chunks, detector = [], MissingVolumeDetector(series.volume_count, series.chunk_axis)
        for chunk in series.iter_chunks():
            chunks.append(store_chunk(chunk))
            detector.add_chunk(chunk)
        notes += detector.check_volumes(run.volume_indices)
    return RunFile(run, start_time, series.space, series.variable, notes, chunks, series.chunk_axis)


def _shift_events(events: Sequence[Event], start_time: float) -> tuple[Event, ...]:
    return tuple(replace(event, onset=event.onset - start_time) for event in events)
