import copy
import subprocess
import sys
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from cinevox_science import InputError
from cinevox_science.compute.device import get_convolution_dtype, uses_int8
from cinevox_science.features import extraction
from cinevox_science.features.extraction import iter_feature_chunks
from cinevox_science.features.extractor import ExtractionCheckpoint, ExtractorOptions, Media
from cinevox_science.features.networks.convolution import Convolution, to_channels_last
from cinevox_science.features.networks.frame_extractor import FrameExtractor
from cinevox_science.features.networks.int8 import Int8Convolution
from cinevox_science.features.networks.process_memory import ProcessMemory
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.features.training import gates as training
from cinevox_science.features.training.checkpoints import Checkpoints
from cinevox_science.features.training.clips import Clip
from cinevox_science.formats.gates import GATE_SHAPES, read_gates
from cinevox_science.formats.video import DECODING_VERSION, probe_video
from tests.support import reference
from tests.support.videos import generate_numbered_frames, write_quadrant_video, write_video


@pytest.fixture(scope="module")
def trunk():
    return Vgg16("float32")


@pytest.fixture(scope="module")
def gates():
    rng = np.random.default_rng(0)
    return {
        layer: rng.uniform(-0.01, 0.01, shape).astype(np.float32)
        for layer, shape in GATE_SHAPES.items()
    }


def iter_chunks(video, network, frame_size, checkpoint=None):
    extractor = FrameExtractor(network, ExtractorOptions("", None, "float32", frame_size))
    media = Media(video, probe_video(video).duration, DECODING_VERSION)
    return iter_feature_chunks(extractor, media, network.layers, 1, checkpoint)


def concatenate_chunks(chunks):
    chunks = list(chunks)
    return {layer: np.vstack([chunk[layer] for chunk in chunks]) for layer in chunks[0]}


def test_features_are_independent_of_chunk_size_and_resumption(tmp_path, gates, monkeypatch):
    video, _ = write_quadrant_video(tmp_path / "a.mp4", 6, seed=0)
    network = ProcessMemory(Vgg16(), gates)
    expected = concatenate_chunks(iter_chunks(video, network, 32))
    for chunk_seconds in (1, 4):
        monkeypatch.setattr(extraction, "CHUNK_SECONDS", chunk_seconds)
        checkpoint = ExtractionCheckpoint()
        first_chunk = next(iter_chunks(video, network, 32, checkpoint))
        assert checkpoint.row_count == chunk_seconds
        actual = concatenate_chunks([first_chunk, *iter_chunks(video, network, 32, checkpoint)])
        assert all(np.array_equal(actual[layer], expected[layer]) for layer in expected)


def test_features_are_independent_of_thread_count(tmp_path, trunk, gates, run_with_threads):
    """At 128 pixels a batch has 6 frames, so the 21 frames exceed the look-ahead of 3 threads."""
    video = write_video(tmp_path / "a.mp4", generate_numbered_frames(21), 5)
    network, features = ProcessMemory(trunk, gates), {}
    for thread_count in (1, 3):
        chunks = iter_chunks(video, network, 128)
        features[thread_count] = run_with_threads(thread_count, partial(concatenate_chunks, chunks))
        assert torch.get_num_threads() == thread_count
    for layer, expected in features[1].items():
        np.testing.assert_allclose(features[3][layer], expected, atol=1e-3, rtol=1e-3)


