"""Reordering of volumes, so that each cross-validation fold is a slice."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device
from cinevox_science.encoding.ridge.folds import Fold, list_folds
from cinevox_science.errors import InputError


def build_slices(sizes: Sequence[int]) -> list[slice]:
    """Return consecutive slices with the lengths `sizes`."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


class FoldOrder:
    """`folds` are folds whose test volumes partition the volumes, or each volume's fold label.

    Attributes:
        indices: The volumes sorted by fold, in their original order within a fold.
        slices: Each fold's slice of the sorted volumes.
        folds: The folds, with indices into the sorted volumes.
    """

    def __init__(self, folds: Sequence[Fold] | Array) -> None:
        folds = list_folds(folds) if isinstance(folds, np.ndarray) else folds
        self.indices = np.concatenate([fold.test_indices for fold in folds])
        if len(folds) < 2:
            volume_count = len(self.indices)
            raise InputError(f"The {volume_count} training volumes form 1 fold; 2 are required.")
        self.slices = build_slices([len(fold.test_indices) for fold in folds])
        inverse = np.argsort(self.indices)
        self._inverse_indices = to_device(inverse, torch.int64)
        self.folds = [
            Fold(
                inverse[fold.test_indices],
                inverse[fold.gap_indices],
                [(inverse[indices], basis) for indices, basis in fold.nuisance_bases],
            )
            for fold in folds
        ]

    def sort(self, series: Array) -> Tensor:
        """Return `series` (volume_count, voxel_count) as (voxel_count, volume_count), sorted."""
        if len(series) != len(self.indices):
            raise InputError(f"Expected {len(self.indices)} volumes; got shape {series.shape}.")
        return to_device(series[self.indices], copy=False).T.contiguous()

    def restore(self, series: Tensor) -> Tensor:
        """Return sorted `series` (voxel_count, volume_count) in the original order of volumes."""
        return series.index_select(1, self._inverse_indices)

    def normalize_responses(self, responses: Array) -> tuple[Tensor, Tensor]:
        """As `sort`, with each row divided by its norm. Also return the norms (voxel_count, 1)."""
        y = self.sort(responses)
        norms = torch.linalg.vector_norm(y, dim=1, keepdim=True, dtype=torch.float64).float()
        if not norms.isfinite().all():
            raise InputError("The responses contain NaN, or values beyond the range of float32.")
        return y / norms.where(norms > 0, 1), norms
