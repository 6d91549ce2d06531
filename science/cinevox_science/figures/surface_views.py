"""Views of the inflated and the flat cortex."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.figures import meshes, panels
from cinevox_science.figures.layout import BrainLayout
from cinevox_science.figures.panels import Panel, RegionLabel
from cinevox_science.figures.rasterization import rasterize_mesh
from cinevox_science.geometry.region_names import remove_affixes
from cinevox_science.geometry.space import LEFT, RIGHT

# The anatomical directions of the image's left and right edges, then its right and up vectors.
_CAMERAS = {
    "left": ("AP", (0, -1, 0), (0, 0, 1)),
    "right": ("PA", (0, 1, 0), (0, 0, 1)),
    "top": ("LR", (1, 0, 0), (0, 1, 0)),
    "bottom": ("RL", (-1, 0, 0), (0, 1, 0)),
    "back": ("LR", (1, 0, 0), (0, 0, 1)),
    "flat": ("", (1, 0, 0), (0, 1, 0)),
}
_HEMISPHERE_CAMERAS = {
    "lateral": {LEFT: "left", RIGHT: "right"},
    "medial": {LEFT: "right", RIGHT: "left"},
    "flat": {LEFT: "flat", RIGHT: "flat"},
}
_SULCUS_LEVEL, _GYRUS_LEVEL = 180, 220
_CACHED_RASTER_COUNT = 32
_CHARACTER_ASPECT_RATIO = 0.62

type _Meshes = tuple[tuple[str, int], ...]


def build_surface_panels(layout: BrainLayout, view: str, size: int, outlines: bool) -> list[Panel]:
    """`view` is `inflated` (lateral and medial), a key of `_HEMISPHERE_CAMERAS`, or one of `top`,
    `bottom` and `back`, which show both hemispheres in one panel."""
    sides = list(layout.voxels.hemispheres)
    if view in ("top", "bottom", "back"):
        return [_build_panel(layout, view.title(), sides, view, size, outlines)]
    return [
        _build_panel(
            layout,
            f"{meshes.SIDE_NAMES[side].title()}, {aspect}",
            [side],
            _HEMISPHERE_CAMERAS[aspect][side],
            size,
            outlines,
        )
        for aspect in (("lateral", "medial") if view == "inflated" else (view,))
        for side in sides
    ]


def _build_panel(
    layout: BrainLayout, title: str, sides: Sequence[str], camera: str, size: int, outlines: bool
) -> Panel:
    hemispheres = tuple((side, len(layout.voxels.hemispheres[side])) for side in sides)
    vertex_indices, underlay, brightness = _rasterize_view(hemispheres, camera, size)

    def look_up_labels(labels_by_side: Mapping[str, Array]) -> Array:
        parts = [labels_by_side.get(side, np.full(count, -1)) for side, count in hemispheres]
        labels: Array = np.concatenate([*parts, [-1]], dtype=np.int32)
        return labels.take(vertex_indices)

    region_labels = []
    if outlines and layout.regions:
        region_indices = look_up_labels(layout.regions.hemispheres)
        brightness = panels.draw_outlines(brightness, region_indices)
        if camera == "flat":
            region_labels = _position_region_labels(region_indices, layout.region_names)
    voxel_indices = look_up_labels(layout.voxels.hemispheres)
    return Panel(title, _CAMERAS[camera][0], voxel_indices, underlay, brightness, region_labels)


@lru_cache(_CACHED_RASTER_COUNT)
def _rasterize_view(hemispheres: _Meshes, camera: str, size: int) -> tuple[Array, Array, Array]:
    """Return the vertex indices, counted through `hemispheres`, the underlay and the brightness."""
    load_mesh = meshes.load_flat_mesh if camera == "flat" else meshes.load_mesh
    points, faces, depths = np.empty((0, 3)), np.empty((0, 3), int), []
    for side, vertex_count in hemispheres:
        side_points, side_faces = load_mesh(vertex_count, side)
        faces = np.vstack([faces, side_faces + len(points)])
        points = np.vstack([points, side_points])
        depths.append(meshes.load_sulcal_depth(vertex_count, side))
    if camera == "flat":
        # Flattening mirrors some hemispheres, and folds a few faces over.
        faces = _orient_counterclockwise(points, faces)
    _, right, up = _CAMERAS[camera]
    rotation = np.array([right, up, np.cross(right, up)])
    vertex_indices, brightness = rasterize_mesh(points @ rotation.T, faces, size)
    depth: Array = np.concatenate(depths)
    depth /= depth.std()
    levels: Array = np.interp(depth, (-0.5, 0.5), (_GYRUS_LEVEL, _SULCUS_LEVEL))
    underlay = np.append(levels, panels.BACKGROUND_LEVEL).astype(np.uint8)[vertex_indices]
    return vertex_indices, underlay, brightness


def _orient_counterclockwise(points: Array, faces: Array) -> Array:
    edges: Array = points[faces[:, 1:]] - points[faces[:, :1]]
    normals: Array = np.cross(edges[:, 0], edges[:, 1])
    return np.where(normals[:, 2:] < 0, faces[:, ::-1], faces)


def _position_region_labels(region_indices: Array, names: Sequence[str]) -> list[RegionLabel]:
    """Label each region at the center of its largest inscribed circle, the largest regions first.
    A label is omitted if it is much wider than that circle, or would overlap another."""
    from scipy import ndimage

    radii = ndimage.distance_transform_edt(~panels.find_boundaries(region_indices))
    indices = np.unique(region_indices[region_indices >= 0])
    centers = ndimage.maximum_position(radii, region_indices, indices) if len(indices) else []
    height, width = region_indices.shape
    text_height = panels.REGION_LABEL_HEIGHT * width
    labels: list[RegionLabel] = []
    boxes: list[tuple[float, float, float]] = []
    for index, (y, x) in sorted(zip(indices, centers, strict=True), key=lambda e: -radii[e[1]]):
        text = remove_affixes(names[index])
        half_width = _CHARACTER_ASPECT_RATIO * text_height * len(text) / 2
        overlaps = any(
            abs(x - other_x) < half_width + other_half_width + text_height / 3
            and abs(y - other_y) < text_height
            for other_x, other_y, other_half_width in boxes
        )
        if half_width <= 1.5 * radii[y, x] and not overlaps:
            boxes.append((x, y, half_width))
            labels.append(RegionLabel(text, float(x / width), float(y / height)))
    return labels
