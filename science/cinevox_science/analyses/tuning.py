"""What drives each predicted voxel of a model: position, layers, columns and clips."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.dependence import list_other_sources
from cinevox_science.analyses.evaluation import Evaluation
from cinevox_science.analyses.model import FittedModel
from cinevox_science.analyses.result import AnalysisResult, Groups, find_regions
from cinevox_science.analyses.tuning_properties import (
    ClipSource,
    PropertyCalculator,
    SpaceDescription,
)
from cinevox_science.arrays import Array, Matrix, MemorySink, Sink, iter_column_blocks
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.errors import InputError
from cinevox_science.geometry.regions import Atlas, Region
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.statistics.inference import SIGNIFICANT_Q, compute_nan_mean
from cinevox_science.statistics.tables import Row, build_region_row
from cinevox_science.tuning.profile import (
    IMAGE_SIDE,
    POSITION_NAMES,
    RowLabels,
    TuningProfile,
    build_profile,
)
from cinevox_science.tuning.receptive_fields import ReceptiveFieldEstimator, list_spatial_bases
from cinevox_science.tuning.selection import (
    check_evaluated_model,
    check_voxel_indices,
    resolve_subject,
)

# In simulated autocorrelated noise, `cv_r` · √volume_count exceeds this in about 0.1% of voxels.
_NULL_CV_R_BOUND = 5.0
_SAMPLE_VOXEL_COUNT = 500
_TABLE_COLUMN_COUNT = 5


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(AnalysisResult):
    """The last axis of every array is all voxels; those that were not selected are NaN.

    Positions and sizes are in frame heights from the frame's center; x is rightward and y upward.
    Responses are sustained ones in z units.

    Attributes:
        selection_r: The accuracy by which voxels were selected, which every fitted voxel has.
        x, y, size: The center and the standard deviation of the Gaussian receptive field. They are
            NaN without a spatial layout, if the voxel weights the frame uniformly, or if the
            stimulus does not determine them.
        x_error, y_error: Half the width of the 68% posterior interval.
        eccentricity, polar_angle: The center in polar form; degrees counterclockwise from right.
        receptive_field: (16 · 16, voxel_count): the posterior mean of the Gaussians with a peak of
            1, on a grid over the frame, by rows from the top left.
        layer_fraction: (layer_count, voxel_count): fractions of the predicted variance.
        column_weights: (column_count, voxel_count): the response per unit of each tabular column.
        clip_video, clip_start, clip_duration, clip_response: (2 · clip_count, voxel_count): the
            clips with the highest response, then those with the lowest; each extreme first.
        labels: The names of those rows and videos.
        region_arrays: The same arrays, with the rows of `regions` on the last axis.
        pooled_subjects: The other subjects whose responses entered the weights.
        min_r: The threshold on `selection_r`, or None if an evaluation's q selected the voxels.
    """

    selection_r: Array
    x: Array
    y: Array
    size: Array
    x_error: Array
    y_error: Array
    eccentricity: Array
    polar_angle: Array
    receptive_field: Matrix
    layer_fraction: Matrix
    column_weights: Matrix | None = None
    clip_video: Matrix | None = None
    clip_start: Matrix | None = None
    clip_duration: Matrix | None = None
    clip_response: Matrix | None = None
    labels: RowLabels
    region_arrays: dict[str, Array] = field(default_factory=dict)
    subject: str | None
    pooled_subjects: list[str]
    min_r: float | None
    aspect_ratio: float | None
    voxels_selected: int

    @property
    def voxels_localized(self) -> int:
        return int(np.isfinite(self.size).sum())

    def get_profile(self, voxel_or_region: int | str, column_count: int = 10) -> TuningProfile:
        """Return the tuning of a voxel by index or of a region by name, with names for its rows."""
        if isinstance(voxel_or_region, str):
            if voxel_or_region not in (names := [row["region"] for row in self.regions]):
                raise InputError(f"There is no region {voxel_or_region!r}; expected {names[:10]}.")
            index = names.index(voxel_or_region)
            values = {name: array[..., index] for name, array in self.region_arrays.items()}
        else:
            check_voxel_indices([voxel_or_region], len(self.x))
            values = {name: np.asarray(a)[..., voxel_or_region] for name, a in self.arrays.items()}
        return build_profile(values, self.labels, column_count)


def compute_tuning(
    model: FittedModel,
    spaces: Mapping[str, SpaceDescription],
    *,
    aspect_ratio: float | None = None,
    voxels: Sequence[int] | None = None,
    evaluation: Evaluation | None = None,
    min_r: float | None = None,
    subject: str | None = None,
    alignment: Alignment | None = None,
    clip_count: int = 5,
    clip_seconds: float = 4.0,
    clip_source: ClipSource | None = None,
    atlas: Atlas | None = None,
    groups: Groups = None,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> Tuning:
    """`spaces` has the keys of `model.reductions`. Clips are from the training video by default.

    `aspect_ratio` is the frames' width over their height; without it there are no positions.
    """
    if evaluation:
        check_evaluated_model(model.id, evaluation.model)
    subject = resolve_subject(subject, evaluation.subject if evaluation else None, model.subject)
    weights, space = model.get_weights(subject, alignment)
    check_voxel_indices(voxels, weights.shape[1])
    r, min_r, is_predicted = _select_voxels(model, evaluation, min_r, subject, alignment)
    is_requested = np.isin(np.arange(len(r)), range(len(r)) if voxels is None else voxels)
    is_selected, regions = is_predicted & is_requested, find_regions(atlas, groups, space)
    calculator = PropertyCalculator(
        model,
        spaces,
        len(r),
        (clip_count, clip_seconds),
        clip_source,
        scale_progress(progress, 0, 0.2),
    )
    bases = [reduction.basis for reduction in model.reductions.values()]
    specs = [spaces[name].spec for name in model.reductions]
    spatial_bases = list_spatial_bases(bases, specs, aspect_ratio) if aspect_ratio else []
    estimator = None
    if aspect_ratio and spatial_bases and is_selected.any():
        sample = _sample_weights(weights, is_predicted, model.components)
        estimator = ReceptiveFieldEstimator(spatial_bases, calculator.split, sample, aspect_ratio)

    maps = {name: np.full(len(r), np.nan, np.float32) for name in POSITION_NAMES}
    sinks: dict[str, Sink] = defaultdict(create_sink)
    means = _RegionMeans(regions, len(r), model.components)
    # The spatial spaces alone must reach the lowest accuracy that counts as predicted.
    threshold = max(0, np.min(r[is_predicted], initial=1) if min_r is None else min_r)
    blocks = iter_column_blocks(
        len(r), max(weights.shape[0], calculator.row_count), scale_progress(progress, 0.3, 1)
    )
    for block, mask, values in _iter_weights(weights, is_selected, model.components, blocks):
        arrays = calculator.compute_properties(values)
        fields = _estimate_fields(estimator, values, r[block][mask], threshold)
        for name in POSITION_NAMES:
            maps[name][block][mask] = fields[name]
        for name, array in (arrays | {"receptive_field": fields["receptive_field"]}).items():
            sinks[name].append(_expand_columns(array, mask))
        means.add_voxels(block.start + np.flatnonzero(mask), values, fields["receptive_field"])

    region_arrays = means.compute_arrays(
        calculator, maps | {"selection_r": np.where(is_selected, r, np.nan)}
    )
    notes = calculator.notes + _list_notes(model, subject, is_selected, is_requested & ~np.isnan(r))
    if not spatial_bases:
        notes.append("No feature space has a spatial layout, so `x`, `y` and `size` are NaN.")
    return Tuning(
        selection_r=r,
        **maps,
        **{name: sink.finish() for name, sink in sinks.items()},  # type: ignore[arg-type]
        labels=calculator.labels,
        region_arrays=region_arrays,
        regions=_build_region_table(regions, region_arrays, calculator.labels, r, is_selected),
        subject=subject,
        pooled_subjects=list_other_sources(model, subject),
        min_r=min_r,
        aspect_ratio=aspect_ratio if spatial_bases else None,
        voxels_selected=int(is_selected.sum()),
        space=space,
        notes=notes,
    )


def _select_voxels(
    model: FittedModel,
    evaluation: Evaluation | None,
    min_r: float | None,
    subject: str | None,
    alignment: Alignment | None,
) -> tuple[Array, float | None, Array]:
    """Return each voxel's accuracy, the threshold on it, and the mask of predicted voxels."""
    if evaluation:
        is_predicted = evaluation.q < SIGNIFICANT_Q if min_r is None else evaluation.r > min_r
        return evaluation.r, min_r, is_predicted
    r, alignment = model.cv_r, model.resolve_alignment(alignment)
    if alignment and subject:
        r = alignment.common_space.transforms[subject].average_by_voxel(r)
    if min_r is None:
        # Volumes that are less than a second apart add almost no independent samples.
        tr = min(1, *(recording.run.tr for recording in model.training))
        min_r = round(_NULL_CV_R_BOUND / math.sqrt(model.volumes * tr), 3)
    return r, min_r, r > min_r


