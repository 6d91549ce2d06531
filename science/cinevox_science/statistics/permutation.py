"""Block permutation within runs, pooled over runs.

The statistic is the sum of the runs' correlations. Each pair of a predicted and a measured block
contributes a fixed product, so the products are computed once and a draw is a short sum.
"""

import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device, to_device, to_numpy
from cinevox_science.statistics.correlation import normalize_columns

DRAW_COUNT = 10_000
_MAX_BLOCK_SECONDS, _MIN_BLOCK_SECONDS, _TARGET_BLOCK_COUNT = 20.0, 10.0, 7
# The table of products must fit in the CPU cache.
_TABLE_ELEMENT_COUNT = 2**18
_TIE_TOLERANCE = 1e-6


class BlockPermutation:
    """The test for runs of `volume_counts` volumes, with the repetition times `trs` in seconds.

    Volumes after a run's last complete block, and runs of one block, are not permuted.
    `permutation_count` is the number of block orders, capped at the largest float.
    """

    def __init__(self, volume_counts: Sequence[int], trs: Sequence[float]) -> None:
        self._run_starts, tr = np.cumsum(volume_counts)[:-1], np.array(trs)
        min_sizes = np.ceil(_MIN_BLOCK_SECONDS / tr - 1e-6)
        for block_seconds in np.arange(_MAX_BLOCK_SECONDS, _MIN_BLOCK_SECONDS - 0.05, -0.1):
            self._block_sizes = np.maximum(np.round(block_seconds / tr), min_sizes).astype(int)
            block_counts = np.array(volume_counts) // self._block_sizes
            self._block_counts = np.where(block_counts >= 2, block_counts, 0)
            if self._block_counts.sum() >= _TARGET_BLOCK_COUNT:
                break
        self.block_seconds = float((self._block_sizes * tr).mean())
        order_count = math.prod(map(math.factorial, self._block_counts))
        self.permutation_count = float(min(order_count, sys.float_info.max))

    def count_exceedances(
        self,
        predicted: Array,
        measured: Array,
        draw_count: int,
        seed: int,
        null_scale: Array | None = None,
    ) -> Array:
        """Count, per voxel, the draws whose statistic is at least the observed one. `predicted`
        and `measured` are (volume_count, voxel_count), with the runs concatenated. `null_scale`
        (voxel_count,) multiplies the statistic of each draw."""
        voxel_count, pair_count = predicted.shape[1], (self._block_counts**2).sum()
        if not pair_count:
            return np.full(voxel_count, draw_count)
        runs = list(zip(self._iter_blocks(predicted), self._iter_blocks(measured), strict=True))
        exceedance_counts = torch.zeros(voxel_count, dtype=torch.int64, device=get_device())
        scales = to_device(np.ones(voxel_count) if null_scale is None else null_scale)
        batch_size = int(np.clip(_TABLE_ELEMENT_COUNT // pair_count // 32 * 32, 32, 256))
        for pair_indices in self._iter_permutations(draw_count, seed):
            for start in range(0, voxel_count, batch_size):
                batch = slice(start, start + batch_size)
                table = torch.cat([(a[batch] @ b[batch].mT).flatten(1).T for a, b in runs])
                sums = functional.embedding_bag(pair_indices, table.contiguous(), mode="sum")
                observed = sums[:1] / scales[batch]
                exceedance_counts[batch] += sums[1:].ge_(observed - _TIE_TOLERANCE).sum(0).long()
        return to_numpy(exceedance_counts)

    def _iter_blocks(self, series: Array) -> Iterator[Tensor]:
        """Yield (voxel_count, block_count, block_size) for each run that is permuted."""
        runs = np.split(series, self._run_starts)
        for run, block_count, size in zip(runs, self._block_counts, self._block_sizes, strict=True):
            if block_count:
                normalized = to_device(normalize_columns(run)[: block_count * size])
                yield normalized.T.reshape(-1, block_count, size).contiguous()

    def _iter_permutations(self, draw_count: int, seed: int) -> Iterator[Tensor]:
        """Yield batches of rows of indices into the table of products. The first row of each batch
        is the observed order."""
        rng = np.random.default_rng(seed)
        for start in range(0, draw_count, DRAW_COUNT):
            pair_indices, offset, row_count = [], 0, min(DRAW_COUNT, draw_count - start) + 1
            for block_count in self._block_counts[self._block_counts > 0]:
                orders = np.tile(np.arange(block_count), (row_count, 1))
                rng.permuted(orders[1:], axis=1, out=orders[1:])
                pair_indices.append(offset + np.arange(block_count) * block_count + orders)
                offset += block_count**2
            yield to_device(np.hstack(pair_indices), torch.int32)
