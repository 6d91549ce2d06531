"""The penalties of a fit, in a form that reproduces its weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array, Matrix


@dataclass(frozen=True)
class PenaltyMixture:
    """A voxel's weights are the sum over candidates of its coefficient times its ridge solution.

    Attributes:
        penalties: (candidate_count, band_count), which are added to the diagonal of XᵀX. An
            infinite one excludes its band.
        coefficients: (candidate_count, voxel_count); NaN for excluded voxels.
    """

    penalties: Array
    coefficients: Matrix


def select_mixtures(
    mixtures: Sequence[PenaltyMixture | None], selection: Array
) -> PenaltyMixture | None:
    """Combine fits of disjoint bands. `selection` (voxel_count,) is each voxel's, from 1."""
    if not (fits := [mixture for mixture in mixtures if mixture]):
        return None
    band_count, penalties, coefficients = fits[0].penalties.shape[1], [], []
    for index, fit in enumerate(fits):
        widths = (index * band_count, (len(fits) - index - 1) * band_count)
        penalties.append(np.pad(fit.penalties, ((0, 0), widths), constant_values=np.inf))
        coefficients.append(fit.coefficients[:, :] * (selection == index + 1))
    return PenaltyMixture(np.vstack(penalties), np.vstack(coefficients))


def convert_alphas(
    alpha: Array, selection: Array, fit_count: int, band_count: int
) -> PenaltyMixture:
    """Express plain ridge, in which `selection` picks one of `fit_count` fits, as a mixture."""
    candidates = np.unique(alpha[np.isfinite(alpha)])
    indicators = np.where(np.isnan(alpha), np.nan, alpha == candidates[:, None]).astype(np.float32)
    penalties = candidates[:, None].repeat(band_count // fit_count, 1).astype(np.float64)
    mixture = select_mixtures([PenaltyMixture(penalties, indicators)] * fit_count, selection)
    assert mixture is not None
    is_used = (mixture.coefficients[:, :] > 0).any(1)
    return PenaltyMixture(mixture.penalties[is_used], mixture.coefficients[:, :][is_used])
