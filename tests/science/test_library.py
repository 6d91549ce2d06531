"""The library on simulated features with planted weights."""

from pathlib import Path

import numpy as np
import pytest
from numpy.polynomial.polynomial import polyfit
from scipy.stats import ortho_group

from cinevox_science import (
    EncodingModel,
    FeatureSet,
    InputError,
    align_subjects,
    compare_models,
    compute_maps,
    extract_features,
    load_atlas,
    load_recording,
    summarize_group,
)
from tests.support.copies import generate_block_frames
from tests.support.simulation import generate_ar1_noise, simulate_bold
from tests.support.videos import write_quadrant_video, write_video

DURATIONS = {"train": 200, "test": 100}
SAVED_MODEL = Path(__file__).parent / "data" / "model_format_1.safetensors"
rng = np.random.default_rng(0)
SLOW = {name: generate_ar1_noise(rng, (seconds, 3), 0.5) for name, seconds in DURATIONS.items()}
FAST = {name: generate_ar1_noise(rng, (seconds, 3), 0.5) for name, seconds in DURATIONS.items()}
# Row k of both spaces covers second k, which is 0.5 s later than `simulate_bold` assumes.
SPACES = {
    "slow": FeatureSet(SLOW),
    "fast": FeatureSet({name: rows.repeat(4, 0) for name, rows in FAST.items()}, rate=4),
}


def simulate_responses(video, noise=0.05, seed=0):
    """Voxels 0 to 2 follow the slow space, and voxels 3 to 5 the fast one."""
    rows, times = np.hstack([SLOW[video], FAST[video]]), np.arange(DURATIONS[video]) - 0.5
    signal = simulate_bold(rows, times, peak=5)
    return 2 * signal + noise * np.random.default_rng(seed).normal(size=signal.shape)


def load_run(video, subject="s", responses=None, name=None):
    responses = simulate_responses(video) if responses is None else responses
    name = name or video
    return load_recording(responses, subject, video=name, durations={name: DURATIONS[video]}, tr=1)


@pytest.fixture(scope="module")
def model():
    return EncodingModel(variance=1).fit(SPACES, load_run("train"))


def test_spaces_of_different_rates_recover_planted_responses(model):
    assert model.fitted.hrf_peak == 5
    assert model.evaluate(SPACES, load_run("test")).r.min() > 0.99
    predicted = model.predict(SPACES, "test").prediction
    # The unit is the training run's standard deviation after removal of a quadratic drift.
    _, (squared_error, *_) = polyfit(np.arange(200), simulate_responses("train"), 2, full=True)
    expected = simulate_responses("test", noise=0) / np.sqrt(squared_error / 200)
    # Predictions are centered on the training mean.
    assert (predicted - expected).std(0).max() < 0.1
    slow_model = EncodingModel(variance=1, hrf_peak=5).fit(SPACES["slow"], load_run("train"))
    r = slow_model.evaluate(SPACES["slow"], load_run("test")).r
    assert r[:3].min() > 0.99 > 0.5 > np.abs(r[3:]).max()


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_training_video_is_rejected_under_any_name(model, tmp_path, is_reloaded):
    if is_reloaded:
        model.save(tmp_path / "model")
        model = EncodingModel.load(tmp_path / "model")
    responses = simulate_responses("train", seed=1)
    with pytest.raises(InputError, match="seconds 0 to 200 of video train"):
        model.evaluate(SPACES, load_run("train", responses=responses))
    copies = {label: FeatureSet({"copy": s.values["train"]}, s.rate) for label, s in SPACES.items()}
    with pytest.raises(InputError, match="seconds 0 to 200 of video train"):
        model.evaluate(copies, load_run("train", responses=responses, name="copy"))


def test_adjacent_span_is_rejected():
    recording = load_run("train")
    model = EncodingModel(hrf_peak=5).fit(SPACES, recording.select_span(stop=120))
    assert model.evaluate(SPACES, recording.select_span(130)).median_r > 0.7
    with pytest.raises(InputError, match="10 s"):
        model.evaluate(SPACES, recording.select_span(122))


def test_saved_model_of_format_1_predicts_as_a_new_fit():
    """Only voxels with equal alphas are comparable, since the folds that select them differ."""
    unscaled = {n: FeatureSet(s.values, s.rate, is_tabular=False) for n, s in SPACES.items()}
    model = EncodingModel(variance=1, ridge="plain").fit(unscaled, load_run("train"))
    saved_model = EncodingModel.load(SAVED_MODEL)
    voxel_mask = np.isclose(saved_model.fitted.alpha, model.fitted.alpha, rtol=1e-3)
    assert voxel_mask.sum() >= 3
    actual, expected = (m.predict(SPACES, "test").prediction for m in (saved_model, model))
    np.testing.assert_allclose(actual[:, voxel_mask], expected[:, voxel_mask], atol=1e-3)


