"""Voxel coordinates in a table of responses, as `3dmaskdump` and `fslmeants --showall` write."""

import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from cinevox_science.arrays import Array

_MAX_COORDINATE_COUNT = 7
"""An index, i j k, and x y z."""

SAMPLE_VALUE_COUNT = _MAX_COORDINATE_COUNT + 20
"""The number of values per voxel to inspect: possible coordinates, then volumes."""

SAMPLE_VOXEL_COUNT = 2000

_MIN_VOXEL_COUNT = 4
_MIN_SORTED_VOXEL_COUNT = 12
_AFFIX = r"(?:mni|tal|vox|voxel|coord|coordinate|pos|index|mm|world)"
_AXIS_NAME = re.compile(rf"(?:{_AFFIX}[\W_]*)?([a-z])(?:[\W_]*{_AFFIX}\W*)?")


def find_named_coordinates(names: Sequence[str]) -> list[int]:
    """Return the indices of consecutive lower-case `names` such as x, y, z or i, j, k."""
    letters = "".join(match[1] if match else " " for match in map(_AXIS_NAME.fullmatch, names))
    # Columns that are lettered alphabetically also contain these triples.
    triples = re.finditer(r"(?<!w)xyz|(?<!h)ijk|ras", letters)
    return [index for triple in triples for index in range(*triple.span())]


def count_leading_coordinates(values: Array) -> int:
    """Count the leading columns of `values` (voxel_count, SAMPLE_VALUE_COUNT) that locate voxels.

    Coordinates are recognized by being in raster order, or by being integers where the remaining
    columns are not. Neither is true of consecutive volumes or voxels of a recording.
    """
    if len(values) < _MIN_VOXEL_COUNT or values.shape[1] < 5:
        return 0
    for offset in (0, 1) if _is_order_significant(values) else ():
        has_index = offset == 0 or np.all(np.diff(values[:, 0]) > 0) or np.isnan(values[0, 0])
        if has_index and _is_raster_order(values[:, offset : offset + 3]):
            return offset + (6 if _is_raster_order(values[:, offset + 3 : offset + 6]) else 3)
    column_count = count_leading_integers(values)
    if not 3 <= column_count <= _MAX_COORDINATE_COUNT:
        return 0
    triples = values[:, column_count - 3 : column_count]
    steps = np.diff(triples, axis=0)
    varying_mask = steps.any(axis=0) & ~np.all(steps > 0, axis=0)
    is_distinct = len(np.unique(triples, axis=0)) == len(triples)
    return column_count if is_distinct and varying_mask.sum() >= 2 else 0


@np.errstate(invalid="ignore")
def count_leading_integers(values: Array) -> int:
    """Count the leading integer columns of 2-D `values`, if the others are mostly fractional.

    Trailing all-zero columns among them are not counted: they are voxels outside the brain.
    """
    column_count = int(np.argmin(np.all(values % 1 == 0, axis=0)))
    responses = values[:, column_count:]
    responses = responses[np.isfinite(responses) & (responses != 0)]
    if not column_count or 2 * np.sum(responses % 1 == 0) >= len(responses):
        return 0
    return len(np.trim_zeros(values[:, :column_count].any(axis=0), "b"))


def _is_order_significant(values: Array) -> bool:
    """A few rows of integer responses can be in raster order by chance, so they require more
    evidence: a last column that is fractional, or far larger than the first three."""
    last_column = np.abs(values[:, -1])
    if len(values) >= _MIN_SORTED_VOXEL_COUNT or np.any(np.rint(last_column) != last_column):
        return True
    return bool(last_column.max() > 4 * np.abs(np.nan_to_num(values[:, :3])).max() > 4)


def _is_raster_order(triples: Array) -> bool:
    """Whether the rows are sorted by three nested axes, each ascending or descending."""
    if triples.shape[1] != 3 or not np.isfinite(triples).all():
        return False
    signs = np.sign(np.diff(triples, axis=0))
    if not signs.any(axis=1).all() or signs.any(axis=0).sum() < 2:
        return False
    for axes in permutations(range(3)):
        remaining_signs = signs
        for axis in axes:
            step_count = len(remaining_signs)
            if {-1, 1} <= set(np.unique(remaining_signs[:, axis])):
                break
            remaining_signs = remaining_signs[remaining_signs[:, axis] == 0]
        else:
            # In a mask, many consecutive voxels differ along the innermost axis only.
            if 4 * step_count >= len(signs):
                return True
    return False
