"""Score a model on all recordings, by fitting it without each fold in turn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.basis import reduce_features
from cinevox_science.analyses.evaluation import Evaluation, HeldOutFold, evaluate_folds
from cinevox_science.analyses.model import fit_model
from cinevox_science.analyses.pooling import RidgeMethod
from cinevox_science.analyses.result import Groups, find_regions, generate_result_id
from cinevox_science.analyses.validation import check_cross_validation, count_repeated_seconds
from cinevox_science.arrays import Array, Matrix, MemorySink, Sink
from cinevox_science.encoding.embedding import embed_features
from cinevox_science.encoding.hemodynamics import Hemodynamics
from cinevox_science.encoding.responses import ResponseCache
from cinevox_science.encoding.smoothing import TemporaryFileSink
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.geometry.regions import Atlas
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.statistics.dependence import FOLD_NULL_SCALE
from cinevox_science.statistics.evaluation import NullMethod
from cinevox_science.timing.recordings import (
    Recording,
    list_runs,
    list_training_rows,
)
from cinevox_science.timing.repeats import group_repeats
from cinevox_science.timing.splits import DEFAULT_MAX_FOLD_COUNT, OuterFold, split_into_folds


@dataclass(frozen=True, kw_only=True, repr=False)
class CrossValidation(Evaluation):
    """An evaluation in which each row of `runs` was predicted by the model of its `fold`.

    Attributes:
        fold_unit: What each of the `folds` held out: "run", "video" or "block".
        fold_hrf_peaks: Each fold's HRF peak in seconds; `hrf_peak` is their median.
        fold_cv_r: (fold_count, voxel_count), the accuracy within each fold's training data.
        repeated_seconds: The most video that one fold tests twice, other than in repeats.
        recordings: The recordings as given, which `detrend` applies to.
    """

    folds: int
    fold_unit: str
    fold_hrf_peaks: list[float | None]
    fold_cv_r: Matrix
    detrend: bool
    repeated_seconds: float


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options of `reduce_features` and `fit_model`."""

    candidates: Sequence[Hemodynamics]
    variance: float
    scaling: str
    detrend: bool
    per_layer: bool
    smoothing: bool
    ridge: RidgeMethod


