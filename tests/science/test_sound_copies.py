"""Recognition of training stimuli by their sound."""

from itertools import permutations

import numpy as np
import pytest
from scipy.signal import lfilter

from cinevox_science import EncodingModel, InputError, extract_features, load_recording
from cinevox_science.formats.audio import iter_samples
from cinevox_science.timing.copies import find_copies
from tests.support.copies import generate_block_frames, load_run
from tests.support.sounds import (
    SAMPLE_RATE,
    generate_melody,
    generate_tone,
    write_film,
    write_sound,
)

RATE = 16_000
# By file name: the codec, the seconds cut from the start, and a function of the samples.
ALTERATIONS = {
    "re-encoded.mp3": ("libmp3lame", 0, np.copy),
    "attenuated.m4a": ("aac", 0.1, lambda samples: samples / 10),
    "excerpt.opus": ("libopus", 7.3, np.copy),
    "equalized.wav": ("pcm_s16le", 0.05, lambda samples: lfilter([0.5, -0.45], 1, samples)),
}


def write_sound_run(path, samples, codec="pcm_s16le"):
    return load_run(write_sound(path, samples, codec, RATE))


@pytest.fixture(scope="module")
def soundtrack(public_data, tmp_path_factory):
    path = public_data / "videos" / "big_buck_bunny_0_30.webm"
    samples = np.concatenate([*iter_samples(path, 30, RATE)])
    return samples, write_sound_run(tmp_path_factory.mktemp("sound") / "training.wav", samples)


@pytest.mark.parametrize("name", ALTERATIONS)
def test_altered_copy_of_a_soundtrack_is_found_at_its_offset(soundtrack, tmp_path, name):
    (samples, training), (codec, offset, alter) = soundtrack, ALTERATIONS[name]
    run = write_sound_run(tmp_path / name, alter(samples[round(offset * RATE) :]), codec)
    copies = find_copies([run], [training])
    assert sum(copy.interval.stop - copy.interval.start for copy in copies) > 0.9 * (30 - offset)
    np.testing.assert_allclose([copy.lag for copy in copies], offset, atol=0.2)


def test_other_parts_and_the_reverse_of_a_soundtrack_are_distinct(soundtrack, tmp_path):
    samples, training = soundtrack
    assert not find_copies([training])
    assert not find_copies([write_sound_run(tmp_path / "reversed.wav", samples[::-1])], [training])


def test_sounds_that_share_only_their_onsets_or_tones_are_distinct(tmp_path):
    envelope = np.repeat(np.random.default_rng(0).random(120) < 0.4, RATE // 2)
    sounds = [envelope * np.random.default_rng(i).normal(0, 0.1, len(envelope)) for i in (1, 2)]
    sounds += [generate_melody(200, seed, RATE)[0] for seed in range(4)]
    runs = [write_sound_run(tmp_path / f"{i}.wav", samples) for i, samples in enumerate(sounds)]
    assert not any(find_copies([a], [b]) for a, b in permutations(runs, 2))


@pytest.mark.parametrize(("tone_count", "pause_seconds"), [(3, 1), (7, 2), (12, 0)])
def test_tones_in_another_order_are_distinct(tmp_path, tone_count, pause_seconds):
    pause = np.zeros(pause_seconds * RATE)
    tones = [generate_tone(2, hertz, RATE) for hertz in np.geomspace(250, 3200, tone_count)]
    trials = np.array([np.concatenate([tone, pause]) for tone in tones])
    orders = np.random.default_rng(5).integers(0, tone_count, (3, 80))
    runs = [write_sound_run(tmp_path / f"{i}.wav", trials[orders[i]].ravel()) for i in range(3)]
    assert not any(find_copies([a], [b]) for a, b in permutations(runs, 2))
    excerpt = write_sound_run(tmp_path / "excerpt.flac", trials[orders[1, 20:]].ravel(), "flac")
    assert {copy.source for copy in find_copies([excerpt], runs)} == {"1"}


def test_soundtrack_matches_its_film_but_films_with_the_same_music_are_distinct(tmp_path):
    music = np.random.default_rng(0).normal(0, 0.1, 12 * SAMPLE_RATE)
    first, second = (
        load_run(write_film(tmp_path / f"{seed}.mp4", generate_block_frames(seed, 12), music, 1))
        for seed in range(2)
    )
    assert not find_copies([first], [second])
    (copy,) = find_copies([load_run(write_sound(tmp_path / "music.wav", music))], [second])
    assert (copy.source, copy.lag) == ("1", 0)


def test_saved_model_rejects_a_reencoded_training_sound(soundtrack, tmp_path):
    paths = [
        write_sound(tmp_path / name, soundtrack[0], codec, RATE)
        for name, codec in (("story.wav", "pcm_s16le"), ("story.mp3", "libmp3lame"))
    ]
    rng = np.random.default_rng(0)
    training, test = (load_recording(rng.normal(size=(30, 4)), "s", video=p, tr=1) for p in paths)
    model = EncodingModel(hrf_peak=5).fit(extract_features(paths[:1], "audio-spectrum"), training)
    model.save(tmp_path / "model")
    features = extract_features(paths[1:], "audio-spectrum")
    with pytest.raises(InputError, match=r"story\.wav.* in the copy story\.mp3"):
        EncodingModel.load(tmp_path / "model").evaluate(features, test)
