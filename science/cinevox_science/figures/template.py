"""The MNI152 anatomical template that nilearn ships, and which grids are in its space."""

from functools import cache
from itertools import product

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine

from cinevox_science.arrays import Array
from cinevox_science.figures.meshes import locate_package_file
from cinevox_science.geometry.space import Space

BRAIN_BOUNDS_MM = ((-76, -110, -72), (76, 76, 86))
_ALIGNED_CODE, _MNI152_CODE = 2, 4
# The first and last voxel centers of the grids of FSL and the HCP (2 mm and 1 mm), of
# MNI152NLin2009cAsym (1 mm and 2 mm), and of nilearn's template.
_MNI152_GRID_BOUNDS_MM = (
    ((-90, -126, -72), (90, 90, 108)),
    ((-91, -126, -72), (90, 91, 109)),
    ((-96, -132, -78), (96, 96, 114)),
    ((-96.5, -132.5, -78.5), (95.5, 95.5, 113.5)),
    ((-98, -134, -72), (98, 98, 116)),
)


def is_mni152(space: Space) -> bool:
    """Whether the file declares MNI152, or declares an unnamed template and has an MNI152 grid."""
    if space.affine is None or space.affine_code != _ALIGNED_CODE:
        return space.affine is not None and space.affine_code == _MNI152_CODE
    corners = apply_affine(space.affine, list(product(*((0, size - 1) for size in space.shape))))
    bounds = corners.min(0), corners.max(0)
    return any(np.allclose(bounds, known, 0, 0.01) for known in _MNI152_GRID_BOUNDS_MM)


def sample_template(points: Array) -> Array:
    """Return the T1 intensity, 0 outside the brain and at most 255, at `points` (…, 3) in mm."""
    from scipy.ndimage import map_coordinates

    volume, inverse_affine = _load_template()
    coordinates = np.moveaxis(apply_affine(inverse_affine, points), -1, 0)
    return np.asarray(map_coordinates(volume, coordinates, order=1))


@cache
def _load_template() -> tuple[Array, Array]:
    relative_path = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
    image = nib.Nifti1Image.from_filename(locate_package_file("nilearn", relative_path))
    return np.asarray(image.dataobj, np.uint8), np.linalg.inv(image.affine)
