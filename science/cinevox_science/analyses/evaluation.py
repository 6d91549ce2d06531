"""Score a model on held-out recordings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import scipy  # Loads `scipy.stats`, which is slow to import, on first use.

from cinevox_science.alignment.transforms import Transform
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.model import FittedModel
from cinevox_science.analyses.result import AnalysisResult, Groups, find_regions, generate_result_id
from cinevox_science.analyses.validation import EvaluationInfo
from cinevox_science.arrays import Array, Matrix, MemorySink, Sink, iter_column_blocks
from cinevox_science.encoding.banded.fitting import list_column_spaces
from cinevox_science.encoding.fitting import FoldAssigner
from cinevox_science.encoding.layers import find_best_layer
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.encoding.responses import ResponseCache
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import Space
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.statistics.evaluation import (
    LazyPrediction,
    NullMethod,
    PredictionScores,
    Predictor,
    score_folds,
)
from cinevox_science.statistics.inference import SIGNIFICANT_Q, compute_nan_mean
from cinevox_science.statistics.layers import build_layer_columns, compute_layer_accuracy
from cinevox_science.statistics.partition import VariancePartition
from cinevox_science.statistics.tables import Row, build_accuracy_table
from cinevox_science.timing.folds import assign_folds
from cinevox_science.timing.recordings import (
    Recording,
    get_only_subject,
    list_videos,
    select_held_out_volumes,
    split_recordings,
)
from cinevox_science.timing.repeats import RepeatGroup, group_repeats

# With fewer permutations of its blocks, a test set cannot give a significant p.
_MIN_PERMUTATION_COUNT = 1000


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation(AnalysisResult, EvaluationInfo):
    """A model's held-out accuracy. Arrays are (voxel_count,) unless stated; NaN means excluded.

    Attributes:
        r, p, q: The correlation, its one-sided p, and its false discovery rate.
        r2: The explained fraction of the variance of `measured`. It is negative where the
            prediction is worse than zero.
        r2_split: (space_count, voxel_count), in the order of `features`; its rows sum to `r2`.
        r2_unique: In the same shape, the decrease in `r2` of the model fitted without each space.
        r2_shared: The part of `r2` that is unique to no space.
        p_split, q_split, p_unique, q_unique: One-sided tests across `segment_count` segments.
        winning_space: The largest row of `r2_split`, counted from 1; NaN unless `r2` is positive.
        space_weights, pool_weight: The model's, in the subject's voxels; their mean over folds.
        pooled_subjects: The other subjects whose recordings the model borrowed from.
        run_r: (repeat_group_count, voxel_count), in the order of `runs`.
        ceiling, ceiling_low, ceiling_high: The noise ceiling and its 95% range, given repeats.
        layer_r: (layer_count, voxel_count) of a `per_layer` model, whose `best_layer` was
            selected on the training data.
        prediction, measured: (volume_count, voxel_count), in z units. Volumes that were excluded
            because they respond to training video are NaN, or absent at the ends of a run.
        block_seconds: The length of the permuted blocks, if `null_method` is "block".
    """

    space: Space
    hrf_peak: float | None
    block_seconds: float | None
    runs: list[Row]
    r: Array
    run_r: Array
    p: Array
    q: Array
    ceiling: Array | None = None
    ceiling_low: Array | None = None
    ceiling_high: Array | None = None
    layer_r: Array | None = None
    best_layer: Array | None = None
    r2: Array | None = None
    r2_split: Array | None = None
    p_split: Array | None = None
    q_split: Array | None = None
    r2_unique: Array | None = None
    p_unique: Array | None = None
    q_unique: Array | None = None
    r2_shared: Array | None = None
    winning_space: Array | None = None
    space_weights: Array | None = None
    pool_weight: Array | None = None
    features: list[str] | None = None
    layers: list[str] | None = None
    segment_count: int | None = None
    pooled_subjects: Sequence[str] = ()
    prediction: Matrix
    measured: Matrix

    @property
    def null_method(self) -> NullMethod:
        return "phase" if self.block_seconds is None else "block"

    @property
    def significant(self) -> int:
        return int(np.sum(self.q < SIGNIFICANT_Q))

    @property
    def median_r(self) -> float:
        return float(np.nanmedian(self.r))

    @property
    def max_r(self) -> float:
        return float(np.nanmax(self.r))

    @property
    def min_q(self) -> float:
        return float(np.nanmin(self.q))


@dataclass(frozen=True)
class HeldOutFold:
    """A model, its `features` by reduction, and test `recordings` from `select_test_volumes`."""

    model: FittedModel
    features: Mapping[str, FeatureSet]
    recordings: Sequence[Recording]


def select_test_volumes(
    model: FittedModel, recordings: Sequence[Recording], alignment: Alignment | None
) -> tuple[list[Recording], list[str]]:
    """Validate test `recordings`. Return them without the responses to video that the fit, its
    pool or an alignment used, and notes."""
    model.check_test(recordings, alignment)
    aligned = [r for source in (model.alignment, alignment) if source for r in source.training]
    return select_held_out_volumes([*model.training, *model.pool, *aligned], recordings)


def evaluate_model(
    model: FittedModel,
    features: Mapping[str, FeatureSet],
    recordings: Sequence[Recording],
    *,
    atlas: Atlas | None = None,
    groups: Groups = None,
    alignment: Alignment | None = None,
    null_method: NullMethod = "phase",
    unique_variance: bool = False,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> Evaluation:
    recordings, exclusion_notes = select_test_volumes(model, recordings, alignment)
    evaluation = evaluate_folds(
        [HeldOutFold(model, features, recordings)],
        atlas=atlas,
        groups=groups,
        alignment=alignment,
        null_method=null_method,
        unique_variance=unique_variance,
        create_sink=create_sink,
        progress=progress,
    )
    evaluation.notes.extend(exclusion_notes)
    return evaluation


def evaluate_folds(
    folds: Sequence[HeldOutFold],
    *,
    atlas: Atlas | None = None,
    groups: Groups = None,
    alignment: Alignment | None = None,
    null_method: NullMethod = "phase",
    unique_variance: bool = False,
    null_scale: Array | None = None,
    assign_folds: FoldAssigner = assign_folds,
    cache: ResponseCache | None = None,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> Evaluation:
    """Score all `folds` as one evaluation. Their models have the same options and feature spaces.

    `null_scale` (voxel_count,) multiplies every null distribution and standard error, for folds
    that share training data. `unique_variance` refits each model without each space, with
    `assign_folds` and `cache` as in `fit_model`.
    """
    models, recordings = [f.model for f in folds], [r for f in folds for r in f.recordings]
    subject = get_only_subject(recordings, "Evaluate each alone, then summarize the group.")
    labels = models[0].features
    if unique_variance and not labels:
        raise InputError("`unique_variance` requires a model of several feature spaces; got 1.")
    weights, spaces = zip(*(model.get_weights(subject, alignment) for model in models), strict=True)
    regions = find_regions(atlas, groups, spaces[0])
    null_scale = np.ones(weights[0].shape[1]) if null_scale is None else null_scale
    partition_start = 0.3 if unique_variance else 0.8 if labels else 1
    predictors, repeats = [], []
    for index, fold in enumerate(folds):
        step = _select_step(scale_progress(progress, 0, 0.4 * partition_start), index, len(folds))
        projected = fold.model.project_videos(fold.features, list_videos(fold.recordings), step)
        predictors.append(Predictor(projected, fold.model.hemodynamics, weights[index]))
        runs, responses = split_recordings(fold.recordings)
        detrend = fold.model.detrend
        repeats.append([PreprocessedRepeats(g, responses, detrend) for g in group_repeats(runs)])
    step = scale_progress(progress, 0.4 * partition_start, partition_start)
    scores = score_folds(repeats, predictors, null_method, create_sink, step, null_scale)
    arrays, notes = scores.arrays, _list_notes(scores)
    arrays |= _average_model_fractions(models, subject, alignment)
    rows = build_accuracy_table(arrays, regions)
    if models[0].layer_weights:
        arrays |= _score_layers(scores, models, predictors, subject, alignment)
        if "best_layer" in arrays:
            for row, region in zip(rows, regions, strict=True):
                row |= build_layer_columns(region, list(models[0].reductions), arrays)
        else:
            notes.append("`best_layer` requires the training responses, which a saved model lacks.")
    for row, region in zip(rows, regions, strict=True):
        row["se"] *= compute_nan_mean(null_scale[region.voxel_indices])
        row["r2"] = compute_nan_mean(arrays["r2"][region.voxel_indices])
    partition = None
    if labels:
        indices = [_index_spaces(model, labels) for model in models]
        reduced, cache = [], cache or ResponseCache()
        for index, label in enumerate(labels if unique_variance else ()):
            label_step = _select_step(scale_progress(progress, 0.3, 0.9), index, len(labels))
            refitted = []
            for number, (model, predictor) in enumerate(zip(models, predictors, strict=True)):
                step = _select_step(label_step, number, len(models))
                model = model.refit_without(label, assign_folds, cache, step)
                kept = list(compress(predictor.spaces, indices[number] != index))
                matrix, _ = model.get_weights(subject, alignment)
                refitted.append(Predictor(kept, model.hemodynamics, matrix))
            reduced.append(LazyPrediction(repeats, refitted))
        column_spaces = [
            space_indices[list_column_spaces(predictor.spaces, predictor.hemodynamics)]
            for space_indices, predictor in zip(indices, predictors, strict=True)
        ]
        step = scale_progress(progress, 0.9, 1)
        partition = VariancePartition(scores, labels, column_spaces, reduced, null_scale, step)
        arrays |= partition.compute_arrays()
        for row, region in zip(rows, regions, strict=True):
            row |= partition.build_region_columns(region, arrays)
    peaks = [model.hrf_peak for model in models if model.hrf_peak is not None]
    return Evaluation(
        id=generate_result_id("evaluation"),
        model=models[0].id,
        recordings=recordings,
        repeat_groups=[_format_repeat_group(group) for group in scores.repeat_groups],
        hrf_peak=float(np.median(peaks)) if peaks else None,
        block_seconds=scores.permutation.block_seconds if scores.permutation else None,
        runs=[_summarize_repeat_group(group) for group in scores.repeat_groups],
        features=labels,
        layers=list(models[0].reductions) if models[0].layer_weights else None,
        segment_count=partition.segment_count if partition else None,
        pooled_subjects=sorted({name for model in models for name in model.pooled_subjects}),
        prediction=scores.prediction,
        measured=scores.measured,
        space=spaces[0],
        regions=rows,
        notes=notes,
        **arrays,
    )


def _select_step(progress: Progress, index: int, step_count: int) -> Progress:
    return scale_progress(progress, index / step_count, (index + 1) / step_count)


def _index_spaces(model: FittedModel, labels: list[str]) -> Array:
    """Return the index in `labels` of each entry of `model.project_videos`."""
    return np.tile([*map(labels.index, model.reduction_labels)], len(model.time_constants))


def _average_model_fractions(
    models: Sequence[FittedModel], subject: str, alignment: Alignment | None
) -> dict[str, Array]:
    """Return the mean `space_weights` and `pool_weight` of the `models` that have them."""
    arrays, alignment = {}, models[0].resolve_alignment(alignment)
    for name in ("space_weights", "pool_weight"):
        if values := [array for model in models if (array := getattr(model, name)) is not None]:
            arrays[name] = np.mean(np.array(values), 0)
            if alignment:
                transform = alignment.common_space.transforms[subject]
                arrays[name] = transform.average_by_voxel(arrays[name])
    return arrays


def _score_layers(
    scores: PredictionScores,
    models: Sequence[FittedModel],
    predictors: Sequence[Predictor],
    subject: str,
    alignment: Alignment | None,
) -> dict[str, Array]:
    """Return `layer_r` of `per_layer` models and, if it is available, the mode of `best_layer`."""
    by_fold, best_layers = [], []
    for model, predictor in zip(models, predictors, strict=True):
        layer_weights, best_layer = model.layer_weights, model.best_layer
        if resolved := model.resolve_alignment(alignment):
            transform = resolved.common_space.transforms[subject]
            layer_weights = [transform.to_subject_space(w[:, :]) for w in layer_weights]
            best_layer = _find_subject_best_layer(model, transform)
        pairs = zip(predictor.spaces, layer_weights, strict=True)
        by_fold.append([Predictor([space], model.hemodynamics, w) for space, w in pairs])
        best_layers += [] if best_layer is None else [best_layer]
    layer_r = [compute_layer_accuracy(scores, layer) for layer in zip(*by_fold, strict=True)]
    arrays = {"layer_r": np.array(layer_r)}
    if best_layers:
        arrays["best_layer"] = scipy.stats.mode(np.array(best_layers)).mode
    return arrays


def _find_subject_best_layer(model: FittedModel, transform: Transform) -> Array | None:
    """Cross-validate each layer on the common training responses, mapped to a subject's voxels.

    A voxel mixes dimensions of the common space, so it cannot inherit one dimension's best layer.
    """
    if (data := model.build_training_data()) is None:
        return None
    common_responses, is_usable = data.read_responses(slice(None))
    responses = np.zeros((len(common_responses), len(is_usable)), np.float32)
    responses[:, is_usable] = common_responses
    responses = transform.to_subject_space(responses)
    voxel_indices = np.flatnonzero(responses.std(0) > 0)
    layer_r = np.full((len(model.reductions), transform.voxel_count), np.nan, np.float32)
    for row, reduction in zip(layer_r, model.reductions.values(), strict=True):
        ridge = data.build_ridge([reduction.load_training_scores()], model.hemodynamics)
        for block in iter_column_blocks(len(voxel_indices), len(responses)):
            row[voxel_indices[block]] = ridge.solve(responses[:, voxel_indices[block]])[1].r
    return find_best_layer(layer_r)


def _summarize_repeat_group(group: RepeatGroup) -> Row:
    return {
        "videos": [event.video for event in group.events],
        "recordings": [repeat.run.name for repeat in group.repeats],
        "start": group.times[0],
        "tr": group.tr,
        "volumes": int(group.volume_offsets[-1]) + 1,
        **({"scored_volumes": len(group.times)} if _has_exclusions(group) else {}),
    }


def _has_exclusions(group: RepeatGroup) -> bool:
    return any(repeat.run.excluded_spans for repeat in group.repeats)


def _format_repeat_group(group: RepeatGroup) -> str:
    """The text is equal for equal volumes, in any order."""
    spans = ((repeat.run.name, repeat.run.volume_indices) for repeat in group.repeats)
    text = " + ".join(sorted(f"{name}[{span.start}:{span.stop}]" for name, span in spans))
    if not _has_exclusions(group):
        return text
    positions = min(group.repeats, key=lambda repeat: repeat.run.name).volume_positions
    segments = np.split(positions.round().astype(int), np.cumsum(group.segment_lengths)[:-1])
    return f"{text} (held-out volumes {', '.join(f'{s[0]}:{s[-1] + 1}' for s in segments)})"


def _list_notes(scores: PredictionScores) -> list[str]:
    notes, r, groups = [], scores.arrays["r"], scores.repeat_groups
    if excluded_count := np.isnan(r).sum():
        notes.append(
            f"{excluded_count:,} of {len(r):,} voxels were excluded and are NaN: they are constant "
            "or not finite in some run, or the model lacks them."
        )
    permutation_count = scores.permutation.permutation_count if scores.permutation else np.inf
    if permutation_count < _MIN_PERMUTATION_COUNT:
        notes.append(
            "The test runs are so short that p cannot fall below about "
            f"{1 / permutation_count:.2g}."
            " Significance requires 70 s of test data or more, in runs of at least 20 s."
        )
    if 0 < (repeated_count := sum(len(group.repeats) > 1 for group in groups)) < len(groups):
        notes.append(
            f"Only {repeated_count} of the {len(groups)} test videos have repeats. The ceiling "
            "covers those alone, so compare it with their rows of `run_r`, not with `r`."
        )
    return notes
