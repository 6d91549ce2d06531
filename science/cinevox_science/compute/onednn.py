"""Every private torch operator that Cinevox calls, each with a probe.

These oneDNN operators are faster than the public ones, but any torch release may change or remove
them. A probe compares an operator with its public equivalent, once per process. Callers use the
public equivalent where the probe fails.
"""

import logging
import platform
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_logger = logging.getLogger(__name__)

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""The memory format by a tensor's number of dimensions."""


def is_available() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and platform.machine() in ("x86_64", "AMD64")


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a float32 matrix `b`, using the calling thread's torch thread count."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, None, "none", [], "")
    return product


class PackedConvolution:
    """Convolution with kernel size 3, padding 1 and an optional fused ReLU, in 2-D or 3-D.

    `weight` is channels-last. It is packed once for each spatial size of the input, and
    separately for single images: on AVX2 their packing makes larger batches 1.5 times slower.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, *, has_relu: bool) -> None:
        self._weight, self._bias = weight, bias
        self._activation = "relu" if has_relu else "none"
        self._packed_weights: dict[tuple[bool, torch.Size], Tensor] = {}

    def __call__(self, images: Tensor) -> Tensor:
        key, geometry = (len(images) == 1, images.shape[2:]), (*[[1] * (images.ndim - 2)] * 3, 1)
        if key not in self._packed_weights:
            self._packed_weights[key] = torch.ops.mkldnn._reorder_convolution_weight(
                self._weight, *geometry, list(images.shape)
            )
        output: Tensor = torch.ops.mkldnn._convolution_pointwise(
            images, self._packed_weights[key], self._bias, *geometry, self._activation, [], ""
        )
        return output


class PackedBlockProduct:
    """Multiplies rows (row_count, block_count, input_size) with a matrix for each block.

    `weight` is float32 (block_count, output_size, input_size). It is packed for `row_count`, as a
    grouped 1×1 convolution; any other count repacks it in every call.
    """

    def __init__(self, weight: Tensor, row_count: int) -> None:
        block_count, _, input_size = weight.shape
        self._geometry = [0, 0], [1, 1], [1, 1], block_count
        image_shape = [1, block_count * input_size, 1, row_count]
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(
            weight.view(-1, input_size, 1, 1), *self._geometry, image_shape
        )

    def __call__(self, rows: Tensor) -> Tensor:
        image = rows.view(1, 1, len(rows), -1).permute(0, 3, 1, 2)
        output: Tensor = torch.ops.mkldnn._convolution_pointwise(
            image, self._weight, None, *self._geometry, "none", [], ""
        )
        return output.permute(0, 2, 3, 1).reshape(*rows.shape[:2], -1)


class QuantizedConvolution:
    """2-D convolution with kernel size 3, padding 1 and a ReLU, from uint8 to float32.

    `weight` is int8, and `scales` has its scale for each output channel.
    """

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor) -> None:
        self._weight, self._scales, self._bias = weight, scales, bias
        self._zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self._packed_weights: dict[torch.Size, Tensor] = {}

    def __call__(self, images: Tensor, image_scale: float) -> Tensor:
        geometry = ([1, 1], [1, 1], [1, 1], 1)
        if images.shape not in self._packed_weights:
            self._packed_weights[images.shape] = torch.ops.onednn.qconv_prepack(
                self._weight, self._scales, 1.0, 0, *geometry, list(images.shape)
            )
        weights = self._packed_weights[images.shape], self._scales, self._zero_points, self._bias
        output: Tensor = torch.ops.onednn.qconv2d_pointwise(
            images, image_scale, 0, *weights, *geometry, 1.0, 0, torch.float32, "relu", [], ""
        )
        return output


@cache
def probe_matrix_product() -> bool:
    a, b = _generate_integers((3, 8), -4, 5), _generate_integers((8, 5), -4, 5)
    return _check_operator("matrix product", lambda: multiply_matrices(a, b), a @ b)


@cache
def probe_packed_convolution(dtype: torch.dtype, ndim: int) -> bool:
    """`ndim` is that of the weight: 4 for images, 5 for clips."""
    images, weight, bias, expected = _generate_convolution(ndim, 4)
    images, weight = (t.to(dtype, memory_format=CHANNELS_LAST[ndim]) for t in (images, weight))
    convolution = PackedConvolution(weight, bias.to(dtype), has_relu=True)
    return _check_operator(f"{dtype} convolution", lambda: convolution(images), expected.to(dtype))


@cache
def probe_block_product() -> bool:
    rows, weight = _generate_integers((5, 3, 16), -4, 5), _generate_integers((3, 8, 16), -4, 5)
    expected = torch.einsum("rbi,boi->rbo", rows, weight)
    return _check_operator("block product", lambda: PackedBlockProduct(weight, 5)(rows), expected)


@cache
def probe_quantized_convolution() -> bool:
    images, weight, bias, expected = _generate_convolution(4, 256)
    images = images.to(torch.uint8, memory_format=torch.channels_last)
    convolution = QuantizedConvolution(weight.to(torch.int8), torch.full_like(bias, 0.25), bias)
    return _check_operator("int8 convolution", lambda: convolution(images, 4.0), expected)


def _generate_integers(shape: tuple[int, ...], low: int, high: int) -> Tensor:
    """Integers in float32, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high, shape, generator=generator, dtype=torch.float32)


def _generate_convolution(ndim: int, input_limit: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Images with values below `input_limit`, weight, bias, and the public operators' output."""
    images = _generate_integers((1, 16, *[4] * (ndim - 2)), 0, input_limit)
    weight = _generate_integers((16, 16, *[3] * (ndim - 2)), -3, 4)
    bias = _generate_integers((16,), -9, 10)
    convolve = functional.conv2d if ndim == 4 else functional.conv3d
    return images, weight, bias, convolve(images, weight, bias, padding=1).relu()


def _check_operator(name: str, compute: Callable[[], Tensor], expected: Tensor) -> bool:
    if not is_available():
        return False
    try:
        actual = compute()
        if actual.dtype == expected.dtype and torch.equal(actual, expected):
            return True
        reason = "its output differs from the public operator's"
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
    message = "oneDNN's %s is unusable in torch %s (%s); using the slower public operator."
    _logger.warning(message, name, torch.__version__, reason)
    return False
