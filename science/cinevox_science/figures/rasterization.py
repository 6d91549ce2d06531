"""Orthographic rasterization of a triangle mesh into an image of vertex indices."""

import numpy as np

from cinevox_science.arrays import Array

_MIN_BRIGHTNESS = 0.6
_MARGIN_PIXELS = 2


def rasterize_mesh(points: Array, faces: Array, size: int) -> tuple[Array, Array]:
    """Project a mesh along its z-axis onto an image whose longer side has `size` pixels.

    Args:
        points: (vertex_count, 3), with x to the right, y up and z toward the camera.
        faces: (face_count, 3). Those that are clockwise in the image are culled.

    Returns:
        The index of the nearest vertex at each pixel (int32, −1 for the background), and the
        brightness (uint8) under a light at the camera. Both have the top row first.
    """
    corners = points[faces].astype(float)
    edges: Array = corners[:, 1:] - corners[:, :1]
    normals: Array = np.cross(edges[:, 0], edges[:, 1])
    vertex_brightness = _compute_vertex_brightness(normals, faces, len(points))

    pixels: Array = corners[..., :2] * (1, -1)
    pixels -= pixels.min((0, 1))
    pixels *= (size - 2 * _MARGIN_PIXELS) / pixels.max()
    width, height = (round(extent) + 2 * _MARGIN_PIXELS for extent in pixels.max((0, 1)).tolist())
    pixels += _MARGIN_PIXELS - 0.5
    # Near faces come last, so that they overwrite far ones.
    order = np.flatnonzero(normals[:, 2] > 1e-9)
    order = order[np.argsort(corners[order, :, 2].sum(1))]
    face_indices, x, y, weights = _list_covered_pixels(pixels[order])

    vertices = faces[order][face_indices]
    vertex_indices = np.full((height, width), -1, np.int32)
    vertex_indices[y, x] = vertices[np.arange(len(x)), weights.argmax(1)]
    brightness = np.full((height, width), 255, np.uint8)
    brightness[y, x] = np.einsum("ij,ij->i", weights, vertex_brightness[vertices]).round()
    return vertex_indices, brightness


def _compute_vertex_brightness(face_normals: Array, faces: Array, vertex_count: int) -> Array:
    normals = np.zeros((vertex_count, 3))
    np.add.at(normals, faces, face_normals[:, None])
    lengths: Array = np.linalg.norm(normals, axis=1).clip(min=1e-12)
    cosines: Array = np.abs(normals[:, 2]) / lengths
    return np.interp(cosines, (0, 1), (255 * _MIN_BRIGHTNESS, 255))


def _list_covered_pixels(triangles: Array) -> tuple[Array, Array, Array, Array]:
    """Return the triangle index, x, y and barycentric weights (pixel_count, 3) of each integer
    point within `triangles` (triangle_count, 3, 2), in the order of the triangles."""
    origins: Array = np.ceil(triangles.min(1)).astype(np.int32)
    ends: Array = np.floor(triangles.max(1)).astype(np.int32) + 1
    sizes: Array = ends - origins
    counts: Array = sizes.prod(1)
    starts: Array = counts.cumsum() - counts
    indices: Array = np.arange(len(counts)).repeat(counts)
    offsets: Array = np.arange(len(indices)) - starts[indices]
    rows, columns = np.divmod(offsets, sizes[indices, 0])

    # The inverse of the homogeneous corners maps (column, row, 1) to the barycentric weights.
    homogeneous: Array = np.ones((len(counts), 3, 3))
    homogeneous[..., :2] = triangles - origins[:, None]
    inverses: Array = np.linalg.inv(homogeneous).astype(np.float32)
    weights: Array = inverses[:, 2].repeat(counts, axis=0)
    for axis, steps in enumerate((columns, rows)):
        gradients: Array = inverses[:, axis].repeat(counts, axis=0)
        gradients *= steps.astype(np.float32)[:, None]
        weights += gradients
    is_inside: Array = weights > -1e-4
    is_covered: Array = is_inside[:, 0] & is_inside[:, 1] & is_inside[:, 2]
    indices = indices[is_covered]
    x, y = origins[indices, 0] + columns[is_covered], origins[indices, 1] + rows[is_covered]
    return indices, x, y, weights[is_covered]
