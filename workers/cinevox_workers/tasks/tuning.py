"""Worker task of `tuning` jobs."""

from cinevox_science.analyses.tuning import compute_tuning
from cinevox_science.analyses.tuning_properties import ClipSource, SpaceDescription
from cinevox_science.features import registry
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.tuning.hypotheses import SIZES
from cinevox_science.tuning.profile import list_row_names
from cinevox_services.db.models import Video
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.analyses.tuning import TuningDetails, TuningParameters, TuningSummary
from cinevox_services.schemas.axes import ArrayAxes
from cinevox_services.schemas.options import ExtractionOptions
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.evaluations import get_evaluation, load_evaluation
from cinevox_workers.repositories.features import load_feature_set
from cinevox_workers.repositories.inputs import load_atlas
from cinevox_workers.repositories.models import (
    format_network_titles,
    load_model,
    load_model_features,
)


def run_task(context: TaskContext) -> TaskOutput:
    parameters = TuningParameters.parse_stored(context.parameters)
    model = context.get_result(ModelResult, parameters.model)
    evaluation = clip_source = None
    if parameters.evaluation:
        stored_evaluation = get_evaluation(context, parameters.evaluation)
        evaluation = load_evaluation(context, stored_evaluation, ["r", "q"])
    if parameters.videos:
        durations = {id: context.get_resource(Video, id).duration for id in parameters.videos}
        clip_source = ClipSource(load_model_features(context, model.parameters), durations)
    tuning = compute_tuning(
        load_model(context, model),
        {
            name: _describe_space(context, space, parameters.has_training_features)
            for name, (space, _) in model.parameters.reductions.items()
        },
        aspect_ratio=parameters.aspect_ratio,
        voxels=parameters.voxels,
        evaluation=evaluation,
        min_r=parameters.min_r,
        subject=parameters.subject,
        alignment=load_alignment(context, parameters.alignment),
        clip_count=parameters.clip_count,
        clip_seconds=parameters.clip_seconds,
        clip_source=clip_source,
        atlas=load_atlas(context, parameters.atlas),
        groups=parameters.groups,
        create_sink=context.staged_objects.create_writer,
        progress=context.start_stage("estimating tuning"),
    )
    labels = tuning.labels
    row_names = list_row_names(labels, parameters.clip_count)
    details = TuningDetails(
        axes={name: ArrayAxes(rows=row_names[name]) for name in row_names if name in tuning.arrays},
        column_stds=labels.column_stds,
        region_arrays={name: context.store_array(a) for name, a in tuning.region_arrays.items()},
        sizes=SIZES,
    )
    summary = TuningSummary.from_attributes(
        tuning, model=model.id, layers=labels.layers, videos=labels.videos
    )
    subject = parameters.subject or "the common space"
    title = f"Tuning of {subject}, {format_network_titles(context, model.parameters)}"
    return TaskOutput(title, summary, tuning, details)


def _describe_space(
    context: TaskContext, space: ExtractionOptions, has_training_features: bool
) -> SpaceDescription:
    if space.uploaded:
        training = load_feature_set(context, space) if has_training_features else None
        return SpaceDescription(None, True, space.uploaded.columns, training)
    spec = FeatureSpec.from_summary(dict(context.get_result(NetworkResult, space.network).summary))
    if spec.frame_size and not spec.channel_counts:
        # The first release stored no `channel_counts`.
        spec = registry.load_feature_space(spec.architecture).get_spec(spec.variant)
    return SpaceDescription(spec)
