"""Worker task of `evaluation` jobs."""

import numpy as np

from cinevox_science.analyses.evaluation import Evaluation, evaluate_model
from cinevox_science.statistics.evaluation import RELIABILITY_P_THRESHOLD
from cinevox_science.statistics.inference import SIGNIFICANT_Q
from cinevox_science.statistics.permutation import DRAW_COUNT
from cinevox_services.schemas.analyses.evaluation import (
    EvaluationDetails,
    EvaluationParameters,
    EvaluationSummary,
)
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.inputs import load_atlas, load_recordings
from cinevox_workers.repositories.models import (
    format_network_titles,
    load_model,
    load_model_features,
)


def run_task(context: TaskContext) -> TaskOutput:
    parameters = EvaluationParameters.parse_stored(context.parameters)
    model = context.get_result(ModelResult, parameters.model)
    is_per_layer = model.parameters.per_layer
    has_responses = parameters.unique_variance or (is_per_layer and bool(parameters.alignment))
    evaluation = evaluate_model(
        load_model(context, model, has_responses),
        load_model_features(context, model.parameters),
        load_recordings(context, parameters.recordings),
        atlas=load_atlas(context, parameters.atlas),
        groups=parameters.groups,
        alignment=load_alignment(context, parameters.alignment),
        null_method=parameters.null_method,
        unique_variance=parameters.unique_variance,
        create_sink=context.staged_objects.create_writer,
        progress=context.start_stage("scoring voxels"),
    )
    layers = model.summary.layers if is_per_layer else None
    summary, details = summarize_evaluation(evaluation, layers)
    title = f"Accuracy in {evaluation.subject}, {format_network_titles(context, model.parameters)}"
    title += ", pooled" if model.parameters.pool else ""
    return TaskOutput(title, summary, evaluation, details)


def summarize_evaluation(
    evaluation: Evaluation, layers: list[str] | None
) -> tuple[EvaluationSummary, EvaluationDetails]:
    """`layers` names the rows of `layer_r`."""
    summary = EvaluationSummary.from_attributes(
        evaluation,
        voxels=len(evaluation.r),
        voxels_left_out=np.isnan(evaluation.r).sum(),
        median_ceiling=None if evaluation.ceiling is None else np.nanmedian(evaluation.ceiling),
        median_r2=None if evaluation.r2 is None else np.nanmedian(evaluation.r2),
        pooled_subjects=list(evaluation.pooled_subjects) or None,
        layers=layers,
    )
    details = EvaluationDetails.from_attributes(
        evaluation,
        draw_count=DRAW_COUNT,
        significance_level=SIGNIFICANT_Q,
        reliability_level=RELIABILITY_P_THRESHOLD,
    )
    return summary, details
