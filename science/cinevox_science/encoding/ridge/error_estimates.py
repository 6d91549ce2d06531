"""Bounded estimates of every alpha's held-out error, for about the cost of scoring two alphas.

With z a voxel's responses in the eigenbasis, an alpha's squared error is zᵀQz plus a constant.
Q's diagonal is applied exactly. The rest of Q changes smoothly with alpha, so a few principal
components over the alphas approximate it, and the norms of the others bound the truncation error.
A margin of a few standard errors is insufficient: drifts and spikes in the responses far exceed it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cinevox_science.compute.device import get_fast_dtype
from cinevox_science.compute.linalg import eigh, matmul
from cinevox_science.compute.threads import map_across_cores

_PANEL_ROW_COUNT = 128
# A component is dropped if its norm is below this fraction of the predictor's. A smaller fraction
# makes the estimates more expensive, and eliminates more alphas.
_TRUNCATION_TOLERANCE = 4e-4


def _get_unit_roundoff() -> float:
    return torch.finfo(get_fast_dtype()).eps / 2


class _Panel:
    """The strictly lower triangle of Q within `rows`, for every alpha.

    With U the `eigenvectors` and P a predictor, Q = (P − U)Pᵀ − PUᵀ. For each alpha,
    `truncation_bound` bounds the norm of the dropped components, and `entry_bound` the entries of
    each row.
    """

    def __init__(
        self, rows: slice, eigenvectors: Tensor, predictors: Sequence[Tensor], norms: Tensor
    ) -> None:
        self.rows, leading_vectors = rows, eigenvectors[: rows.stop].T
        forms = matmul(torch.cat([-predictor[rows] for predictor in predictors]), leading_vectors)
        forms = forms.view(len(predictors), -1, rows.stop)
        for form, predictor in zip(forms, predictors, strict=True):
            form += matmul(predictor[rows] - eigenvectors[rows], predictor[: rows.stop].T)
        flat_forms = forms.tril_(rows.start - 1).flatten(1).mul_(2 / norms)
        loadings = eigh(matmul(flat_forms, flat_forms.T).double())[1].float()
        components = matmul(loadings.T, flat_forms).view_as(forms)
        spectral_norms = torch.linalg.eigvalsh(components @ components.mT)[:, -1].sqrt()
        retained_mask, loadings = spectral_norms > _TRUNCATION_TOLERANCE, loadings * norms
        self._components = components[retained_mask].flatten(0, 1).to(get_fast_dtype())
        self._loadings = loadings[:, retained_mask]
        self.truncation_bound = loadings.abs() @ (spectral_norms * ~retained_mask)[:, None]
        self.entry_bound = self._loadings.abs() @ components[retained_mask].abs().amax(2)

    def estimate_errors(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return this panel's part of zᵀQz and the rounding bound of its sums, each
        (alpha_count, voxel_count)."""
        panel_z = z[:, None, self.rows].contiguous()
        terms = matmul(z[:, : self.rows.stop], self._components.T)
        terms = terms.view(len(z), self._loadings.shape[1], panel_z.shape[2])
        sums = (panel_z @ terms.mT)[:, 0].float().T
        return self._loadings @ sums, self._loadings.abs() @ sums.abs() * _get_unit_roundoff()


class ErrorEstimator:
    """Each of `predictors` maps z to held-out predictions; `eigenvectors` maps z to responses.
    All are (volume_count, volume_count)."""

    def __init__(self, eigenvectors: Tensor, predictors: Sequence[Tensor]) -> None:
        def compute_diagonal_and_norm(predictor: Tensor) -> tuple[Tensor, Tensor]:
            diagonal = predictor.sub(eigenvectors, alpha=2).mul_(predictor).sum(1)
            return diagonal, predictor.norm().clamp_min(1e-15)

        def build_panel(row_stop: int) -> _Panel:
            rows = slice(max(0, row_stop - _PANEL_ROW_COUNT), row_stop)
            return _Panel(rows, eigenvectors, predictors, norms[:, None])

        pairs = map_across_cores(compute_diagonal_and_norm, predictors)
        self._diagonal, norms = map(torch.stack, zip(*pairs, strict=True))
        row_stops = range(len(eigenvectors), 0, -_PANEL_ROW_COUNT)
        self._panels = list(map_across_cores(build_panel, row_stops))[::-1]
        entry_bounds = torch.hstack([panel.entry_bound for panel in self._panels])
        # Each term zᵢQᵢⱼzⱼ is rounded four times. The terms' errors are independent.
        self._squared_roundoff = (4 * _get_unit_roundoff() * entry_bounds).square()

    def estimate_errors(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return zᵀQz and its error bound, each (alpha_count, voxel_count), from `z`
        (voxel_count, volume_count)."""
        squares, low_precision_z = z.square(), z.to(get_fast_dtype())
        errors = matmul(self._diagonal, squares.T)
        bound, energy = torch.zeros_like(errors), torch.zeros_like(errors[0])
        for panel in self._panels:
            panel_energy = squares[:, panel.rows].sum(1)
            energy += panel_energy
            panel_errors, rounding_bound = panel.estimate_errors(low_precision_z)
            errors += panel_errors
            bound += rounding_bound + panel.truncation_bound * panel_energy.sqrt() * energy.sqrt()
        return errors, bound + matmul(self._squared_roundoff, squares.T).sqrt_() * energy.sqrt()
