"""Matrices too large for memory are read and written in blocks of columns."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cinevox_science.progress import Progress, ignore_progress

Array = NDArray[Any]

BLOCK_ELEMENT_COUNT = 2**24
# Code that makes several passes is faster on parts of this size, which fit in a CPU's cache.
CACHE_ELEMENT_COUNT = 2**18


class Matrix(Protocol):
    """Anything that supports `matrix[:, start:stop]`: an array, a memory map or stored tiles."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, slice], /) -> Array: ...


class Sink(Protocol):
    """Receives a matrix as consecutive blocks (row_count, block_column_count)."""

    def append(self, block: Array, /) -> None: ...

    def finish(self) -> Matrix: ...


class MemorySink:
    def __init__(self) -> None:
        self._blocks: list[Array] = []

    def append(self, block: Array) -> None:
        self._blocks.append(block)

    def finish(self) -> Array:
        return np.concatenate(self._blocks, axis=1)


class ConcatenatedRows:
    """A `Matrix` with the rows of all `parts`, which are read on demand."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        self._parts = parts
        self.shape = sum(part.shape[0] for part in parts), parts[0].shape[1]

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        return np.concatenate([part[:, index[1]] for part in self._parts])[index[0]]


def iter_column_blocks(
    column_count: int, row_count: int, progress: Progress = ignore_progress
) -> Iterator[slice]:
    """Yield slices that split the columns into blocks of bounded size, and report `progress`."""
    block_width = max(256, BLOCK_ELEMENT_COUNT // max(row_count, 1))
    for start in range(0, column_count, block_width):
        stop = min(start + block_width, column_count)
        yield slice(start, stop)
        progress(stop / column_count)
