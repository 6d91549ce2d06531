"""Partitioning of a subject's voxels into the sets that are aligned: regions, by hemisphere."""

from collections.abc import Sequence

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.geometry.regions import Region
from cinevox_science.geometry.space import Space

# A region is bilateral if at least this fraction of its voxels is on each side of the midline.
_MIN_BILATERAL_FRACTION = 0.2


def partition_voxels(
    space: Space, regions: Sequence[Region] | None, is_template: bool
) -> dict[str, Array]:
    """Return voxel indices by name. Without `regions`, all voxels form one region. A volume is
    split at x = 0 only if `is_template`, since in other spaces that need not be the midline."""
    return {
        f"{region.name} {side}".strip(): indices
        for region in regions or [Region("all", np.arange(len(space.positions)))]
        for side, indices in _split_hemispheres(space, region.voxel_indices, is_template).items()
    }


def _split_hemispheres(space: Space, voxel_indices: Array, is_template: bool) -> dict[str, Array]:
    if space.kind == "volume" and space.affine is not None and is_template:
        grid_indices = np.unravel_index(space.positions[voxel_indices], space.shape)
        left_mask = space.affine[0, :3] @ grid_indices + space.affine[0, 3] < 0
        if _MIN_BILATERAL_FRACTION <= left_mask.mean() <= 1 - _MIN_BILATERAL_FRACTION:
            return {"left": voxel_indices[left_mask], "right": voxel_indices[~left_mask]}
    structures = space.structures[voxel_indices]
    return {str(name): voxel_indices[structures == name] for name in np.unique(structures)}
