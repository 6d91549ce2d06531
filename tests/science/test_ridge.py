import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator

from cinevox_science import InputError, VoxelRidge
from cinevox_science.encoding.ridge import solver
from tests.support.simulation import compute_column_correlations

ALPHAS = np.logspace(-1, 4, 6)


@settings(max_examples=100)
@given(
    kind=st.sampled_from(["white", "steep", "repeated columns", "equal eigenvalues"]),
    seed=st.integers(0, 2**16),
    volume_count=st.integers(15, 80),
    feature_count=st.integers(1, 120),
    fold_count=st.integers(2, 5),
)
def test_tall_and_wide_match_brute_force(kind, seed, volume_count, feature_count, fold_count):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(volume_count, feature_count))
    if kind == "steep":
        x *= np.logspace(1, -4, feature_count)
    elif kind == "repeated columns":
        x = x[:, np.arange(feature_count) // 3]
    elif kind == "equal eigenvalues" and feature_count < volume_count:
        x = 3 * np.matmul(*np.linalg.svd(x, full_matrices=False)[::2])
    y = x @ rng.normal(size=(feature_count, 8))
    y += rng.normal(size=(volume_count, 8)) * np.logspace(-1, 2, 8)
    model = VoxelRidge(ALPHAS, fold_count).fit(x, y)

    predictions = np.array(
        [
            cross_val_predict(Ridge(alpha, fit_intercept=False), x, y, cv=fold_count)
            for alpha in ALPHAS
        ]
    )
    errors = ((predictions - y) ** 2).sum(1)
    alpha_indices, voxel_indices = np.searchsorted(ALPHAS, model.alpha_), np.arange(8)
    assert np.all(errors[alpha_indices, voxel_indices] <= errors.min(0) + 1e-5 * (y**2).sum(0))
    expected_weights = Ridge(model.alpha_, fit_intercept=False).fit(x, y).coef_
    assert np.all(
        np.linalg.norm(model.coef_ - expected_weights, axis=1)
        < 1e-3 * np.linalg.norm(expected_weights, axis=1)
    )
    np.testing.assert_allclose(
        model.cv_r_,
        compute_column_correlations(predictions[alpha_indices, :, voxel_indices].T, y),
        atol=1e-3,
    )


def predict_held_out(x, y, alphas, splitter):
    """Return (alpha_count, volume_count, voxel_count), by refitting each fold in float64."""
    predicted = np.empty((len(alphas), *y.shape))
    for train_indices, test_indices in splitter.split(x):
        u, s, vt = np.linalg.svd(x[train_indices], full_matrices=False)
        for alpha_predictions, alpha in zip(predicted, alphas, strict=True):
            alpha_predictions[test_indices] = (x[test_indices] @ vt.T * s / (s**2 + alpha)) @ (
                u.T @ y[train_indices]
            )
    return predicted


@settings(max_examples=30)
@given(
    kind=st.sampled_from(["smooth", "random walk", "repeated volumes"]),
    seed=st.integers(0, 2**16),
    volume_count=st.integers(20, 300),
    fold_count=st.integers(2, 5),
    is_shuffled=st.booleans(),
)
def test_wide_design_selects_best_alpha_for_drifts_and_spikes(
    kind, seed, volume_count, fold_count, is_shuffled
):
    rng, time = np.random.default_rng(seed), np.arange(volume_count)[:, None]
    x = rng.normal(size=(volume_count, 2 * volume_count))
    x = {
        "smooth": gaussian_filter1d(x, 2, axis=0),
        "random walk": x.cumsum(0),
        "repeated volumes": x[np.arange(volume_count) % (volume_count // 3)],
    }[kind]
    x -= x.mean(0)
    noise = rng.normal(size=(volume_count, 100))
    steps, sines = (time > time.T[:, :-1]) - 0.5, np.sin(time * np.geomspace(0.01, 3, 100))
    y = np.hstack([noise, noise + 5, noise.cumsum(0), np.eye(volume_count), steps, sines])
    splitter = KFold(fold_count, shuffle=is_shuffled, random_state=0 if is_shuffled else None)
    alphas = solver.RELATIVE_ALPHAS * np.linalg.norm(x, 2) ** 2

    model = VoxelRidge(alphas, splitter).fit(x, y)

    errors = ((predict_held_out(x, y, alphas, splitter) - y) ** 2).sum(1) / (y**2).sum(0)
    selected_errors = errors[np.searchsorted(alphas, model.alpha_), np.arange(y.shape[1])]
    np.testing.assert_allclose(selected_errors, errors.min(0), atol=1e-5)


@pytest.mark.parametrize(
    "alphas", [np.logspace(0, 20, 20), np.logspace(-12, 4, 9), np.logspace(0, 5, 50), [1e18]]
)
def test_wide_design_supports_extreme_alphas(alphas):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 200))
    x -= x.mean(0)
    y = x @ rng.normal(size=(200, 40)) * np.linspace(0, 0.3, 40) + rng.normal(size=(60, 40))
    model = VoxelRidge(alphas).fit(x, y)

    predictions = predict_held_out(x, y, alphas, KFold(5))
    errors = ((predictions - y) ** 2).sum(1)
    selected_indices = np.searchsorted(alphas, model.alpha_), range(40)
    np.testing.assert_allclose(errors[selected_indices], errors.min(0), rtol=1e-5)
    np.testing.assert_allclose(
        model.cv_r_,
        compute_column_correlations(predictions.swapaxes(1, 2)[selected_indices].T, y),
        atol=1e-3,
    )
    weights = Ridge(model.alpha_, fit_intercept=False, solver="svd").fit(x, y).coef_
    np.testing.assert_allclose(model.predict(x), x @ weights.T, rtol=1e-3, atol=1e-4)


def test_wide_model_computes_coefficients_lazily():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2000)), rng.normal(size=(30, 500))
    model = VoxelRidge().fit(x, y)
    pickled_size, predicted = len(pickle.dumps(model)), model.predict(x)
    assert pickled_size < model.coef_.nbytes / 10
    np.testing.assert_allclose(x @ model.coef_.T, predicted, atol=1e-4)

    model.coef_[0] = 0
    assert not model.predict(x)[:, 0].any()
    assert model.fit(x, y[:, :3]).coef_.shape == (3, 2000)


