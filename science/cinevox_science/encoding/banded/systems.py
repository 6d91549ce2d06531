"""Banded ridge at fixed penalties: the full fit, and the held-out predictions of every fold.

A candidate is one prior variance (1 / penalty) per band; 0 excludes the band. Its factorization is
a Cholesky decomposition, which costs a fraction of an eigendecomposition. Volumes are sorted by
fold, so each fold is a slice, and responses are (voxel_count, volume_count).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding.banded.folds import FoldOrder

Solver = Callable[[Tensor, Tensor], Tensor]
"""Takes `System.project(responses)` and an output tensor for the held-out predictions. Returns the
solution of the full fit, for `System.combine`."""

QuerySolver = Callable[[Tensor], list[Tensor]]
"""Takes `System.project(responses)`. Returns the predictions (voxel_count, row_count) of other
design rows: by the model without each fold, and then by the full fit."""


def compute_gains(variances: Tensor) -> Tensor:
    """Return the fraction of each band's dominant components that `variances` retain."""
    return variances / (1 + variances)


def _compute_scale(gram: Tensor) -> float:
    """Return the factor on a band's columns after which its eigenvalues λ have Σλ² / Σλ = 1.

    Equal variances then shrink each band's dominant components equally, whatever its width.
    """
    trace = float(gram.trace())
    return trace**0.5 / float(torch.linalg.vector_norm(gram, dtype=torch.float64)) if trace else 0


def _invert(matrix: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix))


