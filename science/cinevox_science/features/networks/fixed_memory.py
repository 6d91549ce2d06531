"""VGG16 with a bank of fixed time constants: Eq. 1 of Shi et al. (2018) with constant gates.

This network is Cinevox's own, not the paper's. It requires no training.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device
from cinevox_science.features.extractor import ExtractorOptions, FeatureSpace
from cinevox_science.features.memory_bank import (
    BANK_TIME_CONSTANTS,
    MAX_GRID_SIZE,
    VGG16_MEMORY,
    compute_gate,
    update_state,
)
from cinevox_science.features.networks.frame_extractor import get_frame_request
from cinevox_science.features.networks.interface import Activations
from cinevox_science.features.networks.recurrence import RecurrentNetwork
from cinevox_science.features.networks.trunk_sharing import RecurrentExtractor
from cinevox_science.features.networks.vgg16 import Vgg16, load_trunk
from cinevox_science.formats.gates import GATE_FRAME_RATE


class FixedMemoryNetwork(RecurrentNetwork):
    """Each layer is (1, time_constant_count * channel_count, row_count, column_count).

    A video starts from `initial_states`, or from zero if that is None.
    """

    def __init__(self, trunk: Vgg16) -> None:
        super().__init__(trunk)
        gates = [compute_gate(tau, self.frame_rate) for tau in BANK_TIME_CONSTANTS]
        self._gates = to_device(np.array(gates))[:, None]
        self.initial_states: Activations | None = None

    def update_states(self, states: Activations | None, inputs: Activations) -> Activations:
        previous, new_states = states or self.initial_states, []
        for index, layer in enumerate(map(_pool_layer, inputs)):
            # With the channels last, the states are contiguous in this view.
            features = layer.permute(0, 2, 3, 1).unsqueeze(3)
            state = (
                previous[index].permute(0, 2, 3, 1).unflatten(3, (len(self._gates), -1))
                if previous
                else torch.zeros_like(features)
            )
            updated = update_state(state, features, self._gates)
            new_states.append(updated.flatten(3).permute(0, 3, 1, 2))
        return new_states

    def compute_static_response(self, frame: Array) -> Activations:
        """For a constant frame, Eq. 1 converges to its input at every time constant."""
        layers = map(_pool_layer, self.trunk.compute_static_response(frame))
        return [layer.repeat(1, len(self._gates), 1, 1) for layer in layers]


def _pool_layer(layer: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(layer.float(), min(layer.shape[-1], MAX_GRID_SIZE))


def _load_extractor(options: ExtractorOptions) -> RecurrentExtractor:
    """Each video starts from the baseline, which is the state between events."""
    network = FixedMemoryNetwork(load_trunk(options.precision))
    extractor = RecurrentExtractor(network, options)
    network.initial_states = list(extractor.compute_baseline().values())
    return extractor


FEATURE_SPACE = FeatureSpace(
    lambda variant: VGG16_MEMORY,
    _load_extractor,
    get_frame_request=partial(get_frame_request, point_rate=GATE_FRAME_RATE),
)
