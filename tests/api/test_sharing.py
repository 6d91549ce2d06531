"""Model files, design matrices and notebook conversions through HTTP, on simulated data."""

import io
import json
from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

import cinevox_science as science
from cinevox import JobFailed, Refused
from cinevox.cli import app
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from cinevox_science.sharing.model_file import read_model_file, write_model_file
from cinevox_services.db.models import VideoFingerprint
from tests.support.copies import generate_block_frames, resize_frames
from tests.support.harness import assert_problem_response
from tests.support.manual import read_code_blocks
from tests.support.videos import write_video


def test_manual_examples_run(harness, study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.mp4").symlink_to(harness.directory / "quadrants-2.mp4")
    client = harness.client
    values = {"client": client, "train": study.train_recording, "test": study.test_recording}
    exec("\n".join(read_code_blocks("sharing.md")), values)
    expected = client.predict(model=study.model, video=study.test_video).array("prediction")
    assert np.nanstd(expected) > 0.3
    np.testing.assert_allclose(values["online"], expected, atol=1e-6)
    np.testing.assert_allclose(values["offline"], expected, atol=1e-3)
    assert "CC BY 4.0" in values["loaded"].card and "CC BY 4.0" in values["imported"].notes[0]
    assert values["imported"].summary == study.model.summary
    assert values["first_minute"]["time"].values.tolist() == np.arange(0, 61, 1.5).tolist()
    np.testing.assert_array_equal(values["voxels"]["r"], values["evaluation"].array("r"))
    assert values["figure"][:4] == b"\x89PNG"

    route = f"/results/{study.model.id}/design?recording={study.test_recording}"
    archive = np.load(io.BytesIO(harness.http.get(route).content))
    assert json.loads(archive["summary.json"]) == values["run"].summary
    for name in values["run"]["arrays"]:
        np.testing.assert_array_equal(archive[name], values["run"].array(name))


@pytest.fixture(scope="module")
def inputs(embedded_server, tmp_path_factory):
    """Two short videos with uploaded features, and three subjects' volumes."""
    directory, client = tmp_path_factory.mktemp("sharing"), embedded_server.client
    rng, inputs = np.random.default_rng(0), SimpleNamespace()
    inputs.directory, inputs.frames = directory, generate_block_frames(40, 40)
    frames = {"train": inputs.frames, "test": generate_block_frames(41, 24)}
    frames["copy"] = resize_frames(inputs.frames[5:], (48, 48))
    inputs.paths = {
        name: write_video(directory / f"{name}.mp4", frames[name], 1) for name in frames
    }
    inputs.values = {name: rng.normal(size=(len(frames[name]), 3)) for name in frames}
    inputs.affine = np.diag([2.0, 3.0, 4.0, 1.0])

    def upload_run(client, name, subject="a"):
        seed = [*f"{name} {subject}".encode()]
        responses = np.random.default_rng(seed).normal(size=(2, 3, 2, len(frames[name])))
        responses += np.resize(inputs.values[name].T, responses.shape)
        client.upload_features(inputs.values[name], inputs.paths[name], "shared notes", 1)
        image = nib.Nifti1Image(responses.astype("f4"), inputs.affine)
        return client.upload_recording(image, subject, video=inputs.paths[name], tr=1)

    inputs.upload_run = upload_run
    inputs.training = {subject: [upload_run(client, "train", subject)] for subject in "abc"}
    return inputs


UPLOADED = {"network": "uploaded:shared notes", "hemodynamics": "none"}


@pytest.mark.long
def test_joint_pooled_model_moves_to_a_second_server(inputs, embedded_server, distributed_server):
    first, second = embedded_server.client, distributed_server.client
    video = {"network": "vgg16", "frame_size": 32, "layers": ["block2"]}
    model = first.fit(
        recordings=inputs.training["a"],
        pool=inputs.training["b"],
        features={"video": video, "notes": UPLOADED["network"]},
        hemodynamics="none",
        name="Shared <b>model</b>",
    )
    # Videos that earlier releases stored and fitted have no fingerprint.
    with embedded_server.backend.database.begin_write() as session:
        session.delete(session.get_one(VideoFingerprint, first.upload_video(inputs.paths["train"])))
    path = model.export(inputs.directory)
    imported = second.import_model(path)
    assert (imported.summary, imported["title"]) == (model.summary, "Shared <b>model</b>")
    assert "&lt;b&gt;" in imported._repr_html_() and "<b>" not in imported._repr_html_()
    assert second.import_model(path).id == imported.id

    expected, actual = (
        client.evaluate(model=m, recordings=[inputs.upload_run(client, "test")])
        for client, m in ((first, model), (second, imported))
    )
    assert expected.summary["median_r"] > 0.3
    np.testing.assert_allclose(actual.array("prediction"), expected.array("prediction"), atol=1e-3)
    methods = second.get(f"/results/{actual.id}/description")["methods"]
    assert "imported from a file" in methods and "pooled with b" in methods
    voxel = actual.to_pandas().loc[11]
    assert voxel[["i", "j", "k", "x_mm", "y_mm", "z_mm"]].tolist() == [1, 2, 1, 2, 6, 4]
    assert actual.to_xarray("r2_split")["feature_space"].values.tolist() == ["notes", "video"]

    # The file that the second server exports is as complete as the first.
    loaded = science.EncodingModel.load(imported.export(inputs.directory / "again.safetensors"))
    features = loaded.extract_features(inputs.paths["test"])
    values, durations = {"test.mp4": inputs.values["test"]}, {"test.mp4": 24}
    features["notes"] = loaded.load_features(values, durations, 1, label="notes")
    prediction = first.predict(model=model, video=inputs.paths["test"]).array("prediction")
    np.testing.assert_allclose(loaded.predict(features).prediction, prediction, atol=1e-3)

    with pytest.raises(JobFailed, match="in the copy"):
        second.evaluate(model=imported, recordings=[inputs.upload_run(second, "copy")])
    with pytest.raises(Refused, match="used seconds 0 to 40 of video"):
        second.evaluate(model=imported, recordings=[inputs.upload_run(second, "train")])
    test = actual["provenance"]["parameters"]["recordings"]
    with pytest.raises(Refused, match="imported without them"):
        second.evaluate(model=imported, recordings=test, unique_variance=True)
    with pytest.raises(Refused, match="imported without its training recordings"):
        second.design(model=imported)


def test_aligned_model_is_imported_and_deleted_without_remains(
    inputs, embedded_server, monkeypatch
):
    client, path = embedded_server.client, inputs.directory / "aligned.safetensors"
    alignment = client.align(subjects={subject: inputs.training[subject] for subject in "ab"})
    recordings = [*inputs.training["a"], *inputs.training["b"]]
    model = client.fit(recordings=recordings, alignment=alignment, per_layer=True, **UPLOADED)
    test = inputs.upload_run(client, "test", "b")
    expected = client.evaluate(model=model, recordings=[test])
    objects = embedded_server.list_objects()
    monkeypatch.setenv("CINEVOX_URL", embedded_server.server.url)
    monkeypatch.setenv("CINEVOX_API_KEY", embedded_server.server.key)
    assert CliRunner().invoke(app, ["export", model.id, "-o", str(path)]).exit_code == 0
    imported = json.loads(CliRunner().invoke(app, ["upload", "model", str(path), "--json"]).stdout)
    actual = client.evaluate(model=imported["id"], recordings=[test])
    np.testing.assert_allclose(actual.array("prediction"), expected.array("prediction"), atol=1e-6)
    assert any("requires the training responses" in note for note in actual.notes)
    assert embedded_server.http.get(f"/results/{actual.id}/report").is_success

    route = f"/results/{imported['id']}/design?recording={test}"
    key = client.post("/keys", name="design reader", role="read")
    headers = {"Authorization": f"Bearer {key['key']}"}
    assert "`write`" in assert_problem_response(
        embedded_server.http.get(route, headers=headers), 403
    )
    design = np.load(io.BytesIO(embedded_server.http.get(route).content))
    prediction = design["design"] @ design["weights"]
    np.testing.assert_allclose(prediction, expected.array("prediction"), atol=1e-4)
    assert embedded_server.http.get(route, headers=headers).is_success

    alignment_id = imported["provenance"]["parameters"]["alignment"]
    with pytest.raises(Refused, match="imported without them"):
        client.align(subjects={"c": inputs.training["c"]}, base=alignment_id)
    for id in (actual.id, imported["id"], alignment_id):
        client.delete(f"/results/{id}")
    assert embedded_server.list_objects() <= objects


def test_library_model_is_imported_with_its_held_out_checks(embedded_server, tmp_path):
    client, rng = embedded_server.client, np.random.default_rng(1)
    values = {"library film": rng.normal(size=(60, 3)), "new film": rng.normal(size=(30, 3))}
    features, responses = (
        science.FeatureSet(values),
        values["library film"] @ rng.normal(size=(3, 4)),
    )
    run = science.load_recording(
        responses, "s", video="library film", durations=features.durations, tr=1
    )
    model = science.EncodingModel(hemodynamics="none", ridge="plain").fit(features, run)
    model.save(path := tmp_path / "model")
    imported = client.import_model(path)
    ids = {name: client.create_stimulus(name, len(rows)) for name, rows in values.items()}
    for name, rows in values.items():
        client.upload_features(rows, ids[name], "features", 1)
    actual = client.predict(model=imported, video=ids["new film"]).array("prediction")
    np.testing.assert_allclose(actual, model.predict(features, "new film").prediction, atol=1e-3)
    repeat = client.upload_recording(responses + 1, "s", video=ids["library film"], tr=1)
    with pytest.raises(Refused, match="used seconds 0 to 60"):
        client.evaluate(model=imported, recordings=[repeat])

    objects = embedded_server.list_objects()
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(Refused, match="corrupt, or was modified"):
        client.import_model(path)
    model.fit(science.FeatureSet(values, baseline=[1, 1, 1]), run).save(path)
    with pytest.raises(Refused, match="baseline other than zero"):
        client.import_model(path)
    assert embedded_server.list_objects() == objects


def test_trained_gates_are_included_in_both_directions(embedded_server, tmp_path):
    client, rng = embedded_server.client, np.random.default_rng(43)
    gates = {name: rng.uniform(-0.002, 0.002, shape) for name, shape in GATE_SHAPES.items()}
    (weights := tmp_path / "gates").write_bytes(write_gates(gates))
    train, test = (
        write_video(tmp_path / f"{count}.mp4", generate_block_frames(count, count), 1)
        for count in (12, 3)
    )
    options = {"weights": weights, "frame_size": 32, "layers": ["block2"]}
    features = science.extract_features(train, "process-memory", **options)
    weights.unlink()
    run = science.load_recording(rng.normal(size=(24, 4)), "s", video=train, tr=0.5)
    model = science.EncodingModel(hemodynamics="none", ridge="plain").fit(features, run)
    model.save(tmp_path / "model")
    imported = client.import_model(tmp_path / "model")
    network = imported.summary["network"]
    assert embedded_server.http.get(f"/networks/{network}/weights").content == write_gates(gates)
    actual = client.predict(model=imported, video=test).array("prediction")
    loaded = science.EncodingModel.load(imported.export(tmp_path))
    expected = loaded.predict(loaded.extract_features(test)).prediction
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def test_other_pretrained_weights_are_rejected(harness, study, tmp_path):
    record = read_model_file(study.model.export(tmp_path))
    space = record.spaces[""]
    space = replace(space, extractor=replace(space.extractor, pretrained="timm/vgg16@other"))
    write_model_file(replace(record, spaces={"": space}), path := tmp_path / "other")
    with pytest.raises(JobFailed, match=r"pretrained weights .*vgg16@other.* this server's are"):
        harness.client.predict(model=harness.client.import_model(path), video=study.test_video)
    video = write_video(tmp_path / "clip.mp4", generate_block_frames(42, 2), 1)
    with pytest.raises(science.InputError, match=r"the model's was vgg16.*vgg16@other"):
        science.EncodingModel.load(path).extract_features(video)


def test_feature_rows_are_labeled_by_their_centers(harness):
    client, (video, _) = harness.client, harness.create_video(4)
    client.upload_features(np.eye(2), video, "offset rows", 0.5)
    vgg16 = {"network": "vgg16", "frame_size": 32, "layers": ["block5"]}
    for options, expected in (
        ({"network": "uploaded:offset rows"}, [1, 3]),
        (vgg16, [0.5, 1.5]),
        (vgg16 | {"sampling": "point"}, [0, 1]),
    ):
        times = client.features(video=video, **options).to_xarray()["time"]
        assert times.values[:2].tolist() == expected
