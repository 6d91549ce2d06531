"""Resized frames on disk, through which several feature spaces share one decoding of a video.

An entry has the samples of one request, or values derived from them. A reader uses the valid prefix
and computes the rest, so a crash, a full cache or a concurrent writer only costs time.
"""

import hashlib
import logging
import shutil
import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import av
import numpy as np
import PIL

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats.cache_entries import EntryWriter, iter_records
from cinevox_science.formats.frame_format import FrameRequest, FrameSelection, Sample
from cinevox_science.formats.frame_pipeline import iter_samples

_log = logging.getLogger(__name__)

# A record is the sample's positions, and then its frames. A frame is its weight, height and width,
# and then its pixels. A height of 0 repeats the preceding frame.
_POSITIONS, _FRAME_HEADER = map(struct.Struct, ("<dd", "<dII"))
# The rest of the free space is left for results.
_MAX_DISK_FRACTION = 0.25


@dataclass(frozen=True)
class FrameCache:
    """The entries of one video at one decoding version.

    Args:
        directory: Contains the entries of all videos, up to a total of `max_bytes`.
        prefix: Identifies the video and the decoding version. File names start with it.
        pending_requests: Those of later readers. Whoever decodes the video writes their entries.
    """

    directory: Path
    prefix: str
    max_bytes: int
    pending_requests: tuple[FrameRequest, ...] = ()

    def get_path(self, request: FrameRequest, derivation: str = "") -> Path:
        """`derivation` identifies values that were computed from the samples of `request`."""
        numbers = str(request.rate), str(request.phase)
        key = repr((request.kind, request.frame_format, numbers, av.__version__, PIL.__version__))
        hashes = [hashlib.sha256(t.encode()).hexdigest()[:32] for t in (key, derivation) if t]
        return self.directory / ".".join([self.prefix, *hashes])

    def delete_entries(self, retained_requests: Iterable[FrameRequest] = ()) -> None:
        retained_names = tuple(self.get_path(request).name for request in retained_requests)
        for path in list(self.directory.glob(f"{self.prefix}.*")):
            if not path.name.startswith(retained_names):
                path.unlink(missing_ok=True)

    def measure_free_bytes(self) -> int:
        used_bytes = 0
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):
                used_bytes += path.stat().st_size
        disk_bytes = used_bytes + shutil.disk_usage(self.directory).free
        return min(self.max_bytes, int(_MAX_DISK_FRACTION * disk_bytes)) - used_bytes

    def measure_writer_quota(self) -> int:
        """The free bytes are divided among the pending requests and one derived entry."""
        return self.measure_free_bytes() // (len(self.pending_requests) + 1)


def iter_shared_samples(
    path: Path,
    selection: FrameSelection,
    decoding_version: int,
    cache: FrameCache,
    pending_selections: Sequence[FrameSelection],
    worker_count: int | None = None,
) -> Generator[Sample]:
    """Yield the samples of `selection`: from `cache` as far as it has them, and then by decoding.

    A decode from the start also writes those of `pending_selections` that have no entry.
    """
    for sample in _iter_cached_samples(cache.get_path(selection.request)):
        if selection.start < sample.stop <= selection.stop:
            selection = replace(selection, start=sample.stop)
            yield sample
        if sample.stop >= selection.stop:
            return
    if selection.start == 0:
        # An error may belong to a pending selection. If not, the decode below raises it again.
        with (
            suppress(InputError),
            closing(
                _decode_into_cache(
                    path, selection, decoding_version, cache, pending_selections, worker_count
                )
            ) as samples,
        ):
            for sample in samples:
                selection = replace(selection, start=sample.stop)
                yield sample
    if selection.start < selection.stop:
        _log.info("Decoding %s from position %g", cache.prefix, selection.start)
        for _, sample in iter_samples(path, [selection], decoding_version, worker_count):
            yield sample


def _decode_into_cache(
    path: Path,
    selection: FrameSelection,
    decoding_version: int,
    cache: FrameCache,
    pending_selections: Sequence[FrameSelection],
    worker_count: int | None,
) -> Generator[Sample]:
    """Yield nothing if no entry can be created."""
    with ExitStack() as stack:
        writers, selections = {}, [selection]
        for pending in pending_selections:
            with suppress(OSError):
                if cache.measure_free_bytes() > 0:
                    writer = stack.enter_context(closing(_SampleWriter(cache, pending.request)))
                    selections += [pending] * (pending not in selections)
                    writers[selections.index(pending)] = writer
        if not writers:
            return
        _log.info("Decoding %s for %d later readers", cache.prefix, len(writers))
        last_samples = []
        for index, sample in stack.enter_context(
            closing(iter_samples(path, selections, decoding_version, worker_count))
        ):
            if index in writers:
                writers[index].append_sample(sample)
            if index == 0 and sample.stop < selection.stop:
                yield sample
            elif index == 0:
                # The caller may stop at its last sample, before the other entries are complete.
                last_samples.append(sample)
    yield from last_samples


class _SampleWriter(EntryWriter):
    def __init__(self, cache: FrameCache, request: FrameRequest) -> None:
        super().__init__(cache.get_path(request), cache.measure_writer_quota)
        self._previous_frame: Array | None = None

    def append_sample(self, sample: Sample) -> None:
        body = bytearray(_POSITIONS.pack(sample.start, sample.stop))
        for frame, weight in sample.frames:
            if frame is self._previous_frame:
                body += _FRAME_HEADER.pack(weight, 0, 0)
            else:
                body += _FRAME_HEADER.pack(weight, *frame.shape[:2]) + frame.tobytes()
            self._previous_frame = frame
        self.append_record(body)


def _iter_cached_samples(path: Path) -> Iterator[Sample]:
    frame: Array = np.empty(0)
    for body in iter_records(path):
        offset, frames = _POSITIONS.size, []
        while offset < len(body):
            weight, height, width = _FRAME_HEADER.unpack_from(body, offset)
            offset += _FRAME_HEADER.size
            if height:
                frame = np.ndarray((height, width, 3), np.uint8, body, offset)
                offset += frame.nbytes
            frames.append((frame, weight))
        start, stop = _POSITIONS.unpack_from(body)
        yield Sample(start, stop, frames)
