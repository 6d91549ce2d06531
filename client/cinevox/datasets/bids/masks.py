"""Brain masks: one per run, and their intersection per subject."""

import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.wrapstruct import WrapStructError

from cinevox.datasets.bids.files import BidsFile, FileIndex
from cinevox.datasets.dataset import GeneratedFile
from cinevox.errors import Refused, convert_read_errors

VOLUME_EXTENSIONS = (".nii", ".nii.gz")
_GRID_ENTITIES = ("space", "cohort", "res")


def find_mask(run: BidsFile, index: FileIndex) -> Path | None:
    """Return the most specific brain mask on the grid of `run`, whether fetched or not."""
    if run.extension not in VOLUME_EXTENSIONS:
        return None
    masks = [
        mask.path
        for mask in index.list_files(run.relative_directory, "mask", *VOLUME_EXTENSIONS)
        if "brain" in (mask.entities.get("desc"), mask.entities.get("label"))
        and mask.is_applicable_to(run, ignored_entities=("desc", "label"))
        and all(mask.entities.get(name) == run.entities.get(name) for name in _GRID_ENTITIES)
    ]
    return masks[-1] if masks else None


def create_common_mask(subject: str, paths: Sequence[Path]) -> GeneratedFile:
    """fMRIPrep masks each run differently, and a model requires the same voxels in all."""
    get_content = cache(lambda: _intersect_masks(paths).to_bytes())
    return GeneratedFile(f"{subject}_mask.nii", lambda path: path.write_bytes(get_content()))


def _intersect_masks(paths: Sequence[Path]) -> nib.Nifti1Image:
    intersection, first_affine = _read_mask(paths[0])
    for path in paths[1:]:
        mask, affine = _read_mask(path)
        if mask.shape != intersection.shape or not np.allclose(affine, first_affine, atol=0.01):
            raise Refused(f"{path.name} is not on {paths[0].name}'s grid. Use a template `space`.")
        intersection &= mask
    return nib.Nifti1Image(intersection.astype(np.uint8), first_affine)


def _read_mask(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with convert_read_errors(path, ImageFileError, WrapStructError, EOFError, zlib.error):
        image = nib.Nifti1Image.from_filename(path)
        return np.asarray(image.dataobj) > 0, image.affine
