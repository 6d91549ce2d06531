"""Job planning, methods text and figures of `comparison` results."""

from collections.abc import Iterator

from cinevox_api.analyses.cross_validation import get_evaluation
from cinevox_api.analyses.group import POOL_METHODS
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.analyses.validation import EvaluationInfo, check_comparison
from cinevox_science.figures import regions
from cinevox_services.backend import Backend
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.comparison import (
    CompareRequest,
    ComparisonParameters,
    ComparisonResult,
)
from cinevox_services.schemas.enums import JobKind


def plan_comparison(inputs: InputResolver, request: CompareRequest) -> JobSpec:
    a, b = ([_get_evaluation_info(inputs, id) for id in ids] for ids in (request.a, request.b))
    check_comparison(a, b)
    groups = inputs.resolve_groups(request, [e.recordings[0].space_description for e in a])
    parameters = ComparisonParameters.from_attributes(request, groups=groups).model_dump()
    input_ids = [*request.a, *request.b, request.atlas]
    return JobSpec(JobKind.COMPARISON, "Comparing models", parameters, 1.0, input_ids)


def _get_evaluation_info(inputs: InputResolver, id: str) -> EvaluationInfo:
    result = get_evaluation(inputs, id)
    recordings, groups = (
        inputs.get_recordings(result.parameters.recordings),
        result.details.repeat_groups,
    )
    return EvaluationInfo(
        id=id, model=result.summary.model or id, recordings=recordings, repeat_groups=groups
    )


def describe_methods(_: InputResolver, result: ComparisonResult) -> Iterator[str]:
    summary, factor = result.summary, result.summary.se_factor
    is_group = summary.unit == "subject"
    if summary.test_videos < 2 or (summary.folds == 2 and not is_group):
        yield "Models were compared by the difference in Fisher's z, without a test."
        return
    unit = voxel_unit = "subject" if is_group else "test video"
    if is_group and not factor:
        voxel_unit = "test video of each subject, treated as independent"
    yield (
        "Models were compared by two-sided paired t tests on Fisher's z. Tests on voxels took one "
        f"value per {voxel_unit}, with Benjamini–Hochberg correction."
    )
    yield f"The test of the mean over all voxels took one value per {unit}."
    if result.regions:
        tests = "Tests on regions" + " and on contrasts between regions" * bool(summary.contrasts)
        yield f"{tests} took one value per {unit}, with Benjamini–Hochberg correction."
    if factor and not is_group:
        yield (
            f"Standard errors across folds were multiplied by {factor:.2f}, which is "
            "√(2 (k − 1) / (k − 2)) for k folds that share training data."
        )
    elif factor and factor > 1:
        yield POOL_METHODS.format(factor)


def plot_regions(_: Backend, result: ComparisonResult) -> bytes:
    return regions.plot_means_by_region(result.regions, "delta_z", "delta_z", result.summary.unit)


HANDLER = AnalysisHandler(
    ComparisonResult, plan_comparison, describe_methods, {"regions": plot_regions}
)
