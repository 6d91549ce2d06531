"""Job planning, methods text and figures of `model` results."""

from collections.abc import Iterator, Sequence
from typing import Any

from cinevox_api.analyses.alignment import get_aligned_recordings
from cinevox_api.analyses.basis import plan_basis
from cinevox_api.analyses.features import resolve_network_options
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.model_methods import describe_methods
from cinevox_api.analyses.resolver import InputResolver, estimate_voxel_cost, list_spans
from cinevox_science.analyses.pooling import check_pool, check_ridge
from cinevox_science.analyses.validation import check_training_recordings
from cinevox_science.features.spec import SMOOTHING_TIME_CONSTANTS
from cinevox_science.timing.recordings import RecordingInfo, list_videos
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.model import ModelParameters, ModelRequest, ModelResult
from cinevox_services.schemas.enums import JobKind


def plan_model(inputs: InputResolver, request: ModelRequest) -> JobSpec:
    recordings, pool = resolve_training(inputs, request)
    parameters = ModelParameters.from_attributes(
        request, **resolve_spaces(inputs, request, recordings, pool)
    )
    bases = [
        plan_basis(inputs, request, recordings + pool, *key)
        for key in parameters.reductions.values()
    ]
    subject = "the common space" if request.alignment else recordings[0].subject
    return JobSpec(
        JobKind.MODEL,
        f"Fitting the voxels of {subject}",
        parameters.model_dump(),
        estimate_fit_cost(parameters, recordings + pool),
        [
            *(recording.run.name for recording in recordings + pool),
            *(space.network for space in parameters.spaces.values()),
            request.alignment,
        ],
        bases,
    )


def resolve_training(
    inputs: InputResolver, request: ModelRequest
) -> tuple[list[RecordingInfo], list[RecordingInfo]]:
    """Return the validated `recordings` and `pool` of `request`."""
    recordings, pool = (inputs.get_recordings(s or ()) for s in (request.recordings, request.pool))
    aligned = get_aligned_recordings(inputs, request.alignment)
    check_training_recordings(recordings, aligned)
    check_pool(recordings, pool, aligned)
    check_ridge(request.ridge, bool(pool))
    return recordings, pool


def resolve_spaces(
    inputs: InputResolver,
    request: ModelRequest,
    recordings: Sequence[RecordingInfo],
    pool: Sequence[RecordingInfo],
) -> dict[str, Any]:
    """Return the fields in which `ModelParameters` differ from `request`."""
    video_ids = list_videos([*recordings, *pool])
    spaces = {
        label: resolve_network_options(inputs, options, video_ids=video_ids)
        for label, options in request.network_options.items()
    }
    if len({space.model_dump_json() for space in spaces.values()}) < len(spaces):
        raise RequestError(
            f"Two of the `features` {list(spaces)} have the same network and options."
        )
    first, *others = spaces.values()
    spans, pool_spans = (
        sorted(list_spans(part), key=lambda span: (span.recording, span.start))
        for part in (recordings, pool)
    )
    return {
        **({"features": spaces} if others else {**dict(first), "features": None}),
        "recordings": spans,
        "pool": pool_spans or None,
    }


def estimate_fit_cost(parameters: ModelParameters, recordings: Sequence[RecordingInfo]) -> float:
    """Estimate the seconds that a fit to `recordings`, including the pool's, takes."""
    smoothing_count = len(SMOOTHING_TIME_CONSTANTS) if parameters.smoothing else 1
    return estimate_voxel_cost(recordings) * len(parameters.reductions) * smoothing_count


def describe_model(inputs: InputResolver, result: ModelResult) -> Iterator[str]:
    yield from describe_methods(inputs, result)
    if imported := result.details.imported:
        for label in imported.unscaled_labels if result.parameters.scaling == "layer" else ():
            name = result.parameters.spaces[label].network
            yield f"In this fit, the columns of {name} were instead scaled by one common factor."
        yield f"The fitted model was imported from a file (SHA-256 {imported.sha256[:12]})."


HANDLER = AnalysisHandler(ModelResult, plan_model, describe_model)
