"""Banded ridge against brute force, himalaya and planted truths. All data are simulated."""

import numpy as np
import pytest
import torch
from himalaya.backend import set_backend
from himalaya.ridge import GroupRidgeCV
from scipy.linalg import null_space
from scipy.signal import lfilter
from sklearn.model_selection import KFold
from sklearn.utils.estimator_checks import check_estimator

from cinevox_science import BandedVoxelRidge, InputError
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.encoding.banded.folds import FoldOrder, build_slices
from cinevox_science.encoding.banded.pooling import PoolMixer
from cinevox_science.encoding.banded.solver import BandedRidge
from cinevox_science.encoding.banded.systems import DualSystem, PrimalSystem
from cinevox_science.encoding.ridge.folds import Fold
from tests.support.simulation import compute_column_correlations

TALL_BANDS, WIDE_BANDS = (30, 10, 20), (200, 10, 60)


def simulate_problem(bands, volume_count, amplitudes, shared_fraction=0.0, seed=0):
    """Return x, y and each band's signal, with 1,000 test volumes after the training volumes.
    `amplitudes` is (band_count, voxel_count), in units of the noise."""
    rng, row_count = np.random.default_rng(seed), volume_count + 1000
    shared = rng.normal(size=(row_count, max(bands))) * shared_fraction**0.5
    spaces = [
        (rng.normal(size=(row_count, size)) * (1 - shared_fraction) ** 0.5 + shared[:, :size])
        / np.sqrt(np.arange(1, size + 1))
        for size in bands
    ]
    signals = np.stack([x @ rng.normal(size=(x.shape[1], amplitudes.shape[1])) for x in spaces])
    signals *= amplitudes[:, None] / signals.std(1, keepdims=True)
    return np.hstack(spaces), signals.sum(0) + rng.normal(size=signals.shape[1:]), signals


def predict_bands(x, weights, bands):
    return np.stack([x[:, band] @ weights[band] for band in build_slices(bands)])


def build_folds(volume_count, fold_count=5):
    return np.arange(volume_count) * fold_count // volume_count


def build_isolated_folds(volume_count, gap):
    """Five blocks, last first. Each excludes `gap` adjacent volumes and the training mean."""
    indices, folds = np.arange(volume_count), []
    for test in np.array_split(indices, 5)[::-1]:
        training = indices[(indices < test[0] - gap) | (indices > test[-1] + gap)]
        constant = np.full((len(training), 1), len(training) ** -0.5)
        folds.append(Fold(test, np.setdiff1d(indices, [*training, *test]), [(training, constant)]))
    return folds


@pytest.mark.parametrize("system_class", [PrimalSystem, DualSystem])
@pytest.mark.parametrize("bands", [(8, 3, 5), (70, 3, 20)])
def test_systems_match_brute_force(system_class, bands):
    x, y, _ = simulate_problem(bands, 50, np.ones((3, 4)))
    x, y, folds = x[:50], y[:50], build_isolated_folds(50, 2)
    folds[1] = Fold(folds[1].test_indices, np.empty(0, int))
    order, training_bases = FoldOrder(folds), []
    for fold in folds:
        removed = [np.eye(50)[[*fold.test_indices, *fold.gap_indices]]]
        removed += [basis.T @ np.eye(50)[indices] for indices, basis in fold.nuisance_bases]
        training_bases.append(null_space(np.vstack(removed)).T)
    system = system_class(to_device(x[order.indices]), build_slices(bands), order)
    x = x * np.repeat(system.scales, bands)
    variances = to_device(np.array([[2, 0, 200], [0.2, 20, 2]]))
    mixture = np.random.default_rng(0).random((4, 2))
    projected, solutions, expected_weights = system.project(order.sort(y)), [], 0
    for row, coefficients in zip(variances, mixture.T, strict=True):
        prior = np.repeat(to_numpy(row), bands)[:, None]

        def fit_weights(basis, prior=prior):
            design = basis @ x
            covariance = design @ (prior * design.T) + np.eye(len(design))
            return prior * design.T @ np.linalg.solve(covariance, basis @ y)

        pairs = zip(folds, training_bases, strict=True)
        expected = np.vstack([x[fold.test_indices] @ fit_weights(basis) for fold, basis in pairs])
        held_out = to_device(np.empty((4, 50)))
        solutions.append(system.build_solver(row)(projected, held_out))
        for actual in (held_out, system.predict_held_out(row, projected)):
            np.testing.assert_allclose(to_numpy(actual).T, expected, atol=2e-3)
        queries = x[::7][::-1] * 2
        solve_queries = system.build_query_solver(row, [to_device(queries)] * 6)
        bases = [*training_bases, np.eye(50)]
        for actual, basis in zip(solve_queries(projected), bases, strict=True):
            np.testing.assert_allclose(to_numpy(actual).T, queries @ fit_weights(basis), atol=5e-3)
        expected_weights += fit_weights(np.eye(50)) * coefficients
    parts, products = system.combine(solutions, variances, to_device(mixture), projected)
    pairs = zip(parts, system.dual_axes, strict=True)
    weights = torch.hstack([part if axes is None else part @ axes for part, axes in pairs])
    np.testing.assert_allclose(to_numpy(weights).T, expected_weights, atol=5e-3)
    expected_products = (predict_bands(x, expected_weights, bands) * y).sum(1)
    np.testing.assert_allclose(to_numpy(products), expected_products, atol=0.05)


