"""Resampling of piecewise-constant features with a triangular low-pass filter.

The filter has double zeros at the multiples of the output rate, which are the frequencies that
would alias into the HRF's passband. Its weights are non-negative and sum to 1, so it has no ringing
and preserves each event's area and centroid.
"""

from typing import Any

import numpy as np
from scipy import sparse

from cinevox_science.arrays import BLOCK_ELEMENT_COUNT, Array
from cinevox_science.features.layout import FeatureLayout
from cinevox_science.formats.video import count_samples


def resample_intervals(
    starts: Array, stops: Array, values: Any, rate: float, offset: float, duration: float
) -> Array:
    """Return float32 (row_count, column_count), where row k is centered on `offset + k / rate`.

    Row i of `values`, a dense or sparse matrix, applies from `starts[i]` to `stops[i]` seconds.
    Overlapping intervals are summed, and time outside 0 to `duration` is ignored.
    """
    row_count, column_count = count_samples(duration, rate), values.shape[1]
    starts, stops, limits = (
        (np.clip(times, 0, duration) - offset) * rate for times in (starts, stops, [0, duration])
    )
    rows = np.arange(row_count)
    areas = _integrate_kernel(limits[1] - rows) - _integrate_kernel(limits[0] - rows)
    output = np.zeros((row_count, column_count), np.float32)
    first_rows = np.clip(np.floor(starts), 0, row_count - 1).astype(int)
    counts = np.clip(np.ceil(stops), 0, row_count - 1).astype(int) + 1 - first_rows
    batch_size = max(1, BLOCK_ELEMENT_COUNT // 4 // max(column_count, counts.max(initial=1)))
    for start in range(0, len(starts), batch_size):
        batch = slice(start, start + batch_size)
        inputs = np.repeat(np.arange(len(counts[batch])), counts[batch])
        rows = first_rows[batch][inputs] + np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
        weights = _integrate_kernel(stops[batch][inputs] - rows)
        weights -= _integrate_kernel(starts[batch][inputs] - rows)
        weights /= areas[rows].clip(min=1e-12)
        block = sparse.csr_array((weights, (rows - rows.min(), inputs))) @ values[batch]
        output[rows.min() : rows.max() + 1] += block.toarray() if sparse.issparse(block) else block
    return output


def resample_rows(
    values: Any, source: FeatureLayout, target: FeatureLayout, duration: float
) -> Array:
    """Return `values` on the time grid of `target`. The last row extends to `duration` seconds."""
    row_count = values.shape[0]
    if (source.rate, source.offset) == (target.rate, target.offset):
        rows = np.arange(count_samples(duration, target.rate))
        return np.asarray(values[np.minimum(rows, row_count - 1)], np.float32)
    edges = np.append((np.arange(row_count) - 0.5) / source.rate + source.offset, np.inf)
    return resample_intervals(edges[:-1], edges[1:], values, target.rate, target.offset, duration)


def convert_layout(
    values: Array, source: FeatureLayout, target: FeatureLayout, duration: float
) -> Array:
    """Return `values` with the time grid and the columns of `target`. A category that `source`
    lacks is zero, and one that `target` lacks is excluded."""
    values = resample_rows(values, source, target, duration)
    if source.columns == target.columns:
        return values
    indices = {name: index for index, name in enumerate(source.columns)}
    padded = np.pad(values, ((0, 0), (0, 1)))
    return np.asarray(padded[:, [indices.get(name, -1) for name in target.columns]])


def _integrate_kernel(positions: Array) -> Array:
    """Integrate the unit triangle on [-1, 1] from 0 to `positions`."""
    clipped = np.clip(positions, -1, 1)
    return np.asarray(clipped - clipped * np.abs(clipped) / 2)
