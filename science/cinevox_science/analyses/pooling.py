"""The recordings of other subjects that a model borrows from. This module loads no torch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

import numpy as np

from cinevox_science.arrays import Array, Matrix, iter_column_blocks
from cinevox_science.errors import InputError
from cinevox_science.geometry.matching import check_same_grid
from cinevox_science.geometry.space import Space
from cinevox_science.timing.recordings import (
    Recording,
    RecordingInfo,
    check_recordings,
    check_subject_spaces,
    get_only_subject,
    list_runs,
)
from cinevox_science.timing.repeats import RepeatGroup

type RidgeMethod = Literal["banded", "plain"]

_MIN_MIXING_SECONDS = 30


def check_ridge(ridge: str, has_pool: bool) -> None:
    if ridge not in ("banded", "plain"):
        raise InputError(f"`ridge` is {ridge!r}; expected 'banded' or 'plain'.")
    if ridge == "plain" and has_pool:
        raise InputError("`pool` requires ridge='banded'; got ridge='plain'.")


def check_pool(
    recordings: Sequence[RecordingInfo],
    pool: Sequence[RecordingInfo],
    aligned: Sequence[RecordingInfo],
) -> None:
    """Require that a nonempty `pool` is of other subjects than `recordings`, on their grid or in
    the alignment that was fitted on `aligned`."""
    if not pool:
        return
    subject = get_only_subject(recordings, "List the other subjects in `pool`.")
    if names := [recording.run.name for recording in pool if recording.subject == subject]:
        raise InputError(
            f"`pool` must be of other subjects, but {names[0]} is of {subject!r}, like "
            "`recordings`. List it there, or omit it."
        )
    check_recordings([*recordings, *pool])
    if aligned:
        check_subject_spaces(pool, aligned)
    else:
        check_same_grid({repr(r.subject): r.space_description for r in (recordings[0], *pool)})


def select_mixing_volumes(
    groups: Sequence[RepeatGroup], aligned: Sequence[RecordingInfo]
) -> tuple[Array | None, list[str]]:
    """Return the mask of the volumes of `groups` that can determine the pool's weight, and notes.

    An alignment rotates the pool toward the subject's noise in the volumes of `aligned`, so there
    the pool's model seems better than it is. If too few others remain, the mask is None.
    """
    masks = [np.ones(len(group.times), bool) for group in groups]
    for group, mask in zip(groups, masks, strict=True):
        for repeat, run in product(group.repeats, list_runs(aligned)):
            if run.source == repeat.run.source:
                positions, used = repeat.volume_positions, run.volume_indices
                mask &= (positions < used.start) | (positions >= used.stop)
    seconds = sum(group.tr * mask.sum() for group, mask in zip(groups, masks, strict=True))
    if seconds >= _MIN_MIXING_SECONDS or all(mask.all() for mask in masks):
        return np.concatenate(masks), []
    return None, [
        f"The alignment was fitted on all but {seconds:g} s of the training data, which inflates "
        f"`pool_weight` and can lower held-out accuracy. Keep {_MIN_MIXING_SECONDS} s or more of "
        "`recordings` out of the alignment."
    ]


def select_voxels(recording: Recording, space: Space) -> Recording:
    """Return `recording` with the voxels of `space`, on the same grid. Those it lacks are NaN."""
    if np.array_equal(recording.space.positions, space.positions):
        return recording
    _, target_indices, source_indices = np.intersect1d(
        space.positions, recording.space.positions, return_indices=True
    )
    column_indices = np.full(len(space.positions), -1)
    column_indices[target_indices] = source_indices
    return replace(
        recording,
        responses=_ColumnSelection(recording.responses, column_indices),
        space=space,
        space_description=space.to_description(),
    )


class _ColumnSelection:
    """The columns `column_indices` of `matrix`, read on demand. An index of -1 gives NaN."""

    def __init__(self, matrix: Matrix, column_indices: Array) -> None:
        self._matrix, self._column_indices = matrix, column_indices
        self.shape = (matrix.shape[0], len(column_indices))

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        indices = self._column_indices[index[1]]
        values = np.full((self.shape[0], len(indices)), np.nan, np.float32)
        for block in iter_column_blocks(self._matrix.shape[1], self.shape[0]):
            if (mask := (indices >= block.start) & (indices < block.stop)).any():
                start, stop = int(indices[mask].min()), int(indices[mask].max()) + 1
                values[:, mask] = self._matrix[:, start:stop][:, indices[mask] - start]
        return values[index[0]]
