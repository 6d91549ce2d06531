"""Experiments in silico, against ordinary predictions of padded lossless videos."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from cinevox_science import (
    EncodingModel,
    FeatureSet,
    InputError,
    align_subjects,
    extract_features,
    load_recording,
    predict_amplitudes,
)
from cinevox_science.features import stimulus_features
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from cinevox_science.formats.media_files import list_media_files
from cinevox_science.geometry.regions import Atlas
from tests.support.simulation import generate_ar1_noise, simulate_bold
from tests.support.sounds import (
    SAMPLE_RATE,
    generate_melody,
    generate_tone,
    write_film,
    write_sound,
)
from tests.support.videos import write_video

FRAME_RATE, TRAINING_SECONDS, TR = 10, 40, 0.25
GRAY_FRAME = np.full((36, 48, 3), 128, np.uint8)
VGG16_OPTIONS = {"frame_size": 32, "precision": "float32"}


def generate_frames(frame_count, seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (frame_count, 6, 8, 3), np.uint8)
    return list(blocks.repeat(6, 1).repeat(6, 2))


def write_lossless_video(path, frames, rate=FRAME_RATE):
    return write_video(path, frames, rate, codec="png", pixel_format="rgb24")


def write_images(directory, frames):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.png")
    return directory


def fit_model(features, video, **options):
    """Six voxels follow random units of each space."""
    rng, responses = np.random.default_rng(0), 0
    for space in features.values() if isinstance(features, dict) else [features]:
        rows = np.asarray(next(iter(space.values[video.name].values())), float)
        drive = stats.zscore(rows @ rng.normal(size=(rows.shape[1], 6)))
        responses += simulate_bold(drive, np.arange(TRAINING_SECONDS), offset=0.5)
    responses += 0.05 * rng.normal(size=responses.shape)
    options = options or {"hrf_peak": 4}
    return EncodingModel(**options).fit(features, load_recording(responses, "s", video=video, tr=1))


def integrate_prediction(model, features, name):
    """Return the area between the response and its final value, which is the baseline's."""
    prediction = model.predict(features, name, tr=TR)
    series = np.vstack([prediction.prediction, prediction.tail]).astype(float)
    return (series - series[-1]).sum(0) * TR


def assert_amplitudes_equal(actual, expected, tolerance=0.005):
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def training_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("training") / "training.mov"
    return write_lossless_video(path, generate_frames(TRAINING_SECONDS, 0), 1)


@pytest.fixture(scope="module")
def vgg16_model(training_video):
    return fit_model(extract_features(training_video, **VGG16_OPTIONS), training_video)


