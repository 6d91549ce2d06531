"""Phase randomization within runs, pooled over runs. The statistic is the sum of the runs' r.

Fourier coefficients are correlated once drift and confounds are removed from a finite run, which
makes the test liberal. Each run is therefore expanded in the sinusoid-like vectors that remain
uncorrelated. A surrogate rotates each narrow band of them at random, which preserves its power.
The null distribution has a known cumulant generating function, so p needs no draws.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import torch
from scipy.special import ive
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import matmul
from cinevox_science.statistics.correlation import normalize_columns

# The sines and cosines of two adjacent frequencies. Narrower bands lose power on short runs, and
# in wider ones the noise spectrum is not flat.
BAND_SIZE = 4
MIN_P_VALUE = 1e-30
_REFERENCE_TIME_CONSTANT_SECONDS = 4.0
# Longer runs are split, since the eigendecomposition is cubic in the volume count.
_MAX_SEGMENT_VOLUME_COUNT = 1024
_RANK_TOLERANCE = 1e-6
# The saddlepoint formula is singular at z = 0, where the normal approximation is accurate.
_MIN_SADDLEPOINT_Z = 0.05
_MAX_NEWTON_STEP_COUNT, _NEWTON_TOLERANCE = 50, 1e-3
# The nodes of the cumulant generating function's table are geometrically spaced.
_MIN_NODE, _NODE_LOG_STEP, _NODE_COUNT = 1e-4, 1e-3, 25_000


class SpectralBasis:
    """The bands of one repeat group, whose volumes were acquired at `times`, in seconds.

    `nuisance_bases` contains the columns (volume_count, column_count) that were projected out of
    each repeat.
    """

    def __init__(self, times: Array, nuisance_bases: Sequence[Array]) -> None:
        self._segments: list[tuple[slice, Tensor, Tensor]] = []
        segment_count = math.ceil(len(times) / _MAX_SEGMENT_VOLUME_COUNT)
        for indices in np.array_split(np.arange(len(times)), segment_count):
            rows = slice(indices[0], indices[-1] + 1)
            variances, vectors = _decompose_noise(times[rows], [b[rows] for b in nuisance_bases])
            # Flattens the noise within a band: halfway between white noise and the reference.
            scales = to_device(variances[:, None] ** 0.25)
            self._segments.append((rows, to_device(np.ascontiguousarray(vectors.T)), scales))

    def compute_cross_spectrum(self, predicted: Array, measured: Array) -> tuple[Tensor, Tensor]:
        """Return the correlation (voxel_count,) of two (volume_count, voxel_count) arrays, and the
        largest contribution to it that a rotation can give each band, (band_count, voxel_count)."""
        a, b = (to_device(normalize_columns(series)) for series in (predicted, measured))
        products, amplitudes = [], []
        for rows, vectors, scales in self._segments:
            shape = (len(vectors) // BAND_SIZE, BAND_SIZE, a.shape[1])
            bands_a = matmul(vectors, a[rows]).mul_(scales).view(shape)
            bands_b = matmul(vectors, b[rows]).div_(scales).view(shape)
            products.append((bands_a * bands_b).sum((0, 1)))
            amplitudes.append((bands_a.square().sum(1) * bands_b.square().sum(1)).sqrt())
        return torch.stack(products).sum(0), torch.cat(amplitudes)


def compute_phase_p_values(
    cross_spectra: Iterable[tuple[Tensor, Tensor]], null_scale: Array | None = None
) -> Array:
    """Return the one-sided p (voxel_count,) from each run's `compute_cross_spectrum`.
    `null_scale` (voxel_count,) multiplies the null distribution."""
    products, run_amplitudes = zip(*cross_spectra, strict=True)
    statistic, amplitudes = torch.stack(products).sum(0).double(), torch.cat(run_amplitudes).T
    if null_scale is not None:
        statistic /= to_device(null_scale, torch.float64)
    amplitudes = amplitudes.contiguous().double()
    deviation = (amplitudes.square().sum(1) / BAND_SIZE).sqrt()
    z = statistic / deviation
    mask = z.abs() > _MIN_SADDLEPOINT_Z
    magnitude = _compute_saddlepoint_z(amplitudes[mask] / deviation[mask, None], z[mask].abs())
    z[mask] = magnitude * z[mask].sign()
    p = torch.special.log_ndtr(-z).exp().clamp(min=MIN_P_VALUE)
    return to_numpy(torch.where(deviation == 0, 1.0, p))


def _decompose_noise(times: Array, nuisance_bases: Sequence[Array]) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of exponentially autocorrelated noise after the
    nuisance projections: whole bands, from the lowest frequency to the highest."""
    reference = np.exp(-np.abs(times - times[:, None]) / _REFERENCE_TIME_CONSTANT_SECONDS)
    covariance = np.zeros_like(reference)
    for columns in nuisance_bases:
        vectors, singular_values, _ = np.linalg.svd(columns.astype(np.float64), False)
        basis = vectors[:, singular_values > _RANK_TOLERANCE]
        residual = reference - basis @ (basis.T @ reference)
        covariance += residual - (residual @ basis) @ basis.T
    variances, vectors = np.linalg.eigh(covariance / len(nuisance_bases))
    count = int(np.sum(variances > _RANK_TOLERANCE)) // BAND_SIZE * BAND_SIZE
    return variances[::-1][:count], vectors[:, ::-1][:, :count]


