"""The anatomical location of one voxel."""

from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.figures import meshes
from cinevox_science.figures.layout import BrainLayout
from cinevox_science.figures.template import is_mni152


@dataclass(frozen=True)
class VoxelLocation:
    """A parcel is located at the one of its positions that is nearest to its centroid.

    Attributes:
        structure: The CIFTI structure or the hemisphere, such as `CORTEX_LEFT`.
        coordinates: x, y and z in mm. A vertex has those of the template's midthickness surface.
        coordinate_space: `MNI152`, `MNI305`, or None for the recording's own coordinates.
    """

    parcel: str | None = None
    region: str | None = None
    structure: str | None = None
    is_on_surface: bool = False
    vertex: int | None = None
    coordinates: list[float] | None = None
    coordinate_space: str | None = None


def locate_voxel(layout: BrainLayout, voxel_index: int) -> VoxelLocation:
    voxels, regions, space = layout.voxels, layout.regions, layout.voxels.space
    parcel = layout.parcel_names[voxel_index] if layout.parcel_names else None
    structures = space.structures[voxels.labels == voxel_index]
    structure = str(structures[0]) if len(structures) else ""
    region_index, vertex, coordinate_space = -1, None, None
    if structure in voxels.hemispheres:
        vertices = np.flatnonzero(voxels.hemispheres[structure] == voxel_index)
        points = meshes.load_midthickness_points(space.vertices[structure], structure)
        vertex = int(vertices[find_central_point(points[vertices])])
        point, is_fslr = points[vertex], len(points) == meshes.FSLR_VERTEX_COUNT
        coordinate_space = "MNI152" if is_fslr else "MNI305"
        if regions and structure in regions.hemispheres:
            region_index = regions.hemispheres[structure][vertex]
    elif len(points := voxels.volume_points[voxels.volume_labels == voxel_index]):
        point = points[find_central_point(points)]
        coordinate_space = "MNI152" if is_mni152(space) else None
        region_index = int(regions.sample_volume(point[None])[0]) if regions else -1
    else:
        return VoxelLocation(parcel, structure=structure or None)
    return VoxelLocation(
        parcel=parcel,
        region=layout.region_names[region_index] if region_index >= 0 else None,
        structure=None if structure in ("", "OTHER") else structure,
        is_on_surface=vertex is not None,
        vertex=None if parcel else vertex,
        coordinates=point.tolist(),
        coordinate_space=coordinate_space,
    )


def find_central_point(points: Array) -> int:
    """Return the index of the one of `points` (point_count, 3) that is nearest to their mean."""
    offsets: Array = points - points.mean(0)
    return int(np.linalg.norm(offsets, axis=1).argmin())
