"""Parallel decoding and seeking, against the sequential decoder."""

import logging
import threading
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cinevox_science import InputError
from cinevox_science.features.extractor import Media
from cinevox_science.formats import frame_pipeline, frame_prefetching, video_segments
from cinevox_science.formats.frame_format import FrameFormat, FrameRequest, FrameSelection
from cinevox_science.formats.video import DECODING_VERSION, count_samples, probe_video
from tests.support.videos import generate_texture, write_video

FRAMES = [frame[:32, :48] for frame in generate_texture(150)]
MPEG_GOP = {"bf": "2", "g": "12", "sc_threshold": "1000000000"}
X264_GOP = {"x264-params": "keyint=15:scenecut=0", "preset": "veryfast"}
X264_OPEN_GOP = {"x264-params": "open-gop=1:keyint=16:scenecut=0:b-adapt=0:repeat-headers=1"}
X265_OPEN_GOP = {"x265-params": "keyint=16:scenecut=0:b-adapt=0:bframes=3:log-level=none"}
X265_OPEN_GOP["preset"] = "ultrafast"
VPX_GOP = {"g": "20", "deadline": "realtime"}
# By file name: the codec, its options, and whether the file is split.
ENCODINGS = {
    "h264.mp4": ("libx264", X264_GOP, True),
    "h264.mkv": ("libx264", X264_GOP | {"audio": ("mp2", 7)}, True),
    "h264.ts": ("libx264", X264_GOP, True),
    "h264.avi": ("libx264", X264_GOP, True),
    "h264.flv": ("libx264", X264_GOP, True),
    "interlaced.mov": ("libx264", X264_GOP | {"flags": "+ildct"}, True),
    "open.mp4": ("libx264", X264_OPEN_GOP, False),
    "refresh.mp4": ("libx264", {"x264-params": "keyint=15:intra-refresh=1"}, False),
    "hevc.mp4": ("libx265", X265_OPEN_GOP, True),
    "mpeg2.mpg": ("mpeg2video", MPEG_GOP, True),
    "mpeg2.ts": ("mpeg2video", MPEG_GOP, True),
    "mpeg4.avi": ("mpeg4", MPEG_GOP, True),
    "mpeg4.mkv": ("mpeg4", MPEG_GOP, True),
    "vp8.webm": ("libvpx", VPX_GOP, True),
    "vp9.webm": ("libvpx-vp9", VPX_GOP, True),
    "ffv1.mkv": ("ffv1", {"g": "10"}, True),
    "prores.mov": ("prores", {"pixel_format": "yuv422p10le"}, True),
    "wmv2.wmv": ("wmv2", {}, False),
}


@pytest.fixture(autouse=True, scope="module")
def use_short_segments():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(video_segments, "MIN_PACKET_COUNT", 35)
        patch.setattr(video_segments, "MIN_SECONDS", 1)
        yield


def write_encoding(directory, name, **overrides):
    codec, options, _ = ENCODINGS[name]
    # libx265 corrupts the heap when it encodes frames as small as `FRAMES`.
    frames = generate_texture(len(FRAMES)) if codec == "libx265" else FRAMES
    return write_video(directory / name, frames, 25, codec=codec, **options | overrides)


def select_all_kinds(duration, start_time=0):
    frame_format = FrameFormat((12, 16))
    stops = {
        FrameRequest("sampled", frame_format, 7): count_samples(duration, 7),
        FrameRequest("weighted", frame_format, 5): count_samples(duration, 5),
        FrameRequest("timed", frame_format): duration,
    }
    return [FrameSelection(r, r.get_position(start_time), s, duration) for r, s in stops.items()]


def read_samples(path, selections, worker_count):
    """Return the samples of each selection, and the message of the error that ended them."""
    samples = [[] for _ in selections]
    try:
        for index, (start, stop, frames) in frame_pipeline.iter_samples(
            path, selections, DECODING_VERSION, worker_count
        ):
            samples[index].append((start, stop, [(f.tobytes(), weight) for f, weight in frames]))
    except InputError as error:
        return samples, str(error)
    return samples, None


def assert_equals_sequential_decode(path, start_fraction=0.8):
    duration = probe_video(path).duration
    expected, error = read_samples(path, select_all_kinds(duration), 1)
    assert error is None
    assert read_samples(path, select_all_kinds(duration), 3) == (expected, None)
    selections = select_all_kinds(duration, start_fraction * duration)
    tails = [[x for x in xs if x[1] > s.start] for xs, s in zip(expected, selections, strict=True)]
    assert read_samples(path, selections, 2) == (tails, None)


