"""Opening video files, and measuring them from their packets without decoding."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from cinevox_science.errors import InputError

# Playlists and concat scripts are excluded, because they make FFmpeg open other files.
_DEMUXERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,ogg,flv,asf,wav,w64,aiff,flac,mp3,aac"
_OPEN_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
# Formats without a file header, in which a valid file may start before its first keyframe.
HEADERLESS_FORMATS = ("mpeg", "mpegts", "mpegvideo")
# FFmpeg writes these to an AVI header when its output is not seekable.
_RIFF_UNKNOWN_SIZE = b"\xff" * 4
_AVI_UNKNOWN_FRAME_COUNT = 2**30
# WAV writers declare about 2 or 4 GiB on a pipe, and some miscount the header.
_WAV_UNKNOWN_SIZE_MARGIN = 2**16
_WAV_SIZE_TOLERANCE_BYTES = 64
MAX_TIMESTAMP_REGRESSION_SECONDS = 1
_OGG_MAX_PAGE_BYTES = 27 + 255 + 255 * 255
_OGG_END_OF_STREAM = 4
_MPEGTS_SYNC_BYTE = 0x47
# Demuxers skip unreadable bytes and report that only in FFmpeg's log.
DATA_LOSS_PATTERN = re.compile(
    "CRC mismatch"  # Ogg
    "|ff asf bad header|ff asf skip"  # ASF
    "|Packet mismatch|Attempted to read next track"  # FLV
    "|File ended prematurely|invalid as first byte of an EBML number"  # Matroska
    "|exceeds containing master element"  # Matroska
    "|max resync size reached"  # MPEG-TS
)
_LOG_SETTINGS_LOCK = threading.Lock()


@dataclass
class PacketSummary:
    """Times are container timestamps in seconds. Only `file_end_time` includes other streams."""

    frame_count: int = 0
    start_time: float = math.inf
    # The presentation time of the first packet at which decoding can start.
    entry_time: float = math.inf
    # The latest presentation time of a packet that is not empty.
    last_coded_time: float = -math.inf
    end_time: float = -math.inf
    has_leading_keyframe: bool = False
    file_end_time: float = 0.0
    # The longest interval without a packet, and its start.
    longest_gap: tuple[float, float] = (0.0, 0.0)

    @property
    def duration(self) -> float:
        return self.end_time - self.start_time


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open a video or a sound file."""
    if path.stat().st_size == 0:
        raise InputError("The file is empty.")
    with path.open("rb") as file, ExitStack() as stack:
        try:
            container = stack.enter_context(av.open(file, "r", options=_OPEN_OPTIONS))
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                "The file is not a video, a sound file or an image, or is truncated before its "
                "index. Cinevox reads MP4, MOV, MKV, WebM, AVI, MPEG, Ogg, FLV and WMV; WAV, FLAC, "
                "MP3, M4A and AIFF; and PNG, JPEG and WebP."
            ) from error
        yield container


def find_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the first video stream that is not cover art."""
    cover_art = av.stream.Disposition.attached_pic
    return next((s for s in container.streams.video if not s.disposition & cover_art), None)


def has_video_stream(path: Path) -> bool:
    with open_container(path) as container:
        return find_video_stream(container) is not None


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open a file and select the stream of `find_video_stream`."""
    with open_container(path) as container:
        if (stream := find_video_stream(container)) is None:
            raise InputError("The file has no video stream; it may contain audio only.")
        if stream.cctx is None:
            raise InputError("FFmpeg has no decoder for the video's codec.")
        yield container, stream


def get_frame_interval(stream: av.VideoStream) -> Fraction:
    """Return the nominal duration of a frame, in seconds."""
    rate = stream.average_rate or stream.guessed_rate
    return 1 / rate if rate else Fraction(1, 25)


def build_damage_error(time: float) -> InputError:
    """`time` is in seconds from the first frame."""
    return InputError(f"The video is damaged or truncated at second {max(time, 0):.1f}.")


