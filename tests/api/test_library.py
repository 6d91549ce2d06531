"""The library against the server, on simulated data."""

import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import cinevox_science as science
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from tests.support.manual import read_code_blocks, write_example_files
from tests.support.simulation import simulate_bold
from tests.support.videos import write_quadrant_video

SAVE_ARRAYS = """
import sys
np.savez("library.npz", cv_r=model.fitted.cv_r, joint_r=joint_evaluation.r, **evaluation.arrays)
assert not {"celery", "cinevox_services", "fastapi", "sqlalchemy"} & sys.modules.keys()
"""


def assert_same_result(actual, expected):
    """`actual` is the library's result, and `expected` the server's."""
    assert actual.arrays.keys() == expected["arrays"].keys()
    for name, array in actual.arrays.items():
        if name != "weights":  # The signs of PCA components are arbitrary.
            np.testing.assert_allclose(array, expected.array(name), 2e-3, 2e-3, err_msg=name)
    assert actual.notes == expected.notes
    assert [row["region"] for row in actual.regions] == [row["region"] for row in expected.regions]


@pytest.mark.long
def test_manual_example_matches_server(embedded_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files()
    first, second = read_code_blocks("library.md")
    assert len(first.splitlines()) <= 10
    subprocess.run([sys.executable, "-c", first + second + SAVE_ARRAYS], check=True)

    client, library = embedded_server.client, np.load("library.npz")
    train, test = (
        client.upload_recording(f"{name}.nii.gz", "s1", video=f"{name}.mp4", mask="mask.nii.gz")
        for name in ("movie", "test")
    )
    model = client.fit(recordings=[train], network="vgg16", frame_size=64)
    evaluation = client.evaluate(model=model, recordings=[test])
    assert evaluation.summary["significant"] > 100
    np.testing.assert_allclose(library["cv_r"], model.array("cv_r"), atol=1e-4)
    for name in evaluation["arrays"]:
        np.testing.assert_allclose(library[name], evaluation.array(name), atol=1e-3, err_msg=name)
    expected, actual = client.maps(evaluation=evaluation).image("level"), nib.load("level.nii.gz")
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), atol=1e-3)
    np.testing.assert_array_equal(actual.affine, expected.affine)
    assert np.median(library["joint_r"][library["q"] < 0.01]) > 0.4


