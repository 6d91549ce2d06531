"""One feature space within a segment of the training runs: its Gram matrices and its designs.

Rows are replaced by their cosine transform up to `_MAX_FREQUENCY_HZ`, above which the HRF passes
under 1% of the amplitude. That makes every later product a quarter as large.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.fft
import torch
from torch import Tensor

from cinevox_science.arrays import CACHE_ELEMENT_COUNT, Array, iter_column_blocks
from cinevox_science.compute.device import convert_to_tensor, get_device, to_device
from cinevox_science.compute.linalg import add_gram
from cinevox_science.compute.threads import map_across_cores, prefetch_items
from cinevox_science.encoding.hemodynamics import compute_row_edges
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.maps.likelihood.hypotheses import UnitGroup
from cinevox_science.maps.likelihood.kernels import STEP_SECONDS, SUPPORT_SECONDS
from cinevox_science.progress import Progress
from cinevox_science.timing.repeats import RepeatGroup

_MAX_FREQUENCY_HZ = 0.25
_MIN_COEFFICIENT_COUNT = 2
# Units are standardized, but by at least this fraction of the median deviation of nearby units.
_STD_FLOOR_FRACTION = 0.5


class SegmentSource:
    """The rows of `features` that can affect the volumes of `groups`."""

    def __init__(self, name: str, features: FeatureSet, groups: Sequence[RepeatGroup]) -> None:
        self._name, self._features = name, features
        rows: dict[str, list[int]] = defaultdict(list)
        # Each event's group index, video, first row, and row edges in run time.
        events: list[tuple[int, str, int, Array]] = []
        for index, group in enumerate(groups):
            for event in group.events:
                row_count = features.count_rows(event.video)
                edges = compute_row_edges(row_count, features.rate, features.offset, event)
                clipped_edges = np.clip(edges, group.times[0] - SUPPORT_SECONDS, group.times[-1])
                if shown := np.flatnonzero(np.diff(clipped_edges)).tolist():
                    rows[event.video] += [shown[0], shown[-1] + 1]
                    events.append((index, event.video, shown[0], edges[shown[0] : shown[-1] + 2]))
        self._rows = {video: slice(min(bounds), max(bounds)) for video, bounds in rows.items()}
        self._events, self._times = events, [group.times for group in groups]

    def build_design(self, step_response: Array) -> tuple[list[Array], Array]:
        """Return each group's map (volume_count, coefficient_count) from the features' coefficients
        to its volumes, and the response (total_volume_count,) to any stimulus being shown."""
        designs = [
            {
                video: np.zeros((len(t), s.stop - s.start), np.float32)
                for video, s in self._rows.items()
            }
            for t in self._times
        ]
        for index, video, first_row, edges in self._events:
            lags = np.subtract.outer(self._times[index] / STEP_SECONDS + 0.5, edges / STEP_SECONDS)
            weights = np.diff(step_response.take(lags.astype(np.intp), mode="clip"))
            start = first_row - self._rows[video].start
            designs[index][video][:, start : start + weights.shape[1]] -= weights
        onset_response = [sum(rows.sum(1) for rows in design.values()) for design in designs]
        coefficients = [np.hstack([self._transform(rows) for rows in d.values()]) for d in designs]
        return coefficients, np.hstack(onset_response)

    def compute_grams(
        self, band_indices: Mapping[str, Array] | None, progress: Progress
    ) -> dict[UnitGroup, Tensor]:
        """Return the Gram matrix (coefficient_count, coefficient_count), of trace 1 or 0, of all
        standardized units, of each layer's, and of those in each band of `band_indices`."""
        grams: dict[UnitGroup, Tensor] = {}
        row_count = sum(rows.stop - rows.start for rows in self._rows.values())
        unit_counts, completed_count = self._features.unit_counts, 0
        for layer, unit_count in unit_counts.items():
            cells: dict[int, Tensor] = {}
            blocks = iter_column_blocks(unit_count, row_count)
            for block, videos in prefetch_items((b, self._read_units(layer, b)) for b in blocks):
                units = self._compute_coefficients(videos)
                indices = band_indices[layer][block] if band_indices else np.zeros(len(units), int)
                for band in np.unique(indices).tolist():
                    if band not in cells:
                        cells[band] = torch.zeros(2 * units.shape[1:], device=get_device())
                    add_gram(cells[band], to_device(units[indices == band], copy=False))
                progress(
                    (completed_count := completed_count + len(units)) / sum(unit_counts.values())
                )
            for band, cell in cells.items():
                groups = [UnitGroup(self._name), UnitGroup(self._name, layer)]
                for group in groups + [UnitGroup(self._name, band=band)] * bool(band_indices):
                    grams[group] = grams.get(group, 0) + cell
        return {
            group: (gram.tril() + gram.tril(-1).T) / gram.trace().clamp(min=1e-30)
            for group, gram in grams.items()
        }

    def _read_units(self, layer: str, block: slice) -> list[Array]:
        """Return each video's (unit_count, row_count)."""
        values = self._features.values
        return [values[video][layer][rows, block].T for video, rows in self._rows.items()]

    def _compute_coefficients(self, videos: Sequence[Array]) -> Array:
        """Return the standardized units' coefficients, (unit_count, coefficient_count), from the
        output of `_read_units`."""
        unit_count, row_counts = len(videos[0]), [rows.shape[1] for rows in videos]
        coefficient_count = sum(map(self._count_coefficients, row_counts))
        coefficients = np.empty((unit_count, coefficient_count), np.float32)
        part_size = max(1, CACHE_ELEMENT_COUNT // sum(row_counts))

        def transform_part(start: int) -> Tensor:
            """Fill the part's `coefficients`, and return its standard deviations."""
            part = slice(start, start + part_size)
            units = torch.empty(len(coefficients[part]), sum(row_counts))
            # `torch.cat` in float16 and `torch.std_mean` are each as slow as the Gram matrix.
            for target, rows in zip(units.split(row_counts, 1), videos, strict=True):
                target.copy_(convert_to_tensor(rows[part]))
            units -= units[:, :1].clone()  # Makes constant units exactly zero.
            units -= units.mean(1, keepdim=True)
            transformed = [self._transform(rows.numpy()) for rows in units.split(row_counts, 1)]
            np.concatenate(transformed, 1, out=coefficients[part])
            norms: Tensor = torch.linalg.vector_norm(units, dim=1, keepdim=True)
            return norms / math.sqrt(sum(row_counts))

        std = torch.cat([*map_across_cores(transform_part, range(0, unit_count, part_size))])
        floor = _STD_FLOOR_FRACTION * std[std > 0].median().nan_to_num(1)
        coefficients /= std.maximum(floor).numpy()
        return coefficients

    def _count_coefficients(self, row_count: int) -> int:
        count = math.ceil(2 * _MAX_FREQUENCY_HZ * row_count / self._features.rate)
        return min(max(count, _MIN_COEFFICIENT_COUNT), row_count)

    def _transform(self, series: Array) -> Array:
        """Return the low-frequency coefficients of `series` (series_count, row_count)."""
        count = self._count_coefficients(series.shape[1])
        # Designs have many zero blocks. Testing row 0 first saves a pass over dense features.
        if not (series[:1].any() or series.any()):
            return series[:, :count]
        return np.asarray(scipy.fft.dct(series, norm="ortho")[:, :count])
