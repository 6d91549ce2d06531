"""Worker task of `decoding` jobs."""

from cinevox_science.analyses.cross_validation import CrossValidation
from cinevox_science.analyses.decoding import decode_folds, decode_responses
from cinevox_services.schemas.analyses.decoding import DecodingParameters, DecodingSummary
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.evaluations import (
    format_evaluated_networks,
    get_evaluation,
    load_evaluation,
)
from cinevox_workers.repositories.inputs import load_recordings
from cinevox_workers.repositories.models import (
    format_network_titles,
    load_model,
    load_model_features,
)


def run_task(context: TaskContext) -> TaskOutput:
    parameters = DecodingParameters.parse_stored(context.parameters)
    if parameters.model is None:
        return _decode_cross_validation(context, parameters)
    model = context.get_result(ModelResult, parameters.model)
    recordings = load_recordings(context, parameters.recordings)
    decoding = decode_responses(
        load_model(context, model),
        load_model_features(context, model.parameters),
        recordings,
        window=parameters.window,
        voxel_count=parameters.voxels,
        alignment=load_alignment(context, parameters.alignment),
        progress=context.start_stage("identifying"),
    )
    subjects = sorted({recording.subject for recording in recordings})
    summary = DecodingSummary.from_attributes(parameters, subjects=subjects, **decoding.scores)
    title = f"Decoding {', '.join(subjects)}, {format_network_titles(context, model.parameters)}"
    return TaskOutput(title, summary, decoding)


def _decode_cross_validation(context: TaskContext, parameters: DecodingParameters) -> TaskOutput:
    result = load_evaluation(context, get_evaluation(context, str(parameters.evaluation)), ["r"])
    assert isinstance(result, CrossValidation)
    decoding = decode_folds(result, window=parameters.window, voxel_count=parameters.voxels)
    summary = DecodingSummary.from_attributes(
        parameters, subjects=[result.subject], folds=result.folds, **decoding.scores
    )
    title = f"Decoding {result.subject}, {format_evaluated_networks(context, result.id)}"
    return TaskOutput(title, summary, decoding)
