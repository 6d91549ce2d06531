"""The rule for matching voxels across subjects: equal grids match, whatever their masks. Arrays
without geometry match by voxel index if they have equal widths, with a note."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from cinevox_science.errors import InputError
from cinevox_science.geometry.space import Space, format_space, has_same_grid


def check_same_grid(descriptions: Mapping[str, dict[str, Any]]) -> None:
    """`descriptions` maps names for the error message to `Space.to_description` outputs."""
    for a, b in combinations(descriptions, 2):
        if not has_same_grid(descriptions[a], descriptions[b]):
            raise InputError(
                f"Voxels cannot be matched across subjects: {a} has "
                f"{format_space(descriptions[a])}, and {b} has {format_space(descriptions[b])}. "
                "Use recordings in a common template space."
            )


def list_matching_notes(spaces: Sequence[Space]) -> list[str]:
    """List the notes for an analysis that matched the voxels of `spaces`, one per subject."""
    if len(spaces) < 2 or spaces[0].kind != "array":
        return []
    return ["The recordings have no geometry, so voxels were matched by their order."]
