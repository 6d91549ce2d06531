"""Excerpts are decoded with PyAV alone and compared with the times planted in the source."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from cinevox_science.errors import InputError
from cinevox_science.formats.excerpt import encode_excerpt
from cinevox_science.formats.media import MediaInfo, probe_media
from tests.support.sounds import generate_click, generate_flash, write_film, write_sound
from tests.support.videos import generate_numbered_frames, read_frame_number, write_video


def decode_frames(content):
    with av.open(io.BytesIO(content)) as container:
        assert container.streams.video[0].cctx.name == "h264"
        return [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]


def find_click_time(content):
    with av.open(io.BytesIO(content)) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return frames[0].time + np.abs(samples).argmax() / frames[0].sample_rate


@pytest.mark.parametrize(
    ("name", "codec", "rate", "first_time"),
    [
        ("a.avi", "mpeg4", 25, None),
        ("a.mkv", "ffv1", Fraction(1, 2), None),
        ("a.mp4", "libx264", 20, 10),
    ],
)
def test_excerpt_shows_each_frame_at_its_stimulus_time(tmp_path, name, codec, rate, first_time):
    frame_count = int(12 * rate)
    times = first_time and first_time + np.arange(frame_count) / rate
    frames = generate_numbered_frames(frame_count)
    path = write_video(tmp_path / name, frames, rate, codec=codec, times=times)
    content = encode_excerpt(path, info := probe_media(path), 9.01, 10)
    decoded = decode_frames(content)
    assert decoded[0][0] == 0 and decoded[-1][0] == pytest.approx(2.99, abs=0.1)
    for time, frame in decoded:
        assert read_frame_number(frame) == int((9.01 + time) * rate)
    assert encode_excerpt(path, info, 9.01, 10) == content


def test_sound_and_frames_stay_synchronized(tmp_path):
    path = tmp_path / "film.mp4"
    write_film(path, generate_flash(4, 2.4), generate_click(4, 2.4))
    content = encode_excerpt(path, info := probe_media(path), 1, 2)
    assert max(decode_frames(content), key=lambda item: item[1].mean())[0] == pytest.approx(1.4)
    assert find_click_time(content) == pytest.approx(1.4, abs=0.002)
    with av.open(io.BytesIO(encode_excerpt(path, info, 1, 2, includes_sound=False))) as container:
        assert not container.streams.audio
    write_sound(path := tmp_path / "sound.wav", generate_click(4, 2.4))
    content = encode_excerpt(path, probe_media(path), 2, 1, includes_sound=False)
    assert find_click_time(content) == pytest.approx(0.4, abs=0.002)


def test_odd_sizes_and_colors_are_reproduced(tmp_path):
    frames = [np.full((33, 47, 3), (200, 40, 90), np.uint8)] * 3
    path = write_video(tmp_path / "a.mkv", frames, codec="ffv1", pixel_format="bgr0")
    _, frame = decode_frames(encode_excerpt(path, info := probe_media(path), 0, 1))[0]
    assert frame.shape == (34, 48, 3)
    np.testing.assert_allclose(frame.mean((0, 1)), (200, 40, 90), atol=4)
    with pytest.raises(InputError, match=r"`start` is 5 s, but the stimulus lasts 0\.6 s"):
        encode_excerpt(path, info, 5, 1)
    with pytest.raises(InputError, match="still image"):
        encode_excerpt(path, MediaInfo("image"), 0, 1)
