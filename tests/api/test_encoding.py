import io

import nibabel as nib
import numpy as np
import pytest

from tests.support.harness import assert_problem_response, encode_npy, on_both_deployments
from tests.support.simulation import compute_column_correlations, simulate_bold
from tests.support.videos import write_video


@on_both_deployments
def test_predictions_correlate_with_simulated_signal(harness, study):
    assert study.model["summary"]["hrf_peak"] == 4
    assert "1 of 40 voxels" in study.model["notes"][0]
    for tr in (None, 0.7):
        result = harness.client.run(
            "/predict", model=study.model["id"], video=study.test_video, tr=tr
        )
        prediction = result.array("prediction")
        signal = study.compute_signal(study.test_quadrant_states, tr=tr or 1.5)
        assert prediction.shape == signal.shape
        assert np.isnan(prediction[:, -1]).all()
        assert compute_column_correlations(prediction[:, :-1], signal[:, :-1]).min() > 0.9
    response = harness.http.get(f"/results/{result.id}/arrays/prediction", params={"voxel": 7})
    assert np.array_equal(np.load(io.BytesIO(response.content)), prediction[:, 7])


def test_tail_has_the_response_to_a_one_second_clip(harness, study):
    video, quadrant_states = harness.create_video(1, seed=4)
    assert quadrant_states.all()
    result = harness.client.run("/predict", model=study.model["id"], video=video, tr=0.5)
    prediction, tail = result.array("prediction"), result.array("tail")
    assert prediction.shape == (2, 40)
    response = np.vstack([prediction, tail])[:, :-1] - prediction[0, :-1]
    times = np.arange(len(response)) * 0.5
    expected = simulate_bold(np.eye(40, 1), times, peak=4, offset=0.5)
    assert compute_column_correlations(response, expected.repeat(39, 1)).min() > 0.999
    assert abs(response[-1]).max() < 1e-3 * response.max()
    path = f"/results/{result.id}/arrays/tail"
    lines = harness.http.get(path, params={"format": "csv", "voxel": 3}).text.splitlines()
    table = np.loadtxt(lines, delimiter=",", skiprows=1)
    np.testing.assert_allclose(table, np.column_stack([times[2:], tail[:, 3]]), rtol=1e-6)
    assert "returned to baseline" in harness.http.get(f"/results/{result.id}/report").text


def test_delays_use_every_second_of_video_at_a_longer_tr(harness, study):
    """At a TR of 2 s, reading one second per delay would omit half of the stimulus."""
    train, test = (
        harness.client.upload_recording(
            study.compute_signal(quadrant_states, tr=2), "delays", video=video, tr=2
        )
        for video, quadrant_states in (
            (study.train_video, study.train_quadrant_states),
            (study.test_video, study.test_quadrant_states),
        )
    )
    options = {"hemodynamics": "delays", "delays": [2, 4, 6, 8], **study.NETWORK_OPTIONS}
    model = harness.client.fit(recordings=[train], **options)
    assert harness.client.evaluate(model=model.id, recordings=[test]).array("r").min() > 0.9
    methods = harness.client.get(f"/results/{model.id}/description")["methods"]
    assert "each averaged over 2 s" in methods


def test_only_mean_sampling_finds_stimuli_between_whole_seconds(harness, tmp_path):
    """Each second is gray, except that some show stripes from 0.2 to 0.8 s."""
    is_shown = np.random.default_rng(0).integers(0, 2, 12)
    contrasts = np.outer(is_shown, [0, 1, 1, 1, 0]).ravel()
    stripes = np.tile([100, 100, -100, -100], (32, 8))[..., None].repeat(3, 2)
    frames = [(128 + contrast * stripes).astype(np.uint8) for contrast in contrasts]
    video = harness.client.upload_video(write_video(tmp_path / "a.mp4", frames, 5, qp="0"))
    request = {"video": video, "network": "vgg16", "frame_size": 32}
    mean, point = (harness.client.features(**request, **o) for o in ({}, {"sampling": "point"}))
    assert not np.ptp(point.array("block2"), axis=0).any()
    assert np.corrcoef(mean.array("block2").sum(1), is_shown)[0, 1] > 0.999
    for result, expected in ((mean, "averaged over each second"), (point, "read once a second")):
        assert expected in harness.client.get(f"/results/{result.id}/description")["methods"]


