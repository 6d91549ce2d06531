"""The dependence between results that share training data through `pool` or their folds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.geometry.space import Space, gather_by_position
from cinevox_science.statistics.dependence import compute_pool_inflation
from cinevox_science.statistics.inference import compute_nan_mean

POOL_NOTE = (
    "The subjects' models share training data through `pool`, so their accuracies are not "
    "independent. Standard errors were multiplied by {:.2f} on average."
)


def list_pooled_subjects(results: Sequence[Any]) -> list[str]:
    return sorted({name for result in results for name in _get_pool(result)})


def list_other_sources(model: Any, subject: str | None) -> list[str]:
    """Return the other subjects whose responses entered the weights of `subject`'s voxels."""
    training_subjects = (recording.subject for recording in model.training)
    return sorted({*model.pooled_subjects, *training_subjects} - {subject})


def average_pool_weights(results: Sequence[Any], space: Space) -> Array:
    """Return the mean `pool_weight` (voxel_count,) of the pooled `results`, in `space`. A result
    without that array counts as 1, the largest weight."""
    weights = [
        gather_by_position(
            space.positions,
            result.space.positions,
            result.arrays.get("pool_weight", np.ones(len(result.space.positions))),
        )
        for result in results
        if _get_pool(result)
    ]
    return np.asarray(compute_nan_mean(np.array(weights)))


def compute_subject_inflation(
    results: Sequence[Any], space: Space, is_cross_validated: bool
) -> Array | None:
    """Return `compute_pool_inflation` in `space` for results of several subjects, or None if no
    subject's responses entered two subjects' models."""
    pools: dict[str, set[str]] = {result.subject: set() for result in results}
    for result in results:
        pools[result.subject].update(_get_pool(result))
    sources = [name for subject, pool in pools.items() for name in (subject, *pool)]
    if len(set(sources)) == len(sources):
        return None
    weights = np.nan_to_num(average_pool_weights(results, space))
    return compute_pool_inflation([*pools], [*pools.values()], weights, is_cross_validated)


def _get_pool(result: Any) -> Sequence[str]:
    return getattr(result, "pooled_subjects", None) or ()
