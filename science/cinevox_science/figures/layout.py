"""Where a result's voxels and an atlas's regions lie on the cortex and in a volume.

"Voxel" is an index of an array's last axis. A parcel is one voxel with many positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.figures import meshes
from cinevox_science.formats.atlas import UNKNOWN_HEMISPHERE
from cinevox_science.formats.surfaces import convert_parcels_to_atlas
from cinevox_science.geometry.orientation import find_orientation
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import RIGHT, Space, format_space

_DENSE_KINDS = ("volume", "surface")


class LabelLookup:
    """Looks up integer labels by vertex or by coordinates. −1 is no label.

    Attributes:
        hemispheres: The label of each vertex, for the hemispheres that have a mesh.
        volume_labels: The label of each labeled volume position.
        volume_points: Their coordinates (position_count, 3) in mm.
    """

    def __init__(self, space: Space, labels: Array) -> None:
        self.space, self.labels = space, labels
        self.hemispheres = {
            side: np.nan_to_num(space.scatter_to_grid(labels, side), nan=-1).astype(np.int32)
            for side in meshes.list_drawable_sides(space)
        }
        is_in_volume = ~space.vertex_mask & (labels >= 0)
        self._grid_indices, order = np.unique(space.indices[is_in_volume], return_index=True)
        self.volume_labels = labels[is_in_volume][order].astype(np.int32)
        self.volume_points: Array = np.empty((0, 3))
        if len(order):
            ijk = np.column_stack(np.unravel_index(self._grid_indices, space.shape))
            self.volume_points = apply_affine(space.affine, ijk)

    def sample_volume(self, points: Array) -> Array:
        """Return the label of the grid position that contains each of `points` (…, 3), in mm."""
        if self.space.affine is None or not len(self.volume_labels):
            return np.full(points.shape[:-1], -1, np.int32)
        coordinates = apply_affine(np.linalg.inv(self.space.affine), points)
        ijk: Array = np.floor(coordinates + 0.5).astype(int)
        is_in_range: Array = (ijk >= 0) & (ijk < self.space.shape)
        is_inside = is_in_range.all(-1)
        indices = np.ravel_multi_index(tuple(np.moveaxis(ijk, -1, 0)), self.space.shape, "clip")
        matches = np.searchsorted(self._grid_indices, indices).clip(max=len(self.volume_labels) - 1)
        is_labeled = is_inside & (self._grid_indices[matches] == indices)
        matched_labels: Array = self.volume_labels[matches]
        return np.where(is_labeled, matched_labels, -1)


@dataclass(frozen=True, eq=False)
class BrainLayout:
    """
    Attributes:
        voxels: The voxel index at each position.
        parcel_names: The name of each voxel, if the voxels are parcels.
        regions: The index into `region_names` at each position.
    """

    voxels: LabelLookup
    parcel_names: Sequence[str]
    regions: LabelLookup | None
    region_names: Sequence[str]


def build_layout(space: Space, atlas: Atlas | None = None) -> BrainLayout | None:
    """Return None if `space` has no geometry and `atlas` does not supply one.

    A brain atlas supplies it if it has one region per voxel: voxel i is then its i-th region, in
    the order of the labels.
    """
    parcellation = _get_parcellation(space)
    if atlas is not None:
        description = atlas.space.to_description()
        if not list_compatible_atlases(space, [(description, len(atlas.regions))]):
            raise InputError(
                f"The atlas has {len(atlas.regions):,} regions on {format_space(description)}, "
                f"and the map has {format_space(space.to_description())}; expected the same grid "
                "or, for a map without geometry, one region per value."
            )
        if space.kind == "array" and atlas.space.kind in _DENSE_KINDS:
            parcellation = atlas
    if parcellation is None and space.kind == "array":
        return None
    positions = parcellation or Atlas(space, np.arange(len(space.positions)), [])
    voxels = LabelLookup(positions.space, positions.labels)
    if atlas is None or atlas is parcellation:
        regions = voxels if parcellation else None
        return BrainLayout(voxels, positions.regions, regions, positions.regions)
    if atlas.space.kind in _DENSE_KINDS:
        regions = LabelLookup(atlas.space, atlas.labels)
    else:
        regions = LabelLookup(positions.space, atlas.labels[positions.labels])
    return BrainLayout(voxels, positions.regions, regions, atlas.regions)


def list_compatible_atlases(
    space: Space, atlases: Sequence[tuple[dict[str, Any], int]]
) -> list[int]:
    """Return the indices of the `atlases`, each a space description and a region count, that
    `build_layout` accepts with `space`."""
    parcellation, voxel_count = _get_parcellation(space), len(space.positions)
    grid = (parcellation.space if parcellation else space).to_description()

    def is_compatible(description: dict[str, Any], region_count: int) -> bool:
        if description["kind"] not in _DENSE_KINDS:
            return bool(description["voxels"] == voxel_count)
        is_side_unknown = description["format"] == UNKNOWN_HEMISPHERE
        if space.kind == "array":
            return region_count == voxel_count and not is_side_unknown
        if is_side_unknown and RIGHT in grid["vertices"]:
            return False
        return find_orientation(description, grid) is not None

    return [index for index, atlas in enumerate(atlases) if is_compatible(*atlas)]


def _get_parcellation(space: Space) -> Atlas | None:
    return None if space.parcels is None else convert_parcels_to_atlas(space)