@pytest.mark.parametrize("feature_count", [30, 95, 300])
def test_float32_factorization_matches_float64(feature_count):
    rng = np.random.default_rng(0)
    x = gaussian_filter1d(rng.normal(size=(100, feature_count)), 3, axis=0)
    y = x @ rng.normal(size=(feature_count, 50)) / feature_count**0.5 + 0.3 * rng.normal(
        size=(100, 50)
    )
    float64_scores, float32_scores = (
        solver.Ridge(x, np.arange(100) // 20, use_float32=use_float32)
        .compute_fold_scores(y)
        .sum(0)
        .mean(1)
        for use_float32 in (False, True)
    )
    assert float32_scores.max() == pytest.approx(float64_scores.max(), abs=1e-4)


def test_default_alphas_scale_with_design():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 10))
    y = x @ rng.normal(size=(10, 5)) + rng.normal(size=(60, 5))
    model, scaled_model = VoxelRidge().fit(x, y), VoxelRidge().fit(1000 * x, y)
    np.testing.assert_allclose(scaled_model.predict(1000 * x), model.predict(x), atol=1e-4)


def test_estimator_passes_scikit_learn_checks():
    results = check_estimator(VoxelRidge(), on_fail=None, on_skip=None)
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []


def test_fit_rejects_splitter_that_does_not_partition_samples():
    with pytest.raises(InputError, match="test each sample once"):
        VoxelRidge(cv=TimeSeriesSplit()).fit(np.eye(20), np.ones((20, 2)))
