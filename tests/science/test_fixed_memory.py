"""`vgg16-memory`, against a plain loop and against planted windows."""

import numpy as np
import pytest

from cinevox_science import extract_features
from cinevox_science.features.extractor import ExtractionCheckpoint
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.maps.fixed_memory import FixedMemory, select_input_units
from cinevox_science.maps.likelihood import segment
from cinevox_science.maps.memory import compute_receptive_window
from tests.support import plain_memory, planted, reference
from tests.support.videos import generate_texture, write_video

VOXEL_COUNT = 16


@pytest.mark.parametrize("sampling", ["mean", "point"])
def test_features_match_the_plain_loop_and_resume(tmp_path, sampling):
    path = write_video(tmp_path / "a.mkv", generate_texture(13), codec="ffv1", pixel_format="bgr0")
    options = {"frame_size": 32, "sampling": sampling, "precision": "float32"}
    features = extract_features(path, "vgg16-memory", **options)
    extractor, media = features.source.extractor, features.source.media["a.mkv"]
    frames = plain_memory.normalize_frames(list(media.sample_frames(5, 32)))
    expected = plain_memory.compute_rows(reference.load_reference_vgg16(), frames, sampling)
    checkpoint = ExtractionCheckpoint()
    next(extractor.iter_chunks(media, checkpoint))
    resumed = list(extractor.iter_chunks(media, checkpoint))
    for layer, rows in expected.items():
        np.testing.assert_allclose(features.values["a.mkv"][layer], rows, atol=1e-3)
        np.testing.assert_allclose([r[layer].flatten() for r in resumed], rows[1:], atol=1e-3)
        copies = features.baseline[layer].reshape(6, -1)
        np.testing.assert_array_equal(copies, copies[[0] * 6])


def test_unit_windows_follow_the_definition_for_trained_gates():
    gates = np.tile(np.repeat(plain_memory.GATES, 2), (300, 1))
    expected = planted.compute_accumulation(gates, 300)
    actual = FixedMemory(60).build_unit_memory({"layer": 12}).accumulation["layer"]
    np.testing.assert_allclose(np.hstack([actual[:, :5], actual[:, 5:]]), expected, atol=1e-6)
    assert compute_receptive_window(actual[:, :])[0][::2].tolist() == [0.2, 3, 6, 12, 24, 48]


def test_input_units_are_the_first_copy():
    rows = np.arange(36.0).reshape(3, 12)
    inputs = select_input_units(FeatureSet({"a": rows}))
    assert inputs.unit_counts == {"features": 2}
    np.testing.assert_array_equal(inputs.values["a"]["features"][1:, :], rows[1:, :2])


def test_windows_of_low_rank_features_do_not_depend_on_rounding(monkeypatch):
    """Units are standardized, so a factor changes only the rounding errors."""
    monkeypatch.setattr(segment, "_MAX_DIMENSION_COUNT", 40)
    monkeypatch.setattr(segment, "NOISE_PROCESSES", segment.NOISE_PROCESSES[1:2])
    rng = np.random.default_rng(1)
    units = rng.normal(size=(1, 150, 5)).astype(np.float32).repeat(2, 1)
    signal = planted.convolve_rows(units @ rng.normal(size=(5, VOXEL_COUNT)), tau=5)
    responses = planted.add_noise(signal / signal.std(), 0.5, rng)
    expected, actual = (
        plain_memory.compute_window_likelihoods(factor * units, responses).estimate_voxels()[0]
        for factor in (1, 1.1)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.03)


def test_intervals_cover_planted_windows_and_slow_vessels(monkeypatch):
    monkeypatch.setattr(segment, "_MAX_DIMENSION_COUNT", 100)
    monkeypatch.setattr(segment, "NOISE_PROCESSES", segment.NOISE_PROCESSES[1:2])
    rng = np.random.default_rng(0)
    shot_indices = np.cumsum(rng.random((3, 300)) < 0.3).reshape(3, -1)
    units = rng.normal(size=(shot_indices.max() + 1, 30)).astype(np.float32)[shot_indices]

    def simulate_signal(tau, peak=5):
        drives = units @ rng.normal(size=(30, VOXEL_COUNT)).astype(np.float32)
        signal = planted.convolve_rows(drives, peak=peak, tau=tau)
        return signal / signal.std((0, 1))

    # No memory, also with slow vessels; three windows; and a mixture of 0.2 s and 48 s.
    signals = [simulate_signal(*arguments) for arguments in ((0,), (0, 6), (2,), (5,), (12,))]
    signals.append(simulate_signal(0) + simulate_signal(16))
    expected = np.array([0.2, 0.2, 6, 15, 36, 3.1])
    responses = planted.add_noise(np.concatenate(signals, 2), 0.5, rng)
    likelihoods = plain_memory.compute_window_likelihoods(units, responses)
    windows, low, high = likelihoods.estimate_voxels()[0].reshape(3, -1, VOXEL_COUNT)
    assert np.mean((low - 1e-6 <= expected[:, None]) & (expected[:, None] <= high)) > 0.9
    medians = np.median(windows, 1)
    assert medians[0] < 1.5 < medians[2] < medians[3]
    assert medians[2] > 2.5
    np.testing.assert_allclose(medians[3:5], expected[3:5], rtol=1 / 3)

    estimates = likelihoods.estimate_regions(np.arange(responses.shape[2]).reshape(-1, VOXEL_COUNT))
    for estimate, window in zip(estimates, expected, strict=True):
        _, low, high = likelihoods.convert_values(estimate.compute_quantiles())
        assert low - 1e-6 <= window <= high
    assert estimates[0].compute_p_value(estimates[1]) > 0.05
    assert estimates[0].compute_p_value(estimates[4]) < 0.05
