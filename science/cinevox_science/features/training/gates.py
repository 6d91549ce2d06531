"""Training the gates for action recognition (Shi et al. 2018, section 2.4)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device, to_numpy
from cinevox_science.features.networks.convolution import WindowConvolution, to_channels_last
from cinevox_science.features.networks.interface import Activations
from cinevox_science.features.networks.process_memory import ProcessMemory
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.features.spec import DEFAULT_FRAME_SIZE
from cinevox_science.features.training.checkpoints import NO_CHECKPOINTS, Checkpoints, TrainingState
from cinevox_science.features.training.clips import Clip, ClipCache
from cinevox_science.formats.gates import CHANNEL_COUNTS, GATE_FRAME_RATE, GATE_SHAPES, LAYERS
from cinevox_science.progress import Progress, ignore_progress

BATCH_SIZE = 10
WINDOW_FRAME_COUNT = 20
DROPOUT_PROBABILITY = 0.7
MAX_GRADIENT_NORM = 5.0
LEARNING_RATE = 1e-3
EPOCHS_PER_DECAY = 10
MAX_INITIAL_WEIGHT = 0.01
SCALED_INPUT_RMS = 0.04
_RMS_CLIP_COUNT = 50

Window = Sequence[Activations]
"""The trunk's output for consecutive frames, each with a row per clip that has not ended."""


@dataclass(frozen=True)
class TrainedGates:
    """The losses (Eq. 4) have shape (epoch_count,); the accuracies are on the validation clips."""

    gates: dict[str, Array]
    loss: Array
    cnn_loss: Array
    top1: float
    cnn_top1: float