def test_repeated_frames_update_recurrent_state(tmp_path, trunk, gates):
    video, _ = write_quadrant_video(tmp_path / "a.mp4", 4, seed=0)
    blocks = reference.iter_reference_blocks(
        reference.load_reference_vgg16(), reference.decode_reference_frames(video, 5, 64, 16)
    )
    steps = islice(reference.iter_reference_states(blocks, gates), 0, None, 5)
    expected = reference.convert_to_rows([states for states, _ in steps])
    for layer, rows in concatenate_chunks(
        iter_chunks(video, ProcessMemory(trunk, gates), 64)
    ).items():
        np.testing.assert_allclose(rows, expected[layer], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("scale_inputs", [True, pytest.param(False, marks=pytest.mark.long)])
def test_training_matches_padded_reference_loop(tmp_path, trunk, monkeypatch, scale_inputs):
    """Clips of 25, 10 and 5 frames: two windows, with state carried over and padding excluded."""
    monkeypatch.setattr(training, "DROPOUT_PROBABILITY", 0.0)
    clips = [
        Clip("clip", write_quadrant_video(tmp_path / f"{i}.mp4", seconds, i)[0], seconds, str(i))
        for i, seconds in enumerate((5, 2, 1))
    ]
    result = training.train_gates(
        trunk, clips, clips, frame_size=32, epochs=2, seed=3, scale_inputs=scale_inputs
    )

    generator = torch.Generator().manual_seed(3)
    *weights, classifier = [
        torch.empty(shape).uniform_(-0.01, 0.01, generator=generator).requires_grad_()
        for shape in (*GATE_SHAPES.values(), (1408, 3))
    ]
    optimizer = torch.optim.Adam([*weights, classifier], 1e-3)
    reference_trunk = reference.load_reference_vgg16()
    frames = [reference.decode_reference_frames(clip.path, 5, 32, 25) for clip in clips]
    clip_blocks = [
        reference.iter_reference_blocks(reference_trunk, clip_frames) for clip_frames in frames
    ]
    blocks = [
        [torch.cat(layer) for layer in zip(*step, strict=True)]
        for step in zip(*clip_blocks, strict=True)
    ]
    valid_mask = torch.arange(25)[:, None] < torch.tensor([25, 10, 5])
    factors = [
        0.04 / torch.stack(layer)[valid_mask].square().mean().sqrt() if scale_inputs else 1
        for layer in zip(*blocks, strict=True)
    ]
    losses = []
    for _ in range(2):
        states, loss_sum = None, 0.0
        for window in (slice(0, 20), slice(20, 25)):
            frame_losses = []
            for phi in blocks[window]:
                states, _ = reference.compute_reference_step(states, phi, weights, factors)
                scores = torch.cat([state.mean((2, 3)) for state in states], 1) @ classifier
                frame_losses.append(-scores.log_softmax(1).diagonal())
            valid_losses = torch.stack(frame_losses)[valid_mask[window]]
            optimizer.zero_grad()
            valid_losses.mean().backward()
            torch.nn.utils.clip_grad_norm_([*weights, classifier], 5)
            optimizer.step()
            states, loss_sum = (
                [state.detach() for state in states],
                loss_sum + valid_losses.sum().item(),
            )
        losses.append(loss_sum / 40)
    np.testing.assert_allclose(result.loss, losses, rtol=0.01)
    _, expected_gates = reference.compute_reference_step(states, phi, weights, factors)
    saved_weights = [torch.as_tensor(weight) for weight in result.gates.values()]
    _, actual_gates = reference.compute_reference_step(states, phi, saved_weights)
    for actual, expected in zip(actual_gates, expected_gates, strict=True):
        assert (actual - expected).abs().mean() < 0.02


def test_resumed_training_continues_the_learning_rate_schedule(tmp_path, trunk, monkeypatch):
    """Checkpoints of version 0.1.0 have no `initial_lr`, which torch's scheduler adds."""
    monkeypatch.setattr(training, "EPOCHS_PER_DECAY", 1)
    clips = [
        Clip("clip", write_quadrant_video(tmp_path / f"{seed}.mp4", 1, seed)[0], 1, str(seed))
        for seed in range(2)
    ]
    train = partial(training.train_gates, trunk, clips, clips[:1], frame_size=32, epochs=2)
    states = []
    expected = train(
        checkpoints=Checkpoints(None, lambda state: states.append(copy.deepcopy(state)))
    )
    for group in states[0]["optimizer"]["param_groups"]:
        assert (group["initial_lr"], group["lr"]) == pytest.approx((1e-3, 1e-4))
        del group["initial_lr"]
    actual = train(checkpoints=Checkpoints(states[0]))
    assert np.array_equal(actual.loss, expected.loss)
    assert all(np.array_equal(actual.gates[layer], expected.gates[layer]) for layer in GATE_SHAPES)


@pytest.mark.parametrize("shape", [(2, 512, 2, 7, 7), (2, 64, 4, 7, 7), (3, 256, 1, 1)])
def test_fast_gradients_match_float32(shape):
    torch.manual_seed(0)
    images, gradients = torch.randn(shape), []
    weight = torch.randn(shape[1], shape[1], *[3] * (len(shape) - 2), requires_grad=True)
    for dtype in (torch.float32, get_convolution_dtype("fast")):
        output = Convolution(weight, None, dtype)(to_channels_last(images, dtype))
        gradients += torch.autograd.grad((output * images).sum(), weight)
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()


def test_read_gates_decodes_bfloat16_and_rejects_invalid_tensors(tmp_path, gates):
    path = tmp_path / "gates.safetensors"
    tensors = {
        f"gates.{layer}.weight": torch.tensor(weight).bfloat16() for layer, weight in gates.items()
    }
    save_file(tensors, path)
    assert np.array_equal(read_gates(path)["block3"], tensors["gates.block3.weight"].float())
    for overrides, message in [
        ({"gates.block4.weight": torch.zeros(1, 2)}, r"gates.block4.weight has shape \(1, 2\)"),
        ({"gates.block2.bias": torch.zeros(128)}, "gates.block2.bias"),
        ({"gates.block2.weight": torch.full(GATE_SHAPES["block2"], torch.nan)}, "not finite"),
    ]:
        save_file(tensors | overrides, path)
        with pytest.raises(InputError, match=message):
            read_gates(path)


@pytest.mark.parametrize(
    "module", ["cinevox.client", "cinevox_api.app", "cinevox_workers.runtime.worker"]
)
def test_module_does_not_import_torch(module):
    code = f"import sys, {module}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_int8_convolution_is_accurate_and_batch_independent():
    if not uses_int8("fast"):
        pytest.skip("this processor has no VNNI")
    generator = torch.Generator().manual_seed(0)
    weight, bias = (
        torch.randn(32, 64, 3, 3, generator=generator),
        torch.randn(32, generator=generator),
    )
    scales = torch.tensor([1, 1e4, 0])[:, None, None, None]
    images = to_channels_last(torch.rand(3, 64, 9, 9, generator=generator) * scales, torch.float32)
    convolution = Int8Convolution(weight, bias)
    expected = torch.nn.functional.conv2d(images, weight, bias, padding=1).relu()
    for index, actual in enumerate(convolution(images)):
        assert (actual - expected[index]).norm() < 0.01 * expected[index].norm()
        assert torch.equal(actual, convolution(images[index : index + 1])[0])
