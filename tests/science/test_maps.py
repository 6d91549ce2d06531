import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.signal import welch
from scipy.special import expit, logit

from cinevox_science import arrays
from cinevox_science.encoding.reduction import Basis, LayerStatistics
from cinevox_science.maps import memory
from cinevox_science.maps.gate_statistics import GateStatistics
from cinevox_science.maps.memory import UnitMemory, compute_receptive_window, map_voxels

ALL_UNITS = slice(None)


def compute_gate_statistics(videos, lag_count):
    """Compute the statistics of gates with shape (frame_count, unit_count) per video."""
    statistics = GateStatistics(videos[0].shape[1], lag_count)
    for gates in videos:
        statistics.add_video(torch.tensor(logit(gates), dtype=torch.float32))
    return statistics


def compute_expected_accumulation(videos, lag_count):
    """Eq. 9: θ_τ(t) = G(t − τ) ∏ Q(t − k), summed over τ < n at the times with n past frames."""
    sums, counts = np.zeros((lag_count, videos[0].shape[1])), np.zeros((lag_count, 1))
    for gates in videos:
        for frame_index in range(len(gates)):
            past_gates = gates[frame_index::-1][:lag_count]
            retention = np.cumprod(np.vstack([np.ones_like(past_gates[0]), 1 - past_gates[:-1]]), 0)
            sums[: len(past_gates)] += np.cumsum(past_gates * retention, 0)
            counts[: len(past_gates)] += 1
    return sums / counts


@given(st.integers(0, 2**16), st.integers(1, 320), st.lists(st.integers(1, 900), max_size=2))
@example(0, 300, [1500, 683])
@example(0, 1, [385])
def test_accumulation_matches_equation_9(seed, lag_count, extra_frame_counts):
    rng = np.random.default_rng(seed)
    frame_counts = lag_count + seed % 400, *extra_frame_counts
    means, stds = [-7, -5, -2, 0, 3, -40], [1, 2, 3, 1, 5, 30]
    videos = [expit(rng.normal(means, stds, (size, 6))) for size in frame_counts]
    accumulation = compute_gate_statistics(videos, lag_count).compute_accumulation(ALL_UNITS)
    np.testing.assert_allclose(
        accumulation, compute_expected_accumulation(videos, lag_count), atol=3e-5
    )


def test_bfloat16_accumulation_matches_equation_9():
    """With 1,100 units, the last block and its last tile are incomplete."""
    logits = (3 * torch.randn(450, 1100, generator=torch.Generator().manual_seed(0)) - 4).bfloat16()
    statistics = GateStatistics(1100, 40, dtype=torch.bfloat16)
    statistics.add_video(logits.float())
    expected = compute_expected_accumulation([logits.double().sigmoid().numpy()], 40)
    np.testing.assert_allclose(statistics.compute_accumulation(ALL_UNITS), expected, atol=3e-5)


def test_saturated_gates_have_finite_accumulation():
    gates = np.stack([np.zeros(600), np.ones(600), np.arange(600) % 50 == 0], 1)
    statistics = compute_gate_statistics([gates], 100)
    window_seconds, censored_mask = compute_receptive_window(
        statistics.compute_accumulation(ALL_UNITS)
    )
    assert np.isfinite(statistics.compute_accumulation(ALL_UNITS)).all()
    assert window_seconds == pytest.approx([20, 0.2, 9.6])
    assert censored_mask.tolist() == [True, False, False]
    assert np.isnan(statistics.compute_exponent(ALL_UNITS)).tolist() == [True, True, False]


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 1.5, 2])
def test_power_law_exponent_is_recovered(exponent):
    white_spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=(9600, 200)), axis=0)
    spectrum = white_spectrum * np.maximum(np.arange(len(white_spectrum)), 1)[:, None] ** (
        -exponent / 2
    )
    noise = np.fft.irfft(spectrum, axis=0)[:2400]
    gates = 0.5 + 0.4 * noise / np.abs(noise).max(0)
    estimated_exponents = compute_gate_statistics([gates], 10).compute_exponent(ALL_UNITS)
    assert estimated_exponents.mean() == pytest.approx(exponent, abs=0.1)
    frequencies, power = welch(gates, 5, "hann", 256, axis=0)
    band_mask = (frequencies >= 0.02) & (frequencies <= 1)
    slopes = np.polyfit(np.log(frequencies[band_mask]), np.log(power[band_mask]), 1)[0]
    np.testing.assert_allclose(estimated_exponents, -slopes, atol=1e-3)


@given(
    seed=st.integers(0, 2**16),
    unit_counts=st.lists(st.integers(1, 900), min_size=1, max_size=4),
    delay_count=st.integers(1, 3),
    is_scaled=st.booleans(),
)
def test_streamed_maps_match_dense_beta(seed, unit_counts, delay_count, is_scaled):
    rng = np.random.default_rng(seed)
    # Small integers and square layer sizes keep β exact, including ties at the threshold.
    unit_counts = [math.isqrt(count) ** 2 for count in unit_counts]
    components = rng.integers(-9, 10, (5, sum(unit_counts))).astype(np.float32)
    components[:, 0] = 9
    weights = rng.integers(1, 10, (delay_count * 5, 30)).astype(np.float32)
    voxel_mask = (rng.random(30) < 0.7) | (np.arange(30) == 0)
    accumulation = np.sort(rng.random((8, sum(unit_counts))) ** 0.2, 0).astype(np.float32)
    exponents = np.where(
        rng.random((1, sum(unit_counts))) < 0.2, np.nan, rng.random(sum(unit_counts))
    )
    names, layer_starts = list(map(str, range(len(unit_counts)))), np.cumsum(unit_counts)[:-1]
    basis = Basis(
        tuple(LayerStatistics(*layer, 1, 1, 1) for layer in zip(names, unit_counts, strict=True)),
        None,
        components,
    )
    unit_memory = UnitMemory(
        *(
            dict(zip(names, np.hsplit(values, layer_starts), strict=True))
            for values in (accumulation, exponents)
        )
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "BLOCK_ELEMENT_COUNT", 1)
        patch.setattr(memory, "_VOXEL_BATCH_SIZE", 16)
        levels = {name: int(name) + 1 for name in names}
        maps = map_voxels(
            basis, weights, voxel_mask, levels, unit_memory, scale_by_unit_count=is_scaled
        )

    beta = np.abs(components.T @ weights.reshape(delay_count, 5, 30).sum(0))[:, voxel_mask]
    beta *= np.repeat(np.sqrt(unit_counts), unit_counts)[:, None] if is_scaled else 1
    beta *= beta > beta.max(0) / 2
    expected_level = (
        np.repeat(np.arange(len(unit_counts)) + 1, unit_counts) @ (beta > 0) / (beta > 0).sum(0)
    )
    np.testing.assert_allclose(maps["level"][voxel_mask], expected_level, rtol=1e-6)
    np.testing.assert_allclose(
        maps["accumulation"][:, voxel_mask], accumulation @ beta / beta.sum(0), atol=1e-5
    )
    with np.errstate(invalid="ignore"):
        expected_ple = np.nan_to_num(exponents[0]) @ beta / (~np.isnan(exponents[0]) @ beta)
    np.testing.assert_allclose(maps["ple"][voxel_mask], expected_ple, atol=1e-5)
    assert all(np.isnan(values[..., ~voxel_mask]).all() for values in maps.values())