class PrimalSystem:
    """For tall designs: one feature-by-feature Gram matrix per fold.

    `design` is (volume_count, feature_count); each band is multiplied in place by its entry in
    `scales`. `bands` are column slices, and the rows are sorted by `order`.
    """

    def __init__(self, design: Tensor, bands: Sequence[slice], order: FoldOrder) -> None:
        self._folds, self._order = order.slices, order
        grams = torch.stack([matmul(design[fold].T, design[fold]) for fold in self._folds])
        total = grams.sum(0)
        self.scales = [_compute_scale(total[band, band]) for band in bands]
        self._sizes = torch.tensor([band.stop - band.start for band in bands], device=design.device)
        scales = design.new_tensor(self.scales).repeat_interleave(self._sizes)
        self._design, self._bands = design.mul_(scales), bands
        self._excluded_designs = [fold.project_excluded(design) for fold in order.folds]
        # One Gram matrix without each fold, then that of all volumes.
        self._grams = [
            gram.mul_(scales).mul_(scales[:, None]) for gram in (*(total - grams), total)
        ]
        for gram, excluded in zip(self._grams, self._excluded_designs, strict=False):
            gram.sub_(matmul(excluded.T, excluded))
        self.dual_axes: list[Tensor | None] = [None] * len(bands)

    def project(self, responses: Tensor) -> Tensor:
        """Return YᵀX without each fold and then over all volumes, (fold_count + 1, voxel_count,
        feature_count)."""
        products = [matmul(responses[:, fold], self._design[fold]) for fold in self._folds]
        stacked = torch.stack([*products, torch.zeros_like(products[0])])
        torch.sub(stacked.sum(0), stacked, out=stacked)
        for index, fold in enumerate(self._order.folds):
            if fold.excluded_count:
                excluded = fold.project_excluded(responses.T)
                stacked[index] -= matmul(excluded.T, self._excluded_designs[index])
        return stacked

    def predict_held_out(self, variances: Tensor, projected: Tensor) -> Tensor:
        """Return the held-out predictions; for one block this is cheaper than `build_solver`."""
        columns, predictions = self._select_columns(variances), []
        for index, fold in enumerate(self._folds):
            factor = torch.linalg.cholesky(self._penalize_gram(index, variances))
            weights = torch.cholesky_solve(projected[index].index_select(1, columns).T, factor)
            predictions.append(matmul(weights.T, self._design[fold].index_select(1, columns).T))
        return torch.hstack(predictions)

    def build_solver(self, variances: Tensor) -> Solver:
        columns = self._select_columns(variances)
        inverses = (_invert(self._penalize_gram(i, variances)) for i in range(len(self._grams)))
        readouts = [matmul(next(inverses), self._design[fold, columns].T) for fold in self._folds]
        inverse = next(inverses)

        def solve(projected: Tensor, held_out: Tensor) -> Tensor:
            for fold, readout, products in zip(self._folds, readouts, projected, strict=False):
                held_out[:, fold] = matmul(self._select_products(products, variances), readout)
            return matmul(self._select_products(projected[-1], variances), inverse)

        return solve

    def build_query_solver(self, variances: Tensor, queries: Sequence[Tensor]) -> QuerySolver:
        """`queries` contains scaled design rows for each fold's model, and for the full fit."""
        columns, readouts = self._select_columns(variances), []
        for index, rows in enumerate(queries):
            factor = torch.linalg.cholesky(self._penalize_gram(index, variances))
            readouts.append(torch.cholesky_solve(rows[:, columns].T, factor))
        return lambda projected: [
            matmul(self._select_products(products, variances), readout)
            for products, readout in zip(projected, readouts, strict=True)
        ]

    def combine(
        self, solutions: Sequence[Tensor], variances: Tensor, mixture: Tensor, projected: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Sum the candidates' `solutions` with the coefficients `mixture` (voxel_count,
        candidate_count). Return each band's coordinates, and the products (band_count,
        voxel_count) of its fitted values with the responses."""
        sizes = self._sizes.tolist()
        weights = [mixture.new_zeros(len(mixture), size) for size in sizes]
        for solution, row, coefficients in zip(solutions, variances, mixture.T, strict=True):
            indices = row.nonzero()[:, 0].tolist()
            parts = solution.split([sizes[index] for index in indices], 1)
            for index, part in zip(indices, parts, strict=True):
                weights[index].addcmul_(part, coefficients[:, None])
        pairs = zip(weights, self._bands, strict=True)
        return weights, torch.stack([(w * projected[-1, :, band]).sum(1) for w, band in pairs])

    def _select_columns(self, variances: Tensor) -> Tensor:
        return variances.repeat_interleave(self._sizes).nonzero()[:, 0]

    def _select_products(self, products: Tensor, variances: Tensor) -> Tensor:
        parts = [products[:, band] for band, v in zip(self._bands, variances, strict=True) if v]
        return products if len(parts) == len(self._bands) else torch.hstack(parts)

    def _penalize_gram(self, index: int, variances: Tensor) -> Tensor:
        columns = self._select_columns(variances)
        gram = self._select_products(self._grams[index].index_select(0, columns), variances)
        gram.diagonal().add_(1 / variances.repeat_interleave(self._sizes)[columns])
        return gram


class DualSystem:
    """For wide designs: one volume-by-volume kernel per band. The arguments and methods are those
    of `PrimalSystem`.

    With G = (K + I)⁻¹, the dual solution is Gy, and the held-out errors of a fold h are
    (Gₕₕ)⁻¹ (Gy)ₕ, so no fold is refitted. A fold's excluded dimensions are part of h, but are not
    predicted. A band with more columns than volumes keeps dual coordinates, and its entry in
    `dual_axes` (volume_count, column_count) maps them to weights.
    """

    def __init__(self, design: Tensor, bands: Sequence[slice], order: FoldOrder) -> None:
        self._design, self._order = design, order
        self._designs = [design[:, band] for band in bands]
        self._kernels = [matmul(x, x.T) for x in self._designs]
        self.scales = [_compute_scale(kernel) for kernel in self._kernels]
        for x, kernel, scale in zip(self._designs, self._kernels, self.scales, strict=True):
            x.mul_(scale)
            kernel.mul_(scale**2)
        self.dual_axes = [x if x.shape[1] > len(x) else None for x in self._designs]

    def project(self, responses: Tensor) -> Tensor:
        return responses

    def predict_held_out(self, variances: Tensor, projected: Tensor) -> Tensor:
        held_out = torch.empty_like(projected)
        self.build_solver(variances)(projected, held_out)
        return held_out

    def build_solver(self, variances: Tensor) -> Solver:
        inverse, block_inverses = self._factorize(variances)

        def solve(responses: Tensor, held_out: Tensor) -> Tensor:
            dual = matmul(responses, inverse)
            for index, fold in enumerate(self._order.slices):
                readout = block_inverses[index][:, : fold.stop - fold.start]
                errors = matmul(self._select_removed(dual, index), readout)
                torch.sub(responses[:, fold], errors, out=held_out[:, fold])
            return dual

        return solve

    def build_query_solver(self, variances: Tensor, queries: Sequence[Tensor]) -> QuerySolver:
        inverse, block_inverses = self._factorize(variances)
        sizes = torch.tensor([x.shape[1] for x in self._designs], device=variances.device)
        column_variances = variances.repeat_interleave(sizes)
        readouts = [
            matmul(inverse, matmul(self._design, (rows * column_variances).T)) for rows in queries
        ]
        for index, block_inverse in enumerate(block_inverses):
            removed = matmul(block_inverse, self._select_removed(readouts[index].T, index).T)
            readouts[index] -= matmul(self._select_removed(inverse, index), removed)
        return lambda responses: [matmul(responses, readout) for readout in readouts]

    def combine(
        self, solutions: Sequence[Tensor], variances: Tensor, mixture: Tensor, projected: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        coordinates, products = [], []
        for index, (x, kernel) in enumerate(zip(self._designs, self._kernels, strict=True)):
            dual = torch.zeros_like(projected)
            for row in variances[:, index].nonzero()[:, 0].tolist():
                dual.addcmul_(solutions[row], mixture[:, row, None] * variances[row, index])
            is_dual = self.dual_axes[index] is not None
            coordinates.append(dual if is_dual else matmul(dual, x))
            products.append((coordinates[-1] * matmul(projected, kernel if is_dual else x)).sum(1))
        return coordinates, torch.stack(products)

    def _factorize(self, variances: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return G, and (Gₕₕ)⁻¹ for each fold h."""
        covariance = torch.eye(len(self._kernels[0]), device=variances.device)
        for kernel, variance in zip(self._kernels, variances.tolist(), strict=True):
            covariance.add_(kernel, alpha=variance)
        inverse = _invert(covariance)
        return inverse, [
            _invert(self._select_removed(self._select_removed(inverse, index).T, index))
            for index in range(len(self._order.slices))
        ]

    def _select_removed(self, rows: Tensor, fold_index: int) -> Tensor:
        """Return the coordinates of `rows` (row_count, volume_count) in a fold's test volumes, and
        then in its excluded dimensions."""
        fold, test = self._order.folds[fold_index], rows[:, self._order.slices[fold_index]]
        return (
            torch.hstack([test, fold.project_excluded(rows.T).T]) if fold.excluded_count else test
        )


System = PrimalSystem | DualSystem
