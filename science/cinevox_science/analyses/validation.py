"""Checks of the analyses' inputs. They load no torch, so the gateway runs them before queueing."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cinevox_science.analyses.pooling import check_pool
from cinevox_science.errors import InputError
from cinevox_science.features.memory_bank import MAX_HORIZON_SECONDS, VGG16_MEMORY
from cinevox_science.formats.atlas import UNKNOWN_HEMISPHERE
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.geometry.matching import check_same_grid
from cinevox_science.geometry.orientation import find_orientation
from cinevox_science.geometry.space import RIGHT, format_space, has_same_voxels
from cinevox_science.timing.holdout import check_distinct, check_held_out, find_shared_spans
from cinevox_science.timing.recordings import (
    RecordingInfo,
    check_recordings,
    check_subject_spaces,
    get_only_subject,
    list_runs,
)
from cinevox_science.timing.repeats import group_repeats
from cinevox_science.timing.runs import merge_intervals

_DEFAULT_HORIZON_SECONDS = 60.0
_MAX_CANDIDATE_COUNT = 10_000
# Maps that are above zero whatever the data.
_UNSIGNED_MAP_PATTERN = re.compile(
    "(level|trw|timescale|ple|hrf_peak|ceiling|best_layer|alpha|p|q)(_low|_high|_censored)?"
    "|time_constant|winning_space|space_weights|pool_weight|size|eccentricity|[xy]_error"
)
# Arrays with one row per feature space.
_FEATURE_ARRAY_NAMES = ("r2_split", "r2_unique", "space_weights")


@dataclass(frozen=True, kw_only=True)
class EvaluationInfo:
    """What an evaluation tested. `model` is an id; `repeat_groups` names the rows of `run_r`."""

    id: str
    model: str
    recordings: Sequence[RecordingInfo] = field(repr=False)
    repeat_groups: Sequence[str] = field(repr=False)

    @property
    def subject(self) -> str:
        return self.recordings[0].subject


def check_atlas_space(atlas: dict[str, Any], spaces: Sequence[dict[str, Any]]) -> None:
    """All arguments are outputs of `Space.to_description`."""
    for space in spaces:
        if atlas["format"] == UNKNOWN_HEMISPHERE and RIGHT in space["vertices"]:
            raise InputError(
                "The atlas covers one hemisphere and does not state which, but the recordings "
                "include the right hemisphere. Give it a file name that starts with `lh.` or `rh.`."
            )
        # An array of labels has no geometry, and follows the order of the voxels.
        is_in_order = atlas["kind"] == "array" and atlas["voxels"] == space["voxels"]
        is_in_order = is_in_order and has_same_voxels(space, spaces[0])
        if not is_in_order and find_orientation(atlas, space) is None:
            raise InputError(
                f"The atlas is in another space: it has {format_space(atlas)}, and the recordings "
                f"have {format_space(space)}. Resample it to theirs."
            )


def check_training_clips(
    train: Sequence[tuple[str, str]], validation: Sequence[tuple[str, str]]
) -> None:
    """Each clip is given as (video, label)."""
    labels = {label for _, label in train}
    if len(labels) < 2:
        raise InputError(f"`train` must have at least two labels; got {sorted(labels)}.")
    if unknown_labels := {label for _, label in validation} - labels:
        raise InputError(f"The `validation` label {min(unknown_labels)!r} is on no training clip.")
    if shared_videos := dict(train).keys() & dict(validation).keys():
        raise InputError(
            f"{min(shared_videos)} is in both `train` and `validation`, which would inflate "
            "`top1`. Remove it from one."
        )


def check_training_recordings(
    recordings: Sequence[RecordingInfo], aligned: Sequence[RecordingInfo]
) -> None:
    """Require one subject, or subjects of the alignment that was fitted on `aligned`."""
    check_recordings(recordings)
    if aligned:
        check_subject_spaces(recordings, aligned)
    else:
        get_only_subject(recordings, "Fit each alone, or give an `alignment`.")


def check_test_recordings(
    test: Sequence[RecordingInfo],
    training: Sequence[RecordingInfo],
    aligned: Sequence[RecordingInfo],
) -> None:
    """Require that `test` has a model's voxels, and is held out from its fit and alignment."""
    check_subject_spaces(test, aligned or training)
    check_held_out(list_runs([*training, *aligned]), list_runs(test))


