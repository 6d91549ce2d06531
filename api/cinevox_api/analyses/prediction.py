"""Job planning, methods text and figures of `prediction` results."""

from collections.abc import Iterator

from cinevox_api.analyses.alignment import resolve_alignment
from cinevox_api.analyses.experiment import plan_experiment
from cinevox_api.analyses.features import plan_extractions
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.arrays import ConcatenatedRows
from cinevox_science.figures import series
from cinevox_science.figures.style import LABELS
from cinevox_science.formats.export import RowAxis
from cinevox_services.backend import Backend
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Video
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.prediction import (
    PredictionParameters,
    PredictionResult,
    PredictRequest,
)
from cinevox_services.schemas.enums import JobKind


def plan_prediction(inputs: InputResolver, request: PredictRequest) -> JobSpec:
    model = inputs.get_result(ModelResult, request.model)
    subject, tr = request.subject or model.summary.subject, request.tr or model.summary.tr
    alignment = resolve_alignment(inputs, model, {subject} if subject else set(), request.alignment)
    if request.video is None:
        return plan_experiment(inputs, request, model, subject, alignment)
    if (image := get_or_raise(inputs.session, Video, request.video)).kind == "image":
        raise RequestError(
            f"{image.name} ({image.id}) is a still image, which has no duration. Send it in "
            "`stimuli` instead of `video`."
        )
    (video,) = inputs.get_videos([request.video])
    if tr is None:
        raise RequestError("The model's training runs differ in repetition time. Send `tr`.")
    if video.duration / tr > inputs.settings.max_volumes:
        raise RequestError(
            f"At a TR of {tr:g} s the prediction would have {video.duration / tr:,.0f} volumes; "
            f"the limit is {inputs.settings.max_volumes:,}."
        )
    parameters = PredictionParameters.from_attributes(
        request, tr=tr, subject=subject, alignment=alignment
    )
    return JobSpec(
        JobKind.PREDICTION,
        f"Predicting responses to {video.name}",
        parameters.model_dump(),
        0.2,
        [model.id, video.id, alignment],
        plan_extractions(inputs, model.parameters.spaces.values(), [video.id]),
        is_urgent=True,
    )


def describe_methods(_: InputResolver, result: PredictionResult) -> Iterator[str]:
    suffix = " until they had returned to baseline after its end" * ("tail" in result.arrays)
    yield f"Responses were predicted every {result.summary.tr:g} s from the video's onset{suffix}."


def plot_prediction(backend: Backend, result: PredictionResult) -> bytes:
    names = [name for name in ("prediction", "tail") if name in result.arrays]
    values = ConcatenatedRows([backend.open_array(result.arrays[name]) for name in names])
    rows = RowAxis.from_time_step(values.shape[0], result.summary.tr)
    return series.plot_carpet(values, rows, LABELS["prediction"])


HANDLER = AnalysisHandler(
    PredictionResult, plan_prediction, describe_methods, {"prediction": plot_prediction}
)
