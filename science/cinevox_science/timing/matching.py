"""Runs of several subjects that have the same stimulus timing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cinevox_science.errors import InputError
from cinevox_science.timing.repeats import align_repeats, is_repeat
from cinevox_science.timing.runs import MIN_VOLUME_COUNT, Run

MatchedRuns = Mapping[str, Sequence[Run]]
"""Each subject's runs, in matching order."""


def check_matched_runs(subjects: MatchedRuns) -> None:
    """Require that the subjects' runs at each index are repeats of each other."""
    run_counts = {name: len(runs) for name, runs in subjects.items()}
    if len(set(run_counts.values())) > 1:
        raise InputError(f"All subjects must list the same number of recordings; got {run_counts}.")
    for run_number, runs in enumerate(zip(*subjects.values(), strict=True), 1):
        for index, run in enumerate(runs[1:], 1):
            if not is_repeat(runs[:index], run):
                raise InputError(
                    f"Recording {run_number} of each subject must show the same stimulus at the "
                    f"same TR, but {_format_run(runs[0])} and {_format_run(run)}."
                )


def hold_out_last_quarter(subjects: MatchedRuns) -> tuple[MatchedRuns, MatchedRuns]:
    """Return the training spans and the test spans. A run is split only if both parts have at
    least `MIN_VOLUME_COUNT` volumes."""
    matched_runs = zip(*subjects.values(), strict=True)
    groups = [align_repeats(runs, range(len(runs))) for runs in matched_runs]
    volume_count = sum(len(group.times) for group in groups)
    split_index = volume_count * 3 // 4  # Relative to the start of the current group.
    training_runs: dict[str, list[Run]] = {name: [] for name in subjects}
    test_runs: dict[str, list[Run]] = {name: [] for name in subjects}
    for group in groups:
        for name, repeat in zip(subjects, group.repeats, strict=True):
            if split_index < MIN_VOLUME_COUNT:
                test_runs[name].append(repeat.run)
            elif split_index > len(group.times) - MIN_VOLUME_COUNT:
                training_runs[name].append(repeat.run)
            else:
                split_time = float(repeat.volume_positions[split_index] * repeat.run.tr)
                training_runs[name].append(replace(repeat.run, stop=split_time))
                test_runs[name].append(replace(repeat.run, start=split_time))
        split_index -= len(group.times)
    if not all(training_runs.values()) or not all(test_runs.values()):
        raise InputError(
            f"The recordings are too short to hold out a quarter of their {volume_count} volumes: "
            f"both spans require at least {MIN_VOLUME_COUNT}."
        )
    return training_runs, test_runs


def _format_run(run: Run) -> str:
    videos = ", ".join(event.video for event in run.events[:3]) or "no video"
    start, stop = run.volume_indices.start, run.volume_indices.stop
    return f"{run.name} has volumes {start} to {stop} of {run.tr:g} s with {videos}"
