"""Models of several spaces, and the partition of their held-out variance. Data are simulated."""

import numpy as np
import pytest
from himalaya.scoring import r2_score_split
from scipy.stats import ttest_1samp
from sklearn.metrics import r2_score

from cinevox_science import EncodingModel, FeatureSet, InputError, load_atlas
from cinevox_science.analyses.evaluation import HeldOutFold, evaluate_folds
from tests.support.spaces import PlantedSpaces

WIDTHS = {"a": 8, "b": 8, "c": 3}
# Voxels 0 to 29 follow a, then b, and not c; voxels 30 to 59 mostly follow c.
VARIANCES = np.repeat([[0.4, 0.1], [0.2, 0], [0, 0.5]], 30, 1)
NOISE_VARIANCE = 0.4


def fit_planted(durations, correlation=0.0, variances=VARIANCES, **options):
    """Fit the video "train". Return the simulation, the model, and the run of "test"."""
    planted = PlantedSpaces(durations, WIDTHS, variances, correlation)
    train, test = (
        planted.load_run(video, planted.simulate_responses(video, NOISE_VARIANCE))
        for video in ("train", "test")
    )
    options = {"variance": 1, "hemodynamics": "canonical"} | options
    return planted, EncodingModel(**options).fit(planted.features, train), test


def average_regions(values):
    return values.reshape(*values.shape[:-1], 2, 30).mean(-1)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("atlas") / "atlas.npy", np.arange(60) // 30 + 1)
    return load_atlas(path)


@pytest.fixture(scope="module")
def short_fit():
    return fit_planted({"train": 300, "test": 240})


@pytest.mark.parametrize("correlation", [0, 0.7])
def test_planted_variance_fractions_are_recovered(correlation):
    planted, model, test = fit_planted({"train": 2400, "test": 600}, correlation)
    evaluation = model.evaluate(planted.features, test, unique_variance=True)
    for name, values in planted.compute_partition("test", NOISE_VARIANCE).items():
        actual = evaluation.arrays[name]
        np.testing.assert_allclose(average_regions(actual), average_regions(values), atol=0.05)
    assert np.mean(evaluation.winning_space == np.repeat([1, 3], 30)) > 0.95
    assert evaluation.features == model.fitted.features == list(WIDTHS)
    np.testing.assert_allclose(model.fitted.space_weights.sum(0), 1, atol=1e-5)
    assert list(average_regions(model.fitted.space_weights).argmax(0)) == [0, 2]


def test_r2_split_and_region_tests_match_peer_libraries(short_fit, atlas):
    planted, model, test = short_fit
    evaluation = model.evaluate(planted.features, test, atlas=atlas)
    measured, parts = evaluation.measured, []
    expected_r2 = r2_score(measured, evaluation.prediction, multioutput="raw_values")
    np.testing.assert_allclose(evaluation.r2, expected_r2, atol=1e-5)
    for label in WIDTHS:  # The model is linear, so a space's part is its response alone.
        values = {
            k: s.values["test"]["features"] * (k == label) for k, s in planted.features.items()
        }
        spaces = {k: FeatureSet({"test": rows}) for k, rows in values.items()}
        parts.append(model.evaluate(spaces, test).prediction)
    parts = np.array(parts)
    np.testing.assert_allclose(evaluation.r2_split, r2_score_split(measured, parts), atol=1e-4)

    terms = parts * (2 * measured - parts.sum(0)) / (measured**2).mean(0)
    samples = terms[..., :30].reshape(3, 8, 30, 30).mean((2, 3))
    row, expected_p = (
        evaluation.regions[0],
        ttest_1samp(samples, 0, 1, alternative="greater").pvalue,
    )
    np.testing.assert_allclose(list(row["r2_split_p"].values()), expected_p, rtol=0.02)
    assert sum(row["r2_split"].values()) == pytest.approx(row["r2"], abs=1e-5)
    assert [row["winning_space"] for row in evaluation.regions] == ["a", "c"]
    assert row["winning_space_fraction"]["a"] > 0.8 and row["winning_space_p"] < 0.05
    assert np.mean(evaluation.p_split[2, :30] < 0.05) < 0.15
    assert np.mean(evaluation.p_split[2, 30:] < 0.05) > 0.9


@pytest.mark.parametrize(
    "options",
    [{"hemodynamics": "delays"}, {"smoothing": True}, {"per_layer": True}, {"ridge": "plain"}],
    ids=str,
)
def test_partition_attributes_variance_to_the_planted_space(options):
    variances = np.repeat([[1, 0], [0, 0], [0, 1]], 30, 1)
    planted, model, test = fit_planted({"train": 300, "test": 120}, 0, variances, **options)
    evaluation = model.evaluate(planted.features, test, unique_variance="smoothing" not in options)
    np.testing.assert_allclose(evaluation.r2_split.sum(0), evaluation.r2, atol=1e-5)
    for values in (evaluation.r2_split, evaluation.r2_unique):
        if values is not None:
            fractions = average_regions(values) / average_regions(evaluation.r2)
            np.testing.assert_allclose(fractions, [[1, 0], [0, 0], [0, 1]], atol=0.25)
    assert evaluation.median_r > 0.7


