"""Receptive fields from all feature spaces of a model that have a spatial layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_numpy
from cinevox_science.encoding.reduction import Basis
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.tuning.fractions import VarianceSplit
from cinevox_science.tuning.hypotheses import Hypotheses
from cinevox_science.tuning.layout import UnitGrid, list_unit_grids
from cinevox_science.tuning.likelihood import (
    VOXEL_BATCH_SIZE,
    ReceptiveFieldLikelihood,
    select_penalty_indices,
)


@dataclass(frozen=True)
class SpatialBasis:
    """`index` is the basis's in the model, and `field_size` the (width, height) in frame heights
    that its `grids` cover."""

    index: int
    basis: Basis
    grids: list[UnitGrid]
    field_size: tuple[float, float]


def list_spatial_bases(
    bases: Sequence[Basis], specs: Sequence[FeatureSpec | None], aspect_ratio: float
) -> list[SpatialBasis]:
    spatial_bases = []
    for index, (basis, spec) in enumerate(zip(bases, specs, strict=True)):
        if spec is None:
            continue
        grids = [
            g for layer in basis.layers for g in list_unit_grids(spec, layer.name, layer.units)
        ]
        width, height = spec.get_field_of_view(aspect_ratio)
        if grids:
            spatial_bases.append(SpatialBasis(index, basis, grids, (width * aspect_ratio, height)))
    return spatial_bases


class ReceptiveFieldEstimator:
    """Averages the bases' log likelihoods, weighted by their fractions of a voxel's variance.

    `sample` (component_count, voxel_count) contains the weights of typical predicted voxels.
    """

    def __init__(
        self,
        spatial_bases: Sequence[SpatialBasis],
        split: VarianceSplit,
        sample: Tensor,
        aspect_ratio: float,
    ) -> None:
        width, height = np.max([spatial.field_size for spatial in spatial_bases], 0)
        self._hypotheses, self._split = Hypotheses((width, height), aspect_ratio), split
        self._likelihoods: dict[int, ReceptiveFieldLikelihood] = {}
        for spatial in spatial_bases:
            rows = split.component_slices[spatial.index]
            variances, weights = split.variances[rows], sample[rows]
            # In a `per_layer` model, a voxel has weights in one basis only.
            weights = weights[:, weights.any(0)] if weights.any() else variances.sqrt()[:, None]
            self._likelihoods[spatial.index] = ReceptiveFieldLikelihood(
                spatial.basis,
                variances,
                int(select_penalty_indices(variances, weights).median()),
                spatial.grids,
                spatial.field_size,
                self._hypotheses,
            )

    def compute_spatial_fractions(self, weights: Tensor) -> Tensor:
        """Return each spatial basis's fraction of the variance, (basis_count, voxel_count)."""
        return self._split.compute_space_fractions(weights)[list(self._likelihoods)].clamp(0, 1)

    def estimate_fields(self, weights: Tensor) -> dict[str, Array]:
        """Return `Hypotheses.estimate_fields` of `weights` (component_count, voxel_count), whose
        spatial fractions must have a positive sum."""
        batches = [self._estimate_batch(batch) for batch in weights.split(VOXEL_BATCH_SIZE, 1)]
        return {name: np.concatenate([b[name] for b in batches], -1) for name in batches[0]}

    def _estimate_batch(self, weights: Tensor) -> dict[str, Array]:
        fractions = self.compute_spatial_fractions(weights)
        total = weights.new_zeros(self._hypotheses.count, weights.shape[1])
        for (index, likelihood), fraction in zip(self._likelihoods.items(), fractions, strict=True):
            if len(columns := torch.nonzero(fraction)[:, 0]):
                basis_weights = weights[self._split.component_slices[index], columns]
                total[:, columns] += (
                    likelihood.compute_log_likelihoods(basis_weights) * fraction[columns]
                )
        return self._hypotheses.estimate_fields(to_numpy(total / fractions.sum(0)))
