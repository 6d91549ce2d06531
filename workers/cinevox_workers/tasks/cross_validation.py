"""Worker task of `cross_validation` jobs."""

import numpy as np

from cinevox_science.analyses.cross_validation import FitOptions, cross_validate_model
from cinevox_science.analyses.model import list_hrf_candidates
from cinevox_science.encoding.isolation import GAP_SECONDS
from cinevox_science.timing.holdout import MIN_GAP_SECONDS
from cinevox_science.timing.runs import RESPONSE_TAIL_SECONDS
from cinevox_services.schemas.analyses.cross_validation import (
    CrossValidationDetails,
    CrossValidationParameters,
    CrossValidationSummary,
)
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.evaluations import format_model_title
from cinevox_workers.repositories.features import load_feature_set
from cinevox_workers.repositories.inputs import load_atlas, load_recordings
from cinevox_workers.tasks.evaluation import summarize_evaluation


def run_task(context: TaskContext) -> TaskOutput:
    parameters = CrossValidationParameters.parse_stored(context.parameters)
    options = FitOptions(
        candidates=list_hrf_candidates(
            parameters.hemodynamics, parameters.hrf_peak, parameters.delays
        ),
        variance=parameters.variance,
        scaling=parameters.scaling,
        detrend=parameters.detrend,
        per_layer=parameters.per_layer,
        smoothing=parameters.smoothing,
        ridge=parameters.ridge,
    )
    recordings = load_recordings(context, parameters.recordings)
    result = cross_validate_model(
        {label: load_feature_set(context, space) for label, space in parameters.spaces.items()},
        recordings,
        options,
        pool=load_recordings(context, parameters.pool or ()),
        alignment=load_alignment(context, parameters.alignment),
        max_fold_count=parameters.max_folds,
        atlas=load_atlas(context, parameters.atlas),
        groups=parameters.groups,
        null_method=parameters.null_method,
        unique_variance=parameters.unique_variance,
        create_sink=context.staged_objects.create_writer,
        progress=context.start_stage("cross-validating"),
    )
    layers = list(parameters.reductions) if parameters.per_layer else None
    common_summary, common_details = summarize_evaluation(result, layers)
    summary = CrossValidationSummary.from_attributes(
        result,
        **dict(common_summary) | {"model": None},
        hemodynamics=parameters.hemodynamics,
        mean_r=np.nanmean(result.r),
    )
    details = CrossValidationDetails(
        **dict(common_details),
        gap_seconds=(MIN_GAP_SECONDS, RESPONSE_TAIL_SECONDS),
        repeated_seconds=result.repeated_seconds,
        inner_gap_seconds=GAP_SECONDS,
        has_confounds=any(recording.run.confounds is not None for recording in recordings),
    )
    title = f"Cross-validation in {result.subject}, {format_model_title(context, parameters)}"
    return TaskOutput(title, summary, result, details)
