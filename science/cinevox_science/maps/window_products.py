"""The products of a series over windows of every length, summed over the windows' positions.

A window of s × step + b + 1 frames is split after its first b + 1 frames, which leaves s steps.
The sum over the split positions is then a matrix product of about 2√lag_count series, in place of
one series per lag.
"""

import math

import torch
from torch import Tensor

from cinevox_science.compute.linalg import matmul

# Added to every product to avoid subnormal numbers, which are very slow on some processors.
MIN_PRODUCT = 1e-18
# On a CPU, a tile's series must fit in the cache, or the computation takes twice as long.
_TILE_UNIT_COUNT = {"cpu": 64, "cuda": 32768}


class WindowProducts:
    """A series requires `left_margin` frames before the splits, and `right_margin` after them."""

    def __init__(self, lag_count: int) -> None:
        self._lag_count = lag_count
        self._step: int = 2 ** round(math.log2(lag_count) / 2)
        self._step_count = math.ceil(lag_count / self._step)
        self.left_margin, self.right_margin = self._step - 1, (self._step_count - 1) * self._step

    def compute_sums(self, series: Tensor, split_count: int) -> Tensor:
        """Map (unit_count, frame_count) to (unit_count, lag_count), by increasing length."""
        series = series[:, : self.left_margin + split_count + self.right_margin]
        tile = torch.empty_like(series[: _TILE_UNIT_COUNT[series.device.type]])
        prefixes = tile.new_empty(len(tile), self._step, split_count)
        suffixes = tile.new_empty(len(tile), self._step_count, split_count)
        suffixes[:, 0] = 1
        plan, floor = self._plan_products(tile, prefixes, suffixes), tile.new_full((), MIN_PRODUCT)
        columns, sums = prefixes.mT, []
        for block in series.split(len(tile)):
            tile[: len(block)] = block
            for left, right, product in plan:
                torch.addcmul(floor, left, right, out=product)
            sums.append(matmul(suffixes, columns))
        return torch.cat(sums)[: len(series)].flip(2).flatten(1)[:, : self._lag_count]

    def _plan_products(
        self, tile: Tensor, prefixes: Tensor, suffixes: Tensor
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the (left, right, output) products that fill `prefixes`, longest window first,
        and `suffixes`. The views are reused for every tile.

        `rolling` is the product over each `width` consecutive frames. Each iteration doubles
        `width` and the number of filled rows.
        """
        step, split_count = self._step, prefixes.shape[2]
        plan = [(suffixes[:, 0], tile.narrow(1, self.left_margin, split_count), prefixes[:, -1])]
        rolling, width = tile, 1
        while width < step * self._step_count:
            if width > 1:
                halves = rolling[:, : -(width // 2)], rolling[:, width // 2 :]
                plan.append((*halves, rolling := torch.empty_like(halves[0])))
            if width < step:
                rows = slice(step - 2 * width, step - width)
                factors = rolling.unfold(1, split_count, 1)[:, rows]
                plan.append((prefixes[:, -width:], factors, prefixes[:, rows]))
            else:
                output = suffixes[:, width // step : 2 * width // step]
                factors = rolling[:, step:].unfold(1, split_count, step)[:, : output.shape[1]]
                plan.append((suffixes[:, : output.shape[1]], factors, output))
            width *= 2
        return plan
