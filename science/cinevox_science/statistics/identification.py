"""Decoding as identification of the time window of the test stimulus that evoked a response."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import matmul
from cinevox_science.errors import InputError


@dataclass(frozen=True)
class Identification:
    """The result of `identify_windows`.

    Attributes:
        similarity: (window_count, window_count), observed by predicted.
        rank: (window_count,), the 1-based rank of the true window; ties count against it.
        scores: Summary values. `p` compares the accuracy with that of all circular time shifts.
    """

    similarity: Array
    rank: Array
    scores: dict[str, float]


def select_best_voxels(cv_r: Array, voxel_count: int) -> Array:
    """Return the sorted indices of the `voxel_count` voxels with the highest finite `cv_r`."""
    ranked_indices = np.argsort(-np.nan_to_num(cv_r, nan=-np.inf), kind="stable")
    return np.sort(ranked_indices[: min(voxel_count, int(np.isfinite(cv_r).sum()))])


def identify_windows(
    observed: Array, predicted: Array, volume_counts: Sequence[int], window_size: int
) -> Identification:
    """Match windows of `window_size` volumes. `observed` and `predicted` are (volume_count,
    voxel_count), concatenated over runs of `volume_counts`. A window lies within one run."""
    usable_mask = np.isfinite(observed).all(0) & np.isfinite(predicted).all(0)
    if usable_mask.sum() * window_size < 3:
        raise InputError(f"Only {usable_mask.sum()} selected voxels are usable in the test runs.")
    observed, predicted = observed[:, usable_mask], predicted[:, usable_mask]
    run_ids = np.repeat(np.arange(len(volume_counts)), volume_counts)
    starts = np.flatnonzero(run_ids[: len(run_ids) - window_size + 1] == run_ids[window_size - 1 :])
    similarity = _correlate_windows(observed, predicted, starts, window_size)

    window_count, rank = len(starts), (similarity >= similarity.diagonal()[:, None]).sum(1)
    shifts = (similarity.argmax(1) - np.arange(window_count)) % window_count
    near_mask = (np.abs(starts - starts[:, None]) <= 1) & (run_ids[starts] == run_ids[starts, None])
    near_r, far_r = (np.where(mask, similarity, -np.inf).max(1) for mask in (near_mask, ~near_mask))
    scores = {
        "accuracy": np.mean(rank == 1),
        "chance": 1 / window_count,
        "accuracy_within_one": np.mean(near_r > far_r),
        "chance_within_one": near_mask.mean(),
        "median_rank": np.median(rank),
        "p": np.mean(np.bincount(shifts, minlength=window_count) >= np.sum(rank == 1)),
        "candidates": window_count,
        "voxels": usable_mask.sum(),
    }
    return Identification(similarity, rank.astype(np.int32), scores)


def _correlate_windows(a: Array, b: Array, starts: Array, window_size: int) -> Array:
    """Return Pearson's r between flattened windows, from the dot products of single volumes."""
    products, value_count = to_numpy(matmul(to_device(a), to_device(b).T)), window_size * a.shape[1]
    dot_products = sum(products[np.ix_(starts + lag, starts + lag)] for lag in range(window_size))

    def compute_sums_and_norms(series: Array) -> tuple[Array, Array]:
        sums, squares = (
            np.convolve(values.sum(1, np.float64), np.ones(window_size), "valid")[starts]
            for values in (series, series**2)
        )
        squared_norms: Array = squares - sums**2 / value_count
        norms = np.sqrt(squared_norms.clip(min=1e-30))
        return sums.astype(np.float32), norms.astype(np.float32)

    (sums_a, norms_a), (sums_b, norms_b) = map(compute_sums_and_norms, (a, b))
    centered_products = dot_products - np.outer(sums_a, sums_b / value_count)
    return np.asarray(centered_products / norms_a[:, None] / norms_b, np.float32)
