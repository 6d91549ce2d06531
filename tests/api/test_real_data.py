"""The full pipeline on public data, with the real VGG16 weights."""

from itertools import islice

import av
import numpy as np
import pytest
import safetensors.numpy

from cinevox.study.analysis import StudyRunner
from cinevox.study.file import read_study
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from tests.support import reference
from tests.support.data import upload_retinotopy


@pytest.fixture(scope="module")
def trained_weights(harness, trained_network):
    return harness.http.get(f"/networks/{trained_network['id']}/weights").content


@pytest.fixture
def random_weights():
    rng = np.random.default_rng(0)
    return write_gates(
        {layer: rng.uniform(-0.01, 0.01, shape) for layer, shape in GATE_SHAPES.items()}
    )


@pytest.mark.long
def test_trained_gates_classify_actions_better_than_cnn(harness, trained_network):
    loss = trained_network.array("loss")
    assert loss[-1] < loss[0] / 2
    assert trained_network["summary"]["top1"] >= 0.75
    assert trained_network["summary"]["top1"] > trained_network["summary"]["cnn_top1"]


@pytest.mark.long
def test_downloaded_weights_import_as_the_same_network(harness, trained_network, trained_weights):
    response = harness.http.post(
        "/networks", files={"file": trained_weights}, data={"architecture": "process-memory"}
    )
    assert (response.status_code, response.json()["id"]) == (200, trained_network["id"])


@pytest.mark.parametrize(
    ("is_recurrent", "min_median_r"),
    [(False, 0.42), pytest.param(True, 0.35, marks=pytest.mark.long)],
)
def test_model_predicts_retinotopy_responses(
    harness, public_data, request, is_recurrent, min_median_r
):
    network = request.getfixturevalue("trained_network")["id"] if is_recurrent else "vgg16"
    train, test = upload_retinotopy(harness.client, public_data)
    model = harness.client.run(
        "/models", recordings=[train], network=network, frame_size=96, hrf_peak=3
    )
    evaluation = harness.client.run("/evaluate", model=model["id"], recordings=[test])
    r = evaluation.array("r")
    assert np.nanmedian(r) >= min_median_r
    assert np.array_equal(
        np.isnan(r), np.ptp(np.load(public_data / "retinotopy" / "train.npy"), axis=0) == 0
    )
    assert "57 of 2,365" in model["notes"][0]
    assert "57 of 2,365" in evaluation["notes"][0]
    significant_mask = evaluation.array("q") < 0.01
    assert is_recurrent or significant_mask.sum() >= 900
    maps = harness.client.run("/maps", evaluation=evaluation["id"], timescale=True)
    for name in ("level", "timescale", *(("trw", "ple") if is_recurrent else ())):
        assert np.array_equal(np.isfinite(maps.array(name)), significant_mask)


@pytest.mark.parametrize("step", [1, -1])
def test_default_hrf_is_no_worse_than_canonical_on_retinotopy(harness, public_data, step):
    """A bar that moves one way confounds latency with position, so the peak is not identified."""
    train, test = upload_retinotopy(harness.client, public_data)[::step]
    fields = {"recordings": [train], "network": "vgg16", "frame_size": 96}
    default, canonical = (
        harness.client.run("/models", **fields, **options)
        for options in ({}, {"hemodynamics": "canonical"})
    )
    default_r, canonical_r = (
        harness.client.run("/evaluate", model=model.id, recordings=[test]).summary["median_r"]
        for model in (default, canonical)
    )
    assert default_r >= canonical_r - 1e-4
    assert "barely constrain the HRF's peak" in default["notes"][-1]
    assert default.summary["median_cv_r"] > 0.15
    plain = harness.client.run("/models", **fields, hemodynamics="canonical", ridge="plain")
    alpha = plain.array("alpha")
    expected_fraction = np.sum(alpha == np.nanmax(alpha)) / np.isfinite(alpha).sum()
    assert plain.summary["fraction_at_max_alpha"] == pytest.approx(expected_fraction)