class PairedStudy:
    """Three subjects and three videos, loaded in the library and uploaded to the server."""

    def __init__(self, client, directory):
        rng = np.random.default_rng(0)
        self.client, self.recordings, self.ids = client, {}, {}
        videos = [write_quadrant_video(directory / f"{n}.mp4", 48, 700 + n) for n in range(3)]
        self.videos = [path for path, _ in videos]
        for subject in ("x", "y", "z"):
            mixing = rng.normal(size=(4, 12))
            self.recordings[subject], self.ids[subject] = [], []
            for path, states in videos:
                signal = simulate_bold(states, np.arange(48), peak=5, offset=0.5) @ mixing
                responses = (signal + 0.3 * rng.normal(size=signal.shape)).astype(np.float32)
                arguments = {"video": path, "tr": 1}
                self.recordings[subject] += [
                    science.load_recording(responses, subject, **arguments)
                ]
                self.ids[subject] += [client.upload_recording(responses, subject, **arguments)]
        np.save(atlas_path := directory / "atlas.npy", np.arange(12) // 6 + 1)
        self.atlas, self.atlas_id = science.load_atlas(atlas_path), client.upload_atlas(atlas_path)

    def extract_features(self, network="vgg16", **options):
        return science.extract_features(self.videos, network, **{"frame_size": 32} | options)

    def evaluate_both(self, subject, features, network_options, **options):
        """Fit on two videos and test on the third. Returns both models and both evaluations."""
        (*train, test), (*train_ids, test_id) = self.recordings[subject], self.ids[subject]
        model = science.EncodingModel(**options).fit(features, train)
        server_model = self.client.fit(recordings=train_ids, **network_options, **options)
        evaluation = model.evaluate(features, test, atlas=self.atlas)
        expected = self.client.evaluate(
            model=server_model, recordings=[test_id], atlas=self.atlas_id
        )
        assert_same_result(model.fitted, server_model)
        assert_same_result(evaluation, expected)
        return model, server_model, evaluation, expected


@pytest.fixture(scope="module")
def paired_study(embedded_server, tmp_path_factory):
    return PairedStudy(embedded_server.client, tmp_path_factory.mktemp("library"))


VGG16 = {"network": "vgg16", "frame_size": 32}


def test_several_spaces_comparison_and_group_match_server(paired_study):
    study, client = paired_study, paired_study.client
    options = {"video": VGG16 | {"layers": ["block5"]}, "early": VGG16 | {"layers": ["block2"]}}
    spaces = {label: study.extract_features(**options[label]) for label in options}
    delays = {"hemodynamics": "delays", "delays": [4, 6]}
    joint = [study.evaluate_both(s, spaces, {"features": options}, **delays) for s in "xy"]
    early = [study.evaluate_both(s, spaces["early"], options["early"], **delays) for s in "xy"]
    model, server_model, evaluation, _ = joint[0]
    assert evaluation.median_r > 0.3
    assert server_model.summary["features"] == ["early", "video"]
    assert server_model.summary["layers"] == ["early/block2", "video/block5"]
    assert (
        client.fit(features={"a": options["early"]}, recordings=study.ids["x"][:2], **delays).id
        == early[0][1].id
    )
    expected = client.predict(model=server_model, video=study.videos[2])
    assert_same_result(model.predict(spaces, "2.mp4"), expected)

    comparison = science.compare_models([e[2] for e in joint], [e[2] for e in early])
    expected = client.compare(a=[e[3] for e in joint], b=[e[3] for e in early])
    np.testing.assert_allclose(comparison.delta_z, expected.array("delta_z"), atol=1e-3)
    group = science.summarize_group([e[2] for e in joint], "r")
    expected_group = client.group(results=[e[3] for e in joint], array="r")
    np.testing.assert_allclose(group.mean, expected_group.array("mean"), atol=1e-3)
    for notes in (comparison.notes, expected.notes, group.notes, expected_group.notes):
        assert ["matched by their order" in note for note in notes] == [True]


@pytest.mark.long
def test_recurrent_maps_match_server(paired_study, tmp_path):
    rng, study = np.random.default_rng(1), paired_study
    gates = {name: rng.uniform(-0.002, 0.002, shape) for name, shape in GATE_SHAPES.items()}
    Path(path := tmp_path / "gates.safetensors").write_bytes(write_gates(gates))
    layers = ["block3", "block5"]
    features = study.extract_features("process-memory", weights=path, layers=layers)
    network = VGG16 | {"network": study.client.upload_network(path), "layers": layers}
    model, _, evaluation, expected = study.evaluate_both("x", features, network, hrf_peak=5)
    options = {"min_r": 0.2, "horizon": 4}
    maps = science.compute_maps(
        model,
        features,
        evaluation,
        timescale=True,
        feedforward=study.extract_features(layers=layers),
        atlas=study.atlas,
        **options,
    )
    assert np.isfinite(maps.trw).any()
    expected = study.client.maps(
        evaluation=expected, timescale=True, atlas=study.atlas_id, **options
    )
    assert_same_result(maps, expected)


def test_aligned_per_layer_model_matches_server(paired_study):
    study, client, features = paired_study, paired_study.client, paired_study.extract_features()
    base = science.align_subjects({subject: study.recordings[subject][:2] for subject in "xy"})
    joined = science.align_subjects({"z": study.recordings["z"][:2]}, base=base)
    server_base = client.align(subjects={subject: study.ids[subject][:2] for subject in "xy"})
    server_joined = client.align(subjects={"z": study.ids["z"][:2]}, base=server_base)
    for actual, expected in ((base, server_base), (joined, server_joined)):
        assert actual.isc_after == pytest.approx(expected.summary["isc_after"], abs=1e-3)
        assert "matched by their order" in expected.notes[0]
        assert actual.notes == expected.notes

    options = {"per_layer": True, "hrf_peak": 5}
    train, train_ids = ([*runs["x"][:2], *runs["y"][:2]] for runs in (study.recordings, study.ids))
    model = science.EncodingModel(**options).fit(features, train, alignment=base)
    server_model = client.fit(recordings=train_ids, alignment=server_base, **VGG16, **options)
    test, request = (
        study.recordings["z"][2],
        {"model": server_model, "recordings": study.ids["z"][2:]},
    )
    expected = client.evaluate(atlas=study.atlas_id, **request)
    assert_same_result(
        model.evaluate(features, test, atlas=study.atlas, alignment=joined), expected
    )
    assert expected.array("layer_r").shape == (4, 12)
    assert expected.regions[0]["best_layer_share"].keys() == set(expected.summary["layers"])
    decoding = science.decode_responses(model, features, test, window=3, alignment=joined)
    assert_same_result(decoding, client.decode(window=3, **request))
