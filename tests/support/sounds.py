"""Writers of small sound files, and of videos with a soundtrack."""

from fractions import Fraction

import av
import numpy as np

SAMPLE_RATE = 48_000


def generate_click(duration, time, rate=SAMPLE_RATE):
    """Generate silence with a 1 kHz burst of about 5 ms whose peak is at `time` seconds."""
    offsets = np.arange(round(duration * rate)) / rate - time
    return 0.8 * np.exp(-0.5 * (offsets / 0.001) ** 2) * np.cos(2 * np.pi * 1000 * offsets)


def generate_tone(duration, frequency, rate=SAMPLE_RATE):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(round(duration * rate)) / rate)


def generate_melody(duration, seed, rate=SAMPLE_RATE):
    """Generate a low tone, a high tone or a pause in each second. Return the samples, and the
    indicators (duration, 2) of the low and of the high tone."""
    indicators = np.eye(3)[np.random.default_rng(seed).integers(0, 3, duration), :2]
    tones = np.array([generate_tone(1, 300, rate), generate_tone(1, 2000, rate)])
    return (indicators @ tones).ravel(), indicators


def add_audio_stream(container, codec, rate=SAMPLE_RATE, layout="mono"):
    return container.add_stream(codec, rate=rate, layout=layout)


def encode_samples(stream, samples, start_time=0.0):
    """Return the packets of `samples`, (sample_count,) or (channel_count, sample_count)."""
    interleaved = np.ascontiguousarray(np.atleast_2d(samples).T, np.float32)
    rate, packets = stream.cctx.sample_rate, []
    for start in range(0, len(interleaved), 4096):
        block = interleaved[start : start + 4096].reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(block, "flt", stream.cctx.layout.name)
        frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
        frame.pts = round(start_time * rate) + start
        packets += stream.encode(frame)
    return [*packets, *stream.encode()]


def write_sound(path, samples, codec="pcm_s16le", rate=SAMPLE_RATE, layout="mono", cover_art=None):
    """`cover_art` is a uint8 RGB image."""
    # PyAV rejects cover art for the muxer that `.m4a` selects.
    with av.open(str(path), "w", format="mp4" if path.suffix == ".m4a" else None) as container:
        stream = add_audio_stream(container, codec, rate, layout)
        if cover_art is not None:
            cover = container.add_stream("png")
            cover.cctx.height, cover.cctx.width = cover_art.shape[:2]
            cover.cctx.pix_fmt, cover.disposition = "rgb24", av.stream.Disposition.attached_pic
            frame = av.VideoFrame.from_ndarray(cover_art, format="rgb24")
            container.mux([*cover.encode(frame), *cover.encode()])
        container.mux(encode_samples(stream, samples))
    return path


def write_film(
    path,
    frames,
    samples,
    frame_rate=25,
    *,
    codecs=("libx264", "aac"),
    start_times=(0.0, 0.0),
    layout="mono",
    keep_packet=None,
):
    """Write uint8 RGB `frames` with a soundtrack. `codecs` and `start_times` (seconds) are those
    of the video and of the audio. `keep_packet(time)` selects audio packets."""
    with av.open(str(path), "w") as container:
        video = container.add_stream(codecs[0], rate=frame_rate)
        video.cctx.height, video.cctx.width = frames[0].shape[:2]
        video.cctx.pix_fmt = "yuv420p"
        audio = add_audio_stream(container, codecs[1], layout=layout)
        container.start_encoding()
        packets = [
            packet
            for packet in encode_samples(audio, samples, start_times[1])
            if keep_packet is None or keep_packet(packet.pts * packet.time_base)
        ]
        for index, pixels in enumerate(frames, round(start_times[0] * frame_rate)):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = index, Fraction(1, frame_rate)
            packets += video.encode(frame)
        packets += video.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def generate_flash(duration, time, frame_rate=25):
    """Generate black frames (32, 32, 3), of which the one displayed from `time` is white."""
    frames = np.zeros((round(duration * frame_rate), 32, 32, 3), np.uint8)
    frames[round(time * frame_rate)] = 255
    return frames
