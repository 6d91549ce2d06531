"""Experiments in silico and an alignment's arrays, through HTTP, the client and study files."""

import csv
import io
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scipy import sparse, stats
from typer.testing import CliRunner

from cinevox.cli import app
from cinevox.errors import JobFailed, Refused
from cinevox.study.analysis import StudyRunner
from cinevox.study.file import read_study
from cinevox_services.db.models import Result
from tests.support.browser import expect, save_screenshot
from tests.support.harness import assert_problem_response
from tests.support.videos import write_video

pytest_plugins = ["tests.support.browser_fixtures"]

# The striped quadrants of each image. Voxel v of the simulated study follows quadrant v % 4.
STATES = {"left": ["1000", "1010", "0010"], "right": ["0100", "0101", "0001"]}
GRAY_FRAME = np.full((32, 32, 3), 128, np.uint8)


def render_quadrants(states):
    mask = np.kron(np.array([*states], int).reshape(2, 2), np.ones((16, 16)))
    return np.dstack([128 + mask * np.tile([100, 100, -100, -100], (32, 8))] * 3).astype(np.uint8)


@pytest.fixture(scope="session")
def images(harness, study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for label, states in STATES.items():
        (directory / label).mkdir()
        for index, state in enumerate(states):
            Image.fromarray(render_quadrants(state)).save(directory / label / f"{index}.png")
    atlas = harness.client.upload_atlas(np.arange(40) % 2 + 1, names=["left", "right"])
    result = harness.client.predict(model=study.model, sets=directory, duration=2, atlas=atlas)
    return SimpleNamespace(
        directory=directory, result=result, ids=harness.client.upload_videos(directory)
    )


@pytest.fixture(scope="session")
def aligned_study(harness, tmp_path_factory):
    """A study of two runs with no video, whose voxels are in opposite orders."""
    rng, directory, text = np.random.default_rng(1), tmp_path_factory.mktemp("study"), "[align]\n"
    signal = rng.normal(size=(400, 8))
    for subject, step in (("p", 1), ("q", -1)):
        np.save(directory / f"{subject}.npy", signal[:, ::step] + 0.3 * rng.normal(size=(400, 8)))
        text += f"[[runs]]\nsubject = '{subject}'\ntr = 1\nfile = '{subject}.npy'\n"
    (directory / "study.toml").write_text(text)
    (runner := StudyRunner(read_study(directory / "study.toml"))).run_analyses(harness.client)
    return runner


def test_new_images_require_only_one_job(harness, study, tmp_path):
    for index, state in enumerate(["1100", "0011", "1001"]):
        Image.fromarray(render_quadrants(state)).save(tmp_path / f"{index}.png")
    client, model = harness.client, study.model
    previous_job_ids = {job["id"] for job in client.items("jobs")}
    result = client.predict(model=model, stimuli=tmp_path, duration=3)
    new_jobs = [job for job in client.items("jobs") if job["id"] not in previous_job_ids]
    assert [job["result"] for job in new_jobs] == [result.id]


def test_image_amplitude_is_area_of_padded_video_prediction(harness, study, images, tmp_path):
    frames = [GRAY_FRAME, *[render_quadrants("1010")] * 2, GRAY_FRAME]
    video = write_video(tmp_path / "padded.mov", frames, 1, codec="png", pixel_format="rgb24")
    prediction = harness.client.predict(model=study.model, video=video, tr=0.25)
    series = np.vstack([prediction.array("prediction"), prediction.array("tail")])
    area, amplitude = (series - series[0]).sum(0) * 0.25, images.result.array("amplitude")
    np.testing.assert_allclose(amplitude[1], area / 2, atol=0.02)
    # A clip is presented in full, and a repeated id has a row each time.
    result = harness.client.predict(
        model=study.model, stimuli=[images.ids[1], video, images.ids[1]]
    )
    np.testing.assert_allclose(result.array("amplitude"), [area / 2, area / 4, area / 2], atol=0.02)


def test_image_is_presented_for_its_duration_to_a_temporal_space(harness, study, images, tmp_path):
    client = harness.client
    model = client.fit(recordings=[study.test_recording], network="motion-energy")
    frames = [render_quadrants("1010")] * 2
    clip = write_video(tmp_path / "clip.mov", frames, 1, codec="png", pixel_format="rgb24")
    result = client.predict(model=model, stimuli=[images.ids[1], clip], duration=2)
    actual, expected = result.array("amplitude")[:, :-1]
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


def test_contrast_has_the_planted_sign_and_is_labelled(harness, images):
    result = images.result
    assert np.sign(result.array("contrast")[0, :39]).tolist() == ([1, -1] * 20)[:39]
    assert [row["contrast"]["left vs right"] > 0 for row in result.regions] == [True, False]
    assert result["arrays"]["contrast"]["rows"] == ["left vs right"]
    path = f"/results/{result.id}/arrays/region_amplitude"
    header, *rows = csv.reader(io.StringIO(harness.http.get(path, params={"format": "csv"}).text))
    assert header[1:] == ["left", "right"]
    assert [row[0] for row in rows] == [f"{label}/{i}.png" for label in STATES for i in range(3)]
    expected = np.nanmean(result.array("amplitude").reshape(6, 20, 2), 1)
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), expected, atol=1e-4)
    assert "npy, csv" in assert_problem_response(harness.http.get(path, params={"format": "png"}))
    report = harness.http.get(f"/results/{result.id}/report").text
    assert "6 still images of 2 s" in report
    assert "are not evidence about measured responses" in report


