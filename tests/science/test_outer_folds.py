"""Cross-validation over runs, videos and blocks, against separate fits and on noise."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from cinevox_science import (
    EncodingModel,
    FeatureSet,
    InputError,
    align_subjects,
    compare_models,
    cross_validate,
    decode_responses,
    load_recording,
    summarize_group,
)
from cinevox_science.statistics.dependence import compute_pool_inflation
from cinevox_science.timing.recordings import list_runs
from cinevox_science.timing.splits import split_into_folds
from tests.support.folds import SimulatedFilms
from tests.support.simulation import simulate_bold

DURATIONS = dict.fromkeys("abcdef", 100) | {"long": 400, "clip": 40}


def load_sequence(videos, seed, subject="s", responses=None):
    """Return a run at a TR of 1 s that shows `videos` without a pause."""
    onsets = np.cumsum([0, *(DURATIONS[video] for video in videos)]).tolist()
    events = [{"video": v, "onset": onset} for v, onset in zip(videos, onsets, strict=False)]
    if responses is None:
        responses = np.random.default_rng(seed).normal(size=(onsets[-1], 3))
    return load_recording(responses, subject, events=events, durations=DURATIONS, tr=1)


def list_evoking_seconds(recordings, lags):
    """Return the (video, second) on screen `lags` seconds before each used volume."""
    return {
        (event.video, int(index - lag - event.onset))
        for run in list_runs(recordings)
        for index in np.array(run.volume_indices)[~run.is_excluded(np.array(run.volume_indices))]
        for lag in lags
        for event in run.events
        if event.onset <= index - lag < event.end
    }


@pytest.mark.parametrize(
    ("sequences", "expected_unit", "expected_count"),
    [
        (["a", "b", "a", "c"], "run", 3),
        (["ab", "ba", "cd"], "run", 2),
        ([["a", "clip"], ["clip", "b"], ["c", "clip", "d"]], "run", 3),
        (["abc"], "video", 3),
        (["ab", "bc", "ca"], "video", 3),
        ([["long"], ["long"]], "block", 5),
        ([["clip", "long"]], "block", 5),
    ],
)
def test_no_training_or_pooled_volume_responds_to_test_video(
    sequences, expected_unit, expected_count
):
    runs = [load_sequence(videos, seed) for seed, videos in enumerate(sequences)]
    pool = [load_sequence(["f", *videos], 10 + n, "other") for n, videos in enumerate(sequences)]
    unit, folds = split_into_folds(runs, pool)
    assert (unit, len(folds)) == (expected_unit, expected_count)
    tested_seconds = []
    for fold in folds:
        tested_seconds.append(list_evoking_seconds(fold.test, [4]))
        trained_seconds = list_evoking_seconds(fold.training + fold.pool, range(17))
        assert not trained_seconds & list_evoking_seconds(fold.test, range(10))
        assert list_evoking_seconds(fold.pool, [0]) >= {("f", second) for second in range(100)}
    all_seconds = list_evoking_seconds(runs, [4])
    assert sum(map(len, tested_seconds)) == len(set().union(*tested_seconds))
    # Only the recurring clip and the 16 s after it are never tested.
    missing_count = len(all_seconds - set().union(*tested_seconds))
    assert missing_count <= (72 if len(sequences[-1]) == 3 and unit == "run" else 0)


def test_adjacent_runs_share_a_fold_beyond_the_maximum():
    runs = [load_sequence(video, seed) for seed, video in enumerate("abcdef")]
    _, folds = split_into_folds(runs, [], 3)
    assert [list_runs(fold.test) for fold in folds] == [
        list_runs(runs[i : i + 2]) for i in (0, 2, 4)
    ]


def test_invalid_folds_are_rejected():
    with pytest.raises(InputError, match=r"40 volumes.* too few to cross-validate"):
        split_into_folds([load_sequence(["clip"], 0)], [])
    runs = [load_sequence("a", 0), load_sequence("b", 1)]
    with pytest.raises(InputError, match="`pool` shows only one fold's test video"):
        split_into_folds(runs, [load_sequence("a", 2, "other")])


@pytest.mark.parametrize("options", [{}, {"per_layer": True, "hemodynamics": "delays"}])
def test_each_fold_equals_a_separate_fit_and_evaluation(options):
    """One layer is wide enough to be replaced by a factor of its Gram matrix."""
    films = SimulatedFilms(0, video_count=3, duration=100, widths=(6,))
    mixing = films.rng.normal(size=(6, 700))
    values = {
        video: {
            "wide": 5 + (rows := layers["features"]) @ mixing + films.rng.normal(size=(100, 700)),
            "narrow": np.tanh(rows),
        }
        for video, layers in films.features["space0"].values.items()
    }
    features, model = FeatureSet(values, origin="network"), EncodingModel(**options)
    runs = films.simulate_runs(30, films.draw_signals(30))
    result = cross_validate(model, features, runs)
    evaluations = []
    for index, run in enumerate(runs):
        model.fit(features, runs[:index] + runs[index + 1 :])
        evaluations.append(model.evaluate(features, run))
        np.testing.assert_allclose(result.fold_cv_r[index], model.fitted.cv_r, atol=1e-3)
    assert result.fold_hrf_peaks == [evaluation.hrf_peak for evaluation in evaluations]
    expected_prediction = np.vstack([evaluation.prediction for evaluation in evaluations])
    np.testing.assert_allclose(result.prediction, expected_prediction, atol=2e-3)
    np.testing.assert_allclose(result.run_r, [e.r for e in evaluations], atol=1e-3)
    assert result.median_r > 0.4


def test_a_recurring_clip_cannot_be_memorized():
    """Each run's only signal is a response to the clip that no feature explains."""
    rng = np.random.default_rng(1)
    features = FeatureSet({v: rng.normal(size=(DURATIONS[v], 200)) for v in [*"abc", "clip"]})
    signal = simulate_bold(rng.normal(size=(40, 100)), np.arange(140) - 50, offset=0.5)
    signal = np.roll(signal, -50, 0) * 5 / signal.std()
    runs = [
        load_sequence(["clip", video], 0, responses=signal + rng.normal(size=signal.shape))
        for video in "abc"
    ]
    result = cross_validate(EncodingModel(hemodynamics="canonical"), features, runs)
    assert abs(result.r.mean()) < 0.03
    assert [run["volumes"] for run in result.runs] == [84] * 3
    assert "168 of 420 volumes were used for training only" in " ".join(result.notes)


