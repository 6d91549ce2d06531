"""The accounts of a voxel's response that the likelihood compares."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

import numpy as np

from cinevox_science.features.memory_bank import compute_accumulation
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.maps.likelihood.kernels import HRF_SHAPES
from cinevox_science.maps.memory import WINDOW_FRACTION, compute_receptive_window

TIME_CONSTANTS = (0.0, 0.5, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0, 11.0, 16.0)
NO_MEMORY_SECONDS = 1 / GATE_FRAME_RATE
# A constant gate accumulates `WINDOW_FRACTION` of its state in this many time constants.
_WINDOW_PER_TAU = -np.log(1 - WINDOW_FRACTION)
# A shorter constant gate is indistinguishable from a later HRF.
_MIN_WINDOW_TAU = 2.0
_LEVEL_TIME_CONSTANTS = (0.0, 2.0, 6.0)
# In units of the mean spacing of the selected layers.
_MAX_LEVEL_GAP = 3
# The prior probabilities of no memory, one range of windows, mixed windows, and a constant gate.
_WINDOW_PRIORS = (0.24, 0.5, 0.16, 0.1)
# For `vgg16-memory`. The longest exceeds the maximum horizon, so that a voxel can be censored.
FIXED_TIME_CONSTANTS = (0.0, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6, 8.0, 11.0, 16.0, 23.0)
_MIXED_TIME_CONSTANTS = ((0.0, 2.0), (0.0, 5.6), (0.0, 16.0), (1.0, 5.6), (1.0, 16.0), (2.8, 16.0))
# The prior probabilities of no memory, one time constant, and two.
_FIXED_PRIORS = (0.24, 0.6, 0.16)


@dataclass(frozen=True)
class UnitGroup:
    """The units of a feature `source` in one `layer`, in one `band` of windows, or all of them."""

    source: str
    layer: str | None = None
    band: int | None = None


@dataclass(frozen=True)
class Hypothesis:
    """A voxel is a random linear combination of the units of `groups`, each with equal variance,
    after a leaky integrator of `tau` seconds and an HRF of one shape.

    Attributes:
        value: The map's value for such a voxel.
        prior: The prior probability, up to a factor.
        is_mixture: Whether the groups' own values are far apart.
        second_tau: If set, half of the response's variance has this time constant instead.
    """

    groups: tuple[UnitGroup, ...]
    value: float
    prior: float
    tau: float = 0.0
    shape_index: int = 0
    is_mixture: bool = False
    second_tau: float | None = None

    @property
    def taus(self) -> tuple[float, ...]:
        return (self.tau,) if self.second_tau is None else (self.tau, self.second_tau)

    @property
    def key(self) -> Hashable:
        """Equal for hypotheses with equal likelihoods."""
        return self.groups, self.taus, self.shape_index


def compute_level_spacing(levels: Iterable[float]) -> float:
    """Return the mean difference between consecutive distinct `levels`, or 1 for a single one."""
    gaps = np.diff(np.unique([*levels]))
    return float(gaps.mean()) if len(gaps) else 1.0


def list_level_hypotheses(
    levels: Mapping[str, int], source: str, feedforward_source: str
) -> list[Hypothesis]:
    """List each layer of `levels`, pairs of layers and all layers, with and without memory."""
    max_gap = _MAX_LEVEL_GAP * compute_level_spacing(levels.values())
    pairs = [(a, b) for a, b in combinations(levels, 2) if levels[b] - levels[a] <= max_gap]
    mixtures = [*pairs, tuple(levels)] if len(levels) > 2 else pairs
    priors = {(layer,): 0.6 / len(levels) for layer in levels}
    variants = [(feedforward_source, tau) for tau in _LEVEL_TIME_CONSTANTS]
    if source != feedforward_source:
        variants = [(source, 0.0), *variants[:2]]
    return [
        Hypothesis(
            tuple(UnitGroup(name, layer) for layer in layers),
            float(np.mean([levels[layer] for layer in layers])),
            priors.get(layers) or 0.4 / len(mixtures),
            tau,
            is_mixture=len(layers) > 1,
        )
        for name, tau in variants
        for layers in (*priors, *mixtures)
    ]


def list_timescale_hypotheses(feedforward_source: str) -> list[Hypothesis]:
    """The HRF has the canonical shape, because a weaker undershoot equals a longer `tau`."""
    groups = (UnitGroup(feedforward_source),)
    return [Hypothesis(groups, tau, 1 if tau else 3, tau) for tau in TIME_CONSTANTS]


def list_fixed_window_hypotheses(source: str) -> list[Hypothesis]:
    """List the units of `source` through one constant gate or two, with every HRF shape."""
    groups, lag_count = (UnitGroup(source),), round(4 * FIXED_TIME_CONSTANTS[-1] * GATE_FRAME_RATE)
    curves = np.array([compute_accumulation(tau, lag_count) for tau in FIXED_TIME_CONSTANTS])
    windows = dict(zip(FIXED_TIME_CONSTANTS, compute_receptive_window(curves.T)[0], strict=True))
    no_memory_prior, single_prior, mixture_prior = _FIXED_PRIORS
    singles = [
        Hypothesis(
            groups, window, single_prior / (len(windows) - 1) if tau else no_memory_prior, tau
        )
        for tau, window in windows.items()
    ]
    mixtures = [
        Hypothesis(
            groups,
            float(np.sqrt(windows[short_tau] * windows[long_tau])),
            mixture_prior / len(_MIXED_TIME_CONSTANTS),
            long_tau,
            is_mixture=True,
            second_tau=short_tau,
        )
        for short_tau, long_tau in _MIXED_TIME_CONSTANTS
    ]
    return _combine_with_shapes([*singles, *mixtures])


def list_window_hypotheses(
    band_windows: Mapping[int, float], source: str, feedforward_source: str
) -> list[Hypothesis]:
    """`band_windows` is the geometric mean window of each band's units, in seconds, ascending."""
    feedforward = UnitGroup(feedforward_source)
    windows = {UnitGroup(source, band=band): window for band, window in band_windows.items()}
    bands, windows[feedforward] = list(windows), NO_MEMORY_SECONDS

    def build_hypotheses(
        members: Sequence[tuple[UnitGroup, ...]], prior: float, is_mixture: bool = False
    ) -> list[Hypothesis]:
        log_windows = [np.mean(np.log([windows[group] for group in groups])) for groups in members]
        return [
            Hypothesis(groups, float(np.exp(value)), prior / len(members), is_mixture=is_mixture)
            for groups, value in zip(members, log_windows, strict=True)
        ]

    # Neighboring bands are joined, unless the bands between them are empty.
    pairs = [(a, b) for a, b in pairwise(bands) if windows[b] < 2.1 * windows[a]]
    ranges = [*pairs, *((band,) for band in bands if not any(band in pair for pair in pairs))]
    ranges.sort(key=lambda groups: windows[groups[0]])
    anchors = [(feedforward,) * 2, *((g * 2)[:2] for g in ranges[2 :: max(1, len(ranges) // 4)])]
    mixtures = [a + b for a, b in combinations(anchors, 2)] + [tuple(bands)] * (len(bands) > 2)
    gated = [
        *build_hypotheses([(feedforward,)], _WINDOW_PRIORS[0]),
        *build_hypotheses(ranges, _WINDOW_PRIORS[1]),
        *build_hypotheses(mixtures, _WINDOW_PRIORS[2], is_mixture=True),
    ]
    taus = [tau for tau in TIME_CONSTANTS if tau >= _MIN_WINDOW_TAU]
    prior = _WINDOW_PRIORS[3] / len(taus)
    return [
        *_combine_with_shapes(gated),
        *(Hypothesis((feedforward,), float(_WINDOW_PER_TAU * tau), prior, tau) for tau in taus),
    ]


def _combine_with_shapes(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    return [
        replace(hypothesis, shape_index=index, prior=hypothesis.prior * shape.prior)
        for hypothesis in hypotheses
        for index, shape in enumerate(HRF_SHAPES)
    ]
