"""`cv_r` and the HRF's peak, on noise and on planted responses."""

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.signal import lfilter
from scipy.stats import ttest_1samp

from cinevox_science import EncodingModel, FeatureSet, InputError, load_recording
from cinevox_science.encoding.fitting import TrainingData, fit_voxels
from cinevox_science.encoding.hemodynamics import PEAK_GRID, FeatureScores, Hemodynamics
from cinevox_science.encoding.peak_selection import PeakEvidence, score_peaks
from cinevox_science.timing.runs import Event, Run
from tests.support.simulation import compute_column_correlations, generate_ar1_noise, simulate_bold


def build_space(rng, videos, row_count, component_count):
    scores = {v: generate_ar1_noise(rng, (row_count, component_count), 0.6) for v in videos}
    return FeatureScores(scores, np.zeros((1, component_count)))


def build_run(volume_count, tr, video="v", confounds=None):
    events = (Event(video, 0, 0, volume_count * tr),)
    return Run(video, tr, volume_count, events, confounds=confounds)


@pytest.mark.parametrize("component_count", [8, 150])
def test_cv_r_and_alpha_match_refitting_each_fold(component_count):
    rng = np.random.default_rng(0)
    space = build_space(rng, "ab", 100, component_count)
    confounds = generate_ar1_noise(rng, (50, 3), 0.8)
    runs = [build_run(50, 2.0, "a", confounds), build_run(40, 2.0, "b")]
    data = TrainingData(runs, [generate_ar1_noise(rng, (r.volume_count, 30), 0.5) for r in runs])
    models = fit_voxels(data, [space], Hemodynamics())

    x = np.vstack([group.build_design([space], Hemodynamics()) for group in data.repeat_groups])
    y, times = data.read_responses(slice(None))[0], np.r_[0:100:2, 1000:1080:2]
    nuisance = block_diag(np.c_[np.vander(times[:50], 2), confounds], np.vander(np.arange(40), 2))
    predicted = np.empty((len(models.alpha_grid), *y.shape))
    for label, fold in enumerate(data.isolated_folds):
        test_mask = data.folds == label
        training_mask = np.abs(times[:, None] - times[test_mask]).min(1) > 8
        columns = nuisance
        for indices, basis in fold.nuisance_bases:
            columns = np.hstack([columns, np.eye(90)[:, indices] @ basis])
        columns = columns[training_mask]
        residual_x = (
            x[training_mask] - columns @ np.linalg.lstsq(columns, x[training_mask], 1e-7)[0]
        )
        for alpha_predictions, alpha in zip(predicted, models.alpha_grid, strict=True):
            gram = residual_x.T @ residual_x + alpha * np.eye(component_count)
            weights = np.linalg.solve(gram, residual_x.T @ y[training_mask])
            alpha_predictions[test_mask] = x[test_mask] @ weights
    errors = ((predicted - y) ** 2).sum(1)
    selected = np.searchsorted(models.alpha_grid, models.alpha), range(30)
    np.testing.assert_allclose(errors[selected], errors.min(0), rtol=1e-5)
    expected_r = compute_column_correlations(predicted.swapaxes(1, 2)[selected].T, y)
    np.testing.assert_allclose(models.cv_r, expected_r, atol=1e-3)

    reductions = (y**2 - (predicted - y) ** 2) / (y**2).sum(0)
    expected_scores = [reductions[:, data.folds == fold].sum(1) for fold in range(5)]
    scores = data.build_ridge([space], Hemodynamics()).compute_fold_scores(y)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("volume_count", "component_count", "confound_count", "repeat_count"),
    [(75, 2, 0, 1), (75, 20, 0, 1), (75, 90, 6, 1), (200, 220, 24, 2), (450, 60, 0, 1)],
)
@pytest.mark.parametrize("coefficient", [0.3, 0.8])
def test_cv_r_is_near_zero_on_autocorrelated_noise(
    volume_count, component_count, confound_count, repeat_count, coefficient
):
    rng, runs = np.random.default_rng(1), []
    for _ in range(repeat_count):
        confounds = generate_ar1_noise(rng, (volume_count, confound_count), 0.9)
        runs.append(build_run(volume_count, 1.317, confounds=confounds if confound_count else None))
    noise = [generate_ar1_noise(rng, (volume_count, 500), coefficient) for _ in runs]
    space = build_space(rng, "v", round(volume_count * 1.317) + 1, component_count)
    cv_r = fit_voxels(TrainingData(runs, noise), [space], Hemodynamics()).cv_r
    assert abs(np.median(cv_r)) < 0.7 / volume_count**0.5


