"""Job planning, methods text and figures of `experiment` results."""

from collections.abc import Iterator, Sequence

from sqlalchemy import select

from cinevox_api.analyses.features import estimate_network_cost, resolve_uploads
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.analyses import experiment_design
from cinevox_science.figures import brain, region_bars, series, stacking
from cinevox_science.figures.labels import LABELS
from cinevox_science.figures.rendering import use_output_format
from cinevox_science.formats.export import RowAxis
from cinevox_science.formats.media import has_modality
from cinevox_science.geometry.space import Space
from cinevox_services.backend import Backend
from cinevox_services.db.models import Transcript, Video
from cinevox_services.db.queries import get_all_or_raise
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.alignment import AlignmentResult
from cinevox_services.schemas.analyses.experiment import ExperimentParameters, ExperimentResult
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.analyses.prediction import PredictRequest
from cinevox_services.schemas.enums import JobKind, Queue
from cinevox_services.schemas.options import ExtractionOptions

# A longer experiment is not urgent, so that other jobs can preempt it.
_MAX_URGENT_SECONDS = 120
_MAX_PLOTTED_CONTRAST_COUNT = 6


def plan_experiment(
    inputs: InputResolver,
    request: PredictRequest,
    model: ModelResult,
    subject: str | None,
    alignment: str | None,
) -> JobSpec:
    """One job extracts the features of all stimuli, and stores none of them."""
    contrasts = None if request.contrasts is None else [dict(c) for c in request.contrasts]
    design = experiment_design.resolve_design(request.stimuli or (), request.sets, contrasts)
    if len(design.stimuli) > (limit := inputs.settings.max_request_videos):
        raise RequestError(
            f"The request has {len(design.stimuli):,} stimuli; the limit is {limit:,}."
        )
    videos = get_all_or_raise(inputs.session, Video, sorted(set(design.stimuli)))
    has_images = any(video.kind == "image" for video in videos)
    duration = experiment_design.resolve_image_duration(request.duration, has_images)
    spaces, uploads, absent_ids, cost = model.parameters.spaces, {}, {}, 0.5
    for label, space in spaces.items():
        present = _select_present_videos(inputs, model, space, videos)
        pairs = zip(present, resolve_uploads(inputs, space, present), strict=True)
        uploads[label] = {video.id: upload_id for video, upload_id in pairs if upload_id}
        absent_ids[label] = sorted({video.id for video in videos} - {v.id for v in present})
        seconds = sum(video.duration or duration or 0 for video in present)
        cost += estimate_network_cost(inputs, space, seconds)
    if unread_ids := set.intersection(*map(set, absent_ids.values())):
        video = next(video for video in videos if video.id in unread_ids)
        kind = {"image": "a still image", "sound": "a sound file"}.get(video.kind, "silent")
        raise RequestError(
            f"{video.name} ({video.id}) is {kind}, so it has no part that the model's feature "
            f"spaces read: {', '.join(space.network for space in spaces.values())}."
        )
    parameters = ExperimentParameters(
        model=model.id,
        alignment=alignment,
        subject=subject,
        atlas=request.atlas,
        groups=_resolve_groups(inputs, request, model, subject, alignment),
        stimuli=design.stimuli,
        sets=list(design.sets.items()),
        contrasts=[{"a": contrast.a, "b": contrast.b} for contrast in design.contrasts],
        duration=duration,
        uploads=uploads,
        absent_stimuli=absent_ids,
        precision=min(space.precision for space in spaces.values()),
    )
    upload_ids = [id for ids in uploads.values() for id in ids.values()]
    return JobSpec(
        JobKind.EXPERIMENT,
        f"Predicting responses to {len(design.stimuli):,} stimuli",
        parameters.model_dump(mode="json"),
        cost,
        [model.id, alignment, request.atlas, *design.stimuli, *upload_ids],
        queue=Queue.COMPUTE if all(s.uploaded for s in spaces.values()) else Queue.NETWORK,
        is_urgent=cost <= _MAX_URGENT_SECONDS,
        # `parameters` has all uploads. With any one, the route checks that the model's are current.
        upload_id=min(upload_ids, default=None),
    )


