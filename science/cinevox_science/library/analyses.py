"""Maps, decoding and training, on the library's objects."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from cinevox_science.analyses import decoding, maps
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.comparison import Comparison
from cinevox_science.analyses.evaluation import Evaluation
from cinevox_science.analyses.gates import GateMemory, record_gate_memory
from cinevox_science.analyses.likelihood_maps import TrainingFeatures
from cinevox_science.analyses.network import TrainedNetwork, fit_network
from cinevox_science.analyses.result import Groups
from cinevox_science.analyses.validation import (
    check_mapped_model,
    check_training_clips,
    resolve_fixed_horizon,
    resolve_horizon,
    select_mapped_recordings,
)
from cinevox_science.errors import InputError
from cinevox_science.features.extract import PRECISIONS
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.memory_bank import VGG16_MEMORY
from cinevox_science.features.spec import C3D, PROCESS_MEMORY
from cinevox_science.features.training.clips import Clip
from cinevox_science.formats.hashing import hash_file
from cinevox_science.formats.video import probe_video
from cinevox_science.geometry.regions import Atlas
from cinevox_science.library.cross_validation import IndexedCrossValidation
from cinevox_science.library.inputs import FilePath
from cinevox_science.library.model import EncodingModel, Features, Recordings, describe_spaces
from cinevox_science.library.videos import VideoIndex, rename_videos
from cinevox_science.maps.fixed_memory import FixedMemory
from cinevox_science.progress import Progress, ignore_progress
from cinevox_science.timing.recordings import list_videos


def compute_maps(
    model: EncodingModel,
    features: FeatureSet,
    evaluation: Evaluation,
    *,
    method: maps.Method = "likelihood",
    q: float | None = None,
    min_r: float | None = None,
    horizon: float | None = None,
    timescale: bool = False,
    feedforward: FeatureSet | None = None,
    comparison: Comparison | None = None,
    atlas: Atlas | None = None,
    groups: Groups = None,
    alignment: Alignment | None = None,
    progress: Progress = ignore_progress,
) -> maps.VoxelMaps:
    """Map each well-predicted voxel's level, and with a recurrent network its window.

    Args:
        model: For a cross-validation, the one that supplied its options. It need not be fitted.
        features: The features of the model's training videos and of the evaluation's videos.
        method: "likelihood", or the paper's "weights".
        q, min_r: Map the voxels below this q (0.01 by default), or above this r.
        horizon: The longest window in seconds: 60, or with trained gates half the shortest test
            video if that is less.
        timescale: Also map the time constant of a linear filter on `feedforward`.
        feedforward: Features without memory of the training videos. They are required with
            trained gates: VGG16's, with the same options. Otherwise `features` is the default.
        comparison: Adds each map's correlation with its `delta_z`.
        alignment: The one that the evaluation was given, if any.
    """
    if isinstance(evaluation, IndexedCrossValidation):
        fitted, index, signatures = None, evaluation.videos, evaluation.signatures
    else:
        fitted, index, signatures = model.fitted, model.state.videos, model.state.signatures
    check_mapped_model(model.per_layer, len(signatures), method == "weights" and not fitted)
    if method not in get_args(maps.Method):
        raise InputError(f"`method` is {method!r}; expected one of {get_args(maps.Method)}.")
    if (actual := describe_spaces({"": features})) != signatures:
        raise InputError(f"`features` is {actual}; the model was fitted on {signatures}.")
    training_videos = list_videos(
        select_mapped_recordings(fitted.training if fitted else (), evaluation.recordings)
    )
    select_videos = partial(_select_training_videos, index, training_videos)
    source, training = features.source, None
    memory: GateMemory | FixedMemory | None = None
    is_recurrent = bool(source and source.spec == PROCESS_MEMORY)
    if method == "likelihood" or timescale:
        if is_recurrent and (
            feedforward is None or feedforward.unit_counts != features.unit_counts
        ):
            raise InputError(
                "Maps of the recurrent network require `feedforward`: VGG16's features of the "
                f"training videos, with the unit counts {features.unit_counts}; got {feedforward}."
            )
        own = select_videos(features, "features")
        training = TrainingFeatures(
            own,
            select_videos(feedforward, "feedforward") if feedforward else own,
            model.hemodynamics == "none",
        )
    if source and is_recurrent:
        keys = index.copy().add_videos({"": features}, sorted(source.media))
        media = {keys[name]: source.media[name] for name in keys}
        if missing := set(videos := list_videos(evaluation.recordings)) - media.keys():
            raise InputError(f"`features` lacks the test video {min(missing)!r}.")
        horizon = resolve_horizon(horizon, [(key, media[key].duration) for key in videos])
        memory = record_gate_memory(source.extractor, [media[key] for key in videos], horizon)
    elif source and source.spec == VGG16_MEMORY:
        memory = FixedMemory(resolve_fixed_horizon(horizon))
    elif horizon:
        raise InputError(f"`horizon` is {horizon}, but `features` come from no network with gates.")
    layers = source.spec.layers if source else features.unit_counts
    return maps.compute_maps(
        fitted,
        evaluation,
        {layer: level for level, layer in enumerate(layers, 1)},
        method=method,
        features=training,
        is_scaled=model.scaling == "layer",
        q=q,
        min_r=min_r,
        memory=memory,
        timescale=timescale,
        comparison=comparison,
        atlas=atlas,
        groups=groups,
        alignment=alignment,
        progress=progress,
    )


def _select_training_videos(
    index: VideoIndex, videos: Sequence[str], features: FeatureSet, name: str
) -> FeatureSet:
    """Return the training `videos` under their keys. `name` is the parameter's."""
    keys = index.copy().add_videos({"": features}, sorted(features.values))
    if missing := set(videos) - set(keys.values()):
        raise InputError(f"`{name}` lacks the training video {min(missing)!r}.")
    return rename_videos(features, {video: key for video, key in keys.items() if key in videos})


