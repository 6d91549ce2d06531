"""Splitting of a block of voxels or units so that its tensors fit in the device's memory."""

import math
from collections.abc import Callable, Iterator

import torch

from cinevox_science.compute.device import get_device


def map_within_memory[R](
    function: Callable[[slice], R], columns: slice, bytes_per_column: int
) -> Iterator[R]:
    """Yield `function` of consecutive parts of `columns`; one part if there is enough memory.

    `bytes_per_column` estimates the device memory that `function` allocates. After a
    `torch.OutOfMemoryError` it is called again with half the columns, so it must have no side
    effect before its last allocation.
    """
    start, stop = columns.start, columns.stop
    width = int(max(1, min(stop - start, get_free_bytes() / bytes_per_column)))
    while start < stop:
        part = slice(start, min(start + width, stop))
        try:
            result = function(part)
        except torch.OutOfMemoryError:
            # Leaving this block releases the traceback, and with it the tensors of the failed call.
            if not (width := (part.stop - start) // 2):
                raise
        else:
            yield result
            start = part.stop


def get_free_bytes() -> float:
    """Return the GPU's free memory, including torch's cache. A CPU's blocks have a fixed size."""
    if get_device().type == "cpu":
        return math.inf
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + cached_bytes
