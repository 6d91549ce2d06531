import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import cinevox_science
from cinevox_science import VoxelRidge
from cinevox_science.compute import onednn
from cinevox_science.compute.device import get_device, probe_operators
from cinevox_science.features.networks.vgg16 import Vgg16
from tests.support import reference

probe_convolution = partial(onednn.probe_packed_convolution, torch.float32)
OPERATORS = {
    "_linear_pointwise": (torch.ops.mkldnn, onednn.probe_matrix_product),
    "_reorder_convolution_weight": (torch.ops.mkldnn, partial(probe_convolution, 4)),
    "_convolution_pointwise": (torch.ops.mkldnn, partial(probe_convolution, 5)),
    "qconv_prepack": (torch.ops.onednn, onednn.probe_quantized_convolution),
    "qconv2d_pointwise": (torch.ops.onednn, onednn.probe_quantized_convolution),
}

pytestmark = pytest.mark.skipif(
    get_device().type != "cpu" or not onednn.is_available(), reason="requires an x86 CPU, no GPU"
)


@pytest.fixture(autouse=True)
def clear_probe_results():
    probes = [function for name, function in vars(onednn).items() if name.startswith("probe_")]
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


def raise_schema_error(*arguments):
    raise RuntimeError("unknown schema")


def test_private_operators_are_in_one_module_and_pass_their_probes(caplog):
    sources = Path(cinevox_science.__file__).parent.rglob("*.py")
    pattern = re.compile(r"torch\.(ops|_(?!_version__))")
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["onednn.py"]
    results = probe_operators()
    # It is not in use without VNNI, but the probe's values are too small to saturate.
    results["int8 convolution"] = onednn.probe_quantized_convolution()
    assert all(results.values())
    assert caplog.records == []


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("is_wrong_output", [False, True])
def test_probe_detects_changed_operator(monkeypatch, name, is_wrong_output):
    namespace, probe = OPERATORS[name]
    original = getattr(namespace, name)

    def negate_input(tensor, *arguments):
        return original(-tensor, *arguments)

    monkeypatch.setattr(namespace, name, negate_input if is_wrong_output else raise_schema_error)
    assert probe() is False


def test_results_are_correct_without_private_operators(monkeypatch, caplog):
    rng = np.random.default_rng(0)
    design, responses = rng.normal(size=(60, 90)), rng.normal(size=(60, 8))
    frames = rng.integers(0, 256, (2, 32, 32, 3), np.uint8)
    for name, (namespace, _) in OPERATORS.items():
        monkeypatch.setattr(namespace, name, raise_schema_error)

    network = Vgg16("fast")
    assert not network.uses_int8
    mean, std = map(torch.tensor, reference.IMAGENET)
    normalized = ((torch.from_numpy(frames) / 255 - mean) / std).permute(0, 3, 1, 2)
    expected = reference.convert_to_rows(
        list(reference.iter_reference_blocks(reference.load_reference_vgg16(), normalized))
    )
    for actual, rows in zip(network(frames), expected.values(), strict=True):
        error = np.linalg.norm(actual.float().flatten(1).numpy() - rows)
        assert error < 0.03 * np.linalg.norm(rows)

    model = VoxelRidge().fit(design, responses)
    for weights, alpha, response in zip(model.coef_, model.alpha_, responses.T, strict=True):
        solution = np.linalg.solve(design.T @ design + alpha * np.eye(90), design.T @ response)
        assert np.linalg.norm(weights - solution) < 1e-3 * np.linalg.norm(solution)
    assert "unknown schema" in caplog.text


def test_single_images_and_batches_use_separate_packed_weights(monkeypatch):
    pack_weight, packed_batch_sizes = torch.ops.mkldnn._reorder_convolution_weight, []

    def record_batch_size(*arguments):
        packed_batch_sizes.append(arguments[-1][0])
        return pack_weight(*arguments)

    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_convolution_weight", record_batch_size)
    weight = torch.randn(16, 16, 3, 3).contiguous(memory_format=torch.channels_last)
    convolution = onednn.PackedConvolution(weight, None, has_relu=False)
    for batch_size in (1, 2, 3, 1, 4):
        images = torch.randn(batch_size, 16, 8, 8).contiguous(memory_format=torch.channels_last)
        expected = torch.nn.functional.conv2d(images, weight, padding=1)
        torch.testing.assert_close(convolution(images), expected, atol=1e-3, rtol=1e-3)
    assert packed_batch_sizes == [1, 2]
