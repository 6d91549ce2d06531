"""Uploads in each file format, and downloads in the geometry of the upload."""

import csv
import io
import shutil
import subprocess
from functools import cache

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from cinevox import Refused
from cinevox_science.figures.brain import plot_brain_map
from cinevox_science.formats.surfaces import convert_axis_to_space
from tests.support import brains
from tests.support.harness import assert_problem_response, encode_npy
from tests.support.oversized import iter_oversized_uploads, send_upload
from tests.support.requirements import skip_or_fail
from tests.support.simulation import compute_column_correlations, simulate_bold

TR = 1.317
VOXEL_COUNT = 2365
MASK = np.random.default_rng(0).permutation(15 * 14 * 13).reshape(15, 14, 13) < VOXEL_COUNT


def write_upload_files(directory, name, values):
    """Write `values` in the format of the file `name`, and return the upload's arguments."""
    path = directory / name.removeprefix("transposed-")
    if name.endswith("dtseries.nii"):
        return {"file": brains.write_cifti(path, values, brains.build_cortex_axis(VOXEL_COUNT), TR)}
    if name.endswith("ptseries.nii"):
        return {
            "file": brains.write_cifti(path, values, brains.build_parcels_axis(VOXEL_COUNT), TR)
        }
    if name.endswith(".gii"):
        left = brains.write_gifti(path, values[:, :1000], "Left")
        right = brains.write_gifti(directory / "right.gii", values[:, 1000:], "Right")
        return {"file": left, "right": right, "sidecar": {"RepetitionTime": TR}}
    if ".nii" in name:
        image_class = nib.Nifti2Image if name.startswith("2") else nib.Nifti1Image
        mask = brains.write_nifti_volume(directory / "mask.nii", MASK)
        return {
            "file": brains.write_nifti_series(path, values, MASK, TR, image_class),
            "mask": mask,
        }
    brains.MATRIX_WRITERS[path.name](
        path, values.T.copy() if name.startswith("transposed-") else values
    )
    return {"file": path, "tr": TR}


@pytest.fixture(scope="module")
def analyze_format(harness):
    """Map a file name to the model and evaluation of simulated runs in that format."""
    rng, runs = np.random.default_rng(0), []
    mixing = rng.normal(size=(4, VOXEL_COUNT))
    for seed in (70, 71):
        video, quadrant_states = harness.create_video(99, seed)
        signal = simulate_bold(quadrant_states, np.arange(75) * TR, peak=4, offset=0.5) @ mixing
        responses = (signal + 0.2 * rng.normal(size=signal.shape)).astype(np.float32)
        responses[:, rng.permutation(VOXEL_COUNT)[:57]] = 0
        runs.append((video, responses))

    @cache
    def analyze_file(name):
        train, test = (
            harness.client.upload_recording(
                subject="V1", video=video, **write_upload_files(harness.directory, name, values)
            )
            for video, values in runs
        )
        model = harness.client.fit(recordings=[train], network="vgg16", frame_size=32, hrf_peak=4)
        return model, harness.client.evaluate(model=model, recordings=[test])

    return analyze_file


def get_workbench_info(path):
    if not shutil.which("wb_command"):
        skip_or_fail("wb_command")
    return subprocess.check_output(["wb_command", "-file-information", path], text=True)


def test_weights_and_accuracy_are_identical_in_all_formats(analyze_format):
    model, evaluation = analyze_format("a.npy")
    weights, r = model.array("weights"), evaluation.array("r")
    assert np.nanmedian(r) > 0.7
    brain_filenames = ["1.nii.gz", "2.nii", "a.dtseries.nii", "a.ptseries.nii", "a.func.gii"]
    matrix_filenames = ["a.npy", "a.npz", "a.h5", "v5.mat", "v73.mat", "european.csv", "a.tsv.gz"]
    for name in (
        *brain_filenames,
        *matrix_filenames,
        *(f"transposed-{name}" for name in matrix_filenames),
    ):
        model, evaluation = analyze_format(name)
        np.testing.assert_array_equal(model.array("weights"), weights, name)
        np.testing.assert_array_equal(evaluation.array("r"), r, name)


