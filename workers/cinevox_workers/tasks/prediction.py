"""Worker task of `prediction` jobs."""

from cinevox_science.analyses.prediction import predict_responses
from cinevox_services.db.models import Video
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.prediction import PredictionParameters, PredictionSummary
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.models import (
    format_network_titles,
    load_model,
    load_model_features,
)


def run_task(context: TaskContext) -> TaskOutput:
    parameters = PredictionParameters.parse_stored(context.parameters)
    model, video = (
        context.get_result(ModelResult, parameters.model),
        context.get_resource(Video, parameters.video),
    )
    prediction = predict_responses(
        load_model(context, model),
        load_model_features(context, model.parameters),
        video.id,
        duration=video.duration,
        tr=parameters.tr,
        subject=parameters.subject,
        alignment=load_alignment(context, parameters.alignment),
        create_sink=context.staged_objects.create_writer,
        progress=context.start_stage("predicting"),
    )
    volume_count, voxel_count = prediction.prediction.shape
    summary = PredictionSummary.from_attributes(
        parameters, volumes=volume_count, voxels=voxel_count
    )
    subject, networks = (
        parameters.subject or "the common space",
        format_network_titles(context, model.parameters),
    )
    return TaskOutput(f"Prediction for {video.name}, {subject}, {networks}", summary, prediction)
