import math
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cinevox_science import InputError
from cinevox_science.formats.video import count_samples, probe_video, sample_frames
from tests.support.videos import (
    generate_numbered_frames,
    read_frame_number,
    write_cyclic_video,
    write_video,
)

# Numbered frames at 10 Hz with three static intervals, encoded by libtheora, which PyAV lacks.
THEORA_PATH = Path(__file__).parent / "data" / "static_intervals.ogv"


def generate_noise_frames(frame_count):
    return list(np.random.default_rng(0).integers(0, 255, (frame_count, 64, 64, 3), np.uint8))


def sample_frame_numbers(path, rate=5):
    sample_count = count_samples(probe_video(path).duration, rate)
    return [read_frame_number(frame) for frame in sample_frames(path, rate, 64, sample_count)]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.mov", "libx264", {"pixel_format": "yuv420p10le"}),
        ("a.mkv", "ffv1", {"pixel_format": "gray"}),
        ("a.webm", "libvpx-vp9", {}),
        ("xvid.avi", "mpeg4", {"bf": "2"}),
        ("h264.avi", "libx264", {"bf": "3"}),
        ("a.mpg", "mpeg2video", {"bf": "2"}),
        ("a.ts", "libx264", {}),
        ("a.flv", "libx264", {}),
        ("a.wmv", "wmv2", {}),
    ],
)
def test_sampling_returns_displayed_frame_in_each_container(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, generate_numbered_frames(100), 25, codec=codec, **options)
    assert probe_video(path).duration == pytest.approx(4, abs=0.001)
    assert sample_frame_numbers(path) == list(range(0, 100, 5))


@pytest.mark.long
def test_ntsc_rate_does_not_drift_in_an_hour(tmp_path):
    rate, period = Fraction(30000, 1001), 251
    path = write_cyclic_video(tmp_path / "a.mp4", 107_893, rate, period)
    expected = [math.floor(Fraction(index, 5) * rate) % period for index in range(18_001)]
    assert sample_frame_numbers(path) == expected