def _select_present_videos(
    inputs: InputResolver, model: ModelResult, space: ExtractionOptions, videos: Sequence[Video]
) -> Sequence[Video]:
    """Exclude the stimuli that cannot have the part that `space` reads."""
    if space.uploaded:
        experiment_design.check_hemodynamics(model.details.hemodynamics.is_convolved, space.network)
        if image := next((video for video in videos if video.kind == "image"), None):
            raise RequestError(
                f"The model reads {space.network}, which cannot be computed from the still image "
                f"{image.name} ({image.id}). Register each stimulus at /stimuli and upload its "
                "features, or use a model without uploaded features."
            )
        return videos
    modality = inputs.get_result(NetworkResult, space.network).summary.modality
    query = select(Transcript.video).where(
        Transcript.video.in_(select_strings(v.id for v in videos))
    )
    transcribed_ids = set(inputs.session.scalars(query)) if modality == "words" else ()
    return [
        video
        for video in videos
        if video.id in transcribed_ids
        or not video.has_file
        or has_modality(modality, video.kind, video.has_sound)
    ]


def _resolve_groups(
    inputs: InputResolver,
    request: PredictRequest,
    model: ModelResult,
    subject: str | None,
    alignment: str | None,
) -> dict[str, list[str]] | None:
    if request.atlas is None:
        return None
    geometry = model.geometry
    if alignment:
        if subject is None:
            raise RequestError("The common space has no regions, so `atlas` requires `subject`.")
        geometry = inputs.get_result(AlignmentResult, alignment).details.subjects[subject].geometry
    assert geometry is not None
    return inputs.resolve_groups(request, [geometry["space"]])


def describe_methods(_: InputResolver, result: ExperimentResult) -> Iterator[str]:
    summary, counts = result.summary, []
    if summary.images:
        counts.append(f"{summary.images:,} still images of {summary.duration:g} s")
    if clip_count := summary.stimuli - summary.images:
        counts.append(f"{clip_count:,} clips")
    yield (
        f"Responses to {' and '.join(counts)} were predicted in silico, each presented alone "
        "between periods of mid-gray screen and silence. A stimulus's amplitude was the area "
        "between its predicted response and that to the gray screen, divided by its duration, in "
        "standard deviations of the training responses. Features with a memory were integrated "
        "until they had returned to baseline, and unless their time constants were fixed, "
        "for at most "
        f"{result.details.max_post_stimulus_seconds:g} s after the stimulus."
    )
    if summary.contrasts:
        yield "Sets of stimuli were contrasted by the difference of their mean amplitudes."
    if any(contrast.predicted_a_larger is not None for contrast in summary.contrasts):
        yield (
            "Each contrast was tested across stimuli (Welch's two-sided t test, with "
            "Benjamini–Hochberg correction across voxels, and separately across regions). These "
            "tests describe the model's predictions, and are not evidence about measured responses."
        )


def plot_overview(backend: Backend, result: ExperimentResult) -> bytes:
    """Plot the first contrasts as maps or, if there is none, all amplitudes as an image."""
    if not result.summary.contrasts:
        rows = RowAxis(result.details.axes["amplitude"].rows or ())
        amplitude = backend.open_array(result.arrays["amplitude"])
        return series.plot_carpet(amplitude, rows, LABELS["amplitude"])
    assert result.geometry is not None
    space = Space.from_stored(result.geometry, lambda manifest: backend.open_array(manifest).load())
    maps = backend.open_array(result.arrays["contrast"]).load()[:_MAX_PLOTTED_CONTRAST_COUNT]
    with use_output_format("png"):
        figures = {
            summary.name: brain.plot_brain_map(values, space, "contrast")
            for summary, values in zip(result.summary.contrasts, maps, strict=False)
        }
    return stacking.stack_figures(figures)


def plot_regions(_: Backend, result: ExperimentResult) -> bytes:
    return region_bars.plot_amplitudes_by_region(result.regions, result.summary.sets)


HANDLER = AnalysisHandler(
    ExperimentResult, None, describe_methods, {"experiment": plot_overview, "regions": plot_regions}
)
