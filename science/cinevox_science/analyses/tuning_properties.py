"""The parts of a voxel's tuning that require no spatial layout: layers, columns and clips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cinevox_science.analyses.model import FittedModel
from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding.hemodynamics import FeatureScores
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.progress import Progress, scale_progress
from cinevox_science.timing.recordings import list_runs, list_training_rows
from cinevox_science.timing.runs import merge_intervals
from cinevox_science.tuning.clips import Interval, build_clip_table, find_extreme_clips
from cinevox_science.tuning.columns import (
    compute_column_stds,
    list_column_names,
    load_column_loadings,
)
from cinevox_science.tuning.fractions import VarianceSplit, is_split_by_layer
from cinevox_science.tuning.profile import RowLabels

_MAX_COLUMN_WEIGHT_COUNT = 2**29


@dataclass(frozen=True)
class ClipSource:
    """`features` by reduction, and the duration in seconds of each of their videos to search."""

    features: Mapping[str, FeatureSet]
    durations: Mapping[str, float]


@dataclass(frozen=True)
class SpaceDescription:
    """What tuning requires of a feature space, beyond the model.

    Attributes:
        spec: That of an extracted space, which may have a spatial layout.
        is_tabular, columns: As in `FeatureSet`. Only a tabular space has weights by column.
        training: A tabular space's values of the training videos, if they are available.
    """

    spec: FeatureSpec | None = None
    is_tabular: bool = False
    columns: Sequence[str] = ()
    training: FeatureSet | None = None


class PropertyCalculator:
    """`clip_options` is the count of clips of each extreme, and their duration in seconds. Without
    `clip_source`, they come from the intervals that the training runs showed."""

    def __init__(
        self,
        model: FittedModel,
        spaces: Mapping[str, SpaceDescription],
        voxel_count: int,
        clip_options: tuple[int, float],
        clip_source: ClipSource | None,
        progress: Progress,
    ) -> None:
        self._model, (self._clip_count, clip_seconds) = model, clip_options
        self.notes: list[str] = []
        runs = list_runs([*model.training, *model.pool])
        shown = merge_intervals(interval for run in runs for interval in run.intervals)
        intervals: list[Interval] = [(i.video, i.start, i.stop) for i in shown]
        scores = [reduction.load_training_scores() for reduction in model.reductions.values()]
        self.split = VarianceSplit(
            [reduction.basis for reduction in model.reductions.values()],
            to_device(np.concatenate([self._compute_variances(space) for space in scores])),
            build_clip_table(scores, intervals, 1).scores,
            scale_progress(progress, 0, 0.5),
        )
        self._clips = None
        if model.hemodynamics.is_convolved:
            self.notes.append(
                "The features are convolved already, so their delay from the stimulus is unknown "
                "and no clips are given."
            )
        else:
            if clip_source:
                scores, intervals = self._project_videos(clip_source, progress)
            self._clips = build_clip_table(scores, intervals, clip_seconds)
        self._loadings, columns, stds = self._prepare_columns(spaces, voxel_count)
        videos = self._clips.videos if self._clips else []
        self.labels = RowLabels(self._list_layer_names(), columns, stds, videos)
        self.row_count = max(len(columns), len(self._clips.bounds) if self._clips else 0)

    def compute_properties(self, weights: Tensor) -> dict[str, Array]:
        """Return arrays of `Tuning` for `weights` (component_count, voxel_count)."""
        arrays = {"layer_fraction": to_numpy(self.split.compute_layer_fractions(weights))}
        if self._loadings:
            parts = [matmul(loadings, weights[rows]) for rows, loadings in self._loadings]
            arrays["column_weights"] = to_numpy(torch.cat(parts))
        if self._clips:
            arrays |= find_extreme_clips(self._clips, weights, self._clip_count)
        return arrays

    def _list_training_rows(self, rate: float) -> list[tuple[str, int, int]]:
        return list_training_rows([*self._model.training, *self._model.pool], rate)

    def _compute_variances(self, space: FeatureScores) -> Array:
        rows = self._list_training_rows(space.rate)
        scores = np.vstack([space.scores[video][start:stop] for video, start, stop in rows])
        return np.asarray(scores.var(0))

    def _project_videos(
        self, source: ClipSource, progress: Progress
    ) -> tuple[list[FeatureScores], list[Interval]]:
        features, durations = source.features, source.durations
        scores = self._model.project_videos(
            features, list(durations), scale_progress(progress, 0.5, 1)
        )
        # The first copy of a smoothed model is the unsmoothed one.
        unsmoothed = scores[: len(self._model.reductions)]
        return unsmoothed, [(video, 0, duration) for video, duration in durations.items()]

    def _list_layer_names(self) -> list[str]:
        names = []
        for name, reduction in self._model.reductions.items():
            layers = [layer.name for layer in reduction.basis.layers]
            if is_split_by_layer(reduction.basis):
                names += [f"{name}/{layer}" if name else layer for layer in layers]
            else:
                names.append(name or "+".join(layers))
        return names

    def _prepare_columns(
        self, spaces: Mapping[str, SpaceDescription], voxel_count: int
    ) -> tuple[list[tuple[slice, Tensor]], list[str], list[float] | None]:
        """Return each tabular basis's rows of the weights with its loadings, and the names and
        the standard deviations of all their columns."""
        model, loadings, names, stds = self._model, [], list[str](), list[float]()
        for (name, reduction), rows in zip(
            model.reductions.items(), self.split.component_slices, strict=True
        ):
            basis, space = reduction.basis, spaces[name]
            if not space.is_tabular:
                continue
            if (column_count := basis.components.shape[1]) * voxel_count > _MAX_COLUMN_WEIGHT_COUNT:
                self.notes.append(
                    f"`column_weights` omits {name or 'the features'}: {column_count:,} columns × "
                    f"{voxel_count:,} voxels exceed {_MAX_COLUMN_WEIGHT_COUNT:,} values."
                )
                continue
            loadings.append((rows, load_column_loadings(basis)))
            names += list_column_names(basis, space.columns, name)
            if space.training:
                shown = self._list_training_rows(reduction.rate)
                stds += compute_column_stds(basis, space.training, shown).tolist()
        return loadings, names, stds if names and len(stds) == len(names) else None
