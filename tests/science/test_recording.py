import gzip
import pickle
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel.cifti2.cifti2_axes import BrainModelAxis, SeriesAxis

from cinevox_api.uploads.conversion import convert_recording
from cinevox_science import InputError, load_recording
from cinevox_science.formats import recording, surfaces
from cinevox_science.formats.atlas import read_atlas
from cinevox_science.formats.limits import Limits
from cinevox_science.formats.recording import ReadOptions
from cinevox_science.formats.sidecar import read_sidecar
from cinevox_science.geometry.space import LEFT, RIGHT
from tests.support.brains import read_recording, write_gifti

VALUES = np.random.default_rng(0).normal(size=(3, 4, 5, 20)).astype(np.float32)
AFFINE = np.diag([2.0, 2.0, 2.5, 1.0])


def write_nifti(
    path, values=VALUES, tr=2.0, unit="sec", image_class=nib.Nifti1Image, affine=AFFINE
):
    image = image_class(values, affine)
    image.header["pixdim"][4] = tr
    image.header.set_xyzt_units("mm", unit)
    nib.save(image, path)
    return path


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
def test_masked_voxels_are_in_c_order(tmp_path, name, image_class):
    voxel_mask = VALUES[..., 0] > 0
    mask = write_nifti(
        tmp_path / f"mask-{name}",
        voxel_mask.astype(np.uint8),
        affine=AFFINE + 1e-5 * np.eye(4, k=1),
    )
    series, values = read_recording(
        write_nifti(tmp_path / name, image_class=image_class), mask=mask
    )
    assert np.array_equal(values, VALUES[voxel_mask].T)
    assert np.array_equal(series.space.positions, np.flatnonzero(voxel_mask))


def test_scaled_integers_match_nibabel(public_data):
    path = public_data / "brain-files" / "functional.nii"
    series, values = read_recording(path)
    assert series.tr == 2
    np.testing.assert_allclose(values, nib.load(path).get_fdata().reshape(-1, 20).T, rtol=1e-6)


def test_repetition_time_is_read_from_header_or_overridden(tmp_path):
    path = tmp_path / "a.nii"
    assert read_recording(write_nifti(path, tr=1317, unit="msec"))[0].tr == 1.317
    assert read_recording(write_nifti(path, tr=1.317))[0].tr == 1.317
    series, _ = read_recording(path, tr=2.0)
    assert series.tr == 2
    assert "overrides the header's 1.317" in series.notes[0]
    for tr, unit in ((0, "sec"), (2000, "sec"), (1, "unknown")):
        with pytest.raises(InputError, match="Send `tr`"):
            read_recording(write_nifti(path, tr=tr, unit=unit))


def test_time_axis_is_inferred_unless_ambiguous(tmp_path):
    values = VALUES.reshape(60, 20)
    np.save(tmp_path / "a.npy", values)
    _, actual = read_recording(
        tmp_path / "a.npy", tr=1.0, matches_stimulus=lambda volume_count, _: volume_count == 20
    )
    assert np.array_equal(actual, values.T)
    with pytest.raises(InputError, match="time_axis"):
        read_recording(tmp_path / "a.npy", tr=1.0, matches_stimulus=lambda *_: True)


