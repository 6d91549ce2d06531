from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import fftconvolve

from cinevox_science import InputError, arrays
from cinevox_science.encoding.fitting import TrainingData, fit_voxels
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics
from cinevox_science.statistics.evaluation import score_predictions
from cinevox_science.timing.runs import Event, Run
from tests.support.simulation import (
    STEP_SECONDS,
    compute_column_correlations,
    compute_hrf,
    generate_ar1_noise,
    sample_stimulus,
    simulate_bold,
)

RNG = np.random.default_rng(0)
SCORES = generate_ar1_noise(RNG, (400, 12), 0.6)
WEIGHTS = RNG.normal(size=(12, 600))
SPACE = FeatureScores({"v": SCORES}, np.zeros((1, 12)))


def simulate_run(onset=0.0, noise_std=0.0, seed=0):
    signal = simulate_bold(SCORES, np.arange(275) * 1.5 - onset) @ WEIGHTS
    signal = signal / signal.std(0)
    noise = noise_std * generate_ar1_noise(np.random.default_rng(seed), signal.shape, 0.4)
    return Run("run", 1.5, 275, (Event("v", onset, 0, 400),)), (signal + noise).astype(np.float32)


def simulate_clip_run(*clips):
    """Simulate a run of (onset, start, duration) clips of the video, with baseline between them."""
    events = tuple(Event("v", *clip) for clip in clips)
    grid = np.arange(0, events[-1].end + 12, STEP_SECONDS) + STEP_SECONDS / 2
    stimulus = sample_stimulus(SPACE, events, grid)
    signal = fftconvolve(stimulus, compute_hrf()[:, None], axes=0)[: len(grid)]
    responses = (np.vstack([0 * signal[:1], signal])[::150] @ WEIGHTS).astype(np.float32)
    return Run("run", 1.5, len(responses), events), responses


def fit_models(*recordings):
    return fit_voxels(TrainingData(*zip(*recordings, strict=True)), [SPACE], Hemodynamics())


def compute_weight_correlations(*recordings):
    return compute_column_correlations(fit_models(*recordings).weights, WEIGHTS)


def test_weights_are_recovered_with_drift_and_fractional_onsets():
    drift, recordings = 20 * np.linspace(-1, 1, 275)[:, None] ** 3, []
    for onset in (0.0, 3.0, 4.1):
        run, responses = simulate_run(onset)
        recordings.append((run, (1e4 + 5 * responses + drift).astype(np.float32)))
    assert compute_weight_correlations(*recordings).min() > 0.999


def test_unusable_voxels_are_nan_and_do_not_affect_others(monkeypatch):
    first_recording, (run, responses) = simulate_run(noise_std=1), simulate_run(noise_std=1, seed=1)
    expected = fit_models(first_recording, (run, responses)).weights
    responses[:, 3], responses[:, 599] = 0.1, np.arange(275)
    responses[7, 300], responses[9, 301] = np.nan, np.inf
    monkeypatch.setattr(arrays, "BLOCK_ELEMENT_COUNT", 1)
    models = fit_models(first_recording, (run, responses))
    usable_mask = ~np.isin(np.arange(600), [3, 300, 301, 599])
    for values in (models.alpha, models.cv_r, models.weights[0]):
        assert np.array_equal(np.isnan(values), ~usable_mask)
    np.testing.assert_allclose(models.weights[:, usable_mask], expected[:, usable_mask], atol=1e-4)


def test_fit_rejects_recording_without_usable_voxels():
    run, responses = simulate_run()
    with pytest.raises(InputError, match="All 600 voxels are constant or not finite"):
        fit_models((run, 0 * responses))


def test_weights_are_recovered_from_clips_with_gaps():
    recording = simulate_clip_run((6.3, 300, 90), (110, 0, 120.5), (240.8, 150, 60), (301, 220, 75))
    assert compute_weight_correlations(recording).min() > 0.999


def test_weights_are_recovered_from_video_split_over_runs():
    # Each run is z-scored separately, which scales the two halves slightly differently.
    recordings = simulate_clip_run((4, 0, 210)), simulate_clip_run((9.2, 200, 200))
    assert np.median(compute_weight_correlations(*recordings)) > 0.995


def test_weights_are_recovered_with_stimulus_correlated_motion():
    recordings, rng = [], np.random.default_rng(1)
    for onset in (0.0, 4.1):
        run, responses = simulate_run(onset)
        motion = generate_ar1_noise(rng, (275, 6), 0.8) + responses[:, :6]
        responses += motion @ rng.normal(size=(6, 600)).astype(np.float32)
        confounds = np.c_[motion, motion[:, 0], 0 * motion]
        recordings.append((replace(run, confounds=confounds), responses))
    assert compute_weight_correlations(*recordings).min() > 0.999
    uncorrected = [(replace(run, confounds=None), responses) for run, responses in recordings]
    assert np.median(compute_weight_correlations(*uncorrected)) < 0.8


def test_autocorrelated_confounds_do_not_inflate_false_positive_rate():
    rng = np.random.default_rng(2)
    run = replace(simulate_run()[0], confounds=generate_ar1_noise(rng, (275, 36), 0.95))
    noise, weights = generate_ar1_noise(rng, (275, 4000), 0.3), rng.normal(size=(12, 4000))
    p = score_predictions([run], [noise], [SPACE], Hemodynamics(), weights).arrays["p"]
    assert np.mean(p < 0.05) < 0.08