@settings(max_examples=15)
@given(st.lists(st.integers(5, 1500), min_size=3, max_size=25), st.integers(0, 20_000))
def test_sampling_handles_variable_rate_and_start_offset(tmp_path_factory, intervals_ms, start_ms):
    times_ms = np.cumsum([0, *intervals_ms])
    path = tmp_path_factory.mktemp("video") / "a.mkv"
    write_video(
        path, generate_numbered_frames(len(times_ms)), 25, times=(times_ms + start_ms) / 1000
    )
    frame_numbers = sample_frame_numbers(path)
    assert len(frame_numbers) * 200 > times_ms[-1]
    sample_times_ms = 200 * np.arange(len(frame_numbers))
    assert frame_numbers == [int((times_ms <= time_ms).sum()) - 1 for time_ms in sample_times_ms]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_rotation_is_applied(tmp_path, degrees, is_mirrored):
    frame = np.zeros((32, 64, 3), np.uint8)
    frame[:16, :32] = 255
    rotation = {"degrees": degrees, "hflip": is_mirrored}
    path = write_video(tmp_path / "a.mp4", [frame] * 2, display_rotation=rotation)
    expected = np.rot90(frame, degrees // 90)[:, :: -1 if is_mirrored else 1]
    info = probe_video(path)
    assert (info.height, info.width) == expected.shape[:2]
    corners = np.ix_([0, -1], [0, -1])
    assert np.array_equal(
        next(sample_frames(path, 1, 32, 1))[corners] > 127, expected[corners] > 127
    )


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv444p10le"])
def test_color_is_preserved_in_each_pixel_format(tmp_path, pixel_format):
    frame = np.full((32, 32, 3), (200, 40, 90), np.uint8)
    path = write_video(tmp_path / "a.mp4", [frame] * 2, pixel_format=pixel_format)
    assert np.abs(next(sample_frames(path, 1, 32, 1)).astype(int) - frame).max() <= 3


@pytest.mark.parametrize(
    ("name", "duration", "size"),
    [
        ("bbb_800x640_768kbps_30fps_avc_2b_firstpts_10_sec.mp4", 4.0, (800, 640)),
        ("dolbyVision-hdr.MOV", 0.12, (720, 1280)),
        ("no_duration.webm", 4.94, (1280, 720)),
        ("big_buck_bunny_0_30.webm", 30.0, (1280, 720)),
        ("bikes.mp4", 10.0, (640, 272)),
        ("chaplin.mp4", 9.64, (640, 360)),
        ("v_Basketball_g01_c01.avi", 4.70, (320, 240)),
    ],
)
def test_public_videos_have_expected_duration_and_size(public_data, name, duration, size):
    info = probe_video(public_data / "videos" / name)
    assert info.duration == pytest.approx(duration, abs=0.02)
    assert (info.width, info.height) == size
    assert len(sample_frame_numbers(public_data / "videos" / name)) == math.ceil(duration * 5)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("corruption", ["truncated", "zeroed"])
def test_corrupt_video_is_rejected(tmp_path, name, corruption):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = write_video(
        tmp_path / name, generate_noise_frames(100), 10, muxer_options=options, g="10"
    )
    content = path.read_bytes()
    offset, byte_count = len(content) // 2, len(content) // 8
    zeroed_tail = bytes(byte_count) + content[offset + byte_count :]
    path.write_bytes(content[:offset] + (zeroed_tail if corruption == "zeroed" else b""))
    with pytest.raises(InputError, match=r"second \d"):
        sample_frame_numbers(path)


@pytest.mark.parametrize(
    ("name", "codec", "audio_codec"),
    [
        ("a.wmv", "wmv2", "wmav2"),
        ("a.mkv", "libx264", "mp2"),
        ("a.mp4", "libx264", "aac"),
        ("a.mpg", "mpeg2video", "mp2"),
        ("a.flv", "libx264", "aac"),
    ],
)
def test_longer_audio_track_does_not_change_duration(tmp_path, name, codec, audio_codec):
    path = write_video(
        tmp_path / name, generate_numbered_frames(100), 25, codec=codec, audio=(audio_codec, 7)
    )
    assert probe_video(path).duration == pytest.approx(4, abs=0.001)
    assert sample_frame_numbers(path) == list(range(0, 100, 5))


@pytest.mark.parametrize(
    ("name", "codec", "audio"),
    [
        ("a.avi", "mpeg4", None),
        ("a.wmv", "wmv2", ("wmav2", 4)),
        # FFmpeg estimates this file's duration from the audio bit rate, several times too long.
        ("a.mkv", "ffv1", ("mp2", 4)),
        ("a.flv", "libx264", None),
    ],
)
def test_video_written_to_a_pipe_is_fully_decoded(tmp_path, name, codec, audio):
    path = write_video(
        tmp_path / name,
        generate_numbered_frames(100),
        25,
        codec=codec,
        audio=audio,
        is_seekable=False,
    )
    assert probe_video(path).duration == pytest.approx(4, abs=0.001)
    assert sample_frame_numbers(path) == list(range(0, 100, 5))


def test_empty_theora_packets_repeat_a_frame():
    assert probe_video(THEORA_PATH).duration == pytest.approx(5.1)
    expected = [0] * 10 + [*range(1, 10)] + [10] * 12 + [*range(11, 20)] + [19] * 11
    assert sample_frame_numbers(THEORA_PATH, 10) == expected


def test_empty_avi_chunks_repeat_the_last_frame(tmp_path):
    source = write_video(tmp_path / "source.avi", generate_numbered_frames(10), 5, codec="mpeg4")
    with av.open(source) as container, av.open(tmp_path / "a.avi", "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        stream.time_base = Fraction(1, 5)
        packets = [packet for packet in container.demux() if packet.size]
        for index, packet in enumerate(packets + [av.Packet(0) for _ in range(10)]):
            packet.stream, packet.time_base = stream, Fraction(1, 5)
            packet.pts = packet.dts = index
            output.mux(packet)
    assert sample_frame_numbers(tmp_path / "a.avi") == [*range(10)] + [9] * 10


def write_stream_copy(source, path, start_index):
    """Copy the packets from index `start_index` on, as `ffmpeg -ss ... -c copy` does."""
    with av.open(source) as container, av.open(path, "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        for packet in [packet for packet in container.demux() if packet.size][start_index:]:
            packet.stream = stream
            output.mux(packet)
    return path


MPEG_OPEN_GOP = {"bf": "2", "g": "24", "sc_threshold": "1000000000"}
X264_OPEN_GOP = {"x264-params": "open-gop=1:keyint=24:scenecut=0:b-adapt=0:repeat-headers=1"}
X265_OPEN_GOP = {"x265-params": "keyint=24:scenecut=0:b-adapt=0:bframes=3:log-level=none"}


@pytest.mark.parametrize(
    ("name", "codec", "options", "leading_packet_count"),
    [
        ("a.mpg", "mpeg2video", MPEG_OPEN_GOP, 0),
        ("a.mpg", "mpeg2video", MPEG_OPEN_GOP, 9),
        ("a.ts", "mpeg2video", MPEG_OPEN_GOP, 0),
        ("a.mkv", "mpeg2video", MPEG_OPEN_GOP, 0),
        ("a.mkv", "mpeg4", MPEG_OPEN_GOP, 0),
        ("a.mkv", "libx264", X264_OPEN_GOP, 0),
        ("a.ts", "libx264", X264_OPEN_GOP, 0),
        ("a.ts", "libx264", X264_OPEN_GOP, 9),
        ("a.mkv", "libx265", X265_OPEN_GOP, 0),
    ],
)
def test_stream_copy_starts_at_first_keyframe(tmp_path, name, codec, options, leading_packet_count):
    """Frame 24 is a keyframe. The B-frames stored after it depend on frames before the cut."""
    source = tmp_path / f"source{Path(name).suffix}"
    write_video(source, generate_numbered_frames(74), 25, codec=codec, **options)
    with av.open(source) as container:
        keyframe_index = np.flatnonzero([packet.is_keyframe for packet in container.demux()])[1]
    assert keyframe_index < 24
    path = write_stream_copy(source, tmp_path / name, keyframe_index - leading_packet_count)
    assert probe_video(path).duration == pytest.approx(2, abs=0.001)
    assert sample_frame_numbers(path, 25) == list(range(24, 74))
    if not leading_packet_count:
        # Durations stored by earlier releases include the undecodable B-frames.
        *_, last_frame = sample_frames(path, 25, 64, 74 - keyframe_index, decoding_version=1)
        assert read_frame_number(last_frame) == 73
    with pytest.raises(InputError, match="frames end at second 2"):
        list(sample_frames(path, 25, 64, 56))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wmv", {"codec": "wmv2", "audio": ("wmav2", 7)}),
        ("a.avi", {"codec": "mpeg4", "audio": ("mp2", 4), "is_seekable": False}),
        ("a.mkv", {"is_seekable": False}),
        ("a.flv", {"audio": ("aac", 4), "is_seekable": False}),
        ("a.ts", {"audio": ("mp2", 4)}),
    ],
)
def test_truncation_is_rejected_without_a_declared_duration(tmp_path, name, options):
    path = write_video(tmp_path / name, generate_noise_frames(100), 25, **options)
    content = path.read_bytes()
    for fraction in np.linspace(0.2, 0.9, 8):
        path.write_bytes(content[: int(len(content) * fraction) | 1])
        with pytest.raises(InputError, match=r"second \d"):
            probe_video(path)


def test_truncated_or_damaged_ogg_is_rejected(tmp_path):
    content = THEORA_PATH.read_bytes()
    last_page_offset = content.rindex(b"OggS")
    previous_page_offset = content.rindex(b"OggS", 0, last_page_offset)
    zeroed_content = (
        content[: previous_page_offset + 40] + bytes(20) + content[previous_page_offset + 60 :]
    )
    for corrupt_content in (content[:-5], content[:last_page_offset], zeroed_content):
        (tmp_path / "a.ogv").write_bytes(corrupt_content)
        with pytest.raises(InputError, match=r"second \d"):
            probe_video(tmp_path / "a.ogv")


@pytest.mark.parametrize(
    ("name", "options"), [("a.avi", {}), ("a.avi", {"is_seekable": False}), ("a.flv", {})]
)
def test_video_with_one_missing_frame_is_rejected(tmp_path, name, options):
    """Each frame is a keyframe, so only the container shows that one is missing."""
    codec = "mjpeg" if name == "a.avi" else "flv"
    pixel_format = "yuvj420p" if name == "a.avi" else "yuv420p"
    path = write_video(
        tmp_path / name,
        generate_numbered_frames(200),
        25,
        codec=codec,
        pixel_format=pixel_format,
        g="1",
        **options,
    )
    with av.open(path) as container:
        packet = list(container.demux())[150]
    content = bytearray(path.read_bytes())
    content[packet.pos - 8 : packet.pos + 16] = bytes(24)
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"second \d"):
        probe_video(path)


