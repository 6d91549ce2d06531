"""Checkpoints of feature extraction and training."""

import io
import time
from typing import Any

import torch

from cinevox_science.compute.device import get_convolution_dtype, get_device_name, uses_int8
from cinevox_science.features.training.checkpoints import Checkpoints, StateDict
from cinevox_services.schemas.base import Json
from cinevox_workers.context import TaskContext
from cinevox_workers.runtime.shutdown import is_shutting_down


def save_checkpoint(context: TaskContext, progress: Json, tensors: Any = None) -> None:
    object_key = None
    if tensors is not None:
        content = io.BytesIO()
        torch.save(tensors, content)
        object_key = context.staged_objects.put_bytes(content.getbuffer())
    context.save_checkpoint(
        {
            "progress": progress,
            "file": object_key,
            "arithmetic": _get_numeric_configuration(context),
        }
    )


def load_checkpoint(context: TaskContext) -> tuple[Json, Any]:
    """Return the last arguments of `save_checkpoint`. A checkpoint from another device or
    precision is ignored, so that the result matches its provenance."""
    saved = context.checkpoint_state
    if saved.get("arithmetic") != _get_numeric_configuration(context):
        return {}, None
    tensors = saved["file"] and torch.load(
        context.fetch_file(saved["file"]), "cpu", weights_only=True
    )
    return saved["progress"], tensors


def create_training_checkpoints(context: TaskContext) -> Checkpoints:
    """Save after an epoch at most once per `checkpoint_seconds`, and when the worker stops."""
    last_save_time = time.monotonic()

    def save_if_due(state: StateDict) -> None:
        nonlocal last_save_time
        elapsed_seconds = time.monotonic() - last_save_time
        if elapsed_seconds >= context.backend.settings.checkpoint_seconds or is_shutting_down():
            save_checkpoint(context, {"epochs": len(state["losses"])}, state)
            last_save_time = time.monotonic()

    return Checkpoints(load_checkpoint(context)[1], save_if_due)


def _get_numeric_configuration(context: TaskContext) -> str:
    precision = context.parameters["precision"]
    return f"{get_device_name()} {get_convolution_dtype(precision)} {uses_int8(precision)}"
