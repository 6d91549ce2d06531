"""Fitting one subject's voxel models, and predicting with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array, Matrix, MemorySink, Sink, iter_column_blocks
from cinevox_science.compute.blocks import map_within_memory
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics
from cinevox_science.encoding.isolation import isolate_folds
from cinevox_science.encoding.mixture import PenaltyMixture
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.encoding.responses import ResponseCache
from cinevox_science.encoding.ridge.solver import BYTES_PER_RESPONSE, Ridge
from cinevox_science.errors import InputError
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.timing.folds import assign_folds
from cinevox_science.timing.repeats import RepeatGroup, group_repeats
from cinevox_science.timing.runs import Run

type FoldAssigner = Callable[[Sequence[RepeatGroup]], Array]
type BlockFitter = Callable[[Array, slice, Array], tuple[Array, dict[str, Array]]]

_SAMPLED_VOXEL_COUNT = 2000
_NO_USABLE_VOXEL_MESSAGE = "All {} voxels are constant or not finite in at least one of the runs."


@dataclass(frozen=True)
class VoxelModels:
    """`weights` is (regressor_count, voxel_count); `alpha` and `cv_r` are (voxel_count,).
    Excluded voxels are NaN in all three. `fold_terms` (fold_count, voxel_count) sum to `cv_r`,
    and `alpha_grid` contains the ascending candidates. Banded ridge gives
    `space_weights` (space_count, voxel_count) and `mixture`, and with a pool `pool_weight`
    (voxel_count,) and `pool_mixture`."""

    weights: Matrix
    alpha: Array
    cv_r: Array
    fold_terms: Array
    alpha_grid: Array
    space_weights: Array | None = None
    pool_weight: Array | None = None
    mixture: PenaltyMixture | None = None
    pool_mixture: PenaltyMixture | None = None


class TrainingData:
    """One subject's runs, with repeats aligned in time.

    `recordings` contains one (volume_count, voxel_count) matrix per run. With `is_pool`, the runs
    are of several subjects, and a voxel's mean is over those that have it.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        recordings: Sequence[Matrix],
        detrend: bool = True,
        assign_folds: FoldAssigner = assign_folds,
        cache: ResponseCache | None = None,
        is_pool: bool = False,
    ) -> None:
        self._cache, self._is_pool = cache, is_pool
        self._sample: tuple[Array, Array] | None = None
        groups = group_repeats(runs)
        self.repeat_groups = [PreprocessedRepeats(group, recordings, detrend) for group in groups]
        self.folds, self.voxel_count = assign_folds(groups), recordings[0].shape[1]
        if len(np.unique(self.folds)) < 2:
            raise InputError(f"The {len(self.folds)} training volumes form 1 fold; 2 are required.")
        self.isolated_folds = isolate_folds(self.repeat_groups, self.folds)

    def build_design(self, spaces: Sequence[FeatureScores], hemodynamics: Hemodynamics) -> Array:
        """Return the regressors of all repeat groups, (volume_count, regressor_count)."""
        return np.vstack([group.build_design(spaces, hemodynamics) for group in self.repeat_groups])

    def build_ridge(
        self,
        spaces: Sequence[FeatureScores],
        hemodynamics: Hemodynamics,
        progress: Progress = ignore_progress,
        use_float32: bool = False,
    ) -> Ridge:
        """Factorize the design of `spaces` over all repeat groups; see `Ridge`."""
        design = self.build_design(spaces, hemodynamics)
        return Ridge(design, self.isolated_folds, progress=progress, use_float32=use_float32)

    def read_responses(self, block: slice) -> tuple[Array, Array]:
        """Return the z-scores (volume_count, usable_count) of the usable voxels in `block`, and
        their mask over `block`."""
        responses = self.read_block(block)
        usable_mask = np.asarray(np.isfinite(responses).all(0))
        return responses[:, usable_mask], usable_mask

    def get_sample(self, progress: Progress = ignore_progress) -> tuple[Array, Array]:
        """Return the z-scores of a seeded uniform sample of up to 2,000 usable voxels, and their
        ascending indices. It is drawn once."""
        self._sample = self._sample or self._draw_sample(progress)
        return self._sample

    def read_block(self, block: slice) -> Array:
        """Return the z-scores (volume_count, voxel_count) of `block`, NaN for unusable voxels."""
        groups, cache, is_pool = self.repeat_groups, self._cache, self._is_pool
        if cache:
            return np.vstack([cache.get_mean(group, is_pool)[:, block] for group in groups])
        return np.vstack([group.read_mean(block, is_pool) for group in groups])

    def _draw_sample(self, progress: Progress) -> tuple[Array, Array]:
        rng, voxel_indices = np.random.default_rng(0), np.empty(0, int)
        sample, sort_keys = np.empty((len(self.folds), 0), np.float32), np.empty(0)
        for block in iter_column_blocks(self.voxel_count, len(self.folds), progress):
            responses, usable_mask = self.read_responses(block)
            sort_keys = np.concatenate([sort_keys, rng.random(responses.shape[1])])
            indices = np.sort(np.argsort(sort_keys)[:_SAMPLED_VOXEL_COUNT])
            sample, sort_keys = np.hstack([sample, responses])[:, indices], sort_keys[indices]
            block_indices = block.start + np.flatnonzero(usable_mask)
            voxel_indices = np.concatenate([voxel_indices, block_indices])[indices]
        if not sample.size:
            raise InputError(_NO_USABLE_VOXEL_MESSAGE.format(self.voxel_count))
        return sample, voxel_indices