def test_truncated_model_file_is_rejected(tmp_path):
    (tmp_path / "model").write_bytes(SAVED_MODEL.read_bytes()[:-100])
    with pytest.raises(InputError, match="corrupt"):
        EncodingModel.load(tmp_path / "model")


def test_aligned_per_layer_model_finds_each_voxels_planted_layer(tmp_path):
    """Subject a defines the space and mixes both layers in each voxel; subject b does not."""
    features = FeatureSet({name: {"slow": SLOW[name], "fast": FAST[name]} for name in DURATIONS})
    rotations = {"a": ortho_group.rvs(6, random_state=0), "b": np.eye(6)[::-1]}
    train = {
        subject: [load_run("train", subject, simulate_responses("train", seed=seed) @ rotation)]
        for seed, (subject, rotation) in enumerate(rotations.items())
    }
    model = EncodingModel(per_layer=True, variance=1, hrf_peak=5)
    model.fit(features, [*train["a"], *train["b"]], alignment=align_subjects(train))
    test = load_run("test", "b", simulate_responses("test") @ rotations["b"])
    evaluation = model.evaluate(features, test)
    assert evaluation.best_layer.tolist() == [2, 2, 2, 1, 1, 1]
    assert evaluation.layer_r.argmax(0).tolist() == [1, 1, 1, 0, 0, 0]
    model.save(tmp_path / "model")
    reloaded = EncodingModel.load(tmp_path / "model").evaluate(features, test)
    np.testing.assert_allclose(reloaded.layer_r, evaluation.layer_r, atol=1e-6)


def test_nearly_constant_column_does_not_lower_accuracy():
    noise = np.random.default_rng(1).normal(size=200)
    values = {v: np.c_[SLOW[v], FAST[v], 3000 + noise[:n]] for v, n in DURATIONS.items()}
    model = EncodingModel(hrf_peak=5).fit(FeatureSet(values), load_run("train"))
    assert model.evaluate(FeatureSet(values), load_run("test")).r.min() > 0.95


def test_maps_of_a_common_model_use_only_the_subjects_own_responses():
    """The subjects' voxels follow opposite layers, and the third joined the space later."""
    features = FeatureSet({v: {"slow": SLOW[v], "fast": FAST[v]} for v in DURATIONS})
    runs = {
        subject: [
            load_run(v, subject, simulate_responses(v, 0.3, seed)[:, ::step]) for v in DURATIONS
        ]
        for seed, (subject, step) in enumerate([("a", 1), ("b", -1), ("c", -1)])
    }
    base = align_subjects({subject: runs[subject][:1] for subject in "ab"})
    joined = align_subjects({"c": runs["c"][:1]}, base=base)
    model = EncodingModel(hrf_peak=5).fit(features, [runs["a"][0], runs["b"][0]], alignment=base)
    for subject, expected in (("a", [1, 2]), ("b", [2, 1]), ("c", [2, 1])):
        evaluation = model.evaluate(features, runs[subject][1], alignment=joined)
        maps = compute_maps(model, features, evaluation, min_r=0, alignment=joined)
        np.testing.assert_allclose(maps.level, np.repeat(expected, 3), atol=0.2)


def test_group_rejects_arrays_of_different_widths(model):
    narrow = EncodingModel(hrf_peak=5).fit(
        SPACES, load_run("train", "t", simulate_responses("train")[:, :5])
    )
    with pytest.raises(InputError, match="cannot be matched"):
        summarize_group([model.fitted, narrow.fitted], "cv_r")