def test_invalid_input_errors_name_the_cause(tmp_path):
    valid_path = write_nifti(tmp_path / "valid.nii.gz")
    (tmp_path / "truncated.nii.gz").write_bytes(valid_path.read_bytes()[:-100])
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    np.save(tmp_path / "complex.npy", np.ones((20, 3), complex))
    shifted_path = write_nifti(
        tmp_path / "shifted.nii", VALUES[..., 0], affine=AFFINE + np.eye(4, k=3)
    )
    for path, options, expected_message in [
        (tmp_path / "truncated.nii.gz", {}, "truncated"),
        (tmp_path / "objects.npy", {"tr": 1.0}, "array of numbers"),
        (tmp_path / "complex.npy", {"tr": 1.0}, "real numbers"),
        (shifted_path, {}, "not a time series"),
        (valid_path, {"mask": shifted_path}, "Resample the mask"),
        (valid_path, {"mask": write_nifti(tmp_path / "none.nii", 0 * VALUES[..., 0])}, "no voxel"),
        (valid_path, {"limits": Limits(max_voxel_count=59)}, "60 voxels; the limit is 59"),
        (valid_path, {"limits": Limits(max_volume_count=19)}, "20 volumes; the limit is 19"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_recording(path, **options)


def test_cifti_values_map_to_their_vertices(public_data):
    path = public_data / "brain-files" / "Conte69.MyelinAndCorrThickness.32k_fs_LR.dtseries.nii"
    series, values = read_recording(path)
    image = nib.load(path)
    assert np.array_equal(values, image.get_fdata(dtype=np.float32))
    for side, (_, voxel_slice, model) in zip(
        (LEFT, RIGHT), image.header.get_axis(1).iter_structures(), strict=True
    ):
        assert np.array_equal(
            series.space.scatter_to_grid(values, side)[:, model.vertex], values[:, voxel_slice]
        )
    with pytest.raises(InputError, match="not a time series"):
        read_recording(public_data / "brain-files" / "glasser.dlabel.nii")


def test_gifti_hemispheres_are_concatenated(tmp_path):
    values = VALUES.reshape(60, 20).T
    for side, hemisphere_values in (("Left", values[:, :35]), ("Right", values[:, 35:])):
        meta = nib.gifti.GiftiMetaData(AnatomicalStructurePrimary=f"Cortex{side}")
        arrays = [nib.gifti.GiftiDataArray(volume) for volume in hemisphere_values]
        nib.save(nib.GiftiImage(darrays=arrays, meta=meta), tmp_path / f"{side}.gii")
    series, actual = read_recording(tmp_path / "Left.gii", right=tmp_path / "Right.gii", tr=1.0)
    assert np.array_equal(actual, values)
    assert series.space.vertices == {LEFT: 35, RIGHT: 25}
    with pytest.raises(InputError, match="must be the left hemisphere"):
        read_recording(tmp_path / "Right.gii", right=tmp_path / "Left.gii", tr=1.0)


@pytest.mark.parametrize("file_format", ["nifti", "nifti-msec", "cifti"])
def test_header_start_time_is_applied_unless_overridden_or_ambiguous(tmp_path, file_format):
    def read_onset(header_start, sidecar="{}"):
        if file_format == "cifti":
            axes = SeriesAxis(header_start, 2, 20), BrainModelAxis.from_mask(np.ones((3, 4, 5)))
            image = nib.Cifti2Image(VALUES.reshape(-1, 20).T, axes)
        else:
            unit, scale = ("sec", 1) if file_format == "nifti" else ("msec", 1000)
            image = nib.Nifti1Image(VALUES, AFFINE)
            image.header["pixdim"][4], image.header["toffset"] = 2 * scale, header_start * scale
            image.header.set_xyzt_units("mm", unit)
        nib.save(image, path := tmp_path / "a.nii")
        (sidecar_path := tmp_path / "a.json").write_text(sidecar)
        fields = {"video": "v", "onset": 4, "durations": {"v": 30}, "sidecar": sidecar_path}
        return load_recording(path, "s", **fields).run.events[0].onset

    assert [read_onset(0), read_onset(0.975)] == [4, 4 - 0.975]
    assert read_onset(0.975, '{"StartTime": 0.5}') == 3.5
    assert read_onset(0.975, '{"StartTime": 0}') == read_onset(8, '{"StartTime": 0}') == 4
    for header_start in (2, -1):
        with pytest.raises(InputError, match=f"start time is {header_start} s, outside the first"):
            read_onset(header_start)
    assert load_recording(tmp_path / "a.nii", "s").run.events == ()


def test_sidecar_and_header_tr_must_match(tmp_path):
    sidecar = read_sidecar('{"RepetitionTime": 1.5, "StartTime": 0.7}')
    assert read_recording(write_nifti(tmp_path / "a.nii", tr=0), sidecar=sidecar)[0].tr == 1.5
    with pytest.raises(InputError, match=r"of 2 s, but the sidecar 1\.5 s"):
        read_recording(write_nifti(tmp_path / "a.nii"), sidecar=sidecar)
    series, _ = read_recording(tmp_path / "a.nii", sidecar=sidecar, tr=2.0)
    assert (series.tr, series.notes) == (
        2,
        ["The explicit TR of 2 s overrides the sidecar's 1.5 s."],
    )
    for text, expected_message in (
        ("[", "valid JSON"),
        ('{"StartTime": "soon"}', "'soon'"),
        ('{"VolumeTiming": [0, 3]}', "evenly"),
    ):
        with pytest.raises(InputError, match=expected_message):
            read_sidecar(text)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Conte69.MyelinAndCorrThickness.32k_fs_LR.ptseries.nii", {}, (2, 54)),
        ("task.func.gii", {"tr": 2.0}, (10, 642)),
        ("task.func.gii", {}, "Send `tr`"),
        ("example4d.nii.gz", {}, "2000 in unit 'sec'"),
        ("example4d.nii.gz", {"tr": 2.0}, (2, 128 * 96 * 24)),
        ("rh.aparc.annot.gii", {"tr": 2.0}, "not a time series"),
        ("ts_gradCPTscene.mat", {"tr": 1.0}, r"shape \(27, 443, 25\)"),
    ],
)
def test_public_files_match_nibabel_or_are_rejected(public_data, name, options, expected):
    path = public_data / "brain-files" / name
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_recording(path, **options)
    else:
        image = nib.load(path)
        values = image.agg_data() if name.endswith(".gii") else image.get_fdata()
        values = values if "ptseries" in name else np.reshape(values, expected[::-1]).T
        np.testing.assert_allclose(
            read_recording(path, **options)[1], values.reshape(expected), rtol=1e-6
        )


def write_mgh(path, values, tr_milliseconds=1317):
    image = nib.MGHImage(values, AFFINE)
    image.header["tr"] = tr_milliseconds
    nib.save(image, path)
    return path


