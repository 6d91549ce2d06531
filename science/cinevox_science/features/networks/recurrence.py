"""The base class of networks that add a recurrent state to VGG16."""

import copy
import hashlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain, islice
from typing import Self

import torch

from cinevox_science.arrays import Array
from cinevox_science.compute.threads import run_in_secondary_pool
from cinevox_science.features.extractor import WeightedFrames
from cinevox_science.features.networks.convolution import to_channels_last
from cinevox_science.features.networks.interface import (
    Activations,
    Network,
    average_activations,
    merge_samples,
)
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.formats.gates import GATE_FRAME_RATE, LAYERS


class RecurrentNetwork(Network):
    layers, source, frame_rate, is_stateful = LAYERS, Vgg16.source, GATE_FRAME_RATE, True

    def __init__(self, trunk: Vgg16) -> None:
        self.trunk, self.dtype, self.uses_int8 = trunk, trunk.dtype, trunk.uses_int8
        self._on_trunk_row: Callable[[Activations], None] | None = None

    def observe_trunk(self, on_trunk_row: Callable[[Activations], None]) -> Self:
        """Return a copy that, from a video's start, also reports the rows of the trunk alone."""
        network = copy.copy(self)
        network._on_trunk_row = on_trunk_row
        return network

    @abstractmethod
    def update_states(self, states: Activations | None, inputs: Activations) -> Activations:
        """Return the float32 states after one frame's trunk `inputs`. None is the initial state."""

    def iter_activations(
        self, frames: Iterable[Array], state: Activations | None = None
    ) -> Iterator[Activations]:
        start = self.frame_rate - 1 if state else 0

        def iter_inputs() -> Iterator[Activations]:
            for index, inputs in enumerate(self.trunk.iter_activations(frames)):
                if self._on_trunk_row and index % self.frame_rate == start:
                    self._on_trunk_row(inputs)
                yield inputs

        return islice(self._iter_states(iter_inputs(), state), start, None, self.frame_rate)

    def iter_mean_activations(
        self, intervals: Iterable[WeightedFrames], state: Activations | None = None
    ) -> Iterator[tuple[Activations, Activations]]:
        """Each step's input is the trunk's mean over its interval, during which its state holds."""
        frame_hashes: deque[bytes] = deque()

        def record_hashes(interval: WeightedFrames) -> WeightedFrames:
            frame_hashes.extend(hashlib.sha256(frame.tobytes()).digest() for frame, _ in interval)
            return interval

        intervals = map(record_hashes, intervals) if self._on_trunk_row else intervals
        steps = (list(samples) for samples in self.trunk.iter_interval_samples(intervals))
        for second in batched(steps, self.frame_rate):
            if self._on_trunk_row:
                # The same terms in the same order as in the trunk's own pass, for equal rounding.
                samples = ((frame_hashes.popleft(), *sample) for sample in chain(*second))
                self._on_trunk_row(average_activations(merge_samples(samples)))
            inputs = ([x.to(self.dtype) for x in average_activations(step)] for step in second)
            states = list(self._iter_states(inputs, state))
            state, durations = states[-1], [sum(weight for _, weight in step) for step in second]
            yield average_activations(zip(states, durations, strict=True)), state

    def _iter_states(
        self, inputs: Iterable[Activations], state: Activations | None
    ) -> Iterator[Activations]:
        state = state and [to_channels_last(layer, torch.float32) for layer in state]
        for step_inputs in inputs:
            state = run_in_secondary_pool(self.update_states, state, step_inputs)
            yield state