def check_cross_validation(
    recordings: Sequence[RecordingInfo],
    pool: Sequence[RecordingInfo],
    aligned: Sequence[RecordingInfo],
    space_count: int,
    unique_variance: bool,
) -> None:
    """Require one subject, whose `recordings` are all held out from the alignment on `aligned`."""
    check_recordings(recordings)
    get_only_subject(recordings, "Cross-validate each alone, with the others in `pool`.")
    check_training_recordings(recordings, aligned)
    check_pool(recordings, pool, aligned)
    if unique_variance and space_count < 2:
        raise InputError(f"`unique_variance` requires several `features`; got {space_count}.")
    if aligned:
        runs = list_runs(recordings)
        for run, spans in zip(runs, find_shared_spans(list_runs(aligned), runs), strict=True):
            if spans:
                raise InputError(
                    f"`alignment` was fitted on video that recording {run.name} shows from "
                    f"{spans[0][0]:g} to {spans[0][1]:g} s. Every recording is test data in some "
                    "fold, so align on other videos, or exclude that span."
                )
        check_held_out(list_runs(aligned), runs)


def count_repeated_seconds(recordings: Sequence[RecordingInfo]) -> float:
    """Return the seconds of video that `recordings` show again, other than in repeats."""
    groups = group_repeats(list_runs(recordings))
    intervals = [interval for group in groups for interval in group.repeats[0].run.intervals]
    total_seconds, distinct_seconds = (
        sum(i.stop - i.start for i in part) for part in (intervals, merge_intervals(intervals))
    )
    return total_seconds - distinct_seconds


def check_decoding(recordings: Sequence[RecordingInfo], window: int) -> None:
    """`window` is the number of volumes that are matched together."""
    volume_counts = [len(group.times) for group in group_repeats(list_runs(recordings))]
    _check_candidates(volume_counts, count_repeated_seconds(recordings), window)


def check_fold_decoding(
    runs: Sequence[Mapping[str, Any]], repeated_seconds: float, window: int
) -> None:
    """`runs` and `repeated_seconds` are those of a cross-validation."""
    _check_candidates([run["volumes"] for run in runs], repeated_seconds, window)


def _check_candidates(volume_counts: Sequence[int], repeated_seconds: float, window: int) -> None:
    if repeated_seconds > 1:
        raise InputError(
            f"{repeated_seconds:g} s of video are shown more than once in runs that are not "
            "repeats, so a response would match several candidates. Use spans to exclude them."
        )
    candidate_count = sum(max(0, count - window + 1) for count in volume_counts)
    if window < 1 or not 2 <= candidate_count <= _MAX_CANDIDATE_COUNT:
        raise InputError(
            f"With a `window` of {window} the recordings give {candidate_count:,} candidates; "
            f"decoding takes from 2 to {_MAX_CANDIDATE_COUNT:,}."
        )


def check_comparison(a: Sequence[EvaluationInfo], b: Sequence[EvaluationInfo]) -> None:
    if not 0 < len(a) == len(b):
        raise InputError(f"`a` lists {len(a)} evaluations and `b` {len(b)}; they must pair up.")
    for first, second in zip(a, b, strict=True):
        if first.subject != second.subject:
            raise InputError(
                f"{first.id} is of {first.subject!r} but {second.id} of {second.subject!r}. "
                "List `a` and `b` in the same order of subjects."
            )
        if set(first.repeat_groups) != set(second.repeat_groups):
            raise InputError(
                f"{first.id} and {second.id} do not pair up: one tested "
                f"{', '.join(first.repeat_groups[:3])}, the other "
                f"{', '.join(second.repeat_groups[:3])}. Evaluate both on the same recordings."
            )
        if first.model == second.model:
            raise InputError(f"{first.id} and {second.id} evaluate the same model, {first.model}.")
    for subject in {evaluation.subject for evaluation in a}:
        check_distinct([r.run for e in a if e.subject == subject for r in e.recordings])
    check_same_grid({e.id: e.recordings[0].space_description for e in a})


def check_compared(evaluation_id: str, compared_ids: Collection[str]) -> None:
    if evaluation_id not in compared_ids:
        raise InputError(f"`comparison` does not include {evaluation_id}.")


def check_group_member(
    name: str, subject: str | None, shapes: Mapping[str, Sequence[int]], array: str
) -> None:
    """`shapes` are those of the arrays of the result `name`."""
    maps = [key for key in shapes if len(shapes[key]) == 1 or key in _FEATURE_ARRAY_NAMES]
    if not subject:
        raise InputError(f"{name} contains no maps of a single subject.")
    if array not in maps:
        raise InputError(f"{name} has no map {array!r}; it has {', '.join(maps)}.")
    if array == "polar_angle":
        raise InputError("`polar_angle` is cyclic, so it has no mean. Summarize `x` and `y`.")


