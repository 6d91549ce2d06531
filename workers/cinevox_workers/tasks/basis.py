"""Worker task of `basis` jobs."""

from dataclasses import asdict

from cinevox_science.analyses.basis import reduce_features
from cinevox_science.errors import InputError
from cinevox_services.schemas.analyses.basis import BasisDetails, BasisParameters, BasisSummary
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.features import load_feature_set


def run_task(context: TaskContext) -> TaskOutput:
    parameters = BasisParameters.parse_stored(context.parameters)
    try:
        reduction = reduce_features(
            load_feature_set(context, parameters),
            parameters.training_rows,
            variance=parameters.variance,
            scaling=parameters.scaling,
            layer=parameters.layer,
            sink=context.staged_objects.create_writer(),
            progress=context.start_stage("reducing features"),
        )
    except InputError as error:
        raise InputError(f"{parameters.network}: {error}") from error
    details = BasisDetails.from_attributes(
        reduction,
        layers=[asdict(layer) for layer in reduction.basis.layers],
        mean=context.store_array(reduction.basis.mean),
        components=context.store_array(reduction.basis.components),
        scores=context.store_array(reduction.scores),
    )
    return TaskOutput(
        "Basis", BasisSummary.from_attributes(reduction), reduction, details, arrays={}
    )