def decode_responses(
    model: EncodingModel | IndexedCrossValidation,
    features: Features | None = None,
    recordings: Recordings | None = None,
    *,
    window: int = 1,
    voxels: int = 1000,
    alignment: Alignment | None = None,
) -> decoding.Decoding:
    """Identify held-out responses in windows of `window` volumes, on the best `voxels` voxels.

    `model` may be a cross-validation, which takes no `features`, `recordings` or `alignment`.
    """
    if isinstance(model, IndexedCrossValidation):
        if features or recordings or alignment:
            raise InputError("A cross-validation takes no `features`, `recordings` or `alignment`.")
        return decoding.decode_folds(model, window=window, voxel_count=voxels)
    if features is None or recordings is None:
        raise InputError("Decoding with a model requires `features` and `recordings`.")
    spaces, test, alignment = model.bind_test(features, recordings, alignment)
    return decoding.decode_responses(
        model.fitted, spaces, test, window=window, voxel_count=voxels, alignment=alignment
    )


def train_network(
    train: Mapping[FilePath, str | int],
    validation: Mapping[FilePath, str | int],
    architecture: str = PROCESS_MEMORY.architecture,
    *,
    base: FilePath | None = None,
    frame_size: int | None = None,
    epochs: int = 12,
    seed: int = 0,
    precision: str = "fast",
    gate_inputs: Literal["scaled", "raw"] = "scaled",
    progress: Progress = ignore_progress,
) -> TrainedNetwork:
    """Train the recurrent network's gates, or C3D. The result's `weights` are a file's content.

    Args:
        train, validation: Each clip's path and its label.
        architecture: "process-memory" or "c3d".
        base: The path of C3D weights from an earlier call, or from the server, to fine-tune.
        frame_size: The frame side in pixels.
        gate_inputs: "raw" is the paper's recipe, under which most gates saturate.
    """
    spec = {spec.architecture: spec for spec in (PROCESS_MEMORY, C3D)}.get(architecture)
    if (
        spec is None
        or (base and spec != C3D)
        or epochs < 1
        or precision not in PRECISIONS
        or gate_inputs not in ("scaled", "raw")
        or not validation
    ):
        raise InputError(
            "Training requires `architecture` 'process-memory' or 'c3d' ('c3d' with a `base`), "
            f"`epochs` >= 1, `precision` in {PRECISIONS}, `gate_inputs` 'scaled' or 'raw', and "
            f"`validation` clips; got {architecture=}, {base=}, {epochs=}, {precision=}, "
            f"{gate_inputs=} and {len(validation)} clips."
        )
    # Clips are named and ordered by content, as on the server.
    splits = [
        sorted(
            (hash_file(Path(path))[:20], str(label), Path(path)) for path, label in clips.items()
        )
        for clips in (train, validation)
    ]
    names = {digest: f"{path.name} ({digest})" for split in splits for digest, _, path in split}
    check_training_clips(
        *([(names[digest], label) for digest, label, _ in split] for split in splits)
    )
    return fit_network(
        spec,
        *(
            [Clip(p.name, p, probe_video(p).duration, label) for _, label, p in split]
            for split in splits
        ),
        base=Path(base) if base else None,
        frame_size=spec.resolve_frame_size(frame_size),
        epochs=epochs,
        seed=seed,
        precision=precision,
        gate_inputs=gate_inputs,
        progress=progress,
    )
