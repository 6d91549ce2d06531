"""Writers of small videos with known content."""

from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np


def write_video(
    path,
    frames,
    rate=5,
    *,
    times=None,
    codec="libx264",
    pixel_format="yuv420p",
    display_rotation=None,
    audio=None,
    muxer_options=None,
    is_seekable=True,
    **encoder_options,
):
    """Encode uint8 RGB `frames` at `rate` Hz or, if `times` is set, at those times in seconds.

    `audio=(codec, duration_seconds)` adds a silent track. `is_seekable=False` writes as to a pipe.
    """
    with _open_output(path, muxer_options, is_seekable) as container:
        stream = container.add_stream(codec, rate=Fraction(rate), options=encoder_options)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        if display_rotation:
            stream.set_display_rotation(**display_rotation)
        if times is not None:
            stream.cctx.time_base = Fraction(1, 1000)
        if audio:
            _write_silence(container, *audio)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = index if times is None else round(times[index] * 1000)
            frame.time_base = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@contextmanager
def _open_output(path, options, is_seekable):
    with Path(path).open("wb") as file:
        output = str(path) if is_seekable else SimpleNamespace(write=file.write, name=str(path))
        with av.open(output, "w", options=options) as container:
            yield container


def _write_silence(container, codec, duration_seconds):
    stream = container.add_stream(codec, rate=32_000, layout="mono", bit_rate=32_000)
    samples = np.zeros((1, duration_seconds * 32_000), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
    frame.sample_rate, frame.pts = 32_000, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def generate_numbered_frames(frame_count):
    """Generate frames that encode their index as 16 black or white stripes."""
    bits = (np.arange(frame_count)[:, None] >> np.arange(16) & 1).astype(np.uint8) * 255
    return [np.tile(row.repeat(4)[None, :, None], (32, 1, 3)) for row in bits]


def generate_texture(frame_count):
    """Generate frames (96, 128, 3) of noisy color patches that move two pixels per frame."""
    rng = np.random.default_rng(0)
    patches = np.kron(rng.integers(30, 225, (8, 16, 3)), np.ones((12, 8, 1)))
    texture = (patches + rng.integers(-30, 30, (96, 128, 1))).astype(np.uint8)
    return [np.roll(texture, 2 * index, axis=1) for index in range(frame_count)]


def write_cyclic_video(path, frame_count, rate, period):
    """Write a long video whose frames encode their index modulo `period`. Only one period is
    encoded; its packets are repeated."""
    source = write_video(path.with_stem("period"), generate_numbered_frames(period), rate, bf="0")
    with av.open(source) as container, av.open(path, "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in container.demux()]
        time_base = 1 / rate
        for index in range(frame_count):
            content, is_keyframe = packets[index % period]
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, time_base, is_keyframe
            packet.pts, packet.dts, packet.duration = index, index, 1
            output.mux(packet)
    return path


def read_frame_number(frame):
    """Decode the index from a frame of `generate_numbered_frames` that is 64 pixels wide."""
    return int((frame[:, 2::4].mean((0, 2)) > 127) @ (1 << np.arange(16)))


def write_quadrant_video(path, duration_seconds, seed):
    """Write a 1 Hz video in which each quadrant is either striped or uniform.

    Return the path and the states (duration_seconds, 4), which are 1 for a striped quadrant.
    """
    states = np.random.default_rng(seed).integers(0, 2, (duration_seconds, 2, 2))
    stripes = np.tile([100, 100, -100, -100], (32, 8))
    luminances = [128 + np.kron(state, np.ones((16, 16))) * stripes for state in states]
    frames = [np.dstack([luminance] * 3).astype(np.uint8) for luminance in luminances]
    return write_video(path, frames, 1, qp="0"), states.reshape(duration_seconds, 4)


def write_planes(path, planes, pixel_format="yuv444p", codec="ffv1", **tags):
    """Write a lossless video of the YUV samples `planes`. `tags` are codec context attributes."""
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], pixel_format)
    for plane, samples in zip(frame.planes, planes, strict=True):
        rows = np.frombuffer(plane, samples.dtype).reshape(plane.height, -1)
        rows[:, : plane.width] = samples
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=5)
        stream.cctx.width, stream.cctx.height = frame.width, frame.height
        stream.cctx.pix_fmt = pixel_format
        for name, value in tags.items():
            setattr(stream.cctx, name, value)
            if hasattr(frame, name):
                setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path
