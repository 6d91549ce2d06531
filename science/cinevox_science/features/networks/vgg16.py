"""VGG16's convolutional blocks, pretrained on ImageNet and frozen."""

from collections.abc import Callable
from functools import cache

import torch
from safetensors import safe_open
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_convolution_dtype, uses_int8
from cinevox_science.features.extractor import FeatureSpace
from cinevox_science.features.networks.convolution import Convolution, max_pool, to_channels_last
from cinevox_science.features.networks.frame_extractor import get_frame_request
from cinevox_science.features.networks.int8 import Int8Convolution
from cinevox_science.features.networks.interface import Activations, ImageNetwork, normalize_frames
from cinevox_science.features.networks.trunk_sharing import TrunkExtractor
from cinevox_science.features.spec import VGG16
from cinevox_science.features.transformers.hub import download_file

_REPOSITORY = "timm/vgg16.tv_in1k"
_REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
_MODULE_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
# The dynamic range of earlier activations is too wide for int8.
_FIRST_INT8_INDEX = 10
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Vgg16(ImageNetwork):
    """Downloads 528 MB of weights on first use."""

    layers = VGG16.layers
    source = f"{_REPOSITORY}@{_REVISION}"

    def __init__(self, precision: str = "fast") -> None:
        self.dtype, self.uses_int8 = get_convolution_dtype(precision), uses_int8(precision)
        path = download_file(_REPOSITORY, "model.safetensors", _REVISION)
        with safe_open(path, "pt") as file:
            self._blocks = [[self._load_module(file, i) for i in b] for b in _MODULE_INDICES]

    def __call__(self, frames: Array) -> Activations:
        """Return the pooled outputs of blocks 2 to 5."""
        output = to_channels_last(normalize_frames(frames, _MEAN, _STD), torch.float32)
        activations = []
        for block in self._blocks:
            for convolution in block:
                output = convolution(output)
            activations.append(output := max_pool(output))
        return [layer.to(self.dtype) for layer in activations[1:]]

    def _load_module(self, file: safe_open, index: int) -> Callable[[Tensor], Tensor]:
        weight, bias = (file.get_tensor(f"features.{index}.{key}") for key in ("weight", "bias"))
        if self.uses_int8 and index >= _FIRST_INT8_INDEX:
            return Int8Convolution(weight, bias)
        # The first layer's edge filters subtract large inputs, so in bfloat16 it would cause
        # several times the error of all other layers together.
        return Convolution(weight, bias, self.dtype if index else torch.float32, has_relu=True)


load_trunk = cache(Vgg16)
FEATURE_SPACE = FeatureSpace(
    lambda variant: VGG16,
    lambda options: TrunkExtractor(load_trunk(options.precision), options),
    get_frame_request=get_frame_request,
)