@pytest.mark.parametrize("name", ["bold.mgh", "bold.mgz"])
def test_mgh_volume_is_read_with_tr_in_milliseconds(tmp_path, monkeypatch, name):
    monkeypatch.setattr(recording, "BLOCK_ELEMENT_COUNT", 200)
    voxel_mask = VALUES[..., 0] > 0
    mask = write_nifti(tmp_path / "mask.nii", voxel_mask.astype(np.uint8))
    path = write_mgh(tmp_path / name, VALUES)
    series, values = read_recording(path, mask=mask)
    assert series.tr == 1.317
    assert np.array_equal(values, VALUES[voxel_mask].T)
    with pytest.raises(InputError, match="the limit is 19"):
        read_recording(path, limits=Limits(max_volume_count=19))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        read_recording(path, tr=1.0)
    for tr_milliseconds in (0, 2):
        with pytest.raises(InputError, match="Send `tr`"):
            read_recording(write_mgh(path, VALUES, tr_milliseconds))


def test_surface_mgh_hemispheres_are_concatenated(tmp_path):
    values = VALUES.reshape(60, 1, 1, 20)
    left = write_mgh(tmp_path / "lh.mgz", values[:35])
    right = write_mgh(tmp_path / "rh.mgh", values[35:])
    series, actual = read_recording(left, right=right)
    assert (series.tr, series.space.vertices) == (1.317, {LEFT: 35, RIGHT: 25})
    assert np.array_equal(actual, values[:, 0, 0].T)
    assert read_recording(right, filename="bold.fsaverage.rh.mgh")[0].space.vertices == {RIGHT: 25}
    with pytest.raises(InputError, match="must be the left hemisphere"):
        read_recording(right, right=left, filename=right.name, right_filename=left.name)

    vertices = np.arange(2 * 40962, dtype=np.float32).reshape(2, -1)
    reshaped_path = write_mgh(
        tmp_path / "reshaped.mgh", vertices.T.reshape(20481, 1, 2, 2, order="F")
    )
    assert np.array_equal(read_recording(reshaped_path)[1], vertices)


def test_gzipped_gifti_is_decompressed_up_to_a_size_limit(tmp_path, monkeypatch):
    values = VALUES.reshape(60, 20).T
    path = write_gifti(tmp_path / "a.gii", values, "Right")
    content = path.read_bytes()
    path.write_bytes(gzip.compress(content))
    monkeypatch.setattr(surfaces, "_MAX_DECOMPRESSED_GIFTI_BYTES", len(content) - 1)
    with pytest.raises(InputError, match=f"exceeds {len(content) - 1:,} bytes"):
        read_recording(path, tr=1.0)
    monkeypatch.setattr(surfaces, "_MAX_DECOMPRESSED_GIFTI_BYTES", len(content))
    series, actual = read_recording(path, tr=1.0)
    assert series.space.vertices == {RIGHT: 60}
    assert np.array_equal(actual, values)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("example4d+orig.HEAD", "AFNI .HEAD"),
        ("example4d+orig.BRIK.gz", "AFNI .BRIK"),
        ("nifti1.hdr", "NIfTI .hdr/.img"),
        ("analyze.hdr", "Analyze"),
        ("0.dcm", "DICOM"),
        ("minc1_4d.mnc", "MINC"),
        ("minc2_4d.mnc", "MINC"),
        ("DTI.PAR", "Philips PAR"),
        (b"#!ascii label\n3\n" + b"7 1.5 2.5 3.5 0.0\n" * 3, "FreeSurfer .label"),
        (b"/annex/objects/MD5E-s9--0a.nii.gz\n", "datalad get"),
        (pickle.dumps([1.0]), "pickle"),
        (bytes(range(1, 200)), "not NIfTI, CIFTI, GIFTI, MGH"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_unsupported_format_error_names_the_format(tmp_path, source, expected):
    """A `source` that is a string names a file in nibabel's test data."""
    if isinstance(source, str):
        path = Path(nib.__file__).parent / "tests" / "data" / source
    else:
        (path := tmp_path / "upload").write_bytes(source)
    with pytest.raises(InputError, match=expected):
        read_recording(path, tr=2.0, filename=path.name)
    with pytest.raises(InputError, match=expected):
        read_atlas(path, filename=path.name)


@pytest.mark.parametrize("order", ["C", "F"])
def test_conversion_reports_indices_of_nan_volumes(tmp_path, monkeypatch, order):
    monkeypatch.setattr(recording, "BLOCK_ELEMENT_COUNT", 130)

    def convert_array(values, skip=0):
        np.save(tmp_path / "a.npy", np.asarray(values, order=order))
        return convert_recording(tmp_path / "a.npy", ReadOptions(1.0, time_axis=0), (), skip, None)

    values = VALUES.reshape(60, 20).T.copy()
    values[0], values[:, 5], values[:, 50:] = 0, np.nan, 0
    assert convert_array(values).notes == []
    values[1] = np.nan
    assert "volume at index 1 " in convert_array(values, skip=2).notes[0]
    values[17, :50] = np.nan
    with pytest.raises(InputError, match="volumes at indices 1, 17 "):
        convert_array(values)
    with pytest.raises(InputError, match="Every value in the recording's 20 volumes is NaN"):
        convert_array(values * np.nan)
