"""Training C3D for action recognition, from scratch or from a checkpoint."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device
from cinevox_science.features.networks import c3d
from cinevox_science.features.networks.c3d import CLIP_FRAME_COUNT, C3d
from cinevox_science.features.networks.c3d_checkpoints import SHAPES
from cinevox_science.features.networks.interface import Activations
from cinevox_science.features.training.checkpoints import NO_CHECKPOINTS, Checkpoints, TrainingState
from cinevox_science.features.training.clips import Clip, ClipCache
from cinevox_science.progress import Progress, ignore_progress

BATCH_SIZE = 4
DROPOUT_PROBABILITY = 0.5
LEARNING_RATE, FINE_TUNING_LEARNING_RATE, CLASSIFIER_LEARNING_RATE = 1e-4, 1e-5, 1e-3
_MEAN_CLIP_COUNT = 8
_READOUT_SIZE = 64 + 128 + 256 + 512 + 512 + 4096
_READOUT_LAYER_NORM = 20
_PIXEL_STD = 64


@dataclass(frozen=True)
class TrainedC3d:
    """`loss` has shape (epoch_count,); `top1` is the validation accuracy, as a fraction."""

    weights: dict[str, Tensor]
    loss: Array
    top1: float


def train_c3d(
    train: Sequence[Clip],
    validation: Sequence[Clip],
    base: Mapping[str, Tensor] | None = None,
    *,
    epochs: int = 12,
    seed: int = 0,
    precision: str = "fast",
    checkpoints: Checkpoints = NO_CHECKPOINTS,
    progress: Progress = ignore_progress,
) -> TrainedC3d:
    """Each epoch uses one second of each clip, at a random offset. The learning rate has a linear
    warm-up over about the first tenth of the steps, and then a cosine decay."""
    labels, state = sorted({clip.label for clip in train}), TrainingState(seed)
    cache = ClipCache(_decode_clip, CLIP_FRAME_COUNT, lambda frame: frame.nbytes)

    def sample_second(clip: Clip) -> Array:
        max_start = max(clip.count_frames(CLIP_FRAME_COUNT) - CLIP_FRAME_COUNT, 0)
        start = int(state.rng.integers(max_start + 1))
        frames = islice(cache.iter_values(clip), start, start + CLIP_FRAME_COUNT)
        return c3d.convert_to_clip(list(frames))

    def shuffle_clips() -> list[Clip]:
        return [train[index] for index in state.rng.permutation(len(train)).tolist()]

    initial_weights = base or _initialize_weights(
        np.stack(list(map(sample_second, shuffle_clips()[:_MEAN_CLIP_COUNT]))), state.generator
    )
    weights = {key: weight.to(get_device(), copy=True) for key, weight in initial_weights.items()}
    classifier = torch.zeros(len(labels), _READOUT_SIZE, device=get_device(), requires_grad=True)
    tensors = [weights[f"{n}.{key}"].requires_grad_() for n in SHAPES for key in ("weight", "bias")]
    rate = FINE_TUNING_LEARNING_RATE if base else LEARNING_RATE
    # Adam's step size is scale-invariant, and conv1's weights are small because pixels are large.
    groups = [(tensors[:1], rate if base else rate / _PIXEL_STD), (tensors[1:], rate)]
    groups.append(([classifier], CLASSIFIER_LEARNING_RATE))
    state.create_optimizer(groups, checkpoints.saved_state)
    batch_count = math.ceil(len(train) / BATCH_SIZE)

    def compute_rate_factor(step_index: int) -> float:
        fraction = (step_index + 0.5) / (epochs * batch_count)
        return min(10 * fraction, math.cos(math.pi / 2 * fraction) ** 2)

    scheduler = state.create_scheduler(compute_rate_factor, batch_count)
    dropout = partial(state.apply_dropout, probability=DROPOUT_PROBABILITY)
    for epoch_index in range(len(state.losses), epochs):
        loss_sum = 0.0
        for batch_index, batch in enumerate(batched(shuffle_clips(), BATCH_SIZE)):
            clips = np.stack(list(map(sample_second, batch)))
            logits = _compute_readout(C3d(weights, precision)(clips, dropout)) @ classifier.T
            targets = torch.tensor([labels.index(c.label) for c in batch], device=get_device())
            loss = functional.cross_entropy(logits, targets)
            state.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(state.parameters, 5, error_if_nonfinite=True)
            state.optimizer.step()
            scheduler.step()
            loss_sum += loss.item() * len(batch)
            progress(0.95 * (epoch_index + (batch_index + 0.5) / batch_count) / epochs)
        state.losses.append(loss_sum / len(train))
        checkpoints.save(state.to_dict())

    weights = {key: weight.detach() for key, weight in weights.items()}
    network, correct_count = C3d(weights, precision), 0
    for completed_count, clip in enumerate(validation, 1):
        segments = c3d.iter_one_second_clips(_decode_clip(clip))
        logits = torch.cat([_compute_readout(network(s[None])) for s in segments]) @ classifier.T
        correct_count += labels[int(logits.softmax(1).mean(0).argmax())] == clip.label
        progress(0.95 + 0.05 * completed_count / len(validation))
    return TrainedC3d(weights, np.array(state.losses, np.float32), correct_count / len(validation))


def _decode_clip(clip: Clip) -> Iterator[Array]:
    return clip.iter_frames(CLIP_FRAME_COUNT, c3d.FRAME_SIZE)


def _compute_readout(activations: Activations) -> Tensor:
    """Return the classifier's input: each block averaged over space and time, and fc7.

    Including the blocks gives every layer a direct gradient, which a small training set requires.
    """
    layers = [block.mean((2, 3, 4), dtype=torch.float32) for block in activations[:5]]
    layers.append(activations[-1].float())
    # Normalization weights the layers equally, regardless of their size and the checkpoint's scale.
    layers = [functional.normalize(layer - layer.mean(1, True)) for layer in layers]
    return _READOUT_LAYER_NORM * torch.cat(layers, 1)


def _initialize_weights(clips: Array, generator: torch.Generator) -> dict[str, Tensor]:
    """Return random weights, with the mean color of `clips` as `input_mean`."""
    weights = {"input_mean": torch.tensor(clips.mean((0, 1, 2, 3)), dtype=torch.float32)}
    for name, shape in SHAPES.items():
        weight = torch.nn.init.kaiming_normal_(torch.empty(shape), generator=generator)
        weights[f"{name}.weight"], weights[f"{name}.bias"] = weight, torch.zeros(shape[0])
    # Half of conv1's filters sum to zero over time, so they respond to motion from the start.
    motion_filters = weights["conv1.weight"][::2]
    motion_filters -= motion_filters.mean(2, keepdim=True)
    weights["conv1.weight"] /= _PIXEL_STD
    return weights
