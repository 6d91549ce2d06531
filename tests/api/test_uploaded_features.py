"""Uploaded features and stimuli with no video, through a real server."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from cinevox import Refused
from cinevox.cli import app
from cinevox.datasets.transfer import upload_dataset
from cinevox.study.file import read_study
from cinevox_science.figures.labels import LABELS
from tests.support.browser import click_button, expect, fill_fields, open_view, save_screenshot
from tests.support.harness import assert_problem_response, encode_npy, on_both_deployments
from tests.support.simulation import simulate_bold

pytest_plugins = ["tests.support.browser_fixtures"]


def download_features(client, video, name):
    return client.features(video=video, network=f"uploaded:{name}").array("features")


@on_both_deployments
def test_the_latest_upload_is_current_and_deletion_leaves_nothing(harness):
    client, objects = harness.client, harness.list_objects()
    stimulus = client.create_stimulus("lifecycle", 20)
    assert client.create_stimulus("lifecycle", 20) == stimulus
    assert stimulus in [item["id"] for item in client.items("stimuli")]
    assert stimulus not in [item["id"] for item in client.items("videos")]
    first, second = np.random.default_rng(0).normal(size=(2, 20, 3)).astype("f4")
    ids, results = [], set()
    for values in (first, second, first.T):
        ids.append(client.upload_features(values, stimulus, "lifecycle", 1))
        result = client.features(video=stimulus, network="uploaded:lifecycle")
        np.testing.assert_array_equal(
            result.array("features"),
            values if len(values) == 20 else values.T,
        )
        results.add(result.id)
    assert ids[0] == ids[2] != ids[1]
    uploads = client.items("features/uploads", video=stimulus)
    assert {item["id"]: item["is_current"] for item in uploads} == {ids[0]: True, ids[1]: False}
    for route in (
        f"/stimuli/{stimulus}",
        f"/features/uploads/{ids[0]}",
        "/networks/uploaded:lifecycle",
    ):
        assert_problem_response(harness.http.delete(route), 409)
    for result_id in results:
        client.delete(f"/results/{result_id}")
    client.delete(f"/features/uploads/{ids[0]}")
    with pytest.raises(Refused, match="uploaded:lifecycle has no values for lifecycle"):
        download_features(client, stimulus, "lifecycle")
    client.delete(f"/features/uploads/{ids[1]}")
    client.delete(f"/stimuli/{stimulus}")
    assert "uploaded:lifecycle" not in [item["id"] for item in client.items("networks")]
    assert harness.list_objects() <= objects


def test_invalid_uploads_and_missing_frames_are_rejected(harness):
    client = harness.client
    stimulus = client.create_stimulus("invalid", 30)

    def post_features(values, **fields):
        data = {"video": stimulus, "name": "invalid", "rate": 1, **fields}
        response = harness.http.post(
            "/features/upload", data=data, files={"file": encode_npy(values)}
        )
        return assert_problem_response(response)

    assert "40 rows at rate=1 span 40 s, but the stimulus lasts 30 s" in post_features(
        np.ones((40, 2))
    )
    assert "NaN at row 0, column 1" in post_features(np.tile([1, np.nan], (30, 1)))
    assert "no video with the id" in post_features(np.ones((30, 2)), video="video_0")
    assert "name" in post_features(np.ones((30, 2)), name="a/b")
    with pytest.raises(Refused, match=r"vgg16 requires frames, but invalid \(stimulus_"):
        client.features(video=stimulus, network="vgg16")
    assert "requires frames" in assert_problem_response(
        harness.http.get(f"/videos/{stimulus}/content")
    )
    with pytest.raises(Refused, match="'end' spans 25 to 35 s"):
        client.create_stimulus("invalid", 30, [{"name": "end", "onset": 25, "duration": 10}])
    table = pd.DataFrame({"onset": [2, 10], "duration": 4, "who": ["Ann", "Bo"], "volume": [3, 5]})
    upload = client.get(f"/features/uploads/{client.upload_features(table, stimulus, 'table')}")
    assert upload["columns"] == ["who=Ann", "who=Bo", "volume"]
    np.testing.assert_allclose(
        download_features(client, stimulus, "table")[[8, 16, 24]],
        [[1, 0, 3], [0, 0, 0], [0, 1, 5]],
        atol=1e-6,
    )


def simulate_run(seed):
    """Return features (200, 2) in different units, and the responses of one voxel to each."""
    rng = np.random.default_rng(seed)
    signals = rng.normal(size=(200, 2))
    responses = simulate_bold(signals, np.arange(200) - 0.5, 5) + 0.02 * rng.normal(size=(200, 2))
    return pd.DataFrame(signals * [1e6, 1e-3], columns=["area", "speed"]), responses


def test_models_follow_their_uploads(harness):
    client, stimuli, recordings, tables = harness.client, [], [], []
    for seed in range(2):
        table, responses = simulate_run(seed)
        stimuli.append(
            client.create_stimulus(
                f"film {seed}", 200, [{"name": "credits", "onset": 190, "duration": 10}]
            )
        )
        recordings.append(client.upload_recording(responses, "s", video=stimuli[-1], tr=1))
        tables.append(table)
    train_id = client.upload_features(tables[0], stimuli[0], "motion", 1)
    options = {"network": "uploaded:motion", "recordings": recordings[:1], "hrf_peak": 5}
    model = client.fit(**options)
    assert model.summary["components"] == 2
    assert (
        "The columns of motion were scaled"
        in client.get(f"/results/{model.id}/description")["methods"]
    )
    assert model.id in assert_problem_response(
        harness.http.delete(f"/features/uploads/{train_id}"), 409
    )

    def evaluate_upload(table, rate=1):
        client.upload_features(table, stimuli[1], "motion", rate)
        return client.evaluate(model=model, recordings=recordings[1:])

    # The test stimulus has another rate and column order.
    evaluation = evaluate_upload(tables[1].loc[np.arange(2000) // 10, ["speed", "area"]], 10)
    assert evaluation.array("r").min() > 0.98
    assert [
        note
        for note in evaluation["notes"]
        if "shared clip 'credits'" in note or "replaced" in note
    ] == evaluation["notes"][-1:]
    evaluation = evaluate_upload(-tables[1])
    assert evaluation.array("r").max() < -0.98
    assert "film 1 were replaced after the model was fitted" in evaluation["notes"][-1]
    with pytest.raises(Refused, match=r"only the model has 'area'.* film 1 .* has 'size'"):
        evaluate_upload(tables[1].rename(columns={"area": "size"}))
    with pytest.raises(Refused, match="columns differ between stimuli"):
        client.fit(**options | {"recordings": recordings})

    client.upload_features(-tables[0], stimuli[0], "motion", 1)
    with pytest.raises(
        Refused, match=f"{model.id} was computed from .* film 0 that a later upload"
    ):
        evaluate_upload(-tables[1])
    model = client.fit(**options)
    assert evaluate_upload(-tables[1]).array("r").min() > 0.98
    assert client.predict(model=model, video=stimuli[1]).array("prediction").shape == (200, 2)

    renamed = client.create_stimulus("film 0", 200)
    client.upload_features(tables[0], renamed, "motion", 1)
    repeat = client.upload_recording(simulate_run(5)[1], "s", video=renamed, tr=1)
    with pytest.raises(Refused, match="Training or alignment used seconds 0 to 200"):
        client.evaluate(model=model, recordings=[repeat])


def test_convolved_features_are_not_convolved_again(harness):
    client, regressors = harness.client, np.random.default_rng(7).normal(size=(100, 2))
    stimulus = client.create_stimulus("convolved", 200)
    client.upload_features(regressors, stimulus, "convolved", 0.5)
    recording = client.upload_recording(regressors @ [[1, 2], [3, -1]], "s", video=stimulus, tr=2)
    model = client.fit(network="uploaded:convolved", recordings=[recording], hemodynamics="none")
    prediction = client.predict(model=model, video=stimulus).array("prediction")
    assert np.corrcoef(prediction[:, 0], regressors @ [1, 3])[0, 1] > 0.999
    assert "convolved already" in client.get(f"/results/{model.id}/description")["methods"]


def test_command_and_study_file_store_the_same_uploads(harness, tmp_path):
    table, responses = simulate_run(3)
    table.to_csv(tmp_path / "table.csv", index=False)
    np.save(tmp_path / "run.npy", responses)
    (tmp_path / "study.toml").write_text("""
        [stimuli.trailer]
        duration = 200
        shared_clips = [{ name = "logo", onset = 0, duration = 5 }]
        features.size = { file = "table.csv", rate = 1, columns = ["area"] }
        [[runs]]
        subject = "s"
        file = "run.npy"
        tr = 1
        video = "trailer"
        [models.size]
        network = "uploaded:size"
        pool = true
    """)
    dataset = read_study(tmp_path / "study.toml").read_dataset()
    (stimulus,) = upload_dataset(harness.client, dataset).videos.values()
    (upload,) = harness.client.items("features/uploads", video=stimulus)
    assert (upload["network"], upload["columns"], dataset.has_test_runs) == (
        "uploaded:size",
        ["area"],
        False,
    )

    def run_command(*arguments):
        environment = {"CINEVOX_URL": harness.server.url, "CINEVOX_API_KEY": harness.server.key}
        result = CliRunner().invoke(app, list(arguments), env=environment)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    options = "--duration", "200", "--shared-clip", "logo:0:5", "--json"
    assert run_command("upload", "stimulus", "trailer", *options)["id"] == stimulus
    options = "--video", stimulus, "--name", "size", "--rate", "1", "--columns", "area", "--json"
    assert run_command("upload", "features", str(tmp_path / "table.csv"), *options) == upload
    assert run_command("show", upload["id"]) == upload
    assert upload in run_command("list", "features", "--json")


def test_page_uploads_features_and_fits_them_jointly(page, harness, tmp_path):
    table, responses = simulate_run(4)
    open_view(page, "data/stimuli")
    fill_fields(page, {"Name": "short", "Duration (s)": "200", "Shared clips": "logo, 0, 5"})
    page.get_by_role("button", name="Add a stimulus").dblclick()
    expect(page.get_by_role("cell", name="logo (0 to 5 s)")).to_have_count(1)
    open_view(page, "data/features")
    for name in table:
        table[[name]].to_csv(tmp_path / f"{name}.csv", index=False)
        page.get_by_label("Choose features").set_input_files(tmp_path / f"{name}.csv")
        page.get_by_label("Video or stimulus").select_option(label="short")
        fill_fields(page, {"Name": name, "Rate (Hz)": "1"})
        click_button(page, "Upload features")
        expect(page.get_by_role("cell", name=f"{name}.csv").first).to_be_visible()
    save_screenshot(page, "features")
    (stimulus,) = (item for item in harness.client.items("stimuli") if item["name"] == "short")
    harness.client.upload_recording(responses, "viewer", video=stimulus["id"], tr=1)
    open_view(page, "analyse/fit")
    page.get_by_label("Kind of model").select_option("Joint: several feature spaces")
    for index, name in enumerate(table):
        page.get_by_label("Feature space", exact=True).nth(index).select_option(f"uploaded:{name}")
    page.get_by_role("checkbox", name="viewer: array.npy").check()
    save_screenshot(page, "spaces")
    click_button(page, "Fit")
    expect(page.get_by_role("heading", name="Model of viewer")).to_be_visible()
    model = harness.client.result(page.url.rpartition("/")[2])
    page.get_by_label("Map", exact=True).select_option("space_weights/1")
    expect(page.locator(".color-bar")).to_contain_text(": speed")
    page.get_by_label("Voxel", exact=True).fill("1")
    page.keyboard.press("Enter")
    label = f"{LABELS['space_weights']}: speed"
    weight = page.locator("dl > div", has_text=label).locator("dd").inner_text()
    assert float(weight) > 0.9
    save_screenshot(page, "space-weights")
    assert model.summary["features"] == ["area", "speed"]
    assert model.array("cv_r").min() > 0.95
