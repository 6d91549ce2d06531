"""One subject's transform to and from the common space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from cinevox_science.arrays import Array, Matrix
from cinevox_science.encoding.fitting import FoldAssigner, TrainingData
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.timing.folds import assign_folds
from cinevox_science.timing.runs import Run


@dataclass(frozen=True)
class RegionRotation:
    """`rotation` (voxel_count, dimension_count) maps a subject's `voxel_indices` to the common
    space's dimensions that start at `first_dimension`."""

    name: str
    voxel_indices: Array
    first_dimension: int
    rotation: Array

    @property
    def dimensions(self) -> slice:
        return slice(self.first_dimension, self.first_dimension + self.rotation.shape[1])


@dataclass(frozen=True)
class Transform:
    rotations: Sequence[RegionRotation]
    voxel_count: int

    @property
    def dimension_count(self) -> int:
        return int(self.rotations[-1].dimensions.stop)

    def to_sparse_matrix(self) -> scipy.sparse.coo_array:
        """Return the matrix (voxel_count, dimension_count) that `to_common_space` multiplies by."""
        rows, columns = [], []
        for region in self.rotations:
            dimensions = np.arange(region.dimensions.start, region.dimensions.stop, dtype=np.int32)
            rows.append(region.voxel_indices.astype(np.int32).repeat(len(dimensions)))
            columns.append(np.tile(dimensions, len(region.voxel_indices)))
        values = np.concatenate([region.rotation.ravel() for region in self.rotations])
        indices = np.concatenate(rows), np.concatenate(columns)
        return scipy.sparse.coo_array((values, indices), (self.voxel_count, self.dimension_count))

    def to_common_space(self, responses: Array) -> Array:
        """Map (row_count, voxel_count) to (row_count, dimension_count). NaN is treated as zero."""
        pairs = ((responses[:, region.voxel_indices], region.rotation) for region in self.rotations)
        return np.hstack([np.nan_to_num(block) @ rotation for block, rotation in pairs])

    def to_subject_space(self, values: Array) -> Array:
        """Map (row_count, dimension_count) to (row_count, voxel_count). Voxels that were not
        aligned are NaN."""
        responses = np.full((len(values), self.voxel_count), np.nan, np.float32, order="F")
        for region in self.rotations:
            region_values = np.nan_to_num(values[:, region.dimensions])
            responses[:, region.voxel_indices] = region_values @ region.rotation.T
        return responses

    def average_by_voxel(self, values: Array) -> Array:
        """Average (..., dimension_count) to (..., voxel_count), by each voxel's squared loadings.
        NaN is ignored."""
        means = np.full((*values.shape[:-1], self.voxel_count), np.nan, np.float32)
        for region in self.rotations:
            region_values, loadings = values[..., region.dimensions], region.rotation.T**2
            sums = np.nan_to_num(region_values) @ loadings
            totals = np.isfinite(region_values) @ loadings
            means[..., region.voxel_indices] = sums / np.where(totals > 0, totals, np.nan)
        return means


def compute_common_responses(
    group: PreprocessedRepeats, subjects: Sequence[str], transforms: Mapping[str, Transform]
) -> Array:
    """Average the aligned z-scores within and then across subjects, as (volume_count,
    dimension_count). `subjects` names each run's subject."""
    repeats, times = group.repeat_group.repeats, group.repeat_group.times
    names = [subjects[repeat.index] for repeat in repeats]
    mean = np.zeros((len(times), transforms[names[0]].dimension_count), np.float32)
    for repeat, name in zip(repeats, names, strict=True):
        aligned = transforms[name].to_common_space(group.compute_z_scores(repeat, slice(None)))
        mean += aligned / (names.count(name) * len(set(names)))
    return mean


class AlignedTrainingData(TrainingData):
    """Several subjects' runs in the common space, whose dimensions replace the voxels. `subjects`
    names each run's subject."""

    def __init__(
        self,
        runs: Sequence[Run],
        recordings: Sequence[Matrix],
        subjects: Sequence[str],
        transforms: Mapping[str, Transform],
        detrend: bool = True,
        assign_folds: FoldAssigner = assign_folds,
    ) -> None:
        super().__init__(runs, recordings, detrend, assign_folds)
        self._responses = np.vstack(
            [compute_common_responses(group, subjects, transforms) for group in self.repeat_groups]
        )
        self._responses[:, ~self._responses.any(0)] = np.nan
        self.voxel_count = self._responses.shape[1]

    def read_block(self, block: slice) -> Array:
        return self._responses[:, block]