@pytest.mark.parametrize("ridge", ["banded", "plain"])
def test_per_layer_cv_r_is_near_zero_on_noise_and_tracks_signal(ridge):
    rng = np.random.default_rng(5)
    layers = {name: generate_ar1_noise(rng, (300, 10), 0.6) for name in "abcd"}
    features = FeatureSet({"v": layers}, offset=0.0)
    signal = simulate_bold(layers["b"], np.arange(0, 300, 2.0)) @ rng.normal(size=(10, 100))
    responses = generate_ar1_noise(rng, (150, 600), 0.5)
    responses[:, :100] += 2 * signal / signal.std(0)
    recording = load_recording(responses, "s", video="v", tr=2, durations=features.durations)
    fitted = (
        EncodingModel(per_layer=True, hrf_peak=5, variance=1, ridge=ridge)
        .fit(features, recording)
        .fitted
    )
    assert np.median(fitted.layer_r.max(0)[100:]) > 0.1
    assert abs(np.median(fitted.cv_r[100:])) < 0.04
    assert np.all(fitted.best_layer[:100] == 2)
    assert np.median(fitted.cv_r[:100]) == pytest.approx(np.median(fitted.layer_r[1, :100]), 0.02)


def test_choice_among_accurate_layers_does_not_lower_cv_r():
    rng = np.random.default_rng(0)
    source = generate_ar1_noise(rng, (40, 4), 0.6)
    layers = {name: source + 0.2 * rng.normal(size=source.shape) for name in "abc"}
    features = FeatureSet({"v": layers}, offset=0.0)
    responses = simulate_bold(source, np.arange(0, 40, 0.5)) @ rng.normal(size=(4, 100))
    recording = load_recording(
        responses, "s", video="v", tr=0.5, time_axis=0, durations=features.durations
    )
    fitted = EncodingModel(per_layer=True, hrf_peak=5, variance=1).fit(features, recording).fitted
    assert np.median(fitted.cv_r) > np.median(fitted.layer_r) > 0.8
    assert np.all(fitted.cv_r <= fitted.layer_r.max(0) + 1e-5)


@pytest.mark.parametrize("options", [{"hrf_peak": 5}, {"hemodynamics": "delays"}])
def test_smoothing_recovers_time_constants_and_survives_saving(options, tmp_path):
    rng = np.random.default_rng(6)
    rows = {video: generate_ar1_noise(rng, (400, 6), 0.3) for video in ("train", "test")}
    features, weights = FeatureSet(rows, offset=0.0), rng.normal(size=(6, 10))
    decay, recordings = np.exp(-1 / 8), []
    for video, values in rows.items():
        drive = np.hstack(
            [values @ weights, lfilter([1 - decay], [1, -decay], values @ weights, 0)]
        )
        signal = simulate_bold(drive, np.arange(0, 400, 2.0))
        responses = np.c_[signal / signal.std(0) + 0.2 * rng.normal(size=(200, 20)), np.zeros(200)]
        recordings.append(
            load_recording(responses, "s", video=video, tr=2, durations=features.durations)
        )
    model = EncodingModel(smoothing=True, variance=1, **options).fit(features, recordings[0])
    model.save(tmp_path / "model")
    r = EncodingModel.load(tmp_path / "model").evaluate(features, recordings[1]).r
    assert r[:20].min() > 0.9
    assert np.isnan([r[20], model.fitted.time_constant[20]]).all()
    if "hrf_peak" in options:
        assert model.fitted.time_constant[:20].tolist() == [0] * 10 + [8] * 10


def test_cv_r_is_near_zero_on_noise_with_short_clips():
    rng, videos = np.random.default_rng(7), [f"clip {index:02}" for index in range(80)]
    events = tuple(Event(video, 3.0 * index, 0, 3) for index, video in enumerate(videos))
    data = TrainingData([Run("run", 1.0, 240, events)], [generate_ar1_noise(rng, (240, 500), 0.8)])
    cv_r = fit_voxels(data, [build_space(rng, videos, 3, 60)], Hemodynamics()).cv_r
    assert abs(np.median(cv_r)) < 0.04


