"""Recognition of training video by its frames."""

from dataclasses import replace
from itertools import chain, permutations

import numpy as np
import pytest

from cinevox_science import (
    EncodingModel,
    FeatureSet,
    InputError,
    align_subjects,
    decode_responses,
    load_recording,
)
from cinevox_science.timing.copies import find_copies
from cinevox_science.timing.folds import FOLD_COUNT, assign_folds
from cinevox_science.timing.holdout import check_held_out, exclude_training_video
from cinevox_science.timing.repeats import group_repeats
from cinevox_science.timing.runs import Event, Run
from tests.support.copies import (
    ALTERATIONS,
    CLIP_FRAME_RATE,
    build_run,
    generate_block_frames,
    load_clip,
    load_run,
    write_run,
)
from tests.support.simulation import compute_column_correlations
from tests.support.videos import write_quadrant_video, write_video


def generate_run(video, *parts):
    """Return a run whose fingerprint concatenates `parts`, which have one row per second."""
    rows = np.vstack(parts)
    return build_run(video, rows.repeat(5, 0)[None], len(rows))


def generate_rows(seed, duration_seconds):
    return np.random.default_rng(seed).integers(0, 256, (duration_seconds, 128), np.uint8)


@pytest.fixture(scope="module")
def montage(public_data, tmp_path_factory):
    paths = sorted((public_data / "ucf11" / "validation").glob("*/*"))[3::50]
    frames = list(chain.from_iterable(map(load_clip, paths)))
    return frames, write_run(tmp_path_factory.mktemp("montage") / "training.mp4", frames, crf=20)


@pytest.mark.parametrize("name", ALTERATIONS)
def test_altered_copy_of_natural_video_is_found_at_its_offset(montage, tmp_path, name):
    frames, training = montage
    altered_frames, rate = ALTERATIONS[name](frames)
    duration = len(altered_frames) / rate
    (copy, *_) = find_copies([write_run(tmp_path / "test.mp4", altered_frames, rate)], [training])
    assert copy.interval.stop - copy.interval.start > 0.9 * duration
    assert copy.lag == pytest.approx(len(frames) / CLIP_FRAME_RATE - duration, abs=0.2)


def test_same_frames_in_another_order_are_distinct(montage, tmp_path):
    frames, training = montage
    assert not find_copies([write_run(tmp_path / "reversed.mp4", frames[::-1])], [training])
    images = generate_rows(0, 100)
    shuffled = generate_run("b", np.random.default_rng(1).permutation(images))
    assert not find_copies([shuffled], [generate_run("a", images)])


def test_black_screens_title_cards_and_static_shots_are_not_copies(montage, tmp_path):
    frames, _ = montage
    black, gains = [np.zeros_like(frames[0])] * 45, np.linspace(0, 1, 15)
    fade = [(gain * frames[0]).astype(np.uint8) for gain in gains]
    titles = [*black, *fade, *[frames[0]] * 60, *fade[::-1], *black, *[frames[-1]] * 90]
    first = write_run(tmp_path / "a.mp4", titles + frames[:60] + black)
    second = write_run(tmp_path / "b.mp4", titles + frames[-120:-60] + black)
    assert not find_copies([first], [second])


def test_retinotopy_halves_are_distinct_but_found_in_the_whole(public_data):
    names = ("train", "test", "both-halves")
    train, test, whole = (load_run(public_data / "retinotopy" / f"{name}.mp4") for name in names)
    assert not find_copies([test], [train]) + find_copies([whole])
    assert not find_copies([test], [replace(whole, stop=98)])
    (copy,) = find_copies([test], [whole])
    assert copy.lag == pytest.approx(75 * 1.317, abs=0.2)


def test_stimuli_of_sixteen_images_match_only_their_copies(tmp_path):
    runs = [load_run(write_quadrant_video(tmp_path / f"{i}.mp4", 150, i)[0]) for i in range(3)]
    assert not any(find_copies([a], [b]) for a, b in permutations(runs, 2))
    excerpt = build_run("excerpt", runs[1].fingerprints["1"][:, 252:402], 30)
    (copy,) = find_copies([excerpt], runs)
    assert (copy.source, copy.lag) == ("1", 50.4)


@pytest.mark.parametrize(("image_count", "image_seconds"), [(2, 1), (8, 1), (6, 3)])
def test_images_between_blank_screens_match_only_in_the_same_order(image_count, image_seconds):
    images, blank = generate_rows(0, image_count), np.full((1, 128), 128, np.uint8)
    trials = [np.vstack([*[image] * image_seconds, blank]) for image in images]
    orders = np.random.default_rng(1).integers(0, image_count, (3, 150))
    runs = [generate_run(str(i), *(trials[n] for n in order)) for i, order in enumerate(orders)]
    assert not any(find_copies([a], [b]) for a, b in permutations(runs, 2))
    (copy,) = find_copies([generate_run("excerpt", *(trials[n] for n in orders[1, 50:100]))], runs)
    assert (copy.source, copy.lag) == ("1", 50 * (image_seconds + 1))


def test_copy_of_a_stimulus_with_two_states_is_found():
    rows = generate_rows(0, 2)[np.random.default_rng(1).integers(0, 2, 300)]
    (copy,) = find_copies([generate_run("b", rows[100:])], [generate_run("a", rows)])
    assert copy.lag == 100


