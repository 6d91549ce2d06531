"""C3D's weights: the public checkpoint layouts, and the canonical layout that Cinevox stores.

The canonical layout has the keys conv1 … fc7, and takes RGB on a 0–255 scale minus `input_mean`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from cinevox_science.errors import InputError
from cinevox_science.features.networks.safe_loading import convert_to_tensor, load_checkpoint

BLOCKS = (("conv1",), ("conv2",), ("conv3a", "conv3b"), ("conv4a", "conv4b"), ("conv5a", "conv5b"))
_CONVOLUTIONS = [name for block in BLOCKS for name in block]
_CHANNEL_COUNTS = (3, 64, 128, 256, 256, 512, 512, 512, 512)
SHAPES = {
    name: (_CHANNEL_COUNTS[index + 1], _CHANNEL_COUNTS[index], 3, 3, 3)
    for index, name in enumerate(_CONVOLUTIONS)
} | {"fc6": (4096, 8192), "fc7": (4096, 4096)}
# The keys under which training scripts store the weights, next to the optimizer's state.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")


class _Layout(NamedTuple):
    """`modules` are the checkpoint's names for the keys of `SHAPES`. `mean` follows `channels`."""

    name: str
    modules: Sequence[str]
    channels: str
    mean: Sequence[float]


_MMACTION2_MODULES = [f"{name}.conv" for name in ("conv1a", "conv2a", *_CONVOLUTIONS[2:])]
_JFZHANG95_MODULES = [f"features.{index}" for index in (0, 3, 6, 8, 11, 13, 16, 18)]
_LAYOUTS = (
    _Layout("mmaction2", [*_MMACTION2_MODULES, "fc6", "fc7"], "RGB", (104, 117, 128)),
    _Layout(
        "jfzhang95", [*_JFZHANG95_MODULES, "classifier.0", "classifier.3"], "BGR", (90, 98, 102)
    ),
    _Layout("DavideA", list(SHAPES), "RGB", (0, 0, 0)),
)


def write_weights(weights: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {key: weight.detach().float().cpu().contiguous() for key, weight in weights.items()}
    )


def convert_checkpoint(path: Path, options: Mapping[str, Any]) -> tuple[bytes, list[str]]:
    """Return the weights in the canonical layout, as safetensors, and notes.

    `options` may override the layout's preprocessing with `channels` and `mean`.
    """
    tensors = _read_tensors(path)
    layout = max(_LAYOUTS, key=lambda x: sum(f"{module}.weight" in tensors for module in x.modules))
    weights = {
        f"{name}.{suffix}": _get_tensor(tensors, f"{module}.{suffix}", expected_shape, layout)
        for (name, shape), module in zip(SHAPES.items(), layout.modules, strict=True)
        for suffix, expected_shape in (("weight", shape), ("bias", shape[:1]))
    }
    if keys := [key for key in tensors if key.endswith("running_mean")]:
        raise InputError(f"The checkpoint contains {keys[0]}, but C3D has no batch normalization.")
    if "input_mean" in tensors and not options:
        weights["input_mean"] = _get_tensor(tensors, "input_mean", (3,), layout)
        return write_weights(weights), []

    channels, mean = options.get("channels", layout.channels), options.get("mean", layout.mean)
    if "channels" in options and "mean" not in options:
        raise InputError(f"channels={channels!r} requires `mean`, in that channel order.")
    weights["input_mean"] = torch.tensor(mean, dtype=torch.float32)
    if channels == "BGR":
        for key, axis in (("conv1.weight", 1), ("input_mean", 0)):
            weights[key] = weights[key].flip(axis)
    notes = [f"Read in the {layout.name} layout, for {channels} input minus {tuple(mean)}."]
    if layout.name == "DavideA" and not options:
        notes.append(
            "That matches DavideA's script. Other checkpoints with these keys, and possibly this "
            "one, were trained on BGR minus (90.25, 97.66, 101.41): for those, import again with "
            "`channels` and `mean`."
        )
    return write_weights(weights), notes


def _read_tensors(path: Path) -> dict[str, Any]:
    content = load_checkpoint(path)
    if not isinstance(content, dict):
        raise InputError(f"The checkpoint is a {type(content).__name__}; expected named tensors.")
    content = next((content[k] for k in _WEIGHT_KEYS if isinstance(content.get(k), dict)), content)
    return {str(k).removeprefix("module.").removeprefix("backbone."): v for k, v in content.items()}


def _get_tensor(
    tensors: Mapping[str, Any], key: str, shape: tuple[int, ...], layout: _Layout
) -> Tensor:
    tensor = convert_to_tensor(tensors.get(key))
    if tensor is None:
        raise InputError(
            f"The checkpoint lacks {key}, which the closest known layout ({layout.name}) requires. "
            f"Its first keys are {', '.join(list(tensors)[:4])}."
        )
    if tuple(tensor.shape) != shape:
        raise InputError(f"{key} has shape {tuple(tensor.shape)}; expected {shape}.")
    if not (tensor.is_floating_point() and tensor.isfinite().all()):
        raise InputError(f"{key} ({tensor.dtype}) must contain only finite floating-point values.")
    return tensor.float()
