"""Grids that have the same voxel centers but flipped or permuted axes, such as LAS and RAS."""

from dataclasses import replace
from itertools import permutations, product
from typing import Any

import numpy as np

from cinevox_science.errors import InputError
from cinevox_science.geometry.space import Space, format_space, has_same_grid

Orientation = tuple[tuple[int, ...], tuple[bool, ...]]
"""For each axis of the target grid, the source grid's axis and whether it is reversed."""


def find_orientation(source: dict[str, Any], target: dict[str, Any]) -> Orientation | None:
    """Return the orientation that maps `source` onto the grid of `target`, or None. Both are
    results of `Space.to_description`."""
    if has_same_grid(source, target):
        return (0, 1, 2), (False, False, False)
    if source["affine"] is None or target["affine"] is None or len(source["shape"]) != 3:
        return None
    for axes, flip_flags in product(permutations(range(3)), product((False, True), repeat=3)):
        shape = [source["shape"][axis] for axis in axes]
        affine = np.array(source["affine"])[:, [*axes, 3]]
        for axis in np.flatnonzero(flip_flags):
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        if has_same_grid({**source, "shape": shape, "affine": affine}, target):
            return axes, flip_flags
    return None


def reorient_space(source: Space, target: Space, role: str) -> Space:
    """Express the positions of `source`, in their order, on the grid of the recording `target`.
    If the grids differ, raise an `InputError` in which `role` names the source."""
    descriptions = source.to_description(), target.to_description()
    if (orientation := find_orientation(*descriptions)) is None:
        actual, expected = map(format_space, descriptions)
        remedy = f"Resample the {role} to the recording's grid."
        raise InputError(f"The {role} has {actual}, but the recording has {expected}. {remedy}")
    if source.affine is None or target.affine is None:
        return source
    voxel_mask = ~source.vertex_mask
    indices = source.indices[voxel_mask]
    coordinates = np.unravel_index(indices, source.shape)
    target_coordinates = tuple(
        size - 1 - coordinates[axis] if is_flipped else coordinates[axis]
        for size, axis, is_flipped in zip(target.shape, *orientation, strict=True)
    )
    positions = source.positions.copy()
    positions[voxel_mask] += np.ravel_multi_index(target_coordinates, target.shape) - indices
    return replace(source, shape=target.shape, affine=target.affine, positions=positions)
