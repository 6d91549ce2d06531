"""Job planning, methods text and figures of `network` results."""

from collections.abc import Iterator

from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.reporting.formatting import format_percent
from cinevox_science.analyses.validation import check_training_clips
from cinevox_science.features.spec import C3D, PROCESS_MEMORY, FeatureSpec
from cinevox_science.features.transformers import hub
from cinevox_science.figures import series
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_services.backend import Backend
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.network import NetworkResult, TrainRequest
from cinevox_services.schemas.enums import JobKind, Queue

_NAMES = {
    "vgg16": "VGG16",
    "process-memory": "the recurrent network",
    "c3d": "C3D",
    "vgg16-memory": "Cinevox's fixed-memory VGG16",
}


def plan_training(inputs: InputResolver, request: TrainRequest) -> JobSpec:
    clips = [*request.train, *request.validation]
    for video in (videos := inputs.get_videos(clip.video for clip in clips)):
        video.require_frames("Training a network")
    names = {video.id: f"{video.name} ({video.id})" for video in videos}
    train, validation = (
        sorted(split, key=lambda clip: (clip.video, str(clip.label)))
        for split in (request.train, request.validation)
    )
    check_training_clips(
        *([(names[c.video], str(c.label)) for c in split] for split in (train, validation))
    )
    if request.base:
        base = inputs.get_result(NetworkResult, request.base).summary.architecture
        if not request.architecture == base == C3D.architecture:
            raise RequestError(
                f"Only C3D is fine-tuned, from a C3D `base`; {request.base} is {base}."
            )
    spec = C3D if request.architecture == C3D.architecture else PROCESS_MEMORY
    frame_size = spec.resolve_frame_size(request.frame_size)
    gate_inputs = "raw" if spec == C3D else request.gate_inputs
    parameters = TrainRequest.from_attributes(
        request, train=train, validation=validation, frame_size=frame_size, gate_inputs=gate_inputs
    )
    label, input_ids = f"Training the {request.architecture} network", [request.base, *names]
    cost = 1 + request.epochs * spec.cost * sum(video.duration for video in videos)
    return JobSpec(
        JobKind.NETWORK, label, parameters.model_dump(), cost, input_ids, queue=Queue.NETWORK
    )


def get_network_spec(inputs: InputResolver, id: str) -> FeatureSpec:
    return FeatureSpec.from_summary(dict(inputs.get_result(NetworkResult, id).summary))


def format_network_name(inputs: InputResolver, id: str) -> str:
    """Omits a repository's commit, which the methods text gives with the pretrained weights."""
    spec = get_network_spec(inputs, id)
    if spec.architecture in hub.ARCHITECTURES:
        return hub.parse_variant(spec.variant)[0]
    return _NAMES.get(spec.architecture, id)


def describe_methods(_: InputResolver, result: NetworkResult) -> Iterator[str]:
    request, summary = result.parameters, result.summary
    if is_recurrent := summary.architecture == PROCESS_MEMORY.architecture:
        yield (
            "The recurrent network was VGG16 with gated process memory (Shi et al., 2018), run at "
            f"{GATE_FRAME_RATE} steps a second."
        )
    subject = (
        "Its gates were" if is_recurrent else f"{_NAMES.get(summary.architecture, result.id)} was"
    )
    if request:
        epochs = f"{request.epochs} epoch{'s' * (request.epochs > 1)}"
        yield (
            f"{subject} {'fine-tuned' if request.base else 'trained'} for {epochs} on "
            f"{len(request.train):,} clips of {summary.classes} classes, reaching an accuracy of "
            f"{format_percent(summary.top1 or 0, 3)} on the validation clips (n = "
            f"{len(request.validation):,})."
        )
        if request.gate_inputs == "scaled":
            yield "In training, each layer entered the gates scaled to a root mean square of 0.04."
    elif result.digest:
        yield f"{subject} imported (SHA-256 {result.provenance['inputs']['file'][:12]})."


def plot_loss(backend: Backend, result: NetworkResult) -> bytes:
    return series.plot_losses({n: backend.open_array(m).load() for n, m in result.arrays.items()})


HANDLER = AnalysisHandler(NetworkResult, plan_training, describe_methods, {"loss": plot_loss})
