"""Sound on the picture's clock, sound files, still images, and the space `audio-spectrum`."""

import av
import numpy as np
import pytest
import scipy.signal
from PIL import Image

from cinevox_science import EncodingModel, extract_features, load_recording
from cinevox_science.errors import InputError
from cinevox_science.features import audio_spectrum
from cinevox_science.features.extractor import ExtractionCheckpoint, Media
from cinevox_science.formats.media import probe_media, read_image
from cinevox_science.formats.video import DECODING_VERSION
from tests.support.simulation import simulate_bold
from tests.support.sounds import (
    SAMPLE_RATE,
    add_audio_stream,
    encode_samples,
    generate_click,
    generate_flash,
    generate_melody,
    generate_tone,
    write_film,
    write_sound,
)

RATE = 16_000
SOUND_FORMATS = [
    ("a.wav", "pcm_s16le"),
    ("a.flac", "flac"),
    ("a.mp3", "libmp3lame"),
    ("a.ogg", "libopus"),
    ("a.m4a", "aac"),
]


def load_media(path):
    return Media(path, probe_media(path).duration, DECODING_VERSION)


def read_samples(path, *bounds):
    return np.concatenate(list(load_media(path).iter_audio(RATE, *bounds)))


def extract_spectrum(media, checkpoint=None):
    extractor = audio_spectrum.SpectrumExtractor()
    chunks = extractor.iter_chunks(media, checkpoint or ExtractionCheckpoint())
    return np.vstack([chunk["spectrum"] for chunk in chunks])


def generate_noise(duration, rate=SAMPLE_RATE):
    return np.random.default_rng(0).normal(0, 0.1, round(duration * rate))


@pytest.mark.parametrize(
    ("name", "codec"),
    [*SOUND_FORMATS, ("a.wav", "pcm_u8"), ("a.wav", "pcm_s24le"), ("a.aiff", "pcm_s16be")],
)
def test_sound_file_starts_at_its_first_sample(tmp_path, name, codec):
    has_cover_art = codec in ("flac", "libmp3lame", "aac")
    cover_art = np.zeros((16, 16, 3), np.uint8) if has_cover_art else None
    path = write_sound(tmp_path / name, generate_click(2, 1.25), codec, cover_art=cover_art)
    info, samples = probe_media(path), read_samples(path)
    assert (info.kind, info.duration, info.has_sound) == ("sound", 2, True)
    np.testing.assert_allclose(samples, generate_click(2, 1.25, RATE), atol=0.06)


@pytest.mark.parametrize("start_times", [(0, 0), (0.8, 0), (0, 0.8)])
@pytest.mark.parametrize(
    ("name", "codecs"),
    [
        ("a.mp4", ("libx264", "aac")),
        ("a.mkv", ("libx264", "libmp3lame")),
        ("a.webm", ("libvpx", "libopus")),
        ("a.ts", ("libx264", "mp2")),
    ],
)
def test_click_and_flash_are_in_the_same_row(tmp_path, name, codecs, start_times):
    # Each is near one end of row 1, so an error of 60 ms in either direction changes a row.
    for time in (1.04, 1.92):
        click = generate_click(3, time + 0.02 + start_times[0] - start_times[1])
        frames = generate_flash(3, time)
        path = write_film(tmp_path / name, frames, click, codecs=codecs, start_times=start_times)
        media = load_media(path)
        luminance = [
            sum(frame.mean() * seconds for frame, seconds in interval)
            for interval in media.iter_weighted_frames(1, 32)
        ]
        assert np.argmax(luminance) == extract_spectrum(media)[:, -1].argmax() == 1
        assert read_samples(path).argmax() / RATE == pytest.approx(time + 0.02, abs=0.002)


def test_avi_with_reordered_frames_has_no_offset(tmp_path):
    frames, click = generate_flash(2, 1.2), generate_click(2, 1.2)
    path = write_film(tmp_path / "a.avi", frames, click, codecs=("libx264", "pcm_s16le"))
    assert read_samples(path).argmax() == 1.2 * RATE


@pytest.mark.parametrize("sound_duration", [1, 5])
def test_sound_has_the_duration_of_the_picture(tmp_path, sound_duration):
    tone, codecs = generate_tone(sound_duration, 440), ("libx264", "flac")
    path = write_film(tmp_path / "a.mkv", generate_flash(3, 0), tone, codecs=codecs)
    expected = np.zeros(5 * RATE)
    tone = generate_tone(min(sound_duration, 3), 440, RATE)
    expected[RATE : RATE + len(tone)] = tone
    errors = np.abs(read_samples(path, -RATE, 4 * RATE) - expected)
    assert len(read_samples(path)) == 3 * RATE
    # The resampler rings for a few samples at the tone's ends.
    assert (errors > 0.002).sum() < 10


