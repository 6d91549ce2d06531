"""Banded ridge regression, averaged in each voxel over a small set of penalty vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import matmul
from cinevox_science.compute.threads import map_across_cores
from cinevox_science.encoding.banded.averaging import (
    ModelAverager,
    build_hypotheses,
    compute_fold_moments,
    correlate_rows,
)
from cinevox_science.encoding.banded.folds import FoldOrder, build_slices
from cinevox_science.encoding.banded.search import CandidateSearch
from cinevox_science.encoding.banded.systems import (
    DualSystem,
    PrimalSystem,
    QuerySolver,
    compute_gains,
)
from cinevox_science.encoding.ridge.folds import Fold
from cinevox_science.errors import InputError
from cinevox_science.progress import Progress, ignore_progress, scale_progress

SAMPLE_SIZE = 512
_SEARCH_SAMPLE_SIZE = SAMPLE_SIZE // 2
# Every candidate's held-out predictions are in memory for one batch of voxels.
_BATCH_SIZE = 512
# Above this ratio of features to volumes, the dual form needs fewer operations per voxel.
_MAX_PRIMAL_RATIO = 0.7


@dataclass(frozen=True)
class BandedValidation:
    """Per-voxel results of a fit.

    Attributes:
        alpha: (voxel_count,), the posterior geometric mean of 1 / Σ(1 / band penalty).
        band_weights: (band_count, voxel_count), each band's fraction of the covariance between
            the fitted values and the training responses. Negative terms count as 0.
        held_out: (volume_count, voxel_count), each volume's prediction from the other folds.
        r: (voxel_count,), the correlation of `held_out` with the responses.
        queried: (query_count, voxel_count), the predictions of the `QueryRows`.
        mixture: (candidate_count, voxel_count), the coefficients on the candidates' solutions.
    """

    alpha: Array
    band_weights: Array
    held_out: Array
    r: Array
    queried: Array
    mixture: Array


@dataclass(frozen=True)
class QueryRows:
    """Rows of another design, (query_count, feature_count). Each is predicted without the fold at
    its entry in `fold_indices`, or by the full fit if that entry is the number of folds."""

    design: Array
    fold_indices: Array


@dataclass(frozen=True)
class BandAxes:
    """Maps coordinates to weights. A band's entry in `matrices` is (axis_count, column_count), or
    None if its coordinates are its weights. `sizes` are the bands' column counts."""

    sizes: Sequence[int]
    matrices: Sequence[Array | None]

    def project_design(self, design: Array) -> Array:
        """Return (row_count, axis_count), whose product with coordinatesᵀ is the prediction."""
        parts = np.split(design, np.cumsum(self.sizes)[:-1], 1)
        pairs = zip(parts, self.matrices, strict=True)
        return np.hstack([part if axes is None else part @ axes.T for part, axes in pairs])

    def compute_weights(self, coordinates: Array) -> Array:
        """Return (feature_count, voxel_count) from `coordinates` (voxel_count, axis_count)."""
        if all(axes is None for axes in self.matrices):
            return coordinates.T
        weights, start = np.empty((sum(self.sizes), len(coordinates)), np.float32), 0
        for band, axes in zip(build_slices(self.sizes), self.matrices, strict=True):
            stop = start + len(weights[band] if axes is None else axes)
            part, start = coordinates[:, start:stop].T, stop
            if axes is not None:
                part = to_numpy(matmul(to_device(axes, copy=False).T, to_device(part, copy=False)))
            weights[band] = part
        return weights


