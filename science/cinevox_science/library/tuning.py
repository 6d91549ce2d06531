"""Tuning, on the library's objects."""

from collections.abc import Sequence
from dataclasses import replace

from cinevox_science.analyses import tuning
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.evaluation import Evaluation
from cinevox_science.analyses.result import Groups
from cinevox_science.analyses.tuning_properties import ClipSource, SpaceDescription
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.formats.video import probe_video
from cinevox_science.geometry.regions import Atlas
from cinevox_science.library.model import EncodingModel, Features
from cinevox_science.library.videos import check_video, rename_videos
from cinevox_science.progress import Progress, ignore_progress
from cinevox_science.timing.recordings import list_videos
from cinevox_science.tuning.layout import has_unit_positions, resolve_aspect_ratio


def compute_tuning(
    model: EncodingModel,
    features: Features,
    *,
    voxels: Sequence[int] | None = None,
    evaluation: Evaluation | None = None,
    min_r: float | None = None,
    subject: str | None = None,
    alignment: Alignment | None = None,
    videos: Sequence[str] | None = None,
    clip_count: int = 5,
    clip_seconds: float = 4.0,
    aspect_ratio: float | None = None,
    atlas: Atlas | None = None,
    groups: Groups = None,
    progress: Progress = ignore_progress,
) -> tuning.Tuning:
    """Find what drives each predicted voxel: its receptive field, layers, columns and clips.

    Args:
        features: The model's feature spaces. Those of the training videos give the frames' aspect
            ratio and the columns' standard deviations.
        voxels: Only these indices; the others are NaN.
        evaluation: Select the voxels with q < 0.01 in it, in place of the model's `cv_r`.
        min_r: Select the voxels above this accuracy. By default `cv_r` must exceed that of noise.
        subject, alignment: For a model in a common space, as in `predict`.
        videos: Search these videos of `features` for clips, in place of the training video.
        clip_count, clip_seconds: The number of clips of each extreme, and their duration.
        aspect_ratio: The displayed width over the height; the training videos' by default.
    """
    if not (clip_count >= 1 and clip_seconds >= 1 and (aspect_ratio is None or aspect_ratio > 0)):
        raise InputError(
            "`clip_count` and `clip_seconds` must be at least 1, and `aspect_ratio` positive; got "
            f"{clip_count=}, {clip_seconds=} and {aspect_ratio=}."
        )
    spaces, fitted, state = model.check_spaces(features), model.fitted, model.state
    first_space = next(iter(spaces.values()))
    common_names = [n for n in first_space.values if all(n in s.values for s in spaces.values())]
    keys = state.videos.copy().add_videos(spaces, common_names)
    training_keys = set(list_videos([*fitted.training, *fitted.pool]))
    training = {name: key for name, key in keys.items() if key in training_keys}
    has_training = set(training.values()) == training_keys
    sources = [s.source for s in spaces.values() if s.source and has_unit_positions(s.source.spec)]
    if sources and not aspect_ratio:
        paths = [sources[0].media[name].path for name in training]
        infos = [probe_video(path) for path in paths if path.is_file()]
        aspect_ratio = resolve_aspect_ratio((info.width, info.height) for info in infos)
    by_reduction = {name: spaces[label] for name, label in state.labels.items()}
    clip_source = None
    if videos:
        for video in (videos := [videos] if isinstance(videos, str) else videos):
            check_video(spaces, video)
        clip_source = ClipSource(by_reduction, {v: first_space.durations[v] for v in videos})
    result = tuning.compute_tuning(
        fitted,
        {
            name: _describe_space(space, rename_videos(space, training) if has_training else None)
            for name, space in by_reduction.items()
        },
        aspect_ratio=aspect_ratio,
        voxels=voxels,
        evaluation=evaluation,
        min_r=min_r,
        subject=subject,
        alignment=alignment,
        clip_count=clip_count,
        clip_seconds=clip_seconds,
        clip_source=clip_source,
        atlas=atlas,
        groups=groups,
        progress=progress,
    )
    if clip_source:
        return result
    names = {key: name for name, key in (state.videos.keys_by_name | training).items()}
    video_names = [names.get(key, key) for key in result.labels.videos]
    return replace(result, labels=replace(result.labels, videos=video_names))


def _describe_space(space: FeatureSet, training: FeatureSet | None) -> SpaceDescription:
    spec = space.source.spec if space.source else None
    return SpaceDescription(spec, space.is_tabular, space.columns, training)
