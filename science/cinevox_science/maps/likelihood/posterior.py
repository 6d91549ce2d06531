"""Estimates and intervals, for voxels and for regions, from the voxels' likelihoods."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy  # Loads `scipy.interpolate`, which is slow to import, on first use.

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.maps.likelihood.hypotheses import Hypothesis, compute_level_spacing
from cinevox_science.maps.likelihood.kernels import HRF_SHAPES, PEAKS

INTERVAL_PROBABILITY = 0.9
_QUANTILE_PROBABILITIES = 0.5, (1 - INTERVAL_PROBABILITY) / 2, (1 + INTERVAL_PROBABILITY) / 2
_FINE_PEAKS = np.arange(PEAKS[0], PEAKS[-1] + 0.1, 0.25)
# Flat from 4 to 6 s, with Gaussian flanks of 0.5 s.
_PEAK_PRIOR = np.exp(-2 * np.maximum(np.abs(_FINE_PEAKS - 5) - 1, 0) ** 2)
# Only the prior separates a time constant from a later peak, and a flat one would not.
_TIMESCALE_PEAK_PRIOR = np.exp(-0.5 * (_FINE_PEAKS - 5) ** 2)
_REGION_PEAK_STD_SECONDS = 0.3
# The fraction of a region's voxels that may follow any hypothesis.
_OUTLIER_FRACTION = 0.02
# On the map's `Scale`: the spreads that a region's values may have, and the grid of their centers.
_REGION_STDS = (0.2, 0.45, 1.05)
_REGION_CENTER_STEP = 0.1
# A region's prior of one constant gate, relative to any other distribution. It is low because a
# constant gate with an early HRF nearly equals no memory with a typical HRF.
_CONSTANT_GATE_PRIOR = 0.02
# A mixture in equal parts also stands for unequal ones.
_MIXTURE_RESOLUTION_RATIO = 2.5
_GRID_POINT_COUNT = 300


@dataclass(frozen=True)
class Scale:
    """A map is estimated as log(value + `log_offset`), or linearly if that is None.

    Attributes:
        resolution: The standard deviation of the values that one hypothesis stands for.
        max_voxel_count: No hypothesis is exactly true, and a region's voxels share the misfit. So
            however many they are, they count as at most this many independent ones.
        spacing: Multiplies the spreads and the step of a region's distributions.
    """

    log_offset: float | None
    resolution: float
    max_voxel_count: int
    spacing: float = 1.0

    def transform(self, values: Array) -> Array:
        return values if self.log_offset is None else np.log(values + self.log_offset)

    def invert(self, values: Array) -> Array:
        return values if self.log_offset is None else np.exp(values) - self.log_offset


# A later HRF nearly equals a longer time constant, so there the misfit would soon decide.
SCALES = {
    "level": Scale(None, 0.1, 20),
    "trw": Scale(0.5, 0.09, 20),
    "timescale": Scale(1, 0.12, 2),
}


@dataclass(frozen=True)
class RegionEstimate:
    """A posterior mean and standard deviation, on the map's `Scale`. `linear_bound` is the longest
    window of a constant gate that the data cannot tell from a later HRF, or minus infinity."""

    mean: float
    std: float
    linear_bound: float

    def compute_quantiles(self) -> Array:
        """Return the estimate and the interval's bounds, which include `linear_bound`."""
        quantiles: Array = self.mean + self.std * scipy.special.ndtri(_QUANTILE_PROBABILITIES)
        quantiles[-1] = max(quantiles[-1], self.linear_bound)
        return quantiles

    def compute_p_value(self, other: "RegionEstimate") -> float:
        """Test, two-sided, whether the regions' values are equal."""
        z = abs(self.mean - other.mean) / np.hypot(self.std, other.std)
        return float(2 * scipy.special.ndtr(-z))


