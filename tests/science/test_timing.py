import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import fftconvolve

from cinevox_science import InputError
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics, build_design_matrix
from cinevox_science.timing.folds import FOLD_COUNT, assign_folds
from cinevox_science.timing.holdout import check_held_out
from cinevox_science.timing.repeats import group_repeats
from cinevox_science.timing.runs import Event, Run, check_run
from tests.support.simulation import STEP_SECONDS, compute_hrf, sample_stimulus, simulate_bold

EVENTS = [Event("a", 3.2, 10.4, 112), Event("b", 121, 0, 8.3), Event("a", 129.3, 0, 130)]
TIMES = np.arange(0, 370, 0.7)
RATES_AND_OFFSETS = [(1, 0), (1, 0.5), (10, 0.05), (10, 1.3), (2.5, -3), (0.5, 1), (0.5, -0.4)]


def build_run(video="v", onset=0.0, volume_count=60, name="run", **span):
    return Run(name, 2.0, volume_count, (Event(video, onset, 0, 100),), **span)


def build_space(rate, offset, component_count=2):
    rng = np.random.default_rng(component_count)
    scores = {video: rng.normal(size=(int(130 * rate), component_count)) for video in "ab"}
    return FeatureScores(scores, rng.normal(size=(1, component_count)), offset, rate)


def compute_expected_design(space, hemodynamics):
    """Return one (time_count, component_count) block per delay, by brute force on a fine grid."""
    grid = np.arange(0, 400, STEP_SECONDS) + STEP_SECONDS / 2
    deviations = sample_stimulus(space, EVENTS, grid) - space.baseline
    if not hemodynamics.delays:
        response = fftconvolve(deviations, compute_hrf(hemodynamics.peak)[:, None], axes=0)
        response = np.vstack([0 * space.baseline, response])
        return [space.baseline + response[np.round(TIMES / STEP_SECONDS).astype(int)]]
    width = max(1, 1 / space.rate, hemodynamics.window_seconds)
    return [
        space.baseline
        + np.array([deviations[abs(grid - time) < width / 2].sum(0) for time in TIMES - delay])
        * (STEP_SECONDS / width)
        for delay in hemodynamics.delays
    ]


@given(tr=st.floats(0.3, 3), onset=st.floats(-10, 20), peak=st.floats(1, 10))
def test_design_matches_convolution_at_any_tr_and_onset(tr, onset, peak):
    scores = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
    times = np.arange(0, 230, tr)
    space = FeatureScores({"v": scores}, np.zeros((1, 2)))
    design = build_design_matrix([space], [Event("v", onset, 0, 200)], times, Hemodynamics(peak))
    np.testing.assert_allclose(design, simulate_bold(scores, times - onset, peak), atol=0.01)


@pytest.mark.parametrize(("rate", "offset"), RATES_AND_OFFSETS)
@pytest.mark.parametrize("delays", [(), (0, 4.3), (-6, 90)], ids=["hrf", "delays", "extreme"])
def test_design_matches_brute_force_at_any_rate_and_offset(rate, offset, delays):
    space, hemodynamics = build_space(rate, offset), Hemodynamics(4, delays)
    design = build_design_matrix([space], EVENTS, TIMES, hemodynamics)
    expected = np.hstack(compute_expected_design(space, hemodynamics))
    np.testing.assert_allclose(design, expected, atol=1e-4)


@pytest.mark.parametrize(("rate", "offset"), RATES_AND_OFFSETS)
@pytest.mark.parametrize("window_seconds", [0.8, 2.6, 30])
def test_delays_average_over_the_window(rate, offset, window_seconds):
    space = build_space(rate, offset)
    hemodynamics = Hemodynamics(delays=(0, 4.3), window_seconds=window_seconds)
    design = build_design_matrix([space], EVENTS, TIMES, hemodynamics)
    expected = np.hstack(compute_expected_design(space, hemodynamics))
    np.testing.assert_allclose(design, expected, atol=1e-4)


