"""Rows of a bidirectional model, from sliding windows that exclude the future.

Row k pools the tokens of seconds k to k + 1, as the rows of other feature spaces do, and is timed
at k + 0.5. Its window ends at k + 1; the earlier part of the window is only context.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, islice, repeat

import numpy as np
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device
from cinevox_science.compute.threads import map_in_threads
from cinevox_science.features.extractor import ExtractionCheckpoint, Extractor, Media
from cinevox_science.features.networks.interface import encode_run_lengths
from cinevox_science.formats.video import count_samples

ROW_OFFSET = 0.5
# On a CPU, larger batches exceed the cache and are no faster.
_BATCH_TOKEN_COUNT = {"cpu": 512, "cuda": 16_384}


@dataclass(frozen=True)
class WindowLayout:
    """A sample is a frame or an audio sample, and a step is the tokens of one time point.

    Args:
        sample_rate: Samples per second.
        sample_count: Samples per window.
        step_rate: Steps per second.
        token_count: Tokens per window.
    """

    sample_rate: int
    sample_count: int
    step_rate: int
    token_count: int

    @property
    def duration(self) -> float:
        return self.sample_count / self.sample_rate


class WindowExtractor(Extractor):
    """Yields one row per second. On a CPU, `compute_steps` is called from several threads."""

    layout: WindowLayout
    layers: Sequence[str]

    @abstractmethod
    def iter_samples(self, media: Media, start: int, stop: int) -> Iterable[Array]:
        """Yield the samples `start` to `stop` in blocks (sample_count, …).

        `start` may be negative, and `stop` may be after the end of `media`.
        """

    @abstractmethod
    def build_baseline_window(self) -> Array:
        """Return the samples of one window while no stimulus is presented."""

    @abstractmethod
    def compute_steps(self, windows: Array) -> list[Tensor]:
        """Return each layer's last second, as float32 (window_count, step_rate, …)."""

    def pool_steps(self, steps: Tensor) -> Tensor:
        """Reduce (step_count, …) to (1, …)."""
        return steps.mean(0, keepdim=True)

    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterator[dict[str, Tensor]]:
        layout, start_row, stop_row = self.layout, checkpoint.row_count, media.count_samples(1)
        if start_row == stop_row:
            return
        batch_size = max(1, _BATCH_TOKEN_COUNT[get_device().type] // layout.token_count)
        # Rounding depends on the batch, so a resumed extraction forms the same batches.
        first_row = start_row - start_row % batch_size
        start = (first_row + 1) * layout.sample_rate - layout.sample_count
        blocks = self.iter_samples(media, start, stop_row * layout.sample_rate)
        windows = iter_windows(blocks, layout.sample_count, layout.sample_rate)
        # Batches repeat during silence or a still image.
        runs = encode_run_lengths(map(np.stack, batched(windows, batch_size)))
        rows = chain.from_iterable(map_in_threads(self._compute_run, runs))
        step_count = count_samples(media.duration, layout.step_rate)
        for row, outputs in enumerate(islice(rows, start_row - first_row, None), start_row):
            checkpoint.row_count = row + 1
            # The last row excludes the steps after the end of the stimulus.
            yield self._pool_row(outputs, step_count - row * layout.step_rate)

    def compute_baseline(self) -> dict[str, Tensor]:
        outputs = self.compute_steps(self.build_baseline_window()[None])
        return self._pool_row([output[0] for output in outputs], self.layout.step_rate)

    def _compute_run(self, run: tuple[Array, int]) -> Iterator[tuple[Tensor, ...]]:
        windows, repeat_count = run
        rows = list(zip(*self.compute_steps(windows), strict=True))
        return chain.from_iterable(repeat(rows, repeat_count))

    def _pool_row(self, outputs: Sequence[Tensor], step_count: int) -> dict[str, Tensor]:
        pairs = zip(self.layers, outputs, strict=True)
        return {layer: self.pool_steps(steps[:step_count]) for layer, steps in pairs}


def iter_windows(blocks: Iterable[Array], window_size: int, hop_size: int) -> Iterator[Array]:
    """Yield every complete window over the concatenation of `blocks` along axis 0.

    `hop_size` must not exceed `window_size`.
    """
    pending, pending_size = list[Array](), 0
    for block in blocks:
        pending.append(block)
        pending_size += len(block)
        if pending_size >= window_size:
            samples = np.concatenate(pending)
            while len(samples) >= window_size:
                yield samples[:window_size]
                samples = samples[hop_size:]
            pending, pending_size = [samples], len(samples)