@pytest.mark.filterwarnings("ignore:Solving banded ridge is slower")
@pytest.mark.parametrize(("bands", "volume_count"), [(TALL_BANDS, 200), (WIDE_BANDS, 100)])
def test_accuracy_and_noise_band_suppression_exceed_himalaya(bands, volume_count):
    amplitudes = np.random.default_rng(1).uniform(0, 1, (3, 100)) * [[1], [1], [0]]
    x, y, _ = simulate_problem(bands, volume_count, amplitudes)
    training, test = slice(volume_count), slice(volume_count, None)
    set_backend("numpy")
    parameters = {"n_iter": 20, "alphas": np.logspace(-2, 5, 15), "progress_bar": False}
    peer = GroupRidgeCV("input", solver_params=parameters, random_state=0)
    peer.fit(np.split(x[training], np.cumsum(bands)[:-1], 1), y[training])
    model = BandedVoxelRidge(bands).fit(x[training], y[training])
    actual, expected = (predict_bands(x[test], w, bands) for w in (model.coef_.T, peer.coef_))
    r, peer_r = (compute_column_correlations(p.sum(0), y[test]).mean() for p in (actual, expected))
    assert r > peer_r
    assert actual[2].var() < expected[2].var() / 2
    assert model.band_weights_[2].mean() < 0.1
    assert model.cv_r_.mean() == pytest.approx(r, abs=0.05)


def compute_r2_fractions(x, y, weights, bands):
    parts = predict_bands(x, weights, bands)
    split = (parts * (2 * y - parts.sum(0))).sum((1, 2))
    return split / split.sum()


@pytest.mark.parametrize("shared_fraction", [0, 0.6])
def test_planted_variance_fractions_are_recovered(shared_fraction):
    fractions = np.array([0.6, 0.3, 0.1])
    amplitudes = np.tile(np.sqrt(fractions)[:, None], 40)
    x, y, _ = simulate_problem(TALL_BANDS, 600, amplitudes, shared_fraction)
    model = BandedVoxelRidge(TALL_BANDS).fit(x[:600], y[:600])
    actual = compute_r2_fractions(x[600:], y[600:], model.coef_.T, TALL_BANDS)
    np.testing.assert_allclose(actual, fractions, atol=0.05)
    np.testing.assert_allclose(model.band_weights_.mean(1), fractions, atol=0.05)


@pytest.mark.parametrize("shared_fraction", [0, 0.6])
def test_variance_fractions_of_a_wide_design_match_the_true_penalties(shared_fraction):
    """No model can recover all the variance of a band that is wider than the training data."""
    fractions = np.array([0.6, 0.3, 0.1])
    amplitudes = np.tile(2 * np.sqrt(fractions)[:, None], 60)
    x, y, _ = simulate_problem(WIDE_BANDS, 200, amplitudes, shared_fraction)
    totals = [x[:, band].var(0).sum() for band in build_slices(WIDE_BANDS)]
    penalties = np.repeat(totals / (4 * fractions), WIDE_BANDS)
    oracle = np.linalg.solve(x[:200].T @ x[:200] + np.diag(penalties), x[:200].T @ y[:200])
    model = BandedVoxelRidge(WIDE_BANDS).fit(x[:200], y[:200])
    actual, expected = (
        compute_r2_fractions(x[200:], y[200:], w, WIDE_BANDS) for w in (model.coef_.T, oracle)
    )
    np.testing.assert_allclose(actual, expected, atol=0.03)


