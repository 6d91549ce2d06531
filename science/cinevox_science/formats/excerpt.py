"""Excerpts that browsers can play: H.264 and AAC in MP4, on the clock of the features.

Frames and sound come from the decoders that feature extraction uses, so time t in an excerpt is
`start` + t in the stimulus, whatever the file's codec, rotation or first timestamp.
"""

import io
import math
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc

from cinevox_science.errors import InputError
from cinevox_science.formats import audio
from cinevox_science.formats.frame_format import FrameFormat, FrameRequest, FrameSelection
from cinevox_science.formats.frame_pipeline import iter_samples
from cinevox_science.formats.media import MediaInfo
from cinevox_science.formats.video import DECODING_VERSION, count_samples

_MAX_SIDE_PIXELS = 640
_MIN_FRAME_RATE, _MAX_FRAME_RATE = 10, 30
_SAMPLE_RATE = 32_000
# One thread makes the bytes reproducible, so that any gateway can serve any range of an excerpt.
_H264_OPTIONS = {"preset": "superfast", "crf": "24", "bf": "0", "threads": "1"}


def encode_excerpt(
    path: Path, info: MediaInfo, start: float, duration: float, includes_sound: bool = True
) -> bytes:
    """Encode `duration` seconds from second `start`, or fewer if the stimulus ends earlier."""
    if info.kind == "image":
        raise InputError("An excerpt requires a video or a sound file; got a still image.")
    if start >= info.duration:
        raise InputError(f"`start` is {start:g} s, but the stimulus lasts {info.duration:g} s.")
    duration = min(duration, info.duration - start)
    has_sound = info.kind == "sound"
    if includes_sound and not has_sound:
        has_sound = bool(info.has_sound) or (
            info.has_sound is None and audio.has_audible_sound(path, info.duration)
        )
    content = io.BytesIO()
    with av.open(content, "w", format="mp4") as container:
        video_stream = _add_video_stream(container, info) if info.kind == "video" else None
        audio_stream = (
            container.add_stream("aac", _SAMPLE_RATE, layout="mono") if has_sound else None
        )
        if video_stream:
            container.mux(_encode_frames(video_stream, path, start, duration))
        if audio_stream:
            container.mux(_encode_sound(audio_stream, path, info.duration, start, duration))
    return content.getvalue()


def _add_video_stream(container: OutputContainer, info: MediaInfo) -> av.VideoStream:
    rate = min(max(round(info.frame_rate), _MIN_FRAME_RATE), _MAX_FRAME_RATE)
    stream = container.add_stream("libx264", rate, _H264_OPTIONS)
    assert isinstance(stream, av.VideoStream)
    scale = min(1, _MAX_SIDE_PIXELS / max(info.width, info.height))
    encoder = stream.cctx
    # 4:2:0 chroma subsampling requires even sizes.
    encoder.width = 2 * math.ceil(info.width * scale / 2)
    encoder.height = 2 * math.ceil(info.height * scale / 2)
    encoder.pix_fmt, encoder.gop_size = "yuv420p", rate
    encoder.colorspace = Colorspace.ITU709
    encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    return stream


def _encode_frames(
    stream: av.VideoStream, path: Path, start: float, duration: float
) -> list[av.Packet[av.VideoStream]]:
    encoder, packets = stream.cctx, []
    rate = int(encoder.framerate.numerator)
    first_index, phase = divmod(Fraction(str(start)) * rate, 1)
    request = FrameRequest("sampled", FrameFormat((encoder.height, encoder.width)), rate, phase)
    selection = FrameSelection(request, first_index, first_index + count_samples(duration, rate))
    for index, (_, sample) in enumerate(iter_samples(path, [selection], DECODING_VERSION)):
        frame = av.VideoFrame.from_ndarray(sample.frames[0][0], "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709)
        frame.pts, frame.time_base = index, Fraction(1, rate)
        packets += stream.encode(frame)
    return packets + stream.encode()


def _encode_sound(
    stream: av.AudioStream, path: Path, stimulus_duration: float, start: float, duration: float
) -> list[av.Packet[av.AudioStream]]:
    first_index, sample_count, packets = round(start * _SAMPLE_RATE), 0, []
    stop_index = first_index + math.ceil(duration * _SAMPLE_RATE)
    for block in audio.iter_samples(path, stimulus_duration, _SAMPLE_RATE, first_index, stop_index):
        frame = av.AudioFrame.from_ndarray(block[None], "fltp", "mono")
        frame.sample_rate, frame.pts = _SAMPLE_RATE, sample_count
        packets += stream.encode(frame)
        sample_count += len(block)
    return packets + stream.encode()
