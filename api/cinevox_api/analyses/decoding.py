"""Job planning, methods text and figures of `decoding` results."""

from collections.abc import Iterator
from typing import cast

from cinevox_api.analyses.cross_validation import get_evaluation
from cinevox_api.analyses.evaluation import plan_test_job
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver, list_spans
from cinevox_science.analyses.validation import check_decoding, check_fold_decoding
from cinevox_science.figures import series
from cinevox_services.backend import Backend
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.cross_validation import CrossValidationResult
from cinevox_services.schemas.analyses.decoding import (
    DecodeRequest,
    DecodingParameters,
    DecodingResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ModelOptions


def plan_decoding(inputs: InputResolver, request: DecodeRequest) -> JobSpec:
    # A cross-validation stands for its models too, so `model` may name one.
    names_folds = str(request.model).startswith(f"{JobKind.CROSS_VALIDATION}_")
    if id := request.model if names_folds else request.evaluation:
        evaluation = get_evaluation(inputs, id)
        tested = evaluation.parameters
        requested = list_spans(inputs.get_recordings(request.recordings or tested.recordings))
        if sorted(map(str, requested)) != sorted(map(str, tested.recordings)) or (
            request.alignment not in (None, tested.alignment)
        ):
            raise RequestError(f"`recordings` and `alignment` must be those of {id}, or omitted.")
        if isinstance(evaluation, CrossValidationResult):
            check_fold_decoding(
                evaluation.summary.runs, evaluation.details.repeated_seconds, request.window
            )
            fields = {"model": None, "alignment": None, "evaluation": id}
            folds = DecodingParameters.from_attributes(request, recordings=[], **fields)
            return JobSpec(JobKind.DECODING, "Decoding", folds.model_dump(), 1.0, [id])
        fields = tested.model_dump(include={"model", "alignment", "recordings"})
        request = DecodeRequest(**fields, window=request.window, voxels=request.voxels)
    if request.recordings is None:
        raise RequestError(f"`recordings` is required with the model {request.model}.")
    test = inputs.get_recordings(request.recordings)
    parameters = DecodingParameters.from_attributes(request, recordings=list_spans(test))
    job = plan_test_job(inputs, JobKind.DECODING, "Decoding", cast(ModelOptions, parameters), test)
    check_decoding(test, request.window)
    return job


def describe_methods(_: InputResolver, result: DecodingResult) -> Iterator[str]:
    is_aligned = bool(result.parameters.alignment)
    units = "dimensions of the common space" if is_aligned else "voxels"
    candidates = f"{result.summary.candidates:,} candidates"
    if result.summary.folds:
        candidates = f"their own fold's candidates ({result.summary.candidates:,} on average)"
    yield (
        f"Test responses were identified among {candidates} by their "
        f"correlation with the predictions, in windows of {result.summary.window} × "
        f"{result.summary.voxels:,} (volumes × {units} chosen on training data)."
    )
    if is_aligned and len(result.summary.subjects) > 1:
        yield "The subjects' responses were first averaged in the common space."
    yield "Ties counted as misses, and accuracy was tested against all circular shifts in time."


def plot_similarity(backend: Backend, result: DecodingResult) -> bytes:
    return series.plot_similarity(backend.open_array(result.arrays["similarity"]).load())


HANDLER = AnalysisHandler(
    DecodingResult, plan_decoding, describe_methods, {"similarity": plot_similarity}
)
