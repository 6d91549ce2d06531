"""Detection of video intervals that show the same frames, or sound, in the same order.

Matching is on the change between consecutive moments as well as on appearance, so static frames
match nothing, and equal frames in another order do not match. Each second proposes its nearest
reference time, and that alignment is then extended and verified.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import BLOCK_ELEMENT_COUNT, Array
from cinevox_science.formats.fingerprint import DESCRIPTOR_SIZE, SAMPLE_RATE, SOUND_VIEW_INDEX
from cinevox_science.timing.runs import Run, VideoInterval, merge_intervals
from cinevox_science.timing.runs import VideoCopy as VideoCopy
from cinevox_science.timing.shared_clips import find_declared_copies

# Samples are averaged, so that offsets of a fraction of a sample still match.
_WINDOW_SIZE = 3
# Squared norms, in 8-bit levels: of compression noise, and of the smallest change that counts.
_NOISE_ENERGY, _MIN_CHANGE_ENERGY = 0.25 * DESCRIPTOR_SIZE, 0.5 * DESCRIPTOR_SIZE
_MIN_CHANGE_SIMILARITY, _MIN_APPEARANCE_SIMILARITY = 0.7, 0.85
# A match ends where this many of `SAMPLE_RATE` consecutive samples differ.
_MISMATCH_COUNT_LIMIT = 4
# (seconds, mean change similarity, median appearance similarity): a shorter match must be closer.
_ACCEPTANCE_THRESHOLDS = ((5.0, 0.85, 0.9), (2.0, 0.9, 0.998))
# A title card has two changes, or fades: its onset and its offset.
_MIN_CHANGE_COUNT, _MAX_CHANGE_COUNT = 5, 64
_SAME_DIRECTION_SIMILARITY = 0.9
_MIN_LAG_SECONDS = 5
_BACKGROUND_SAMPLE_COUNT, _MIN_CHANCE_RATE = 4096, 1e-5
# A search key sums the changes of consecutive seconds, each under its own permutation. The next
# keys are added with a small weight, to break ties in stimuli that consist of a few images.
_KEY_SECONDS, _CONTEXT_KEY_COUNT, _CONTEXT_WEIGHT = 4, 7, 0.1
_KEY_SHAPE = _KEY_SECONDS + _CONTEXT_KEY_COUNT, DESCRIPTOR_SIZE
_KEY_PERMUTATIONS = np.random.default_rng(0).random(_KEY_SHAPE).argsort(1)
_KEY_SIGNS = np.random.default_rng(1).choice(np.float32([-1, 1]), _KEY_SHAPE)


@dataclass(frozen=True)
class _Modality:
    """`dependence_factor` is how much the dependence of consecutive changes inflates surprisal."""

    view_indices: slice
    dependence_factor: float


_PICTURE = _Modality(slice(SOUND_VIEW_INDEX), 2)
# The analysis window spreads one transition between sounds over several distinct changes.
_SOUND = _Modality(slice(SOUND_VIEW_INDEX, None), 4)


@dataclass(frozen=True, eq=False)
class _View:
    """One view of a fingerprint. `indices` are the changing samples inside `intervals`."""

    video: str
    intervals: Sequence[VideoInterval]
    descriptors: Array
    indices: Array

    @property
    def change_count(self) -> int:
        return _count_changes(self.descriptors)

    def compute_directions(self, indices: Array) -> Array:
        """Return the changes at `indices` as unit vectors, or shorter ones near the noise."""
        _, changes = _compute_moments(self.descriptors, 0, self.change_count)
        return _normalize_rows(changes[indices], _NOISE_ENERGY)

    def compute_keys(self, indices: Array) -> Array:
        directions = self.compute_directions(np.arange(self.change_count))
        keys = _sum_permuted(directions, SAMPLE_RATE, range(_KEY_SECONDS))
        step = _KEY_SECONDS * SAMPLE_RATE
        context = _sum_permuted(keys[step:], step, range(_KEY_SECONDS, len(_KEY_SIGNS)))
        keys[: len(context)] += _CONTEXT_WEIGHT * context
        return _normalize_rows(keys[indices], 1e-6)


class _ReferenceIndex:
    """The changing samples of `views`, in order of video and time."""

    def __init__(self, views: Sequence[_View]) -> None:
        self.views = views
        sizes = [len(view.indices) for view in views]
        view_numbers = np.repeat(np.arange(len(views)), sizes)
        indices = np.concatenate([view.indices for view in views])
        self._video_numbers = {v: n for n, v in enumerate(dict.fromkeys(v.video for v in views))}
        positions = np.concatenate([self._to_positions(v.video, v.indices) for v in views])
        order = np.argsort(positions, kind="stable")
        self._positions = positions[order]
        self._view_numbers, self._indices = view_numbers[order], indices[order]
        self._keys = np.concatenate([view.compute_keys(view.indices) for view in views])[order]
        self.seconds = len(indices) / SAMPLE_RATE
        rng, fraction = np.random.default_rng(0), _BACKGROUND_SAMPLE_COUNT / len(indices)
        samples = [(v, v.indices[rng.random(len(v.indices)) < fraction]) for v in views]
        self._background = np.concatenate([v.compute_directions(i) for v, i in samples])
        self._background_positions = np.concatenate(
            [self._to_positions(view.video, sample) for view, sample in samples]
        )

    def _to_positions(self, video: str, indices: Array) -> Array:
        return np.asarray((self._video_numbers[video] << 32) + indices, np.int64)

    def iter_nearest(
        self, view: _View, indices: Array, is_earlier_only: bool
    ) -> Iterator[tuple[int, _View, int]]:
        """Yield each of `indices` of `view`, with the nearest reference's view and index."""
        limits = np.full(len(indices), len(self._keys))
        if is_earlier_only:
            latest = self._to_positions(view.video, indices - _MIN_LAG_SECONDS * SAMPLE_RATE)
            limits = np.searchsorted(self._positions, latest, "right")
        indices, limits = indices[limits > 0], limits[limits > 0]
        keys = view.compute_keys(indices)
        batch_size = max(1, BLOCK_ELEMENT_COUNT // len(self._keys))
        for start in range(0, len(indices), batch_size):
            batch = slice(start, start + batch_size)
            first, last = limits[batch][[0, -1]]
            scores = keys[batch] @ self._keys[:last].T
            scores[:, first:][np.arange(first, last) >= limits[batch, None]] = -np.inf
            for index, row in zip(indices[batch], scores.argmax(1), strict=True):
                yield int(index), self.views[self._view_numbers[row]], int(self._indices[row])

    def compute_surprisal(self, directions: Array, video: str, start: int, stop: int) -> float:
        """Sum -log of the rate at which each of `directions` occurs in the references, outside the
        samples `start` to `stop` of `video`. The sign is ignored, because an image's offset
        follows from its onset. A match of `_MAX_CHANGE_COUNT` changes is never chance."""
        if len(directions) == _MAX_CHANGE_COUNT:
            return math.inf
        directions = _select_distinct(directions, _MIN_CHANGE_SIMILARITY, ignore_sign=True)
        first, last = self._to_positions(video, np.array([start, stop]))
        mask = (self._background_positions < first) | (self._background_positions >= last)
        is_similar = np.abs(directions @ self._background.T) > _MIN_CHANGE_SIMILARITY
        rates = (is_similar & mask).sum(1) / max(1, mask.sum())
        clipped_rates: Array = np.maximum(rates, _MIN_CHANCE_RATE)
        return float(-np.log(clipped_rates).sum())


def find_copies(runs: Sequence[Run], references: Sequence[Run] | None = None) -> list[VideoCopy]:
    """Find the intervals shown in `runs` whose frames are also shown in `references`.

    Without `references`, a source precedes its copy in `runs`, in order of video name and time.
    Videos that have no entry in any run's `fingerprints` or `shared_clips` are ignored.

    If a stimulus is a sound file, sound is compared too. Among films it is not, since different
    films may share their music.
    """
    all_runs = [*runs, *(references or ())]
    tables = locate_fingerprints(all_runs)
    shown_videos = {interval.video for run in all_runs for interval in run.intervals}
    fingerprints = {video: tables[video][video] for video in shown_videos & tables.keys()}
    copies = find_declared_copies(runs, references)
    copies += _match_views(runs, references, fingerprints, _PICTURE)
    if not all(fingerprint[0].any() for fingerprint in fingerprints.values()):
        copies += _match_views(runs, references, fingerprints, _SOUND)
    return copies


def _match_views(
    runs: Sequence[Run],
    references: Sequence[Run] | None,
    fingerprints: Mapping[str, Array],
    modality: _Modality,
) -> list[VideoCopy]:
    selected = {video: views[modality.view_indices] for video, views in fingerprints.items()}
    views = list(_iter_views(runs, selected))
    reference_views = views if references is None else list(_iter_views(references, selected))
    if not (views and reference_views):
        return []
    index, copies = _ReferenceIndex(reference_views), []
    # Stimuli that are drawn from a few images or tones match by chance.
    seconds = sum(len(view.indices) for view in views) / SAMPLE_RATE
    min_surprisal = modality.dependence_factor * math.log(max(seconds * index.seconds, 100))
    matched_masks: dict[str, Array] = {}
    for view in views:
        is_matched = matched_masks.setdefault(view.video, np.zeros(view.change_count, bool))
        _, first_rows = np.unique(view.indices // SAMPLE_RATE, return_index=True)
        rejected_stops: dict[tuple[_View, int], int] = {}
        for seed, source, source_seed in index.iter_nearest(
            view, view.indices[first_rows], references is None
        ):
            lag = source_seed - seed
            if is_matched[seed] or seed < rejected_stops.get((source, lag), 0):
                continue
            start, stop, directions = _extend_match(view, source, seed, lag)
            if not len(directions) or min_surprisal > index.compute_surprisal(
                directions, source.video, start + lag, stop + lag
            ):
                rejected_stops[source, lag] = stop
                continue
            for interval in source.intervals:
                first = max(start, round(interval.start * SAMPLE_RATE) - lag)
                last = min(stop, round(interval.stop * SAMPLE_RATE) - lag)
                if first < last:
                    is_matched[first:last] = True
                    matched = VideoInterval(view.video, first / SAMPLE_RATE, last / SAMPLE_RATE)
                    copies.append(VideoCopy(matched, source.video, lag / SAMPLE_RATE))
    return copies


def locate_fingerprints(runs: Iterable[Run]) -> dict[str, Mapping[str, Array]]:
    """Return, by video, the `fingerprints` of a run that contain it. None is loaded."""
    tables = {id(run.fingerprints): run.fingerprints for run in runs}
    return {video: table for table in tables.values() for video in table}


def _iter_views(runs: Iterable[Run], fingerprints: Mapping[str, Array]) -> Iterator[_View]:
    """Yield the views of `fingerprints` that change during `runs`."""
    intervals_by_video = defaultdict(list)
    for interval in merge_intervals(interval for run in runs for interval in run.intervals):
        intervals_by_video[interval.video].append(interval)
    for video, intervals in intervals_by_video.items():
        for descriptors in fingerprints.get(video, ()):
            if (change_count := _count_changes(descriptors)) <= 0:
                continue
            _, changes = _compute_moments(descriptors, 0, change_count)
            is_shown = np.zeros(change_count, bool)
            for interval in intervals:
                start, stop = (round(t * SAMPLE_RATE) for t in (interval.start, interval.stop))
                is_shown[start:stop] = True
            is_changing = np.vecdot(changes, changes) > _MIN_CHANGE_ENERGY
            if (indices := np.flatnonzero(is_shown & is_changing)).size:
                yield _View(video, intervals, descriptors, indices)


def _extend_match(view: _View, source: _View, seed: int, lag: int) -> tuple[int, int, Array]:
    """Compare sample i of `view` with i + `lag` of `source`, in both directions from `seed`.

    Returns the start and stop of the matching samples, without static ends, and the directions of
    their distinct changes. There are no directions if the match is too short, inexact or static.
    """
    min_index, max_index = max(0, -lag), min(view.change_count, source.change_count - lag)
    no_directions, radius = np.empty((0, DESCRIPTOR_SIZE), np.float32), 4 * SAMPLE_RATE
    while True:
        start, stop = max(min_index, seed - radius), min(max_index, seed + radius)
        means, changes = _compute_moments(view.descriptors, start, stop)
        source_means, source_changes = _compute_moments(source.descriptors, start + lag, stop + lag)
        change_similarity = _compute_similarity(changes, source_changes)
        appearance_similarity = _compute_similarity(_center(means), _center(source_means))
        is_match = change_similarity > _MIN_CHANGE_SIMILARITY
        is_match &= appearance_similarity > _MIN_APPEARANCE_SIMILARITY
        counts = np.convolve(~is_match, np.ones(SAMPLE_RATE))[SAMPLE_RATE // 2 :][: stop - start]
        breaks = np.flatnonzero(counts >= _MISMATCH_COUNT_LIMIT)
        if not is_match[seed - start]:
            return seed, seed, no_directions
        first = int(breaks[breaks < seed - start].max(initial=-1)) + 1
        last = int(breaks[breaks > seed - start].min(initial=stop - start))
        if (first or start == min_index) and (last < stop - start or stop == max_index):
            break
        radius *= 4
    rows = first + np.flatnonzero(np.vecdot(changes, changes)[first:last] > _MIN_CHANGE_ENERGY)
    matched_rows = rows[is_match[rows]]
    rows = rows[(rows >= matched_rows[0]) & (rows <= matched_rows[-1])]
    start, stop = start + int(rows[0]), start + int(rows[-1]) + 2 * _WINDOW_SIZE
    similarities = change_similarity[rows].mean(), np.median(appearance_similarity[rows])
    scores = np.array([(stop - start) / SAMPLE_RATE, *similarities])
    if not (scores >= _ACCEPTANCE_THRESHOLDS).all(1).any():
        return start, stop, no_directions
    directions = _normalize_rows(changes[matched_rows], 0)
    if len(_select_distinct(directions, _SAME_DIRECTION_SIMILARITY)) < _MIN_CHANGE_COUNT:
        return start, stop, no_directions
    return start, stop, _select_distinct(directions, _MIN_CHANGE_SIMILARITY)


def _select_distinct(directions: Array, max_similarity: float, ignore_sign: bool = False) -> Array:
    """Return each of `directions` that differs from the previous selected one."""
    first, *others = directions
    selected = [first]
    for direction in others:
        similarity = abs(direction @ selected[-1]) if ignore_sign else direction @ selected[-1]
        if len(selected) < _MAX_CHANGE_COUNT and similarity < max_similarity:
            selected.append(direction)
    return np.array(selected)


def _sum_permuted(rows: Array, step: int, permutation_indices: range) -> Array:
    """Return, for each row, the normalized sum of it and of later rows at intervals of `step`."""
    sums = np.zeros_like(rows)
    for term_index, index in enumerate(permutation_indices):
        term = rows[term_index * step :].take(_KEY_PERMUTATIONS[index], 1)
        sums[: len(term)] += term * _KEY_SIGNS[index]
    return _normalize_rows(sums, 1e-6)


def _count_changes(descriptors: Array) -> int:
    return len(descriptors) - 2 * _WINDOW_SIZE + 1


def _compute_moments(descriptors: Array, start: int, stop: int) -> tuple[Array, Array]:
    """Return the mean and the change, (stop - start, DESCRIPTOR_SIZE), of the two consecutive
    windows that begin at each sample from `start` to `stop`."""
    count = stop - start + _WINDOW_SIZE
    sums = descriptors[start : start + count].astype(np.float32)
    for offset in range(1, _WINDOW_SIZE):
        sums += descriptors[start + offset : start + offset + count]
    earlier, later = sums[:-_WINDOW_SIZE], sums[_WINDOW_SIZE:]
    return (earlier + later) / (2 * _WINDOW_SIZE), (later - earlier) / _WINDOW_SIZE


def _center(descriptors: Array) -> Array:
    """Subtract the spatial mean from the luminance and from the contrast."""
    channels = descriptors.reshape(len(descriptors), 2, -1)
    return np.asarray(channels - channels.mean(2, keepdims=True)).reshape(descriptors.shape)


def _compute_similarity(a: Array, b: Array) -> Array:
    """Return the cosines of corresponding rows. Rows that both are below the noise give 1."""
    energies = (np.vecdot(a, a) + _NOISE_ENERGY) * (np.vecdot(b, b) + _NOISE_ENERGY)
    return np.asarray((np.vecdot(a, b) + _NOISE_ENERGY) / np.sqrt(energies))


def _normalize_rows(rows: Array, noise_energy: float) -> Array:
    return np.asarray(rows / np.sqrt(np.vecdot(rows, rows) + noise_energy)[:, None])
