"""Worker task of `comparison` jobs."""

from cinevox_science.analyses.comparison import compare_models
from cinevox_services.schemas.analyses.comparison import ComparisonParameters, ComparisonSummary
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.evaluations import (
    format_evaluated_networks,
    get_evaluation,
    load_evaluated_parameters,
    load_evaluation,
)
from cinevox_workers.repositories.inputs import load_atlas
from cinevox_workers.repositories.models import is_recurrent

_UNCONTROLLED_NOTE = (
    "A recurrent network also leads in voxels whose HRF is merely slower than the model's. To test "
    "for memory, compare it with the feedforward model fitted with `smoothing`."
)


def run_task(context: TaskContext) -> TaskOutput:
    parameters = ComparisonParameters.parse_stored(context.parameters)
    a, b = (
        [
            load_evaluation(context, get_evaluation(context, id), ["run_r", "pool_weight"])
            for id in ids
        ]
        for ids in (parameters.a, parameters.b)
    )
    comparison = compare_models(
        a, b, atlas=load_atlas(context, parameters.atlas), groups=parameters.groups
    )
    models = [load_evaluated_parameters(context, side[0].id) for side in (a, b)]
    controls = [model for model in models if not is_recurrent(context, model)]
    if len(controls) == 1 and not (controls[0].smoothing or controls[0].delays):
        comparison.notes.append(_UNCONTROLLED_NOTE)
    networks = (format_evaluated_networks(context, side[0].id) for side in (a, b))
    subjects = comparison.subject or f"{comparison.subjects} subjects"
    title = f"{' against '.join(networks)} in {subjects}"
    return TaskOutput(title, ComparisonSummary.from_attributes(comparison), comparison)