def count_segments(path):
    with av.open(path) as container:
        return len(list(video_segments.iter_segments(container.streams.video[0])))


def write_packets(path, sources, start_index=0):
    """Concatenate the packets of `sources` from `start_index` on, under the first one's header."""
    with av.open(path, "w") as output:
        for index, source in enumerate(sources):
            with av.open(source) as container:
                if index == 0:
                    stream = output.add_stream_from_template(container.streams.video[0])
                for packet in [p for p in container.demux(video=0) if p.size][start_index:]:
                    offset = round(index * Fraction(len(FRAMES), 25) / packet.time_base)
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = stream
                    output.mux(packet)
    return path


@pytest.mark.parametrize("name", ENCODINGS)
def test_segments_equal_sequential_decode(tmp_path, caplog, name):
    caplog.set_level(logging.INFO, frame_pipeline.__name__)
    path = write_encoding(tmp_path, name)
    assert_equals_sequential_decode(path)
    assert (count_segments(path) > 1) == ENCODINGS[name][2]
    assert not caplog.messages


@pytest.mark.parametrize("name", ["bikes.mp4", "v_Basketball_g01_c01.avi"])
def test_public_video_equals_sequential_decode(public_data, caplog, name):
    caplog.set_level(logging.INFO, frame_pipeline.__name__)
    assert_equals_sequential_decode(public_data / "videos" / name)
    assert count_segments(public_data / "videos" / name) > 2
    assert not caplog.messages


@settings(max_examples=6)
@given(st.integers(0, 2**32), st.floats(0, 0.99), st.sampled_from(["h264.mkv", "vp9.webm"]))
def test_variable_rate_equals_sequential_decode(tmp_path_factory, seed, start_fraction, name):
    intervals = np.random.default_rng(seed).choice(
        [0.002, 0.017, 0.04, 0.9], 150, p=[0.3, 0.3, 0.35, 0.05]
    )
    path = write_encoding(tmp_path_factory.mktemp("video"), name, times=np.cumsum(intervals))
    assert_equals_sequential_decode(path, start_fraction)


@pytest.mark.parametrize("name", ["h264.ts", "mpeg2.ts"])
def test_cut_stream_equals_sequential_decode(tmp_path, name):
    path = write_packets(tmp_path / "cut.ts", [write_encoding(tmp_path, name)], start_index=7)
    assert_equals_sequential_decode(path)
    assert count_segments(path) > 1


def test_seek_uses_parameter_sets_that_changed_earlier(tmp_path):
    """The quantizer offset changes once, in band, so later keyframes are not self-contained."""
    sources = []
    for offset in (0, 8):
        options = {"x264-params": f"keyint=15:scenecut=0:bframes=0:chroma-qp-offset={offset}"}
        sources.append(write_video(tmp_path / f"{offset}.mp4", FRAMES, 25, **options))
    with av.open(sources[0]) as first, av.open(sources[1]) as second:
        extradata = second.streams.video[0].cctx.extradata
        # An avcC record has 6 header bytes, the SPS, a count and the PPS, each with a 16-bit size.
        pps = extradata[9 + int.from_bytes(extradata[6:8]) :]
        pps = bytes(2) + pps[: 2 + int.from_bytes(pps[:2])]
        with av.open(path := tmp_path / "a.mkv", "w") as output:
            stream = output.add_stream_from_template(first.streams.video[0])
            packets = [p for container in (first, second) for p in container.demux() if p.size]
            for index, source in enumerate(packets):
                packet = av.Packet(pps * (index == len(FRAMES)) + bytes(source))
                packet.stream, packet.time_base = stream, Fraction(1, 25)
                packet.pts, packet.dts, packet.is_keyframe = index, index, source.is_keyframe
                output.mux(packet)
    assert_equals_sequential_decode(path, start_fraction=0.95)


def test_resolution_change_equals_sequential_decode(tmp_path):
    larger = write_video(tmp_path / "b.ts", generate_texture(len(FRAMES)), 25, **X264_GOP)
    path = write_packets(tmp_path / "a.ts", [write_encoding(tmp_path, "h264.ts"), larger])
    assert_equals_sequential_decode(path)


def test_false_keyframes_fall_back_to_sequential_decode(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, frame_pipeline.__name__)
    indices = iter(range(10**6))
    monkeypatch.setattr(
        video_segments._SplitRule, "add_packet", lambda *_: next(indices) % 50 == 49
    )
    assert_equals_sequential_decode(write_encoding(tmp_path, "mpeg4.mkv", bf="0", g="300"))
    assert len(caplog.messages) == 2


