"""Reading atlases, and locating their regions in a recording's space."""

import gzip
from dataclasses import replace
from itertools import chain, permutations, product

import nibabel as nib
import numpy as np
import pytest
from nibabel.freesurfer import write_annot

from cinevox_science import InputError
from cinevox_science.formats.atlas import read_atlas
from cinevox_science.geometry.orientation import find_orientation
from cinevox_science.geometry.regions import Atlas, locate_regions, resolve_groups
from cinevox_science.geometry.space import LEFT, RIGHT, Space, encode_positions
from tests.support.brains import AFFINE, read_recording, write_nifti_series


def test_glasser_default_groups_include_both_hemispheres(public_data):
    atlas = read_atlas(public_data / "brain-files" / "glasser.dlabel.nii")
    groups = resolve_groups(atlas.regions, None)
    assert len(atlas.regions) == 360
    assert groups["early"] == [f"{side}_V{area}_ROI" for side in "LR" for area in (1, 2, 3, 4)]
    space = Space.from_meshes({LEFT: 32492, RIGHT: 32492})
    regions = {region.name: region.voxel_indices for region in locate_regions(atlas, groups, space)}
    assert sum(len(regions[name]) for name in atlas.regions) == 59412
    assert regions["L_V1_ROI"].max() < 32492 <= regions["R_V1_ROI"].min()
    with pytest.raises(InputError, match="'V99'"):
        resolve_groups(atlas.regions, {"custom": ["V1", "V99"]})


def test_names_in_both_hemispheres_get_hemisphere_prefixes(tmp_path):
    colors = np.array([[9, 9, 9, 0], [1, 2, 3, 0], [4, 5, 6, 0]])
    write_annot(tmp_path / "left", np.array([0, 1, 2, 2]), colors, ["unknown", "cuneus", "lingual"])
    write_annot(
        tmp_path / "right", np.array([1, 1, 2, 0]), colors, ["unknown", "lingual", "cuneus"]
    )
    atlas = read_atlas(tmp_path / "left", tmp_path / "right", filename="lh.aparc.annot")
    groups = resolve_groups(atlas.regions, {"both": ["cuneus"]})
    regions = locate_regions(atlas, groups, atlas.space)
    assert {region.name: region.voxel_indices.tolist() for region in regions} == {
        "both": [1, 6],
        "L_cuneus": [1],
        "L_lingual": [2, 3],
        "R_lingual": [4, 5],
        "R_cuneus": [6],
    }


def test_gifti_region_names_match_label_table(public_data):
    path = public_data / "brain-files" / "rh.aparc.annot.gii"
    image, atlas = nib.load(path), read_atlas(path)
    label = {name: key for key, name in image.labeltable.get_labels_as_dict().items()}["cuneus"]
    assert np.array_equal(
        atlas.labels == atlas.regions.index("cuneus"), image.darrays[0].data == label
    )


def test_fractional_labels_are_rejected(tmp_path):
    nib.save(nib.Nifti1Image(np.full((2, 2, 2), 1.5), np.eye(4)), tmp_path / "a.nii")
    with pytest.raises(InputError, match="nearest-neighbor"):
        read_atlas(tmp_path / "a.nii")


def write_annotation(path, labels, names, colors=None):
    colors = (
        [[10 * index + 10, 1, 1, 0] for index in range(len(names))] if colors is None else colors
    )
    write_annot(path, np.array(labels), np.array(colors), names)
    return path


def get_vertex_names(atlas):
    return [atlas.regions[index] if index >= 0 else None for index in atlas.labels]


