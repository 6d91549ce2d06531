"""Conversion between a fitted model and the record that a model file contains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from cinevox_science.alignment.common_space import CommonSpace
from cinevox_science.alignment.transforms import RegionRotation, Transform
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.basis import Reduction
from cinevox_science.analyses.model import FittedModel
from cinevox_science.arrays import Array
from cinevox_science.encoding.hemodynamics import Hemodynamics
from cinevox_science.encoding.mixture import PenaltyMixture
from cinevox_science.encoding.reduction import Basis, LayerStatistics
from cinevox_science.geometry.space import Space
from cinevox_science.library.state import ModelState
from cinevox_science.library.videos import VideoIndex
from cinevox_science.sharing import redaction
from cinevox_science.sharing.records import (
    AlignmentRecord,
    GeometryRecord,
    HemodynamicsRecord,
    LayerRecord,
    MixtureRecord,
    ModelRecord,
    OptionsRecord,
    RecordingRecord,
    ReductionRecord,
    TransformRecord,
    VideoRecord,
)
from cinevox_science.sharing.tensor_file import Tensor, load_tensor
from cinevox_science.timing.recordings import Recording, RecordingInfo, list_videos
from cinevox_science.timing.runs import SharedClip

_COPIED_FIELDS = (
    "id",
    "time_constants",
    "volumes",
    "fraction_at_min_alpha",
    "fraction_at_max_alpha",
)


def build_record(options: OptionsRecord, state: ModelState) -> ModelRecord:
    fitted, alignment = state.fitted, state.fitted.alignment
    recordings = [*fitted.training, *fitted.pool, *(alignment.training if alignment else ())]
    keys = {key: _redact_key(key) for key in list_videos(recordings)}
    weights = fitted.layer_weights if fitted.weights is None else [fitted.weights]
    filenames = (recording.run.name.rpartition("#")[0] for recording in recordings)
    mixture, pool_mixture = (
        MixtureRecord(**vars(m)) if m else None for m in (fitted.mixture, fitted.pool_mixture)
    )
    return ModelRecord(
        options=options,
        provenance=state.provenance,
        notes=redaction.redact_notes(fitted.notes, filenames),
        spaces=state.spaces,
        reductions={
            name: _describe_reduction(reduction, state.labels[name], keys)
            for name, reduction in fitted.reductions.items()
        },
        hemodynamics=HemodynamicsRecord(**vars(fitted.hemodynamics)),
        hrf_peak_scores={
            peak: score if math.isfinite(score) else None
            for peak, score in fitted.hrf_peak_scores.items()
        },
        geometry=_describe_geometry(fitted.space),
        weights=cast(list[Tensor], [*weights]),
        arrays={n: cast(Tensor, array) for n, array in fitted.arrays.items() if n != "weights"},
        mixture=mixture,
        pool_mixture=pool_mixture,
        videos={keys[key]: _describe_video(key, state.videos, recordings) for key in keys},
        training=redaction.describe_recordings(fitted.training, keys),
        pool=redaction.describe_recordings(fitted.pool, keys),
        alignment=_describe_alignment(alignment, state.has_atlas, keys) if alignment else None,
        **{name: getattr(fitted, name) for name in _COPIED_FIELDS},
    )


def _redact_key(key: str) -> str:
    if not redaction.is_path(key):
        return key
    name = redaction.strip_directories(key).removesuffix(")")
    return f"{redaction.hash_video_name(key)[-8:]} ({name})"


def _describe_geometry(space: Space) -> GeometryRecord:
    return GeometryRecord(**space.to_stored(np.asarray))


def _describe_reduction(
    reduction: Reduction, label: str, keys: Mapping[str, str]
) -> ReductionRecord:
    basis = reduction.basis
    return ReductionRecord(
        label=label,
        layers=[LayerRecord(**vars(layer)) for layer in basis.layers],
        mean=cast(Tensor, basis.mean),
        components=cast(Tensor, basis.components),
        scores=cast(Tensor, reduction.scores),
        rows={keys[video]: rows for video, rows in reduction.rows.items()},
        training_seconds=reduction.training_seconds,
    )


def _describe_video(
    key: str, index: VideoIndex, recordings: Sequence[RecordingInfo]
) -> VideoRecord:
    names = [name for name, other in index.keys_by_name.items() if other == key]
    aliases = [name for name in names if not redaction.is_path(name)]
    digests = [digest for digest, other in index.keys_by_digest.items() if other == key]
    digests += [redaction.hash_video_name(name) for name in names if name not in aliases]
    runs = [recording.run for recording in recordings]
    fingerprint = next((run.fingerprints[key] for run in runs if key in run.fingerprints), None)
    clips = [clip for run in runs for clip in run.shared_clips.get(key, ())]
    # A server identifies a stimulus that has no file by this clip.
    clips += [
        SharedClip(f"{name} ({duration:g} s)", 0.0, duration)
        for recording in recordings
        if isinstance(recording, Recording)
        for name, duration in recording.video_durations.items()
        if name in aliases
    ]
    return VideoRecord(
        name=redaction.strip_directories(names[0] if names else key),
        aliases=aliases,
        digests=list(dict.fromkeys(digests)),
        shared_clips=list(dict.fromkeys(clips)),
        fingerprint=fingerprint,
    )


def _describe_alignment(
    alignment: Alignment, has_atlas: bool, keys: Mapping[str, str]
) -> AlignmentRecord:
    common_space, transforms = alignment.common_space, {}
    for subject, space in alignment.spaces.items():
        regions = common_space.transforms[subject].rotations
        transforms[subject] = TransformRecord(
            regions=[
                (r.name, r.first_dimension, len(r.rotation), r.rotation.shape[1]) for r in regions
            ],
            voxels=np.concatenate([region.voxel_indices for region in regions]),
            rotations=np.concatenate([region.rotation.ravel() for region in regions]),
            geometry=_describe_geometry(space),
        )
    return AlignmentRecord(
        space_id=alignment.space_id,
        transforms=transforms,
        anchors=common_space.anchor_positions,
        prior_weight=common_space.prior_weight,
        has_atlas=has_atlas,
        training=redaction.describe_recordings(alignment.training, keys),
    )


def restore_state(model: ModelRecord) -> ModelState:
    """Load all tensors into memory, so that the result does not depend on the file."""
    videos, is_per_layer = model.videos, model.options.per_layer
    tables = {
        "fingerprints": {
            key: load_tensor(v.fingerprint)
            for key, v in videos.items()
            if v.fingerprint is not None
        },
        "shared_clips": {key: v.shared_clips for key, v in videos.items() if v.shared_clips},
    }
    weights = [*map(load_tensor, model.weights)]
    arrays: dict[str, Any] = {name: load_tensor(array) for name, array in model.arrays.items()}
    labels = {name: reduction.label for name, reduction in model.reductions.items()}
    mixture, pool_mixture = (
        PenaltyMixture(load_tensor(m.penalties), load_tensor(m.coefficients)) if m else None
        for m in (model.mixture, model.pool_mixture)
    )
    fitted = FittedModel(
        notes=model.notes,
        space=model.geometry.to_space(),
        reductions={name: _restore_reduction(r, model) for name, r in model.reductions.items()},
        hemodynamics=Hemodynamics(**vars(model.hemodynamics)),
        hrf_peak_scores={k: math.nan if v is None else v for k, v in model.hrf_peak_scores.items()},
        detrend=model.options.detrend,
        ridge=model.options.ridge,
        training=_restore_recordings(model.training, "training", tables),
        pool=_restore_recordings(model.pool, "pool", tables),
        alignment=_restore_alignment(model.alignment, tables) if model.alignment else None,
        weights=None if is_per_layer else weights[0],
        layer_weights=weights if is_per_layer else (),
        space_labels=tuple(labels.values()),
        mixture=mixture,
        pool_mixture=pool_mixture,
        **arrays,
        **{name: getattr(model, name) for name in _COPIED_FIELDS},
    )
    index = VideoIndex(
        {digest: key for key, video in videos.items() for digest in video.digests},
        {alias: key for key, video in videos.items() for alias in video.aliases},
    )
    spaces = {
        label: space
        if space.weights is None
        else replace(space, weights=load_tensor(space.weights))
        for label, space in model.spaces.items()
    }
    has_atlas = bool(model.alignment and model.alignment.has_atlas)
    return ModelState(fitted, index, spaces, labels, model.provenance, has_atlas)


def _restore_reduction(reduction: ReductionRecord, model: ModelRecord) -> Reduction:
    layers = tuple(LayerStatistics(**vars(layer)) for layer in reduction.layers)
    space = model.spaces[reduction.label]
    return Reduction(
        basis=Basis(layers, load_tensor(reduction.mean), load_tensor(reduction.components)),
        scores=load_tensor(reduction.scores),
        rows=reduction.rows,
        rate=space.rate,
        offset=space.offset,
        training_seconds=reduction.training_seconds,
    )


def _restore_recordings(
    recordings: Sequence[RecordingRecord], role: str, tables: Mapping[str, Any]
) -> list[RecordingInfo]:
    return [
        RecordingInfo(r.to_run(f"{role} recording {index}", **tables), r.subject, r.space)
        for index, r in enumerate(recordings)
    ]


def _restore_alignment(alignment: AlignmentRecord, tables: Mapping[str, Any]) -> Alignment:
    transforms = {
        subject: unpack_transform(
            t.regions, load_tensor(t.voxels), load_tensor(t.rotations), t.geometry.space["voxels"]
        )
        for subject, t in alignment.transforms.items()
    }
    anchors = None if alignment.anchors is None else load_tensor(alignment.anchors)
    return Alignment(
        space_id=alignment.space_id,
        common_space=CommonSpace(transforms, anchors, alignment.prior_weight),
        spaces={subject: t.geometry.to_space() for subject, t in alignment.transforms.items()},
        training=_restore_recordings(alignment.training, "alignment", tables),
    )


def unpack_transform(
    regions: Sequence[tuple[str, int, int, int]], indices: Array, values: Array, voxel_count: int
) -> Transform:
    """The first three arguments are as in `TransformRecord`."""
    rotations = []
    for name, first_dimension, row_count, column_count in regions:
        rotation = values[: row_count * column_count].reshape(row_count, -1)
        rotations.append(RegionRotation(name, indices[:row_count], first_dimension, rotation))
        indices, values = indices[row_count:], values[rotation.size :]
    return Transform(rotations, voxel_count)