@pytest.mark.parametrize(("video_count", "duration"), [(4, 160), (1, 500)])
def test_noise_gives_no_accuracy_and_calibrated_p(video_count, duration):
    films = SimulatedFilms(2, video_count, duration)
    result = films.cross_validate(films.simulate_runs(3000))
    assert abs(result.r.mean()) < 0.01 and result.significant == 0
    # Without the correction for shared training data, these are about 11% and 4%.
    assert 0.03 < np.mean(result.p < 0.05) < 0.06
    assert np.mean(result.p < 0.01) < 0.014


@pytest.mark.parametrize(("clip_seconds", "scored_count"), [(5, 420), (12, 420), (30, 1680)])
def test_shuffled_clips_are_scored_on_long_spans(clip_seconds, scored_count):
    """Four runs show the same clips in different orders. The true model has an r of about 0.7."""
    rng, clip_count = np.random.default_rng(8), 420 // clip_seconds
    rows, weights = rng.normal(size=(clip_count, clip_seconds, 4)), rng.normal(size=(4, 30))
    features, runs = FeatureSet({f"c{index}": clip for index, clip in enumerate(rows)}), []
    for order in (rng.permutation(clip_count) for _ in range(4)):
        signal = simulate_bold(np.vstack(rows[order]), np.arange(420), offset=0.5) @ weights
        events = [{"video": f"c{v}", "onset": clip_seconds * n} for n, v in enumerate(order)]
        responses = signal / signal.std(0) + rng.normal(size=signal.shape)
        runs.append(
            load_recording(responses, "s", events=events, durations=features.durations, tr=1)
        )
    result = cross_validate(EncodingModel(hemodynamics="canonical"), features, runs)
    assert result.median_r > 0.6 and min(run["volumes"] for run in result.runs) >= 24
    assert len(result.prediction) == scored_count
    assert ("1,260 of 1,680 volumes" in " ".join(result.notes)) == (scored_count == 420)


def test_decoding_rejects_video_that_a_fold_tests_twice():
    rng = np.random.default_rng(9)
    features = FeatureSet({video: rng.normal(size=(100, 4)) for video in "abcd"})
    runs = [load_sequence(videos, seed) for seed, videos in enumerate(["ab", "ba", "cd"])]
    result = cross_validate(EncodingModel(hemodynamics="canonical"), features, runs)
    with pytest.raises(InputError, match="200 s of video are shown more than once"):
        decode_responses(result)


