"""Selection of the few candidates that all voxels average over, on a sample of voxels.

A candidate is a tuple with one level per band, an index into `LEVEL_VARIANCES`.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from cinevox_science.compute.threads import map_across_cores
from cinevox_science.encoding.banded.averaging import (
    build_hypotheses,
    compute_log_likelihood,
    estimate_effective_count,
)
from cinevox_science.encoding.banded.systems import System, compute_gains
from cinevox_science.progress import Progress

Candidate = tuple[int, ...]

# Level 0 excludes a band. Above the last level, float32 factorizations lose their accuracy.
LEVEL_VARIANCES = (0, 0.2, 2, 20, 200, 2e3, 2e4)
_MAX_LEVEL = len(LEVEL_VARIANCES) - 1
_EVALUATIONS_PER_BAND = 12
_MAX_SUBSET_LEVEL_COUNT = 3
# A candidate with less than this fraction of the sample's posterior mass is not refined.
_MIN_MASS = 0.02
# A level is redundant if it changes the previous level's predictions by less than this fraction
# of their sum of squares.
_SATURATION_TOLERANCE = 2e-3
# A candidate is retained if it raises the sample's mean log likelihood by this much.
_MIN_GAIN = 0.02
_MAX_CANDIDATE_COUNT = 24


class CandidateSearch:
    """`responses` (voxel_count, volume_count) is the sample, with rows of norm 1.

    Attributes:
        effective_count: See `estimate_effective_count`.
    """

    def __init__(self, system: System, responses: Tensor, progress: Progress) -> None:
        self._system, self._responses, self._progress = system, responses, progress
        self._projected = system.project(responses)
        self._full_mask = [scale > 0 for scale in system.scales]
        self._budget = _MAX_LEVEL + _EVALUATIONS_PER_BAND * (sum(self._full_mask) - 0.5)
        # Each evaluated candidate's error reduction (voxel_count,), at each voxel's best factor.
        self._reductions: dict[Candidate, Tensor] = {}
        self._uniform_candidates: list[Candidate] = []
        self.effective_count = self._evaluate_uniform_candidates()

    def select_candidates(self) -> Tensor:
        """Return the variances (candidate_count, band_count) of the retained candidates.

        Every second one with the same level for all bands is always retained, for the voxels that
        are too rare to occur in the sample.
        """
        if sum(self._full_mask) > 1:
            self._evaluate_subsets()
            self._refine_candidates()
        candidates, likelihoods = list(self._reductions), self._compute_log_likelihoods()
        selected = self._uniform_candidates[::2]
        best = likelihoods[: len(self._uniform_candidates) : 2].amax(0)
        while len(selected) < min(4 + 3 * len(self._full_mask), _MAX_CANDIDATE_COUNT):
            gain, index = (likelihoods - best).clamp_min(0).mean(1).max(0)
            if gain < _MIN_GAIN:
                break
            selected.append(candidates[index])
            best = torch.maximum(best, likelihoods[index])
        return torch.stack([self._get_variances(candidate) for candidate in selected])

    def _evaluate_uniform_candidates(self) -> float:
        """Evaluate one level for all bands, in ascending order until the predictions saturate.
        Return the effective volume count at the best of these levels."""
        levels = range(1, _MAX_LEVEL + 1)
        candidates = [tuple(level * flag for flag in self._full_mask) for level in levels]
        predictions = list(map_across_cores(self._predict_held_out, candidates))
        for index, (candidate, held_out) in enumerate(zip(candidates, predictions, strict=True)):
            change = (held_out - predictions[index - 1]).square().sum()
            if index and change <= _SATURATION_TOLERANCE * held_out.square().sum():
                break
            self._uniform_candidates.append(candidate)
            self._record_reduction(candidate, self._compute_reduction(candidate, held_out))
        best_index = torch.stack(list(self._reductions.values())).mean(1).argmax()
        return estimate_effective_count(predictions[best_index], self._responses)

    def _evaluate_subsets(self) -> None:
        """Evaluate each band alone and all bands but one, at the most probable levels."""
        masses = self._compute_posterior().mean(1)
        for index in masses.argsort(descending=True)[:_MAX_SUBSET_LEVEL_COUNT].tolist():
            if masses[index] >= _MIN_MASS:
                center = self._uniform_candidates[index]
                empty = (0,) * len(center)
                alone = [_replace_level(empty, band, level) for band, level in enumerate(center)]
                others = [_replace_level(center, band, 0) for band in range(len(center))]
                self._evaluate([*alone, *others])

    def _refine_candidates(self) -> None:
        """Evaluate the neighbors of the most probable candidates, until the budget is spent."""
        refined: set[Candidate] = set()
        while len(self._reductions) < self._budget:
            posteriors = dict(zip(self._reductions, self._compute_posterior(), strict=True))
            masses = {
                key: float(posteriors[key].mean()) for key in posteriors if key not in refined
            }
            center = max(masses, key=masses.__getitem__, default=())
            if masses.get(center, 0) < _MIN_MASS:
                return
            refined.add(center)
            self._evaluate(
                _replace_level(center, band, level + step)
                for band, level in enumerate(center)
                for step in (-1, 1)
                if self._full_mask[band] and 0 <= level + step <= _MAX_LEVEL
            )
            self._evaluate([self._combine_best_levels(center)])

    def _combine_best_levels(self, center: Candidate) -> Candidate:
        """Return each band's best level over the sample, given the other levels of `center`."""
        scores = {key: float(reduction.mean()) for key, reduction in self._reductions.items()}
        levels = []
        for band in range(len(center)):
            neighbors = (_replace_level(center, band, level) for level in range(_MAX_LEVEL + 1))
            levels.append(max(neighbors, key=lambda key: scores.get(key, -torch.inf))[band])
        return tuple(levels)

    def _evaluate(self, candidates: Iterable[Candidate]) -> None:
        def score_candidate(candidate: Candidate) -> Tensor:
            return self._compute_reduction(candidate, self._predict_held_out(candidate))

        new = [key for key in dict.fromkeys(candidates) if any(key) and key not in self._reductions]
        for candidate, reduction in zip(new, map_across_cores(score_candidate, new), strict=True):
            self._record_reduction(candidate, reduction)

    def _record_reduction(self, candidate: Candidate, reduction: Tensor) -> None:
        self._reductions[candidate] = reduction
        self._progress(min(len(self._reductions) / self._budget, 1))

    def _get_variances(self, candidate: Candidate) -> Tensor:
        return self._responses.new_tensor([LEVEL_VARIANCES[level] for level in candidate])

    def _predict_held_out(self, candidate: Candidate) -> Tensor:
        return self._system.predict_held_out(self._get_variances(candidate), self._projected)

    def _compute_reduction(self, candidate: Candidate, held_out: Tensor) -> Tensor:
        gains = compute_gains(self._get_variances(candidate)[None])
        factors = build_hypotheses(gains.new_ones(1, 1), gains)
        products, squares = (held_out * self._responses).sum(1), held_out.square().sum(1)
        return (2 * factors * products - factors**2 * squares).amax(0)

    def _compute_log_likelihoods(self) -> Tensor:
        reductions = torch.stack(list(self._reductions.values()))
        return compute_log_likelihood(reductions, self.effective_count)

    def _compute_posterior(self) -> Tensor:
        """Return (candidate_count, voxel_count). Voxels without signal sum to less than 1, since a
        zero prediction also has posterior mass."""
        likelihoods = self._compute_log_likelihoods()
        return torch.cat([likelihoods, torch.zeros_like(likelihoods)]).softmax(0)[
            : len(likelihoods)
        ]


def _replace_level(candidate: Sequence[int], band: int, level: int) -> Candidate:
    return (*candidate[:band], level, *candidate[band + 1 :])
