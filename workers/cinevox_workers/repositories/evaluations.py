"""Evaluations and cross-validations, as the inputs of other analyses."""

from collections.abc import Collection

from cinevox_science.analyses.cross_validation import CrossValidation
from cinevox_science.analyses.evaluation import Evaluation
from cinevox_services.db.models import Result
from cinevox_services.schemas.analyses.cross_validation import CrossValidationResult
from cinevox_services.schemas.analyses.evaluation import EvaluationResult
from cinevox_services.schemas.analyses.model import ModelParameters, ModelResult
from cinevox_services.schemas.enums import JobKind
from cinevox_workers.context import TaskContext
from cinevox_workers.repositories.inputs import load_recording_infos, load_recordings, load_space
from cinevox_workers.repositories.models import format_network_titles, open_arrays


def get_evaluation(context: TaskContext, id: str) -> EvaluationResult:
    row = context.get_resource(Result, id)
    is_cross_validation = row.kind == JobKind.CROSS_VALIDATION
    return (CrossValidationResult if is_cross_validation else EvaluationResult).from_row(row)


def load_evaluation(
    context: TaskContext,
    result: EvaluationResult,
    loaded_names: Collection[str] | None = None,
    has_responses: bool = False,
) -> Evaluation:
    """Load the arrays in `loaded_names`: by default all but the time series. Without
    `has_responses`, only the timing of the recordings is loaded."""
    loaded_names = loaded_names or result.arrays.keys() - {"prediction", "measured"}
    load_test, summary = load_recordings if has_responses else load_recording_infos, result.summary
    fields = {
        "id": result.id,
        "recordings": load_test(context, result.parameters.recordings),
        "repeat_groups": result.details.repeat_groups,
        "space": load_space(context, result.geometry),
        "block_seconds": summary.block_seconds,
        "runs": summary.runs,
        "features": summary.features,
        "pooled_subjects": summary.pooled_subjects or (),
        **open_arrays(context, result, loaded_names),
    }
    if isinstance(result, CrossValidationResult):
        names = {"hrf_peak", "folds", "fold_unit", "fold_hrf_peaks"}
        fields |= result.summary.model_dump(include=names)
        fields["repeated_seconds"] = result.details.repeated_seconds
        return CrossValidation(**fields, model=result.id, detrend=result.parameters.detrend)
    model = context.get_result(ModelResult, summary.model)
    return Evaluation(**fields, model=model.id, hrf_peak=model.summary.hrf_peak)


def load_evaluated_parameters(context: TaskContext, evaluation_id: str) -> ModelParameters:
    result = get_evaluation(context, evaluation_id)
    if isinstance(result, CrossValidationResult):
        return result.parameters
    return context.get_result(ModelResult, result.summary.model).parameters


def format_model_title(context: TaskContext, parameters: ModelParameters) -> str:
    prefix = ("pooled " if parameters.pool else "") + ("smoothed " if parameters.smoothing else "")
    return prefix + format_network_titles(context, parameters)


def format_evaluated_networks(context: TaskContext, evaluation_id: str) -> str:
    return format_model_title(context, load_evaluated_parameters(context, evaluation_id))