@pytest.mark.parametrize(
    "hemodynamics", [Hemodynamics(1), Hemodynamics(10), Hemodynamics(5, (2, 8), 3)], ids=repr
)
def test_design_is_at_baseline_after_the_settling_time(hemodynamics):
    space = FeatureScores({"v": np.ones((100, 1))}, np.zeros((1, 1)), 0.5)
    times = 100 + hemodynamics.compute_settling_time(1) * np.array([0.5, 1, 1.5])
    design = abs(build_design_matrix([space], [Event("v", 0, 0, 100)], times, hemodynamics))
    assert design[0].max() > 0.01
    assert design[1:].max() < 2e-4


@pytest.mark.parametrize("delays", [(), (2, 4.3, 6)], ids=["hrf", "delays"])
def test_design_concatenates_spaces_with_different_rates_and_offsets(delays):
    spaces = [build_space(10, 0.05, 3), build_space(0.5, -0.4, 2)]
    hemodynamics = Hemodynamics(6, delays)
    fast_blocks, slow_blocks = (compute_expected_design(space, hemodynamics) for space in spaces)
    expected = np.hstack([np.hstack(pair) for pair in zip(fast_blocks, slow_blocks, strict=True)])
    design = build_design_matrix(spaces, EVENTS, TIMES, hemodynamics)
    np.testing.assert_allclose(design, expected, atol=1e-4)


@pytest.mark.parametrize(("rate", "offset"), [(1, 0), (0.5, 1), (0.25, -0.4)])
def test_delays_interpolate_linearly_between_rows(rate, offset):
    scores = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    space, times = FeatureScores({"v": scores}, np.zeros((1, 3)), offset, rate), np.arange(10, 30)
    events, delays = [Event("v", 0, 0, 40 / rate)], (3, 4.5)
    design = build_design_matrix([space], events, times, Hemodynamics(delays=delays))
    row_times = offset + np.arange(40) / rate
    expected = [
        np.interp(times - delay, row_times, column) for delay in delays for column in scores.T
    ]
    np.testing.assert_allclose(design, np.transpose(expected), atol=1e-6)


def test_repeats_are_aligned_in_video_time():
    runs = [
        build_run(onset=4),
        build_run("other"),
        build_run(onset=0, volume_count=52),
        build_run(onset=1, skip=2),
    ]
    group, other_group = group_repeats(runs)
    assert [repeat.index for repeat in group.repeats] == [0, 2, 3]
    assert len(other_group.repeats) == 1
    for repeat in group.repeats:
        positions, volume_indices = repeat.volume_positions, repeat.run.volume_indices
        assert np.allclose(positions * 2 - repeat.run.events[0].onset, group.times - 4)
        assert volume_indices[0] <= positions.min() < positions.max() <= volume_indices[-1]


def test_different_spans_of_a_video_are_not_repeats():
    assert len(group_repeats([build_run(stop=50), build_run(start=50), build_run()])) == 3


def test_each_video_time_is_in_one_fold():
    full_group, half_group = group_repeats([build_run(), build_run(start=50)])
    folds = assign_folds([full_group, half_group])
    full_folds, half_folds = np.split(folds, [len(full_group.times)])
    assert np.array_equal(half_folds, full_folds[full_group.times >= 50])
    assert np.all(np.diff(full_folds) >= 0)
    groups = group_repeats([build_run(video) for video in "abcdefg"])
    video_folds = assign_folds(groups).reshape(7, -1)
    assert np.all(video_folds == video_folds[:, :1])
    assert set(video_folds[:, 0]) == set(range(FOLD_COUNT)) == set(range(5))


def test_check_run_rejects_duration_mismatch():
    assert check_run(build_run(volume_count=50)) == []
    assert "last 6 volumes" in check_run(build_run(volume_count=64))[0]
    for volume_count in (25, 100):
        with pytest.raises(InputError, match=f"lasts {2 * volume_count} s .* ends at 100 s"):
            check_run(build_run(volume_count=volume_count))


def test_check_held_out_rejects_overlapping_and_adjacent_spans():
    check_held_out([build_run(stop=50)], [build_run(start=60)])
    for test_run, expected_message in [
        (build_run(start=54), "Keep 10 s"),
        (build_run(name="repeat", start=40), "seconds 40 to 50"),
        (build_run("other", name="copy"), "within 0 s"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            check_held_out([build_run(stop=50)], [test_run])
