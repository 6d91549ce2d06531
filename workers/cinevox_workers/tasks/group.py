"""Worker task of `group` jobs."""

from types import SimpleNamespace

from cinevox_science.analyses.group import summarize_group
from cinevox_science.figures.labels import LABELS
from cinevox_services.db.models import Result
from cinevox_services.schemas.analyses.group import GroupMember, GroupParameters, GroupSummary
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.enums import JobKind
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.evaluations import format_evaluated_networks
from cinevox_workers.repositories.inputs import load_atlas, load_space
from cinevox_workers.repositories.likelihoods import load_likelihoods
from cinevox_workers.repositories.models import format_network_titles


def run_task(context: TaskContext) -> TaskOutput:
    parameters = GroupParameters.parse_stored(context.parameters)
    members = [context.get_result(GroupMember, id) for id in parameters.results]
    array_names = (parameters.array, "trw_censored", "pool_weight")
    results = [
        SimpleNamespace(
            **dict(member.summary),
            space=load_space(context, member.geometry),
            likelihoods=load_likelihoods(context, member.details.likelihoods, parameters.array),
            arrays={
                name: context.open_array(manifest).load()
                for name, manifest in member.arrays.items()
                if name in array_names
            },
        )
        for member in members
    ]
    atlas = load_atlas(context, parameters.atlas)
    group = summarize_group(
        results, parameters.array, feature=parameters.feature, atlas=atlas, groups=parameters.groups
    )
    array_label = LABELS.get(parameters.array, parameters.array)
    name = " of ".join(filter(None, (array_label, parameters.feature)))
    title = f"{name} across {len(results)} subjects"
    if (first_result := context.get_resource(Result, members[0].id)).kind == JobKind.MODEL:
        title += (
            f", {format_network_titles(context, ModelResult.from_row(first_result).parameters)}"
        )
    elif first_result.kind in (JobKind.EVALUATION, JobKind.CROSS_VALIDATION, JobKind.MAPS):
        evaluation_id = first_result.summary.get("evaluation", first_result.id)
        title += f", {format_evaluated_networks(context, evaluation_id)}"
    return TaskOutput(title, GroupSummary.from_attributes(group), group)