def _iter_weights(
    weights: Matrix, mask: Array, component_count: int, blocks: Iterator[slice]
) -> Iterator[tuple[slice, Array, Tensor]]:
    """Yield each block, its part of `mask`, and those voxels' weights (component_count, n).

    The sum over delays and smoothed copies gives the response to a sustained stimulus.
    """
    for block in blocks:
        values = np.empty((component_count, 0), np.float32)
        if (block_mask := mask[block]).any():
            values = weights[:, block][:, block_mask]
            values = values.reshape(-1, component_count, values.shape[1]).sum(0)
        yield block, block_mask, to_device(values, copy=False)


def _sample_weights(weights: Matrix, is_predicted: Array, component_count: int) -> Tensor:
    """The sample ignores `voxels`, so that a voxel's result does not depend on that field."""
    indices = np.flatnonzero(is_predicted)
    mask = np.isin(
        np.arange(len(is_predicted)), indices[:: len(indices) // _SAMPLE_VOXEL_COUNT + 1]
    )
    blocks = iter_column_blocks(len(mask), weights.shape[0])
    return torch.cat(
        [part for *_, part in _iter_weights(weights, mask, component_count, blocks)], 1
    )


def _estimate_fields(
    estimator: ReceptiveFieldEstimator | None, weights: Tensor, r: Array, threshold: float
) -> dict[str, Array]:
    arrays = {name: np.full(len(r), np.nan) for name in POSITION_NAMES}
    arrays["receptive_field"] = np.full((IMAGE_SIDE**2, len(r)), np.nan)
    if estimator and len(r):
        fractions = to_numpy(estimator.compute_spatial_fractions(weights).sum(0))
        if (mask := (fractions > 0) & (np.abs(r) * np.sqrt(fractions) >= threshold)).any():
            indices = to_device(np.flatnonzero(mask), torch.int64)
            for name, values in estimator.estimate_fields(weights[:, indices]).items():
                arrays[name][..., mask] = values
    return arrays


def _expand_columns(values: Array, mask: Array) -> Array:
    expanded = np.full((len(values), len(mask)), np.nan, np.float32, order="F")
    expanded[:, mask] = values
    return expanded


class _RegionMeans:
    """Accumulates the weights and the receptive fields of each region's selected voxels."""

    def __init__(self, regions: Sequence[Region], voxel_count: int, component_count: int) -> None:
        self._regions, self._voxel_count = regions, voxel_count
        self._weights = np.zeros((component_count, len(regions)))
        self._images = np.zeros((IMAGE_SIDE**2, len(regions)))
        self._counts = np.zeros((2, len(regions)))

    def add_voxels(self, indices: Array, weights: Tensor, images: Array) -> None:
        columns, values = np.full(self._voxel_count, -1), to_numpy(weights)
        columns[indices] = np.arange(len(indices))
        for index, region in enumerate(self._regions):
            members = columns[region.voxel_indices]
            members = members[members >= 0]
            self._weights[:, index] += values[:, members].sum(1)
            self._images[:, index] += np.nansum(images[:, members], 1)
            self._counts[:, index] += len(members), np.isfinite(images[0, members]).sum()

    def compute_arrays(
        self, calculator: PropertyCalculator, maps: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Layers, columns and clips are those of the mean response; positions are voxels' means."""
        if not self._regions:
            return {}
        mask, (voxel_counts, image_counts) = self._counts[0] > 0, self._counts
        properties = calculator.compute_properties(
            to_device(self._weights[:, mask] / voxel_counts[mask])
        )
        arrays = {name: _expand_columns(values, mask) for name, values in properties.items()}
        arrays["receptive_field"] = self._images / np.where(image_counts, image_counts, np.nan)
        for name in ("selection_r", "x", "y", "size", "eccentricity"):
            means = [compute_nan_mean(maps[name][r.voxel_indices], 0) for r in self._regions]
            arrays[name] = np.array(means)
        return {name: array.astype(np.float32) for name, array in arrays.items()}


def _build_region_table(
    regions: Sequence[Region],
    arrays: Mapping[str, Array],
    labels: RowLabels,
    r: Array,
    is_selected: Array,
) -> list[Row]:
    rows, has_positions = [], bool(regions) and np.isfinite(arrays["x"]).any()
    for index, region in enumerate(regions):
        values = {name: array[..., index] for name, array in arrays.items()}
        profile = build_profile(values, labels, _TABLE_COLUMN_COUNT)
        row = build_region_row(region, r)
        row["voxels_selected"] = int(is_selected[region.voxel_indices].sum())
        if has_positions:
            row |= {name: getattr(profile, name) for name in ("x", "y", "size", "eccentricity")}
        if len(labels.layers) > 1:
            fractions = profile.layer_fraction
            row["top_layer"] = max(fractions, key=fractions.__getitem__, default=None)
        if labels.columns:
            row["top_columns"] = ", ".join(column.name for column in profile.positive_columns)
        rows.append(row)
    return rows


def _list_notes(
    model: FittedModel, subject: str | None, is_selected: Array, is_candidate: Array
) -> list[str]:
    notes = []
    if excluded_count := int(is_candidate.sum() - is_selected.sum()):
        notes.append(
            f"The model does not predict {excluded_count:,} of {is_candidate.sum():,} voxels well "
            "enough, and their tuning is NaN. `evaluation` or `min_r` changes the selection."
        )
    if model.alignment and subject is None:
        notes.append("This is in the common space. Give `subject` for that subject's voxels.")
    return notes
