"""Worker task of `alignment` jobs."""

from cinevox_science.analyses.alignment import Alignment, fit_alignment
from cinevox_services.schemas.analyses.alignment import (
    AlignmentDetails,
    AlignmentParameters,
    AlignmentResult,
    AlignmentSummary,
)
from cinevox_services.schemas.axes import ArrayAxes
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment, store_aligned_subject
from cinevox_workers.repositories.inputs import load_atlas, load_recordings


def run_task(context: TaskContext) -> TaskOutput:
    parameters = AlignmentParameters.parse_stored(context.parameters)
    progress = context.start_stage("aligning")
    training, test = (
        {subject: load_recordings(context, spans) for subject, spans in part.items()}
        for part in (parameters.training_spans, parameters.test_spans)
    )
    atlases = {subject: load_atlas(context, id) for subject, id in parameters.atlases.items()}
    base = load_alignment(context, parameters.base)
    alignment = fit_alignment(
        training,
        test,
        atlases,
        base,
        parameters.detrend,
        progress,
        bool(parameters.test),
        context.staged_objects.create_writer,
    )
    space = alignment.common_space
    if parameters.base:
        details = context.get_result(AlignmentResult, parameters.base).details
        details.root = alignment.space_id
    else:
        anchors = (
            None if space.anchor_positions is None else context.store_array(space.anchor_positions)
        )
        details = AlignmentDetails(root=None, anchors=anchors, subjects={})
    for subject in sorted(atlases):
        spans = parameters.training_spans[subject]
        details.subjects[subject] = store_aligned_subject(context, alignment, subject, spans)
    details.axes = _label_axes(alignment, details)
    transform, suffixes = space.transforms[min(atlases)], alignment.array_suffixes
    summary = AlignmentSummary.from_attributes(
        alignment,
        subjects=list(details.subjects),
        pieces=len(transform.rotations),
        dimensions=transform.dimension_count,
        pull=space.prior_weight,
        array_suffixes=None if all(k == v for k, v in suffixes.items()) else dict(suffixes),
    )
    return TaskOutput(f"Common space of {', '.join(details.subjects)}", summary, alignment, details)


def _label_axes(alignment: Alignment, details: AlignmentDetails) -> dict[str, ArrayAxes]:
    subject_rows = ArrayAxes(rows=list(alignment.array_suffixes))
    axes = dict.fromkeys(("subject_isc_before", "subject_isc_after"), subject_rows)
    for subject, suffix in alignment.array_suffixes.items():
        axes |= {
            f"transform_{suffix}": ArrayAxes(
                columns=["voxel", "dimension", "value"], has_voxels=False
            ),
            f"aligned_training_{suffix}": ArrayAxes(has_voxels=False),
            f"aligned_test_{suffix}": ArrayAxes(has_voxels=False),
            f"isc_after_{suffix}": ArrayAxes(geometry=details.subjects[subject].geometry),
        }
    return {name: axes[name] for name in axes if name in alignment.outputs}
