"""Extractors through which a recurrent network's pass also serves a pending one of its trunk.

The trunk's rows are an entry of the frame cache, derived from the frames that its pass would read.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cinevox_science.compute.device import get_device, get_device_name
from cinevox_science.features.extractor import ExtractionCheckpoint, ExtractorOptions, Media
from cinevox_science.features.networks.frame_extractor import (
    FrameExtractor,
    get_frame_request,
    get_provenance,
)
from cinevox_science.features.networks.interface import Activations, Network
from cinevox_science.formats.cache_entries import EntryWriter, iter_records

if TYPE_CHECKING:
    from cinevox_science.features.networks.recurrence import RecurrentNetwork
    from cinevox_science.formats.frame_cache import FrameCache

_log = logging.getLogger(__name__)


class TrunkExtractor(FrameExtractor):
    """Computes only the rows that no `RecurrentExtractor` has cached."""

    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterator[dict[str, Tensor]]:
        if media.frame_cache:
            path = _get_entry_path(media.frame_cache, self.network, self.options)
            for record in islice(iter_records(path), start := checkpoint.row_count, None):
                checkpoint.row_count += 1
                yield {n: x.to(get_device()) for n, x in safetensors.torch.load(record).items()}
            if row_count := checkpoint.row_count - start:
                _log.info("Read %d rows of %s from the cache", row_count, media.frame_cache.prefix)
        if checkpoint.row_count < media.count_samples(1):
            yield from super().iter_chunks(media, checkpoint)


class RecurrentExtractor(FrameExtractor):
    """Also caches the trunk's rows if a later reader awaits the frames of the trunk's pass."""

    network: "RecurrentNetwork"

    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterator[dict[str, Tensor]]:
        cache, extractor = media.frame_cache, copy.copy(self)
        trunk, dtype = self.network.trunk, getattr(torch, np.dtype(self.storage_dtype).name)

        def append_row(activations: Activations) -> None:
            row = [layer.to("cpu", dtype).contiguous() for layer in activations]
            writer.append_record(safetensors.torch.save(dict(zip(trunk.layers, row, strict=True))))

        with ExitStack() as stack:
            is_awaited = cache and get_frame_request(self.options) in cache.pending_requests
            if cache and is_awaited and checkpoint.row_count == 0:
                with suppress(OSError):
                    path = _get_entry_path(cache, trunk, self.options)
                    writer = EntryWriter(path, cache.measure_writer_quota)
                    stack.enter_context(closing(writer))
                    extractor.network = self.network.observe_trunk(append_row)
            yield from FrameExtractor.iter_chunks(extractor, media, checkpoint)


def _get_entry_path(cache: "FrameCache", trunk: Network, options: ExtractorOptions) -> Path:
    derivation = get_provenance(trunk), options.precision, get_device_name(), torch.__version__
    return cache.get_path(get_frame_request(options), repr(derivation))
