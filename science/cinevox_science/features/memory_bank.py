"""Eq. 1 with constant gates, and the bank of them in `vgg16-memory`. Imports no torch.

`smoothing`, `timescale` and `vgg16-memory` all use this filter. Times are in seconds.
"""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.features.spec import SMOOTHING_TIME_CONSTANTS, VGG16
from cinevox_science.formats.gates import GATE_FRAME_RATE

# A layer's units are ordered by time constant, channel, row and column. The first is zero.
BANK_TIME_CONSTANTS = SMOOTHING_TIME_CONSTANTS
# Layers are averaged to at most this many rows and columns. At 224 pixels the whole bank then has
# 57% as many units as VGG16.
MAX_GRID_SIZE = 7
# The longest window that the maps of `vgg16-memory` resolve, and their default horizon.
MAX_HORIZON_SECONDS = 60.0
VGG16_MEMORY = replace(
    VGG16,
    architecture="vgg16-memory",
    channel_counts=tuple(len(BANK_TIME_CONSTANTS) * count for count in VGG16.channel_counts),
    description=(
        "Frames were resized to {frame_size} × {frame_size} pixels, and the layers {layers} of "
        f"VGG16 were averaged to at most {MAX_GRID_SIZE} × {MAX_GRID_SIZE} cells. Each unit passed "
        "through leaky integrators with fixed time constants of "
        f"{', '.join(f'{tau:g}' for tau in BANK_TIME_CONSTANTS)} s, at {GATE_FRAME_RATE} steps a "
        "second from the response to a gray screen, and their states were {sampling}. This "
        "network is Cinevox's own: it uses Eq. 1 of Shi et al. (2018) with constant gates, not "
        "their trained gates."
    ),
)


def compute_gate(tau: float, rate: float) -> float:
    """Return the constant gate with the time constant `tau`, at `rate` steps per second."""
    return -math.expm1(-1 / (tau * rate)) if tau else 1.0


def update_state[T](state: T, inputs: T, gates: T | float) -> T:
    """Return the state after one step of Eq. 1, for arrays or tensors."""
    return cast(T, inputs + (1 - gates) * (state - inputs))  # type: ignore[operator]


def compute_accumulation(tau: float, lag_count: int) -> Array:
    """Eq. 9 in closed form: the fraction of the state that comes from its last 1 to `lag_count`
    frames, at `GATE_FRAME_RATE`."""
    retained_fraction = 1 - compute_gate(tau, GATE_FRAME_RATE)
    return np.asarray(1 - retained_fraction ** np.arange(1, lag_count + 1))