def test_concatenated_files_are_rejected(tmp_path):
    path = write_video(tmp_path / "a.mpg", generate_numbered_frames(100), 25, codec="mpeg2video")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match=r"timestamps restart at second (3\.9|4\.0)"):
        probe_video(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv"])
def test_non_utf8_metadata_is_accepted(tmp_path, name):
    source = write_video(tmp_path / f"source-{name}", generate_numbered_frames(10))
    with av.open(source) as container, av.open(tmp_path / name, "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        output.metadata["title"] = stream.metadata["title"] = "caf_marker"
        for packet in list(container.demux())[:-1]:
            packet.stream = stream
            output.mux(packet)
    content = (tmp_path / name).read_bytes()
    assert b"caf_marker" in content
    (tmp_path / name).write_bytes(content.replace(b"caf_marker", b"caf\xe9marker"))
    assert sample_frame_numbers(tmp_path / name) == list(range(10))


def test_concat_playlist_is_rejected(tmp_path):
    write_video(tmp_path / "private.mp4", generate_numbered_frames(5))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(InputError, match="not a video"):
        probe_video(tmp_path / "a.mp4")


def test_audio_only_file_is_rejected(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux([*stream.encode(silence), *stream.encode()])
    with pytest.raises(InputError, match="audio only"):
        probe_video(tmp_path / "a.mp4")


def test_probe_enforces_pixel_and_duration_limits(tmp_path):
    path = write_video(tmp_path / "a.mp4", generate_numbered_frames(50))
    with pytest.raises(InputError, match="64×32; the limit is 1,000"):
        probe_video(path, max_pixels=1000)
    with pytest.raises(InputError, match="limit of 5 s"):
        probe_video(path, max_seconds=5)
