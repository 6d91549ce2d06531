"""The process-memory network's shape, and its gate weights as a safetensors file.

The light client reads the constants, and lacks safetensors, which is imported on first use.
"""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError

GATE_FRAME_RATE = 5
"""Frames per second at which the gates are trained and run."""
CHANNEL_COUNTS = {"block2": 128, "block3": 256, "block4": 512, "block5": 512}
LAYERS = tuple(CHANNEL_COUNTS)
_CHANNEL_COUNT_PAIRS = pairwise([0, *CHANNEL_COUNTS.values()])
# Eq. 2: a gate's inputs are its previous state, the lower layer's state and the block's output.
GATE_SHAPES = {
    layer: (count, count + lower_count + count, 3, 3)
    for layer, (lower_count, count) in zip(LAYERS, _CHANNEL_COUNT_PAIRS, strict=True)
}
_KEYS = {layer: f"gates.{layer}.weight" for layer in LAYERS}
_MAX_BYTES = 256 * 2**20
_FLOAT_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def write_gates(gates: Mapping[str, Array]) -> bytes:
    """Serialize deterministically, so that the content's hash identifies the network."""
    import safetensors.numpy

    return safetensors.numpy.save(
        {key: np.ascontiguousarray(gates[layer], np.float32) for layer, key in _KEYS.items()}
    )


def read_gates(path: Path) -> dict[str, Array]:
    """Return each layer's float32 weights, validated against `GATE_SHAPES`."""
    import safetensors

    if (byte_count := path.stat().st_size) > _MAX_BYTES:
        raise InputError(f"The file has {byte_count:,} bytes; the limit for gates is 256 MiB.")
    try:
        tensors = dict(safetensors.deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise InputError(f"The file is not safetensors, or is truncated: {error}") from error
    gates = {}
    for layer, key in _KEYS.items():
        if key not in tensors:
            raise InputError(f"The file lacks {key}; it contains {sorted(tensors)[:8]}.")
        tensor = tensors.pop(key)
        if (shape := tuple(tensor["shape"])) != GATE_SHAPES[layer]:
            raise InputError(f"{key} has shape {shape}; expected {GATE_SHAPES[layer]}.")
        gates[layer] = _decode_floats(key, tensor["dtype"], tensor["data"]).reshape(shape)
    # A bias that was silently dropped would give plausible, wrong features.
    if unused_keys := [key for key in tensors if key.startswith("gates.")]:
        raise InputError(f"The file contains {min(unused_keys)}, which is not a gate parameter.")
    return gates


def _decode_floats(key: str, dtype: str, data: bytes) -> Array:
    values: Array
    if dtype == "BF16":
        values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif dtype in _FLOAT_DTYPES:
        values = np.frombuffer(data, _FLOAT_DTYPES[dtype]).astype(np.float32)
    else:
        raise InputError(f"{key} has dtype {dtype}; expected floating point.")
    if not np.isfinite(values).all():
        raise InputError(f"{key} contains values that are not finite.")
    return values
