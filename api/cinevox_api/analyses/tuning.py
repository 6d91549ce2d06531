"""Job planning and methods text of `tuning` results."""

from collections.abc import Iterator

from cinevox_api.analyses.alignment import resolve_alignment
from cinevox_api.analyses.features import plan_extractions
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.network import get_network_spec
from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.timing.recordings import list_videos
from cinevox_science.tuning.layout import has_unit_positions, resolve_aspect_ratio
from cinevox_science.tuning.selection import (
    check_evaluated_model,
    check_voxel_indices,
    resolve_subject,
)
from cinevox_services.db.absent_recordings import find_owner_id
from cinevox_services.db.models import Video
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.alignment import AlignmentResult
from cinevox_services.schemas.analyses.evaluation import EvaluationResult
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.tuning import TuningParameters, TuningRequest, TuningResult
from cinevox_services.schemas.enums import JobKind


def plan_tuning(inputs: InputResolver, request: TuningRequest) -> JobSpec:
    model, evaluated_subject = inputs.get_result(ModelResult, request.model), None
    alignment = request.alignment
    if request.evaluation:
        evaluation = inputs.get_result(EvaluationResult, request.evaluation)
        check_evaluated_model(model.id, evaluation.summary.model)
        evaluated_subject = evaluation.summary.subject
        alignment = alignment or evaluation.parameters.alignment
    subject = resolve_subject(request.subject, evaluated_subject, model.summary.subject)
    alignment = resolve_alignment(inputs, model, {subject} if subject else set(), alignment)
    geometry = model.geometry
    if alignment and subject:
        geometry = inputs.get_result(AlignmentResult, alignment).details.subjects[subject].geometry
    elif alignment and request.atlas:
        raise RequestError("The common space has no regions, so `atlas` requires `subject`.")
    assert geometry is not None
    voxel_count = geometry["space"]["voxels"]
    check_voxel_indices(request.voxels, voxel_count)

    spaces, training_videos = model.parameters.spaces.values(), _get_training_videos(inputs, model)
    video_ids, aspect_ratio = sorted(set(request.videos or ())), None
    if any(has_unit_positions(get_network_spec(inputs, space.network)) for space in spaces):
        frame_sizes = [(video.width, video.height) for video in training_videos]
        aspect_ratio = request.aspect_ratio or resolve_aspect_ratio(frame_sizes)
    uploaded_spaces = [space for space in spaces if space.uploaded]
    training_ids = sorted({video.id for video in training_videos} - set(video_ids))
    parameters = TuningParameters.from_attributes(
        request,
        subject=subject,
        alignment=alignment,
        voxels=request.voxels and sorted(set(request.voxels)),
        videos=video_ids or None,
        aspect_ratio=aspect_ratio,
        groups=inputs.resolve_groups(request, [geometry["space"]]),
        has_training_features=bool(training_videos),
    )
    return JobSpec(
        JobKind.TUNING,
        f"Estimating the tuning of {subject or 'the common space'}",
        parameters.model_dump(),
        1 + len(request.voxels or range(voxel_count)) / (1e3 if aspect_ratio else 2e4),
        [model.id, request.evaluation, request.atlas, alignment, *video_ids],
        plan_extractions(inputs, spaces, video_ids)
        + plan_extractions(inputs, uploaded_spaces, training_ids),
    )


def _get_training_videos(inputs: InputResolver, model: ModelResult) -> list[Video]:
    """An imported model has none."""
    spans = [*model.parameters.recordings, *(model.parameters.pool or ())]
    if find_owner_id(spans[0].recording):
        return []
    return inputs.get_videos(list_videos(inputs.get_recordings(spans)))


def describe_methods(_: InputResolver, result: TuningResult) -> Iterator[str]:
    parameters, summary, sizes = result.parameters, result.summary, result.details.sizes
    accuracy = "held-out" if parameters.evaluation else "cross-validated"
    selection = "q < 0.01" if summary.min_r is None else f"r > {summary.min_r:g}"
    yield f"Tuning was derived from the weights of the voxels with {accuracy} {selection}."
    if summary.aspect_ratio:
        yield (
            "Receptive fields were isotropic Gaussians that pool each channel of the features over "
            f"space, with standard deviations of {min(sizes):g} to {max(sizes):g} frame heights. "
            "Center and size were posterior medians under the marginal likelihood of the ridge "
            "weights, with random channel weights. They were omitted where a uniform weighting of "
            "the frame was more probable, or the posterior was nearly as wide as the prior."
        )
    if len(summary.layers) > 1:
        yield (
            "A feature space's fraction was the covariance of its part with the predicted response "
            "before the hemodynamic delay, divided by that response's variance. It was divided "
            "among the space's layers in proportion to their covariances with the space's part."
        )
    if "column_weights" in result.arrays:
        yield (
            "Weights were projected back to the columns of the user-supplied features, as the "
            "sustained response in z units per unit of each column."
        )
    if "clip_video" in result.arrays:
        source = "the selected videos" if parameters.videos else "the training video"
        yield (
            f"Clips of {parameters.clip_seconds:g} s from {source} were ranked by their mean "
            "predicted response before the hemodynamic delay."
        )


HANDLER = AnalysisHandler(TuningResult, plan_tuning, describe_methods)
