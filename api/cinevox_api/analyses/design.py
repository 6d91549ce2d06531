"""Job planning, methods text and figures of `design` results."""

from collections.abc import Iterator

from cinevox_api.analyses.absent_recordings import get_training_timing
from cinevox_api.analyses.alignment import get_aligned_recordings, resolve_alignment
from cinevox_api.analyses.features import plan_extractions
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver, estimate_voxel_cost, list_spans
from cinevox_science.timing.recordings import check_recordings, check_subject_spaces, list_videos
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.design import DesignParameters, DesignRequest, DesignResult
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.enums import JobKind

_LABEL = "Building the design matrix"


def plan_design(inputs: InputResolver, request: DesignRequest) -> JobSpec:
    model = inputs.get_result(ModelResult, request.model)
    fit = model.parameters
    if request.recording is None:
        if request.alignment:
            raise RequestError(f"`alignment` ({request.alignment}) requires a `recording`.")
        if model.details.imported:
            raise RequestError(
                f"{model.id} was imported without its training recordings. Send a `recording`."
            )
        cost = estimate_voxel_cost(inputs.get_recordings([*fit.recordings, *(fit.pool or ())]))
        parameters = DesignParameters.from_attributes(request)
        return JobSpec(JobKind.DESIGN, _LABEL, parameters.model_dump(), cost, [model.id])
    check_recordings(recordings := inputs.get_recordings([request.recording]))
    alignment = resolve_alignment(inputs, model, {recordings[0].subject}, request.alignment)
    aligned = get_aligned_recordings(inputs, alignment)
    check_subject_spaces(recordings, aligned or get_training_timing(inputs, fit.recordings))
    (span,) = list_spans(recordings)
    return JobSpec(
        JobKind.DESIGN,
        _LABEL,
        DesignParameters(model=model.id, alignment=alignment, recording=span).model_dump(),
        estimate_voxel_cost(recordings),
        [model.id, span.recording, alignment],
        plan_extractions(inputs, fit.spaces.values(), list_videos(recordings)),
    )


def describe_methods(_: InputResolver, result: DesignResult) -> Iterator[str]:
    scope = "one run" if result.parameters.recording else "the training runs"
    yield f"The design matrix and the preprocessed responses of {scope} were exported."


HANDLER = AnalysisHandler(DesignResult, plan_design, describe_methods)
