"""Evaluate the hypotheses of every map on a model's training data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.maps.likelihood.hypotheses import Hypothesis, UnitGroup
from cinevox_science.maps.likelihood.posterior import Likelihoods
from cinevox_science.maps.likelihood.segment import Segment
from cinevox_science.maps.likelihood.source import SegmentSource
from cinevox_science.progress import Progress, scale_progress

# Longer training data are split between runs, and the segments' log likelihoods are added.
_MAX_SEGMENT_SECONDS = 4096


@dataclass(frozen=True)
class UnitSource:
    """`features` of the training videos, and optionally each layer's `band_indices`."""

    features: FeatureSet
    band_indices: Mapping[str, Array] | None = None


def compute_likelihoods(
    hypotheses: Mapping[str, Sequence[Hypothesis]],
    sources: Mapping[str, UnitSource],
    groups: Sequence[PreprocessedRepeats],
    read_responses: Callable[[PreprocessedRepeats], Array],
    progress: Progress,
) -> dict[str, Likelihoods]:
    """Return the likelihoods of each map's `hypotheses`, whose unit groups name `sources`.

    `read_responses` returns the z-scores (volume_count, voxel_count) of one of `groups`.
    """
    # Maps share hypotheses that differ only in their value and prior.
    distinct = {h.key: h for h in chain.from_iterable(hypotheses.values())}
    segments, coordinates, table = list(_iter_segments(groups)), [], np.zeros(1, np.float32)
    for index, segment_groups in enumerate(segments):
        step = scale_progress(progress, index / len(segments), (index + 1) / len(segments))
        segment = _build_segment(sources, segment_groups, scale_progress(step, 0, 0.4))
        responses = segment.axes.T @ np.vstack([*map(read_responses, segment_groups)])
        step = scale_progress(step, 0.4, 1)
        table = table + segment.compute_log_likelihoods([*distinct.values()], responses, step)
        coordinates.append(responses / np.sqrt(np.square(responses).mean(1, keepdims=True)))
    unit_vectors = np.vstack(coordinates)
    unit_vectors /= np.linalg.norm(unit_vectors, axis=0)
    rows = {key: row for row, key in enumerate(distinct)}
    return {
        name: Likelihoods.from_hypotheses(
            name, members, table[[rows[h.key] for h in members]], unit_vectors
        )
        for name, members in hypotheses.items()
    }


def _build_segment(
    sources: Mapping[str, UnitSource], groups: Sequence[PreprocessedRepeats], progress: Progress
) -> Segment:
    timings, segment_sources = [group.repeat_group for group in groups], {}
    grams: dict[UnitGroup, Tensor] = {}
    for index, (name, source) in enumerate(sources.items()):
        segment_sources[name] = SegmentSource(name, source.features, timings)
        step = scale_progress(progress, index / len(sources), (index + 1) / len(sources))
        grams |= segment_sources[name].compute_grams(source.band_indices, step)
    return Segment(groups, segment_sources, grams)


def _iter_segments(groups: Sequence[PreprocessedRepeats]) -> Iterator[list[PreprocessedRepeats]]:
    """Split `groups` into the fewest consecutive parts of about equal duration."""
    durations = np.array([len(g.repeat_group.times) * g.repeat_group.tr for g in groups])
    segment_count = np.ceil(durations.sum() / _MAX_SEGMENT_SECONDS)
    indices = (np.cumsum(durations) - durations / 2) * segment_count // durations.sum()
    for index in np.unique(indices):
        yield [groups[group_index] for group_index in np.flatnonzero(indices == index).tolist()]
