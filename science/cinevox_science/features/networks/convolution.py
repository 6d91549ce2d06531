"""2-D and 3-D convolution and pooling, from which the built-in networks are composed."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from cinevox_science.compute import onednn, winograd
from cinevox_science.compute.device import get_device
from cinevox_science.compute.linalg import matmul

# Up to this side in pixels, a matrix product beats oneDNN's float32 weight gradient 2 to 15 times.
_MAX_UNFOLDED_SIDE = 6


def to_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Move 4-D or 5-D images or kernels to the device, in oneDNN's and cuDNN's fastest layout."""
    return tensor.to(get_device(), dtype, memory_format=onednn.CHANNELS_LAST[tensor.ndim])


class Convolution:
    """Convolution with kernel size 3, padding 1 and an optional ReLU.

    On an x86 CPU, frozen weights are packed once per input shape and fused with the ReLU; in
    float32, large layers use Winograd's algorithm. Trainable weights, and all weights on a GPU, use
    torch's public operators.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, has_relu: bool = False
    ) -> None:
        self._weight, self._has_relu = to_channels_last(weight, dtype), has_relu
        self._bias = None if bias is None else bias.to(get_device(), dtype)
        is_frozen_on_cpu = not (self._weight.is_cuda or self._weight.requires_grad)
        self._packed = None
        if is_frozen_on_cpu and onednn.probe_packed_convolution(dtype, weight.ndim):
            self._packed = onednn.PackedConvolution(self._weight, self._bias, has_relu=has_relu)

    def __call__(self, images: Tensor) -> Tensor:
        images = images.to(self._weight.dtype)
        if self._packed:
            is_winograd = winograd.is_faster(self._weight, images) and onednn.probe_block_product()
            return (self._winograd if is_winograd else self._packed)(images)
        padding = [1] * (images.ndim - 2)
        if images.ndim == 5 and images.shape[2] < 3:
            # With fewer frames than the kernel's depth, oneDNN's bfloat16 weight gradient contains
            # uninitialized memory (torch 2.14). Explicit padding avoids that.
            images, padding[0] = functional.pad(images, (0, 0, 0, 0, 1, 1)), 0
        convolve = functional.conv2d if images.ndim == 4 else functional.conv3d
        output = convolve(images, self._weight, self._bias, padding=padding)
        return output.relu_() if self._has_relu else output

    @cached_property
    def _winograd(self) -> winograd.WinogradConvolution:
        return winograd.WinogradConvolution(self._weight, self._bias, has_relu=self._has_relu)


def max_pool(images: Tensor, axes: Sequence[int] = (2, 3)) -> Tensor:
    """Halve each of `axes` of (image_count, channel_count, …), dropping an odd last element.

    torch's pooling is used only for gradients: it also writes indices, at 4× the output's size.
    """
    if images.requires_grad:
        size = [2 if axis in axes else 1 for axis in range(2, images.ndim)]
        return (functional.max_pool2d if images.ndim == 4 else functional.max_pool3d)(images, size)
    for axis in axes:
        pairs = images.narrow(axis, 0, images.shape[axis] // 2 * 2).unflatten(axis, (-1, 2))
        images = torch.maximum(*pairs.unbind(axis + 1))
    return images.contiguous(memory_format=onednn.CHANNELS_LAST[images.ndim])


class WindowConvolution:
    """A convolution for backpropagation through time, over one window of frames.

    The weights are constant within the window, so they are packed once, and their gradient is one
    large product at the end. Only the first `recurrent_channel_count` inputs get a gradient.
    """

    def __init__(self, weight: Tensor, recurrent_channel_count: int, dtype: torch.dtype) -> None:
        self._weight, self._dtype = weight, dtype
        rounded_weight = weight.detach().to(dtype)
        transposed_weight = rounded_weight[:, :recurrent_channel_count].transpose(0, 1).flip(2, 3)
        self.forward = Convolution(rounded_weight, None, dtype)
        self.backward = Convolution(transposed_weight, None, dtype)
        self.saved_steps: list[tuple[Tensor, Tensor]] = []

    def __call__(self, images: Tensor) -> Tensor:
        output: Tensor = _WindowFunction.apply(images, self._weight, self)
        return output

    def compute_gradient(self) -> Tensor:
        """Return the weight's gradient. Call it after the backward pass."""
        columns = zip(*self.saved_steps, strict=True)
        images, gradients = (to_channels_last(torch.cat(c), self._dtype) for c in columns)
        self.saved_steps.clear()
        if winograd.is_faster(self._weight, images, len(images)):
            return winograd.compute_weight_gradient(images, gradients)
        if self._dtype == torch.float32 and images.shape[-1] <= _MAX_UNFOLDED_SIDE:
            patches = functional.pad(images, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
            rows = patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(0, 2)
            product = matmul(gradients.permute(0, 2, 3, 1).flatten(0, 2).T, rows)
            return product.view(len(product), 3, 3, -1).permute(0, 3, 1, 2)
        weight_gradient = conv2d_weight(images, self._weight.shape, gradients, padding=1)
        return to_channels_last(weight_gradient, self._weight.dtype)


class _WindowFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, module: WindowConvolution) -> Tensor:
        context.module = module
        context.save_for_backward(images)
        return module.forward(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (images,) = context.saved_tensors
        gradient = to_channels_last(gradient, images.dtype)
        context.module.saved_steps.append((images.detach(), gradient))
        if not context.needs_input_grad[0]:
            return None, None, None
        input_gradient, state_gradient = torch.zeros_like(images), context.module.backward(gradient)
        input_gradient[:, : state_gradient.shape[1]] = state_gradient
        return input_gradient, None, None
