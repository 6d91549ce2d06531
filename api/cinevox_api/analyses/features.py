"""Job planning, methods text and figures of `features` results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.media import resolve_media
from cinevox_api.analyses.network import format_network_name, get_network_spec
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.analyses.uploaded_features import get_upload_ids, resolve_layout
from cinevox_science.features.layout import RESAMPLED_RATE, FeatureLayout
from cinevox_science.features.memory_bank import VGG16_MEMORY
from cinevox_science.features.spec import PROCESS_MEMORY, VGG16
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_services.db.models import Video
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.jobs.versions import get_current_version
from cinevox_services.schemas.analyses.features import (
    FeaturesParameters,
    FeaturesRequest,
    FeaturesResult,
)
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.enums import UPLOADED_PREFIX, JobKind, Queue
from cinevox_services.schemas.options import ExtractionOptions, NetworkOptions, StoredLayout


def plan_features(inputs: InputResolver, request: FeaturesRequest) -> JobSpec:
    space = resolve_network_options(inputs, request, video_ids=[request.video])
    (job,) = plan_extractions(inputs, [space], [request.video])
    return job


def resolve_network_options(
    inputs: InputResolver,
    options: NetworkOptions,
    version: int | None = None,
    *,
    video_ids: Sequence[str] = (),
) -> ExtractionOptions:
    """`version` is that of feature extraction, by default the current one. `video_ids` are the
    videos whose uploads determine the layout of uploaded features."""
    is_uploaded = options.network.startswith(UPLOADED_PREFIX)
    layout = resolve_layout(inputs, options.network, video_ids) if is_uploaded else None
    spec = get_network_spec(inputs, options.network)
    return ExtractionOptions.from_attributes(
        options,
        layers=spec.resolve_layers(options.layers),
        frame_size=spec.resolve_frame_size(options.frame_size),
        sampling=spec.resolve_sampling(options.sampling),
        pooling=spec.resolve_pooling(options.pooling),
        precision="fast" if layout else options.precision,
        uploaded=layout and StoredLayout.from_attributes(layout),
        features_version=version or get_current_version(JobKind.FEATURES),
    )


def plan_extractions(
    inputs: InputResolver, spaces: Iterable[ExtractionOptions], video_ids: Iterable[str]
) -> list[JobSpec]:
    """VGG16's extraction follows that of a recurrent network which computes its rows anyway."""
    videos, spaces, jobs = inputs.get_videos(video_ids), list(spaces), []
    upcoming_spaces = [
        resolve_network_options(inputs, options)
        for options in inputs.upcoming_features
        if _is_recurrent(inputs, options.network)
    ]
    for space in spaces:
        space_jobs = _plan_space(inputs, space, videos)
        sources = (s for s in (*spaces, *upcoming_spaces) if _computes_trunk(inputs, s, space))
        if source := next(sources, None):
            pairs = zip(space_jobs, _plan_space(inputs, source, videos), strict=True)
            space_jobs = [replace(job, predecessors=[source_job]) for job, source_job in pairs]
        jobs += space_jobs
    return jobs


def _is_recurrent(inputs: InputResolver, network_id: str) -> bool:
    architecture = get_network_spec(inputs, network_id).architecture
    return architecture in (PROCESS_MEMORY.architecture, VGG16_MEMORY.architecture)


def _computes_trunk(
    inputs: InputResolver, source: ExtractionOptions, trunk: ExtractionOptions
) -> bool:
    names = {"frame_size", "sampling", "precision", "features_version"}
    return (
        trunk.network == VGG16.name
        and source.model_dump(include=names) == trunk.model_dump(include=names)
        and _is_recurrent(inputs, source.network)
    )


def _plan_space(
    inputs: InputResolver, space: ExtractionOptions, videos: Sequence[Video]
) -> list[JobSpec]:
    return [
        JobSpec(
            JobKind.FEATURES,
            f"Extracting features of {video.name}",
            FeaturesParameters.from_attributes(
                space, video=video.id, **{"upload" if space.uploaded else "transcript": upload_id}
            ).model_dump(),
            estimate_network_cost(inputs, space, video.duration),
            [video.id, space.network],
            queue=Queue.COMPUTE if space.uploaded else Queue.NETWORK,
            upload_id=upload_id,
        )
        for video, upload_id in zip(videos, resolve_uploads(inputs, space, videos), strict=True)
    ]


def resolve_uploads(
    inputs: InputResolver, space: ExtractionOptions, videos: Sequence[Video]
) -> Sequence[str | None]:
    """Return each video's feature upload or transcript, or None if `space` reads its file."""
    if space.uploaded:
        return get_upload_ids(inputs, space.network, FeatureLayout(**dict(space.uploaded)), videos)
    return resolve_media(inputs, space.network, videos)


def get_space_rate(inputs: InputResolver, space: ExtractionOptions) -> float:
    """Return the rows per second of the features of `space`."""
    return (space.uploaded or inputs.get_result(NetworkResult, space.network).summary).rate


def estimate_network_cost(inputs: InputResolver, space: ExtractionOptions, seconds: float) -> float:
    """Estimate the seconds that extraction takes for `seconds` of video."""
    network = inputs.get_result(NetworkResult, space.network).summary
    factor = ((space.frame_size or 1) / (network.frame_size or 1)) ** 2
    # The recurrent network's cost is for `GATE_FRAME_RATE` frames per second with either sampling.
    if space.sampling == "mean" and network.architecture != PROCESS_MEMORY.architecture:
        factor *= GATE_FRAME_RATE
    return 0.1 + seconds * network.cost * factor


def describe_extraction(
    inputs: InputResolver, space: ExtractionOptions, weights: Sequence[str]
) -> str:
    """`weights` names the pretrained weights."""
    if layout := space.uploaded:
        columns = f"{layout.column_count:,} column{'s' * (layout.column_count > 1)}"
        coding = f", with one indicator per category of {', '.join(layout.categorical)}"
        grid = f"entered at {layout.rate:g} Hz"
        if (layout.rate, layout.offset) == (RESAMPLED_RATE, 0):
            grid += ", resampled with a triangular low-pass filter where necessary"
        return (
            f"The user-supplied features {space.network.removeprefix(UPLOADED_PREFIX)} "
            f"({columns}{coding * bool(layout.categorical)}) {grid}."
        )
    text = get_network_spec(inputs, space.network).describe_extraction(
        format_network_name(inputs, space.network),
        space.layers,
        space.frame_size,
        space.sampling,
        space.pooling,
    )
    if not weights:
        return text
    return f"{text.removesuffix('.')} (pretrained weights: {', '.join(weights)})."


def describe_methods(inputs: InputResolver, result: FeaturesResult) -> Iterator[str]:
    yield describe_extraction(inputs, result.parameters, result.provenance["pretrained"])


HANDLER = AnalysisHandler(FeaturesResult, plan_features, describe_methods)
