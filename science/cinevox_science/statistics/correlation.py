"""Correlations over time, and their average in Fisher's z."""

import numpy as np

from cinevox_science.arrays import Array

# Keeps z finite for a perfect correlation.
_MAX_R = 1 - 1e-6


def normalize_columns(series: Array) -> Array:
    """Center the columns of `series` (time_count, voxel_count) and scale them to unit norm, so
    that dot products are correlations."""
    centered = series - series.mean(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        centered = centered / np.abs(centered).max(0)
        return np.asarray(centered / np.sqrt(np.einsum("tv,tv->v", centered, centered)))


def correlate_columns(a: Array, b: Array) -> Array:
    """Return Pearson's r (voxel_count,) between the columns of two (time_count, voxel_count)
    arrays; NaN where either column is constant."""
    r = np.einsum("tv,tv->v", normalize_columns(a), normalize_columns(b))
    return np.asarray(np.clip(r, -1, 1))


def correlate_maps(a: Array, b: Array) -> float:
    """Return Pearson's r between two (voxel_count,) maps, over the voxels where neither is NaN."""
    mask = ~np.isnan(a + b)
    return float(correlate_columns(a[mask, None], b[mask, None])[0]) if mask.sum() > 2 else np.nan


def to_fisher_z(r: Array) -> Array:
    """Return float64, because paired tests subtract nearly equal values."""
    return np.asarray(np.arctanh(np.clip(r, -_MAX_R, _MAX_R), dtype=np.float64))


def average_correlations(r: Array) -> Array:
    """Average `r` over its first axis, in Fisher's z."""
    return np.asarray(np.tanh(to_fisher_z(r).mean(0)), r.dtype)
