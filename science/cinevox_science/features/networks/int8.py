"""Convolution in int8, which VNNI processors run at twice the speed of bfloat16.

There is no calibration: each image is scaled by its own maximum activation. No stimulus is
clipped, and an image's result does not depend on its batch.
"""

import torch
from torch import Tensor

from cinevox_science.compute.onednn import QuantizedConvolution

_ROUNDING_OFFSET = torch.tensor(0.5)


class Int8Convolution:
    """Convolution with kernel size 3, padding 1 and a ReLU, from non-negative inputs to float32."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        weight = weight.float().contiguous()
        scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-20) / 126
        quantized_weight = _round_kernels(weight / scales[:, None, None, None])
        self._convolution = QuantizedConvolution(quantized_weight, scales, bias)

    def __call__(self, images: Tensor) -> Tensor:
        outputs = [self._convolve_image(image) for image in images.float().split(1)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _convolve_image(self, image: Tensor) -> Tensor:
        scale = max(float(image.amax()), 1e-20) / 255
        # torch vectorizes the cast only via int32.
        quantized_image = torch.add(_ROUNDING_OFFSET, image, alpha=1 / scale).int().to(torch.uint8)
        return self._convolution(quantized_image, scale)


def _round_kernels(weight: Tensor) -> Tensor:
    """Round so that each 3×3 kernel keeps its sum. Adjacent activations are correlated, so this
    has a smaller error than rounding each weight to the nearest integer."""
    rounded = weight.round()
    errors = (weight - rounded).flatten(2)
    sum_errors = errors.sum(2, keepdim=True).round()
    indices_by_error = (-errors * sum_errors.sign()).argsort(2)
    corrections = sum_errors.sign() * (torch.arange(errors.shape[2]) < sum_errors.abs())
    corrected = rounded.flatten(2).scatter_add(2, indices_by_error, corrections)
    return corrected.view_as(weight).to(torch.int8)
