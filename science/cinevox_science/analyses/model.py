"""Fit the voxel models of one subject, or of a common space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from cinevox_science.alignment.transforms import AlignedTrainingData
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.basis import Reduction
from cinevox_science.analyses.pooling import (
    RidgeMethod,
    check_ridge,
    select_mixing_volumes,
    select_voxels,
)
from cinevox_science.analyses.result import AnalysisResult, generate_result_id
from cinevox_science.analyses.validation import check_test_recordings
from cinevox_science.arrays import Array, Matrix, MemorySink, Sink
from cinevox_science.encoding.banded.fitting import fit_banded_voxels
from cinevox_science.encoding.fitting import FoldAssigner, TrainingData, VoxelModels, fit_voxels
from cinevox_science.encoding.hemodynamics import (
    CANONICAL_PEAK_SECONDS,
    PEAK_GRID,
    FeatureScores,
    Hemodynamics,
)
from cinevox_science.encoding.layers import (
    BestLayerWeights,
    compute_nested_r,
    find_best_layer,
    select_by_layer,
)
from cinevox_science.encoding.mixture import PenaltyMixture, select_mixtures
from cinevox_science.encoding.peak_selection import equalize_spaces, score_peaks
from cinevox_science.encoding.responses import ResponseCache
from cinevox_science.encoding.smoothing import (
    TemporaryFileSink,
    select_weights,
    smooth_spaces,
)
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.spec import SMOOTHING_TIME_CONSTANTS
from cinevox_science.geometry.matching import list_matching_notes
from cinevox_science.geometry.space import Space
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.timing.folds import assign_folds
from cinevox_science.timing.holdout import check_held_out
from cinevox_science.timing.recordings import (
    Recording,
    RecordingInfo,
    check_recordings,
    check_subject,
    list_runs,
    split_recordings,
)

# An alpha within this factor of an extreme candidate is at the edge: half a step of the plain grid.
_EDGE_RATIO = 10**0.25
# The `training_factor` of `compute_nested_r` that centers it on 0 for simulated noise, if one
# space's penalty is averaged: a fold's noise then has less effect on the other folds' terms.
_AVERAGED_TRAINING_FACTOR = 0.5


@dataclass(frozen=True, kw_only=True, repr=False)
class FittedModel(AnalysisResult):
    """Ridge weights from the components of `reductions` to voxels. Excluded voxels are NaN.

    Attributes:
        reductions: The feature spaces by name, in the order of the weights' rows.
        alpha, cv_r: Each voxel's penalty and cross-validated correlation, (voxel_count,).
        fraction_at_min_alpha, fraction_at_max_alpha: The fractions of the fitted voxels at each
            edge of the candidate alphas. With plain ridge, about half of those without signal take
            the maximum.
        weights: (delay_count * component_count, voxel_count), if the spaces were fitted jointly.
        layer_weights: Otherwise the weights of each space, with `layer_r`, (space_count,
            voxel_count), and each voxel's `best_layer`, counted from 1.
        time_constant: With smoothing, each voxel's choice among `time_constants`, in seconds. Its
            `weights` apply to the components smoothed with that constant.
        space_labels: The label of each reduction's feature space, if that is not its name.
        space_weights: With banded ridge on several spaces, each one's fraction of the fit to the
            training data, (space_count, voxel_count).
        pool, pool_weight: The other subjects' recordings, and the fraction (voxel_count,) of each
            voxel's predicted amplitude that comes from their model.
        mixture, pool_mixture: With banded ridge, the penalties that gave the weights. A band is
            one of `reductions` at one of `time_constants`, in the order of `project_videos`.
    """

    id: str
    reductions: Mapping[str, Reduction]
    hemodynamics: Hemodynamics
    hrf_peak_scores: dict[str, float] = field(default_factory=dict)
    detrend: bool
    training: Sequence[RecordingInfo]
    alignment: Alignment | None
    volumes: int
    space: Space
    alpha: Array
    cv_r: Array
    fraction_at_min_alpha: float | None = None
    fraction_at_max_alpha: float | None = None
    layer_r: Array | None = None
    best_layer: Array | None = None
    weights: Matrix | None = None
    layer_weights: Sequence[Matrix] = ()
    time_constants: tuple[float, ...] = (0.0,)
    time_constant: Array | None = None
    ridge: RidgeMethod = "plain"
    space_labels: Sequence[str] = ()
    space_weights: Array | None = None
    pool: Sequence[RecordingInfo] = ()
    pool_weight: Array | None = None
    mixture: PenaltyMixture | None = None
    pool_mixture: PenaltyMixture | None = None

    @property
    def reduction_labels(self) -> list[str]:
        """The label of each reduction's feature space."""
        unlabeled = [""] * len(self.reductions) if self.layer_weights else self.reductions
        return list(self.space_labels or unlabeled)

    @property
    def features(self) -> list[str] | None:
        """The labels of the feature spaces, if there are several."""
        labels = list(dict.fromkeys(self.reduction_labels))
        return labels if len(labels) > 1 else None

    @property
    def pooled_subjects(self) -> list[str]:
        return sorted({recording.subject for recording in self.pool})

    @property
    def subject(self) -> str | None:
        return None if self.alignment else self.training[0].subject

    @property
    def hrf_peak(self) -> float | None:
        has_peak = not (self.hemodynamics.delays or self.hemodynamics.is_convolved)
        return self.hemodynamics.peak if has_peak else None

    @property
    def components(self) -> int:
        return sum(reduction.components for reduction in self.reductions.values())

    @property
    def tr(self) -> float | None:
        """The repetition time in seconds, if all training runs have the same."""
        first, *others = {recording.run.tr for recording in self.training}
        return None if others else first

    def get_weights(
        self, subject: str | None = None, alignment: Alignment | None = None
    ) -> tuple[Matrix, Space]:
        """Return the weights of all spaces and their voxels: those of `subject` if one is given."""
        weights, delay_count = self.weights, max(1, len(self.hemodynamics.delays))
        if weights is None:
            assert self.best_layer is not None
            weights = BestLayerWeights(self.layer_weights, self.best_layer, delay_count)
        elif self.time_constant is not None:
            copy_numbers = np.searchsorted(self.time_constants, self.time_constant) + 1
            copies = [weights] * len(self.time_constants)
            weights = BestLayerWeights(copies, copy_numbers, delay_count)
        alignment = self.resolve_alignment(alignment)
        if subject is not None:
            check_subject(subject, alignment.spaces if alignment else [self.training[0].subject])
        if alignment is None or subject is None:
            return weights, self.space
        transform = alignment.common_space.transforms[subject]
        return transform.to_subject_space(weights[:, :]), alignment.spaces[subject]

    def resolve_alignment(self, alignment: Alignment | None) -> Alignment | None:
        """Return `alignment`, which must extend the model's, or else the model's own."""
        expected_id = self.alignment and self.alignment.space_id
        if alignment and alignment.space_id != expected_id:
            raise InputError(
                f"`alignment` has the space {alignment.space_id}; the model's is {expected_id}."
            )
        return alignment or self.alignment

    def check_test(self, recordings: Sequence[Recording], alignment: Alignment | None) -> None:
        check_recordings(recordings)
        alignment = self.resolve_alignment(alignment)
        training = [*self.training, *(self.alignment.training if self.alignment else ())]
        check_test_recordings(recordings, training, alignment.training if alignment else ())
        if self.pool:
            check_held_out(list_runs([*training, *self.pool]), list_runs(recordings))

    def project_videos(
        self, features: Mapping[str, FeatureSet], videos: Sequence[str], progress: Progress
    ) -> list[FeatureScores]:
        """Score `videos` in each space, at each of `time_constants`. `features` has the keys of
        `reductions`."""
        count = len(self.reductions)
        spaces = [
            reduction.project_videos(
                features[name], videos, scale_progress(progress, index / count, (index + 1) / count)
            )
            for index, (name, reduction) in enumerate(self.reductions.items())
        ]
        return [space for group in smooth_spaces(spaces, self.time_constants) for space in group]

    def build_training_data(self) -> TrainingData | None:
        """Return None if the model was loaded without its training responses."""
        recordings = [recording for recording in self.training if isinstance(recording, Recording)]
        return (
            _build_training_data(recordings, self.alignment, self.detrend) if recordings else None
        )

    def build_pool_data(self) -> TrainingData | None:
        """Return None if the model has no pool, or was loaded without its responses."""
        pool = [recording for recording in self.pool if isinstance(recording, Recording)]
        return _build_pool_data(pool, self.space, self.alignment, self.detrend) if pool else None

    def refit_without(
        self, label: str, assign_folds: FoldAssigner, cache: ResponseCache, progress: Progress
    ) -> "FittedModel":
        """Fit the same data with the same HRF and options, without the feature space `label`."""
        recordings, pool = (
            [recording for recording in part if isinstance(recording, Recording)]
            for part in (self.training, self.pool)
        )
        if not recordings:
            raise InputError(
                "`unique_variance` refits the model, which requires the training responses. A "
                "saved or imported model lacks them."
            )
        pairs = zip(self.reductions.items(), self.reduction_labels, strict=True)
        return fit_model(
            {name: reduction for (name, reduction), other in pairs if other != label},
            recordings,
            [self.hemodynamics],
            combination="best" if self.layer_weights else "joint",
            detrend=self.detrend,
            smoothing=len(self.time_constants) > 1,
            alignment=self.alignment,
            ridge=self.ridge,
            pool=pool,
            assign_folds=assign_folds,
            cache=cache,
            create_sink=TemporaryFileSink,
            progress=progress,
        )


