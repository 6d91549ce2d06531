from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics
from cinevox_science.geometry.regions import Region
from cinevox_science.statistics.ceiling import compute_ceiling_interval
from cinevox_science.statistics.comparison import compare_correlations
from cinevox_science.statistics.correlation import correlate_columns
from cinevox_science.statistics.evaluation import score_predictions
from cinevox_science.statistics.inference import (
    compute_q_values,
    compute_t_test,
    compute_welch_p_value,
)
from cinevox_science.statistics.permutation import BlockPermutation
from cinevox_science.statistics.phase import (
    BAND_SIZE,
    compute_phase_p_values,
    evaluate_cumulant_function,
)
from cinevox_science.timing.runs import Event, Run
from tests.support.null import NOISE_KINDS, evaluate_noise
from tests.support.simulation import compute_column_correlations, generate_ar1_noise, simulate_bold


def evaluate_random_model(
    simulate_responses, voxel_count, video_count=5, repeat_count=1, **options
):
    """Score a random model on the runs that `simulate_responses` generates from its signal."""
    rng = np.random.default_rng(0)
    scores = {str(video): generate_ar1_noise(rng, (480, 20), 0.7) for video in range(video_count)}
    weights = rng.normal(size=(20, voxel_count)).astype(np.float32)
    runs, recordings = [], []
    for video, rows in scores.items():
        signal = simulate_bold(rows, np.arange(240) * 2.0) @ weights
        signal /= signal.std(0)
        for _ in range(repeat_count):
            runs.append(Run("run", 2.0, 240, (Event(video, 0, 0, 480),)))
            recordings.append(simulate_responses(signal, rng).astype(np.float32))
    space = FeatureScores(scores, np.zeros((1, 20)))
    return score_predictions(runs, recordings, [space], Hemodynamics(), weights, **options).arrays


def build_regions(region_count, voxels_per_region):
    return [
        Region(str(index), np.arange(voxels_per_region) + voxels_per_region * index)
        for index in range(region_count)
    ]


@pytest.mark.parametrize("noise_kind", NOISE_KINDS)
@pytest.mark.parametrize(
    "condition",
    [
        {"volume_count": 75, "tr": 1.3},
        {"volume_count": 600, "tr": 0.8},
        {"volume_count": 75, "tr": 1.3, "confound_count": 12},
        {"volume_count": 75, "tr": 2.0, "video_count": 2, "repeat_count": 2, "confound_count": 6},
    ],
    ids=["short", "long", "confounds", "runs-and-repeats"],
)
def test_p_is_calibrated_on_autocorrelated_noise(noise_kind, condition):
    arrays = evaluate_noise(0, noise_kind, 10_000, **condition)
    assert 0.04 <= np.mean(arrays["p"] < 0.05) <= 0.06
    assert 0.006 <= np.mean(arrays["p"] < 0.01) <= 0.014
    assert np.mean(arrays["p"] < 0.001) <= 0.0025
    assert not np.any(arrays["q"] < 0.01)


def test_p_is_calibrated_on_a_run_of_several_segments():
    p = evaluate_noise(0, "slow-plus-white", 4000, 1100, 0.8)["p"]
    assert stats.kstest(p, "uniform").pvalue > 0.01


@pytest.mark.parametrize("band_count", [4, 30])
def test_phase_p_matches_the_convolution_of_the_bands_distributions(band_count):
    """The cosine between random directions in four dimensions is semicircular."""
    assert BAND_SIZE == 4
    amplitudes, masses = np.round(500 * 0.9 ** np.arange(band_count)), np.ones(1)
    for amplitude in amplitudes:
        edges = np.arange(-amplitude - 0.5, amplitude + 1)
        masses = np.convolve(masses, np.diff(stats.semicircular.cdf(edges / amplitude)))
    tail = np.cumsum(masses[::-1])[::-1] - masses / 2
    indices = np.searchsorted(-tail, [-0.9, -0.5, -0.45, -0.05, -0.01, -1e-4, -1e-8])
    cross_spectrum = indices - amplitudes.sum(), np.tile(amplitudes[:, None], len(indices))
    p = compute_phase_p_values([tuple(map(torch.from_numpy, cross_spectrum))])
    np.testing.assert_allclose(p, tail[indices], rtol=0.1)


