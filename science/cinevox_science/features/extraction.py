"""An extractor's output, validated and converted to its stored form in bounded memory.

Rows are collected on the extractor's device without synchronization, and leave it in chunks.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import ExtractionCheckpoint, Extractor, Media
from cinevox_science.progress import Progress, ignore_progress

CHUNK_SECONDS = 64
# A slow extractor's chunk ends after this time, which limits the work lost to an interruption.
MAX_COMPUTE_SECONDS = 120


class _RowBuffer:
    """Up to `capacity` rows of `layer` as `dtype`, with the width and the device of `template`."""

    def __init__(self, layer: str, template: Tensor, capacity: int, dtype: DTypeLike) -> None:
        self._layer, self._dtype, self._row_count = layer, np.dtype(dtype), 0
        shape, torch_dtype = (capacity, template[0].numel()), getattr(torch, self._dtype.name)
        self._rows = template.new_empty(shape, dtype=torch_dtype)
        # From before the conversion, so that an error can give the value that overflowed.
        self._extremes: list[Tensor] = []

    def append_rows(self, rows: Tensor) -> None:
        start, self._row_count = self._row_count, self._row_count + len(rows)
        self._rows[start : self._row_count].view(rows.shape).copy_(rows)
        self._extremes += [rows.amin(), rows.amax()]

    def copy_to_host(self, is_column_major: bool = False) -> Array:
        """Return the rows (row_count, unit_count). Rejects values not finite in `dtype`."""
        extremes = torch.stack(self._extremes).cpu()
        for value in extremes[~extremes.to(self._rows.dtype).isfinite()].tolist():
            message = (
                f"Layer {self._layer!r} has the value {value:g}, which is not finite in "
                f"{self._dtype}."
            )
            if math.isfinite(value) and self._dtype == np.float16:
                message += ' Its maximum is 65504; use precision="float32".'
            raise InputError(message)
        rows = self._rows[: self._row_count]
        rows = rows.T.contiguous() if is_column_major else rows
        if rows.is_cuda:
            rows = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)
        return rows.numpy().T if is_column_major else rows.numpy()


def iter_feature_chunks(
    extractor: Extractor,
    media: Media,
    layers: Sequence[str],
    rate: float,
    checkpoint: ExtractionCheckpoint | None = None,
    progress: Progress = ignore_progress,
) -> Iterator[dict[str, Array]]:
    """Yield chunks {layer: (row_count, unit_count)} of finite `extractor.storage_dtype` values.

    `rate` is in rows per second. The extraction starts at `checkpoint`, and can be resumed after
    any chunk for which `checkpoint.row_count` equals the total number of rows so far.
    """
    checkpoint = checkpoint or ExtractionCheckpoint()
    for buffers, _ in _iter_buffers(extractor, media, layers, rate, checkpoint, progress):
        yield {layer: buffers.pop(layer).copy_to_host() for layer in layers}


def store_features(
    extractor: Extractor,
    media: Media,
    rate: float,
    writers: Mapping[str, Callable[[Array], None]],
    checkpoint: ExtractionCheckpoint,
    save_checkpoint: Callable[[ExtractionCheckpoint], None],
    progress: Progress = ignore_progress,
    is_checkpoint_requested: Callable[[], bool] = lambda: False,
) -> None:
    """Pass each chunk's layers to their `writers` in column-major order, starting at `checkpoint`.

    A background thread stores one chunk while the next is computed. After a chunk from which the
    extraction can be resumed, it calls `save_checkpoint`. Its exceptions are raised here.
    While `is_checkpoint_requested` returns True, chunks end at the first such row.
    """
    pending: Future[None] | None = None

    def store_chunk(buffers: dict[str, _RowBuffer], snapshot: ExtractionCheckpoint | None) -> None:
        for layer, write_block in writers.items():
            write_block(buffers.pop(layer).copy_to_host(is_column_major=True))
        if snapshot:
            save_checkpoint(snapshot)

    def report_progress(fraction: float) -> None:
        if pending and pending.done():
            pending.result()
        progress(fraction)

    chunks = _iter_buffers(
        extractor, media, list(writers), rate, checkpoint, report_progress, is_checkpoint_requested
    )
    with ThreadPoolExecutor(1, "storage") as pool:
        for buffers, stop in chunks:
            is_resumable = checkpoint.row_count == stop < media.duration * rate - 1
            snapshot = copy.deepcopy(checkpoint) if is_resumable else None
            if pending:
                pending.result()
            pending = pool.submit(store_chunk, buffers, snapshot)
        if pending:
            pending.result()


def extract_baseline(extractor: Extractor, layers: Sequence[str]) -> dict[str, Array]:
    """Return the finite float32 features {layer: (1, unit_count)} between stimuli."""
    baseline = {}
    for layer, rows in convert_to_tensors(extractor.compute_baseline(), layers).items():
        if len(rows) != 1:
            raise InputError(f"The extractor's baseline has {len(rows)} rows; expected 1.")
        buffer = _RowBuffer(layer, rows, 1, np.float32)
        buffer.append_rows(rows)
        baseline[layer] = buffer.copy_to_host()
    return baseline


def _iter_buffers(
    extractor: Extractor,
    media: Media,
    layers: Sequence[str],
    rate: float,
    checkpoint: ExtractionCheckpoint,
    progress: Progress,
    is_checkpoint_requested: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[dict[str, _RowBuffer], int]]:
    """Yield each chunk's buffers, and the total number of rows after it."""
    row_count, chunk_size = media.count_samples(rate), math.ceil(CHUNK_SECONDS * rate)
    index = chunk_stop = checkpoint.row_count
    buffers, unit_counts, deadline = dict[str, _RowBuffer](), dict[str, int](), math.inf
    for output in extractor.iter_chunks(media, checkpoint):
        tensors = convert_to_tensors(output, layers)
        start, stop = index, index + len(tensors[layers[0]])
        if stop > row_count:
            raise _build_row_count_error("too many", media, rate)
        while index < stop:
            counts = {layer: tensor[0].numel() for layer, tensor in tensors.items()}
            if counts != (unit_counts := unit_counts or counts):
                raise InputError(f"Row {index} has {counts} units; expected {unit_counts}.")
            if not buffers:
                chunk_stop, dtype = min(index + chunk_size, row_count), extractor.storage_dtype
                buffers = {
                    n: _RowBuffer(n, t, chunk_stop - index, dtype) for n, t in tensors.items()
                }
                deadline = time.monotonic() + MAX_COMPUTE_SECONDS
            rows = slice(index - start, (index := min(stop, chunk_stop)) - start)
            for layer, tensor in tensors.items():
                buffers[layer].append_rows(tensor[rows])
            progress(index / row_count)
            if index == chunk_stop or (
                index == checkpoint.row_count
                and (time.monotonic() > deadline or is_checkpoint_requested())
            ):
                yield buffers, index
                buffers = {}
    if index < row_count:
        raise _build_row_count_error(str(index), media, rate)


def _build_row_count_error(actual_count: str, media: Media, rate: float) -> InputError:
    return InputError(
        f"The extractor yielded {actual_count} rows; expected {media.count_samples(rate)} for "
        f"{media.duration:g} s at rate={rate:g}."
    )


def convert_to_tensors(output: Mapping[str, ArrayLike], layers: Sequence[str]) -> dict[str, Tensor]:
    """Return the `layers` of one chunk of an extractor."""
    tensors = {layer: _to_tensor(output[layer]) for layer in layers if layer in output}
    row_counts = {layer: len(tensor) for layer, tensor in tensors.items()}
    if len(tensors) < len(layers) or len(set(row_counts.values())) > 1:
        raise InputError(f"A chunk has {row_counts} rows; expected {layers}, of equal length.")
    return tensors


def _to_tensor(values: ArrayLike) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
