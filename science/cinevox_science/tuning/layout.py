"""The positions of a feature space's units in the frame. Imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features import gabor_pyramid
from cinevox_science.features.spec import FeatureSpec

_MOTION_ENERGY_ARCHITECTURE = "motion-energy"
_ASPECT_RATIO_TOLERANCE = 0.02


@dataclass(frozen=True)
class UnitGrid:
    """Consecutive units of `layer` from `first_unit`, in the order channel, row, column.

    `centers` (side,) are the equally spaced positions of the rows and of the columns, as fractions
    of the feature space's field of view from its top left corner.
    """

    layer: str
    first_unit: int
    channel_count: int
    centers: Array


def has_unit_positions(spec: FeatureSpec) -> bool:
    """Networks that the first release stored have a `frame_size`, but no `channel_counts`."""
    is_motion_energy = spec.architecture == _MOTION_ENERGY_ARCHITECTURE
    return bool(spec.channel_counts or spec.frame_size or is_motion_energy)


def list_unit_grids(spec: FeatureSpec, layer: str, unit_count: int) -> list[UnitGrid]:
    """Return the grids of `layer` that have more than one position."""
    grids, first_unit = [], 0
    if spec.architecture == _MOTION_ENERGY_ARCHITECTURE:
        channel_count, side = len(gabor_pyramid.FILTER_TYPES), gabor_pyramid.FRAME_SIZE
        for frequency in gabor_pyramid.LAYER_FREQUENCIES[layer]:
            # The pyramid's 0 and 1 are the centers of the first and the last pixel.
            centers = (gabor_pyramid.compute_centers(frequency) * (side - 1) + 0.5) / side
            grids.append(UnitGrid(layer, first_unit, channel_count, centers))
            first_unit += channel_count * len(centers) ** 2
    elif layout := spec.get_unit_layout(layer, unit_count):
        channel_count, side, _ = layout
        grids.append(UnitGrid(layer, 0, channel_count, (np.arange(side) + 0.5) / side))
    return [grid for grid in grids if len(grid.centers) > 1]


def resolve_aspect_ratio(frame_sizes: Iterable[tuple[int, int]]) -> float:
    """Return the ratio that the training videos' (width, height) have in common."""
    ratios = sorted(width / height for width, height in frame_sizes)
    if not ratios:
        raise InputError(
            "`aspect_ratio` is required, since the model's training videos are not available. "
            "Give their width divided by their height."
        )
    if ratios[-1] > ratios[0] * (1 + _ASPECT_RATIO_TOLERANCE):
        raise InputError(
            f"The training videos have aspect ratios from {ratios[0]:.3g} to {ratios[-1]:.3g}. "
            "Give `aspect_ratio`, the width divided by the height at which they were displayed."
        )
    return ratios[len(ratios) // 2]
