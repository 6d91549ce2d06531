"""VGG16 with a gated memory on each of blocks 2 to 5 (Shi et al. 2018, Eqs. 1–2)."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.threads import run_in_secondary_pool
from cinevox_science.features.networks.convolution import Convolution, max_pool
from cinevox_science.features.networks.interface import Activations
from cinevox_science.features.networks.recurrence import RecurrentNetwork
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.formats.gates import LAYERS


class ProcessMemory(RecurrentNetwork):
    def __init__(self, trunk: Vgg16, gates: Mapping[str, Array | Callable[..., Tensor]]) -> None:
        """`gates` has each layer's weights (see `GATE_SHAPES`), or in training its convolution.

        Gates never run in int8, where receptive windows correlate with float32's at under 0.99.
        """
        super().__init__(trunk)
        self._gates = [
            gate if callable(gate) else Convolution(torch.as_tensor(gate), None, self.dtype)
            for gate in (gates[layer] for layer in LAYERS)
        ]

    def compute_step(
        self, states: Activations | None, inputs: Activations
    ) -> tuple[Activations, Activations]:
        """Return the states after one frame's trunk `inputs`, and the gates' logits.

        All have the shapes of `inputs`; None is the zero state. States are float32 because trained
        gates saturate, and in bfloat16 1 − G would round to 1.
        """
        states = states or [torch.zeros_like(layer, dtype=torch.float32) for layer in inputs]
        new_states, logits = list[Tensor](), []
        for gate, state, features in zip(self._gates, states, inputs, strict=True):
            lower_state = [max_pool(new_states[-1].to(self.dtype))] if new_states else []
            gate_input = torch.cat([state.to(self.dtype), *lower_state, features], 1)
            logits.append(gate(gate_input).float())  # Eq. 2
            new_states.append(torch.lerp(state, features.float(), logits[-1].sigmoid()))  # Eq. 1
        return new_states, logits

    def iter_steps(
        self, frames: Iterable[Array], states: Activations | None = None
    ) -> Iterator[tuple[Activations, Activations]]:
        """Yield the states and logits after each uint8 frame (height, width, 3) of one video."""
        for inputs in self.trunk.iter_activations(frames):
            states, logits = run_in_secondary_pool(self.compute_step, states, inputs)
            yield states, logits

    def update_states(self, states: Activations | None, inputs: Activations) -> Activations:
        return self.compute_step(states, inputs)[0]

    def compute_static_response(self, frame: Array) -> Activations:
        """For a constant frame, Eq. 1 converges to the trunk's output for any gates."""
        return self.trunk.compute_static_response(frame)
