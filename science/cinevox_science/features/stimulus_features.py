"""One row of features per stimulus, for experiments in silico.

A stimulus is presented alone, between periods of gray screen and silence. Its row is the baseline
plus the integral over time of the features' deviation from the baseline, divided by its duration.
An encoding model is linear and time-invariant, so that row determines the area under its response.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import batched, chain, groupby
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.arrays import Array
from cinevox_science.compute.threads import prefetch_items
from cinevox_science.errors import InputError
from cinevox_science.features.extraction import convert_to_tensors, extract_baseline
from cinevox_science.features.extractor import (
    ExtractionCheckpoint,
    Extractor,
    ExtractorOptions,
    Media,
)
from cinevox_science.features.networks.fixed_memory import FixedMemoryNetwork
from cinevox_science.features.networks.frame_extractor import FrameExtractor
from cinevox_science.features.networks.interface import Activations, ImageNetwork
from cinevox_science.features.presentation import (
    PRE_STIMULUS_SECONDS,
    Stimulus,
    pad_media,
    read_image_frame,
)
from cinevox_science.formats.frame_resizing import FrameResizer
from cinevox_science.progress import Progress, ignore_progress, scale_progress

MAX_POST_STIMULUS_SECONDS = 30
# The integral ends when each layer's deviation is below this fraction of its maximum.
_SETTLED_FRACTION = 1e-3
# That maximum is at least this fraction of the baseline, so that rounding errors are negligible.
_MIN_DEVIATION_FRACTION = 0.01
# Bounds the temporary file. Each batch takes one pass over a model's basis.
_MAX_BATCH_BYTES = 2**31
_DECODING_BATCH_SIZE = 16
_MAX_DECODING_THREAD_COUNT = 8

type _Row = dict[str, Tensor]


@dataclass(frozen=True)
class StimulusRows:
    """The features of the stimuli `names`.

    Attributes:
        values: (stimulus_count, unit_count) by layer, as memory maps of a temporary file.
        baseline: (1, unit_count) by layer, rounded like `values`.
        residuals: (stimulus_count,): the deviation at the end of each integral, as a fraction of
            its maximum.
    """

    names: list[str]
    values: Mapping[str, Array]
    baseline: Mapping[str, Array]
    residuals: Array


class StimulusExtractor:
    """Computes the `layers` of `extractor`, which has `rate` rows per second."""

    def __init__(self, extractor: Extractor, layers: Sequence[str], rate: float) -> None:
        self._layers, self._rate, self._dtype = layers, rate, np.dtype(extractor.storage_dtype)
        self.baseline = extract_baseline(extractor, layers)
        self._baseline_row = {n: torch.from_numpy(row[0]) for n, row in self.baseline.items()}
        self._extractor = extractor = _replace_linear_memory(extractor)
        self._network = extractor.network if isinstance(extractor, FrameExtractor) else None

    def iter_batches(
        self,
        stimuli: Sequence[Stimulus],
        progress: Progress = ignore_progress,
        should_end_batch: Callable[[float], bool] = lambda seconds: False,
    ) -> Iterator[StimulusRows]:
        """Yield consecutive batches. One ends at `_MAX_BATCH_BYTES`, or when `should_end_batch`
        returns True for the seconds that it has taken."""
        start = 0
        while pending := stimuli[start:]:
            batch_progress = scale_progress(progress, start / len(stimuli), 1)
            rows = self._extract_batch(pending, batch_progress, should_end_batch)
            start += len(rows.names)
            yield rows

    def _extract_batch(
        self,
        stimuli: Sequence[Stimulus],
        progress: Progress,
        should_end_batch: Callable[[float], bool],
    ) -> StimulusRows:
        residuals, dtype, start_time = [], getattr(torch, self._dtype.name), time.monotonic()
        with TemporaryFile() as file:
            for row, residual in self._iter_rows(stimuli):
                for layer in self._layers:
                    values = row[layer].to(dtype, memory_format=torch.contiguous_format)
                    file.write(values.contiguous().cpu().numpy().data)
                residuals.append(residual)
                progress(len(residuals) / len(stimuli))
                if file.tell() >= _MAX_BATCH_BYTES or should_end_batch(
                    time.monotonic() - start_time
                ):
                    break
            file.flush()
            rows = np.memmap(file, self._dtype).reshape(len(residuals), -1)
        edges = np.cumsum([self.baseline[layer].size for layer in self._layers])[:-1]
        return StimulusRows(
            [stimulus.name for stimulus in stimuli[: len(rows)]],
            dict(zip(self._layers, np.split(rows, edges, 1), strict=True)),
            {layer: row.astype(self._dtype) for layer, row in self.baseline.items()},
            np.array(residuals),
        )

    def _iter_rows(self, stimuli: Sequence[Stimulus]) -> Iterator[tuple[_Row, float]]:
        is_feedforward = isinstance(self._network, ImageNetwork)
        for is_batched, group in groupby(stimuli, lambda s: is_feedforward and s.is_image):
            if is_batched:
                yield from ((row, 0.0) for row in self._iter_image_rows(list(group)))
                continue
            for stimulus in group:
                if stimulus.load_media is None:
                    yield self._baseline_row, 0.0
                    continue
                try:
                    media = replace(stimulus.load_media(), duration=stimulus.duration)
                    if is_feedforward:
                        yield self._average_rows(media), 0.0
                    else:
                        yield self._integrate_rows(media, stimulus.is_image)
                except InputError as error:
                    raise InputError(f"{stimulus.name}: {error}") from error

    def _iter_image_rows(self, images: Sequence[Stimulus]) -> Iterator[_Row]:
        """Run a feedforward network once per image, in batches, while threads decode the next."""
        extractor = self._extractor
        assert isinstance(extractor, FrameExtractor)

        def load_frame(image: Stimulus) -> Array:
            assert image.load_media is not None
            media = image.load_media()
            resizer = FrameResizer(extractor.frame_format, media.decoding_version)
            return resizer.resize_frame(read_image_frame(media.path))

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DECODING_THREAD_COUNT)) as pool:
            batches = (
                list(pool.map(load_frame, batch)) for batch in batched(images, _DECODING_BATCH_SIZE)
            )
            frames = chain.from_iterable(prefetch_items(batches))
            for activations in extractor.network.iter_activations(frames):
                yield dict(zip(extractor.network.layers, activations, strict=True))

    def _average_rows(self, media: Media) -> _Row:
        """A feedforward network is at baseline outside the stimulus, so it requires no padding."""
        row_count, sums = media.count_samples(self._rate), dict[str, Tensor]()
        for index, row in enumerate(self._iter_media_rows(media, ExtractionCheckpoint())):
            seconds = (
                1 / self._rate if index < row_count - 1 else media.duration - index / self._rate
            )
            for layer, values in row.items():
                sums[layer] = sums.get(layer, 0) + values * (seconds / media.duration)
        return sums

    def _integrate_rows(self, source: Media, is_image: bool) -> tuple[_Row, float]:
        """Return the row of a padded stimulus, and its residual."""
        media, checkpoint = (
            pad_media(source, is_image, MAX_POST_STIMULUS_SECONDS),
            ExtractionCheckpoint(),
        )
        if self._network and self._network.is_stateful:
            # The state has converged on the gray screen. A video would start from zero.
            state = list(self._extractor.compute_baseline().values())
            checkpoint = ExtractionCheckpoint(PRE_STIMULUS_SECONDS, state)
        offset_index = math.ceil((PRE_STIMULUS_SECONDS + source.duration) * self._rate)
        baseline = torch.cat(list(self._baseline_row.values()))
        sizes = [self.baseline[layer].size for layer in self._layers]
        total, previous, residual = None, None, 0.0
        max_norms = _MIN_DEVIATION_FRACTION * torch.stack(
            [row.norm() for row in baseline.split(sizes)]
        )
        rows = self._iter_media_rows(media, checkpoint)
        for index, row in enumerate(rows, checkpoint.row_count):
            deviation = torch.cat(list(row.values()))
            deviation -= baseline.to(deviation.device)
            norms = torch.stack([part.norm() for part in deviation.split(sizes)]).cpu()
            max_norms = max_norms.maximum(norms)
            residual = float((norms / max_norms).nan_to_num().max())
            # A constant deviation is the extractor's rounding error, and must not accumulate.
            if index > offset_index and previous is not None and torch.equal(deviation, previous):
                break
            total, previous = deviation if total is None else total + deviation, deviation
            if index >= offset_index and residual <= _SETTLED_FRACTION:
                break
        assert total is not None
        mean = baseline.to(total.device) + total / (self._rate * source.duration)
        return dict(zip(self._layers, mean.split(sizes), strict=True)), residual

    def _iter_media_rows(self, media: Media, checkpoint: ExtractionCheckpoint) -> Iterator[_Row]:
        """Yield float32 rows {layer: (unit_count,)}."""
        for chunk in self._extractor.iter_chunks(media, checkpoint):
            tensors = convert_to_tensors(chunk, self._layers)
            for index in range(len(tensors[self._layers[0]])):
                yield {layer: rows[index].flatten().float() for layer, rows in tensors.items()}


class _IntegratedMemory(ImageNetwork):
    """The integral over time of a `FixedMemoryNetwork`'s response to each frame. Its filters are
    linear with a gain of 1, so at every time constant that is the pooled output of the trunk."""

    def __init__(self, network: FixedMemoryNetwork, states: Activations) -> None:
        self.layers, self.dtype, self._trunk = network.layers, network.dtype, network.trunk
        self._shapes = [state.shape for state in states]

    def __call__(self, frames: Array) -> Activations:
        outputs = []
        for layer, (_, channel_count, side, _) in zip(
            self._trunk(frames), self._shapes, strict=True
        ):
            pooled = functional.adaptive_avg_pool2d(layer.float(), side)
            outputs.append(pooled.repeat(1, channel_count // layer.shape[1], 1, 1))
        return outputs


def _replace_linear_memory(extractor: Extractor) -> Extractor:
    if not (
        isinstance(extractor, FrameExtractor) and isinstance(extractor.network, FixedMemoryNetwork)
    ):
        return extractor
    network = _IntegratedMemory(extractor.network, list(extractor.compute_baseline().values()))
    # With either sampling, the recurrent network reads every interval.
    options = ExtractorOptions(frame_size=extractor.frame_size, sampling="mean")
    integrated = FrameExtractor(network, options)
    integrated.storage_dtype = extractor.storage_dtype
    return integrated