def test_banded_ridge_ignores_a_noise_space_and_the_units_of_spaces():
    variances = np.repeat([[0.5], [0]], 60, 1)
    planted = PlantedSpaces({"train": 300, "test": 200}, {"a": 3, "noise": 100}, variances)
    train, test = (planted.load_run(v, planted.simulate_responses(v, 1)) for v in planted.durations)
    rescaled = {k: rows["features"] * 1e4 for k, rows in planted.features["noise"].values.items()}
    alone, banded, rescaled = (
        EncodingModel(scaling="none").fit(spaces, train).evaluate(spaces, test).r
        for spaces in (
            planted.features["a"],
            planted.features,
            planted.features | {"noise": FeatureSet(rescaled)},
        )
    )
    assert banded.mean() > alone.mean() - 0.01
    np.testing.assert_allclose(rescaled, banded, atol=0.01)


@pytest.mark.parametrize("has_pool", [False, True])
def test_cv_r_is_near_zero_on_noise(has_pool):
    planted = PlantedSpaces({"train": 240}, {"a": 30, "b": 3}, np.zeros((2, 300)))
    run, other = (
        planted.load_run("train", planted.simulate_responses("train", 1), s) for s in "st"
    )
    model = EncodingModel().fit(planted.features, run, pool=[other] * has_pool)
    assert abs(model.fitted.cv_r.mean()) < 0.04


def test_space_that_the_confounds_explain_has_no_weight(tmp_path):
    """Its regressors are rounding error in training, but not in a test run without confounds."""
    planted = PlantedSpaces({"train": 200, "test": 100}, {"a": 4, "b": 1}, np.eye(2)[:, [0] * 20])
    spaces = planted.features | {"b": FeatureSet(planted.features["b"].values, offset=0)}
    confound = np.r_[np.zeros(4), spaces["b"].values["train"]["features"][:-4, 0]]
    # Row 0 lasts half a second, because the video starts at its center.
    confound[4] /= 2
    np.savetxt(path := tmp_path / "confounds.tsv", confound, header="b", comments="")
    responses = planted.simulate_responses("train", 0.1)
    train = planted.load_run("train", responses, confounds=path, confound_columns=["b"])
    model = EncodingModel(hemodynamics="delays", delays=[4]).fit(spaces, train)
    assert not model.fitted.space_weights[1].any()
    test = planted.load_run("test", planted.simulate_responses("test", 0.1))
    assert model.evaluate(spaces, test).median_r > 0.3


def test_fit_does_not_depend_on_the_order_of_recordings():
    planted = PlantedSpaces({"x": 60, "y": 60}, WIDTHS, VARIANCES)
    runs = [planted.load_run(video, planted.simulate_responses(video, 0.4)) for video in "xy"]
    a, b = (EncodingModel(hrf_peak=5).fit(planted.features, r).fitted for r in (runs, runs[::-1]))
    np.testing.assert_allclose(a.cv_r, b.cv_r, atol=1e-4)


def test_each_fold_is_scored_with_its_own_model():
    planted = PlantedSpaces({"x": 120, "y": 120}, WIDTHS, VARIANCES)
    runs = [planted.load_run(video, planted.simulate_responses(video, 0.4)) for video in "xy"]
    folds, separate = [], []
    for train, test, variance in ((*runs, 1), (*runs[::-1], 0.7)):
        model = EncodingModel(variance=variance, hrf_peak=5).fit(planted.features, train)
        folds.append(HeldOutFold(model.fitted, *model.bind_test(planted.features, test, None)[:2]))
        separate.append(model.evaluate(planted.features, test, unique_variance=True))
    combined = evaluate_folds(folds, unique_variance=True)
    np.testing.assert_allclose(combined.run_r, [e.r for e in separate], atol=1e-5)
    for name in ("r2", "r2_split", "r2_unique", "space_weights"):
        expected = np.mean([evaluation.arrays[name] for evaluation in separate], 0)
        np.testing.assert_allclose(combined.arrays[name], expected, atol=1e-4, err_msg=name)


def test_unique_variance_requires_several_spaces_and_training_responses(short_fit, tmp_path):
    planted, model, test = short_fit
    model.save(tmp_path / "model")
    loaded = EncodingModel.load(tmp_path / "model")
    actual, expected = (m.evaluate(planted.features, test).r2_split for m in (loaded, model))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(InputError, match="training responses"):
        loaded.evaluate(planted.features, test, unique_variance=True)
    single = EncodingModel(hrf_peak=5).fit(planted.features["a"], model.fitted.training)
    assert single.fitted.space_weights is None
    with pytest.raises(InputError, match="several feature spaces"):
        single.evaluate(planted.features["a"], test, unique_variance=True)
