"""Worker task of `maps` jobs."""

from cinevox_science.analyses.comparison import Comparison
from cinevox_science.analyses.gates import GateMemory
from cinevox_science.analyses.likelihood_maps import TrainingFeatures
from cinevox_science.analyses.maps import PROPERTY_NAMES, compute_maps
from cinevox_science.errors import InputError
from cinevox_science.features.memory_bank import BANK_TIME_CONSTANTS, VGG16_MEMORY
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.maps.contributions import CONTRIBUTION_THRESHOLD
from cinevox_science.maps.fixed_memory import FixedMemory
from cinevox_science.maps.likelihood.hypotheses import FIXED_TIME_CONSTANTS, TIME_CONSTANTS
from cinevox_science.maps.memory import WINDOW_FRACTION, UnitMemory
from cinevox_services.schemas.analyses.comparison import ComparisonResult
from cinevox_services.schemas.analyses.features import FeaturesResult
from cinevox_services.schemas.analyses.gates import GatesResult
from cinevox_services.schemas.analyses.maps import (
    AccumulationCurves,
    MapsDetails,
    MapsParameters,
    MapsSummary,
)
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.evaluations import (
    get_evaluation,
    load_evaluated_parameters,
    load_evaluation,
)
from cinevox_workers.repositories.features import load_feature_set
from cinevox_workers.repositories.inputs import load_atlas, load_space
from cinevox_workers.repositories.likelihoods import store_likelihoods
from cinevox_workers.repositories.models import load_model, open_arrays


def run_task(context: TaskContext) -> TaskOutput:
    parameters = MapsParameters.parse_stored(context.parameters)
    evaluation = get_evaluation(context, parameters.evaluation)
    fit, model = load_evaluated_parameters(context, evaluation.id), None
    if evaluation.summary.model:
        stored_model = context.get_result(ModelResult, evaluation.summary.model)
        model = load_model(context, stored_model, has_responses=parameters.uses_likelihood)
    space, features = fit.spaces[""], None
    network = context.get_result(NetworkResult, space.network)
    if parameters.uses_likelihood:
        if not context.list_dependencies(FeaturesResult):
            raise InputError("This job predates the likelihood method; send the request again.")
        own = load_feature_set(context, space)
        feedforward = parameters.feedforward and load_feature_set(context, parameters.feedforward)
        features = TrainingFeatures(own, feedforward or own, fit.hemodynamics == "none")
    is_fixed = network.summary.architecture == VGG16_MEMORY.architecture
    memory: GateMemory | FixedMemory | None = None
    if parameters.horizon:
        memory = FixedMemory(parameters.horizon) if is_fixed else _load_gate_memory(context)
    maps = compute_maps(
        model,
        load_evaluation(context, evaluation, has_responses=parameters.uses_likelihood),
        {layer: level for level, layer in enumerate(network.summary.layers, 1)},
        method=parameters.method,
        features=features,
        is_scaled=fit.scaling == "layer",
        q=parameters.q,
        min_r=parameters.min_r,
        memory=memory,
        timescale=parameters.timescale,
        comparison=_load_comparison(context, parameters.comparison)
        if parameters.comparison
        else None,
        atlas=load_atlas(context, parameters.atlas),
        groups=parameters.groups,
        alignment=load_alignment(context, evaluation.parameters.alignment),
        progress=context.start_stage("mapping voxels"),
    )
    statistics = {name: maps.statistics.get(name) for name in PROPERTY_NAMES}
    curves = AccumulationCurves(curves=maps.curves, rate=GATE_FRAME_RATE, fraction=WINDOW_FRACTION)
    fixed_taus = FIXED_TIME_CONSTANTS if parameters.method == "likelihood" else BANK_TIME_CONSTANTS
    details = MapsDetails(
        fixed_time_constants=fixed_taus if is_fixed else None,
        likelihoods=store_likelihoods(context, maps.likelihoods),
        curves=curves if maps.horizon else None,
        contribution_threshold=CONTRIBUTION_THRESHOLD,
        time_constants=TIME_CONSTANTS,
    )
    summary = MapsSummary.from_attributes(maps, evaluation=evaluation.id, **statistics)
    return TaskOutput(f"Maps of {maps.subject}, {network.title}", summary, maps, details)


def _load_gate_memory(context: TaskContext) -> GateMemory:
    (gates,) = context.list_dependencies(GatesResult)
    accumulation, exponent = (
        {layer: context.open_array(manifest) for layer, manifest in manifests.items()}
        for manifests in (gates.details.accumulation, gates.details.exponent)
    )
    return GateMemory(units=UnitMemory(accumulation, exponent), **dict(gates.summary))


def _load_comparison(context: TaskContext, id: str) -> Comparison:
    result = context.get_result(ComparisonResult, id)
    space, ids = load_space(context, result.geometry), result.parameters.a + result.parameters.b
    arrays = open_arrays(context, result, ["delta_z"])
    return Comparison(space=space, evaluation_ids=ids, **dict(result.summary), **arrays)
