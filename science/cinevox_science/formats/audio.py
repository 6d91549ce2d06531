"""The sound of a video or of a sound file, as mono samples on the stimulus's clock.

Time 0 is a video's first displayed frame, or a sound file's first sample. FFmpeg removes the
encoder delay and applies the edit lists that the container declares.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats import video_container
from cinevox_science.formats.video_container import find_video_stream, open_container
from cinevox_science.formats.video_decoding import get_first_frame_time

# -80 dBFS, which exceeds the dither of 16-bit silence.
SILENCE_AMPLITUDE = 1e-4
# A smaller difference between a timestamp and the sample count is jitter, not a gap or an overlap.
_MAX_JITTER_SECONDS = 0.05
# A stream that was cut without re-encoding starts with packets that cannot be decoded.
_MAX_UNDECODABLE_LEADING_PACKETS = 4
_MAX_MISSING_SECONDS = 0.25
_MIN_SAMPLE_RATE = 1000
_BLOCK_SIZE = 2**17
# The downmix of ITU-R BS.775, which excludes low-frequency effects.
_CHANNEL_WEIGHTS = {"FC": 1.0, "FL": 0.5**0.5, "FR": 0.5**0.5, "LFE": 0.0, "LFE2": 0.0}
_SURROUND_WEIGHT = 0.5


class _Segment(NamedTuple):
    """Consecutive samples at `rate` Hz from `start_time`, in seconds on the stimulus's clock."""

    start_time: float
    rate: int


def iter_samples(
    path: Path, duration: float, rate: int, start: int = 0, stop: int | None = None
) -> Iterator[Array]:
    """Yield the samples `start` to `stop` at `rate` Hz, in float32 blocks with full scale 1.

    `stop` defaults to the end of the stimulus, which lasts `duration` seconds. Samples outside
    the stimulus, and those that the stream does not cover, are 0. Earlier samples are decoded
    too, so that the values do not depend on `start`.
    """
    if not has_audible_sound(path, duration):
        raise InputError(
            "The stimulus has no sound: it has no audio stream, or that stream is silent. Use a "
            "file with the soundtrack, or a feature space that requires no sound."
        )
    sample_count = round(duration * rate)
    stop = sample_count if stop is None else stop
    next_index, sound_stop = start, min(stop, sample_count)
    for index, samples in _resample_blocks(_iter_mono_blocks(path, duration), rate):
        first, last = max(index, next_index, 0), min(index + len(samples), sound_stop)
        if first < last:
            yield from _iter_silence(first - next_index)
            yield samples[first - index : last - index]
            next_index = last
        if next_index >= sound_stop:
            break
    yield from _iter_silence(stop - next_index)


