"""The banded ridge solver as a scikit-learn estimator."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.encoding.banded.solver import SAMPLE_SIZE, BandedRidge
from cinevox_science.encoding.ridge.estimator import VoxelRidge
from cinevox_science.encoding.ridge.folds import Fold, list_folds

# A column is centered if its mean is below this fraction of its largest magnitude.
_CENTERING_TOLERANCE = 1e-4


class BandedVoxelRidge(VoxelRidge):
    """Ridge regression with one penalty per band of columns and per voxel.

    Each voxel averages over penalty vectors by their cross-validated errors, under a prior that is
    fitted to a seeded sample of all voxels. There is no intercept, so center X and y first.
    `bands` lists the column counts of consecutive bands; None is one band. The scale of a band has
    no effect, but its columns should share one unit. `cv` is as in `VoxelRidge`.

    Attributes:
        coef_: (voxel_count, feature_count), computed on first access.
        alpha_: (voxel_count,), the effective penalties.
        band_weights_: (band_count, voxel_count), each band's fraction of the fit.
        cv_r_: (voxel_count,), the held-out correlations.
    """

    def __init__(self, bands: Any = None, cv: Any = 5) -> None:
        self.bands, self.cv = bands, cv

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is (volume_count, feature_count); `y` is (volume_count, voxel_count), or
        (volume_count,) for one voxel."""
        dtypes = [np.float64, np.float32]
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=dtypes)
        bands, responses = [X.shape[1]] if self.bands is None else self.bands, y.reshape(len(y), -1)
        voxel_count, varying_indices = responses.shape[1], np.flatnonzero(responses.any(0))
        sample_indices = np.random.default_rng(0).permutation(varying_indices)[:SAMPLE_SIZE]
        sample = responses[:, np.sort(sample_indices)] if len(sample_indices) else responses[:, :1]
        ridge = BandedRidge(X, bands, self._build_folds(X), sample)
        axis_count = ridge.axes.project_design(X[:1]).shape[1]
        coordinates = np.empty((voxel_count, axis_count), np.float32)
        alpha, cv_r = np.empty(voxel_count), np.empty(voxel_count, np.float32)
        band_weights = np.empty((len(bands), voxel_count), np.float32)
        for block in iter_column_blocks(voxel_count, max(len(X), axis_count)):
            coordinates[block], validation = ridge.solve(responses[:, block])
            alpha[block], cv_r[block] = validation.alpha, validation.r
            band_weights[:, block] = validation.band_weights
        self.__dict__.pop("coef_", None)
        self._band_axes, self._coordinates, self._voxel_shape = ridge.axes, coordinates, y.shape[1:]
        self.alpha_, self.band_weights_, self.cv_r_ = alpha, band_weights, cv_r
        return self

    @cached_property
    def coef_(self) -> Array:
        check_is_fitted(self)
        return self._band_axes.compute_weights(self._coordinates).T.reshape(*self._voxel_shape, -1)

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        if "coef_" in vars(self):  # The caller may have modified it.
            return np.asarray(X @ self.coef_.T)
        predicted = self._band_axes.project_design(X) @ self._coordinates.T
        return np.asarray(predicted.reshape(len(X), *self._voxel_shape))

    def _build_folds(self, X: Array) -> list[Fold]:
        """If `X` is centered, exclude each fold's training mean, which reveals the test mean."""
        folds = list_folds(self._assign_folds(X))
        magnitudes = np.maximum(X.max(0), -X.min(0))
        if (np.abs(X.mean(0)) > _CENTERING_TOLERANCE * magnitudes).any():
            return folds
        for index, fold in enumerate(folds):
            training_indices = np.delete(np.arange(len(X)), fold.test_indices)
            constant = np.full((len(training_indices), 1), len(training_indices) ** -0.5)
            folds[index] = replace(fold, nuisance_bases=[(training_indices, constant)])
        return folds
