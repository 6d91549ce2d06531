"""Model files, design matrices and notebook conversions in the library, on simulated data."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from cinevox_science import EncodingModel, FeatureSet, InputError, align_subjects, load_recording
from cinevox_science.sharing import tensor_file
from cinevox_science.sharing.model_file import read_model_file, write_model_file
from tests.science.test_library import (
    DURATIONS,
    FAST,
    SAVED_MODEL,
    SLOW,
    SPACES,
    load_run,
    simulate_responses,
)
from tests.support.manual import read_code_blocks

LAYERED = FeatureSet({video: {"slow": SLOW[video], "fast": FAST[video]} for video in DURATIONS})
rng = np.random.default_rng(2)
WIDE = FeatureSet({v: np.c_[SLOW[v], rng.normal(size=(n, 220))] for v, n in DURATIONS.items()})
# The features, and the options of `EncodingModel`.
CASES = {
    "banded": (SPACES, {"hrf_peak": 5}),
    "plain": (SPACES, {"hrf_peak": 5, "ridge": "plain"}),
    "wide": ({"wide": WIDE, "fast": SPACES["fast"]}, {"hrf_peak": 5}),
    "delays": (SPACES, {"hemodynamics": "delays"}),
    "per_layer": (LAYERED, {"hemodynamics": "delays", "per_layer": True}),
    "plain per_layer": (LAYERED, {"hrf_peak": 5, "per_layer": True, "ridge": "plain"}),
    "smoothing": (SPACES, {"hrf_peak": 3, "smoothing": True}),
    "plain smoothing": (SPACES, {"hrf_peak": 3, "smoothing": True, "ridge": "plain"}),
    "pooled": (SPACES, {"hrf_peak": 5}),
    "aligned": (SPACES, {"hrf_peak": 5}),
}


def load_noisy_run(video, subject="s", seed=0):
    """The last voxel is constant."""
    responses = np.c_[simulate_responses(video, 1.0, seed), np.ones(DURATIONS[video])]
    return load_run(video, subject, responses)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """A fitted model, and its features."""
    features, options = CASES[request.param]
    repeats, other = [load_noisy_run("train", seed=n) for n in (1, 2)], load_noisy_run("train", "t")
    arguments = {"pool": [other]} if request.param == "pooled" else {}
    if request.param == "aligned":
        arguments = {"alignment": align_subjects({"s": repeats[:1], "t": [other]})}
        repeats.append(other)
    return EncodingModel(**options).fit(features, repeats, **arguments), features


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharing") / "model.safetensors"
    EncodingModel(hrf_peak=5).fit(SPACES, load_run("train")).save(path, description="CC0")
    return path


def test_ridge_by_hand_reproduces_the_prediction(case):
    (model, features), namespace = case, {"np": np}
    exec(next(code for code in read_code_blocks("sharing.md") if code.startswith("def")), namespace)
    solve_mixture, fit = namespace["solve_mixture"], model.build_design()
    weights = solve_mixture(fit.design, fit.responses, fit.band, fit.penalties, fit.mixture)
    if model.fitted.pool:
        assert np.nanmax(fit.pool_mixture.sum(0)) > 0.1
        weights += solve_mixture(
            fit.pool_design, fit.pool_responses, fit.band, fit.pool_penalties, fit.pool_mixture
        )
    if alignment := model.fitted.alignment:
        weights = alignment.common_space.transforms["s"].to_subject_space(weights)
    run = model.build_design(features, test := load_noisy_run("test"))
    evaluation = model.evaluate(features, test)
    assert np.nanmax(evaluation.r) > 0.3
    np.testing.assert_allclose(run.design @ weights, evaluation.prediction, atol=1e-3)
    np.testing.assert_allclose(run.design @ run.weights, evaluation.prediction, atol=1e-4)
    np.testing.assert_allclose(run.responses, evaluation.measured, atol=1e-5)


def test_run_design_follows_from_its_features_and_confounds(tmp_path):
    confounds = np.random.default_rng(0).normal(size=(100, 2))
    np.savetxt(path := tmp_path / "c.tsv", confounds, delimiter="\t", header="a\tb", comments="")
    responses, options = simulate_responses("test"), {"durations": DURATIONS, "tr": 1, "skip": 4}
    test = load_recording(
        responses, "s", video="test", confounds=path, confound_columns=["a", "b"], **options
    )
    model = EncodingModel(hemodynamics="delays", delays=[4.5]).fit(
        SPACES["slow"], load_run("train")
    )
    run = model.build_design(SPACES["slow"], test)
    assert run.times.tolist() == [*range(4, 100)]
    np.testing.assert_allclose(run.confounds, confounds[4:], atol=1e-6)
    # Row k is centered on k + 0.5 s, so volume k + 5 has it at that delay.
    np.testing.assert_allclose(run.regressors[1:], run.arrays["features_0"][:95], atol=1e-5)
    nuisance = np.c_[np.ones(96), run.times, confounds[4:]]
    projection = np.eye(96) - nuisance @ np.linalg.pinv(nuisance)
    np.testing.assert_allclose(np.eye(96) - run.nuisance @ run.nuisance.T, projection, atol=1e-5)
    np.testing.assert_allclose(run.design, projection @ run.regressors, atol=1e-4)
    residuals = projection @ responses[4:]
    np.testing.assert_allclose(run.responses, residuals / residuals.std(0), atol=1e-4)
    assert run.to_xarray()["design"].dims == ("volume", "regressor")


def test_loaded_model_predicts_equally_and_saves_the_same_content(case, tmp_path, monkeypatch):
    model, features = case
    monkeypatch.setattr(tensor_file, "_BLOCK_BYTES", 1000)
    model.save(tmp_path / "first")
    loaded = EncodingModel.load(tmp_path / "first")
    actual, expected = (m.predict(features, "test", subject="s") for m in (loaded, model))
    np.testing.assert_allclose(actual.prediction, expected.prediction, atol=1e-5)
    loaded.save(tmp_path / "second")
    paths = tmp_path / "first", tmp_path / "second"
    np.testing.assert_equal(*(json.loads(tensor_file.read_metadata(p)["model"]) for p in paths))
    np.testing.assert_equal(*(safetensors.numpy.load_file(p) | {"sha256": 0} for p in paths))
    with pytest.raises(InputError, match="of video train"):
        loaded.evaluate(features, load_noisy_run("train", seed=9))
    with pytest.raises(InputError, match="training responses"):
        loaded.build_design()


def test_file_is_standard_safetensors_with_a_card(saved_path):
    weights = safetensors.numpy.load_file(saved_path)["model.weights.0"]
    np.testing.assert_array_equal(
        weights.T, (model := EncodingModel.load(saved_path)).fitted.weights
    )
    card = tensor_file.read_metadata(saved_path)["card"]
    assert card == model.card
    assert "CC0" in card and "200 s of video" in card


def test_file_has_no_paths_or_responses_and_recognizes_a_path(tmp_path):
    name, file = "/data/private/train.mp4", tmp_path / "patient-doe.npy"
    responses = simulate_responses("train").astype("f4")
    np.save(file, np.r_[responses, responses[:20]])
    recording = load_recording(file, "s", video=name, durations={name: 200}, tr=1, time_axis=0)
    model = EncodingModel(hrf_peak=5).fit(FeatureSet({name: SLOW["train"]}), recording)
    assert any("patient-doe" in note for note in model.fitted.notes)
    model.save(tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    assert [
        text for text in (b"private", b"patient", responses[9, 0].tobytes()) if text in content
    ] == []
    with pytest.raises(InputError, match="seconds 0 to 200 of video"):
        edited = FeatureSet({name: SLOW["train"] + 0.01})
        EncodingModel.load(tmp_path / "model").evaluate(edited, load_run("train", name=name))


def test_format_1_converts_to_the_current_format(tmp_path):
    with pytest.raises(InputError, match=r"format 1. Convert it"):
        read_model_file(SAVED_MODEL)
    (model := EncodingModel.load(SAVED_MODEL)).save(tmp_path / "model")
    actual, expected = (
        m.predict(SPACES, "test") for m in (EncodingModel.load(tmp_path / "model"), model)
    )
    np.testing.assert_allclose(actual.prediction, expected.prediction, atol=1e-6)


def test_a_changed_byte_is_detected_anywhere(saved_path, tmp_path):
    content = saved_path.read_bytes()
    for index in np.linspace(0, len(content) - 1, 60).astype(int):
        (corrupted := bytearray(content))[index] ^= 1
        (tmp_path / "model").write_bytes(corrupted)
        with pytest.raises(InputError, match=r"corrupt|model format|not a Cinevox"):
            EncodingModel.load(tmp_path / "model")


def replace_reduction(record, **fields):
    return {
        "reductions": record.reductions | {"slow": replace(record.reductions["slow"], **fields)}
    }


@pytest.mark.parametrize(
    ("get_fields", "message"),
    [
        (
            lambda _: {"weights": [np.ones((5, 6), "f4")]},
            r"`weights.0` is \(5, 6\); expected \(6, 6\)",
        ),
        (lambda _: {"weights": [np.full((6, 6), np.inf)]}, "`weights.0` contains inf"),
        (lambda r: replace_reduction(r, mean=np.full((1, 3), np.nan)), "mean` contains nan"),
        (lambda r: replace_reduction(r, rows={"other": (0, 200)}), "the videos of"),
        (lambda r: {"reductions": dict(reversed(r.reductions.items()))}, "the layers of"),
        (
            lambda r: {"geometry": replace(r.geometry, positions=np.arange(6)[::-1])},
            "geometry.space",
        ),
        (lambda r: {"options": replace(r.options, ridge="lasso")}, "at `options.ridge`"),
        (lambda r: {"options": replace(r.options, hemodynamics="none")}, "is convolved"),
        (lambda r: {"training": [replace(r.training[0], tr=0)]}, "`tr` is 0"),
        (lambda _: {"videos": {}}, "`videos` lacks 'train'"),
        (lambda _: {"training": []}, "`training` is empty"),
    ],
)
def test_inconsistent_file_is_rejected_with_the_cause(saved_path, tmp_path, get_fields, message):
    record = read_model_file(saved_path)
    write_model_file(replace(record, **get_fields(record)), tmp_path / "model")
    with pytest.raises(InputError, match=message):
        EncodingModel.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "not a Cinevox model"),
        ({"cinevox_format": "3"}, "format '3'; this release reads 2"),
        ({"cinevox_format": "2", "model": json.dumps({"$tensor": "absent"})}, "absent"),
    ],
)
def test_other_files_are_rejected_with_the_cause(tmp_path, metadata, message):
    chunks, _ = tensor_file.encode_tensor_file({"a": np.ones(3)}, metadata)
    (tmp_path / "model").write_bytes(b"".join(chunks))
    with pytest.raises(InputError, match=message):
        EncodingModel.load(tmp_path / "model")


def test_results_convert_with_labels_and_escape_text(saved_path):
    model = EncodingModel.load(saved_path)
    spans = [load_run("test").select_span(0, 40), load_run("test").select_span(50)]
    evaluation = model.evaluate(SPACES, spans)
    dataset = evaluation.to_xarray()
    assert dataset["measured"].dims == ("time", "voxel")
    assert dataset["time"].values.tolist() == [*range(40), *range(50, 100)]
    assert dataset["run"].values.tolist() == [0] * 40 + [1] * 50
    parts = dataset["r2_split"]
    assert (parts.sel(feature_space="slow") > 0.5).values.tolist() == [True] * 3 + [False] * 3
    assert evaluation.to_pandas("measured").loc[(1, 50.0), 2] == evaluation.measured[40, 2]
    np.testing.assert_array_equal(evaluation.to_pandas()["r"], evaluation.r)
    assert model.predict(SPACES, "test", tr=2).to_xarray()["tail_time"][0] == 100
    evaluation.notes.append("<script>alert(1)</script>")
    assert "&lt;script&gt;" in (html := evaluation._repr_html_()) and "<script" not in html
    assert evaluation.plot()[:4] == evaluation.plot("measured")[:4] == b"\x89PNG"
    with pytest.raises(InputError, match="no 'level'; it has r, "):
        evaluation.to_pandas("level")