def test_gap_leaves_half_of_the_training_volumes_between_short_clips():
    events = tuple(Event(f"clip {index % 5}", 2.0 * index, 0, 2) for index in range(100))
    data = TrainingData([Run("run", 2.0, 100, events)], [np.zeros((100, 1))])
    for fold in data.isolated_folds:
        assert 0 < len(fold.gap_indices) <= (100 - len(fold.test_indices)) / 2


def test_fit_rejects_confounds_that_span_the_training_volumes():
    run = build_run(30, 2.0, confounds=np.random.default_rng(0).normal(size=(30, 24)))
    with pytest.raises(InputError, match=r"30 training volumes .* 26 drift and confound columns"):
        TrainingData([run], [np.zeros((30, 1))])


@pytest.mark.parametrize("peak", [3.0, 4.0, 5.0, 7.0])
def test_hrf_peak_is_recovered_with_mostly_unresponsive_voxels(peak):
    rng = np.random.default_rng(2)
    space = build_space(rng, "v", 600, 12)
    signal = simulate_bold(space.scores["v"], np.arange(400) * 1.5, peak)
    signal = signal @ rng.normal(size=(12, 600))
    signal *= (np.arange(600) < 100) / signal.std(0)
    responses = signal + 1.5 * generate_ar1_noise(rng, signal.shape, 0.4)
    data = TrainingData([build_run(400, 1.5)], [responses.astype(np.float32)])
    evidence = score_peaks(data, [[space]], [*map(Hemodynamics, PEAK_GRID)])
    assert evidence.select_peak() == peak


def test_copies_of_a_noise_voxel_are_no_evidence_for_a_peak():
    rng, best_peaks, selected_peaks = np.random.default_rng(3), [], []
    space = build_space(rng, "v", 100, 10)
    for _ in range(20):
        noise = generate_ar1_noise(rng, (75, 1), 0.6) + 0.1 * rng.normal(size=(75, 100))
        data = TrainingData([build_run(75, 1.317)], [noise.astype(np.float32)])
        evidence = score_peaks(data, [[space]], [*map(Hemodynamics, PEAK_GRID)])
        best_peaks.append(evidence.best_peak)
        selected_peaks.append(evidence.select_peak())
    assert best_peaks.count(5) <= 5
    assert selected_peaks.count(5) >= 18


def test_peak_departs_from_canonical_only_until_it_is_not_rejected():
    deficits = {
        3.0: np.zeros(5),
        4.0: np.array([1.0, 4, 0, 3, 1]),
        5.0: np.array([3.0, 7, 4, 6, 2]),
    }
    # The correction for 5 folds multiplies the standard error by 1.5.
    t_values = [ttest_1samp(deficits[peak], 0).statistic / 1.5 for peak in (4.0, 5.0)]
    assert t_values[0] < 2.132 < t_values[1]
    evidence = PeakEvidence({peak: -terms for peak, terms in deficits.items()}, np.ones(5))
    assert (evidence.best_peak, evidence.select_peak()) == (3, 4)


def test_model_reports_fractions_at_the_edges_of_the_alpha_grid():
    rng = np.random.default_rng(4)
    rows = generate_ar1_noise(rng, (200, 4), 0.6)
    features = FeatureSet({"v": rows}, offset=0.0)
    signal = simulate_bold(rows, np.arange(200.0)) @ rng.normal(size=(4, 100))
    responses = np.hstack([signal, rng.normal(size=(200, 300)), np.zeros((200, 100))])
    recording = load_recording(responses, "s", video="v", tr=1, durations=features.durations)
    banded = EncodingModel(hrf_peak=5, variance=1).fit(features, recording).fitted
    assert banded.fraction_at_min_alpha == pytest.approx(0.25, abs=0.02)
    fitted = EncodingModel(hrf_peak=5, variance=1, ridge="plain").fit(features, recording).fitted
    alpha = fitted.alpha[:400]
    assert alpha.max() / alpha.min() == pytest.approx(1e7, rel=1e-4)
    assert fitted.fraction_at_min_alpha == np.mean(alpha == alpha.min()) > 0.1
    assert fitted.fraction_at_max_alpha == np.mean(alpha == alpha.max()) >= 0.3