@pytest.mark.parametrize(
    ("name", "is_region"),
    [
        ("Background+FreeSurfer_Defined_Medial_Wall", False),
        ("Background+FreeSurfer_Defined_Medial_Wall_LH", False),
        ("FreeSurfer_Defined_Medial_Wall", False),
        ("ctx-lh-unknown", False),
        ("ctx_rh_Unknown", False),
        ("wm-rh-unknown", False),
        ("ctx_lh_Medial_wall", False),
        ("L_???", False),
        ("MEDIAL.WALL", False),
        ("corpuscallosum", False),
        ("Corpus_Callosum", True),
        ("Medial wall of the amygdala", True),
        ("background_selective", True),
        ("L", True),
        ("NONE", True),
    ],
)
def test_medial_wall_and_unknown_are_not_regions(tmp_path, name, is_region):
    path = write_annotation(tmp_path / "atlas", [0, 1, 2], ["unknown", name, "V1"])
    atlas = read_atlas(path, filename="lh.test.annot")
    assert get_vertex_names(atlas) == [None, name if is_region else None, "V1"]


@pytest.mark.parametrize(
    ("filename", "side"),
    [
        ("lh.aparc.annot", LEFT),
        ("rh.aparc.annot", RIGHT),
        ("lh/label/RH.aparc.ANNOT", RIGHT),
        ("fsaverage_rh.Schaefer2018_400Parcels.annot", RIGHT),
        ("sub-01_hemi-R_desc-aparc_dseg.annot", RIGHT),
        ("100307.R.aparc.annot", RIGHT),
        ("entorhinal_left.annot", LEFT),
    ],
)
def test_annot_hemisphere_is_parsed_from_the_filename(tmp_path, filename, side):
    path = write_annotation(tmp_path / "atlas", [0, 1], ["V1", "V2"])
    assert read_atlas(path, filename=filename).space.vertices == {side: 2}


def test_annot_with_unknown_or_contradictory_hemisphere_is_rejected(tmp_path):
    path = write_annotation(tmp_path / "atlas", [0, 1], ["V1", "V2"])
    with pytest.raises(InputError, match=r"'entorhinal\.annot' does not indicate"):
        read_atlas(path, filename="entorhinal.annot")
    for filename, right_filename in (("rh.a.annot", "rh.a.annot"), ("lh.a.annot", "lh.a.annot")):
        with pytest.raises(InputError, match="must be the left hemisphere"):
            read_atlas(path, path, None, filename, right_filename)


def test_annot_supports_index_gaps_and_unlisted_colors(tmp_path):
    def pack_integers(*integers):
        return np.array(integers, ">i4").tobytes()

    vertex_colors = [0, 10, 20, 15, 99]
    content = pack_integers(5, *chain(*enumerate(vertex_colors)), 1, -2, 8)
    content += pack_integers(1) + b"\0" + pack_integers(3)
    for index, name, red in ((0, b"Unknown\0", 0), (3, b"V1\0", 10), (7, b"MT\0", 20)):
        content += pack_integers(index, len(name)) + name + pack_integers(red, 0, 0, 0)
    (tmp_path / "atlas").write_bytes(content)
    atlas = read_atlas(tmp_path / "atlas", filename="lh.a.annot")
    assert get_vertex_names(atlas) == [None, "V1", "MT", None, None]
    (tmp_path / "atlas").write_bytes(pack_integers(1, 0, 10, 0))
    with pytest.raises(InputError, match="Color table not found"):
        read_atlas(tmp_path / "atlas", filename="lh.a.annot")


def test_annot_regions_of_equal_color_are_rejected(tmp_path):
    path = write_annotation(tmp_path / "atlas", [0, 1], ["V1", "V2"], [[5, 5, 5, 0]] * 2)
    with pytest.raises(InputError, match="'V1' and 'V2' the same color"):
        read_atlas(path, filename="lh.a.annot")


def write_gifti_labels(path, *arrays):
    data_arrays = [nib.gifti.GiftiDataArray(np.array(array, np.int32)) for array in arrays]
    path.write_bytes(gzip.compress(nib.GiftiImage(darrays=data_arrays).to_bytes()))
    return path


