"""C3D (Tran et al.), the feature model of Güçlü and van Gerven 2017: one clip per second."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_convolution_dtype, get_device
from cinevox_science.features.extractor import ExtractorOptions, FeatureSpace
from cinevox_science.features.networks.c3d_checkpoints import BLOCKS, convert_checkpoint
from cinevox_science.features.networks.convolution import Convolution, max_pool, to_channels_last
from cinevox_science.features.networks.frame_extractor import FrameExtractor, get_frame_request
from cinevox_science.features.networks.interface import Activations, Network
from cinevox_science.features.spec import C3D

CLIP_FRAME_COUNT = 16
(FRAME_SIZE,) = C3D.frame_sizes
# At full resolution the layers would have 4.3 million units.
_MAX_SPATIAL_SIZE = 14
_BATCH_SIZE = {"cpu": 1, "cuda": 16}


class C3d(Network):
    frame_rate = frames_per_row = CLIP_FRAME_COUNT
    layers = C3D.layers

    def __init__(self, weights: Mapping[str, Tensor], precision: str = "fast") -> None:
        def get_parameters(name: str) -> tuple[Tensor, Tensor]:
            return weights[f"{name}.weight"], weights[f"{name}.bias"]

        self.dtype = get_convolution_dtype(precision)
        self._mean = weights["input_mean"].to(get_device())
        self._blocks = [
            [Convolution(*get_parameters(name), self.dtype, has_relu=True) for name in block]
            for block in BLOCKS
        ]
        self._linear_layers = [
            [tensor.to(get_device(), self.dtype) for tensor in get_parameters(name)]
            for name in ("fc6", "fc7")
        ]

    def __call__(
        self, clips: Array, dropout: Callable[[Tensor], Tensor] = lambda output: output
    ) -> Activations:
        """Return every layer at full resolution, for uint8 clips (clip_count, 16, 112, 112, 3)."""
        pixels = torch.from_numpy(clips).to(get_device()) - self._mean
        output, activations = to_channels_last(pixels.permute(0, 4, 1, 2, 3), self.dtype), []
        for index, block in enumerate(self._blocks):
            for convolution in block:
                output = convolution(output)
            if index == len(self._blocks) - 1:
                # pool5 pads rows and columns; after a ReLU, zero padding is equivalent to −∞.
                output = functional.pad(output, (1, 1, 1, 1))
            activations.append(output := max_pool(output, (2, 3, 4) if index else (3, 4)))
        output = output.flatten(1)
        for weight, bias in self._linear_layers:
            activations.append(output := dropout(functional.linear(output, weight, bias).relu()))
        return activations

    def iter_activations(
        self, frames: Iterable[Array], state: Activations | None = None
    ) -> Iterator[Activations]:
        for batch in batched(iter_one_second_clips(frames), _BATCH_SIZE[get_device().type]):
            activations = [_downsample_layer(layer) for layer in self(np.stack(batch))]
            yield from ([layer[i : i + 1] for layer in activations] for i in range(len(batch)))


def iter_one_second_clips(frames: Iterable[Array]) -> Iterator[Array]:
    return map(convert_to_clip, batched(frames, CLIP_FRAME_COUNT))


def convert_to_clip(frames: Sequence[Array]) -> Array:
    """Stack up to 16 frames (height, width, 3), padding with copies of the last one."""
    return np.stack([*frames, *[frames[-1]] * (CLIP_FRAME_COUNT - len(frames))])


def _downsample_layer(layer: Tensor) -> Tensor:
    """Average over time, and over space to at most 14×14."""
    if layer.ndim == 2:
        return layer
    # The channels-last view makes the reduction read contiguous memory.
    time_mean = layer.permute(0, 2, 3, 4, 1).mean(1, dtype=torch.float32).permute(0, 3, 1, 2)
    return functional.adaptive_avg_pool2d(time_mean, min(layer.shape[-1], _MAX_SPATIAL_SIZE))


def _load_extractor(options: ExtractorOptions) -> FrameExtractor:
    weights = safetensors.torch.load_file(str(options.weights))
    return FrameExtractor(C3d(weights, options.precision), options)


FEATURE_SPACE = FeatureSpace(
    lambda variant: C3D,
    _load_extractor,
    convert_checkpoint,
    partial(get_frame_request, point_rate=CLIP_FRAME_COUNT),
)