def test_gap_in_timestamps_is_silence(tmp_path):
    samples = generate_click(4, 3.5) + generate_tone(4, 200) / 10
    frames = generate_flash(4, 0)
    path = write_film(tmp_path / "a.mkv", frames, samples, keep_packet=lambda t: not 1 < t < 2.5)
    actual = read_samples(path)
    assert not actual[round(1.1 * RATE) : round(2.4 * RATE)].any()
    assert actual.argmax() / RATE == pytest.approx(3.5, abs=0.002)


@pytest.mark.parametrize(
    ("layout", "gains", "expected_gain"),
    [
        ("stereo", [1, 1], 1),
        ("stereo", [0, 1], 0.5),
        ("5.1", [0, 0, 1, 0, 0, 0], 1 / (2 + 2**0.5)),
        ("5.1", [1, 1, 1, -1, 1, 1], 1),
        ("hexadecagonal", [1] * 16, 1),
    ],
)
def test_channels_are_mixed(tmp_path, layout, gains, expected_gain):
    tone = generate_tone(0.5, 440, RATE)
    path = write_sound(tmp_path / "a.wav", np.outer(gains, tone), rate=RATE, layout=layout)
    np.testing.assert_allclose(read_samples(path), expected_gain * tone, atol=1e-4)


def test_planar_channels_are_mixed(tmp_path):
    samples = np.tile(generate_click(1, 0.5), (8, 1))
    path = write_sound(tmp_path / "a.m4a", samples, "aac", layout="7.1")
    np.testing.assert_allclose(read_samples(path), generate_click(1, 0.5, RATE), atol=0.06)


def test_default_stream_is_read(tmp_path):
    with av.open(str(path := tmp_path / "a.mka"), "w") as container:
        streams = [add_audio_stream(container, "flac") for _ in range(3)]
        streams[1].disposition = av.stream.Disposition.default
        for index, stream in enumerate(streams):
            container.mux(encode_samples(stream, generate_click(1, 0.25 * (index + 1))))
    assert read_samples(path).argmax() == 0.5 * RATE


@pytest.mark.parametrize(("second_rate", "second_start"), [(32_000, 3), (48_000, 2.008)])
def test_change_of_rate_or_layout_keeps_the_clock(tmp_path, second_rate, second_start):
    parts = [(48_000, "mono", 1, 0.5), (second_rate, "stereo", 2, 0.25)]
    with (path := tmp_path / "a.ts").open("wb") as file:
        for index, (rate, layout, channel_count, time) in enumerate(parts):
            with av.open(file, "w", format="mpegts") as container:
                stream = add_audio_stream(container, "mp2", rate, layout)
                samples = np.tile(generate_click(1, time, rate), (channel_count, 1))
                container.mux(encode_samples(stream, samples, second_start if index else 1))
    peaks, _ = scipy.signal.find_peaks(read_samples(path), height=0.3, distance=RATE // 10)
    assert np.diff(peaks) / RATE == pytest.approx([second_start - 1.25], abs=0.002)


@pytest.mark.parametrize(("name", "codec"), SOUND_FORMATS)
def test_damaged_sound_file_is_rejected(tmp_path, name, codec):
    content = (path := write_sound(tmp_path / name, generate_noise(3), codec)).read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle])
    with pytest.raises(InputError, match=r"truncated (at second 1\.|before its index)"):
        probe_media(path)
    if codec != "pcm_s16le":
        path.write_bytes(content[:middle] + bytes(3000) + content[middle + 3000 :])
        with pytest.raises(InputError, match=r"damaged or truncated at second 1\."):
            probe_media(path)


def test_unsupported_sound_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="s64 samples"):
        probe_media(write_sound(tmp_path / "a.wav", generate_noise(1), "pcm_s64le"))
    with pytest.raises(InputError, match="at 100 Hz"):
        probe_media(write_sound(tmp_path / "a.wav", generate_noise(1, 100), rate=100))
    with pytest.raises(InputError, match="longer than the limit of 1 s"):
        probe_media(write_sound(tmp_path / "a.wav", generate_noise(2)), max_seconds=1)


