"""Slices through a volume, along the world axes and with the subject's left on the left."""

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.figures import panels, template
from cinevox_science.figures.layout import BrainLayout, LabelLookup
from cinevox_science.figures.location import find_central_point
from cinevox_science.figures.panels import Panel

# By the slice's normal axis: the horizontal axis, the vertical axis, and the edge directions.
_PLANES = ((1, 2, "PA"), (0, 2, "LR"), (0, 1, "LR"))
_MAX_AXIAL_SLICE_COUNT = 12
_MASK_LEVEL, _EMPTY_LEVEL = 200, 242


def get_voxel_sizes(voxels: LabelLookup) -> Array:
    """Return the grid's largest step along each world axis, in mm."""
    return np.asarray(np.abs(np.asarray(voxels.space.affine)[:3, :3]).max(1))


def list_data_points(voxels: LabelLookup, values: Array) -> Array:
    """Return the coordinates of the finite `values` or, if there is none, of all voxels."""
    is_finite = np.isfinite(values)[voxels.volume_labels]
    return voxels.volume_points[is_finite] if is_finite.any() else voxels.volume_points


def find_default_position(voxels: LabelLookup, values: Array) -> list[float]:
    """Return the center of a voxel that has a value, so that all three slices contain data."""
    points = list_data_points(voxels, values)
    return [float(coordinate) for coordinate in points[find_central_point(points)]]


def build_orthogonal_panels(
    layout: BrainLayout, position: list[float], size: int, outlines: bool
) -> list[Panel]:
    """Return the sagittal, coronal and axial slices through `position`, in mm."""
    return [_build_panel(layout, axis, position[axis], size, outlines) for axis in range(3)]


def build_axial_panels(
    layout: BrainLayout, values: Array, size: int, outlines: bool
) -> list[Panel]:
    """Return evenly spaced slices among those that contain a finite value."""
    heights = np.sort(list_data_points(layout.voxels, values)[:, 2])
    offsets: Array = heights - heights[0]
    offsets /= get_voxel_sizes(layout.voxels)[2]
    slice_numbers: Array = offsets.round()
    heights = heights[np.unique(slice_numbers, return_index=True)[1]]
    selection = np.linspace(0, len(heights) - 1, _MAX_AXIAL_SLICE_COUNT).round().astype(int)
    return [_build_panel(layout, 2, z, size, outlines) for z in heights[np.unique(selection)]]


def _build_panel(
    layout: BrainLayout, axis: int, coordinate: float, size: int, outlines: bool
) -> Panel:
    """All slices are squares of one scale, which contain the voxels and any template."""
    voxels, has_template = layout.voxels, template.is_mni152(layout.voxels.space)
    margin = get_voxel_sizes(voxels)
    low, high = voxels.volume_points.min(0) - margin, voxels.volume_points.max(0) + margin
    if has_template:
        low = np.minimum(low, template.BRAIN_BOUNDS_MM[0])
        high = np.maximum(high, template.BRAIN_BOUNDS_MM[1])
    horizontal_axis, vertical_axis, directions = _PLANES[axis]
    pixel_mm = float((high - low).max()) / size
    last_offset = pixel_mm * (size - 1) / 2
    offsets: Array = np.linspace(-last_offset, last_offset, size)
    center: Array = (low + high) / 2
    points: Array = np.tile(center, (size, size, 1))
    points[..., axis] = coordinate
    points[..., horizontal_axis] += offsets
    points[..., vertical_axis] -= offsets[:, None]

    voxel_indices = voxels.sample_volume(points)
    if has_template:
        levels = (0, 30, 60, 255), (panels.BACKGROUND_LEVEL, 140, 90, 245)
        underlay: Array = np.interp(template.sample_template(points), *levels)
    else:
        underlay = np.where(voxel_indices >= 0, _MASK_LEVEL, _EMPTY_LEVEL)
    brightness = np.full((size, size), 255, np.uint8)
    if outlines and layout.regions:
        brightness = panels.draw_outlines(brightness, layout.regions.sample_volume(points))
    title = f"{'xyz'[axis]} = {round(coordinate, 1) + 0:g} mm".replace("-", "−")
    return Panel(title, directions, voxel_indices, underlay.astype(np.uint8), brightness)
