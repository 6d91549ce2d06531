"""The candidate receptive fields, and the estimates that follow from their likelihoods.

Positions and sizes are in frame heights from the frame's center; x is rightward and y upward.
"""

import math

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp, softmax

from cinevox_science.arrays import Array
from cinevox_science.tuning.profile import IMAGE_SIDE

SIZES = (0.025, 0.05, 0.1, 0.2, 0.4)
"""The candidate standard deviations."""
_ROW_COUNT, _MAX_COLUMN_COUNT = 13, 25
# A unit responds beyond its cell, with about this standard deviation in cell widths.
_UNIT_SPREAD = 0.4
_UPSAMPLING_FACTOR = 16
# A coordinate is undetermined if its posterior is almost as wide as its prior.
_MAX_RELATIVE_ERROR = 0.75
# Smaller values are set to zero, because subnormal numbers slow down matrix products.
_NEGLIGIBLE_VALUE = 1e-9
_QUANTILES = (0.16, 0.5, 0.84)


class Hypotheses:
    """Gaussians in the order size, row, column, and last a uniform weighting of the frame.

    `field_size` is the (width, height) of the centered rectangle that their centers cover.
    """

    def __init__(self, field_size: tuple[float, float], aspect_ratio: float) -> None:
        width, height = field_size
        column_count = np.clip(
            round((_ROW_COUNT - 1) * width / height) + 1, _ROW_COUNT, _MAX_COLUMN_COUNT
        )
        self._x = np.linspace(-width / 2, width / 2, column_count)
        self._y = np.linspace(height / 2, -height / 2, _ROW_COUNT)
        self.count = len(SIZES) * len(self._y) * len(self._x) + 1
        pixels = (np.arange(IMAGE_SIDE) + 0.5) / IMAGE_SIDE
        profiles = self._build_profiles(pixels, (aspect_ratio, 1))
        self._images = (profiles / profiles.max(1, keepdims=True)).astype(np.float32)

    def build_pooling(self, centers: Array, field_size: tuple[float, float]) -> Array:
        """Return the weights (hypothesis_count, side²) of a grid's cells, with a norm of `side`.

        `centers` and `field_size` are as in `UnitGrid` and `ReceptiveFieldLikelihood`.
        """
        profiles = self._build_profiles(centers, field_size)
        norms: Array = np.linalg.norm(profiles, axis=1, keepdims=True)
        return np.asarray(profiles * (len(centers) / norms))

    def estimate_fields(self, log_likelihoods: Array) -> dict[str, Array]:
        """Return the arrays of `Tuning` for `log_likelihoods` (hypothesis_count, voxel_count).

        The uniform weighting has the prior probability of one size. Where it is more probable than
        all Gaussians together, only `receptive_field` is given.
        """
        log_posterior = log_likelihoods.astype(np.float32)
        log_posterior[-1] += math.log(len(self._y) * len(self._x))
        posterior = softmax(log_posterior, 0)
        posterior[posterior < _NEGLIGIBLE_VALUE] = 0
        shape = len(SIZES), len(self._y), len(self._x), -1
        gaussians, is_localized = log_posterior[:-1].reshape(shape), posterior[-1] < 0.5
        arrays = {}
        for name, positions, axes in (("x", self._x, (0, 1)), ("y", self._y, (0, 2))):
            median, error = _summarize_marginal(positions, logsumexp(gaussians, axes))
            prior_error = np.ptp(positions) * (_QUANTILES[2] - _QUANTILES[0]) / 2
            is_determined = error < _MAX_RELATIVE_ERROR * prior_error
            arrays[name] = np.where(is_localized & is_determined, median, np.nan)
            arrays[f"{name}_error"] = np.where(is_localized & is_determined, error, np.nan)
        log_size, _ = _summarize_marginal(np.log(SIZES), logsumexp(gaussians, (1, 2)))
        has_center = np.isfinite(arrays["x"] + arrays["y"])
        return arrays | {
            "size": np.where(has_center, np.exp(log_size), np.nan),
            "eccentricity": np.hypot(arrays["x"], arrays["y"]),
            "polar_angle": np.degrees(np.arctan2(arrays["y"], arrays["x"])),
            "receptive_field": self._images.T @ posterior,
        }

    def _build_profiles(self, centers: Array, field_size: tuple[float, float]) -> Array:
        """Return each hypothesis at the cells of a grid, (hypothesis_count, side²)."""
        (width, height), spread = field_size, _UNIT_SPREAD * (centers[1] - centers[0])
        columns = _sample_gaussians(self._x, (centers - 0.5) * width, spread * width)
        rows = _sample_gaussians(self._y, (0.5 - centers) * height, spread * height)
        profiles = np.einsum("sir,sjc->sijrc", rows, columns).reshape(-1, len(centers) ** 2)
        profiles[profiles < _NEGLIGIBLE_VALUE] = 0
        return np.vstack([profiles, np.ones(len(centers) ** 2)])


def _sample_gaussians(means: Array, positions: Array, spread: float) -> Array:
    """Return (size_count, mean_count, position_count), with a sum of 1 over the positions."""
    variances: Array = np.square(SIZES)[:, None, None] + spread**2
    distances: Array = np.square(positions - means[:, None])
    exponents: Array = -0.5 * distances / variances
    return np.asarray(softmax(exponents, 2))


def _summarize_marginal(values: Array, log_posterior: Array) -> tuple[Array, Array]:
    """Return the median, and half the width of the 68% interval, of a posterior (value_count,
    voxel_count) over equally spaced `values`.

    Interpolating its logarithm locates a narrow peak between the values.
    """
    indices = np.linspace(0, len(values) - 1, _UPSAMPLING_FACTOR * (len(values) - 1) + 1)
    interpolation = CubicSpline(np.arange(len(values)), np.eye(len(values)))(indices)
    posterior = softmax(interpolation @ (log_posterior - log_posterior.max(0)), 0)
    fine_values = interpolation @ values
    cumulative = posterior.cumsum(0)
    low, median, high = (fine_values[np.sum(cumulative < q, 0)] for q in _QUANTILES)
    return median, np.abs(high - low) / 2
