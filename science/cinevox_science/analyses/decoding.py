"""Identify the time in the test videos that each response comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.alignment.transforms import compute_common_responses
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.cross_validation import CrossValidation
from cinevox_science.analyses.evaluation import select_test_volumes
from cinevox_science.analyses.model import FittedModel
from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.analyses.validation import check_decoding, check_fold_decoding
from cinevox_science.arrays import Array, Matrix, iter_column_blocks
from cinevox_science.encoding.fitting import apply_weights
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.statistics.identification import (
    Identification,
    identify_windows,
    select_best_voxels,
)
from cinevox_science.timing.recordings import Recording, list_videos, split_recordings
from cinevox_science.timing.repeats import group_repeats


@dataclass(frozen=True, kw_only=True, repr=False)
class Decoding(AnalysisResult):
    """`similarity` is (observed windows, predicted windows), and `rank` is 1 where the true window
    came first. `scores` has `accuracy`, `chance`, `p` and the other summary values of /decode."""

    similarity: Array
    rank: Array
    scores: dict[str, float]


def decode_responses(
    model: FittedModel,
    features: Mapping[str, FeatureSet],
    recordings: Sequence[Recording],
    *,
    window: int,
    voxel_count: int,
    alignment: Alignment | None = None,
    progress: Progress = ignore_progress,
) -> Decoding:
    """Match windows of `window` volumes, on the `voxel_count` voxels that cross-validated best."""
    recordings, notes = select_test_volumes(model, recordings, alignment)
    check_decoding(recordings, window)
    spaces = model.project_videos(
        features, list_videos(recordings), scale_progress(progress, 0, 0.7)
    )
    runs, responses = split_recordings(recordings)
    groups = [PreprocessedRepeats(group, responses, model.detrend) for group in group_repeats(runs)]
    mask = np.isin(np.arange(len(model.cv_r)), select_best_voxels(model.cv_r, voxel_count))
    blocks = [block for block in iter_column_blocks(len(mask), 2000) if mask[block].any()]
    all_weights, _ = model.get_weights()
    weights = np.hstack([all_weights[:, block][:, mask[block]] for block in blocks])
    alignment = model.resolve_alignment(alignment)

    def read_observed(group: PreprocessedRepeats) -> Array:
        if alignment:
            subjects, transforms = (
                [r.subject for r in recordings],
                alignment.common_space.transforms,
            )
            return compute_common_responses(group, subjects, transforms)[:, mask]
        return np.hstack([group.read_repeats(block).mean(0)[:, mask[block]] for block in blocks])

    predicted = [apply_weights(g.build_design(spaces, model.hemodynamics), weights) for g in groups]
    observed = np.vstack([read_observed(group) for group in groups])
    lengths = [length for group in groups for length in group.repeat_group.segment_lengths]
    if sum(max(0, length - window + 1) for length in lengths) < 2:
        raise InputError(f"A `window` of {window} leaves under 2 candidates. {' '.join(notes)}")
    identification = identify_windows(observed, np.vstack(predicted), lengths, window)
    return Decoding(**vars(identification), notes=notes)


def decode_folds(result: CrossValidation, *, window: int, voxel_count: int) -> Decoding:
    """Decode each fold's test volumes, on the voxels that its training data select.

    The candidates are the fold's own windows, since the other folds' predictions were fitted to
    its responses. `similarity` is NaN between folds.
    """
    check_fold_decoding(result.runs, result.repeated_seconds, window)
    if np.isnan(fold_cv_r := result.fold_cv_r[:, :]).all():
        raise InputError(
            "A cross-validation with an `alignment` has no training accuracy in the subject's "
            "voxels to select them by. Decode with a common `model`."
        )
    row_runs = np.repeat(np.arange(len(result.runs)), [run["volumes"] for run in result.runs])
    row_folds = np.array([run["fold"] for run in result.runs])[row_runs]
    identifications = []
    for fold_number, cv_r in enumerate(fold_cv_r, 1):
        voxel_indices = select_best_voxels(np.where(np.isnan(result.r), np.nan, cv_r), voxel_count)
        observed, predicted = (
            _read_columns(series, voxel_indices) for series in (result.measured, result.prediction)
        )
        rows = np.flatnonzero((row_folds == fold_number) & np.isfinite(observed).any(1))
        # A segment ends with its run, or at excluded volumes.
        segments = np.split(rows, np.flatnonzero(np.diff(rows + row_runs[rows]) > 1) + 1)
        lengths = [len(segment) for segment in segments]
        if sum(max(0, length - window + 1) for length in lengths) < 2:
            raise InputError(
                f"A `window` of {window} leaves fold {fold_number} under 2 candidates."
            )
        identifications.append(identify_windows(observed[rows], predicted[rows], lengths, window))
    return _merge_identifications(identifications)


def _read_columns(matrix: Matrix, column_indices: Array) -> Array:
    row_count, column_count = matrix.shape
    mask = np.isin(np.arange(column_count), column_indices)
    blocks = [block for block in iter_column_blocks(column_count, row_count) if mask[block].any()]
    return np.hstack([matrix[:, block][:, mask[block]] for block in blocks])


def _merge_identifications(folds: Sequence[Identification]) -> Decoding:
    """Average over all windows. `p` applies each circular time shift to all folds."""
    counts, rank = [len(fold.rank) for fold in folds], np.concatenate([f.rank for f in folds])
    shifts, hit_counts = np.arange(min(counts)), np.zeros(min(counts))
    for fold, count in zip(folds, counts, strict=True):
        errors = (fold.similarity.argmax(1) - np.arange(count)) % count
        hit_counts += np.bincount(errors, minlength=count)[shifts]
    scores = {
        name: float(np.average([fold.scores[name] for fold in folds], weights=counts))
        for name in ("accuracy", "chance", "accuracy_within_one", "chance_within_one")
    }
    scores |= {
        "median_rank": float(np.median(rank)),
        "p": float(np.mean(hit_counts >= np.sum(rank == 1))),
        "candidates": round(len(rank) / len(folds)),
        "voxels": min(fold.scores["voxels"] for fold in folds),
    }
    similarity = np.full((len(rank), len(rank)), np.nan, np.float32)
    for fold, stop, count in zip(folds, np.cumsum(counts), counts, strict=True):
        similarity[stop - count : stop, stop - count : stop] = fold.similarity
    return Decoding(similarity=similarity, rank=rank, scores=scores)
