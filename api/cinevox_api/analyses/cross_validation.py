"""Job planning, methods text and figures of `cross_validation` results."""

from collections.abc import Iterator

from cinevox_api.analyses import evaluation, model_methods
from cinevox_api.analyses.alignment import get_aligned_recordings
from cinevox_api.analyses.basis import plan_basis
from cinevox_api.analyses.features import describe_extraction, plan_extractions
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.model import estimate_fit_cost, resolve_spaces
from cinevox_api.analyses.resolver import InputResolver, list_spans
from cinevox_api.reporting.formatting import join_words
from cinevox_science.analyses.validation import check_cross_validation
from cinevox_science.timing.recordings import list_videos
from cinevox_science.timing.splits import split_into_folds
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.cross_validation import (
    CrossValidateRequest,
    CrossValidationParameters,
    CrossValidationResult,
)
from cinevox_services.schemas.analyses.evaluation import EvaluationResult
from cinevox_services.schemas.analyses.model import ModelParameters, ModelResult
from cinevox_services.schemas.enums import JobKind

_HELD_OUT_DATA = {
    "run": "whole runs, with their repeats and copies",
    "video": "one video, wherever it was shown",
    "block": "a contiguous block of video, wherever it was shown",
}


def plan_cross_validation(inputs: InputResolver, request: CrossValidateRequest) -> JobSpec:
    recordings, pool = (inputs.get_recordings(s or ()) for s in (request.recordings, request.pool))
    aligned, space_count = (
        get_aligned_recordings(inputs, request.alignment),
        len(request.network_options),
    )
    check_cross_validation(recordings, pool, aligned, space_count, request.unique_variance)
    # The worker divides the recordings again, since it also recognizes copies by their frames.
    _, folds = split_into_folds(recordings, pool, request.max_folds)
    parameters = CrossValidationParameters.from_attributes(
        request,
        **resolve_spaces(inputs, request, recordings, pool)
        | {"recordings": list_spans(recordings)},
        groups=inputs.resolve_groups(request, [recordings[0].space_description]),
    )
    spaces, videos = parameters.spaces.values(), list_videos(recordings + pool)
    basis_cost = sum(plan_basis(inputs, request, recordings + pool, s).cost for s in spaces)
    fit_count = len(folds) * (1 + space_count * request.unique_variance)
    return JobSpec(
        JobKind.CROSS_VALIDATION,
        f"Cross-validating {recordings[0].subject}",
        parameters.model_dump(),
        basis_cost + fit_count * estimate_fit_cost(parameters, recordings + pool),
        [
            *(recording.run.name for recording in recordings + pool),
            *(space.network for space in spaces),
            request.alignment,
            request.atlas,
        ],
        plan_extractions(inputs, spaces, videos),
    )


def get_evaluation(inputs: InputResolver, id: str) -> EvaluationResult:
    """Return an evaluation or a cross-validation."""
    is_cross_validation = id.startswith(f"{JobKind.CROSS_VALIDATION}_")
    return inputs.get_result(CrossValidationResult if is_cross_validation else EvaluationResult, id)


def get_evaluated_parameters(inputs: InputResolver, result: EvaluationResult) -> ModelParameters:
    if isinstance(result, CrossValidationResult):
        return result.parameters
    return inputs.get_result(ModelResult, result.summary.model).parameters


def describe_methods(inputs: InputResolver, result: CrossValidationResult) -> Iterator[str]:
    parameters, summary, details = result.parameters, result.summary, result.details
    # The provenance does not record which of several spaces used which weights.
    weights = result.provenance["pretrained"]
    for space in parameters.spaces.values():
        yield describe_extraction(inputs, space, () if parameters.features else weights)
    if parameters.features and weights:
        yield f"The pretrained weights were {join_words(weights)}."
    yield (
        f"Models were cross-validated in {summary.folds} folds, each of which held out "
        f"{_HELD_OUT_DATA[summary.fold_unit]}."
    )
    yield (
        "Training data excluded the responses to a fold's test video, and the "
        f"{details.gap_seconds[0]:g} s before and {details.gap_seconds[1]:g} s after its test "
        "volumes. Each fold's components, penalties and weights came from its training data alone."
    )
    yield from model_methods.describe_reductions(inputs, parameters)
    yield from (note for note in result.notes if "the PCA used" in note)
    yield _describe_hemodynamics(result)
    unit = "run" if summary.fold_unit == "run" else "contiguous span of a run"
    yield model_methods.describe_preprocessing(parameters, unit)
    if details.has_confounds:
        yield "Confounds were regressed out of the runs that had them, and of their regressors."
    yield from model_methods.describe_fit(parameters, "inner", details.inner_gap_seconds)
    if parameters.pool:
        yield "The other subjects' responses to a fold's test video were excluded from that fold."
    yield from evaluation.describe_methods(inputs, result)
    yield (
        "Because the folds share training data, the variance of the null distributions and of the "
        "means across test videos or segments was doubled."
    )


def _describe_hemodynamics(result: CrossValidationResult) -> str:
    parameters, peaks = result.parameters, result.summary.fold_hrf_peaks
    if parameters.hemodynamics == "none":
        return model_methods.CONVOLVED_METHODS
    if parameters.delays:
        averaging = ", each averaged over the longest TR and at least 1 s"
        return model_methods.describe_delays(parameters.delays, averaging)
    response = "a double-gamma hemodynamic response"
    if parameters.hemodynamics == "canonical":
        response = f"the canonical double-gamma hemodynamic response, peaking at {peaks[0]:g} s"
    elif parameters.hrf_peak:
        response += f", whose peak was given as {peaks[0]:g} s"
    else:
        response += (
            ", whose peak moved from the canonical 5 s only as far as each fold's inner "
            "cross-validation significantly favored"
        )
    return f"Components were convolved with {response}."


HANDLER = AnalysisHandler(
    CrossValidationResult, plan_cross_validation, describe_methods, evaluation.FIGURES
)
