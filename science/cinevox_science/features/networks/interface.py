"""The base classes of networks that process frames."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import copy_to_device_async, get_device
from cinevox_science.compute.threads import map_in_threads
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import WeightedFrames
from cinevox_science.formats.gates import GATE_FRAME_RATE

Activations = list[Tensor]
"""One tensor (frame_count, channel_count, …) per layer."""
INTERVAL_RATE = GATE_FRAME_RATE
"""Intervals per second with `sampling="mean"`. The recurrent network takes one step for each."""

# On a CPU, larger batches exceed the cache and are no faster.
_BATCH_PIXEL_COUNT = {"cpu": 2 * 224**2, "cuda": 64 * 224**2}


class Network(ABC):
    """Takes `frame_rate` frames per second. Row k requires `frames_per_row` frames from second k.

    If it `is_stateful`, its activations are its entire state. `source` names any pretrained
    weights that it downloads. Its convolutions run in `dtype`, and some in int8 if `uses_int8`.
    """

    layers: Sequence[str]
    dtype: torch.dtype
    frame_rate = frames_per_row = 1
    is_stateful = uses_int8 = False
    source = ""

    @abstractmethod
    def iter_activations(
        self, frames: Iterable[Array], state: Activations | None = None
    ) -> Iterator[Activations]:
        """Yield the activations for each second of one video's uint8 frames (height, width, 3).

        A stateful network resumes from `state`, a row that it yielded, with the following frames.
        """

    def iter_mean_activations(
        self, intervals: Iterable[WeightedFrames], state: Activations | None = None
    ) -> Iterator[tuple[Activations, Activations | None]]:
        """Yield the mean activations over each second of `intervals`, and the state after it.

        There are `INTERVAL_RATE` intervals per second. A stateful network resumes from `state`.
        """
        raise InputError(f"{type(self).__name__} does not implement sampling='mean'; use 'point'.")

    def compute_static_response(self, frame: Array) -> Activations:
        """Return the steady-state activations for a constant uint8 frame (height, width, 3)."""
        return next(self.iter_activations([frame]))


class ImageNetwork(Network):
    """A stateless network that processes each frame independently."""

    @abstractmethod
    def __call__(self, frames: Array) -> Activations:
        """Return each layer's output for uint8 frames (frame_count, height, width, 3)."""

    def iter_activations(
        self, frames: Iterable[Array], state: Activations | None = None
    ) -> Iterator[Activations]:
        """Yield each frame's activations. Repeats in a run or in a batch are computed once."""
        return chain.from_iterable(map_in_threads(self._run_batch, _iter_batches(frames)))

    def iter_mean_activations(
        self, intervals: Iterable[WeightedFrames], state: Activations | None = None
    ) -> Iterator[tuple[Activations, None]]:
        seconds = (
            merge_samples((frame.tobytes(), frame, weight) for frame, weight in chain(*second))
            for second in batched(intervals, INTERVAL_RATE)
        )
        return ((average_activations(s), None) for s in self.iter_interval_samples(seconds))

    def iter_interval_samples(
        self, intervals: Iterable[WeightedFrames]
    ) -> Iterator[Iterator[tuple[Activations, float]]]:
        """Yield each interval's activations with their weights. Exhaust one before the next."""
        # `iter_activations` reads ahead over all repeats of a frame, so only weights are queued.
        pending_weights: deque[list[float]] = deque()

        def iter_frames() -> Iterator[Array]:
            for interval in intervals:
                pending_weights.append([weight for _, weight in interval])
                yield from (frame for frame, _ in interval)

        activations = self.iter_activations(iter_frames())
        for first in activations:
            weights = pending_weights.popleft()
            yield zip(chain([first], islice(activations, len(weights) - 1)), weights, strict=True)

    def _run_batch(self, batch: list[tuple[Array, int]]) -> list[Activations]:
        keys = [frame.tobytes() for frame, _ in batch]
        frames = {key: frame for key, (frame, _) in zip(keys, batch, strict=True)}
        activations = self(np.stack(list(frames.values())))
        rows = {key: [layer[i : i + 1] for layer in activations] for i, key in enumerate(frames)}
        return [
            list(rows[key])
            for key, (_, repeat_count) in zip(keys, batch, strict=True)
            for _ in range(repeat_count)
        ]


def average_activations(samples: Iterable[tuple[Activations, float]]) -> Activations:
    """Return the weighted mean, accumulated in float32. A single sample is returned unchanged."""
    means, total_weight = list[Tensor](), 0.0
    for sample, weight in samples:
        total_weight += weight
        pairs = zip(means, sample, strict=False)
        means = [a.float().lerp(b.float(), weight / total_weight) for a, b in pairs] or sample
    return means


def normalize_frames(frames: Array, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Convert uint8 (frame_count, height, width, 3) to float32 (frame_count, 3, height, width).

    `mean` and `std` have one value per channel, on a 0–1 scale.
    """
    pixels = copy_to_device_async(frames) / 255
    return ((pixels - pixels.new_tensor(mean)) / pixels.new_tensor(std)).permute(0, 3, 1, 2)


def merge_samples[T](samples: Iterable[tuple[bytes, T, float]]) -> list[tuple[T, float]]:
    """Given (key, value, weight), list each key's value once, with the sum of its weights."""
    merged: dict[bytes, tuple[T, float]] = {}
    for key, value, weight in samples:
        _, previous_weight = merged.get(key, (value, 0.0))
        merged[key] = value, previous_weight + weight
    return list(merged.values())


def _iter_batches(frames: Iterable[Array]) -> Iterator[list[tuple[Array, int]]]:
    runs = encode_run_lengths(frames)
    for first_run in runs:
        batch_size = max(1, _BATCH_PIXEL_COUNT[get_device().type] // len(first_run[0]) ** 2)
        yield [first_run, *islice(runs, batch_size - 1)]


def encode_run_lengths(frames: Iterable[Array]) -> Iterator[tuple[Array, int]]:
    """Yield each distinct frame with its number of consecutive repeats."""
    previous, repeat_count = None, 0
    for frame in frames:
        if previous is not None and frame is not previous and not np.array_equal(frame, previous):
            yield previous, repeat_count
            repeat_count = 0
        previous, repeat_count = frame, repeat_count + 1
    if previous is not None:
        yield previous, repeat_count