def train_gates(
    trunk: Vgg16,
    train: Sequence[Clip],
    validation: Sequence[Clip],
    *,
    frame_size: int = DEFAULT_FRAME_SIZE,
    epochs: int = 12,
    seed: int = 0,
    scale_inputs: bool = True,
    checkpoints: Checkpoints = NO_CHECKPOINTS,
    progress: Progress = ignore_progress,
) -> TrainedGates:
    """Train the gates with their classifier (Eq. 3), and a reference classifier on the trunk.

    With `scale_inputs`, each layer enters the gates at an RMS of `SCALED_INPUT_RMS`; at VGG16's own
    scale they saturate. The factors are folded into the returned weights.
    """
    cache = ClipCache[Activations](
        lambda clip: trunk.iter_activations(clip.iter_frames(GATE_FRAME_RATE, frame_size)),
        GATE_FRAME_RATE,
        lambda activations: sum(layer.nbytes for layer in activations),
    )
    factors = _compute_input_factors(cache, train) if scale_inputs else [1.0] * len(LAYERS)
    state = TrainingState(seed)
    trainer = _GateTrainer(trunk, sorted({clip.label for clip in train}), state, factors)
    state.create_optimizer([(p, LEARNING_RATE) for p in trainer.models], checkpoints.saved_state)
    scheduler = state.create_scheduler(lambda index: 0.1 ** (index // EPOCHS_PER_DECAY), 1)
    epoch_frame_count = _count_frames(*train)
    completed_frame_count = len(state.losses) * epoch_frame_count
    total_frame_count = epochs * epoch_frame_count + _count_frames(*validation)

    def iter_windows(batch: list[Clip]) -> Iterator[Window]:
        nonlocal completed_frame_count
        frames = _concatenate_streams([cache.iter_values(clip) for clip in batch])
        for window in batched(frames, WINDOW_FRAME_COUNT):
            yield window
            completed_frame_count += sum(len(inputs[0]) for inputs in window)
            progress(completed_frame_count / total_frame_count)

    while len(state.losses) < epochs:
        batches = _iter_batches(train[i] for i in state.rng.permutation(len(train)).tolist())
        loss_sums = np.sum([trainer.train_batch(b, iter_windows(b)) for b in batches], 0)
        state.losses.append((loss_sums / epoch_frame_count).tolist())
        scheduler.step()
        checkpoints.save(state.to_dict())
    correct_counts = [trainer.count_correct(b, iter_windows(b)) for b in _iter_batches(validation)]
    loss, cnn_loss = np.array(state.losses, np.float32).T
    gates = {layer: to_numpy(weight) for layer, weight in trainer.fold_factors().items()}
    accuracies = np.sum(correct_counts, 0) / len(validation)
    return TrainedGates(gates, loss, cnn_loss, *accuracies.tolist())


def _compute_input_factors(cache: ClipCache[Activations], clips: Sequence[Clip]) -> list[float]:
    """Return `SCALED_INPUT_RMS` over each layer's RMS, in the frames of evenly spaced `clips`."""
    sample = clips[:: math.ceil(len(clips) / _RMS_CLIP_COUNT)]
    mean_squares = [
        torch.stack([layer.float().square().mean() for layer in activations])
        for clip in sample
        for activations in cache.iter_values(clip)
    ]
    return (SCALED_INPUT_RMS / torch.stack(mean_squares).mean(0).sqrt()).tolist()


def _count_frames(*clips: Clip) -> int:
    return sum(clip.count_frames(GATE_FRAME_RATE) for clip in clips)


def _iter_batches(clips: Iterable[Clip]) -> Iterator[list[Clip]]:
    """Sort each batch by decreasing length, so clips that end are sliced off without padding."""
    return (sorted(batch, key=_count_frames, reverse=True) for batch in batched(clips, BATCH_SIZE))


def _concatenate_streams(streams: list[Iterator[Activations]]) -> Iterator[Activations]:
    while frames := [frame for stream in streams if (frame := next(stream, None))]:
        yield [torch.cat(layer) for layer in zip(*frames, strict=True)]


class _GateTrainer:
    """Two `models` on the same frames: the gates with their classifier, and the trunk's."""

    def __init__(
        self, trunk: Vgg16, labels: list[str], state: TrainingState, factors: Sequence[float]
    ) -> None:
        def sample_weights(*shape: int) -> Tensor:
            bounds = -MAX_INITIAL_WEIGHT, MAX_INITIAL_WEIGHT
            return torch.empty(shape).uniform_(*bounds, generator=state.generator).to(get_device())

        self._trunk, self._labels, self._state = trunk, labels, state
        self._gates = {
            layer: to_channels_last(sample_weights(*shape), torch.float32).requires_grad_()
            for layer, shape in GATE_SHAPES.items()
        }
        shape = sum(CHANNEL_COUNTS.values()), len(labels)
        self._classifiers = [sample_weights(*shape).requires_grad_() for _ in range(2)]
        self.models = [[*self._gates.values(), self._classifiers[0]], [self._classifiers[1]]]
        # Eq. 2's input channels: the layer's state, the lower layer's state, the layer's features.
        channels = [
            torch.full((CHANNEL_COUNTS[n], 1, 1), f) for n, f in zip(LAYERS, factors, strict=True)
        ]
        self._factors = {
            layer: torch.cat([channels[i], *channels[:i][-1:], channels[i]]).to(get_device())
            for i, layer in enumerate(LAYERS)
        }

    def fold_factors(self) -> dict[str, Tensor]:
        """Return the weights that act on unscaled inputs."""
        return {layer: w.detach() * self._factors[layer] for layer, w in self._gates.items()}

    def train_batch(self, batch: Sequence[Clip], windows: Iterator[Window]) -> Array:
        """Take one step per window, and return each model's loss, summed over frames."""
        targets, states, loss_sums = self._encode_labels(batch), None, np.zeros(2)
        for window in windows:
            gates = self._create_convolutions()
            logits, clip_indices, states = self._classify_window(gates, window, states, True)
            losses = torch.stack(
                [functional.cross_entropy(x, targets[clip_indices]) for x in logits]
            )
            self._state.optimizer.zero_grad()
            losses.sum().backward()
            for layer, gate in gates.items():
                self._gates[layer].grad = gate.compute_gradient().mul_(self._factors[layer])
            for model in self.models:
                torch.nn.utils.clip_grad_norm_(model, MAX_GRADIENT_NORM, error_if_nonfinite=True)
            self._state.optimizer.step()
            loss_sums += to_numpy(losses.detach()) * len(clip_indices)
        return loss_sums

    @torch.no_grad()
    def count_correct(self, batch: Sequence[Clip], windows: Iterator[Window]) -> Array:
        """Count, per model, the clips whose label has the highest mean probability over frames."""
        probability_sums = torch.zeros(2, len(batch), len(self._labels), device=get_device())
        states, gates = None, self._create_convolutions()
        for window in windows:
            logits, clip_indices, states = self._classify_window(gates, window, states, False)
            for model_sums, model_logits in zip(probability_sums, logits, strict=True):
                model_sums.index_add_(0, clip_indices, model_logits.softmax(1))
        return to_numpy((probability_sums.argmax(2) == self._encode_labels(batch)).sum(1))

    def _create_convolutions(self) -> dict[str, WindowConvolution]:
        """A gate's last input channels come from the frozen trunk, and need no gradient."""
        return {
            layer: WindowConvolution(
                w.requires_grad_(), w.shape[1] - CHANNEL_COUNTS[layer], self._trunk.dtype
            )
            for layer, w in self.fold_factors().items()
        }

    def _classify_window(
        self,
        gates: dict[str, WindowConvolution],
        window: Window,
        states: Activations | None,
        is_training: bool,
    ) -> tuple[list[Tensor], Tensor, Activations]:
        """Return each model's logits (row_count, label_count), each row's clip index, and the
        final states."""
        network, state_means = ProcessMemory(self._trunk, gates), []
        for inputs in window:
            states = states and [state[: len(inputs[0])] for state in states]
            states, _ = network.compute_step(states, inputs)
            state_means.append(_average_over_space(states))
        features = [torch.cat(state_means), torch.cat(list(map(_average_over_space, window)))]
        if is_training:
            features = [self._state.apply_dropout(x, DROPOUT_PROBABILITY) for x in features]
        logits = list(map(torch.matmul, features, self._classifiers))
        clip_indices = torch.cat([torch.arange(len(inputs[0])) for inputs in window])
        return logits, clip_indices.to(get_device()), [state.detach() for state in states or []]

    def _encode_labels(self, batch: Sequence[Clip]) -> Tensor:
        return torch.tensor([self._labels.index(c.label) for c in batch], device=get_device())


def _average_over_space(activations: Activations) -> Tensor:
    return torch.cat([layer.mean((2, 3), dtype=torch.float32) for layer in activations], 1)