def test_stored_smoothed_model_predicts_each_voxel_at_its_time_constant(harness, public_data):
    train, test = upload_retinotopy(harness.client, public_data)
    fields = {"recordings": [train], "network": "vgg16", "frame_size": 96, "hrf_peak": 3}
    models = [harness.client.run("/models", **fields, smoothing=flag) for flag in (False, True)]
    r, smoothed_r = (
        harness.client.run("/evaluate", model=model.id, recordings=[test]).array("r")
        for model in models
    )
    time_constant = models[1].array("time_constant")
    assert np.sum(time_constant == 0) > 100
    np.testing.assert_allclose(smoothed_r[time_constant == 0], r[time_constant == 0], atol=1e-4)
    assert np.median(np.abs(smoothed_r - r)[time_constant > 0]) > 0.05


@pytest.mark.long
def test_study_compares_recurrent_model_with_smoothed_control(harness, public_data, random_weights):
    (harness.directory / "study-gates").write_bytes(random_weights)
    text = "[networks.gates]\nweights = 'study-gates'\n[every_model]\nframe_size = 32\n"
    text += "[models.cnn]\nnetwork = 'vgg16'\n[models.recurrent]\nnetwork = 'gates'\n"
    for half in ("train", "test"):
        stem = public_data / "retinotopy" / half
        text += f"[[runs]]\nfile = '{stem}.npy'\nvideo = '{stem}.mp4'\nsubject = 'V1'\n"
        text += f"tr = 1.317\ntest = {str(half == 'test').lower()}\n"
    (path := harness.directory / "control.toml").write_text(text)
    runner = StudyRunner(read_study(path))
    runner.run_analyses(harness.client)
    assert "time_constant" in runner.results["cnn smoothed", "V1", "model"]["arrays"]
    recurrent_z = np.arctanh(runner.results["recurrent", "V1", "evaluation"].array("r"))
    for name in ("cnn", "cnn smoothed"):
        comparison = runner.results[f"recurrent against {name}", "V1", "comparison"]
        expected = recurrent_z - np.arctanh(runner.results[name, "V1", "evaluation"].array("r"))
        np.testing.assert_allclose(comparison.array("delta_z"), expected, atol=1e-4)
        assert any("`smoothing`" in note for note in comparison.notes) == (name == "cnn")


def copy_video_start(source_path, output_path, duration_seconds):
    """Copy the packets of the first `duration_seconds` seconds, without re-encoding."""
    with av.open(str(source_path)) as source, av.open(str(output_path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in source.demux(video=0):
            if packet.size and packet.pts * packet.time_base < duration_seconds:
                packet.stream = stream
                output.mux(packet)
    return output_path


@pytest.mark.parametrize(
    ("weights_fixture", "duration_seconds"),
    [("random_weights", 4.9), pytest.param("trained_weights", 29.9, marks=pytest.mark.long)],
)
def test_features_match_reference_implementation_on_natural_video(
    harness, public_data, request, weights_fixture, duration_seconds
):
    (harness.directory / "gates").write_bytes(weights := request.getfixturevalue(weights_fixture))
    original_path = public_data / "videos" / "big_buck_bunny_0_30.webm"
    path = copy_video_start(
        original_path, harness.directory / f"{weights_fixture}.webm", duration_seconds
    )
    frame_count = 5 * int(duration_seconds) + 1
    gates = {key.split(".")[1]: weight for key, weight in safetensors.numpy.load(weights).items()}
    blocks = list(
        reference.iter_reference_blocks(
            reference.load_reference_vgg16(),
            reference.decode_reference_frames(path, 5, 96, frame_count),
        )
    )
    steps = islice(reference.iter_reference_states(blocks, gates), 0, None, 5)
    expected_by_network = {
        "vgg16": reference.convert_to_rows(blocks[::5]),
        harness.client.upload_network(harness.directory / "gates"): reference.convert_to_rows(
            [states for states, _ in steps]
        ),
    }
    fields = {"video": harness.client.upload_video(path), "frame_size": 96, "sampling": "point"}
    for network, expected in expected_by_network.items():
        for precision, tolerance in (("fast", 0.03), ("float32", 0.001)):
            result = harness.client.run("/features", network=network, precision=precision, **fields)
            for layer, rows in expected.items():
                error = np.linalg.norm(result.array(layer) - rows)
                assert error < tolerance * np.linalg.norm(rows), (network, precision, layer)