class BandedRidge:
    """Factorizes a design once, then fits any number of voxel blocks. There is no intercept.

    Args:
        design: (volume_count, feature_count), with each band's columns adjacent. The scale of a
            band has no effect on predictions.
        bands: Each band's column count.
        folds: Folds whose test volumes partition the design, or each volume's fold label.
        sample: (volume_count, sample_size), the training responses of a uniform sample of voxels.
            At most `SAMPLE_SIZE` of them determine the candidates and their prior.
        progress: Receives the completed fraction of the factorization.
        queries: Further rows to predict.

    Attributes:
        axes: Maps the coordinates that `solve` returns to weights.
        penalties: (candidate_count, band_count), in the units of `design`; inf excludes a band.
        alphas: (candidate_count,), each candidate's 1 / Σ(1 / band penalty).
        effective_count: The number of independent volumes assumed for the held-out errors.
    """

    def __init__(
        self,
        design: Array,
        bands: Sequence[int],
        folds: Sequence[Fold] | Array,
        sample: Array,
        progress: Progress = ignore_progress,
        queries: QueryRows | None = None,
    ) -> None:
        _validate_bands(bands, design.shape[1])
        self._order, band_slices = FoldOrder(folds), build_slices(bands)
        if (volume_count := len(self._order.indices)) != len(design):
            raise InputError(
                f"folds has {volume_count} volumes, but the design has {len(design)} rows."
            )
        x, magnitudes = _normalize_bands(design, self._order.indices, band_slices)
        is_primal = x.shape[1] <= _MAX_PRIMAL_RATIO * len(x)
        system_class = PrimalSystem if is_primal else DualSystem
        self._system = system_class(x, band_slices, self._order)
        self._scales = np.array(self._system.scales) / magnitudes
        matrices = [None if axes is None else to_numpy(axes) for axes in self._system.dual_axes]
        self.axes = BandAxes(tuple(bands), matrices)

        y, _ = self._order.normalize_responses(sample[:, list_sample_indices(sample.shape[1])])
        search_sample = y[:: 1 + (len(y) > _SEARCH_SAMPLE_SIZE)].contiguous()
        search = CandidateSearch(self._system, search_sample, scale_progress(progress, 0, 0.7))
        self._variances, self.effective_count = search.select_candidates(), search.effective_count
        with np.errstate(divide="ignore"):
            self.penalties = 1 / (to_numpy(self._variances) * self._scales**2)
        self.alphas = 1 / (1 / self.penalties).sum(1)
        self._solvers = list(map_across_cores(self._system.build_solver, self._variances.unbind()))
        self._query_solvers: list[QuerySolver] = []
        self._query_indices: list[Tensor] = []
        if queries:
            self._prepare_queries(queries)
        progress(0.9)

        # Means of two candidates interpolate between them.
        identity = torch.eye(len(self._solvers), device=x.device)
        first, second = torch.triu_indices(*identity.shape, device=x.device)
        mixtures = (identity[first] + identity[second]) / 2
        series, _ = self._apply_candidates(y, self._system.project(y))
        self._averager = ModelAverager(
            build_hypotheses(mixtures, compute_gains(self._variances)),
            compute_fold_moments(series, self._order.slices),
            self._order.slices,
            self.effective_count,
        )
        progress(1)

    def fit(self, responses: Array) -> tuple[Array, BandedValidation]:
        """Fit weights (feature_count, voxel_count) to `responses` (volume_count, voxel_count)."""
        coordinates, validation = self.solve(responses)
        return self.axes.compute_weights(coordinates), validation

    def solve(self, responses: Array) -> tuple[Array, BandedValidation]:
        """As `fit`, with the weights as coordinates on `axes`, (voxel_count, axis_count)."""
        starts = range(0, responses.shape[1], _BATCH_SIZE)
        batches = [responses[:, start : start + _BATCH_SIZE] for start in starts]
        outputs = zip(*map_across_cores(self._solve_batch, batches), strict=True)
        arrays = (to_numpy(torch.cat(parts)) for parts in outputs)
        coordinates, mixture, fractions, held_out, r, queried = arrays
        log_alphas, factor = np.log(self.alphas), mixture.sum(1)
        alpha = np.exp(mixture @ log_alphas / factor) / factor
        return coordinates, BandedValidation(
            alpha, fractions.T, held_out.T, r, queried.T, mixture.T
        )

    def _solve_batch(self, responses: Array) -> tuple[Tensor, ...]:
        y, norms = self._order.normalize_responses(responses)
        projected = self._system.project(y)
        series, solutions = self._apply_candidates(y, projected)
        mixtures, held_out = self._averager.average(series)
        mixture, queried = mixtures[-1], self._predict_queries(projected, mixtures) * norms
        parts, products = self._system.combine(solutions, self._variances, mixture, projected)
        for part, scale in zip(parts, self._scales, strict=True):
            part.mul_(norms * scale)
        fractions = torch.nn.functional.normalize(products.T.clamp_min(0), p=1)
        r = correlate_rows(held_out, y)
        held_out = self._order.restore(held_out * norms)
        return torch.hstack(parts), mixture, fractions, held_out, r, queried

    def _prepare_queries(self, queries: QueryRows) -> None:
        design = to_device(queries.design * np.repeat(self._scales, self.axes.sizes))
        self._query_indices = [
            to_device(np.flatnonzero(queries.fold_indices == index), torch.int64)
            for index in range(len(self._order.slices) + 1)
        ]
        rows = [design[indices] for indices in self._query_indices]
        build_solver = partial(self._system.build_query_solver, queries=rows)
        self._query_solvers = list(map_across_cores(build_solver, self._variances.unbind()))

    def _predict_queries(self, projected: Tensor, mixtures: Sequence[Tensor]) -> Tensor:
        """Return (voxel_count, query_count). `mixtures` are from `ModelAverager.average`."""
        queried = mixtures[0].new_zeros(len(mixtures[0]), sum(map(len, self._query_indices)))
        for index, solve in enumerate(self._query_solvers):
            parts = zip(self._query_indices, solve(projected), mixtures, strict=True)
            for row_indices, predicted, mixture in parts:
                queried.index_add_(1, row_indices, predicted * mixture[:, index, None])
        return queried

    def _apply_candidates(self, y: Tensor, projected: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the series for `ModelAverager.average`, and each candidate's solution."""
        series = y.new_empty(len(y), len(self._solvers) + 1, y.shape[1])
        series[:, -1] = y
        return series, [solve(projected, series[:, i]) for i, solve in enumerate(self._solvers)]


def list_sample_indices(voxel_count: int) -> Array:
    """Return up to `SAMPLE_SIZE` evenly spaced voxel indices."""
    return np.linspace(0, voxel_count - 1, min(voxel_count, SAMPLE_SIZE)).round().astype(int)


def _validate_bands(bands: Sequence[int], feature_count: int) -> None:
    sizes = np.asarray(bands)
    if not (sizes.ndim == 1 and sizes.dtype.kind in "iu" and (sizes > 0).all()):
        raise InputError(f"bands must be a list of positive integer column counts; got {bands}.")
    if sizes.sum() != feature_count:
        raise InputError(
            f"bands={bands} sum to {sizes.sum()} columns, but the design has {feature_count}."
        )


def _normalize_bands(design: Array, rows: Array, bands: Sequence[slice]) -> tuple[Tensor, Array]:
    """Return `design[rows]` in float32 with each band divided by its largest magnitude, so that
    no Gram matrix overflows, and those magnitudes."""
    magnitudes = np.array([np.abs(design[:, band]).max() for band in bands], np.float64)
    if not np.isfinite(magnitudes).all():
        index = np.flatnonzero(~np.isfinite(magnitudes))[0]
        raise InputError(f"Band {index} of the design contains NaN or infinity.")
    if not magnitudes.any():
        raise InputError(f"The features do not vary over the {len(rows)} training volumes.")
    magnitudes[magnitudes == 0] = 1
    normalized = np.empty(design.shape, np.float32)
    for band, magnitude in zip(bands, magnitudes.tolist(), strict=True):
        normalized[:, band] = design[rows, band] / magnitude
    return to_device(normalized, copy=False), magnitudes