def test_atlas_of_another_width_is_rejected(model, tmp_path):
    np.save(tmp_path / "atlas.npy", [1, 1, 2, 2])
    with pytest.raises(InputError, match="another space"):
        model.evaluate(SPACES, load_run("test"), atlas=load_atlas(tmp_path / "atlas.npy"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: FeatureSet({"a": [[1.0], [np.nan]]}), "nan at row 1, column 0"),
        (
            lambda _: FeatureSet({"a": np.ones((5, 2)), "b": np.ones((5, 3))}),
            "'b' has the unit counts",
        ),
        (lambda _: FeatureSet(SLOW, rate=0), "rate=0"),
        (lambda _: EncodingModel().fit(FeatureSet(SLOW, rate=2), load_run("train")), "span 100 s"),
        (lambda _: EncodingModel().fit(SLOW, load_run("train")), "must be a FeatureSet"),
        (lambda _: EncodingModel(delays=[3]).fit(SPACES, load_run("train")), "`delays` is invalid"),
        (lambda _: EncodingModel().predict(SPACES), "not fitted"),
        (lambda model: model.predict(SPACES), "`video` is required"),
        (lambda model: model.predict(SPACES, "other"), "lacks the video 'other'"),
        (lambda model: model.predict(SPACES["slow"], "test"), "was fitted on"),
        (lambda model: model.evaluate(SPACES, load_run("test", "other")), "not 'other'"),
        (lambda _: load_recording(np.ones((50, 3)), "s", video="v", tr=1), "neither a file"),
    ],
)
def test_invalid_input_names_the_cause(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_memory_mapped_copy_of_training_video_is_rejected(tmp_path):
    np.save(tmp_path / "rows.npy", SLOW["train"])
    features = FeatureSet({n: np.load(tmp_path / "rows.npy", "r") for n in ("train", "copy")})
    model = EncodingModel(hrf_peak=5).fit(features, load_run("train"))
    with pytest.raises(InputError, match="of video train"):
        model.evaluate(
            features, load_run("train", "s", simulate_responses("train", seed=1), "copy")
        )


def test_other_baseline_is_rejected():
    model = EncodingModel(hrf_peak=5).fit(FeatureSet(SLOW, baseline=[1, 1, 1]), load_run("train"))
    with pytest.raises(InputError, match="baseline"):
        model.predict(FeatureSet(SLOW), "test")


def test_comparison_must_pair_equal_runs_and_include_the_mapped_evaluation(model, tmp_path):
    slow_model = EncodingModel(hrf_peak=5).fit(SPACES["slow"], load_run("train"))
    first, second = (slow_model.evaluate(SPACES["slow"], load_run("test")) for _ in range(2))
    comparison = compare_models([model.evaluate(SPACES, load_run("test"))], [first])
    compute_maps(slow_model, SPACES["slow"], first, min_r=0, comparison=comparison)
    with pytest.raises(InputError, match="does not include"):
        compute_maps(slow_model, SPACES["slow"], second, min_r=0, comparison=comparison)

    np.savetxt(path := tmp_path / "confounds.tsv", FAST["test"][:, 0], header="x", comments="")
    options = {"video": "test", "durations": DURATIONS, "tr": 1, "confounds": path}
    cleaned = load_recording(simulate_responses("test"), "s", confound_columns=["x"], **options)
    with pytest.raises(InputError, match="do not pair up"):
        compare_models([model.evaluate(SPACES, cleaned)], [first])


def test_video_files_are_identified_by_content(tmp_path):
    paths = [tmp_path / "a" / "movie.mp4", tmp_path / "b" / "movie.mp4"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        write_quadrant_video(path, 100, seed)
    features = FeatureSet({"movie.mp4": SLOW["test"]})

    def load_file_run(subject, seed, path=paths[0]):
        return load_recording(simulate_responses("test", seed=seed), subject, video=path, tr=1)

    with pytest.raises(InputError, match="Different video files"):
        EncodingModel().fit(features, [load_file_run("a", 0), load_file_run("a", 1, paths[1])])

    # The alignment uses seconds 0 to 75, and the fit only 0 to 30.
    subjects = {"a": [load_file_run("a", 0)], "b": [load_file_run("b", 1)]}
    train = subjects["a"][0].select_span(stop=30)
    model = EncodingModel(hrf_peak=5).fit(features, train, alignment=align_subjects(subjects))
    repeat = load_file_run("a", 2)
    assert model.evaluate(features, repeat.select_span(76)).r.shape == (6,)
    with pytest.raises(InputError, match="seconds 45 to 75"):
        model.evaluate(features, repeat.select_span(45))


def test_model_without_fingerprints_finds_them_in_the_features(tmp_path):
    frames = generate_block_frames(0, 30)
    paths = [write_video(tmp_path / f"{start}.mp4", frames[start:], 1) for start in (0, 10)]
    features = extract_features(paths, frame_size=32, layers="block2")
    training, copy = (
        load_recording(
            np.random.default_rng(0).normal(size=(int(duration), 3)),
            "s",
            video=name,
            durations=features.durations,
            tr=1,
        )
        for name, duration in features.durations.items()
    )
    model = EncodingModel(hrf_peak=5).fit(features, training)
    model.fitted.training[0].run.fingerprints.clear()
    with pytest.raises(InputError, match=r"in the copy 10\.mp4"):
        model.evaluate(features, copy)
    del features.fingerprints["0.mp4"]
    assert "(0.mp4) are not available" in model.evaluate(features, copy).notes[-1]
