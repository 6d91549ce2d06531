"""Job planning, methods text and figures of `group` results."""

from collections.abc import Iterator

from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.analyses.validation import (
    check_group,
    check_group_member,
    check_group_methods,
    find_feature_row,
    is_tested_against_zero,
)
from cinevox_science.figures import regions
from cinevox_science.geometry.matching import check_same_grid
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.db.queries import get_all_or_raise
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.group import (
    GroupMember,
    GroupParameters,
    GroupRequest,
    GroupResult,
)
from cinevox_services.schemas.enums import JobKind

POOL_METHODS = (
    "Because pooled subjects share training data, standard errors across subjects were multiplied "
    "by a factor that follows from each voxel's pooling weight ({:.2f} on average)."
)


def plan_group(inputs: InputResolver, request: GroupRequest) -> JobSpec:
    members = [
        *map(GroupMember.from_row, get_all_or_raise(inputs.session, Result, request.results))
    ]
    for member in members:
        shapes = {name: manifest["shape"] for name, manifest in member.arrays.items()}
        subject = member.summary.subject if member.geometry else None
        check_group_member(member.id, subject, shapes, request.array)
        find_feature_row(member.id, member.summary.features, request.array, request.feature)
    summaries = [member.summary for member in members]
    check_group([str(s.subject) for s in summaries], [s.horizon for s in summaries], request.array)
    stored = [member.details.likelihoods for member in members]
    check_group_methods([bool(s and request.array in s.tables) for s in stored], request.array)
    spaces = {member.id: member.geometry["space"] for member in members if member.geometry}
    check_same_grid(spaces)
    groups = inputs.resolve_groups(request, list(spaces.values()))
    parameters = GroupParameters.from_attributes(request, groups=groups).model_dump()
    label = f"Summarizing {request.array} across subjects"
    return JobSpec(JobKind.GROUP, label, parameters, 1.0, [*request.results, request.atlas])


def describe_methods(_: InputResolver, result: GroupResult) -> Iterator[str]:
    summary = result.summary
    is_likelihood = summary.region_values == "likelihood"
    yield f"Maps were averaged across {len(summary.subjects)} subjects."
    if not summary.is_tested:
        yield "The subjects' models shared training data, so no test was made."
        return
    if is_tested_against_zero(summary.array):
        units = "Voxels and region means" if result.regions else "Voxels"
        yield (
            f"{units} were tested against zero by two-sided one-sample t tests across subjects, "
            "with Benjamini–Hochberg correction."
        )
    elif has_invalid_zero_test(result):
        yield "Its stored tests against zero are not reported, since the map cannot be zero."
    if summary.se_factor:
        yield POOL_METHODS.format(summary.se_factor)
    if result.regions and is_likelihood:
        yield "Each subject's regions were estimated from their voxels' likelihoods."
    if not summary.contrasts:
        return
    if is_likelihood:
        yield (
            "Regions were compared by two-sided paired t tests on those estimates, on the scale of "
            "the hypotheses, with the hypotheses' resolution added to the standard error and with "
            "Benjamini–Hochberg correction."
        )
    else:
        yield (
            "Regions were compared by two-sided paired t tests on each subject's means, with "
            "Benjamini–Hochberg correction."
        )


def has_invalid_zero_test(result: GroupResult) -> bool:
    """Version 0.1 also tested the regions of maps such as `level` against zero."""
    has_test = any("p" in row for row in result.regions)
    return has_test and not is_tested_against_zero(result.summary.array)


def plot_regions(_: Backend, result: GroupResult) -> bytes:
    return regions.plot_means_by_region(result.regions, "mean", result.summary.array, "subject")


HANDLER = AnalysisHandler(GroupResult, plan_group, describe_methods, {"regions": plot_regions})
