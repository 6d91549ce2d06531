"""The parameters of the 6,555 motion-energy filters of Nishimoto et al. (2011). Imports no torch.

Positions and sizes are fractions of the frame's width or height, from its top left corner.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from cinevox_science.arrays import Array

FRAME_SIZE, FRAME_RATE = 96, 15
# The spatial frequencies of each layer, in cycles per frame. Layers are ordered from fine to
# coarse. The three coarsest scales share one, since two of them have a single position.
LAYER_FREQUENCIES = {"sf32": (32,), "sf16": (16,), "sf2to8": (8, 4, 2)}
# In degrees, counterclockwise from rightward. None is a Gaussian without a carrier.
CARRIER_DIRECTIONS = (0, 45, 90, 135, None)
# In Hz. A negative frequency denotes motion opposite to the carrier's direction.
TEMPORAL_FREQUENCIES = (0, 2, 4, -2, -4)
# (carrier direction, temporal frequency). Without a carrier, the frequency's sign has no effect.
FILTER_TYPES = tuple(
    (direction, frequency)
    for direction, frequency in product(CARRIER_DIRECTIONS, TEMPORAL_FREQUENCIES)
    if direction is not None or frequency >= 0
)
TEMPORAL_STD_SECONDS, TEMPORAL_TAP_COUNT = 0.2, 10
# Relative to the envelope's peak: the display times of the paper's 10 frames at 15 Hz, of which the
# fifth is at the peak. The truncation determines the response to static input.
TEMPORAL_SUPPORT_SECONDS = (-4.5 / FRAME_RATE, 5.5 / FRAME_RATE)

_CYCLES_PER_STD = 0.6
_MAX_SPATIAL_STD = 0.3
_SPACING_PER_STD = 3.5


@dataclass(frozen=True)
class UnitProperties:
    """The filter of each unit of one layer. All arrays are (unit_count,).

    Attributes:
        x, y: The center, as a fraction of the frame's width and height, from the top left.
        size: The standard deviation of the Gaussian envelope, in the same unit.
        spatial_frequency: In cycles per frame; 0 for a filter without a carrier.
        temporal_frequency: In Hz.
        direction: The preferred motion in degrees, counterclockwise from rightward, in the frame
            resized to a square. For a static filter it is the normal of the preferred edge.
    """

    x: Array
    y: Array
    size: Array
    spatial_frequency: Array
    temporal_frequency: Array
    direction: Array


def compute_spatial_std(spatial_frequency: float) -> float:
    return min(_CYCLES_PER_STD / spatial_frequency, _MAX_SPATIAL_STD)


def compute_centers(spatial_frequency: float) -> Array:
    """Return the centers along either axis: a grid about 0.5 whose cells lie inside the frame."""
    spacing = _SPACING_PER_STD * compute_spatial_std(spatial_frequency)
    radius = max(0, math.floor((1 / spacing - 1) / 2))
    return np.asarray(0.5 + spacing * np.arange(-radius, radius + 1))


def build_unit_properties(layer: str) -> UnitProperties:
    """Units are ordered by spatial frequency, entry of `FILTER_TYPES`, row and column."""
    rows = [
        (
            x,
            y,
            compute_spatial_std(frequency),
            0 if direction is None else frequency,
            abs(temporal_frequency),
            (direction or 0) + 180 * (temporal_frequency < 0),
        )
        for frequency in LAYER_FREQUENCIES[layer]
        for direction, temporal_frequency in FILTER_TYPES
        for y, x in product(compute_centers(frequency), repeat=2)
    ]
    return UnitProperties(*np.array(rows).T)