def test_command_takes_directories(harness, study, images):
    environment = {"CINEVOX_URL": harness.server.url, "CINEVOX_API_KEY": harness.server.key}

    def run_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), env=environment)
        assert result.exit_code == 0, result.output
        return result.stdout.split()

    assert run_command("upload", "video", images.directory) == images.ids
    atlas = images.result["provenance"]["parameters"]["atlas"]
    options = "--model", study.model.id, "--duration", 2, "--atlas", atlas
    paths = "--stimuli", images.directory, "--sets", images.directory
    assert run_command("predict", *options, *paths) == [images.result.id]


def test_uploaded_features_give_the_planted_amplitude(harness, study, images):
    client, values = harness.client, np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]], float)
    client.upload_features(study.train_quadrant_states, study.train_video, "in-silico", 1)
    model = client.fit(recordings=[study.train_recording], network="uploaded:in-silico")
    client.upload_features(values, clip := client.create_stimulus("in silico", 3), "in-silico", 1)
    prediction = client.predict(model=model, video=clip, tr=0.25)
    area = np.vstack([prediction.array("prediction"), prediction.array("tail")])
    (amplitude,) = client.predict(model=model, stimuli=[clip]).array("amplitude")
    np.testing.assert_allclose(amplitude, (area - area[0]).sum(0) * 0.25 / 3, atol=0.01)
    assert amplitude[1] / amplitude[0] == pytest.approx(1 / 3, abs=0.1)
    with pytest.raises(Refused, match="cannot be computed from the still image"):
        client.predict(model=model, stimuli=images.ids)


def test_invalid_experiments_are_rejected(harness, study, images, tmp_path):
    ids, stimulus = images.ids, harness.client.create_stimulus("no file", 3)
    for body, expected_message in [
        ({}, "expected either `video`"),
        ({"video": study.test_video, "stimuli": ids}, "expected either `video`"),
        ({"video": study.test_video, "duration": 1}, "`duration` requires `stimuli`"),
        ({"video": ids[0]}, "Send it in `stimuli`"),
        ({"stimuli": ids, "tr": 1}, "`tr` requires `video`"),
        ({"stimuli": [study.test_video], "duration": 1}, "applies to still images"),
        ({"stimuli": [stimulus]}, "is a stimulus with no video"),
        ({"stimuli": ["video_0"]}, "video_0"),
        ({"sets": {"a": ids[:2], "b": ids[1:]}}, "on both sides"),
    ]:
        response = harness.http.post("/predict", json={"model": study.model.id} | body)
        assert expected_message in assert_problem_response(response)
    Image.fromarray(render_quadrants("1111")).save(tmp_path / "1.png")
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:60])
    video_count = len(harness.client.items("videos"))
    with pytest.raises(Refused, match=r"2\.png: The image is damaged"):
        harness.client.upload_videos(tmp_path)
    assert len(harness.client.items("videos")) == video_count


@pytest.mark.long
def test_study_aligns_runs_without_video_and_runs_experiments(harness, study, images, tmp_path):
    rng, text = np.random.default_rng(0), ""
    video = harness.directory / "quadrants-1.mp4"
    signal = rng.normal(size=(200, 8))
    for subject in ("p", "q"):
        order = rng.permutation(8)
        np.save(tmp_path / f"{subject}-0.npy", (signal + 0.3 * rng.normal(size=(200, 8)))[:, order])
        responses = study.simulate_responses(study.train_quadrant_states, ord(subject))[:, order]
        np.save(tmp_path / f"{subject}-1.npy", responses)
        run = f"[[runs]]\nsubject = '{subject}'\ntr = {study.TR}\nfile = '{subject}-"
        text += f"{run}0.npy'\n{run}1.npy'\nvideo = '{video}'\n"
    text += "[models.cnn]\nnetwork = 'vgg16'\nframe_size = 32\n[cross_validate]\nmax_folds = 2\n"
    text += f"[experiments.sides]\nsets = '{images.directory}'\n"
    (path := tmp_path / "study.toml").write_text(text)
    with pytest.raises(Refused, match=r"p-0\.npy has no `video` or `events`"):
        StudyRunner(read_study(path))
    path.write_text(text + "[align]\n")
    (runner := StudyRunner(read_study(path))).run_analyses(harness.client)
    assert runner.results["alignment",].summary["isc_after"] > 0.85
    contrast = runner.results["cnn", "q", "experiment", "sides"].array("contrast")[0]
    assert np.sign(contrast).tolist() == np.where(order % 2, -1, 1).tolist()