def test_r_is_the_fisher_mean_over_test_videos(harness, study):
    video, quadrant_states = harness.create_video(90)
    repeats = [
        study.upload_recording(video, quadrant_states, seed, onset=onset)
        for seed, onset in ((1, 0), (2, 3))
    ]
    result = harness.client.run(
        "/evaluate", model=study.model["id"], recordings=[study.test_recording, *repeats]
    )
    r, run_r, predicted, measured = (
        result.array(name)[..., :-1] for name in ("r", "run_r", "prediction", "measured")
    )
    expected = [
        compute_column_correlations(predicted[volume_slice], measured[volume_slice])
        for volume_slice in (slice(100), slice(100, None))
    ]
    np.testing.assert_allclose(run_r, expected, atol=1e-5)
    np.testing.assert_allclose(r, np.tanh(np.arctanh(expected).mean(0)), atol=1e-5)
    assert 0.8 < run_r[0].mean() < run_r[1].mean()


@pytest.mark.parametrize(
    ("options", "expected_peak"),
    [
        ({"hemodynamics": "canonical"}, 5),
        ({"hemodynamics": "delays"}, None),
        ({"hrf_peak": 3.5, "detrend": False, "scaling": "none", "layers": ["block3"]}, 3.5),
    ],
)
def test_model_options_are_applied_and_recorded(harness, study, options, expected_peak):
    model = harness.client.run(
        "/models", recordings=[study.train_recording], **study.NETWORK_OPTIONS, **options
    )
    assert model["summary"]["hrf_peak"] == expected_peak
    assert model["provenance"]["parameters"].items() >= {"variance": 0.9, **options}.items()
    evaluation = harness.client.run(
        "/evaluate", model=model["id"], recordings=[study.test_recording]
    )
    assert evaluation["summary"]["median_r"] > 0.7


def test_masked_nifti_and_transposed_array_give_equal_models(harness, study, tmp_path):
    responses = study.simulate_responses(study.train_quadrant_states, seed=1)
    voxel_mask = np.random.default_rng(0).permutation(60).reshape(3, 4, 5) < 40
    volumes = np.zeros((3, 4, 5, len(responses)), np.float32)
    volumes[voxel_mask] = responses.T
    nib.save(nib.Nifti1Image(volumes, np.eye(4)), tmp_path / "bold.nii.gz")
    nib.save(nib.Nifti1Image(voxel_mask.astype(np.uint8), np.eye(4)), tmp_path / "mask.nii")
    for file, mask in ((tmp_path / "bold.nii.gz", tmp_path / "mask.nii"), (responses.T, None)):
        recording = harness.client.upload_recording(
            file, "copy", mask=mask, video=study.train_video, tr=1.5
        )
        model = harness.client.run("/models", recordings=[recording], **study.NETWORK_OPTIONS)
        np.testing.assert_array_equal(model.array("cv_r"), study.model.array("cv_r"))


def test_span_excludes_held_out_volumes(harness, study):
    """Changing the held-out volumes does not change the model."""
    responses = study.simulate_responses(study.train_quadrant_states, seed=1)
    responses[100:] *= -3
    modified_recording = harness.client.upload_recording(
        responses, "simulated", video=study.train_video, tr=1.5
    )
    model, modified_model = (
        harness.client.run(
            "/models", recordings=[{"recording": recording, "stop": 150}], **study.NETWORK_OPTIONS
        )
        for recording in (study.train_recording, modified_recording)
    )
    assert model["summary"]["training_seconds"] == 150
    np.testing.assert_array_equal(model.array("weights"), modified_model.array("weights"))

    def build_request(start):
        return {
            "model": model["id"],
            "recordings": [{"recording": study.train_recording, "start": start}],
        }

    assert harness.client.run("/evaluate", **build_request(160))["summary"]["median_r"] > 0.75
    assert "Keep 10 s" in assert_problem_response(
        harness.http.post("/evaluate", json=build_request(152))
    )


def test_fit_accepts_several_clips_in_one_run(harness, study):
    quadrant_states = np.vstack(
        [
            np.zeros((6, 4)),
            study.train_quadrant_states[100:200],
            np.zeros((12, 4)),
            study.train_quadrant_states[:90],
        ]
    )
    events = [
        {"video": study.train_video, "onset": 6, "start": 100, "duration": 100},
        {"video": study.train_video, "onset": 118, "duration": 90},
    ]
    recording = harness.client.upload_recording(
        study.simulate_responses(quadrant_states, 5), "simulated", events=events, tr=1.5
    )
    model = harness.client.run("/models", recordings=[recording], **study.NETWORK_OPTIONS)
    evaluation = harness.client.run(
        "/evaluate", model=model["id"], recordings=[study.test_recording]
    )
    assert evaluation["summary"]["median_r"] > 0.7


