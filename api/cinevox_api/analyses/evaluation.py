"""Job planning, methods text and figures of `evaluation` results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from cinevox_api.analyses.absent_recordings import get_training_timing
from cinevox_api.analyses.alignment import get_aligned_recordings, resolve_alignment
from cinevox_api.analyses.features import plan_extractions
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.model import estimate_fit_cost
from cinevox_api.analyses.resolver import InputResolver, estimate_voxel_cost, list_spans
from cinevox_science.analyses.validation import check_test_recordings
from cinevox_science.figures import regions
from cinevox_science.timing.holdout import check_held_out
from cinevox_science.timing.recordings import (
    RecordingInfo,
    check_recordings,
    get_only_subject,
    list_runs,
    list_videos,
)
from cinevox_science.timing.runs import RESPONSE_TAIL_SECONDS
from cinevox_services.backend import Backend
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.evaluation import (
    EvaluateRequest,
    EvaluationParameters,
    EvaluationResult,
)
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ModelOptions


def plan_evaluation(inputs: InputResolver, request: EvaluateRequest) -> JobSpec:
    test = inputs.get_recordings(request.recordings)
    subject = get_only_subject(test, "Evaluate each alone, then use /group.")
    groups = inputs.resolve_groups(request, [test[0].space_description])
    fit = inputs.get_result(ModelResult, request.model).parameters
    if request.unique_variance and not fit.features:
        raise RequestError(
            f"`unique_variance` requires a model of several feature spaces; {request.model} has 1."
        )
    parameters = EvaluationParameters.from_attributes(
        request,
        recordings=list_spans(test),
        groups=groups,
        is_aligned_per_layer=fit.per_layer and bool(fit.alignment),
    )
    job = plan_test_job(
        inputs, JobKind.EVALUATION, f"Evaluating on {subject}", parameters, test, request.atlas
    )
    if not request.unique_variance:
        return job
    training = inputs.get_recordings([*fit.recordings, *(fit.pool or ())])
    return replace(job, cost=job.cost + len(fit.spaces) * estimate_fit_cost(fit, training))


def plan_test_job(
    inputs: InputResolver,
    kind: JobKind,
    label: str,
    parameters: ModelOptions,
    test: Sequence[RecordingInfo],
    atlas: str | None = None,
) -> JobSpec:
    """Plan a job on `test` recordings, which must be held out from the model, its pool and its
    alignment."""
    check_recordings(test)
    model = inputs.get_result(ModelResult, parameters.model)
    alignment = resolve_alignment(inputs, model, {r.subject for r in test}, parameters.alignment)
    training = get_training_timing(inputs, model.parameters.recordings)
    training += get_aligned_recordings(inputs, model.parameters.alignment)
    check_test_recordings(test, training, get_aligned_recordings(inputs, alignment))
    if pool := model.parameters.pool:
        check_held_out(list_runs(training + get_training_timing(inputs, pool)), list_runs(test))
    return JobSpec(
        kind,
        label,
        parameters.model_copy(update={"alignment": alignment}).model_dump(),
        estimate_voxel_cost(test),
        [model.id, *(recording.run.name for recording in test), alignment, atlas],
        plan_extractions(inputs, model.parameters.spaces.values(), list_videos(test)),
    )


def describe_methods(_: InputResolver, result: EvaluationResult) -> Iterator[str]:
    runs = result.summary.runs
    if result.parameters.alignment:
        yield "Predictions were rotated from the common space to the subject's voxels."
    has_repeats = any(len(run["recordings"]) > 1 for run in runs)
    averaging = ", averaged over any repeats" * has_repeats
    yield f"Accuracy was the correlation of predicted with measured held-out responses{averaging}."
    if len(runs) > 1:
        yield f"The correlations of {len(runs)} test runs or spans were averaged in Fisher's z."
    if any("scored_volumes" in run for run in result.summary.runs):
        yield (
            "Test volumes during video that training also showed, and during the following "
            f"{RESPONSE_TAIL_SECONDS:g} s, were excluded."
        )
    method = (
        "phase randomization within runs (random rotations within narrow frequency bands of the "
        "preprocessed series, with p by saddlepoint approximation)"
    )
    if result.summary.null_method == "block":
        method = (
            f"permuting blocks of {result.summary.block_seconds:.3g} s within runs (at least "
            f"{result.details.draw_count:,} draws)"
        )
    yield (
        f"Accuracy was tested one-sided by {method}, with Benjamini–Hochberg correction at "
        f"q < {result.details.significance_level:g}."
    )
    if "ceiling" in result.arrays:
        level = result.details.reliability_level
        rule = (
            f", and was zero unless odd and even repeats correlated at p < {level}" if level else ""
        )
        yield f"The noise ceiling was estimated from the variance across repeats{rule}."
    if result.regions:
        error = ", and its standard error was across test runs or spans" * (len(runs) > 1)
        yield f"A region's accuracy was the mean of its voxels in Fisher's z{error}."
    if "best_layer" in result.arrays:
        yield "Each layer's model was also scored alone; best layers were chosen on training data."
    yield from describe_partition(result)


def describe_partition(result: EvaluationResult) -> Iterator[str]:
    if "r2" in result.arrays:
        yield "R² was the explained fraction of the variance of all held-out responses."
    if "r2_split" not in result.arrays:
        return
    yield (
        f"It was split over the feature spaces ({', '.join(result.summary.features or ())}) by the "
        "product measure, Σ ŷⱼ(2y − ŷ) / Σ y² for a space's prediction ŷⱼ. Where R² was positive, "
        "the space with the largest part was the winner."
    )
    if "r2_unique" in result.arrays:
        yield (
            "A space's unique variance was the decrease in R² of the model refitted without it, "
            "and the remainder of R² was shared variance."
        )
    yield (
        f"The parts were tested one-sided by t tests across {result.details.segment_count} equal "
        "segments of the held-out data, with Benjamini–Hochberg correction over the voxels of "
        "each space."
    )
    if result.regions:
        yield (
            "Regions were tested across the same segments, without correction; a region's winning "
            "space was tested two-sided against the runner-up."
        )


FIGURES: dict[str, Callable[[Backend, EvaluationResult], bytes]] = {
    "regions": lambda _, result: regions.plot_accuracy_by_region(result.regions),
    "layers": lambda _, result: regions.plot_layers_by_region(result.regions),
    "variance": lambda _, result: regions.plot_variance_by_region(result.regions),
}
HANDLER = AnalysisHandler(EvaluationResult, plan_evaluation, describe_methods, FIGURES)
