"""Validation of an atlas against a recording's space."""

import nibabel as nib
import numpy as np
import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.errors import InputError
from cinevox_science.formats.atlas import read_atlas
from cinevox_science.geometry.space import LEFT, RIGHT, Space
from cinevox_services.db.models import Atlas, Base, generate_id
from cinevox_services.schemas.options import RegionOptions
from tests.support.brains import AFFINE


def resolve_region_groups(path, space):
    atlas = read_atlas(path, filename=path.name)
    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    row = Atlas(
        id=generate_id("atlas"),
        key="key",
        name=path.name,
        sha256="0" * 64,
        regions=atlas.regions,
        space=atlas.space.to_description(),
        arrays={},
    )
    try:
        with Session(engine) as session:
            session.add(row)
            session.flush()
            request = RegionOptions(atlas=row.id, groups={"all": ["1"]})
            resolver = InputResolver(session, None)
            return resolver.resolve_groups(request, [space.to_description()])
    finally:
        engine.dispose()


def test_reoriented_atlas_is_accepted_and_shifted_atlas_is_rejected(tmp_path):
    space = Space("volume", (2, 3, 4), np.arange(24), AFFINE)
    image = nib.Nifti1Image(np.ones(space.shape, np.int16), AFFINE)
    nib.save(image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])), tmp_path / "a.nii")
    assert resolve_region_groups(tmp_path / "a.nii", space) == {"all": ["1"]}
    nib.save(nib.Nifti1Image(image.dataobj, AFFINE + np.eye(4, k=3)), tmp_path / "b.nii")
    with pytest.raises(InputError, match="another space"):
        resolve_region_groups(tmp_path / "b.nii", space)


def test_atlas_of_unknown_hemisphere_is_rejected_for_two_hemispheres(tmp_path):
    image = nib.GiftiImage(darrays=[nib.gifti.GiftiDataArray(np.ones(5, np.int32))])
    for filename in ("a.label.gii", "rh.a.label.gii"):
        nib.save(image, tmp_path / filename)
    bilateral_space = Space.from_meshes({LEFT: 5, RIGHT: 5})
    assert resolve_region_groups(tmp_path / "a.label.gii", Space.from_meshes({LEFT: 5})) == {
        "all": ["1"]
    }
    assert resolve_region_groups(tmp_path / "rh.a.label.gii", bilateral_space) == {"all": ["1"]}
    with pytest.raises(InputError, match="does not state which"):
        resolve_region_groups(tmp_path / "a.label.gii", bilateral_space)