def cross_validate_model(
    spaces: Mapping[str, FeatureSet],
    recordings: Sequence[Recording],
    options: FitOptions,
    *,
    pool: Sequence[Recording] = (),
    alignment: Alignment | None = None,
    max_fold_count: int = DEFAULT_MAX_FOLD_COUNT,
    atlas: Atlas | None = None,
    groups: Groups = None,
    null_method: NullMethod = "phase",
    unique_variance: bool = False,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> CrossValidation:
    """Cross-validate one subject's `recordings`. `spaces` has, by label, the features of their
    videos and of the pool's. Each fold selects its own bases, HRF and penalties."""
    aligned = alignment.training if alignment else ()
    check_cross_validation(recordings, pool, aligned, len(spaces), unique_variance)
    find_regions(atlas, groups, recordings[0].space)  # Rejects an invalid atlas before the fits.
    unit, splits = split_into_folds(recordings, pool, max_fold_count)
    embedded = {}
    for index, (label, space) in enumerate(spaces.items()):
        fractions = 0.2 * index / len(spaces), 0.2 * (index + 1) / len(spaces)
        embedded[label] = embed_features(space, scale_progress(progress, *fractions))
    cache, folds, fit_stop = ResponseCache(), [], 0.4 if unique_variance else 0.85
    select_step = partial(scale_progress, scale_progress(progress, 0.2, fit_stop))
    for index, split in enumerate(splits):
        step = select_step(index / len(splits), (index + 1) / len(splits))
        try:
            folds.append(_fit_fold(embedded, split, options, alignment, cache, step))
        except InputError as error:
            names = ", ".join(dict.fromkeys(run.name for run in list_runs(split.test)))
            raise InputError(f"In fold {index + 1}, which tests on {names}: {error}") from error
    models = [fold.model for fold in folds]
    evaluation = evaluate_folds(
        folds,
        atlas=atlas,
        groups=groups,
        alignment=alignment,
        null_method=null_method,
        unique_variance=unique_variance,
        null_scale=np.full(len(recordings[0].space.positions), FOLD_NULL_SCALE),
        cache=cache,
        create_sink=create_sink,
        progress=scale_progress(progress, fit_stop, 1),
    )
    fold_numbers = [
        number
        for number, split in enumerate(splits, 1)
        for _ in group_repeats(list_runs(split.test))
    ]
    id = generate_result_id("cross_validation")
    evaluation = replace(
        evaluation,
        id=id,
        model=id,
        recordings=recordings,
        runs=[run | {"fold": n} for run, n in zip(evaluation.runs, fold_numbers, strict=True)],
        notes=[
            *_list_fit_notes(folds),
            *_list_exclusion_notes(recordings, splits),
            *evaluation.notes,
        ],
    )
    return CrossValidation(
        **{field.name: getattr(evaluation, field.name) for field in fields(evaluation)},
        folds=len(folds),
        fold_unit=unit,
        fold_hrf_peaks=[model.hrf_peak for model in models],
        fold_cv_r=np.array([_get_subject_cv_r(fold) for fold in folds], np.float32),
        detrend=options.detrend,
        repeated_seconds=max(count_repeated_seconds(split.test) for split in splits),
    )


def _fit_fold(
    spaces: Mapping[str, FeatureSet],
    split: OuterFold[Recording],
    options: FitOptions,
    alignment: Alignment | None,
    cache: ResponseCache,
    progress: Progress,
) -> HeldOutFold:
    reductions, features, labels = {}, {}, []
    for label, space in spaces.items():
        rows = list_training_rows([*split.training, *split.pool], space.rate)
        for layer in space.unit_counts if options.per_layer else [None]:
            name = "/".join(filter(None, (label, layer)))
            reductions[name] = reduce_features(
                space,
                rows,
                variance=options.variance,
                scaling=options.scaling,
                layer=layer,
                sink=TemporaryFileSink(),
            )
            features[name] = space
            labels.append(label)
    model = fit_model(
        reductions,
        split.training,
        options.candidates,
        combination="best" if options.per_layer else "joint",
        detrend=options.detrend,
        smoothing=options.smoothing,
        alignment=alignment,
        ridge=options.ridge,
        pool=split.pool,
        space_labels=labels,
        cache=cache,
        create_sink=TemporaryFileSink,
        progress=progress,
    )
    return HeldOutFold(model, features, split.test)


def _get_subject_cv_r(fold: HeldOutFold) -> Array:
    """A common model's `cv_r` is of the common space, and is NaN in the subject's voxels."""
    voxel_count = len(fold.recordings[0].space.positions)
    return np.full(voxel_count, np.nan) if fold.model.alignment else fold.model.cv_r


def _list_fit_notes(folds: Sequence[HeldOutFold]) -> list[str]:
    """Return the models' notes. One that only some folds have names them."""
    fold_numbers: dict[str, list[str]] = {}
    for number, fold in enumerate(folds, 1):
        # A common model is scored in the subject's voxels, and the evaluation counts the excluded.
        for note in fold.model.notes:
            if "of the common space" not in note and "were excluded and are NaN" not in note:
                fold_numbers.setdefault(note, []).append(str(number))
    input_notes = [note for fold in folds for r in fold.recordings for note in r.notes]
    return [
        note
        if len(numbers) == len(folds) or note in input_notes
        else f"Fold {', '.join(numbers)}: {note}"
        for note, numbers in fold_numbers.items()
    ]


def _list_exclusion_notes(
    recordings: Sequence[Recording], splits: Sequence[OuterFold[Recording]]
) -> list[str]:
    test_runs = [run for split in splits for run in list_runs(split.test)]
    total_count, scored_count = (
        sum(len(group.times) * len(group.repeats) for group in group_repeats(runs))
        for runs in (list_runs(recordings), test_runs)
    )
    note = (
        f"{total_count - scored_count:,} of {total_count:,} volumes were used for training only: "
        "they respond to video that recurs in several folds, or lie in spans too short to score."
    )
    return [note] if scored_count < total_count else []
