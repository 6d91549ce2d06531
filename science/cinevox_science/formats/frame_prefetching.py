"""Producing samples in a background thread, within a limit on memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from threading import Event

from cinevox_science.formats.frame_samplers import IndexedSample
from cinevox_science.formats.video_decoding import Packet

_BATCH_BYTES = 2**20
_BUFFERED_BATCH_COUNT = 32
_SAMPLE_OVERHEAD_BYTES = 1024


class SamplePrefetcher:
    """Produces samples in a thread, at most `_BUFFERED_BATCH_COUNT` batches ahead of the reader.

    The thread never waits for the reader, so an abandoned reader cannot block the process's exit.
    """

    def __init__(self) -> None:
        self._pool, self._is_closed = ThreadPoolExecutor(1, "decoder"), Event()
        self._batches: Iterator[list[IndexedSample]] = iter(())
        self._futures: deque[Future[list[IndexedSample]]] = deque()

    def limit_packets(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        """Yield `packets` until `close`, so that it does not wait for a whole batch."""
        for packet in packets:
            if self._is_closed.is_set():
                raise CancelledError
            yield packet

    def start_thread(self, samples: Iterator[IndexedSample]) -> None:
        self._batches = _iter_batches(samples)
        for _ in range(_BUFFERED_BATCH_COUNT):
            self._request_batch()

    def wait_for_batch(self) -> None:
        self._futures[0].result()

    def __iter__(self) -> Iterator[IndexedSample]:
        while batch := self._futures.popleft().result():
            self._request_batch()
            yield from batch

    def close(self) -> None:
        self._is_closed.set()
        self._pool.shutdown(cancel_futures=True)

    def _request_batch(self) -> None:
        batches = self._batches
        self._futures.append(self._pool.submit(lambda: next(batches, [])))


def _iter_batches(samples: Iterator[IndexedSample]) -> Iterator[list[IndexedSample]]:
    """Group `samples` by size. Those that precede an error are yielded before it is raised."""
    batch, byte_count = list[IndexedSample](), 0
    try:
        for index, sample in samples:
            batch.append((index, sample))
            byte_count += _SAMPLE_OVERHEAD_BYTES + sum(frame.nbytes for frame, _ in sample.frames)
            if byte_count >= _BATCH_BYTES:
                yield batch
                batch, byte_count = [], 0
    except Exception:
        if batch:
            yield batch
        raise
    yield batch