def test_damaged_soundtrack_fails_only_when_it_is_read(tmp_path):
    path = write_film(tmp_path / "a.mp4", generate_flash(3, 0), generate_noise(3))
    with av.open(path) as container:
        packet = next(p for p in container.demux(audio=0) if p.pts * p.time_base > 2)
        offset, size = packet.pos, packet.size
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * size)
    media = load_media(path)
    with pytest.raises(InputError, match=r"sound is damaged or truncated at second 2\.0"):
        extract_spectrum(media)


def test_stimulus_without_the_required_part_is_rejected(tmp_path):
    silent = write_film(tmp_path / "a.mp4", generate_flash(2, 0), np.zeros(2 * SAMPLE_RATE))
    with pytest.raises(InputError, match=r"requires sound, but 'a\.mp4' has no audio stream, or a"):
        extract_features(silent, "audio-spectrum")
    with pytest.raises(InputError, match="has no sound"):
        read_samples(silent)
    with pytest.raises(InputError, match=r"vgg16 requires frames, but 'a\.wav' is not a video"):
        extract_features(write_sound(tmp_path / "a.wav", generate_noise(1)), "vgg16")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="still image"):
        extract_features(tmp_path / "a.png", "audio-spectrum")


def test_spectrum_matches_scipy_and_resumes(tmp_path):
    from transformers.audio_utils import mel_filter_bank

    samples = generate_noise(18.5, RATE) * np.geomspace(1e-3, 1, round(18.5 * RATE))
    samples[3 * RATE - 200 : 4 * RATE + 200] = 0
    media = load_media(write_sound(tmp_path / "a.wav", samples, "pcm_f32le", RATE))
    _, _, density = scipy.signal.spectrogram(
        np.pad(samples, 120), RATE, "hann", nperseg=400, noverlap=240, detrend=False
    )
    power = density.T * RATE / 400
    filters = mel_filter_bank(201, 64, 50, 8000, RATE, mel_scale="slaney")
    levels = 10 * np.log10(1 + np.column_stack([power @ filters / 1e-7, power.sum(1) / 1e-6]))
    expected = [levels[start : start + 100].mean(0) for start in range(0, len(levels), 100)]
    actual = extract_spectrum(media)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert not actual[3].any()
    np.testing.assert_allclose(extract_spectrum(media, ExtractionCheckpoint(11)), actual[11:], 1e-5)


def test_model_of_sound_files_predicts_pitch_and_rejects_a_copy(tmp_path):
    recordings, rng = {}, np.random.default_rng(0)
    for seed, name in enumerate(["train.wav", "test.wav"]):
        samples, indicators = generate_melody(120, seed, 8000)
        if name == "test.wav":
            # Bands that are silent in training must not be amplified.
            samples += generate_tone(120, 3500, 8000) / 10
        path = write_sound(tmp_path / name, samples, rate=8000)
        responses = simulate_bold(indicators, np.arange(120), offset=0.5)
        responses += rng.normal(0, 0.02, responses.shape)
        recordings[name] = load_recording(responses, "s", video=path, tr=1)
    (copy_path := tmp_path / "copy.wav").write_bytes((tmp_path / "train.wav").read_bytes())
    features = extract_features(sorted(tmp_path.glob("*.wav")), "audio-spectrum")
    model = EncodingModel().fit(features, [recordings["train.wav"]])
    assert model.evaluate(features, [recordings["test.wav"]]).r.min() > 0.9
    with pytest.raises(InputError, match="training"):
        model.evaluate(features, [load_recording(responses, "s", video=copy_path, tr=1)])


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_still_image_is_read_in_its_exif_orientation(tmp_path, name):
    pixels, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    pixels[:, :32], exif[0x0112] = 255, 6  # The left edge is displayed at the top.
    Image.fromarray(pixels).save(path := tmp_path / name, exif=exif)
    info = probe_media(path)
    assert (info.kind, info.width, info.height) == ("image", 32, 64)
    np.testing.assert_allclose(read_image(path)[[8, 56], 16], [[255] * 3, [0] * 3], atol=3)
    with pytest.raises(InputError, match="limit of 2,000 pixels"):
        probe_media(path, max_pixels=2000)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        probe_media(path)


def test_image_depth_transparency_and_animation(tmp_path):
    Image.fromarray(np.full((4, 4), 0x4000, np.uint16)).save(path := tmp_path / "a.png")
    assert (read_image(path) == 0x40).all()
    Image.new("RGBA", (4, 4)).save(path)
    assert (read_image(path) == 128).all()
    Image.new("L", (4, 4)).save(path, save_all=True, append_images=[Image.new("L", (4, 4), 9)])
    with pytest.raises(InputError, match="animated"):
        probe_media(path)
