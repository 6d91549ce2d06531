"""An image network whose layers are the pooled outputs of a model's blocks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cinevox_science.arrays import Array
from cinevox_science.features.extractor import ExtractorOptions
from cinevox_science.features.networks.convolution import to_channels_last
from cinevox_science.features.networks.interface import Activations, ImageNetwork, normalize_frames
from cinevox_science.features.transformers.blocks import (
    BlockRunner,
    get_block_names,
    select_fast_dtype,
)
from cinevox_science.features.transformers.pooling import pool_grid, pool_tokens


class PooledNetwork(ImageNetwork):
    """Computes `options.layers`, and no deeper block.

    Args:
        model: A frozen model on the device that takes normalized images.
        blocks: The model's list of blocks. Those after the deepest requested one are deleted.
        block_names: The layer name of each block.
        patch_count: For a transformer, the number of tokens after its class token and registers.
        normalization: The mean and the standard deviation per channel, on a 0–1 scale.
        tolerates_bfloat16: Whether the error was measured to be below 2%. It is 1.6% for
            DINOv2-small, but 2.2% for ViT-B/16.
    """

    def __init__(
        self,
        model: Any,
        blocks: Any,
        block_names: Sequence[str],
        patch_count: int | None,
        normalization: tuple[Sequence[float], Sequence[float]],
        options: ExtractorOptions,
        source: str,
        *,
        tolerates_bfloat16: bool,
    ) -> None:
        self.layers, self.source = options.layers, source
        is_float32 = options.precision == "float32"
        self.dtype = torch.float32 if is_float32 else select_fast_dtype(tolerates_bfloat16)
        self._pooling, self._patch_count = options.pooling or "none", patch_count
        self._normalization = normalization
        indices = [block_names.index(layer) for layer in options.layers]
        del blocks[max(indices) + 1 :]
        names = [get_block_names(len(blocks))[index] for index in indices]
        # In bfloat16, this layer alone would raise DINOv2's error from 1.5% to above 2%.
        convolution: Any = next(m for m in model.modules() if isinstance(m, nn.Conv2d))
        convolution.forward = partial(_run_in_float32, convolution.forward)
        self._runner = BlockRunner(
            model, blocks, names, options.precision, self._pool_output, self.dtype
        )

    def __call__(self, frames: Array) -> Activations:
        images = normalize_frames(frames, *self._normalization)
        return self._runner(to_channels_last(images, torch.float32))

    def _pool_output(self, output: Tensor) -> Tensor:
        if self._patch_count is None:
            return pool_grid(output, self._pooling)
        return pool_tokens(output, self._pooling, output.shape[1] - self._patch_count)


def _run_in_float32(forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, enabled=False):
        return forward(images)