def test_decoding_past_the_last_frame_leaves_the_log_settings(tmp_path, monkeypatch):
    """Changing them while another segment's decoder logs an error can crash the process."""
    path, levels = write_encoding(tmp_path, "h264.mp4"), []
    monkeypatch.setattr(av.logging, "set_level", levels.append)
    _, error = read_samples(path, select_all_kinds(len(FRAMES) / 25 + 1), 3)
    assert "frames end at second 6" in error
    assert levels == []


def test_segment_above_the_size_limit_continues_to_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(video_segments, "MAX_BYTE_COUNT", 80_000)
    path = write_video(tmp_path / "a.mkv", [FRAMES[0] * 0] * 40 + FRAMES, 25, codec="ffv1", g="10")
    assert count_segments(path) == 2
    assert_equals_sequential_decode(path)


@pytest.mark.parametrize("name", ["h264.mp4", "mpeg4.avi", "mpeg2.mpg", "vp9.webm"])
def test_damage_gives_the_sequential_samples_and_error(tmp_path, name):
    path, rng = write_encoding(tmp_path, name), np.random.default_rng(0)
    content, selections = path.read_bytes(), select_all_kinds(probe_video(path).duration)
    errors = []
    for offset in rng.integers(len(content) // 3, len(content) * 4 // 5, 4):
        path.write_bytes(content[:offset] + rng.bytes(300) + content[offset + 300 :])
        expected = read_samples(path, selections, 1)
        assert read_samples(path, selections, 3) == expected
        errors.append(expected[1])
    assert any(errors)


def test_seek_skips_earlier_segments(tmp_path, monkeypatch):
    path, timestamps = write_encoding(tmp_path, "ffv1.mkv"), []
    limit_packets = frame_prefetching.SamplePrefetcher.limit_packets

    def record_packets(prefetcher, packets):
        for packet in limit_packets(prefetcher, packets):
            timestamps.append(packet.pts)
            yield packet

    monkeypatch.setattr(frame_prefetching.SamplePrefetcher, "limit_packets", record_packets)
    assert len(list(Media(path, 6, DECODING_VERSION).sample_frames(5, 8, start=26))) == 4
    # Segments have 40 frames. The one before the start is decoded for comparison.
    assert min(filter(None, timestamps)) == 80 * 40


def test_threads_end_with_the_reader(tmp_path):
    media = Media(write_encoding(tmp_path, "ffv1.mkv"), 6, DECODING_VERSION, worker_count=3)
    threads, frames = set(threading.enumerate()), media.sample_frames(25, 256)
    next(frames)
    assert len(set(threading.enumerate()) - threads) == 3
    del frames
    assert set(threading.enumerate()) <= threads


def test_timed_frames_and_phase_follow_timestamps(tmp_path):
    times = [0, 0.1, 0.15, 0.9, 1.0]
    frames = [np.full((16, 16, 3), 50 * index, np.uint8) for index in range(5)]
    media = Media(write_video(tmp_path / "a.mkv", frames, 10, times=times), 1.1, DECODING_VERSION)
    timed_frames = [(round(f.mean() / 50), a, b) for f, a, b in media.iter_timed_frames(8, 0.12)]
    assert timed_frames == [(1, 0.1, 0.15), (2, 0.15, 0.9), (3, 0.9, 1.0), (4, 1.0, 1.1)]
    samples = media.sample_frames(4, 8, phase=Fraction(1, 2))
    assert [round(frame.mean() / 50) for frame in samples] == [1, 2, 2, 2]
    with pytest.raises(InputError, match=r"frames end at second 1\.\d"):
        list(replace(media, duration=3).iter_timed_frames(8))


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("resample", ["fast", "bicubic"])
def test_frame_format_matches_pillow(tmp_path, degrees, resample):
    frames = [
        np.asarray(Image.fromarray(FRAMES[0][::6, ::6]).resize((201, 151), Image.BICUBIC))
    ] * 2
    options = {"pixel_format": "yuv444p", "display_rotation": {"degrees": degrees}}
    path = write_video(tmp_path / "a.mp4", frames, **options)
    with av.open(path) as container:
        image = next(container.decode(video=0)).to_image().rotate(degrees, expand=True)
    size, box = ((40, 53), (4, 10, 36, 42)) if degrees else ((53, 40), (10, 4, 42, 36))
    expected = image.resize(size, Image.BILINEAR if resample == "fast" else Image.BICUBIC).crop(box)
    frame_format = FrameFormat(shortest_edge=40, crop=(32, 32), resample=resample)
    frame = next(Media(path, 0.4, DECODING_VERSION).sample_frames(1, frame_format))
    assert np.abs(frame.astype(int) - expected).max() <= (2 if resample == "fast" else 0)
