"""One fold of the solver's cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device
from cinevox_science.compute.linalg import matmul


@dataclass(frozen=True)
class Fold:
    """A fold tests on `test_indices`, and trains on the orthogonal complement of those volumes,
    of `gap_indices`, and of `nuisance_bases`.

    Attributes:
        test_indices, gap_indices: Disjoint volume indices.
        nuisance_bases: Pairs of training volume indices and orthonormal columns on those volumes,
            (index_count, column_count). No two pairs share a volume.
    """

    test_indices: Array
    gap_indices: Array
    nuisance_bases: Sequence[tuple[Array, Array]] = ()

    @property
    def excluded_count(self) -> int:
        """The number of dimensions that are used neither for training nor for testing."""
        return len(self.gap_indices) + sum(basis.shape[1] for _, basis in self.nuisance_bases)

    def select_test(self, values: Tensor) -> Tensor:
        """Return the test rows of `values` (volume_count, column_count)."""
        return _select_rows(values, self.test_indices)

    def project_excluded(self, values: Tensor) -> Tensor:
        """Return the coordinates (excluded_count, column_count) of `values` (volume_count,
        column_count) in the excluded dimensions."""
        coordinates = [
            matmul(to_device(basis, values.dtype, copy=False).T, _select_rows(values, indices))
            for indices, basis in self.nuisance_bases
        ]
        return torch.cat([_select_rows(values, self.gap_indices), *coordinates])


def list_folds(labels: Array) -> list[Fold]:
    """Return one fold per distinct value of `labels` (volume_count,), with nothing excluded."""
    return [Fold(np.flatnonzero(labels == label), np.empty(0, int)) for label in np.unique(labels)]


def _select_rows(values: Tensor, indices: Array) -> Tensor:
    return values[to_device(indices, torch.int64, copy=False)]