def test_copy_is_found_in_each_training_interval_and_not_between_them():
    film = generate_rows(0, 90)
    training = [replace(generate_run("a", film), stop=30), generate_run("b", film[60:])]
    copies = find_copies([generate_run("c", film)], training)
    assert [(copy.source, copy.lag) for copy in copies] == [("a", 0), ("b", -60)]
    bounds = [(copy.interval.start, copy.interval.stop) for copy in copies]
    np.testing.assert_allclose(bounds, [(0, 30), (60, 90)], atol=0.6)


@pytest.mark.parametrize("other_count", [0, 2, 5])
def test_copies_are_in_the_folds_of_their_sources(other_count):
    film = generate_rows(0, 100)
    runs = [generate_run("b", film), generate_run("a", film[40:]), generate_run("c", film, film)]
    runs += [generate_run(f"d{i}", generate_rows(1 + i, 100)) for i in range(other_count)]
    folds = assign_folds(group_repeats(runs))
    original, excerpt, first, second = np.split(folds, [100, 160, 260, 360])[:4]
    # Volumes respond to the frames 4 s earlier.
    np.testing.assert_array_equal(excerpt[5:], original[45:])
    np.testing.assert_array_equal([first[6:], second[6:]], [original[6:]] * 2)
    assert len(np.unique(folds)) == FOLD_COUNT


def test_one_tenth_of_shared_video_separates_exclusion_from_rejection():
    def build_test_run(shared_seconds):
        events = (Event("new", 0, 0, 50), Event("old", 50, 7, shared_seconds))
        rest = Event("new", 50 + shared_seconds, 50, 50 - shared_seconds)
        return Run("test", 2.0, 50, (*events, rest), source="test")

    training = [Run("training", 2.0, 50, (Event("old", 0, 0, 100),))]
    runs, (note,) = exclude_training_video(training, [build_test_run(9.9)])
    assert group_repeats(runs)[0].times.tolist() == [*range(0, 50, 2), *range(76, 100, 2)]
    assert "Its 13 volumes" in note
    with pytest.raises(InputError, match="seconds 7 to 17 of video old"):
        check_held_out(training, [build_test_run(10)])


@pytest.fixture(scope="module")
def library_study(tmp_path_factory):
    """The video `partial` shows 10 s of `training` from its second 60; `copy` is an excerpt."""
    directory, rng = tmp_path_factory.mktemp("copies"), np.random.default_rng(0)
    training, other = generate_block_frames(0, 80), generate_block_frames(1, 120)
    videos = {
        "training": training,
        "copy": training[20:],
        "partial": other[:60] + training[30:40] + other[60:],
    }
    paths = {name: write_video(directory / f"{name}.mp4", videos[name], 1) for name in videos}
    features = FeatureSet({f"{n}.mp4": rng.normal(size=(len(videos[n]), 3)) for n in videos})

    def load(name, subject="s"):
        responses = rng.normal(size=(len(videos[name]), 6))
        return load_recording(responses, subject, video=paths[name], tr=1)

    EncodingModel(hrf_peak=5).fit(features, load("training")).save(directory / "model")
    return EncodingModel.load(directory / "model"), features, load


@pytest.mark.parametrize("null_method", ["phase", "block"])
def test_saved_model_rejects_copies_and_excludes_shared_seconds(library_study, null_method):
    model, features, load = library_study
    with pytest.raises(InputError, match=r"training\.mp4.* in the copy copy\.mp4"):
        model.evaluate(features, load("copy"), null_method=null_method)
    recording = load("partial")
    evaluation = model.evaluate(features, recording, null_method=null_method)
    is_excluded = np.isnan(evaluation.measured).all(1)
    assert np.flatnonzero(is_excluded).tolist() == list(range(60, 86))
    assert "26 volumes" in evaluation.notes[0]
    series = evaluation.prediction[~is_excluded], evaluation.measured[~is_excluded]
    np.testing.assert_allclose(evaluation.r, compute_column_correlations(*series), atol=1e-5)
    recording.responses[is_excluded] = recording.responses[is_excluded][::-1]
    altered = model.evaluate(features, recording, null_method=null_method)
    np.testing.assert_allclose([altered.r, altered.p], [evaluation.r, evaluation.p], atol=1e-4)


def test_decoding_rejects_copies_and_has_no_window_across_shared_seconds(library_study):
    model, features, load = library_study
    with pytest.raises(InputError, match=r"in the copy copy\.mp4"):
        decode_responses(model, features, load("copy"))
    decoding = decode_responses(model, features, load("partial"), window=3)
    assert decoding.scores["candidates"] == (60 - 2) + (44 - 2)
    assert "26 volumes" in decoding.notes[0]


def test_alignment_rejects_copies_and_excludes_shared_seconds(library_study):
    _, _, load = library_study
    training, copies, partial = (
        {subject: [load(name, subject)] for subject in "ab"}
        for name in ("training", "copy", "partial")
    )
    with pytest.raises(InputError, match=r"in the copy copy\.mp4"):
        align_subjects(training, copies)
    assert "26 volumes" in align_subjects(training, partial).notes[0]
    both = {subject: training[subject] + copies[subject] for subject in "ab"}
    assert "repeats earlier video" in align_subjects(both).notes[0]
