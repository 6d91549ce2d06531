"""Banded ridge models of one subject's voxels, optionally mixed with a model of other subjects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cinevox_science.arrays import Array, Sink, iter_column_blocks
from cinevox_science.encoding.banded.pooling import PoolMixer, match_folds
from cinevox_science.encoding.banded.solver import BandedRidge, QueryRows, list_sample_indices
from cinevox_science.encoding.fitting import TrainingData, VoxelModels, fit_blocks
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics
from cinevox_science.encoding.mixture import PenaltyMixture
from cinevox_science.encoding.ridge.folds import Fold
from cinevox_science.errors import InputError
from cinevox_science.progress import Progress, ignore_progress, scale_progress

# Regressors below this fraction of their space's scores are the rounding error of a projection.
_RELATIVE_TOLERANCE = 1e-5
_TINY = np.finfo(np.float32).tiny


def list_column_spaces(spaces: Sequence[FeatureScores], hemodynamics: Hemodynamics) -> Array:
    """Return the index in `spaces` of each column of their design matrix."""
    indices = np.repeat(np.arange(len(spaces)), [space.baseline.shape[1] for space in spaces])
    return np.tile(indices, max(1, len(hemodynamics.delays)))


def fit_banded_voxels(
    data: TrainingData,
    spaces: Sequence[FeatureScores],
    hemodynamics: Hemodynamics,
    *,
    pool: TrainingData | None = None,
    mixing_mask: Array | None = None,
    sink: Sink | None = None,
    progress: Progress = ignore_progress,
) -> VoxelModels:
    """As `fit_voxels`, with one penalty per space. `pool` contains other subjects' responses in
    the same voxels, to any videos of `spaces`. `mixing_mask` selects the volumes of `data` that
    determine the pool's weight; all by default."""
    column_spaces = list_column_spaces(spaces, hemodynamics)
    bands, inverse_order = np.bincount(column_spaces).tolist(), _sort(_sort(column_spaces))
    design, (sample, voxel_indices) = _build_design(data, spaces, hemodynamics), data.get_sample()
    step = scale_progress(progress, 0, 0.15 if pool else 0.3)
    ridge, pooled = BandedRidge(design, bands, _sort_folds(data), sample, step), None
    if pool:
        selected = list_sample_indices(len(voxel_indices))
        pool_sample = _read_columns(pool, voxel_indices[selected])
        if not (shared_mask := pool_sample.any(0)).any():
            raise InputError(
                f"`pool` is constant, not finite or absent in all {len(selected)} sampled voxels "
                "of the subject."
            )
        sample, pool_sample = sample[:, selected[shared_mask]], pool_sample[:, shared_mask]
        pooled_ridge = BandedRidge(
            _build_design(pool, spaces, hemodynamics),
            bands,
            _sort_folds(pool),
            pool_sample,
            scale_progress(progress, 0.15, 0.3),
            QueryRows(design, match_folds(data, pool)),
        )
        predictions = ridge.solve(sample)[1].held_out, pooled_ridge.solve(pool_sample)[1].queried
        pooled = (
            pool,
            pooled_ridge,
            PoolMixer(_sort_folds(data), *predictions, sample, mixing_mask),
        )

    def fit_block(responses: Array, block: slice, mask: Array) -> tuple[Array, dict[str, Array]]:
        weights, validation = ridge.fit(responses)
        held_out = validation.held_out
        arrays = {"alpha": validation.alpha, "space_weights": validation.band_weights}
        arrays["mixture"] = validation.mixture
        if pooled:
            pool, pooled_ridge, mixer = pooled
            pool_responses = np.nan_to_num(pool.read_block(block)[:, mask])
            pooled_weights, pooled_validation = pooled_ridge.fit(pool_responses)
            coefficients, mixed = mixer.fit(held_out, pooled_validation.queried, responses)
            shared_mask = pool_responses.any(0)
            coefficients[:, ~shared_mask] = [[1], [0]]
            pair = held_out, pooled_validation.queried
            amplitudes = coefficients * np.array([np.linalg.norm(x, axis=0) for x in pair])
            held_out = np.where(shared_mask, mixed, held_out)
            weights = coefficients[0] * weights + coefficients[1] * pooled_weights
            arrays["mixture"] = coefficients[0] * validation.mixture
            arrays["pool_mixture"] = coefficients[1] * pooled_validation.mixture
            arrays["pool_weight"] = fraction = amplitudes[1] / amplitudes.sum(0).clip(_TINY)
            difference = pooled_validation.band_weights - validation.band_weights
            arrays["space_weights"] = validation.band_weights + fraction * difference
        fold_terms = _compute_fold_terms(held_out, responses, data.folds)
        arrays |= {"fold_terms": fold_terms, "cv_r": fold_terms.sum(0)}
        return weights[inverse_order], arrays

    row_count = max(len(column_spaces), len(design) + (len(pool.folds) if pool else 0))
    weights, arrays = fit_blocks(
        data, fit_block, len(column_spaces), row_count, sink, scale_progress(progress, 0.3, 1)
    )
    mixture = PenaltyMixture(ridge.penalties, arrays.pop("mixture"))
    pool_mixture = pooled and PenaltyMixture(pooled[1].penalties, arrays.pop("pool_mixture"))
    alpha_grid = np.sort(ridge.alphas)
    return VoxelModels(
        weights, alpha_grid=alpha_grid, mixture=mixture, pool_mixture=pool_mixture, **arrays
    )