def test_volume_download_preserves_grid(harness, analyze_format):
    _, result = analyze_format("1.nii.gz")
    for name in ("r", "prediction"):
        image, values = result.image(name), result.array(name)
        assert np.array_equal(image.affine, brains.AFFINE)
        assert image.get_data_dtype() == np.float32
        np.testing.assert_array_equal(image.get_fdata()[MASK].T, values)
        assert np.isnan(image.get_fdata()[~MASK]).all()
    assert image.header.get_zooms()[3] == np.float32(TR)
    assert image.header.get_xyzt_units() == ("mm", "sec")
    rows = np.genfromtxt(result.save("r", harness.directory / "r.csv"), delimiter=",", names=True)
    assert np.array_equal(np.c_[rows["i"], rows["j"], rows["k"]], np.argwhere(MASK))
    np.testing.assert_array_equal(rows["r"].astype(np.float32), result.array("r"))
    series = np.loadtxt(
        result.save("prediction", harness.directory / "p.csv"), delimiter=",", skiprows=1
    )
    np.testing.assert_allclose(series, np.c_[np.arange(75) * TR, values], rtol=1e-7)
    with pytest.raises(Refused, match="misnamed"):
        result.save("r", harness.directory / "r.nii")


def test_surface_and_parcel_downloads_preserve_geometry(harness, analyze_format):
    _, result = analyze_format("a.func.gii")
    hemispheres = [result.image("prediction", side).agg_data().T for side in ("left", "right")]
    np.testing.assert_array_equal(np.hstack(hemispheres), result.array("prediction"))
    assert "CortexRight" in get_workbench_info(
        result.save("r", harness.directory, hemisphere="right")
    )
    assert "CortexRight" in get_workbench_info(result.save("r", harness.directory))
    _, result = analyze_format("a.ptseries.nii")
    assert result.image("r").header.get_axis(1) == brains.build_parcels_axis(VOXEL_COUNT)
    assert "Parcel Scalar" in get_workbench_info(result.save("r", harness.directory))
    assert "Parcel Series" in get_workbench_info(result.save("measured", harness.directory))
    assert list(csv.reader(result.save("r", harness.directory / "r.csv").open()))[2][1] == "'=1"


def test_voxel_arrays_download_in_every_format(harness, analyze_format):
    pngs = set()
    for result in analyze_format("a.dtseries.nii"):
        for name, array in result["arrays"].items():
            assert array["formats"] == ["npy", "native", "gifti", "csv", "png"]
            image = result.image(name)
            assert image.header.get_axis(1) == brains.build_cortex_axis(VOXEL_COUNT)
            np.testing.assert_array_equal(image.get_fdata(), np.atleast_2d(result.array(name)))
            if name in ("weights", "run_r", "prediction", "alpha"):
                png = result.save(name, harness.directory, "png").read_bytes()
                assert png not in pngs
                assert Image.open(io.BytesIO(png)).format == "PNG"
                pngs.add(png)
                lines = result.save(name, harness.directory, "csv").read_text().splitlines()
                assert len(lines) == 1 + array["shape"][0]
    space = convert_axis_to_space(brains.build_cortex_axis(VOXEL_COUNT))
    expected_png = plot_brain_map(result.array("r"), space, "r")
    assert result.save("r", harness.directory, "png").read_bytes() == expected_png
    path = f"/results/{result.id}/arrays/prediction"
    row = np.load(io.BytesIO(harness.http.get(path, params={"row": 7}).content))
    np.testing.assert_array_equal(row, result.array("prediction")[7])
    assert "left" in assert_problem_response(
        harness.http.get(path, params={"format": "gifti", "hemisphere": "right"})
    )


def test_glasser_region_table_locates_planted_signal(harness, public_data, study):
    brain_axis, rng = brains.build_grayordinate_axis(public_data), np.random.default_rng(0)
    labels = nib.Nifti2Image.from_filename(public_data / "brain-files" / "glasser.dlabel.nii")
    table = labels.header.extensions[0].get_content().get_axis(0).label[0]
    (v1_label,) = (key for key, (name, _) in table.items() if name == "R_V1_ROI")
    planted_indices = np.flatnonzero(labels.get_fdata().ravel() == v1_label)
    runs = []
    for video, quadrant_states in (
        (study.train_video, study.train_quadrant_states),
        harness.create_video(100),
    ):
        signal = study.compute_signal(quadrant_states)[:, :1]
        values = rng.standard_normal((len(signal), 91_282), np.float32)
        values[:, planted_indices] += 3 * signal
        path = brains.write_cifti(
            harness.directory / "a.dtseries.nii", values, brain_axis, study.TR
        )
        runs.append(harness.client.upload_recording(path, "whole", video=video))
    model = harness.client.fit(recordings=runs[:1], hrf_peak=4, **study.NETWORK_OPTIONS)
    atlas = harness.client.upload_atlas(public_data / "brain-files" / "glasser.dlabel.nii")
    result = harness.client.evaluate(model=model, recordings=runs[1:], atlas=atlas)
    rows = [row for row in result.regions if not row["group"]]
    assert (len(rows), sum(row["voxels"] for row in rows)) == (360, 59_412)
    assert [row["region"] for row in rows if row["r"] > 0.3] == ["R_V1_ROI"]
    assert "Dense Scalar" in get_workbench_info(result.save("r", harness.directory))
    path = result.save("prediction", harness.directory)
    assert "Dense Data Series" in get_workbench_info(path)
    header = nib.load(path).header
    assert (header.get_axis(0).step, header.get_axis(1)) == (study.TR, brain_axis)
    left = result.image("prediction", "left").agg_data().T
    left_mask = brain_axis.name == "CIFTI_STRUCTURE_CORTEX_LEFT"
    assert np.array_equal(
        left[:, brain_axis.vertex[left_mask]], result.array("prediction")[:, left_mask]
    )


