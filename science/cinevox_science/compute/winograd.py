"""3×3 convolution with padding 1 by Winograd's minimal filtering (Lavin and Gray 2016).

A tile of 4×4 outputs takes 36 multiplications per pair of channels, instead of 144. The rounding
error in float32 is about 2e-6 of the output's norm. Images are channels-last, on the CPU.
"""

import math
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.compute.onednn import PackedBlockProduct

_TILE_SIDE, _PATCH_SIDE = 4, 6
# These interpolation points, with infinity, have a lower rounding error than 0, ±1 and ±2.
_POINTS = (0, 1, -1, 0.5, -2)
# With fewer channels the transforms cost more than they save. With fewer tiles, reading the
# weights, which are four times as large, does.
_MIN_WEIGHT_COUNT = 64 * 128
_MIN_TILE_COUNT = 9
# Tiles per product of the weight gradient, which bounds its temporary memory.
_GRADIENT_TILE_COUNT = 512


def _build_evaluation_matrix(coefficient_count: int) -> Tensor:
    """Return float64 (36, coefficient_count²), which evaluates a polynomial in two variables."""
    powers = np.vander(_POINTS, coefficient_count, increasing=True)
    matrix = torch.tensor(np.vstack([powers, np.eye(coefficient_count)[-1]]), device="cpu")
    return torch.kron(matrix, matrix)


_KERNEL_TRANSFORM = _build_evaluation_matrix(3).float()
_INPUT_TRANSFORM = _build_evaluation_matrix(_PATCH_SIDE).inverse().T.float().contiguous()
_OUTPUT_TRANSFORM = _build_evaluation_matrix(_TILE_SIDE).T.float().contiguous()


def is_faster(weight: Tensor, images: Tensor, batch_size: int = 1) -> bool:
    """Whether it beats a direct convolution on `batch_size` images of the size of `images`."""
    if images.is_cuda or images.dtype != torch.float32 or images.ndim != 4:
        return False
    tile_count = math.prod(_count_tiles(images))
    return (
        weight.shape[0] * weight.shape[1] >= _MIN_WEIGHT_COUNT
        and batch_size * tile_count >= _MIN_TILE_COUNT
        and 2 * tile_count * _PATCH_SIDE**2 <= 9 * math.prod(images.shape[2:])
    )


class WinogradConvolution:
    """Takes a frozen `weight` (output_channel_count, channel_count, 3, 3). Only the transformed
    weights for the latest image size are retained."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, has_relu: bool) -> None:
        self._bias, self._has_relu = torch.zeros(len(weight)) if bias is None else bias, has_relu
        self._get_product = lru_cache(1)(partial(_pack_kernels, weight))

    def __call__(self, images: Tensor) -> Tensor:
        """Images are processed singly, so that their results do not depend on the batch."""
        (rows, columns), (height, width) = _count_tiles(images), images.shape[2:]
        product = self._get_product(rows * columns)
        transform = _OUTPUT_TRANSFORM.expand(rows * columns, -1, -1)
        output = torch.empty(len(images), rows, _TILE_SIDE, columns, _TILE_SIDE, len(self._bias))
        for image, image_output in zip(images.split(1), output, strict=True):
            tiles = torch.bmm(transform, product(_transform_tiles(image, _INPUT_TRANSFORM, 1)))
            tiles = tiles.view(rows, columns, _TILE_SIDE, _TILE_SIDE, -1)
            torch.add(tiles.transpose(1, 2), self._bias, out=image_output)
        output = output.flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous()
        return (output.relu_() if self._has_relu else output).permute(0, 3, 1, 2)


def compute_weight_gradient(images: Tensor, output_gradients: Tensor) -> Tensor:
    """Return the gradient (output_channel_count, channel_count, 3, 3), summed over the images."""
    batch_size = math.ceil(_GRADIENT_TILE_COUNT / math.prod(_count_tiles(images)))
    products = torch.zeros(_PATCH_SIDE**2, output_gradients.shape[1], images.shape[1])
    for batch, gradients in zip(
        images.split(batch_size), output_gradients.split(batch_size), strict=True
    ):
        inputs = _transform_tiles(batch, _INPUT_TRANSFORM, 1)
        outputs = _transform_tiles(gradients, _OUTPUT_TRANSFORM.T, 0)
        products.baddbmm_(outputs.permute(1, 2, 0), inputs.transpose(0, 1))
    gradient: Tensor = (_KERNEL_TRANSFORM.T @ products.transpose(0, 1)).unflatten(1, (3, 3))
    return gradient.permute(0, 3, 1, 2)


def _pack_kernels(weight: Tensor, tile_count: int) -> PackedBlockProduct:
    kernels = _KERNEL_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    return PackedBlockProduct(kernels.unflatten(1, weight.shape[:2]), tile_count)


def _count_tiles(images: Tensor) -> tuple[int, int]:
    return math.ceil(images.shape[2] / _TILE_SIDE), math.ceil(images.shape[3] / _TILE_SIDE)


def _transform_tiles(images: Tensor, transform: Tensor, margin: int) -> Tensor:
    """Apply `transform` to each tile with `margin` pixels around it: (tile_count, 36, channels)."""
    (_, channel_count, height, width), side = images.shape, _TILE_SIDE + 2 * margin
    padding = (margin, margin + -width % _TILE_SIDE, margin, margin + -height % _TILE_SIDE)
    pixels = functional.pad(images.permute(0, 2, 3, 1), (0, 0, *padding))
    patches = pixels.unfold(1, side, _TILE_SIDE).unfold(2, side, _TILE_SIDE).movedim(3, -1)
    patches = patches.reshape(-1, side**2, channel_count)
    return torch.bmm(transform.expand(len(patches), -1, -1), patches)