def _sort(values: Array) -> Array:
    return np.argsort(values, kind="stable")


def _sort_folds(data: TrainingData) -> list[Fold]:
    """Return the folds with their test volumes in order of the runs' videos. The solver measures
    autocorrelation in segments of them, which must not depend on the order of the recordings."""
    groups = [group.repeat_group for group in data.repeat_groups]
    keys = [([(e.video, e.start) for e in group.events], group.times[0]) for group in groups]
    group_ranks = _sort(np.array(sorted(range(len(groups)), key=keys.__getitem__)))
    ranks = np.repeat(group_ranks, [len(group.times) for group in groups])
    return [
        replace(fold, test_indices=fold.test_indices[_sort(ranks[fold.test_indices])])
        for fold in data.isolated_folds
    ]


def _build_design(
    data: TrainingData, spaces: Sequence[FeatureScores], hemodynamics: Hemodynamics
) -> Array:
    """Return the design with each space's columns adjacent. A space that the drift and confounds
    explain entirely is zero, since the solver would amplify its rounding error."""
    bands = [data.build_design([space], hemodynamics) for space in spaces]
    for band, space in zip(bands, spaces, strict=True):
        magnitude = max(np.abs(scores).max() for scores in space.scores.values())
        if np.abs(band).max() < _RELATIVE_TOLERANCE * magnitude:
            band[:] = 0
    return np.hstack(bands)


def _read_columns(data: TrainingData, voxel_indices: Array) -> Array:
    """Return the z-scores of the ascending `voxel_indices`, with 0 for NaN."""
    columns = []
    for block in iter_column_blocks(data.voxel_count, len(data.folds)):
        indices = voxel_indices[(voxel_indices >= block.start) & (voxel_indices < block.stop)]
        columns.append(data.read_block(block)[:, indices - block.start])
    return np.asarray(np.nan_to_num(np.hstack(columns)))


def _compute_fold_terms(held_out: Array, responses: Array, folds: Array) -> Array:
    """Return each fold's term (fold_count, voxel_count) of the correlation of `held_out` with the
    centered `responses`."""
    centered = held_out - held_out.mean(0)
    centered /= np.maximum(np.abs(centered).max(0), _TINY)
    norms = np.linalg.norm(centered, axis=0) * np.linalg.norm(responses, axis=0)
    indicators = (folds == np.unique(folds)[:, None]).astype(np.float32)
    return np.asarray(indicators @ (centered * responses) / np.where(norms > 0, norms, 1))