def summarize_packets(path: Path, max_seconds: float) -> PacketSummary:
    """Read every packet. Raises `InputError` if the file is truncated or exceeds `max_seconds`."""
    with open_video(path) as (container, stream):
        is_avi = container.format.name == "avi"
        is_truncated = has_truncated_framing(path, container.format.name)
        # Read before demuxing, which adds entries to an incomplete index.
        index_entry_count = len(stream.index_entries)
        summary = _scan_packets(container, stream, max_seconds)
        missing_seconds = _compute_missing_seconds(container, stream, summary)
    duration, mean_interval = summary.duration, summary.duration / summary.frame_count
    if missing_seconds > max(0.25, 2 * mean_interval):
        if not is_avi or is_truncated or index_entry_count != summary.frame_count:
            raise InputError(
                f"The video is truncated at second {duration:.1f}; its header declares "
                f"{duration + missing_seconds:.1f} s."
            )
        # Every indexed frame was read, so the remaining chunks are empty. They repeat the last
        # frame, and the demuxer omits them.
        summary.end_time += missing_seconds
    elif is_truncated:
        raise InputError(f"The video is damaged or truncated at or before second {duration:.1f}.")
    elif is_avi and index_entry_count > summary.frame_count and missing_seconds > mean_interval / 2:
        # AVI timestamps count chunks, so a lost chunk shifts all later frames.
        raise InputError(
            f"The video is damaged before second {duration:.1f}: its index lists "
            f"{index_entry_count:,} frames, of which {summary.frame_count:,} can be read."
        )
    return summary


def validate_packets(path: Path, max_seconds: float) -> PacketSummary:
    """Like `summarize_packets`, but also reject a file for which FFmpeg logs lost data."""
    with capture_errors() as log:
        summary = summarize_packets(path, max_seconds)
    for _, _, message in log:
        if DATA_LOSS_PATTERN.search(message):
            gap_seconds, gap_start = summary.longest_gap
            has_gap = gap_seconds > 1.5 * summary.duration / summary.frame_count
            time = gap_start - summary.start_time if has_gap else summary.duration
            raise InputError(
                f"The video is damaged or truncated, probably at second {max(time, 0):.1f}: "
                f"FFmpeg reports {message.strip()!r}."
            )
    return summary