def iter_batches(blocks: Iterable[Array], step: int, overlap: int) -> Iterator[Array]:
    """Yield `step + overlap` samples from every multiple of `step`. The last may have fewer."""
    buffer = np.empty(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        while len(buffer) >= step + overlap:
            yield buffer[: step + overlap]
            buffer = buffer[step:]
    if len(buffer) > overlap:
        yield buffer


def has_audible_sound(path: Path, duration: float) -> bool:
    """Whether a sample in the first `duration` seconds exceeds `SILENCE_AMPLITUDE`."""
    blocks = _iter_mono_blocks(path, duration)
    return any(np.abs(samples).max() > SILENCE_AMPLITUDE for _, samples in blocks)


def measure_sound_file(path: Path, max_seconds: float) -> float:
    """Return the duration in seconds of a file without frames. It is decoded completely, because
    a header's duration may be an estimate, and FFmpeg does not report truncation."""
    with path.open("rb") as file:
        # FFmpeg reads these samples in the wrong byte order.
        if file.read(4) == b"RIFX":
            raise InputError("The file is a big-endian WAV (RIFX). Save it as WAV or FLAC.")
    duration = 0.0
    with video_container.capture_errors() as log, open_container(path) as container:
        if (stream := _find_audio_stream(container)) is None:
            raise InputError("The file has neither a video stream nor an audio stream.")
        gap_time = None
        for _, frame, end_time in _iter_timed_frames(container, stream, None):
            if gap_time is None and _has_gap(container, frame, duration, end_time):
                gap_time = duration
            if (duration := end_time) > max_seconds:
                raise InputError(f"The sound is longer than the limit of {max_seconds:,.0f} s.")
        is_data_lost = any(video_container.DATA_LOSS_PATTERN.search(entry[2]) for entry in log)
        # FLAC has no intentional gaps, and its parser skips damaged frames without an error.
        if is_data_lost or (gap_time is not None and container.format.name == "flac"):
            raise _build_damage_error(duration if gap_time is None else gap_time)
        declared_duration = _get_declared_duration(container, stream)
        if declared_duration - duration > _MAX_MISSING_SECONDS:
            raise InputError(
                f"The sound is truncated at second {duration:.1f}; its header declares "
                f"{declared_duration:.1f} s."
            )
        if video_container.has_truncated_framing(path, container.format.name):
            raise _build_damage_error(duration)
    if not duration:
        raise InputError("The file is not a video, and contains no decodable sound.")
    return duration


def _has_gap(
    container: InputContainer, frame: av.AudioFrame, previous_end_time: float, end_time: float
) -> bool:
    """Whether samples are missing before `frame`. FLAC's timestamps are exact."""
    if container.format.name == "flac" and frame.time is not None and previous_end_time:
        start_time = frame.time - (container.start_time or 0) / av.time_base
    else:
        start_time = end_time - frame.samples / frame.sample_rate
    return start_time - previous_end_time > 0.001


def _get_declared_duration(container: InputContainer, stream: av.AudioStream) -> float:
    """Return the duration in seconds according to the header, or 0 if there is none."""
    # These formats have no header, or one that `has_truncated_framing` checks.
    unreliable_formats = (*video_container.HEADERLESS_FORMATS, "wav", "ogg", "asf")
    is_estimate = container.duration_estimation_method == "bitrate"
    if is_estimate or container.format.name in unreliable_formats:
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # The container's duration is that of its longest stream.
    end_time = (container.duration or 0) - max(container.start_time or 0, 0)
    return end_time / av.time_base if len(container.streams.audio) == 1 else 0


def _find_audio_stream(container: InputContainer) -> av.AudioStream | None:
    """Return the stream that a player selects: the first default one, or else the first."""
    default = av.stream.Disposition.default
    stream = min(container.streams.audio, key=lambda s: not s.disposition & default, default=None)
    if stream is not None and stream.cctx is None:
        raise InputError("FFmpeg has no decoder for the sound's codec.")
    return stream


def _check_sample_format(frame: av.AudioFrame) -> None:
    if frame.sample_rate < _MIN_SAMPLE_RATE or frame.format.name.startswith("s64"):
        raise InputError(
            f"The sound has {frame.format.name} samples at {frame.sample_rate} Hz; expected "
            f"floats or integers of up to 32 bits, at {_MIN_SAMPLE_RATE:,} Hz or more."
        )


def _build_damage_error(time: float) -> InputError:
    return InputError(f"The sound is damaged or truncated at second {max(time, 0):.1f}.")


def _iter_timed_frames(
    container: InputContainer, stream: av.AudioStream, origin: float | None
) -> Iterator[tuple[_Segment, av.AudioFrame, float]]:
    """Yield each frame with its segment and its end time. `origin` is the timestamp of time 0 in
    seconds, by default that of the first sample."""
    stream.cctx.options["err_detect"] = "crccheck+explode"
    segment, sample_count, end_time = None, 0, 0.0
    error_count = 0
    try:
        for packet in container.demux(stream):
            if not packet.size:
                # An empty packet flushes the decoder; pass only the last, which has no timestamp.
                if packet.pts is not None:
                    continue
            elif error_count > (0 if segment else _MAX_UNDECODABLE_LEADING_PACKETS):
                # The last packet may be incomplete or a tag, so an error counts if another follows.
                raise _build_damage_error(end_time)
            try:
                frames = packet.decode()
            except av.FFmpegError:
                error_count += 1
                continue
            for frame in frames:
                rate, timestamp = frame.sample_rate, frame.time
                if origin is None:
                    origin = timestamp or 0.0
                time = end_time if timestamp is None else timestamp - origin
                if segment and time < end_time - video_container.MAX_TIMESTAMP_REGRESSION_SECONDS:
                    raise InputError(
                        f"The sound's timestamps restart at second {end_time:.1f}, as in "
                        "concatenated files. Encode it again."
                    )
                if (
                    not segment
                    or segment.rate != rate
                    or abs(time - end_time) > _MAX_JITTER_SECONDS
                ):
                    _check_sample_format(frame)
                    segment, sample_count = _Segment(time, rate), 0
                sample_count += frame.samples
                end_time, error_count = segment.start_time + sample_count / rate, 0
                yield segment, frame, end_time
    except av.FFmpegError as error:
        raise _build_damage_error(end_time) from error


def _iter_mono_blocks(path: Path, duration: float) -> Iterator[tuple[_Segment, Array]]:
    """Yield float32 blocks at the stream's rate, up to the frame that contains `duration`."""
    with open_container(path) as container:
        if (stream := _find_audio_stream(container)) is None:
            return
        origin = _get_first_frame_time(path) if find_video_stream(container) else None
        for other_stream in container.streams:
            if other_stream is not stream:
                other_stream.discard = av.stream.Discard.all
        timed_frames = _iter_timed_frames(container, stream, origin)
        for segment, segment_frames in groupby(timed_frames, itemgetter(0)):
            fifo, previous_end_time = av.AudioFifo(), 0.0
            for _, frame, end_time in segment_frames:
                frame.pts = None
                if fifo.samples >= _BLOCK_SIZE or not _write_frame(fifo, frame):
                    yield segment, _read_downmix(fifo, previous_end_time)
                    (fifo := av.AudioFifo()).write(frame)
                if (previous_end_time := end_time) >= duration:
                    break
            yield segment, _read_downmix(fifo, previous_end_time)
            if previous_end_time >= duration:
                return


def _write_frame(fifo: av.AudioFifo, frame: av.AudioFrame) -> bool:
    """Return False if the sample format or the channel layout of `frame` is not that of `fifo`."""
    try:
        fifo.write(frame)
    except ValueError:
        return False
    return True


def _get_first_frame_time(path: Path) -> float:
    """Return the timestamp in seconds of a video's first displayed frame."""
    with video_container.open_video(path) as (container, stream):
        if container.format.name == "avi":
            # AVI has decoding times only; the presentation times that FFmpeg infers are late.
            packet = next(packet for packet in container.demux(stream) if packet.size)
            return float((packet.dts or 0) * stream.time_base)
    return float(get_first_frame_time(path))


def _read_downmix(fifo: av.AudioFifo, end_time: float) -> Array:
    """Return the weighted mean of the channels in `fifo`, whose samples end at `end_time`."""
    block = fifo.read()
    assert block is not None
    names = [channel.name for channel in block.layout.channels]
    weights = np.array([_CHANNEL_WEIGHTS.get(name, _SURROUND_WEIGHT) for name in names], np.float32)
    weights = weights / weights.sum() if weights.any() else np.full_like(weights, 1 / len(names))
    values = block.to_ndarray()
    channels = values if block.format.is_planar else values.reshape(-1, len(names)).T
    if values.dtype.kind != "f":
        weights /= 2 ** (block.format.bits - 1)
    samples: Array = weights @ channels.astype(np.float32, copy=False)
    if values.dtype.kind == "u":
        samples -= 1
    if not math.isfinite(samples.sum()):
        index = int(np.argmin(np.isfinite(samples)))
        raise _build_damage_error(end_time - (len(samples) - index) / block.sample_rate)
    return samples


def _resample_blocks(
    blocks: Iterable[tuple[_Segment, Array]], rate: int
) -> Iterator[tuple[int, Array]]:
    """Yield blocks at `rate` Hz, each with the index of its first sample."""
    for segment, segment_blocks in groupby(blocks, itemgetter(0)):
        index = round(segment.start_time * rate)
        for frame in _resample_segment((samples for _, samples in segment_blocks), segment, rate):
            yield index, frame.to_ndarray()[0]
            index += frame.samples


def _resample_segment(
    blocks: Iterable[Array], segment: _Segment, rate: int
) -> Iterator[av.AudioFrame]:
    resampler = av.AudioResampler("fltp", "mono", rate)
    for samples in blocks:
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate = segment.rate
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _iter_silence(sample_count: int) -> Iterator[Array]:
    for start in range(0, sample_count, _BLOCK_SIZE):
        yield np.zeros(min(_BLOCK_SIZE, sample_count - start), np.float32)
