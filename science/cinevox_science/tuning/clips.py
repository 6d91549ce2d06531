"""The clips for which a model predicts the highest and the lowest response, in stimulus time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding.hemodynamics import FeatureScores
from cinevox_science.tuning.profile import CLIP_NAMES

type Interval = tuple[str, float, float]
"""A video, and a start and a stop in seconds."""

_MIN_STRIDE_SECONDS = 1.0
_STRIDES_PER_CLIP = 4


@dataclass(frozen=True)
class ClipTable:
    """`bounds` (clip_count, 3) contains each clip's index in `videos`, its start and its duration.
    `scores` (clip_count, component_count) are the means of the concatenated spaces' scores."""

    videos: list[str]
    bounds: Array
    scores: Tensor


def build_clip_table(
    spaces: Sequence[FeatureScores], intervals: Sequence[Interval], clip_seconds: float
) -> ClipTable:
    """Cover `intervals` with overlapping clips. An interval that is shorter is one clip."""
    videos = list(dict.fromkeys(video for video, _, _ in intervals))
    video_indices = {video: index for index, video in enumerate(videos)}
    stride, bounds, scores = max(clip_seconds / _STRIDES_PER_CLIP, _MIN_STRIDE_SECONDS), [], []
    for video, start, stop in intervals:
        duration = min(clip_seconds, stop - start)
        clip_count = math.floor((stop - start - duration) / stride + 1.01)
        starts: Array = start + stride * np.arange(clip_count)
        bounds.append(np.column_stack(np.broadcast_arrays(video_indices[video], starts, duration)))
        scores.append(np.hstack([_average_scores(s, video, starts, duration) for s in spaces]))
    return ClipTable(videos, np.vstack(bounds), to_device(np.vstack(scores), copy=False))


def find_extreme_clips(table: ClipTable, weights: Tensor, clip_count: int) -> dict[str, Array]:
    """Return the clip arrays of `Tuning` for `weights` (component_count, voxel_count)."""
    responses = matmul(weights.T, table.scores.T)
    # No clip overlaps more than this number of others.
    candidate_count = min(clip_count * 2 * _STRIDES_PER_CLIP, len(table.bounds))
    parts = []
    for is_largest in (True, False):
        values, indices = map(to_numpy, torch.topk(responses, candidate_count, largest=is_largest))
        candidates = np.dstack([table.bounds[indices], values])
        parts.append(_select_disjoint_clips(candidates, clip_count))
    return dict(zip(CLIP_NAMES, np.concatenate(parts).transpose(2, 0, 1), strict=True))


def _select_disjoint_clips(candidates: Array, clip_count: int) -> Array:
    """Greedily select from `candidates` (voxel_count, candidate_count, 4), which are in order of
    rank. Returns (clip_count, voxel_count, 4), with NaN if there are too few."""
    videos, starts, durations, _ = candidates.transpose(2, 0, 1)
    is_available, selected = np.ones(starts.shape, bool), []
    for _ in range(clip_count):
        clips = candidates[np.arange(len(candidates)), is_available.argmax(1)]
        selected.append(np.where(is_available.any(1, keepdims=True), clips, np.nan))
        video, start, duration, _ = clips.T[..., None]
        overlaps = np.minimum(starts + durations, start + duration) - np.maximum(starts, start)
        is_available &= (videos != video) | (overlaps < 1e-6)
    return np.array(selected)


def _average_scores(space: FeatureScores, video: str, starts: Array, duration: float) -> Array:
    """Weight each row by its time within each clip. The last row extends to the video's end."""
    scores = space.scores[video]
    times: Array = np.array([starts, starts + duration]) - space.offset
    edges: Array = np.maximum(times * space.rate + 0.5, 0)
    rows: Array = np.minimum(edges.astype(int), len(scores) - 1)
    first_row = rows.min()
    sums: Array = np.cumsum(scores[first_row : rows.max() + 1], 0, np.float64)[rows - first_row]
    remainders: Array = rows + 1 - edges
    integrals: Array = sums - remainders[..., None] * scores[rows]
    row_counts = np.maximum(edges[1] - edges[0], 1e-9)[:, None]
    return np.asarray((integrals[1] - integrals[0]) / row_counts, np.float32)
