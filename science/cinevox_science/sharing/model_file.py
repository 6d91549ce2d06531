"""Writing and reading model files. Reading executes no code, and loads no large tensor."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cinevox_science.errors import InputError
from cinevox_science.sharing.card import format_model_card
from cinevox_science.sharing.records import ModelRecord
from cinevox_science.sharing.tensor_file import (
    Tensor,
    encode_tensor_file,
    open_tensors,
    read_metadata,
)
from cinevox_science.sharing.validation import check_model

FORMAT_KEY, FORMAT_VERSION = "cinevox_format", "2"
_TENSOR_KEY = "$tensor"


def encode_model_file(model: ModelRecord) -> tuple[Iterator[bytes], int]:
    """Return the file's chunks and its size in bytes. A tensor is named by its JSON path."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any, path: str) -> Any:
        if is_dataclass(value) and not isinstance(value, Tensor):
            value = {f.name: getattr(value, f.name) for f in fields(value)}
        if isinstance(value, Mapping):
            return {k: encode_value(v, f"{path}.{k}" if k else path) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [encode_value(v, f"{path}.{index}") for index, v in enumerate(value)]
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Tensor):
            while path in tensors:
                path += "_"
            tensors[path] = value
            return {_TENSOR_KEY: path}
        return value

    content = json.dumps(encode_value(model, "model"), allow_nan=False)
    metadata = {FORMAT_KEY: FORMAT_VERSION, "card": format_model_card(model), "model": content}
    return encode_tensor_file(tensors, metadata)


def write_model_file(model: ModelRecord, path: Path) -> None:
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            file.writelines(encode_model_file(model)[0])
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_model_file(path: Path) -> ModelRecord:
    """Verify the file. The result's tensors read from `path` on demand."""
    # The methods themselves do not require pydantic.
    from pydantic import TypeAdapter, ValidationError

    metadata = read_metadata(path)
    if (version := metadata.get(FORMAT_KEY)) != FORMAT_VERSION:
        causes = {
            None: f"The file is not a Cinevox model: its metadata has no `{FORMAT_KEY}`.",
            "1": "The file has model format 1. Convert it: EncodingModel.load(path).save(path).",
        }
        newer = f"The file has model format {version!r:.20}; this release reads {FORMAT_VERSION}."
        raise InputError(causes.get(version, newer))
    tensors = open_tensors(path)

    def decode_object(value: dict[str, Any]) -> Any:
        return tensors[name] if isinstance(name := value.get(_TENSOR_KEY), str) else value

    try:
        content = json.loads(metadata["model"], object_hook=decode_object)
        model = TypeAdapter(ModelRecord).validate_python(content)
        check_model(model)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise InputError(f"The model file is invalid at `{location}`: {first['msg']}.") from error
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"The model file has a missing or invalid entry: {error!r}.") from error
    return model
