"""The coordinates of each voxel of a space."""

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.formats.surfaces import convert_space_to_axis
from cinevox_science.geometry.space import Space


def compute_voxel_coordinates(space: Space) -> dict[str, Array]:
    """Return arrays (voxel_count,): `parcel`; `structure` and `vertex` on a surface; `i`, `j`, `k`
    and `x_mm`, `y_mm`, `z_mm` in a volume. Where one does not apply, it is -1 or NaN."""
    if space.kind == "parcels":
        return {"parcel": np.array(convert_space_to_axis(space).name, str)}
    coordinates, is_vertex = dict[str, Array](), space.vertex_mask
    if space.kind == "surface":
        vertices = np.where(is_vertex, space.indices, -1)
        coordinates |= {"structure": space.structures, "vertex": vertices}
    if space.affine is not None and len(space.shape) == 3:
        indices = np.array(np.unravel_index(np.where(is_vertex, 0, space.indices), space.shape))
        positions = space.affine[:3, :3] @ indices + space.affine[:3, 3:]
        coordinates |= zip("ijk", np.where(is_vertex, -1, indices), strict=True)
        names = ("x_mm", "y_mm", "z_mm")
        coordinates |= zip(names, np.where(is_vertex, np.nan, positions), strict=True)
    return coordinates