def test_an_alignment_must_exclude_all_tested_video():
    films = SimulatedFilms(7, video_count=3, duration=120, widths=(5,))
    signals = films.draw_signals(12)
    own, other = films.simulate_runs(12, signals), films.simulate_runs(12, signals[..., ::-1], "o")
    alignment = align_subjects({"s": own[:1], "o": other[:1]})
    result = films.cross_validate(own[1:], alignment=alignment, pool=other)
    assert result.median_r > 0.5 and result.pooled_subjects == ["o"] and not result.notes
    with pytest.raises(InputError, match="`alignment` was fitted on video that recording"):
        films.cross_validate(own, alignment=alignment)


def test_decoding_identifies_signal_within_folds_and_not_noise():
    films = SimulatedFilms(3, video_count=3, duration=120)
    signal, noise = (
        decode_responses(
            films.cross_validate(films.simulate_runs(200, signals)), window=2, voxels=50
        )
        for signals in (films.draw_signals(200), 0)
    )
    assert signal.scores["accuracy"] > 0.5 and signal.scores["p"] == pytest.approx(1 / 59)
    assert signal.scores["chance"] == pytest.approx(1 / 59) and signal.rank.shape == (177,)
    assert np.isnan(signal.similarity).sum() == 6 * 59**2
    assert noise.scores["accuracy"] < 0.06 and noise.scores["p"] > 0.05


@pytest.mark.parametrize("is_cross_validated", [False, True])
def test_pool_inflation_matches_a_simulation_of_its_model(is_cross_validated):
    pools = {"a": "bc", "b": "ax", "c": "x", "d": ""}
    rng, weight = np.random.default_rng(4), 0.6
    training, test = (dict(zip("abcdx", rng.normal(size=(5, 100_000)), strict=True)) for _ in "12")
    samples = np.array(
        [
            (training if is_cross_validated else test)[subject]
            + (1 - weight) * training[subject]
            + weight * np.mean([training[name] for name in pool or subject], 0)
            for subject, pool in pools.items()
        ]
    )
    expected = samples.mean(0).var() / (samples.var(0, ddof=1).mean() / 4)
    factor = compute_pool_inflation(
        [*pools], [*pools.values()], np.array([weight]), is_cross_validated
    )
    assert factor[0] == pytest.approx(expected, rel=0.02) and expected > 1.15


def test_tests_across_pooled_subjects_are_not_liberal():
    """The first 100 voxels have a signal; the others are noise."""
    films = SimulatedFilms(5, video_count=3, duration=120, widths=(8, 8))
    signals = films.draw_signals(500) * (np.arange(500) < 100)
    subjects = [films.simulate_runs(500, signals, name) for name in "abcd"]
    results = films.cross_validate_pooled(subjects, ["space0"])
    group = summarize_group(results, "r")
    naive_p = scipy.stats.ttest_1samp([result.r for result in results], 0).pvalue
    assert np.mean(group.p[100:] < 0.05) < 0.06 < np.mean(naive_p[100:] < 0.05)
    assert np.mean(group.p[:100] < 0.05) > 0.95 and "`pool`" in " ".join(group.notes)

    controls = [films.cross_validate(runs, ["space1"]) for runs in subjects]
    comparison = compare_models(results, controls)
    assert comparison.se_factor == pytest.approx(group.se_factor) and group.se_factor > 1.2
    assert np.mean(comparison.p[100:] < 0.05) < 0.06 and np.mean(comparison.p[:100] < 0.05) > 0.9
    independent = summarize_group(controls, "r")
    expected_p = scipy.stats.ttest_1samp([control.r for control in controls], 0).pvalue
    np.testing.assert_allclose(independent.p, expected_p, rtol=1e-3)

    weights = [replace(result, best_layer=result.pool_weight) for result in results]
    assert np.isnan(summarize_group(weights, "best_layer").se).all()


def test_comparison_across_folds_is_not_liberal():
    films = SimulatedFilms(6, widths=(20, 20), duration=120)
    runs = films.simulate_runs(2000)
    a, b = (films.cross_validate(runs, [label]) for label in films.features)
    assert 0.025 < np.mean(compare_models([a], [b]).p < 0.05) < 0.065


def test_excluded_voxels_are_counted_in_one_note():
    films = SimulatedFilms(0, video_count=3)
    runs = films.simulate_runs(10)
    runs[0] = films.load_run(films.rng.normal(size=(100, 10)) * (np.arange(10) > 1), "video0")
    (note,) = (note for note in films.cross_validate(runs).notes if "excluded" in note)
    assert note.startswith("2 of 10 voxels")
