"""Selection of the candidate with the highest mean score over regions, from a sample of them."""

from collections.abc import Callable, Sequence

import numpy as np

from cinevox_science.arrays import Array

INITIAL_SAMPLE_SIZE = 24
_GROWTH_FACTOR = 1.5
# A candidate is eliminated if its advantage over the leader is below `_SCORE_TOLERANCE`, with a
# margin of `_STANDARD_ERROR_COUNT` standard errors.
_SCORE_TOLERANCE = 1e-3
_STANDARD_ERROR_COUNT = 2


def select_candidate(
    candidates: Sequence[float],
    priorities: Array,
    compute_terms: Callable[[Sequence[int], Sequence[float]], Array],
) -> float:
    """Enlarge a seeded priority sample (Duffield, Lund and Thorup) until one candidate remains.

    Args:
        candidates: In order of preference among equal scores.
        priorities: (region_count,), positive. A region's sampling probability is proportional to
            its priority, up to 1.
        compute_terms: Takes region indices and candidates, and returns (region_count,
            candidate_count) terms. A candidate's score is the sum of its terms over all regions.
    """
    keys = np.random.default_rng(0).random(len(priorities)) / priorities
    order, thresholds = np.argsort(keys), np.append(np.sort(keys), np.inf)
    remaining, terms = np.array(candidates), np.empty((0, len(candidates)))
    while len(remaining) > 1:
        sample = order[: max(INITIAL_SAMPLE_SIZE, round(len(terms) * _GROWTH_FACTOR))]
        terms = np.vstack([terms, compute_terms(sample[len(terms) :].tolist(), remaining.tolist())])
        probabilities = np.minimum(priorities[sample] * thresholds[len(sample)], 1)
        weighted = terms / probabilities[:, None]
        leader_index = weighted.sum(0).argmax()
        differences = weighted - weighted[:, leader_index, None]
        standard_errors = np.sqrt((1 - probabilities) @ differences**2)
        mask = differences.sum(0) + _STANDARD_ERROR_COUNT * standard_errors > _SCORE_TOLERANCE
        mask[leader_index] = True
        remaining, terms = remaining[mask], terms[:, mask]
    return float(remaining[0])
