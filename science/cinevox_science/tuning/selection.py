"""Checks of a tuning request, which the gateway makes too. Imports no torch."""

from collections.abc import Sequence

from cinevox_science.errors import InputError


def check_voxel_indices(voxels: Sequence[int] | None, voxel_count: int) -> None:
    if voxels is not None and not (len(voxels) and 0 <= min(voxels) <= max(voxels) < voxel_count):
        received = f"{min(voxels)} to {max(voxels)}" if len(voxels) else "none"
        raise InputError(f"`voxels` must be indices from 0 to {voxel_count - 1}; got {received}.")


def resolve_subject(requested: str | None, evaluated: str | None, fitted: str | None) -> str | None:
    """The arguments are the subjects of the request, of its evaluation and of the model."""
    if requested and evaluated and requested != evaluated:
        raise InputError(f"`subject` is {requested!r}, but `evaluation` is of {evaluated!r}.")
    return requested or evaluated or fitted


def check_evaluated_model(model_id: str, evaluated_model_id: str | None) -> None:
    if evaluated_model_id != model_id:
        raise InputError(
            f"`evaluation` is of the model {evaluated_model_id}; expected one of {model_id}."
        )
