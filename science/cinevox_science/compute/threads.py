"""Thread pools that give each core whole frames or blocks, not a part of every operation.

Threads that split an operation synchronize, so all of them stall whenever the decoder or another
process takes one core.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache
from itertools import repeat
from threading import Barrier

import torch
from threadpoolctl import threadpool_limits

from cinevox_science.compute.device import get_device

# Each worker thread keeps its own activations in memory.
_MAX_WORKER_COUNT = 16


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on all cores, with one pending item per worker thread."""
    if (core_count := _count_cores()) == 1:
        return map(function, items)
    worker_count = min(core_count, _MAX_WORKER_COUNT)
    pool = _get_pool(worker_count, round(core_count / worker_count))
    return _map_buffered(pool, function, items, worker_count)


def prefetch_items[T](items: Iterator[T], buffer_size: int = 1) -> Iterator[T]:
    """Yield `items`, producing up to `buffer_size` ahead in a thread. None ends the iteration."""
    with ThreadPoolExecutor(1) as pool:
        for item in _map_buffered(pool, lambda _: next(items, None), repeat(None), buffer_size):
            if item is None:
                return
            yield item


def map_across_cores[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Use `map_single_threaded` if there is at least one item per core, and otherwise `map`."""
    return (map_single_threaded if len(items) >= _count_cores() else map)(function, items)


def map_single_threaded[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`, with one core per item. BLAS is limited to one thread until the end."""
    if (core_count := _count_cores()) == 1:
        yield from map(function, items)
        return
    with threadpool_limits(1, "blas"):
        yield from _get_pool(core_count, 1).map(function, items)


def run_in_secondary_pool[R](function: Callable[..., R], *arguments: object) -> R:
    """Call `function` on half the cores, since the workers of `map_in_threads` keep running."""
    if (core_count := _count_cores()) == 1:
        return function(*arguments)
    return _get_pool(1, core_count // 2).submit(function, *arguments).result()


def _map_buffered[T, R](
    pool: Executor, function: Callable[[T], R], items: Iterable[T], buffer_size: int
) -> Iterator[R]:
    """Like `pool.map` with `buffersize`, which Python 3.12 lacks."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > buffer_size:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def _count_cores() -> int:
    return torch.get_num_threads() if get_device().type == "cpu" else 1


@cache
def _get_pool(worker_count: int, threads_per_worker: int) -> ThreadPoolExecutor:
    pool, barrier = ThreadPoolExecutor(worker_count), Barrier(worker_count)
    default_thread_count = torch.get_num_threads()

    def limit_threads(_: int) -> None:
        # A thread adopts torch's default on first use, which would override an earlier setting.
        torch.get_num_threads()
        torch.set_num_threads(threads_per_worker)
        barrier.wait()

    list(pool.map(limit_threads, range(worker_count)))
    torch.set_num_threads(default_thread_count)  # Restores the default for future threads.
    return pool


# A forked process inherits no threads, so it needs new pools.
os.register_at_fork(after_in_child=_get_pool.cache_clear)