@dataclass(frozen=True)
class Likelihoods:
    """One map's evidence. The voxels are the mapped ones, in order.

    Attributes:
        name: A key of `SCALES`.
        hypotheses: (5, hypothesis_count): value, prior, HRF shape index, tau, and 1 for a mixture.
        log_likelihoods: (hypothesis_count * peak_count, voxel_count).
        coordinates: (dimension_count, voxel_count), of unit norm. Their inner products are the
            correlations between the voxels' evidence.
    """

    name: str
    hypotheses: Array
    log_likelihoods: Array
    coordinates: Array

    @classmethod
    def from_hypotheses(
        cls, name: str, hypotheses: Sequence[Hypothesis], table: Array, coordinates: Array
    ) -> Self:
        """`table` is (hypothesis_count, peak_count, voxel_count)."""
        rows = [(h.value, h.prior, h.shape_index, h.tau, h.is_mixture) for h in hypotheses]
        return cls(name, np.array(rows).T, table.reshape(-1, table.shape[-1]), coordinates)

    @property
    def has_fixed_gates(self) -> bool:
        """Whether these are the windows of `vgg16-memory`, in which all memory is a linear filter.
        Only its hypotheses mix constant gates."""
        _, _, _, taus, mixture_flags = self.hypotheses
        return self.name == "trw" and bool((taus * mixture_flags).any())

    @property
    def scale(self) -> Scale:
        if self.has_fixed_gates:
            return replace(SCALES["trw"], max_voxel_count=SCALES["timescale"].max_voxel_count)
        if self.name != "level":
            return SCALES[self.name]
        # A transformer's selected layers are several levels apart.
        scale, spacing = (
            SCALES["level"],
            compute_level_spacing(self.hypotheses[0, self.hypotheses[4] == 0]),
        )
        return replace(scale, resolution=spacing * scale.resolution, spacing=spacing)

    @property
    def peak_prior(self) -> Array:
        return np.asarray(_TIMESCALE_PEAK_PRIOR if self.name == "timescale" else _PEAK_PRIOR)

    def convert_values(self, values: Array) -> Array:
        """Convert `values` from the map's `Scale`, within the range of the hypotheses."""
        return self.scale.invert(values).clip(self.hypotheses[0].min(), self.hypotheses[0].max())

    def estimate_voxels(self) -> tuple[Array, Array, Array]:
        """Return the quantiles (3, voxel_count): the posterior median, and the interval's bounds;
        the mean HRF peak in seconds; and the posterior (hypothesis_count, voxel_count), given that
        the value is that median."""
        values = self.scale.transform(self.hypotheses[0])
        stds = self.scale.resolution * np.where(self.hypotheses[4], _MIXTURE_RESOLUTION_RATIO, 1)
        grid = np.linspace(min(values - 4 * stds), max(values + 4 * stds), _GRID_POINT_COUNT)
        distributions = scipy.special.ndtr(np.subtract.outer(grid, values) / stds)
        blocks = []
        for likelihoods in self._iter_likelihoods(np.arange(self.coordinates.shape[1])):
            joint = likelihoods * np.outer(self.hypotheses[1], self.peak_prior)[..., None]
            posterior = (joint := joint / joint.sum((0, 1))).sum(1)
            cumulative = distributions @ posterior
            quantiles = np.array(
                [_find_quantile(grid, cumulative, p) for p in _QUANTILE_PROBABILITIES]
            )
            distances = np.subtract.outer(values, quantiles[0]) / stds[:, None]
            posterior *= np.exp(-0.5 * distances**2) / stds[:, None]
            peaks = _FINE_PEAKS @ joint.sum(0)
            blocks.append((self.convert_values(quantiles), peaks, posterior / posterior.sum(0)))
        quantiles, peaks, posterior = (
            np.hstack(b).astype(np.float32) for b in zip(*blocks, strict=True)
        )
        return quantiles, peaks, posterior

    def estimate_regions(self, regions: Sequence[Array]) -> list[RegionEstimate]:
        """Estimate the mean value of each set of voxel indices in `regions`.

        A region has a distribution of hypotheses and one of HRFs, from which its voxels are drawn.
        Both are inferred, so neither weak voxels nor slow vessels shift the estimate.
        """
        means, is_linear, distributions = self._list_value_distributions()
        peak_distributions = np.exp(
            -0.5 * (np.subtract.outer(_FINE_PEAKS, _FINE_PEAKS) / _REGION_PEAK_STD_SECONDS) ** 2
        )
        peak_distributions = (peak_distributions / peak_distributions.sum(1)[:, None]).astype(
            np.float32
        )
        weights, shape_priors = self._apply_shapes(distributions)
        priors, estimates = shape_priors[..., None] * self.peak_prior, []
        for voxel_indices in regions:
            total = np.zeros(priors.shape)
            for likelihoods in self._iter_likelihoods(voxel_indices):
                marginals = np.tensordot(weights, peak_distributions @ likelihoods, 1)
                total += np.log(marginals + 1e-30).sum(-1)
            count = self._count_effective_voxels(voxel_indices)
            mean_log_likelihoods = (total - total.max()) / len(voxel_indices)
            posterior, cautious_posterior = (
                (np.exp(voxel_count * mean_log_likelihoods) * priors).sum((1, 2))
                for voxel_count in (count, min(count, SCALES["timescale"].max_voxel_count))
            )
            linear_tails = np.cumsum(cautious_posterior[is_linear][::-1])[::-1]
            is_allowed = linear_tails > _QUANTILE_PROBABILITIES[1] * cautious_posterior.sum()
            linear_bound = means[is_linear][is_allowed].max(initial=-np.inf)
            posterior[is_linear] *= _CONSTANT_GATE_PRIOR
            mean = np.average(means, weights=posterior)
            variance = np.average((means - mean) ** 2, weights=posterior)
            std = np.sqrt(variance + self.scale.resolution**2)
            estimates.append(RegionEstimate(mean, std, linear_bound))
        return estimates

    def _list_value_distributions(self) -> tuple[Array, Array, Array]:
        """List the distributions that a region may have: a narrow or broad bell curve, or one
        hypothesis. Returns their means; the mask of constant gates, which are in ascending order;
        and their probabilities (distribution_count, hypothesis_count)."""
        raw_values, _, _, taus, mixture_flags = self.hypotheses
        values, step = self.scale.transform(raw_values), _REGION_CENTER_STEP * self.scale.spacing
        centers = np.arange(values.min() - 3 * step, values.max() + 3 * step, step)
        distances = np.subtract.outer(centers, values) / self.scale.spacing
        is_gated = (taus == 0) | (self.name != "trw" or self.has_fixed_gates)
        families = zip(
            (is_gated & (mixture_flags == 0), is_gated, is_gated), _REGION_STDS, strict=True
        )
        curves = [
            mask * np.exp(-0.5 * np.minimum((distances / std) ** 2, 1000)) for mask, std in families
        ]
        single_values = np.unique(values[~is_gated | (mixture_flags == 1)])
        distributions = (
            np.vstack([*curves, np.equal.outer(single_values, values)]) * self.hypotheses[1]
        )
        distributions /= distributions.sum(1, keepdims=True)
        return distributions @ values, distributions @ is_gated == 0, distributions

    def _apply_shapes(self, distributions: Array) -> tuple[Array, Array]:
        """Restrict each distribution to each HRF shape. Returns the probabilities
        (distribution_count, shape_count, hypothesis_count), and each restriction's prior."""
        priors, shape_indices = self.hypotheses[1:3]
        masks = np.equal.outer(range(len(HRF_SHAPES)), shape_indices)
        masks = masks[masks.any(1)]
        weights = distributions[:, None] * masks
        shape_priors = weights.sum(2)
        weights *= (1 - _OUTLIER_FRACTION) / np.maximum(shape_priors, 1e-300)[..., None]
        weights += _OUTLIER_FRACTION * priors / priors.sum()
        return weights.astype(np.float32), shape_priors

    def _count_effective_voxels(self, voxel_indices: Array) -> float:
        """The evidence of two voxels correlates as the square of their responses' correlation."""
        coordinates = self.coordinates[:, voxel_indices]
        rows = min(coordinates, coordinates.T, key=len)
        mean_square = np.square(rows @ rows.T).sum() / len(voxel_indices) ** 2
        return float(1 / (mean_square + (1 - mean_square) / self.scale.max_voxel_count))

    def _iter_likelihoods(self, voxel_indices: Array) -> Iterator[Array]:
        """Yield (hypothesis_count, fine_peak_count, block_voxel_count), with a maximum of 1."""
        spline = scipy.interpolate.CubicSpline(PEAKS, np.eye(len(PEAKS)))(_FINE_PEAKS)
        for block in iter_column_blocks(len(voxel_indices), 2**16):
            table = self.log_likelihoods[:, voxel_indices[block]]
            table = spline.astype(np.float32) @ table.reshape(-1, len(PEAKS), table.shape[1])
            # The floor keeps the products clear of subnormal numbers, which are slow.
            relative_table: Array = table - table.max((0, 1))
            yield np.exp(relative_table.clip(min=-40))


def _find_quantile(grid: Array, cumulative: Array, probability: float) -> Array:
    """Invert `cumulative` (grid_point_count, voxel_count) by linear interpolation."""
    upper_indices = (cumulative < probability).sum(0)
    lower, upper = np.take_along_axis(cumulative, np.array([upper_indices - 1, upper_indices]), 0)
    offsets: Array = (grid[1] - grid[0]) * (upper - probability) / (upper - lower)
    quantiles: Array = grid[upper_indices] - offsets
    return quantiles