def find_feature_row(
    name: str, labels: Sequence[str] | None, array: str, feature: str | None
) -> int | None:
    """Return the index of `feature` among the `labels` of the result `name`, or None if `array`
    is a single map."""
    if array not in _FEATURE_ARRAY_NAMES:
        if feature is not None:
            raise InputError(
                f"`feature` requires an `array` of {_FEATURE_ARRAY_NAMES}; got {array!r}."
            )
        return None
    if feature is None or labels is None or feature not in labels:
        raise InputError(
            f"{array!r} of {name} has one row per feature space, so `feature` must be one of "
            f"{labels}; got {feature!r}."
        )
    return labels.index(feature)


def check_group(subjects: Sequence[str], horizons: Collection[float | None], array: str) -> None:
    """`subjects` and `horizons`, in seconds, have one entry per result."""
    if len(subjects) < 2:
        raise InputError(f"`results` must list at least two subjects; got {list(subjects)}.")
    subject, count = Counter(subjects).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} of `results` are of {subject!r}; give one for each subject.")
    if array.startswith("trw") and len(set(horizons)) > 1:
        raise InputError(f"The windows were censored at different horizons, {list(horizons)} s.")


def check_group_methods(likelihood_flags: Sequence[bool], array: str) -> None:
    """`likelihood_flags` is whether each result estimated `array` by likelihood."""
    if any(likelihood_flags) and not all(likelihood_flags):
        raise InputError(
            f"Only {sum(likelihood_flags)} of the {len(likelihood_flags)} `results` estimated "
            f"{array!r} by likelihood. Map all subjects with one `method`."
        )


def is_tested_against_zero(array: str) -> bool:
    return not _UNSIGNED_MAP_PATTERN.fullmatch(array)


def check_mapped_model(is_per_layer: bool, space_count: int, lacks_weights: bool = False) -> None:
    if lacks_weights:
        raise InputError(
            "method='weights' requires the evaluation of a model; a cross-validation keeps no "
            "weights. Use method='likelihood'."
        )
    if is_per_layer:
        raise InputError(
            "In a `per_layer` model each voxel has one layer: its map is `best_layer`."
        )
    if space_count > 1:
        raise InputError(f"Maps require a model of one feature space; this one has {space_count}.")


def select_mapped_recordings(
    training: Sequence[RecordingInfo], test: Sequence[RecordingInfo]
) -> Sequence[RecordingInfo]:
    """Return the recordings that likelihood maps use: those of the `test` subject in `training`,
    or else `test`. Other subjects' never enter, so that maps are independent across subjects."""
    return [recording for recording in training if recording.subject == test[0].subject] or test


def check_voxel_selection(q: float | None, min_r: float | None, min_q: float, max_r: float) -> None:
    """`q` or `min_r` selects voxels of an evaluation whose extremes are `min_q` and `max_r`."""
    if q is not None and min_r is not None:
        raise InputError(f"Select voxels by `q` or by `min_r`, not both; got {q=}, {min_r=}.")
    if q is not None and not min_q < q:
        raise InputError(
            f"There is nothing to map: no voxel is significant at q < {q:g} (the smallest q is "
            f"{min_q:.3g}). Test on more data, or select voxels with `min_r` (the largest r is "
            f"{max_r:.2f})."
        )
    if min_r is not None and not max_r > min_r:
        raise InputError(
            f"There is nothing to map: no voxel has r above {min_r:g} (the largest is {max_r:.2f})."
        )


def resolve_fixed_horizon(horizon: float | None) -> float:
    """Return the horizon of `vgg16-memory` in seconds, which does not depend on the videos."""
    if horizon and horizon > MAX_HORIZON_SECONDS:
        raise InputError(
            f"`horizon` is {horizon:g} s, but {VGG16_MEMORY.name} resolves windows of at most "
            f"{MAX_HORIZON_SECONDS:g} s."
        )
    return resolve_horizon(horizon or MAX_HORIZON_SECONDS, [("", math.inf)])


def resolve_horizon(horizon: float | None, videos: Sequence[tuple[str, float]]) -> float:
    """Round `horizon` down to whole frames. `videos` are (name, duration); times are seconds."""
    name, duration = min(videos, key=lambda entry: entry[1])
    if horizon and horizon > duration:
        raise InputError(
            f"`horizon` is {horizon:g} s, but the test video {name} lasts only {duration:g} s."
        )
    seconds = horizon or min(_DEFAULT_HORIZON_SECONDS, duration / 2)
    return max(1, math.floor(seconds * GATE_FRAME_RATE + 0.01)) / GATE_FRAME_RATE
