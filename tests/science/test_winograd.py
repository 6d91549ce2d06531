import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from cinevox_science.compute import onednn, winograd

pytestmark = pytest.mark.skipif(not onednn.is_available(), reason="requires an x86 CPU")


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return (actual - expected).norm() / expected.norm()


@given(st.integers(1, 3), st.integers(1, 14), st.integers(1, 14), st.booleans())
def test_output_and_weight_gradient_match_float64(image_count, height, width, has_relu):
    torch.manual_seed(0)
    images, bias = torch.randn(image_count, 24, height, width), torch.randn(16)
    weight = torch.randn(16, 24, 3, 3, dtype=torch.float64, requires_grad=True)
    expected = functional.conv2d(images.double(), weight, bias.double(), padding=1)
    expected.backward(gradients := torch.randn_like(expected))
    actual = winograd.WinogradConvolution(weight.detach().float(), bias, has_relu=has_relu)(images)
    assert compute_relative_error(actual, expected.relu() if has_relu else expected) < 1e-5
    weight_gradient = winograd.compute_weight_gradient(images, gradients.float())
    assert compute_relative_error(weight_gradient, weight.grad) < 1e-5


@pytest.mark.parametrize("side", [12, 14, 28])
def test_output_is_independent_of_the_batch(side):
    torch.manual_seed(0)
    images = torch.randn(5, 256, side, side).contiguous(memory_format=torch.channels_last)
    convolution = winograd.WinogradConvolution(torch.randn(128, 256, 3, 3), None, has_relu=False)
    assert torch.equal(convolution(images), torch.cat(list(map(convolution, images.split(2)))))