@on_both_deployments
def test_invalid_requests_are_rejected_without_creating_jobs(harness, study):
    upload_recording = harness.client.upload_recording
    responses = study.simulate_responses(study.test_quadrant_states, seed=9)
    other_subject_run = upload_recording(responses, "other", video=study.test_video, tr=1.5)
    other_space_run = upload_recording(
        responses[:, :30], "simulated", video=study.test_video, tr=1.5
    )
    resting_state_run = upload_recording(responses, "simulated", tr=1.5)
    repeat_run = study.upload_recording(study.train_video, study.train_quadrant_states, seed=77)
    fit_body = {"recordings": [study.train_recording], **study.NETWORK_OPTIONS}
    model_body = {"model": study.model["id"]}
    clips = [{"video": study.train_video, "label": "a"}, {"video": study.test_video, "label": "b"}]
    training_body = {"architecture": "process-memory", "train": clips}
    initial_job_count = harness.run_query("SELECT count(*) FROM jobs")
    for route, body, expected_message in [
        (
            "/models",
            {**fit_body, "frame_size": 100},
            "`frame_size` is 100, but vgg16 takes 32, 64",
        ),
        ("/models", {**fit_body, "framesize": 96}, "framesize: no such field"),
        (
            "/models",
            {**fit_body, "network": "process-memory"},
            "will not use random ones",
        ),
        ("/models", {**fit_body, "layers": ["fc6"]}, "no layer 'fc6'"),
        ("/models", {**fit_body, "hemodynamics": "canonical", "hrf_peak": 4}, "hrf_peak requires"),
        (
            "/models",
            {**fit_body, "recordings": [study.train_recording, other_subject_run]},
            "one subject",
        ),
        (
            "/models",
            {**fit_body, "recordings": [study.train_recording, other_space_run]},
            "different spaces",
        ),
        (
            "/models",
            {**fit_body, "recordings": [study.train_recording, study.train_recording]},
            "same volumes twice",
        ),
        ("/models", {**fit_body, "recordings": [resting_state_run]}, "has no video"),
        (
            "/models",
            {**fit_body, "recordings": [{"recording": study.train_recording, "stop": 6}]},
            "4 usable volumes",
        ),
        ("/predict", {**model_body, "video": "nothing"}, "no video with the id 'nothing'"),
        (
            "/predict",
            {**model_body, "video": study.test_video, "tr": 2000},
            "tr: Input should be less",
        ),
        ("/predict", {**model_body, "video": study.test_video, "subject": "x"}, "not 'x'"),
        ("/evaluate", {**model_body, "recordings": [repeat_run]}, "used seconds 0 to 240"),
        ("/evaluate", {**model_body, "recordings": [other_space_run]}, "different spaces"),
        ("/networks/train", {**training_body, "validation": clips[:1]}, "in both"),
        ("/networks/train", {**training_body, "validation": [{**clips[0], "label": "c"}]}, "'c'"),
    ]:
        assert expected_message in assert_problem_response(harness.http.post(route, json=body))
    assert harness.run_query("SELECT count(*) FROM jobs") == initial_job_count


@on_both_deployments
def test_invalid_uploads_are_rejected_without_storing_objects(harness, study):
    valid_npy = encode_npy(study.simulate_responses(study.test_quadrant_states, seed=3))
    run_fields = {"subject": "s", "video": study.test_video, "tr": "1.5"}
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000, 100))
    initial_objects = harness.list_objects()
    for route, content, fields, expected_message in [
        ("/videos", b"", {}, "empty"),
        ("/videos", valid_npy, {}, "not a video"),
        ("/recordings", valid_npy[:-40], run_fields, "not a valid .npy"),
        ("/recordings", b"time,voxel\n" * 99, run_fields, "NIfTI"),
        ("/recordings", header.binaryblock + bytes(4), run_fields, "the limit is"),
        ("/recordings", valid_npy, {**run_fields, "tr": "3"}, "lasts 300 s"),
        ("/recordings", valid_npy, {**run_fields, "tr": "nan"}, "tr: "),
        ("/recordings", valid_npy, {**run_fields, "video": "nothing"}, "no video with the id"),
        ("/recordings", valid_npy, {**run_fields, "onsett": "2"}, "onsett: no such field"),
        ("/recordings", valid_npy, {"subject": "s", "video": study.test_video}, "Send `tr`"),
        (
            "/recordings",
            valid_npy,
            {"subject": "s", "tr": "1.5", "events": "[{}]"},
            "events.0.video",
        ),
        ("/networks", valid_npy, {"architecture": "process-memory"}, "not safetensors"),
    ]:
        assert expected_message in assert_problem_response(
            harness.http.post(route, files={"file": ("x", content)}, data=fields)
        )
    assert harness.list_objects() == initial_objects
    assert not list((harness.server.data_directory / "spool").rglob("part_*"))