def test_fit_applies_events_sidecar_and_confounds(harness, study):
    """Two clips in a run whose volumes begin 0.75 s late, with motion in every voxel."""
    first_video, first_states = harness.create_video(150)
    second_video, second_states = harness.create_video(120)
    names = [
        harness.client.get(f"/videos/{video}")["name"] for video in (first_video, second_video)
    ]
    events = (
        "onset\tduration\tstim_file\n"
        f"5\tn/a\tfilms/{names[0]}\n160\t3\tn/a\n170\t120\t{second_video}\n"
    )
    times = 0.75 + np.arange(200) * 1.5
    signal = simulate_bold(first_states, times - 5, 4, offset=0.5)
    signal += simulate_bold(second_states, times - 170, 4, offset=0.5)
    motion = np.random.default_rng(0).normal(size=(200, 6)) + signal[:, :1]
    values = signal + motion @ np.random.default_rng(1).normal(size=(6, 4))
    header = "\t".join(
        f"{motion_type}_{axis}" for motion_type in ("trans", "rot") for axis in "xyz"
    )
    np.savetxt(
        harness.directory / "confounds.tsv", motion, delimiter="\t", header=header, comments=""
    )
    (harness.directory / "events.tsv").write_text(events)
    fields = {
        "events": harness.directory / "events.tsv",
        "confounds": harness.directory / "confounds.tsv",
    }

    def compute_accuracy(start_seconds):
        sidecar = {"RepetitionTime": 1.5, "StartTime": start_seconds}
        run = harness.client.upload_recording(values, "moving", sidecar=sidecar, **fields)
        model = harness.client.fit(
            recordings=[run], hrf_peak=4, variance=1, **study.NETWORK_OPTIONS
        )
        assert "trans_x" in " ".join(model.notes)
        predicted = harness.client.predict(model=model, video=study.test_video).array("prediction")
        return compute_column_correlations(
            predicted[10:], study.compute_signal(study.test_quadrant_states)[10:, :4]
        ).min()

    assert compute_accuracy(0.75) > 0.995 > max(compute_accuracy(0), compute_accuracy(1.5))
    with pytest.raises(Refused, match="200 rows, but the run has 199"):
        harness.client.upload_recording(values[1:], "moving", tr=1.5, **fields)
    form = {"subject": "s", "tr": 1.5, "events": events.replace(names[0], "absent.mp4")}
    response = harness.http.post("/recordings", files={"file": encode_npy(values)}, data=form)
    assert "no video is called absent.mp4" in assert_problem_response(response)


def test_variables_of_one_file_upload_as_separate_recordings(harness, study):
    responses = {
        "rt": study.simulate_responses(study.train_quadrant_states, 5),
        "rv": study.simulate_responses(study.test_quadrant_states, 6),
    }
    np.savez(harness.directory / "both.npz", **responses)
    train, test = (
        harness.client.upload_recording(
            harness.directory / "both.npz", "s", variable=name, video=video, tr=1.5
        )
        for name, video in (("rt", study.train_video), ("rv", study.test_video))
    )
    model = harness.client.fit(recordings=[train], **study.NETWORK_OPTIONS)
    assert harness.client.evaluate(model=model, recordings=[test]).summary["median_r"] > 0.7


def test_upload_rejects_oversized_declared_dimensions(harness):
    for name, route, content, expected_message in iter_oversized_uploads(harness.directory):
        response = send_upload(harness.http, route, content)
        assert expected_message in assert_problem_response(response), name


def test_header_start_time_is_stored_unless_a_sidecar_overrides_it(harness, study):
    values = np.random.default_rng(0).normal(size=(2, 2, 2, 100)).astype(np.float32)
    image = nib.Nifti1Image(values, np.eye(4))
    image.header["toffset"] = 0.7
    nib.save(image, path := harness.directory / "shifted.nii")
    for sidecar, expected in (({}, 0.7), ({"StartTime": 0}, 0), ({"StartTime": 0.3}, 0.3)):
        id = harness.client.upload_recording(
            path, "shifted", video=study.test_video, sidecar={"RepetitionTime": 1.5, **sidecar}
        )
        assert harness.http.get(f"/recordings/{id}").json()["start_time"] == expected