@pytest.mark.parametrize(
    ("network", "options", "post_stimulus_seconds"),
    [
        ("vgg16", VGG16_OPTIONS, 2),
        pytest.param("vgg16", VGG16_OPTIONS | {"sampling": "point"}, 2, marks=pytest.mark.long),
        ("vgg16-memory", VGG16_OPTIONS, 100),
        ("motion-energy", {}, 3),
        pytest.param("hf:tests/videomae", {"precision": "float32"}, 4, marks=pytest.mark.long),
        pytest.param("process-memory", VGG16_OPTIONS, 10, marks=pytest.mark.long),
    ],
)
def test_amplitude_is_area_of_padded_video_prediction(
    tmp_path, monkeypatch, training_video, network, options, post_stimulus_seconds
):
    if network.startswith("hf:"):
        from tests.science.test_temporal_models import build_model_files
        from tests.support.tiny_temporal import save_model, use_offline_cache

        use_offline_cache(monkeypatch, tmp_path)
        save_model(tmp_path, "videomae", *build_model_files("videomae"))
    if network == "process-memory":
        rng, weights = np.random.default_rng(0), tmp_path / "gates.safetensors"
        gates = {n: rng.normal(0, 1e-3, shape).astype("f4") for n, shape in GATE_SHAPES.items()}
        weights.write_bytes(write_gates(gates))
        options = options | {"weights": weights}
    model = fit_model(extract_features(training_video, network, **options), training_video)
    # One frame per second cannot represent a fraction of a second.
    image_seconds, clip_seconds = (2, 3) if options.get("sampling") == "point" else (0.6, 1.5)
    image, *frames = generate_frames(1 + round(clip_seconds * 2), 1)
    clip_frames = [frame for frame in frames for _ in range(FRAME_RATE // 2)]
    stimuli = {
        "image": [image] * round(image_seconds * FRAME_RATE),
        "clip": clip_frames,
        "gray": [],
    }
    padded_videos = {}
    for name, content in stimuli.items():
        # The gray screen is one long frame, except where its length determines the duration.
        times = [0, *(4 + np.arange(len(content) + 1) / FRAME_RATE)]
        times += [7 + post_stimulus_seconds - index / FRAME_RATE for index in (2, 1)]
        padded_videos[name] = write_video(
            tmp_path / f"padded-{name}.mov",
            [GRAY_FRAME, *content, *[GRAY_FRAME] * 3],
            FRAME_RATE,
            times=times,
            codec="png",
            pixel_format="rgb24",
        )
    features = extract_features(padded_videos, network, **options)
    areas = {name: integrate_prediction(model, features, name) for name in stimuli}
    paths = [write_images(tmp_path / "images", [image, GRAY_FRAME])]
    paths.append(write_lossless_video(tmp_path / "clip.mov", clip_frames))
    experiment = predict_amplitudes(model, paths, duration=image_seconds)
    expected = [
        (areas["image"] - areas["gray"]) / image_seconds,
        np.zeros(6),
        (areas["clip"] - areas["gray"]) / clip_seconds,
    ]
    assert_amplitudes_equal(experiment.amplitude, np.array(expected))
    assert experiment.stimuli == ["0.png", "1.png", "clip.mov"]
    assert experiment.notes == []


def test_joint_model_reads_the_parts_that_each_stimulus_has(tmp_path):
    def write_clip(name, frames, samples):
        codecs = "ffv1", "pcm_s16le"
        return write_film(tmp_path / f"{name}.mkv", frames, samples, 1, codecs=codecs)

    def extract_spaces(videos):
        sound = extract_features(videos, "audio-spectrum")
        return {"picture": extract_features(videos, **VGG16_OPTIONS), "sound": sound}

    video = write_clip(
        "train", generate_frames(TRAINING_SECONDS, 0), generate_melody(TRAINING_SECONDS, 0)[0]
    )
    model = fit_model(extract_spaces(video), video, hemodynamics="delays", per_layer=True)
    frames, samples, grays = generate_frames(2, 1), generate_melody(2, 1)[0], [GRAY_FRAME] * 2
    padded = write_clip("padded", grays + frames + grays, np.pad(samples, 2 * SAMPLE_RATE))
    stimuli = [
        write_clip("both", frames, samples),
        write_clip("silent", frames, 0 * samples),
        write_sound(tmp_path / "sound.wav", samples),
    ]
    experiment = predict_amplitudes(model, stimuli)
    both, silent, sound = experiment.amplitude
    assert_amplitudes_equal(both, integrate_prediction(model, extract_spaces(padded), None) / 2)
    assert_amplitudes_equal(silent + sound, both)
    assert "1 stimuli have no sound, so audio-spectrum is at its baseline" in experiment.notes[1]


@pytest.mark.long
def test_words_give_the_area_of_the_ordinary_prediction(tmp_path):
    rng, sounds, transcripts = np.random.default_rng(0), {}, {}
    for name, seconds in (("train.wav", TRAINING_SECONDS), ("clip.wav", 3)):
        sounds[name] = write_sound(tmp_path / name, generate_tone(seconds, 300))
        words = rng.choice(["a", "red", "dog", "runs", "home"], 2 * seconds)
        lines = [f"{index / 2}\t0.4\t{word}" for index, word in enumerate(words)]
        transcripts[name] = tmp_path / f"{name}.tsv"
        transcripts[name].write_text("\n".join(["onset\tduration\tword", *lines]))
    network = "transcript:openai-community/gpt2"
    features = extract_features(sounds, network, transcripts=transcripts, layers=["block1"])
    model = fit_model(features, sounds["train.wav"])
    (amplitude,) = predict_amplitudes(model, sounds["clip.wav"], transcripts=transcripts).amplitude
    assert_amplitudes_equal(amplitude, integrate_prediction(model, features, "clip.wav") / 3)


def test_images_run_once_in_batches_of_any_size(tmp_path, monkeypatch, vgg16_model):
    directory, frame_counts = write_images(tmp_path / "images", generate_frames(12, 2)), []
    run_network = Vgg16.__call__
    monkeypatch.setattr(
        Vgg16, "__call__", lambda self, x: frame_counts.append(len(x)) or run_network(self, x)
    )
    experiment = predict_amplitudes(vgg16_model, [directory, directory / "3.png"], duration=30)
    assert frame_counts == [1, 12]  # The baseline, and then the distinct images.
    assert experiment.stimuli == [f"{index}.png" for index in (*range(12), 3)]
    monkeypatch.setattr(stimulus_features, "_MAX_BATCH_BYTES", 5 * 4 * 14_848)
    actual = predict_amplitudes(vgg16_model, directory).amplitude
    assert_amplitudes_equal(actual[[*range(12), 3]], experiment.amplitude, 1e-4)


def test_directory_listing_is_in_numeric_order_without_other_files(tmp_path):
    for name in ("b/10.PNG", "b/2.jpg", "a/x.webp", "a/._x.png", ".cache/y.png", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(list_media_files(tmp_path)) == ["a/x.webp", "b/2.jpg", "b/10.PNG"]


@pytest.fixture(scope="module")
def array_study():
    """Voxel v responds to column v of a space of 3, with a gain of 2; voxel 3 is constant."""
    rng = np.random.default_rng(0)
    rows = generate_ar1_noise(rng, (300, 3), 0.5)
    signal = 2 * simulate_bold(rows, np.arange(300), offset=0.5)
    responses = np.c_[signal + 0.01 * rng.normal(size=signal.shape), np.ones(300)]
    values = {f"a{i}": rng.normal([1, 0, 0], 0.3, (2 + i, 3)) for i in range(8)}
    values |= {f"b{i}": rng.normal([0, 1, 0], 0.6, (3, 3)) for i in range(5)}
    recording = load_recording(responses, "s", video="film", durations={"film": 300}, tr=1)
    return FeatureSet({"film": rows}), recording, FeatureSet(values), 2 / signal.std(0)


@pytest.mark.parametrize("options", [{"hrf_peak": 5}, {"hrf_peak": 5, "smoothing": True}])
def test_amplitude_is_planted_gain_at_any_duration(array_study, options):
    training, recording, features, gains = array_study
    model = EncodingModel(detrend=False, **options).fit(training, recording)
    experiment = predict_amplitudes(model, list(features.values), features=features)
    expected = [rows["features"].mean(0) * gains for rows in features.values.values()]
    assert_amplitudes_equal(experiment.amplitude[:, :3], np.array(expected), 0.02)
    assert np.isnan(experiment.amplitude[:, 3]).all()


def test_contrasts_and_regions_match_scipy(array_study):
    training, recording, features, _ = array_study
    model = EncodingModel(hrf_peak=5).fit(training, recording)
    names = list(features.values)
    # A repeated member counts once.
    sets = {"b": [*names[8:], "b0"], "a": names[:8]}
    atlas = Atlas(recording.space, np.array([0, 1, 1, 1]), ["first", "rest"])
    options = {"features": features, "atlas": atlas, "groups": {"both": ["first", "rest"]}}
    experiment = predict_amplitudes(model, names, sets=sets, **options)
    amplitude = experiment.amplitude[:, :3].astype(float)
    test = stats.ttest_ind(amplitude[8:], amplitude[:8], equal_var=False)
    expected = {
        "contrast": amplitude[8:].mean(0) - amplitude[:8].mean(0),
        "contrast_t": test.statistic,
        "contrast_p": test.pvalue,
        "contrast_q": stats.false_discovery_control(test.pvalue),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(experiment.arrays[name], [[*values, np.nan]], rtol=1e-4)
    assert np.sign(experiment.contrast[0, :2]).tolist() == [-1, 1]
    assert experiment.contrasts[0]["name"] == "b vs a"
    assert "not the brain" in experiment.notes[-1]
    means = np.c_[amplitude.mean(1), amplitude[:, 0], amplitude[:, 1:].mean(1)]
    np.testing.assert_allclose(experiment.region_amplitude, means, atol=1e-5)
    region_p = stats.ttest_ind(means[8:], means[:8], equal_var=False).pvalue
    np.testing.assert_allclose(
        [r["contrast_p"]["b vs a"] for r in experiment.regions], region_p, 1e-4
    )
    assert [row["voxels"] for row in experiment.regions] == [3, 1, 2]
    sets = {"a": names[:1], "b": names[1:8], "c": names[8:]}
    experiment = predict_amplitudes(model, sets=sets, features=features)
    assert [row["name"] for row in experiment.contrasts] == [
        "a vs b + c",
        "b vs a + c",
        "c vs a + b",
    ]
    assert_amplitudes_equal(experiment.contrast[0, :3], amplitude[0] - amplitude[1:].mean(0))
    assert np.isnan(experiment.contrast_p[0]).all()


def test_common_model_gives_each_subjects_voxels(array_study, tmp_path):
    training, recording, features, _ = array_study
    options = {"video": "film", "durations": {"film": 300}, "tr": 1}
    other = load_recording(recording.responses[:, [2, 0, 1]], "t", **options)
    alignment = align_subjects({"s": [recording], "t": [other]})
    spans = [replace(r, run=replace(r.run, stop=200)) for r in (recording, other)]
    model = EncodingModel(hrf_peak=5).fit(training, spans, alignment=alignment)
    s, t = (predict_amplitudes(model, ["a0", "b0"], features=features, subject=n) for n in "st")
    assert_amplitudes_equal(t.amplitude, s.amplitude[:, [2, 0, 1]])
    assert t.cv_r.min() > 0.9
    assert (s.pooled_subjects, t.pooled_subjects) == (["t"], ["s"])
    t.save_figure("amplitude", tmp_path / "b0.svg", row=1)
    assert "b0" in (tmp_path / "b0.svg").read_text()


def test_invalid_experiments_are_rejected(tmp_path, array_study, vgg16_model):
    training, recording, features, _ = array_study
    model = EncodingModel(hrf_peak=5).fit(training, recording)
    convolved_model = EncodingModel(hemodynamics="none").fit(training, recording)
    images = write_images(tmp_path / "images", generate_frames(2, 0))
    sound = write_sound(tmp_path / "sound.wav", generate_melody(1, 0)[0])
    supplied = {"stimuli": "a0", "features": features}
    for tested_model, arguments, expected_message in [
        (vgg16_model, {"sets": {"a": images, "b": images / "0.png"}}, "on both sides"),
        (vgg16_model, {"sets": images}, "is in no subdirectory"),
        (vgg16_model, {"stimuli": images, "duration": 0}, "expected 0.1 to 60"),
        (vgg16_model, {"stimuli": [images, sound]}, "sound.wav has no part"),
        (vgg16_model, {}, "at least one stimulus"),
        (model, {"stimuli": images}, "expected the model's user-supplied spaces"),
        (model, supplied | {"duration": 2}, "applies to still images"),
        (model, supplied | {"contrasts": [{"a": "x", "b": "y"}]}, "expected labels of `sets`"),
        (convolved_model, supplied, "as convolved"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            predict_amplitudes(tested_model, **arguments)
