"""The ridge solver as a scikit-learn estimator."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted, validate_data

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.compute.blocks import map_within_memory
from cinevox_science.compute.device import to_numpy
from cinevox_science.compute.threads import map_across_cores
from cinevox_science.encoding.ridge.solver import BYTES_PER_RESPONSE, Ridge
from cinevox_science.errors import InputError


class VoxelRidge(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Ridge regression with one alpha per voxel, chosen by cross-validated squared error.

    There is no intercept, so center X and y first. `alphas` defaults to 15 values from 1e-5 to
    1e2 times X's largest squared singular value. `cv` is a number of contiguous folds, or a
    splitter whose test sets partition the samples, and that trains on all other samples.

    Attributes:
        coef_: (voxel_count, feature_count). Computed on first access, because a model with more
            features than volumes is smaller without it.
        alpha_: (voxel_count,), the selected penalties.
        cv_r_: (voxel_count,), the held-out correlations.
    """

    def __init__(self, alphas: Any = None, cv: Any = 5) -> None:
        self.alphas, self.cv = alphas, cv

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is (volume_count, feature_count); `y` is (volume_count, voxel_count), or
        (volume_count,) for one voxel."""
        dtypes = [np.float64, np.float32]
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=dtypes)
        alphas = None if self.alphas is None else np.asarray(self.alphas, np.float64).ravel()
        if alphas is not None and not (alphas.size and np.all((alphas > 0) & (alphas < np.inf))):
            raise InputError(f"alphas must be positive and finite; got {self.alphas}.")
        ridge, responses = Ridge(X, self._assign_folds(X), alphas), y.reshape(len(y), -1)
        voxel_count, axes = responses.shape[1], to_numpy(ridge.axes)
        coordinates = np.empty((voxel_count, axes.shape[1]), np.float32)
        alpha, cv_r = np.empty(voxel_count), np.empty(voxel_count, np.float32)

        def fit_part(block: slice) -> None:
            block_coordinates, validation = ridge.solve(responses[:, block])
            coordinates[block] = to_numpy(block_coordinates)
            alpha[block], cv_r[block] = validation.alpha, validation.r

        def fit_block(block: slice) -> None:
            list(map_within_memory(fit_part, block, BYTES_PER_RESPONSE * len(X)))

        # By default numpy's and torch's idle threads spin, and compete for the cores.
        list(map_across_cores(fit_block, list(iter_column_blocks(voxel_count, max(X.shape)))))
        self.__dict__.pop("coef_", None)
        self._axes, self._coordinates = axes, coordinates.reshape(*y.shape[1:], -1)
        self.alpha_, self.cv_r_ = alpha, cv_r
        return self

    @cached_property
    def coef_(self) -> Array:
        check_is_fitted(self)
        return np.asarray(self._coordinates @ self._axes.T)

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        if "coef_" in vars(self):  # The caller may have modified it.
            return np.asarray(X @ self.coef_.T)
        return np.asarray(X @ self._axes @ self._coordinates.T)

    def _assign_folds(self, X: Array) -> Array:
        splits = list(check_cv(self.cv).split(X))
        test_indices = np.concatenate([test for _, test in splits])
        is_complementary = all(len(train) + len(test) == len(X) for train, test in splits)
        if not (is_complementary and np.array_equal(np.sort(test_indices), np.arange(len(X)))):
            raise InputError(f"cv={self.cv} must test each sample once and train on the rest.")
        folds = np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])
        return np.asarray(folds[np.argsort(test_indices)])
