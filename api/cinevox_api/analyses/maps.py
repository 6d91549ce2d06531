"""Job planning, methods text and figures of `maps` results."""

from cinevox_api.analyses.cross_validation import get_evaluated_parameters, get_evaluation
from cinevox_api.analyses.features import plan_extractions, resolve_network_options
from cinevox_api.analyses.gates import plan_gates
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.map_methods import describe_methods
from cinevox_api.analyses.resolver import InputResolver, estimate_voxel_cost
from cinevox_science.analyses.validation import (
    check_compared,
    check_mapped_model,
    check_voxel_selection,
    resolve_fixed_horizon,
    resolve_horizon,
    select_mapped_recordings,
)
from cinevox_science.features.memory_bank import VGG16_MEMORY
from cinevox_science.features.spec import PROCESS_MEMORY, VGG16
from cinevox_science.figures import regions
from cinevox_science.timing.recordings import list_videos
from cinevox_services.backend import Backend
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.comparison import ComparisonResult
from cinevox_services.schemas.analyses.maps import MapsParameters, MapsRequest, MapsResult
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ExtractionOptions, NetworkOptions


def plan_maps(inputs: InputResolver, request: MapsRequest) -> JobSpec:
    evaluation = get_evaluation(inputs, request.evaluation)
    fit, summary = get_evaluated_parameters(inputs, evaluation), evaluation.summary
    lacks_weights = request.method == "weights" and not summary.model
    check_mapped_model(fit.per_layer, len(fit.spaces), lacks_weights)
    check_voxel_selection(request.q, request.min_r, summary.min_q, summary.max_r)
    if request.comparison:
        compared = inputs.get_result(ComparisonResult, request.comparison).parameters
        check_compared(evaluation.id, (*compared.a, *compared.b))
    test, (space,) = inputs.get_recordings(evaluation.parameters.recordings), fit.spaces.values()
    groups = inputs.resolve_groups(request, [test[0].space_description])
    parameters = MapsParameters.from_attributes(request, groups=groups)
    dependencies, cost = [], 1.0
    if request.method == "weights":
        model = inputs.get_result(ModelResult, summary.model)
        cost += summary.significant * model.summary.components / 3e5
    network = inputs.get_result(NetworkResult, space.network).summary
    architecture = network.architecture
    if is_recurrent := architecture == PROCESS_MEMORY.architecture:
        videos = inputs.get_videos(list_videos(test))
        parameters.horizon = resolve_horizon(
            request.horizon, [(v.name, v.duration) for v in videos]
        )
        dependencies.append(plan_gates(inputs, space, videos, parameters.horizon))
    elif architecture == VGG16_MEMORY.architecture:
        parameters.horizon = resolve_fixed_horizon(request.horizon)
    elif request.horizon:
        raise RequestError(
            f"`horizon` is for temporal receptive windows, and {space.network} has no gates."
        )
    if parameters.uses_likelihood:
        has_vgg16_units = architecture in (VGG16.architecture, VGG16_MEMORY.architecture)
        needs_vgg16 = request.timescale and network.modality == "picture" and not has_vgg16_units
        if is_recurrent or needs_vgg16:
            parameters.feedforward = _resolve_feedforward(inputs, space, is_recurrent)
        training = select_mapped_recordings(inputs.get_recordings(fit.recordings), test)
        spaces = [space, parameters.feedforward]
        dependencies += plan_extractions(inputs, filter(None, spaces), list_videos(training))
        cost += 6 * estimate_voxel_cost(training)
    label, input_ids = (
        f"Mapping {summary.subject}",
        [evaluation.id, request.comparison, request.atlas],
    )
    return JobSpec(JobKind.MAPS, label, parameters.model_dump(), cost, input_ids, dependencies)


def _resolve_feedforward(
    inputs: InputResolver, space: ExtractionOptions, is_recurrent: bool
) -> ExtractionOptions:
    """Return VGG16's options: those of the recurrent network, or else the nearest to `space`."""
    options = NetworkOptions.from_attributes(space, network=VGG16.name)
    if not is_recurrent:
        size = space.frame_size if space.frame_size in VGG16.frame_sizes else None
        options = NetworkOptions(network=VGG16.name, frame_size=size, precision=space.precision)
    return resolve_network_options(inputs, options, space.features_version)


def plot_accumulation(_: Backend, result: MapsResult) -> bytes:
    assert result.details.curves is not None
    return regions.plot_accumulation_curves(*dict(result.details.curves).values())


HANDLER = AnalysisHandler(
    MapsResult,
    plan_maps,
    describe_methods,
    {
        "regions": lambda _, result: regions.plot_maps_by_region(result.regions),
        "accumulation": plot_accumulation,
    },
)