def test_study_without_stimuli_only_aligns(harness, aligned_study):
    assert list(aligned_study.results) == [("alignment",)]
    result = aligned_study.results["alignment",]
    assert result["arrays"]["subject_isc_after"]["rows"] == ["p", "q"]
    assert result.array("isc_after").min() > 0.8 > 0.3 > result.array("isc_before").max()
    assert "rotated back" in harness.http.get(f"/results/{result.id}/report").text


def test_page_ranks_stimuli_and_lists_each_subjects_isc(page, harness, images, aligned_study):
    page.goto(f"{harness.server.url}/#/results/{images.result.id}?voxel=1")
    voxel_group, region_group = (
        page.get_by_role("group", name="Highest predicted amplitude (z)").nth(i) for i in range(2)
    )
    amplitudes = images.result.array("amplitude", 1)
    name = images.result["arrays"]["amplitude"]["rows"][amplitudes.argmax()]
    expect(voxel_group.locator("figcaption").first).to_contain_text(
        f"{name}: {amplitudes.max():.3g}"
    )
    expect(region_group.locator("figcaption").first).to_contain_text("left/")
    page.get_by_label("Region of the stimuli").select_option("1")
    expect(region_group.locator("figcaption").first).to_contain_text("right/")
    page.wait_for_function("document.querySelector('[role=group] img').naturalWidth === 32")
    save_screenshot(page, "experiment")
    alignment = aligned_study.results["alignment",]
    page.goto(f"{harness.server.url}/#/results/{alignment.id}?voxel=2")
    section = page.locator("section").filter(has_text="Intersubject correlation by subject")
    expect(section).to_contain_text(f"{alignment.array('subject_isc_after', 2)[1]:.3g}")
    save_screenshot(page, "alignment")


def test_alignment_arrays_download_in_each_subjects_geometry(harness):
    rng, client, responses, subjects = np.random.default_rng(0), harness.client, {}, {}
    signal = rng.normal(size=(240, 3))
    for name, shape in (("left-handed", (2, 2, 2)), ("other", (3, 2, 1))):
        voxel_count = np.prod(shape)
        noise = 0.2 * rng.normal(size=(240, voxel_count))
        responses[name] = signal @ stats.ortho_group.rvs(voxel_count, random_state=rng)[:3] + noise
        image = nib.Nifti1Image(responses[name].T.reshape(*shape, -1), np.eye(4))
        subjects[name] = client.upload_recording(image, name, tr=1)
    result = client.align(
        subjects={name: [{"recording": id, "stop": 150}] for name, id in subjects.items()},
        test={name: [{"recording": id, "start": 150}] for name, id in subjects.items()},
    )
    voxels, dimensions, values = result.array("transform_other").T
    transform = sparse.coo_array((values, (voxels.astype(int), dimensions.astype(int))))
    z_scores = stats.zscore(responses["other"][150:])
    np.testing.assert_allclose(result.array("aligned_test_other"), z_scores @ transform, atol=1e-4)
    others = result.array("aligned_test_left-handed") @ transform.T
    image = nib.load(result.save("isc_after_other", harness.directory / "isc.nii.gz"))
    expected = stats.pearsonr(z_scores, others).statistic.reshape(3, 2, 1)
    np.testing.assert_allclose(image.get_fdata(), expected, atol=1e-4)


def test_model_of_other_pretrained_weights_is_rejected(harness, study, images):
    video, states = harness.create_video(75)
    recording = study.upload_recording(video, states, seed=1)
    model = harness.client.fit(recordings=[recording], **study.NETWORK_OPTIONS)
    with harness.backend.database.begin_write() as session:
        basis = session.get_one(Result, session.get_one(Result, model.id).details["bases"][0])
        basis.provenance = basis.provenance | {"pretrained": ["lab/vgg16@0"]}
    for request in ({"stimuli": images.ids[:1]}, {"video": study.test_video}):
        with pytest.raises(JobFailed, match=r"pretrained weights \['lab/vgg16@0'\]"):
            harness.client.predict(model=model, **request)
