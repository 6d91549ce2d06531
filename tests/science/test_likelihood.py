"""Likelihood maps, against dense Gaussian densities and against planted windows."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.linalg import block_diag, toeplitz
from scipy.special import expit, logsumexp

from cinevox_science.analyses.map_tables import build_group_map_table, build_map_table
from cinevox_science.encoding.fitting import TrainingData
from cinevox_science.encoding.hemodynamics import FeatureScores
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.geometry.regions import Region
from cinevox_science.maps.likelihood import estimation, segment
from cinevox_science.maps.likelihood.bands import assign_bands
from cinevox_science.maps.likelihood.hypotheses import Hypothesis, UnitGroup
from cinevox_science.maps.likelihood.kernels import PEAKS, NoiseProcess
from cinevox_science.maps.likelihood.source import SegmentSource
from cinevox_science.maps.memory import UnitMemory
from cinevox_science.progress import ignore_progress
from cinevox_science.timing.runs import Event, Run
from tests.support import planted
from tests.support.simulation import STEP_SECONDS, compute_hrf, sample_stimulus

VOXEL_COUNT = 24
# Name -> (window, HRF shape, peak, noise deviation, noise kind).
REGIONS = {
    "none": (0, "canonical", 5, 0.5, "ar1"),
    "none, slow vessels": (0, "canonical", 6, 1, "ar1"),
    "5 s": (5, "canonical", 5, 0.5, "ar1"),
    "5 s, noisy": (5, "canonical", 5, 1.5, "slow plus white"),
    "5 s, another HRF": (5, "glover", 4, 1, "white"),
    "10 s": (10, "canonical", 5, 1, "ar1"),
}


@pytest.mark.parametrize(("rate", "tr"), [(1, 2.0), (4, 1.3)])
@pytest.mark.parametrize(("is_truncated", "tolerance"), [(True, 0.3), (False, 0.01)])
def test_log_likelihoods_match_dense_gaussian(monkeypatch, rate, tr, is_truncated, tolerance):
    """The runs show excerpts of two videos with gaps, and one run has a repeat."""
    rng, volume_count = np.random.default_rng(0), int(130 / tr)
    values = {name: rng.normal(size=(100 * rate, 30)).cumsum(0) % 3 for name in "ab"}
    events = [
        (Event("a", 7.5, 0, 60), Event("b", 75, 60, 40)),
        (Event("b", 3, 0, 60), Event("a", 70, 60, 40)),
    ]
    runs = [Run(str(i), tr, volume_count, events[i % 2]) for i in range(3)]
    groups = TrainingData(runs, rng.normal(size=(3, volume_count, 4))).repeat_groups
    if not is_truncated:
        monkeypatch.setattr("cinevox_science.maps.likelihood.source._MAX_FREQUENCY_HZ", rate)
    source = SegmentSource("x", FeatureSet(values, rate), [g.repeat_group for g in groups])
    monkeypatch.setattr(segment, "NOISE_PROCESSES", [NoiseProcess(0.3, 4)])
    monkeypatch.setattr(segment, "_MAX_DIMENSION_COUNT", 50)
    model = segment.Segment(groups, {"x": source}, source.compute_grams(None, ignore_progress))

    rows = np.vstack([*values.values()])
    scores = {name: (x - rows.mean(0)) / rows.std(0) for name, x in values.items()}
    space, grid = (
        FeatureScores(scores, np.zeros((1, 30)), 0.5 / rate, rate),
        np.arange(0, 140, STEP_SECONDS),
    )
    designs, noise_blocks = {peak: [] for peak in PEAKS}, []
    for group in (group.repeat_group for group in groups):
        stimulus = sample_stimulus(space, group.events, grid + STEP_SECONDS / 2)
        lags = np.round(np.subtract.outer(group.times, grid) / STEP_SECONDS).astype(int)
        for peak in PEAKS:
            designs[peak].append(np.pad(compute_hrf(peak), 1).take(lags, mode="clip") @ stimulus)
        correlation = toeplitz(np.exp(-tr * np.arange(len(group.times)) / 4))
        noise_blocks.append(
            (0.3 * np.eye(len(correlation)) + 0.7 * correlation) / len(group.repeats)
        )
    designs = {peak: model.axes.T @ np.vstack(blocks) for peak, blocks in designs.items()}
    noise = model.axes.T @ block_diag(*noise_blocks) @ model.axes
    responses = designs[4] @ rng.normal(size=(30, 8)) / 3.5
    # Projected noise does not depend on the arbitrary signs of the axes.
    responses += model.axes.T @ rng.normal(size=(len(model.axes), 8))
    expected = []
    for design in designs.values():
        signal = design @ design.T
        signal /= np.trace(np.linalg.solve(noise, signal)) / 50
        covariances = np.geomspace(0.018, 560, 300)[:, None, None] * signal + noise
        squares = np.einsum("tv,stv->sv", responses, np.linalg.solve(covariances, responses))
        expected.append(
            logsumexp(-np.linalg.slogdet(covariances)[1][:, None] / 2 - 25 * np.log(squares), 0)
        )
    hypotheses = [Hypothesis((UnitGroup("x"),), 0, 1)]
    (actual,) = model.compute_log_likelihoods(hypotheses, responses, ignore_progress)
    assert np.ptp(expected, axis=0).max() > 5
    np.testing.assert_allclose(
        actual - actual.mean(0), expected - np.mean(expected, 0), atol=tolerance
    )


@pytest.fixture(scope="module")
def network():
    """Eq. 1 on shots of 2 to 6 s, with gates that depend on the input as trained ones do."""
    rng, unit_count = np.random.default_rng(1), 1500
    shot_indices = np.cumsum(rng.random((4, 1500)) < 0.05).reshape(4, -1)
    latents = rng.normal(size=(shot_indices.max() + 1, 40)).astype(np.float32)[shot_indices]
    inputs = np.maximum(latents @ rng.normal(size=(40, unit_count)).astype(np.float32), 0)
    logits = latents @ rng.normal(0, 0.25, (40, unit_count)) + np.linspace(-3.5, 3, unit_count)
    gates, states = expit(logits).astype(np.float32), np.zeros_like(inputs)
    for index in range(1500):
        states[:, index] = states[:, index - 1] + gates[:, index] * (
            inputs[:, index] - states[:, index - 1]
        )
    cnn, recurrent = (x.reshape(4, 300, 5, -1).mean(2) for x in (inputs, states))
    accumulation = planted.compute_accumulation(gates[0], 200)
    memory = UnitMemory({"layer": accumulation}, {"layer": np.ones((1, unit_count))})
    arguments = {"layer": cnn}, {"layer": recurrent}, assign_bands(memory, ["layer"])
    return SimpleNamespace(
        pool=planted.UnitPool(
            cnn, recurrent, planted.compute_windows(accumulation), np.ones(unit_count)
        ),
        compute_likelihoods=lambda responses: planted.compute_window_likelihoods(
            *arguments, responses
        ),
    )


@pytest.fixture(scope="module")
def experiment(network):
    """The voxels of `REGIONS`, and then voxels that are half 1 s and half 16 s."""
    rng, responses, windows = np.random.default_rng(2), [], []
    for window, shape, peak, noise_std, kind in REGIONS.values():
        drives, true_windows, _ = network.pool.draw_drives(rng, VOXEL_COUNT, window)
        responses.append(
            planted.add_noise(planted.convolve_rows(drives, shape, peak), noise_std, rng, kind)
        )
        windows.append(true_windows)
    (short, a, _), (long, b, _) = (network.pool.draw_drives(rng, VOXEL_COUNT, w) for w in (1, 16))
    responses = np.concatenate(
        [*responses, planted.add_noise(planted.convolve_rows(short + long), 0.5, rng)], 2
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "_MAX_DIMENSION_COUNT", 120)  # A tenth of the CPU time.
        likelihoods = network.compute_likelihoods(responses)
    regions = [
        Region(name, np.arange(VOXEL_COUNT) + i * VOXEL_COUNT) for i, name in enumerate(REGIONS)
    ]
    quantiles, peaks, _ = likelihoods.estimate_voxels()
    windows = np.hstack([*windows, np.sqrt(a * b)])
    return SimpleNamespace(**locals())


def test_planted_windows_are_recovered(experiment):
    actual, expected = (
        np.median(x.reshape(-1, VOXEL_COUNT), 1)
        for x in (experiment.quantiles[0], experiment.windows)
    )
    assert np.all((np.abs(np.log2(actual / expected)) < 1) | (np.abs(actual - expected) < 1))
    _, low, high = experiment.quantiles
    assert np.mean((low <= experiment.windows + 1e-6) & (experiment.windows <= high)) > 0.85
    peaks = np.median(experiment.peaks.reshape(-1, VOXEL_COUNT), 1)[:-1]
    np.testing.assert_allclose(peaks, [region[2] for region in REGIONS.values()], atol=0.5)


def test_short_runs_give_wide_intervals(network, experiment):
    _, low, high = network.compute_likelihoods(experiment.responses[:1, :20]).estimate_voxels()[0]
    voxels = experiment.regions[2].voxel_indices
    assert np.median((high / low)[voxels]) > 20
    assert np.median((experiment.quantiles[2] / experiment.quantiles[1])[voxels]) < 5
    assert np.mean((low <= experiment.windows + 1e-6) & (experiment.windows <= high)) > 0.8


def test_segments_add_their_log_likelihoods(network, experiment, monkeypatch):
    """Two voxels are equal in the second run, so only the first run tells them apart."""
    monkeypatch.setattr(estimation, "_MAX_SEGMENT_SECONDS", 60)
    responses = experiment.responses[:2, :30, :2].copy()
    first = network.compute_likelihoods(responses[:1]).log_likelihoods
    responses[1, :, 1] = responses[1, :, 0]
    both = network.compute_likelihoods(responses).log_likelihoods
    assert np.ptp(first[:, 0] - first[:, 1]) > 1
    np.testing.assert_allclose(both[:, 0] - both[:, 1], first[:, 0] - first[:, 1], atol=1e-2)


def test_regions_differ_only_by_their_windows(experiment):
    values = experiment.quantiles[0]
    rows, contrasts = build_map_table(
        "trw", values, values, experiment.regions, likelihoods=experiment.likelihoods
    )
    for row, region in zip(rows, experiment.regions, strict=True):
        expected = experiment.windows[region.voxel_indices].mean()
        assert row["low"] - 1e-6 <= expected <= row["high"], row
    for row in contrasts:
        assert (row["p"] < 0.05) == (REGIONS[row["a"]][0] != REGIONS[row["b"]][0]), row


def test_region_interval_includes_linear_memory_that_imitates_a_later_hrf(network):
    rng = np.random.default_rng(3)
    signal = planted.convolve_rows(network.pool.draw_drives(rng, 30, 0)[0][:1], tau=2)
    likelihoods = network.compute_likelihoods(planted.add_noise(signal, 0.5, rng)[:, :100])
    (estimate,) = likelihoods.estimate_regions([np.arange(30)])
    _, low, high = likelihoods.convert_values(estimate.compute_quantiles())
    assert low <= 5.99 <= high


def test_duplicated_voxels_add_no_certainty(experiment):
    voxel = np.array([3 * VOXEL_COUNT])
    single, duplicated = experiment.likelihoods.estimate_regions([voxel, voxel.repeat(500)])
    assert (duplicated.mean, duplicated.std) == pytest.approx((single.mean, single.std), rel=1e-3)


def test_group_contrasts_use_each_subjects_own_voxels(experiment):
    """Each of three subjects has every third voxel."""
    source, indices = experiment.likelihoods, np.arange(len(experiment.windows))
    subjects = [
        replace(
            source,
            log_likelihoods=source.log_likelihoods[:, i::3],
            coordinates=source.coordinates[:, i::3],
        )
        for i in range(3)
    ]
    columns = np.array([np.where(indices % 3 == i, indices // 3, np.nan) for i in range(3)])
    rows, contrasts = build_group_map_table(subjects, columns, experiment.regions[2:], 8)
    assert [row["mean"] for row in rows] == pytest.approx([5, 5, 5, 8], rel=0.25)
    assert [row["p"] < 0.05 for row in contrasts] == [row["b"] == "10 s" for row in contrasts]
