"""Worker task of `network` jobs."""

import hashlib
from dataclasses import asdict

from cinevox_science.analyses.network import fit_network
from cinevox_science.features.spec import C3D, PROCESS_MEMORY
from cinevox_science.features.training.clips import Clip
from cinevox_services.db.models import Video
from cinevox_services.schemas.analyses.network import (
    LabelledClip,
    NetworkDetails,
    NetworkResult,
    NetworkSummary,
    TrainRequest,
)
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.runtime.checkpointing import create_training_checkpoints


def run_task(context: TaskContext) -> TaskOutput:
    request = TrainRequest.parse_stored(context.parameters)
    spec = C3D if request.architecture == C3D.architecture else PROCESS_MEMORY
    base_key = request.base and context.get_result(NetworkResult, request.base).details.weights
    network = fit_network(
        spec,
        [_load_clip(context, clip) for clip in request.train],
        [_load_clip(context, clip) for clip in request.validation],
        base=context.fetch_file(base_key) if base_key else None,
        frame_size=request.frame_size,
        epochs=request.epochs,
        seed=request.seed,
        precision=request.precision,
        gate_inputs=request.gate_inputs,
        checkpoints=create_training_checkpoints(context),
        progress=context.start_stage("training C3D" if spec == C3D else "training the gates"),
    )
    class_count = len({str(clip.label) for clip in request.train})
    return TaskOutput(
        f"{spec.architecture} ({request.epochs} epochs, seed {request.seed})",
        NetworkSummary.from_attributes(network, **asdict(spec), classes=class_count),
        network,
        NetworkDetails(weights=context.staged_objects.put_bytes(network.weights)),
        extractor_provenance=network.provenance,
        digest=hashlib.sha256(network.weights).hexdigest(),
    )


def _load_clip(context: TaskContext, clip: LabelledClip) -> Clip:
    video = context.get_resource(Video, clip.video)
    return Clip(video.name, context.fetch_file(video.object_key), video.duration, str(clip.label))
