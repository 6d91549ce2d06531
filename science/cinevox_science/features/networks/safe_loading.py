"""Loading a user's PyTorch or safetensors checkpoint without executing any of it."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cinevox_science.errors import InputError
from cinevox_science.features.networks.legacy_checkpoints import LEGACY_MAGIC, repackage_as_zip

# Objects that training scripts save next to their weights. NumPy 2 renamed `core` to `_core`.
_PLACEHOLDER_GLOBALS = (
    *(f"numpy.{m}.multiarray.{f}" for m in ("core", "_core") for f in ("_reconstruct", "scalar")),
    "numpy.ndarray",
    "numpy.dtype",
    "builtins.bytes",  # The content of an empty array.
    "argparse.Namespace",
)
_FLOAT_TYPE_CODES = ("f2", "f4", "f8")


class _Placeholder:
    """Records the arguments and state of a pickled object. NumPy's own constructors are not
    allowed, because they can create object arrays from raw pointers."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_checkpoint(path: Path) -> Any:
    """Return the checkpoint's content, with an inert placeholder for each NumPy object."""
    placeholders = [(_Placeholder, name) for name in _PLACEHOLDER_GLOBALS]
    try:
        with path.open("rb") as file, torch.serialization.safe_globals([*placeholders]):
            header = file.read(len(LEGACY_MAGIC))
            if header[8:9] == b"{":
                return safetensors.torch.load_file(path)
            file.seek(0)
            source = repackage_as_zip(file) if header == LEGACY_MAGIC else file
            return torch.load(source, "cpu", weights_only=True)
    # A truncated or unrelated file can fail anywhere in the unpickler, with any type of error.
    except Exception as error:
        if match := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"The checkpoint requires {match[1]}, but only plain tensors and NumPy objects are "
                "loaded. Save the weights alone, with torch.save(model.state_dict(), path)."
            ) from error
        raise InputError(
            "The file is truncated, or is not a PyTorch or safetensors checkpoint of plain tensors "
            f"({type(error).__name__})."
        ) from error


def convert_to_tensor(value: Any) -> Tensor | None:
    """Return a tensor for a tensor or a pickled floating-point array, and otherwise None."""
    match value:
        case Tensor():
            return value
        case _Placeholder(
            state=(
                _,
                tuple(shape),
                _Placeholder(arguments=(type_code, *_), state=(_, "<" | ">" as byte_order, *_)),
                is_fortran,
                bytes(content),
            )
        ) if type_code in _FLOAT_TYPE_CODES:
            try:
                array = np.frombuffer(content, byte_order + type_code)
                array = array.reshape(shape, order="F" if is_fortran else "C")
            except (TypeError, ValueError):
                return None
            return torch.from_numpy(array.astype(np.float32))
    return None