def test_gzipped_gifti_atlas_without_metadata_uses_the_filename(tmp_path):
    path = write_gifti_labels(tmp_path / "atlas", [0, 2, 1])
    atlas = read_atlas(path, names='["V1", "V2"]', filename="rh.visual.label.gii.gz")
    assert (atlas.space.vertices, get_vertex_names(atlas)) == ({RIGHT: 3}, [None, "V2", "V1"])
    with pytest.raises(InputError, match="2 arrays"):
        read_atlas(write_gifti_labels(path, [0, 1], [1, 0]))


def test_mgz_atlas_is_read_as_volume_or_surface(tmp_path):
    labels = np.arange(24, dtype=np.int32).reshape(2, 3, 4) % 3
    nib.save(nib.MGHImage(labels, AFFINE), tmp_path / "aseg.mgz")
    atlas = read_atlas(tmp_path / "aseg.mgz")
    regions = locate_regions(atlas, {}, Space("volume", (2, 3, 4), np.arange(24), AFFINE))
    assert [region.voxel_indices.tolist() for region in regions] == [
        np.flatnonzero(labels == label).tolist() for label in (1, 2)
    ]
    nib.save(nib.MGHImage(np.int32([2, 0, 1]).reshape(3, 1, 1), AFFINE), tmp_path / "varea.mgz")
    atlas = read_atlas(tmp_path / "varea.mgz", filename="rh.benson14_varea.mgz")
    assert (atlas.space.vertices, get_vertex_names(atlas)) == ({RIGHT: 3}, ["2", None, "1"])


def test_atlas_and_mask_are_reoriented_from_all_48_orientations(tmp_path):
    """nibabel's `as_reoriented` is the reference. Two axes have equal lengths."""
    shape = (3, 4, 4)
    labels = np.random.default_rng(0).integers(0, 4, shape).astype(np.int16)
    values = np.arange(2 * labels.size, dtype=np.float32).reshape(2, -1)
    recording = write_nifti_series(tmp_path / "bold.nii", values, np.ones(shape, bool), tr=2)
    space = read_recording(recording)[0].space
    expected = [np.flatnonzero(labels == label).tolist() for label in (1, 2, 3)]
    orientations = list(product(permutations(range(3)), product((1, -1), repeat=3)))
    assert len(orientations) == 48
    for index, (axes, directions) in enumerate(orientations):
        image = nib.Nifti1Image(labels, AFFINE).as_reoriented(np.c_[axes, directions])
        path = tmp_path / ("labels.nii", "labels.mgz")[index % 2]
        nib.save(image, path)
        regions = locate_regions(read_atlas(path), {}, space)
        assert [region.voxel_indices.tolist() for region in regions] == expected
        assert np.array_equal(
            read_recording(recording, mask=path)[1], values[:, np.flatnonzero(labels)]
        )

    # Negating an axis without moving the origin gives other voxel centers.
    nib.save(nib.Nifti1Image(labels, AFFINE * [-1, 1, 1, 1]), tmp_path / "mirrored.nii")
    with pytest.raises(InputError, match="Resample the mask"):
        read_recording(recording, mask=tmp_path / "mirrored.nii")
    assert (
        find_orientation(
            read_atlas(tmp_path / "mirrored.nii").space.to_description(), space.to_description()
        )
        is None
    )


def test_cifti_subcortex_is_reoriented_and_vertices_are_not():
    positions = np.r_[
        encode_positions(LEFT, np.arange(2)), encode_positions("BRAIN_STEM", np.arange(3))
    ]
    space = Space("surface", (3, 1, 1), positions, np.eye(4), {LEFT: 2})
    flipped = replace(space, affine=nib.affines.from_matvec(np.diag([-1, 1, 1]), [2, 0, 0]))
    regions = locate_regions(Atlas(flipped, np.arange(5), list("abcde")), {}, space)
    assert [region.voxel_indices.item() for region in regions] == [0, 1, 4, 3, 2]