def _compute_saddlepoint_z(amplitudes: Tensor, statistic: Tensor) -> Tensor:
    """Return the normal deviate with the tail probability of `statistic` (voxel_count,) in the sum
    of amplitude * cos(angle), by Barndorff-Nielsen's r*. `amplitudes` (voxel_count, band_count)
    are scaled so that this sum has unit variance.

    The cumulant generating function's derivative is concave, so Newton's method converges from
    below.
    """
    statistic = torch.minimum(statistic, (1 - 1e-4) * amplitudes.sum(1))
    z, tilt = torch.empty_like(statistic), statistic.clone()
    indices = torch.arange(len(z), device=z.device)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        cumulants, means, variances = evaluate_cumulant_function(amplitudes * tilt[:, None])
        variance = variances.mul_(amplitudes).mul_(amplitudes).sum(1)
        step = (statistic - means.mul_(amplitudes).sum(1)) / variance
        root = (2 * (tilt * statistic - cumulants.sum(1))).sqrt()
        z[indices] = root + ((tilt + step) * variance.sqrt() / root).log() / root
        if not (mask := step.abs() > _NEWTON_TOLERANCE * tilt).any():
            break
        indices, amplitudes, statistic = indices[mask], amplitudes[mask], statistic[mask]
        tilt = (tilt + step)[mask]
    return z


def evaluate_cumulant_function(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return log(2 I1(x) / x) and its first two derivatives, for float64 `x` >= 0. It is the
    cumulant generating function of the cosine between random directions in four dimensions.

    A Taylor expansion at the nearest node is several times as fast as the Bessel functions.
    """
    positions = x.log().sub_(math.log(_MIN_NODE)).div_(_NODE_LOG_STEP).add_(0.5)
    indices = positions.nan_to_num_(0).clamp_(0, _NODE_COUNT - 1).int().flatten()
    nodes, values, slopes, curvatures = (
        column.index_select(0, indices).view_as(x) for column in _tabulate_cumulant_function()
    )
    offsets = x - nodes
    means = slopes.addcmul(offsets, curvatures)
    return values.addcmul_(offsets, slopes.add_(means), value=0.5), means, curvatures


@cache
def _tabulate_cumulant_function() -> tuple[Tensor, ...]:
    """Return the nodes, and the function and its first two derivatives at each."""
    x = _MIN_NODE * np.exp(_NODE_LOG_STEP * np.arange(_NODE_COUNT))
    bessel = ive(1, x)
    slopes = ive(2, x) / bessel
    columns = x, np.log(2 * bessel / x) + x, slopes, 1 - 3 * slopes / x - slopes**2
    return tuple(to_device(column, torch.float64) for column in columns)