def test_eight_bands_with_two_signals():
    bands, amplitudes = (12,) * 8, np.tile([[0.0], [0.7], [0], [0], [0], [0.7], [0], [0]], 60)
    x, y, _ = simulate_problem(bands, 200, amplitudes)
    weights = BandedVoxelRidge(bands).fit(x[:200], y[:200]).band_weights_
    assert weights[[1, 5]].sum(0).mean() > 0.95


@pytest.mark.parametrize("signal_voxel_count", [0, 200])
@pytest.mark.parametrize("bands", [TALL_BANDS, WIDE_BANDS])
def test_cross_validated_r_is_near_zero_on_autocorrelated_noise(bands, signal_voxel_count):
    amplitudes = np.tile(np.arange(500) < signal_voxel_count, (3, 1)) * 0.6
    x, y, _ = simulate_problem(bands, 200, amplitudes)
    x, y = (lfilter([1], [1, -0.6], array, axis=0)[-200:] for array in (x, y))
    x, y = x - x.mean(0), y - y.mean(0)
    _, validation = BandedRidge(x, bands, build_isolated_folds(200, 6), y).fit(y)
    assert abs(validation.r[signal_voxel_count:].mean()) < 0.03


def test_centering_does_not_inflate_the_estimators_cross_validated_r():
    x, y, _ = simulate_problem(WIDE_BANDS, 0, np.zeros((3, 300)))
    x, y = (lfilter([1], [1, -0.6], array, axis=0)[-200:] for array in (x, y))
    model = BandedVoxelRidge(WIDE_BANDS)
    uncentered_r = model.fit(x, y).cv_r_.mean()
    assert model.fit(x - x.mean(0), y - y.mean(0)).cv_r_.mean() < uncentered_r + 0.01


def test_effective_count_follows_autocorrelation():
    x, y, _ = simulate_problem(TALL_BANDS, 0, np.full((3, 200), 0.5))
    smooth_x, smooth_y = (lfilter([1], [1, -0.7], array, axis=0) for array in (x, y))
    white, smooth = (
        BandedRidge(design, TALL_BANDS, build_folds(1000), sample).effective_count
        for design, sample in ((x, y), (smooth_x, smooth_y))
    )
    assert white == pytest.approx(500, rel=0.15)
    assert white / smooth == pytest.approx((1 + 0.7**2) / (1 - 0.7**2), rel=0.2)


def test_strong_voxels_outside_the_sample_are_fitted():
    x, y, signals = simulate_problem(TALL_BANDS, 300, np.tile([0.0] * 100 + [5] * 5, (3, 1)))
    weights, _ = BandedRidge(x[:300], TALL_BANDS, build_folds(300), y[:300, :100]).fit(y[:300])
    expected = signals.sum(0)[300:, 100:]
    assert (x[300:] @ weights[:, 100:] - expected).var() < 0.01 * expected.var()


def test_one_band_finds_the_planted_alpha():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 60)) / np.arange(1, 61)
    y = x @ rng.normal(size=(60, 200)) * np.repeat([0.3, 3], 100) + rng.normal(size=(400, 200))
    alpha = np.median(BandedVoxelRidge().fit(x, y).alpha_.reshape(2, 100), 1)
    np.testing.assert_allclose(np.log(alpha), np.log([0.3**-2, 3**-2]), atol=np.log(2))


@pytest.mark.parametrize("bands", [TALL_BANDS, WIDE_BANDS])
def test_results_do_not_depend_on_units_blocks_or_volume_order(bands):
    x, y, _ = simulate_problem(bands, 100, np.ones((3, 530)))
    x, y, folds = x[:100], y[:100], np.arange(100) % 4
    ridge = BandedRidge(x, bands, folds, y[:, :50])
    weights, validation = ridge.fit(y)
    np.testing.assert_allclose(ridge.fit(y[:, 500:])[0], weights[:, 500:], atol=1e-3)
    expected_r = compute_column_correlations(validation.held_out, y)
    np.testing.assert_allclose(validation.r, expected_r, atol=1e-4)
    order, units = np.argsort(folds, kind="stable"), np.repeat([1e-15, 1, 1e20], bands)
    scaled_y = y[order] * 1e-12
    scaled = BandedRidge(x[order] * units, bands, folds[order], scaled_y[:, :50]).fit(scaled_y)
    np.testing.assert_allclose(scaled[0] * units[:, None] * 1e12, weights, atol=1e-2)
    np.testing.assert_allclose(scaled[1].held_out * 1e12, validation.held_out[order], atol=1e-2)


