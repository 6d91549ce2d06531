"""Train a network on labelled clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch

from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.arrays import Array
from cinevox_science.features.extractor import ExtractorProvenance
from cinevox_science.features.networks import c3d, vgg16
from cinevox_science.features.networks.c3d_checkpoints import write_weights
from cinevox_science.features.networks.frame_extractor import get_provenance
from cinevox_science.features.spec import C3D, DEFAULT_FRAME_SIZE, FeatureSpec
from cinevox_science.features.training.c3d import train_c3d
from cinevox_science.features.training.checkpoints import NO_CHECKPOINTS, Checkpoints
from cinevox_science.features.training.clips import Clip
from cinevox_science.features.training.gates import train_gates
from cinevox_science.formats.gates import write_gates
from cinevox_science.progress import Progress, ignore_progress


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainedNetwork(AnalysisResult):
    """`weights` is the content of a safetensors file. `top1` is the validation accuracy, and
    `loss` has one value per epoch. The `cnn_` values are those of VGG16 without gates."""

    weights: bytes
    provenance: ExtractorProvenance
    top1: float
    cnn_top1: float | None = None
    loss: Array
    cnn_loss: Array | None = None


def fit_network(
    spec: FeatureSpec,
    train: Sequence[Clip],
    validation: Sequence[Clip],
    *,
    base: Path | None,
    frame_size: int | None,
    epochs: int,
    seed: int,
    precision: str,
    gate_inputs: str,
    checkpoints: Checkpoints = NO_CHECKPOINTS,
    progress: Progress = ignore_progress,
) -> TrainedNetwork:
    """Train the recurrent network's gates, or C3D from random or from `base` weights."""
    if spec != C3D:
        trunk, frame_size = vgg16.load_trunk(precision), frame_size or DEFAULT_FRAME_SIZE
        gates = train_gates(
            trunk,
            train,
            validation,
            frame_size=frame_size,
            epochs=epochs,
            seed=seed,
            scale_inputs=gate_inputs == "scaled",
            checkpoints=checkpoints,
            progress=progress,
        )
        return TrainedNetwork(
            weights=write_gates(gates.gates),
            provenance=get_provenance(trunk),
            top1=gates.top1,
            cnn_top1=gates.cnn_top1,
            loss=gates.loss,
            cnn_loss=gates.cnn_loss,
        )
    base_weights = safetensors.torch.load_file(base) if base else None
    trained = train_c3d(
        train,
        validation,
        base_weights,
        epochs=epochs,
        seed=seed,
        checkpoints=checkpoints,
        precision=precision,
        progress=progress,
    )
    note = (
        "This C3D began from random weights and was trained only on these clips. The paper's was "
        "trained on a million videos: to match it, import a checkpoint."
    )
    return TrainedNetwork(
        weights=write_weights(trained.weights),
        provenance=get_provenance(c3d.C3d(trained.weights, precision)),
        top1=trained.top1,
        loss=trained.loss,
        notes=[] if base else [note],
    )
