"""Names, conclusions, dependents and download times, through HTTP. The data are simulated."""

import csv
import gzip
import io
import re

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

from cinevox import Refused
from cinevox.cli import app
from tests.support import brains, replicas
from tests.support.command import invoke_command
from tests.support.harness import assert_problem_response

SECOND_COUNT = 160


class NamingStudy:
    """One subject's four runs. The space `signal` drives the voxels, and `noise` does not."""

    def __init__(self, client, directory):
        self.stimuli, self.runs = [], []
        for seed in range(4):
            states, noise = np.random.default_rng(seed).integers(0, 2, (2, SECOND_COUNT, 4))
            stimulus = client.create_stimulus(f"naming film {seed}", SECOND_COUNT)
            for name, values in (("signal", states), ("noise", noise)):
                client.upload_features(values.astype("f4"), stimulus, f"naming {name}", 1)
            responses = replicas.simulate_responses(states, np.arange(0.0, SECOND_COUNT, 2), seed)
            path = directory / f"run{seed}.nii"
            brains.write_nifti_series(path, responses, replicas.BRAIN_MASK, 2)
            self.stimuli.append(stimulus)
            self.runs.append(client.upload_recording(path, "Zoë", video=stimulus))
        brains.write_nifti_volume(path := directory / "a.nii", 1 + np.indices((3, 4, 5))[0] // 2)
        self.atlas = client.upload_atlas(path, names=["V1", "V2"])
        self.options = {"network": "uploaded:naming signal", "recordings": self.runs[:1]}
        self.signal = client.fit(**self.options)
        self.noise = client.fit(**self.options | {"network": "uploaded:naming noise"}, name="null")
        spans = [{"recording": run, "start": 30} for run in self.runs[1:]]
        self.single, self.triple = (
            [client.evaluate(model=m, recordings=part) for m in (self.signal, self.noise)]
            for part in (spans[:1], spans)
        )


@pytest.fixture(scope="module")
def named(harness, tmp_path_factory):
    return NamingStudy(harness.client, tmp_path_factory.mktemp("names"))


def test_name_is_no_part_of_the_job_key_and_reaches_derived_results(harness, named):
    client = harness.client
    job = client.post("/models", **named.options, name="Full model")
    assert (job["name"], job["result"]) == ("Full model", named.signal.id)
    model = client.fit(**named.options)
    assert (model["name"], model["title"], model["subject"]) == ("Full model", "Full model", "Zoë")
    assert "name" not in model["provenance"]["parameters"]
    evaluation = client.result(named.single[0].id)
    assert evaluation["title"] == "Accuracy in Zoë, Full model (run1.nii from 30 s)"
    assert [(m["id"], m["label"]) for m in evaluation["models"]] == [(model.id, "Full model")]
    assert client.rename(model, None)["title"] == "Model of Zoë, uploaded:naming signal"
    assert named.noise["title"] == "null"
    for name in ("", "a\nb", "x" * 201):
        assert_problem_response(harness.http.patch(f"/models/{model.id}", json={"name": name}))
    assert_problem_response(harness.http.patch("/networks/vgg16", json={"name": "a"}), 409)


def test_renamed_stimulus_keeps_its_identity(harness, named, monkeypatch):
    monkeypatch.setenv("CINEVOX_URL", harness.server.url)
    monkeypatch.setenv("CINEVOX_API_KEY", harness.server.key)
    client, stimulus = harness.client, named.stimuli[0]
    assert CliRunner().invoke(app, ["rename", stimulus, "Trailer"]).stdout == "Trailer\n"
    assert [s["name"] for s in client.items("stimuli") if s["id"] == stimulus] == ["Trailer"]
    assert client.create_stimulus("naming film 0", SECOND_COUNT) == stimulus
    # A stimulus with the original name and duration is the same film, so it is not held out.
    clips = [{"name": "naming clip", "onset": 0, "duration": 5}]
    twin = client.create_stimulus("naming film 0", SECOND_COUNT, clips)
    values = np.random.default_rng(9).normal(size=(SECOND_COUNT, 4))
    client.upload_features(values, twin, "naming signal", 1)
    responses = replicas.simulate_responses(values, np.arange(0.0, SECOND_COUNT, 2), 9)
    brains.write_nifti_series(
        path := harness.directory / "t.nii", responses, replicas.BRAIN_MASK, 2
    )
    with pytest.raises(Refused, match="train"):
        client.evaluate(
            model=named.signal, recordings=[client.upload_recording(path, "Zoë", video=twin)]
        )
    assert client.rename(stimulus, None)["name"] == "naming film 0"


def test_comparison_states_the_winner_or_why_there_is_no_test(harness, named):
    signal, noise = "“uploaded:naming signal”", "“null”"
    tested = harness.client.compare(a=named.triple[1:], b=named.triple[:1], atlas=named.atlas)
    assert tested["title"].startswith("null against uploaded:naming signal in Zoë")
    sides = [(model["side"], model["id"]) for model in tested["models"]]
    assert sides == [("a", named.noise.id), ("b", named.signal.id)]
    conclusion = tested["conclusion"]
    assert (conclusion["winner"], conclusion["is_tested"]) == ("b", True)
    assert f"{signal} predicts better than {noise}" in conclusion["text"]
    assert "paired t test across 3 test videos" in conclusion["text"]
    assert re.search(f"{signal} is better in V[12], V[12]", conclusion["text"])
    voxel_count = np.sum(tested.array("q") < 0.01)
    assert f"{noise} is better in 0 and {signal} in {voxel_count}." in conclusion["text"]

    untested = harness.client.compare(a=named.single[:1], b=named.single[1:])["conclusion"]
    assert (untested["winner"], untested["is_tested"]) == (None, False)
    assert untested["text"].startswith("No test was possible: one subject with one test video")
    assert "better" not in untested["text"]


def test_rejected_deletion_names_and_links_the_dependents(harness, named):
    kinds = set()
    for path in (f"/recordings/{named.runs[0]}", f"/stimuli/{named.stimuli[0]}"):
        detail = assert_problem_response(response := harness.http.delete(path), 409)
        for dependent in response.json()["dependents"]:
            kinds.add(dependent["kind"])
            assert dependent["title"] in detail
            assert harness.client.get(dependent["path"])["id"] == dependent["id"]
    assert kinds == {"model", "recording", "feature_upload"}


def test_download_has_true_times_and_a_descriptive_name(harness, named):
    def download(result, **query):
        return harness.http.get(f"/results/{result.id}/arrays/measured", params=query)

    def read_times(response):
        return [float(row["time"]) for row in csv.DictReader(io.StringIO(response.text))]

    single, triple, expected_times = named.single[1], named.triple[1], [*range(30, SECOND_COUNT, 2)]
    assert read_times(download(single, format="csv")) == expected_times
    assert read_times(download(single, format="csv", voxel=1)) == expected_times
    assert read_times(download(triple, format="csv")) == 3 * expected_times
    expected = triple.array("measured")[len(expected_times) : 2 * len(expected_times)]
    np.testing.assert_array_equal(np.load(io.BytesIO(download(triple, run=1).content)), expected)
    for response in (download(single, format="native"), download(triple, format="native", run=2)):
        header = nib.Nifti1Image.from_bytes(gzip.decompress(response.content)).header
        assert (header["toffset"], header["pixdim"][4], header["dim"][4]) == (30, 2, 65)
    assert "has 3 runs" in assert_problem_response(download(triple, run=3))
    assert download(single, format="native").headers["content-disposition"] == (
        'attachment; filename="Accuracy-in-Zoe-null-run1-nii-from-30-s_measured.nii.gz"'
    )


def test_client_and_command_save_one_run(harness, named, tmp_path):
    evaluation, path = named.triple[0], tmp_path / "command.npy"
    expected = np.split(evaluation.array("measured"), 3)[1]
    invoke_command(
        "download", evaluation.id, "measured", "-o", path, "--run", 1, server=harness.server
    )
    for saved_path in (path, evaluation.save("measured", tmp_path / "client.npy", run=1)):
        np.testing.assert_array_equal(np.load(saved_path), expected)


def test_prediction_summary_shows_no_id(harness, named):
    prediction = harness.client.predict(model=named.signal, video=named.stimuli[1])
    facts = harness.client.get(f"/results/{prediction.id}/description")["facts"]
    assert facts["volumes"] == "80" and named.stimuli[1] not in facts.values()