@pytest.mark.parametrize("bands", [TALL_BANDS, WIDE_BANDS])
def test_zero_bands_and_zero_voxels_get_zero_weights(bands):
    x, y, _ = simulate_problem(bands, 100, np.ones((3, 5)))
    x[:, -bands[2] :], y[:, 0] = 0, 0
    model = BandedVoxelRidge(bands, KFold(3, shuffle=True, random_state=0)).fit(x[:100], y[:100])
    predicted = model.predict(x)
    np.testing.assert_allclose(predicted, x @ model.coef_.T, atol=1e-4)
    assert not model.coef_[0].any() and not model.coef_[:, -bands[2] :].any()
    assert model.cv_r_[0] == 0 and (model.cv_r_[1:] > 0.1).all()
    assert np.isfinite(model.alpha_).all() and not model.band_weights_[2].any()


@pytest.mark.parametrize("volume_count", [60, 300])
def test_noise_free_responses_with_duplicated_bands_are_reproduced(volume_count):
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(volume_count + 50, 5)), 24)
    y = x @ rng.normal(size=(120, 6))
    model = BandedVoxelRidge([20] * 6).fit(x[:volume_count], y[:volume_count])
    assert (model.predict(x) - y).std() < 0.02 * y.std()


def test_an_outlying_volume_does_not_make_the_fit_overshoot():
    x = np.random.default_rng(0).normal(size=(150, 1))
    x[0] = 1e4
    predicted = BandedVoxelRidge().fit(x, 2 * x).predict(x)
    assert (predicted / (2 * x)).max() < 1.2


def test_pooling_uses_other_subjects_only_where_they_help():
    x, y, signals = simulate_problem(TALL_BANDS, 200, np.full((3, 200), 0.3))
    others = signals.sum(0) + np.random.default_rng(1).normal(size=y.shape) / 4
    others[:, 100:] = others[:, :100]  # These voxels have unrelated tuning in the other subjects.
    folds = build_folds(200)
    (weights, subject), (other_weights, pooled) = (
        BandedRidge(x[:200], TALL_BANDS, folds, data[:200]).fit(data[:200]) for data in (y, others)
    )
    arrays = subject.held_out, pooled.held_out, y[:200]
    coefficients, held_out = PoolMixer(folds, *arrays).fit(*arrays)
    cv_r = compute_column_correlations(held_out, y[:200])
    subject_r, pooled_r, mixed_r = (
        compute_column_correlations(x[200:] @ w, y[200:]).reshape(2, 100).mean(1)
        for w in (
            weights,
            other_weights,
            coefficients[0] * weights + coefficients[1] * other_weights,
        )
    )
    assert pooled_r[0] > subject_r[0] + 0.08
    np.testing.assert_allclose(mixed_r, [pooled_r[0], subject_r[1]], atol=0.015)
    assert cv_r.mean() == pytest.approx(mixed_r.mean(), abs=0.04)


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        ([3, 3], "sum to 6 columns, but the design has 5"),
        ([5, 0], "positive integer"),
        ([2.5, 2.5], "positive integer"),
        ([], "positive integer"),
        (5, "positive integer"),
    ],
)
def test_invalid_bands_are_rejected(bands, message):
    with pytest.raises(InputError, match=message):
        BandedVoxelRidge(bands).fit(np.eye(20, 5), np.ones((20, 2)))


def test_invalid_data_are_rejected():
    x, y, folds = np.eye(20, 5), np.ones((20, 2)), build_folds(20)
    for design, fold_indices, sample, message in [
        (0 * x, folds, y, "do not vary"),
        (x * [1, 1, 1, np.nan, 1], folds, y, "Band 1 of the design contains NaN"),
        (x, 0 * folds, y, "1 fold"),
        (x, folds[1:], y[1:], "folds has 19 volumes, but the design has 20 rows"),
        (x, folds, y[1:], "Expected 20 volumes"),
        (x, folds, y * np.nan, "responses contain NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            BandedRidge(design, [2, 3], fold_indices, sample)


def test_estimator_passes_scikit_learn_checks():
    check_estimator(BandedVoxelRidge(), on_skip=None)
