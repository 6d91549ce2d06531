"""Fit a space common to several subjects, or add subjects to one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np

from cinevox_science.alignment import common_space as hyperalignment
from cinevox_science.alignment import voxel_isc
from cinevox_science.alignment.common_space import CommonSpace, SubjectResponses
from cinevox_science.alignment.partition import partition_voxels
from cinevox_science.analyses import alignment_arrays
from cinevox_science.analyses.result import AnalysisResult, find_regions, generate_result_id
from cinevox_science.arrays import Array, Matrix, Sink
from cinevox_science.encoding.preprocessing import iter_alignment_z_scores
from cinevox_science.encoding.smoothing import TemporaryFileSink
from cinevox_science.errors import InputError
from cinevox_science.geometry.matching import list_matching_notes
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import Space, compute_union_space, has_same_grid
from cinevox_science.progress import Progress, ignore_progress
from cinevox_science.statistics.inference import compute_nan_mean
from cinevox_science.timing.holdout import SharedVideoError
from cinevox_science.timing.recordings import (
    BySubject,
    Recording,
    RecordingInfo,
    select_held_out_volumes,
    split_alignment_recordings,
    split_recordings,
)
from cinevox_science.timing.repeats import align_repeats

type Atlases = Atlas | Mapping[str, Atlas | None] | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Alignment(AnalysisResult):
    """Each subject's rotation into a common space.

    Attributes:
        space_id: Equal for alignments that extend the same space.
        spaces: Each subject's voxels.
        training: The recordings that determined the rotations.
        isc_before, isc_after: Held-out inter-subject correlation of the newly aligned subjects.
        base_inputs: The arguments of the `align_subjects` call that defined the space.
        array_suffixes: The part of an array's name that stands for each newly aligned subject.
        outputs: The `arrays`. With S a suffix: `transform_S`, `aligned_training_S` and
            `aligned_test_S`. On one grid, the maps `isc_before`, `isc_after` and `isc_change`, and
            `subject_isc_before` and `subject_isc_after`; otherwise `isc_after_S`.
    """

    space_id: str
    common_space: CommonSpace
    spaces: Mapping[str, Space]
    training: Sequence[RecordingInfo]
    isc_before: float | None = None
    isc_after: float | None = None
    isc_by_subject: dict[str, float] | None = None
    base_inputs: (
        tuple[BySubject[Recording], BySubject[Recording] | None, Atlases, bool | None] | None
    ) = None
    array_suffixes: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, Matrix] = field(default_factory=dict)

    @property
    def arrays(self) -> dict[str, Matrix]:
        return dict(self.outputs)


def align_subjects(
    subjects: BySubject[Recording],
    test: BySubject[Recording] | None = None,
    *,
    atlas: Atlases = None,
    base: Alignment | None = None,
    detrend: bool | None = None,
    progress: Progress = ignore_progress,
) -> Alignment:
    """Hyperalign subjects who watched the same videos.

    Args:
        subjects: Each subject's recordings, in matching order.
        test: Held-out recordings for the ISC. By default the last quarter of the time.
        atlas: One atlas, or one per subject. Regions are aligned separately.
        base: An alignment to join. Its space does not change.
        detrend: Whether to remove drift. By default only runs that drift are detrended.
    """
    inputs = (subjects, test, atlas, detrend)
    base_subjects = base_test = None
    if base:
        if base.base_inputs is None or subjects.keys() & base.spaces.keys():
            raise InputError(
                f"`base` must come from `align_subjects` and lack {list(subjects)}; it has "
                f"{list(base.spaces)}."
            )
        base_subjects, base_test, base_atlas, detrend = inputs = base.base_inputs
        atlas = atlas or base_atlas
    if isinstance(atlas, Mapping) and (missing := subjects.keys() - atlas.keys()):
        raise InputError(f"`atlas` has none for {min(missing)!r}.")
    atlases = {name: atlas[name] if isinstance(atlas, Mapping) else atlas for name in subjects}
    is_test_explicit = bool(test)
    training, test = split_alignment_recordings(subjects, test, base_subjects, base_test)
    alignment = fit_alignment(training, test, atlases, base, detrend, progress, is_test_explicit)
    return replace(alignment, base_inputs=inputs)


def fit_alignment(
    training: BySubject[Recording],
    test: BySubject[Recording],
    atlases: Mapping[str, Atlas | None],
    base: Alignment | None,
    detrend: bool | None,
    progress: Progress,
    is_test_explicit: bool,
    create_sink: Callable[[], Sink] = TemporaryFileSink,
) -> Alignment:
    """Align the subjects that `atlases` names, on the output of `split_alignment_recordings`.
    `is_test_explicit` is False if `test` is the last quarter of the time."""
    test, notes = _select_test_volumes(training, test, is_test_explicit)
    spaces = {name: recordings[0].space for name, recordings in training.items()}
    first, *others = (recordings[0].space_description for recordings in training.values())
    is_same_grid = all(has_same_grid(first, other) for other in others)
    training_scores, test_scores = (_compute_z_scores(part, detrend) for part in (training, test))
    subjects = {
        name: SubjectResponses(
            training_scores[name],
            test_scores.get(name, training_scores[name][:0]),
            partition_voxels(space, find_regions(atlases.get(name), {}, space), is_same_grid),
            space.positions if is_same_grid else None,
        )
        for name, space in spaces.items()
    }
    new_subjects = {name: subjects[name] for name in sorted(atlases)}
    if base:
        references = {name: subjects[name] for name in subjects if name not in atlases}
        common_space = hyperalignment.add_subjects(base.common_space, references, new_subjects)
    else:
        common_space = hyperalignment.fit_common_space(subjects, progress)

    notes += list_matching_notes(list(spaces.values())) if is_same_grid else []
    for name in new_subjects:
        transform = common_space.transforms[name]
        aligned_count = sum(len(rotation.voxel_indices) for rotation in transform.rotations)
        if excluded_count := transform.voxel_count - aligned_count:
            notes.append(
                f"{name}: {excluded_count:,} voxels are not aligned. They are constant or not "
                "finite, outside the atlas, or in a region that another subject lacks."
            )
    suffixes, outputs = alignment_arrays.get_array_suffixes(list(new_subjects)), dict[str, Matrix]()
    for name, subject in new_subjects.items():
        arrays = alignment_arrays.write_subject_arrays(
            subject, common_space.transforms[name], create_sink
        )
        outputs |= {f"{prefix}_{suffixes[name]}": array for prefix, array in arrays.items()}
    alignment = Alignment(
        space_id=base.space_id if base else generate_result_id("alignment"),
        common_space=common_space,
        spaces={**(base.spaces if base else {}), **spaces},
        training=[
            *(base.training if base else ()),
            *(r for n in new_subjects for r in training[n]),
        ],
        notes=notes,
        array_suffixes=suffixes,
        outputs=outputs,
    )
    if not test:
        return alignment
    row_indices = [list(subjects).index(name) for name in new_subjects]
    before = hyperalignment.compute_anatomical_isc(subjects, common_space)
    after = hyperalignment.compute_aligned_isc(subjects, common_space)[row_indices]
    if before is None:
        notes.append("The subjects share no anatomical space, so there is no `isc_before`.")
    return replace(
        _add_voxel_isc(alignment, subjects, atlases, before is not None),
        isc_before=None if before is None else compute_nan_mean(before[row_indices].ravel()),
        isc_after=compute_nan_mean(after.ravel()),
        isc_by_subject=dict(zip(new_subjects, compute_nan_mean(after, 1), strict=True)),
    )


def _add_voxel_isc(
    alignment: Alignment,
    subjects: Mapping[str, SubjectResponses],
    atlases: Mapping[str, Atlas | None],
    has_anatomy: bool,
) -> Alignment:
    """Add the held-out ISC maps and the region table of the newly aligned subjects."""
    suffixes, union = alignment.array_suffixes, None
    spaces = {name: alignment.spaces[name] for name in suffixes}
    after = voxel_isc.compute_aligned_voxel_isc(subjects, alignment.common_space, spaces)
    if has_anatomy:
        before = voxel_isc.compute_anatomical_voxel_isc(subjects, spaces)
        # Both maps cover the same voxels, so that their means are comparable.
        change = {name: after[name] - before[name] for name in spaces}
        before, after = (
            {name: np.where(np.isnan(change[name]), np.nan, maps[name]) for name in spaces}
            for maps in (before, after)
        )
        isc = {"isc_before": before, "isc_after": after, "isc_change": change}
        union = compute_union_space(list(spaces.values()))
        maps = alignment_arrays.build_group_maps(isc, spaces, union)
    else:
        isc, maps = {"isc_after": after}, {f"isc_after_{suffixes[n]}": after[n] for n in spaces}
    regions = {name: find_regions(atlases[name], None, space) for name, space in spaces.items()}
    table = alignment_arrays.build_isc_table(isc, regions)
    return replace(alignment, space=union, regions=table, outputs={**maps, **alignment.outputs})


def _select_test_volumes(
    training: BySubject[Recording], test: BySubject[Recording], is_test_explicit: bool
) -> tuple[BySubject[Recording], list[str]]:
    """Exclude the responses to training video. A default split that shares too much of it is kept,
    with a note, since the rotations do not depend on `test`."""
    all_training, all_test = ([*chain(*part.values())] for part in (training, test))
    try:
        recordings, notes = select_held_out_volumes(all_training, all_test)
    except SharedVideoError:
        if is_test_explicit:
            raise
        return test, [
            "The last quarter of the time repeats earlier video, so `isc_after` is not measured on "
            "held-out video. Give `test` recordings of another video."
        ]
    remaining = iter(recordings)
    return {name: list(islice(remaining, len(test[name]))) for name in test}, notes


def _compute_z_scores(subjects: BySubject[Recording], detrend: bool | None) -> dict[str, Array]:
    """Concatenate each subject's runs, at the times that all subjects have."""
    parts: dict[str, list[Array]] = {name: [] for name in subjects}
    for recordings in zip(*subjects.values(), strict=True):
        runs, responses = split_recordings(recordings)
        z_scores = iter_alignment_z_scores(
            align_repeats(runs, range(len(runs))), responses, detrend
        )
        for subject_parts, run_scores in zip(parts.values(), z_scores, strict=True):
            subject_parts.append(run_scores)
    return {
        name: np.vstack(parts.pop(name)) if len(parts[name]) > 1 else parts[name][0]
        for name in subjects
    }
