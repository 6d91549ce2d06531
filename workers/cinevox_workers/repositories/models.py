"""Fitted models."""

from collections.abc import Collection, Sequence
from typing import Any

from cinevox_science.analyses.model import FittedModel
from cinevox_science.encoding.hemodynamics import Hemodynamics
from cinevox_science.encoding.mixture import PenaltyMixture
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.memory_bank import VGG16_MEMORY
from cinevox_science.features.spec import PROCESS_MEMORY
from cinevox_services.db.models import Result
from cinevox_services.schemas.analyses.basis import BasisResult
from cinevox_services.schemas.analyses.features import FeaturesResult
from cinevox_services.schemas.analyses.model import ModelParameters, ModelResult, StoredMixture
from cinevox_services.schemas.base import StoredResult
from cinevox_services.schemas.options import ExtractionOptions
from cinevox_workers.context import TaskContext
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.features import load_feature_set, load_reduction
from cinevox_workers.repositories.inputs import load_recording_infos, load_recordings, load_space


def load_model(
    context: TaskContext, result: ModelResult, has_responses: bool = False
) -> FittedModel:
    """Without `has_responses`, and for an imported model, only the timing of the training
    recordings is loaded."""
    parameters, details = result.parameters, result.details
    bases = [context.get_result(BasisResult, id) for id in details.bases]
    _check_extracted_features(context, bases)
    weights = [context.open_array(manifest) for manifest in details.weights]
    arrays = open_arrays(context, result, result.arrays.keys() - {"weights"})
    arrays["weights"] = None if parameters.per_layer else weights[0]
    load_training = (
        load_recordings if has_responses and not details.imported else load_recording_infos
    )
    return FittedModel(
        id=result.id,
        space=load_space(context, result.geometry),
        reductions={
            name: load_reduction(context, basis)
            for name, basis in zip(parameters.reductions, bases, strict=True)
        },
        hemodynamics=Hemodynamics(**dict(details.hemodynamics)),
        detrend=parameters.detrend,
        training=load_training(context, parameters.recordings),
        pool=load_training(context, parameters.pool or ()),
        ridge=parameters.ridge,
        space_labels=parameters.reduction_labels,
        alignment=load_alignment(context, parameters.alignment),
        volumes=result.summary.volumes,
        layer_weights=weights if parameters.per_layer else (),
        time_constants=details.time_constants,
        mixture=_load_mixture(context, details.mixture),
        pool_mixture=_load_mixture(context, details.pool_mixture),
        **arrays,
    )


def check_pretrained_weights(basis: BasisResult, sources: list[str]) -> None:
    if sources != (expected := basis.provenance["pretrained"]):
        raise InputError(
            f"The model was fitted on {basis.parameters.network} with the pretrained weights "
            f"{expected}, but this server's are {sources}."
        )


def _check_extracted_features(context: TaskContext, bases: Sequence[BasisResult]) -> None:
    """Require that the job's features come from the weights that the bases were fitted on."""
    extracted = [
        (ExtractionOptions.from_attributes(features.parameters), features)
        for features in context.list_dependencies(FeaturesResult)
    ]
    for basis in bases:
        options = ExtractionOptions.from_attributes(basis.parameters)
        unit_counts = {layer["name"]: layer["units"] for layer in basis.details.layers}
        for features in (features for other, features in extracted if other == options):
            check_pretrained_weights(basis, features.provenance["pretrained"])
            widths = {layer: features.arrays[layer]["shape"][1] for layer in unit_counts}
            if widths != unit_counts:
                raise InputError(
                    f"The model was fitted on {options.network} with the unit counts "
                    f"{unit_counts}, but this server extracts {widths}."
                )


def store_mixture(context: TaskContext, mixture: PenaltyMixture | None) -> StoredMixture | None:
    if mixture is None:
        return None
    return StoredMixture(
        penalties=context.store_array(mixture.penalties),
        coefficients=context.store_array(mixture.coefficients),
    )


def _load_mixture(context: TaskContext, mixture: StoredMixture | None) -> PenaltyMixture | None:
    if mixture is None:
        return None
    return PenaltyMixture(
        context.open_array(mixture.penalties).load(), context.open_array(mixture.coefficients)
    )


def load_model_features(context: TaskContext, parameters: ModelParameters) -> dict[str, FeatureSet]:
    """Load the job's extracted features, under the names of the model's reductions."""
    features: dict[str, FeatureSet] = {}
    for space in parameters.spaces.values():
        names = [name for name, (options, _) in parameters.reductions.items() if options == space]
        features |= dict.fromkeys(names, load_feature_set(context, space))
    return features


def open_arrays(
    context: TaskContext, result: StoredResult, loaded_names: Collection[str]
) -> dict[str, Any]:
    """Open the arrays of `result`, and load those in `loaded_names` into memory."""
    arrays = {name: context.open_array(manifest) for name, manifest in result.arrays.items()}
    return {name: array.load() if name in loaded_names else array for name, array in arrays.items()}


def format_network_titles(context: TaskContext, parameters: ModelParameters) -> str:
    spaces = parameters.spaces.values()
    return " + ".join(context.get_resource(Result, space.network).title for space in spaces)


def is_recurrent(context: TaskContext, parameters: ModelParameters) -> bool:
    networks = (context.get_resource(Result, s.network) for s in parameters.spaces.values())
    architectures = PROCESS_MEMORY.architecture, VGG16_MEMORY.architecture
    return any(network.summary["architecture"] in architectures for network in networks)