def list_hrf_candidates(
    hemodynamics: str, hrf_peak: float | None, delays: Sequence[float] | None
) -> list[Hemodynamics]:
    """`hrf_peak` and `delays` are in seconds."""
    if hemodynamics == "none":
        return [Hemodynamics(is_convolved=True)]
    if delays:
        return [Hemodynamics(delays=tuple(delays))]
    peak = CANONICAL_PEAK_SECONDS if hemodynamics == "canonical" else hrf_peak
    return [Hemodynamics(candidate) for candidate in ([peak] if peak else PEAK_GRID)]


def fit_model(
    reductions: Mapping[str, Reduction],
    recordings: Sequence[Recording],
    candidates: Sequence[Hemodynamics],
    *,
    combination: Literal["joint", "best"],
    detrend: bool,
    smoothing: bool = False,
    alignment: Alignment | None = None,
    ridge: RidgeMethod = "banded",
    pool: Sequence[Recording] = (),
    space_labels: Sequence[str] = (),
    assign_folds: FoldAssigner = assign_folds,
    cache: ResponseCache | None = None,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> FittedModel:
    """Fit ridge models with one of the HRF `candidates`; see `PeakEvidence`.

    With `combination="joint"` all spaces enter one regression. With "best" each is fitted alone,
    and a voxel takes the one that cross-validates best. With `smoothing`, which requires "joint",
    a voxel takes the best of `SMOOTHING_TIME_CONSTANTS` in the same way.

    `pool` must pass `check_pool`, and `reductions` must have scores for its videos. `space_labels`
    names each reduction's feature space; with "joint" that is the reduction's name by default.
    """
    if smoothing and combination != "joint":
        raise InputError("`smoothing` and `per_layer` are mutually exclusive; got both.")
    is_joint = combination == "joint"
    check_ridge(ridge, bool(pool))
    data = _build_training_data(recordings, alignment, detrend, assign_folds, cache)
    fit_group: Callable[..., VoxelModels] = fit_voxels if ridge == "plain" else fit_banded_voxels
    pool_notes: list[str] = []
    if pool:
        pool_data = _build_pool_data(
            pool, recordings[0].space, alignment, detrend, assign_folds, cache or ResponseCache()
        )
        mixing_mask, pool_notes = select_mixing_volumes(
            [group.repeat_group for group in data.repeat_groups],
            alignment.training if alignment else (),
        )
        fit_group = partial(fit_banded_voxels, pool=pool_data, mixing_mask=mixing_mask)
    spaces = [reduction.load_training_scores() for reduction in reductions.values()]
    groups = [spaces] if is_joint else [[space] for space in spaces]
    hemodynamics, evidence = candidates[0], None
    if len(candidates) > 1:
        searched = (
            [equalize_spaces(data, group) for group in groups] if ridge == "banded" else groups
        )
        evidence = score_peaks(data, searched, candidates, scale_progress(progress, 0, 0.4))
        hemodynamics = {candidate.peak: candidate for candidate in candidates}[
            evidence.select_peak()
        ]
        progress = scale_progress(progress, 0.4, 1)
    if hemodynamics.delays:
        hemodynamics = replace(hemodynamics, window_seconds=max(r.run.tr for r in recordings))
    time_constants = SMOOTHING_TIME_CONSTANTS if smoothing else (0.0,)
    groups, fits = smooth_spaces(spaces, time_constants) if smoothing else groups, []
    for index, group in enumerate(groups):
        step = scale_progress(progress, index / len(groups), (index + 1) / len(groups))
        sink = TemporaryFileSink() if smoothing else create_sink()
        fits.append(fit_group(data, group, hemodynamics, sink=sink, progress=step))
    layer_r = np.array([fit.cv_r for fit in fits])
    best_layer = find_best_layer(layer_r)
    alpha = select_by_layer(np.array([fit.alpha for fit in fits]), best_layer)
    space_weights, pool_weight = (
        None if arrays[0] is None else select_by_layer(np.array(arrays), best_layer)
        for arrays in ([fit.space_weights for fit in fits], [fit.pool_weight for fit in fits])
    )
    is_fitted = np.isfinite(alpha)
    fit_indices = np.nan_to_num(best_layer[is_fitted], nan=1).astype(int) - 1
    min_alpha, max_alpha = np.array([fit.alpha_grid[[0, -1]] for fit in fits])[fit_indices].T
    weights, time_constant = fits[0].weights, None
    if smoothing:
        indices = np.nan_to_num(best_layer, nan=1).astype(int) - 1
        weights = select_weights([fit.weights for fit in fits], indices, create_sink())
        time_constant = np.where(np.isnan(alpha), alpha, np.array(time_constants, "f4")[indices])
    factor = _AVERAGED_TRAINING_FACTOR if ridge == "banded" and len(groups[0]) == 1 else 1
    peak_scores = evidence.scores if evidence else {}

    notes = [note for recording in (*recordings, *pool) for note in recording.notes]
    notes += (
        pool_notes if alignment else list_matching_notes([r.space for r in (recordings[0], *pool)])
    )
    notes += [note for reduction in reductions.values() for note in reduction.notes]
    if alignment:
        notes.append(
            "This model's voxels are the dimensions of the common space. `cv_r` is optimistic "
            "where the alignment was fitted on the same runs."
        )
    elif excluded_count := np.isnan(alpha).sum():
        notes.append(
            f"{excluded_count:,} of {len(alpha):,} voxels are constant or not finite in a "
            "training run. They were excluded and are NaN in every output."
        )
    return FittedModel(
        id=generate_result_id("model"),
        reductions=reductions,
        hemodynamics=hemodynamics,
        hrf_peak_scores={f"{peak:g}": score for peak, score in peak_scores.items()},
        detrend=detrend,
        training=recordings,
        alignment=alignment,
        volumes=len(data.folds),
        space=Space.from_voxel_count(len(alpha)) if alignment else recordings[0].space,
        alpha=alpha,
        cv_r=compute_nested_r(np.array([fit.fold_terms for fit in fits]), len(data.folds), factor),
        fraction_at_min_alpha=float(np.mean(alpha[is_fitted] < min_alpha * _EDGE_RATIO)),
        fraction_at_max_alpha=float(np.mean(alpha[is_fitted] > max_alpha / _EDGE_RATIO)),
        ridge=ridge,
        space_labels=tuple(space_labels),
        space_weights=space_weights if is_joint and len(spaces) > 1 else None,
        pool=tuple(pool),
        pool_weight=pool_weight,
        mixture=select_mixtures([fit.mixture for fit in fits], best_layer),
        pool_mixture=select_mixtures([fit.pool_mixture for fit in fits], best_layer),
        layer_r=None if is_joint else layer_r,
        best_layer=None if is_joint else best_layer,
        weights=weights if is_joint else None,
        time_constants=time_constants,
        time_constant=time_constant,
        layer_weights=() if is_joint else [fit.weights for fit in fits],
        notes=[*dict.fromkeys(notes), *(evidence.list_notes() if evidence else ())],
    )


def _build_pool_data(
    pool: Sequence[Recording],
    space: Space,
    alignment: Alignment | None,
    detrend: bool,
    assign_folds: FoldAssigner = assign_folds,
    cache: ResponseCache | None = None,
) -> TrainingData:
    matched = pool if alignment else [select_voxels(recording, space) for recording in pool]
    return _build_training_data(matched, alignment, detrend, assign_folds, cache, is_pool=True)


def _build_training_data(
    recordings: Sequence[Recording],
    alignment: Alignment | None,
    detrend: bool,
    assign_folds: FoldAssigner = assign_folds,
    cache: ResponseCache | None = None,
    is_pool: bool = False,
) -> TrainingData:
    runs, responses = split_recordings(recordings)
    if alignment is None:
        return TrainingData(runs, responses, detrend, assign_folds, cache, is_pool)
    subjects, transforms = [r.subject for r in recordings], alignment.common_space.transforms
    return AlignedTrainingData(runs, responses, subjects, transforms, detrend, assign_folds)
