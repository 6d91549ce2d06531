"""Spatial pooling of a layer's output. Results are float32 (batch, channel, row, column)."""

import math

from torch import Tensor
from torch.nn import functional

from cinevox_science.features.spec import get_pooled_side


def pool_grid(grid: Tensor, pooling: str) -> Tensor:
    """Average `grid` (batch, channel, side, side) over the cells of `pooling`."""
    side = get_pooled_side(pooling, grid.shape[-1])
    return functional.adaptive_avg_pool2d(grid.float(), side)


def pool_tokens(tokens: Tensor, pooling: str, prefix_count: int = 0) -> Tensor:
    """Pool `tokens` (batch, token, channel).

    The first `prefix_count` are the class token and any registers, and the others are the patches
    of a square grid in row-major order.
    """
    if pooling == "cls":
        return tokens[:, 0, :, None, None].float()
    patches = tokens[:, prefix_count:]
    side = math.isqrt(patches.shape[1])
    return pool_grid(patches.unflatten(1, (side, side)).permute(0, 3, 1, 2), pooling)
