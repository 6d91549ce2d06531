"""Job planning, methods text and figures of `alignment` results."""

from collections.abc import Iterator

from sqlalchemy import select

from cinevox_api.analyses.absent_recordings import get_training_timing
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver, list_spans
from cinevox_api.reporting.formatting import join_words
from cinevox_science.figures import region_bars
from cinevox_science.geometry.space import MAX_ALIGNMENT_VOXEL_COUNT
from cinevox_science.timing.recordings import (
    RecordingInfo,
    check_subject,
    split_alignment_recordings,
)
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.alignment import (
    AlignmentParameters,
    AlignmentResult,
    AlignRequest,
)
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import RegionOptions


def plan_alignment(inputs: InputResolver, request: AlignRequest) -> JobSpec:
    root = None
    if request.base:
        base = inputs.get_result(AlignmentResult, request.base)
        if duplicates := base.details.subjects.keys() & request.subjects.keys():
            raise RequestError(f"{min(duplicates)!r} is already in {base.id}.")
        root = inputs.get_result(AlignmentResult, base.space_id).parameters
    subjects, *others = (
        {subject: inputs.get_recordings(entries) for subject, entries in (part or {}).items()}
        for part in (request.subjects, request.test, *((root.subjects, root.test) if root else ()))
    )
    training, test = split_alignment_recordings(subjects, *others)
    atlas = root.atlas if root and request.atlas is None else request.atlas
    atlases = {
        name: _resolve_atlas(inputs, atlas, name, subjects[name][0].space_description)
        for name in subjects
    }
    parameters = AlignmentParameters.from_attributes(
        request,
        detrend=(root or request).detrend,
        atlases=atlases,
        training_spans={subject: list_spans(training[subject]) for subject in training},
        test_spans={subject: list_spans(test[subject]) for subject in test},
    )
    ids = [
        r.run.name for part in (training, test) for recordings in part.values() for r in recordings
    ]
    input_ids = [*ids, *atlases.values(), request.base]
    return JobSpec(JobKind.ALIGNMENT, "Aligning subjects", parameters.model_dump(), 1.0, input_ids)


def _resolve_atlas(
    inputs: InputResolver, atlas: str | dict[str, str] | None, subject: str, space: Json
) -> str | None:
    if isinstance(atlas, dict) and subject not in atlas:
        raise RequestError(f"`atlas` has none for {subject!r}.")
    atlas_id = atlas[subject] if isinstance(atlas, dict) else atlas
    # The two hemispheres are aligned separately.
    part_count = 1 if space["kind"] in ("array", "parcels") else 2
    if atlas_id is None and space["voxels"] > MAX_ALIGNMENT_VOXEL_COUNT * part_count:
        raise RequestError(
            f"{subject!r} has {space['voxels']:,} voxels, and at most "
            f"{MAX_ALIGNMENT_VOXEL_COUNT:,} can "
            "be aligned together. Send an `atlas`."
        )
    inputs.resolve_groups(RegionOptions(atlas=atlas_id), [space])
    return atlas_id


def get_aligned_recordings(inputs: InputResolver, id: str | None) -> list[RecordingInfo]:
    return (
        get_training_timing(inputs, inputs.get_result(AlignmentResult, id).training_spans)
        if id
        else []
    )


def resolve_alignment(
    inputs: InputResolver, model: ModelResult, subjects: set[str], requested_id: str | None
) -> str | None:
    """Return the alignment that maps a common model to `subjects`; None for a subject's model."""
    if model.parameters.alignment is None:
        for subject in subjects:
            check_subject(subject, model.summary.subjects)
        if requested_id:
            raise RequestError(
                f"{model.id} was not fitted in a common space, so it takes no `alignment`."
            )
        return None
    default = inputs.get_result(AlignmentResult, model.parameters.alignment)
    alignment = inputs.get_result(AlignmentResult, requested_id or default.id)
    if alignment.space_id != default.space_id:
        raise RequestError(
            f"{requested_id} is another space than {default.id}, in which the model was fitted."
        )
    if not (missing_subjects := subjects - alignment.details.subjects.keys()):
        return alignment.id
    rows = inputs.session.scalars(select(Result).filter_by(kind=JobKind.ALIGNMENT))
    candidate_ids = [
        candidate.id
        for candidate in map(AlignmentResult.from_row, rows)
        if candidate.space_id == default.space_id and subjects <= candidate.details.subjects.keys()
    ]
    if requested_id or not candidate_ids:
        raise RequestError(
            f"{min(missing_subjects)!r} is not in {alignment.id}. Add them at /align, with "
            "it as `base`."
        )
    if len(candidate_ids) > 1:
        raise RequestError(
            "The subject is in several alignments of this space: "
            f"{', '.join(candidate_ids)}. Send `alignment`."
        )
    return candidate_ids[0]


def describe_methods(_: InputResolver, result: AlignmentResult) -> Iterator[str]:
    parameters, summary = result.parameters, result.summary
    if parameters.base:
        yield (
            f"The responses of {join_words(parameters.subjects)} were rotated by orthogonal "
            f"Procrustes into an existing space of {summary.dimensions:,} dimensions, toward the "
            "mean of the subjects who defined it."
        )
    else:
        scope = "within each region" if any(parameters.atlases.values()) else "without an atlas"
        yield (
            f"{len(summary.subjects)} subjects were hyperaligned {scope} by iterated orthogonal "
            f"Procrustes, into {summary.dimensions:,} dimensions."
        )
    drift = {None: ", after detrending those that drifted", True: ", after detrending", False: ""}
    yield f"Runs were z-scored{drift[parameters.detrend]}."
    selection = "on the last quarter of the training time of the subjects who defined the space"
    lacks_anatomy = summary.isc_before is None and summary.isc_after is not None
    if summary.pull and not lacks_anatomy:
        yield (
            f"Rotations were pulled toward the anatomical correspondence by adding {summary.pull:g}"
            f" times the identity to the cross-product; that factor was chosen {selection}."
        )
    else:
        yield "Rotations were not pulled toward anatomy."
    if summary.isc_after is not None:
        yield (
            "Intersubject correlation compared each subject with the mean of the others, on "
            "volumes that the alignment did not use."
        )
    if any(name.startswith("isc_after") for name in result.arrays):
        yield (
            "For maps and regions, that mean was rotated back into the subject's own voxels; "
            "before alignment it was taken at the same anatomical position, if there was one."
        )


def plot_regions(_: Backend, result: AlignmentResult) -> bytes:
    return region_bars.plot_isc_by_region(result.regions)


HANDLER = AnalysisHandler(
    AlignmentResult, plan_alignment, describe_methods, {"regions": plot_regions}
)