def test_tabulated_cumulant_function_matches_quadrature():
    """Gauss-Chebyshev quadrature of the second kind integrates over the semicircle."""
    x = np.array([0, *np.geomspace(1e-5, 1e4, 50)])
    cosines, weights = special.roots_chebyu(4000)
    weights = weights / weights.sum() * np.exp(np.outer(x, cosines - 1))
    totals = weights.sum(1)
    means = weights @ cosines / totals
    variances = (weights * (cosines - means[:, None]) ** 2).sum(1) / totals
    actual = evaluate_cumulant_function(torch.from_numpy(x))
    np.testing.assert_allclose(actual[0], np.log(totals) + x, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(actual[1], means, rtol=1e-6, atol=1e-10)
    np.testing.assert_allclose(actual[2], variances, rtol=2e-3)


def test_one_true_voxel_is_significant_among_all_grayordinates():
    def simulate_responses(signal, rng):
        return signal + np.array([0, 2]) * generate_ar1_noise(rng, signal.shape, 0.4)

    p = evaluate_random_model(simulate_responses, 2, video_count=2)["p"]
    assert np.all((p > 0) & (p < 0.01 / 91_282))


def test_extra_block_draws_make_sparse_true_voxels_significant():
    def simulate_responses(signal, rng):
        return signal * (np.arange(1000) < 3) + generate_ar1_noise(rng, signal.shape, 0.4)

    arrays = evaluate_random_model(simulate_responses, 1000, 2, null_method="block")
    assert np.all(arrays["q"][:3] < 0.01)
    assert not np.any(arrays["q"][3:] < 0.01)


@pytest.mark.parametrize("noise_kind", NOISE_KINDS)
@pytest.mark.parametrize("repeat_count", [2, 5])
def test_silent_voxels_have_a_ceiling_of_zero(noise_kind, repeat_count):
    arrays = evaluate_noise(0, noise_kind, 4000, 100, 2.0, repeat_count=repeat_count)
    assert np.mean(arrays["ceiling"] > 0) == pytest.approx(0.05, abs=0.012)
    assert arrays["ceiling"].mean() < 0.04


def test_p_matches_enumeration_of_all_block_orders():
    rng = np.random.default_rng(0)
    predicted = rng.normal(size=(75, 6))
    measured = 0.1 * predicted + rng.normal(size=(75, 6))
    permutation = BlockPermutation([43, 32], [1.0, 1.0])
    assert (permutation.block_seconds, permutation.permutation_count) == (10, 144)

    def iter_correlations(start, block_count, stop):
        for order in permutations(range(block_count)):
            indices = [start + 10 * block + offset for block in order for offset in range(10)]
            indices += range(start + 10 * block_count, stop)
            yield compute_column_correlations(predicted[start:stop], measured[indices])

    sums = np.sum(list(product(iter_correlations(0, 4, 43), iter_correlations(43, 3, 75))), 1)
    p = permutation.count_exceedances(predicted, measured, 30_000, 0) / 30_000
    np.testing.assert_allclose(p, (sums >= sums[0] - 1e-9).mean(0), atol=0.01)


def test_permutation_count_includes_every_run():
    assert BlockPermutation([40] * 12, [1.0] * 12).permutation_count == 2**12
    assert BlockPermutation([15] * 9 + [140], [1.0] * 10).permutation_count == 5040
    assert 1e300 < BlockPermutation([10_000], [1.0]).permutation_count < np.inf


@pytest.mark.parametrize("ceiling", [0.9, 0.6])
@pytest.mark.parametrize("repeat_count", [2, 10])
def test_ceiling_is_recovered_and_interval_covers_perfect_model(ceiling, repeat_count):
    def simulate_responses(signal, rng):
        return signal + np.sqrt(repeat_count * (1 / ceiling**2 - 1)) * rng.normal(size=signal.shape)

    arrays = evaluate_random_model(simulate_responses, 500, 3, repeat_count)
    assert arrays["ceiling"].mean() == pytest.approx(ceiling, abs=0.03)
    low, high = np.median(arrays["ceiling_low"]), np.median(arrays["ceiling_high"])
    assert np.mean((low < arrays["r"]) & (arrays["r"] < high)) > 0.88
    # The interval includes the sampling variance of the signal. Here the signal's variance is
    # fixed, which multiplies the variance of r by 1 − ceiling² / 2.
    expected_width = 2 * 1.96 * arrays["r"].std() / np.sqrt(1 - ceiling**2 / 2)
    assert high - low == pytest.approx(expected_width, rel=0.15)


@pytest.mark.parametrize("ceiling", [0.2, 0.605, 0.9])
@pytest.mark.parametrize("volume_counts", [[60], [40, 120, 80]], ids=["one-run", "three-runs"])
def test_ceiling_interval_has_nominal_coverage_in_both_tails(ceiling, volume_counts):
    rng, run_z = np.random.default_rng(1), []
    for volume_count in volume_counts:
        signal, noise = rng.normal(size=(2, volume_count, 10_000))
        measured = ceiling * signal + np.sqrt(1 - ceiling**2) * noise
        run_z.append(np.arctanh(stats.pearsonr(signal, measured).statistic))
    r = np.tanh(np.mean(run_z, 0))
    low, high = compute_ceiling_interval(np.array([ceiling]), volume_counts)
    # Each bound is a quantile of 1,000 simulations, so its tail has a standard error of 0.005.
    assert [np.mean(r < low), np.mean(r > high)] == pytest.approx([0.025, 0.025], abs=0.0125)


@pytest.mark.parametrize("subject_count", [1, 6])
def test_region_tests_of_equal_models_reject_at_nominal_rate(subject_count):
    """Signal, noise and model error are spatially correlated, as in neighboring voxels."""
    rng, regions = np.random.default_rng(0), build_regions(2, 15)
    video_count = 6 if subject_count == 1 else 2
    subjects = np.repeat(np.arange(subject_count), video_count).astype(str).tolist()

    def generate_series():
        region_series = rng.normal(size=(40, len(subjects), 2)).repeat(15, 2)
        return (region_series + 0.5 * rng.normal(size=region_series.shape)).reshape(40, -1)

    p = []
    for _ in range(1000):
        signal = generate_series()
        measured = signal + generate_series()
        r_a, r_b = (
            correlate_columns(signal + generate_series(), measured).reshape(-1, 30) for _ in "ab"
        )
        result = compare_correlations(r_a, r_b, subjects, regions)
        p.append([result.regions[0]["p"], result.contrasts[0]["p"], result.regions[0]["p_voxels"]])
    region_rate, contrast_rate, voxel_rate = np.mean(np.array(p) < 0.05, 0)
    low, high = np.array(stats.binom.interval(0.99, 1000, 0.05)) / 1000
    assert low <= region_rate <= high
    assert low <= contrast_rate <= high
    assert voxel_rate > 0.3


@given(st.integers(0, 2**16), st.integers(4, 30))
def test_t_tests_and_q_values_match_references_with_nan(seed, sample_count):
    rng = np.random.default_rng(seed)
    values = rng.normal(0.5, 1, (sample_count, 12))
    values[2:][rng.random((sample_count - 2, 12)) < 0.3] = np.nan
    expected, test = stats.ttest_1samp(values, 0, nan_policy="omit"), compute_t_test(values)
    np.testing.assert_allclose([test.t, test.p], [expected.statistic, expected.pvalue])
    samples = values[:, 0], 3 * values[:, 1]
    expected = stats.ttest_ind(*samples, equal_var=False, nan_policy="omit")
    assert compute_welch_p_value(*samples) == pytest.approx(expected.pvalue)
    expected_q = [
        min(cutoff * 12 / (test.p <= cutoff).sum() for cutoff in test.p if cutoff >= p)
        for p in test.p
    ]
    np.testing.assert_allclose(compute_q_values(np.append(test.p, np.nan)), [*expected_q, np.nan])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("sample", [[], [1], [np.nan, 1], [0.1] * 3])
def test_welch_p_value_is_nan_without_variance_estimate(sample):
    assert np.isnan(compute_welch_p_value(np.array(sample, float), np.full(7, 0.7)))
