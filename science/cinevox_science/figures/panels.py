"""A view of the brain as lookup images, from which the page and the figures color any map."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cinevox_science.arrays import Array

BACKGROUND_LEVEL = 255
REGION_LABEL_HEIGHT = 0.021
"""The font size of region labels, as a fraction of the panel's width."""
_OUTLINE_BRIGHTNESS = 40


class RegionLabel(NamedTuple):
    """`x` and `y` are the center of `text`, as fractions of the panel from its top left corner."""

    text: str
    x: float
    y: float


@dataclass(frozen=True, eq=False)
class Panel:
    """The arrays have shape (height, width), with the top row first.

    Attributes:
        directions: The anatomical directions of the left and right edges, such as "LR".
        voxel_indices: int32. The voxel at each pixel, or −1.
        underlay: uint8. The gray level of a pixel whose voxel is absent or hidden.
        brightness: uint8. Shading and outlines: each color is multiplied by this over 255.
    """

    title: str
    directions: str
    voxel_indices: Array
    underlay: Array
    brightness: Array
    region_labels: list[RegionLabel] = field(default_factory=list)

    def compute_pixels(self, color_indices: Array, palette: Array) -> Array:
        """Return uint8 RGB. `color_indices` (voxel_count,) counts from 1 into `palette`, and is 0
        for a hidden voxel."""
        indices = np.concatenate([color_indices, [0]]).astype(np.uint16)[self.voxel_indices]
        grays = np.arange(256).repeat(3).reshape(-1, 3)
        colors = np.vstack([grays, palette]).astype(np.uint16)
        rows: Array = np.where(indices > 0, indices + 255, self.underlay)
        pixels: Array = colors.take(rows, axis=0)
        pixels *= self.brightness[..., None]
        return np.asarray(pixels // 255, np.uint8)


def draw_outlines(brightness: Array, region_indices: Array) -> Array:
    """Return `brightness`, darkened where `region_indices` changes between adjacent pixels."""
    return np.where(find_boundaries(region_indices), np.uint8(_OUTLINE_BRIGHTNESS), brightness)


def find_boundaries(labels: Array) -> Array:
    """Return the mask of the pixels whose label differs from the one above or to the left."""
    mask = np.zeros(labels.shape, bool)
    mask[1:] = labels[1:] != labels[:-1]
    mask[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return mask