def fit_voxels(
    data: TrainingData,
    spaces: Sequence[FeatureScores],
    hemodynamics: Hemodynamics,
    *,
    sink: Sink | None = None,
    progress: Progress = ignore_progress,
) -> VoxelModels:
    """Fit one ridge model per voxel on all `spaces`. The weights are written to `sink`."""
    ridge = data.build_ridge(spaces, hemodynamics, scale_progress(progress, 0, 0.15))

    def fit_block(responses: Array, *_: object) -> tuple[Array, dict[str, Array]]:
        weights, scores = ridge.fit(responses)
        return weights, {"alpha": scores.alpha, "cv_r": scores.r, "fold_terms": scores.fold_terms}

    row_count = max(len(data.folds), len(ridge.axes))
    weights, arrays = fit_blocks(
        data, fit_block, len(ridge.axes), row_count, sink, scale_progress(progress, 0.15, 1)
    )
    alpha_grid = ridge.alphas.astype(np.float32)
    return VoxelModels(weights, alpha_grid=alpha_grid, mixture=None, pool_mixture=None, **arrays)


def fit_blocks(
    data: TrainingData,
    fit_block: BlockFitter,
    regressor_count: int,
    row_count: int,
    sink: Sink | None,
    progress: Progress,
) -> tuple[Matrix, dict[str, Array]]:
    """Return the weights and the named arrays (..., voxel_count) of all voxels; NaN if excluded.

    `fit_block` takes the responses of a block's usable voxels, the block, and their mask over it.
    `row_count` is the number of values per voxel that determines the blocks' width.
    """
    sink, arrays = sink or MemorySink(), dict[str, Array]()

    def fit_part(block: slice) -> Array:
        responses, usable_mask = data.read_responses(block)
        weights = np.full((regressor_count, len(usable_mask)), np.nan, np.float32, order="F")
        if usable_mask.any():
            weights[:, usable_mask], block_arrays = fit_block(responses, block, usable_mask)
            for name, values in block_arrays.items():
                if name not in arrays:
                    arrays[name] = np.full((*values.shape[:-1], data.voxel_count), np.nan, "f4")
                arrays[name][..., block][..., usable_mask] = values
        return weights

    for block in iter_column_blocks(data.voxel_count, row_count, progress):
        for weights in map_within_memory(fit_part, block, BYTES_PER_RESPONSE * row_count):
            sink.append(weights)
    if not arrays:
        raise InputError(_NO_USABLE_VOXEL_MESSAGE.format(data.voxel_count))
    return sink.finish(), arrays


def apply_weights(design: Array, weights: Array) -> Array:
    """Eq. 6: multiply `design` (volume_count, regressor_count) by `weights` (regressor_count,
    voxel_count). Excluded voxels are NaN."""
    return to_numpy(matmul(to_device(design, copy=False), to_device(weights, copy=False)))