@contextmanager
def capture_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Collect the errors that FFmpeg logs in this thread.

    PyAV's log settings are process-wide, and changing them can crash a thread that is decoding.
    """
    with _LOG_SETTINGS_LOCK, av.logging.Capture() as log, ExitStack() as stack:
        stack.callback(av.logging.set_level, av.logging.get_level())
        stack.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        yield log


def _scan_packets(
    container: InputContainer, stream: av.VideoStream, max_seconds: float
) -> PacketSummary:
    summary = PacketSummary()
    tick_seconds = float(stream.time_base)
    is_headerless = container.format.name in HEADERLESS_FORMATS
    last_time = last_decoding_time = -math.inf
    try:
        for packet in container.demux():
            timestamp = packet.dts if packet.pts is None else packet.pts
            end_timestamp = (timestamp or 0) + (packet.duration or 0)
            if timestamp is not None and packet.time_base:
                end_time = float(end_timestamp * packet.time_base)
                summary.file_end_time = max(summary.file_end_time, end_time)
            if packet.stream is not stream or packet.is_discard:
                continue
            if packet.is_corrupt:
                raise build_damage_error(summary.duration)
            if not summary.frame_count:
                summary.has_leading_keyframe = packet.is_keyframe
            # An empty packet with a timestamp repeats the previous frame, as in Theora.
            summary.frame_count += bool(packet.size) or timestamp is not None
            if timestamp is None:
                continue
            if packet.dts is not None:
                decoding_time = packet.dts * tick_seconds
                if decoding_time < last_decoding_time - MAX_TIMESTAMP_REGRESSION_SECONDS:
                    raise InputError(
                        "The video's timestamps restart at second "
                        f"{last_time - summary.start_time:.1f}, as in concatenated files. Remux "
                        "it: ffmpeg -fflags +genpts -i INPUT -c copy OUTPUT.mkv"
                    )
                if math.isfinite(last_decoding_time):
                    gap = decoding_time - last_decoding_time, last_decoding_time
                    summary.longest_gap = max(summary.longest_gap, gap)
                last_decoding_time = decoding_time
            time = timestamp * tick_seconds
            if packet.size:
                summary.start_time = min(summary.start_time, time)
                summary.last_coded_time = max(summary.last_coded_time, time)
                if math.isinf(summary.entry_time) and (packet.is_keyframe or not is_headerless):
                    summary.entry_time = time
            if time > last_time:
                last_time, summary.end_time = time, end_timestamp * tick_seconds
            if summary.duration > max_seconds:
                raise InputError(f"The video is longer than the limit of {max_seconds:,.0f} s.")
    except av.FFmpegError as error:
        raise build_damage_error(summary.duration) from error
    if math.isinf(summary.start_time):
        raise InputError("The video's frames have no timestamps. Save it as MP4 or MKV.")
    if summary.end_time == last_time:
        summary.end_time += float(get_frame_interval(stream))
    return summary


def _compute_missing_seconds(
    container: InputContainer, stream: av.VideoStream, summary: PacketSummary
) -> float:
    """Return the duration that the container declares minus the duration of its packets."""
    tick_seconds = float(stream.time_base)
    if container.format.name == "avi":
        # The count includes empty chunks before the first packet.
        is_count_unknown = stream.frames == _AVI_UNKNOWN_FRAME_COUNT
        return 0 if is_count_unknown else stream.frames * tick_seconds - summary.end_time
    if container.duration_estimation_method == "bitrate":
        return 0
    # ASF and Matroska declare one end for all streams, and audio may end after the video.
    if container.format.name == "asf":
        return (stream.duration or 0) * tick_seconds - summary.file_end_time
    if stream.duration:
        return stream.duration * tick_seconds - summary.duration
    return (container.duration or 0) / av.time_base - summary.file_end_time


def has_truncated_framing(path: Path, format_name: str) -> bool:
    """Check the container's framing. FFmpeg does not report this: it takes an Ogg file's duration
    from the last page present, and discards the declared duration of a truncated ASF file."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(24)
        if format_name == "avi":
            if header[4:8] == _RIFF_UNKNOWN_SIZE:
                return _find_riff_end_offset(file) != file_size
            return 8 + int.from_bytes(header[4:8], "little") > file_size
        if format_name == "wav":
            size = int.from_bytes(header[4:8], "little")
            is_size_unknown = min(abs(size - 2**31), 2**32 - size) < _WAV_UNKNOWN_SIZE_MARGIN
            return not is_size_unknown and size > file_size + _WAV_SIZE_TOLERANCE_BYTES
        if format_name == "asf":
            # Objects start with a 16-byte GUID and their size. The data object is the second.
            header_size = int.from_bytes(header[16:], "little")
            file.seek(min(header_size + 16, file_size))
            return header_size + int.from_bytes(file.read(8), "little") > file_size
        file.seek(max(0, file_size - _OGG_MAX_PAGE_BYTES))
        tail = file.read()
    if format_name == "mpegts":
        # Packets have 188 bytes from the sync byte on, or 204 with error correction.
        return _MPEGTS_SYNC_BYTE not in tail[-188:-187] + tail[-204:-203]
    if format_name == "ogg":
        page = tail[tail.rfind(b"OggS\0") :]
        if len(page) < 27 or not page[5] & _OGG_END_OF_STREAM:
            return True
        body_offset = 27 + page[26]
        return len(page) < body_offset + sum(page[27:body_offset])
    return False


def _find_riff_end_offset(file: BinaryIO) -> int:
    """Return the offset after the last of the consecutive valid chunks, descending into lists."""
    offset = file.seek(0)
    while len(header := file.read(8)) == 8 and header[:4].rstrip().isalnum():
        size = 4 if header[:4] in (b"RIFF", b"LIST") else int.from_bytes(header[4:], "little")
        offset = file.seek(offset + 8 + size + size % 2)
    return offset
