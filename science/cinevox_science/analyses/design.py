"""The matrices of a model's regression, for checking it with other code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.model import FittedModel
from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.arrays import Array, Matrix, MemorySink, Sink, iter_column_blocks
from cinevox_science.encoding.banded.fitting import list_column_spaces
from cinevox_science.encoding.hemodynamics import FeatureScores, build_design_matrix
from cinevox_science.encoding.mixture import convert_alphas
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.encoding.smoothing import smooth_spaces
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.timing.recordings import (
    Recording,
    check_recordings,
    check_subject_spaces,
    list_videos,
)
from cinevox_science.timing.repeats import group_repeats


@dataclass(frozen=True, kw_only=True, repr=False)
class Design(AnalysisResult):
    """`design @ weights` is the model's prediction of `responses`.

    Attributes:
        regressors: (volume_count, column_count), the components after the hemodynamic model.
        design: `regressors` with the drift and the confounds projected out.
        responses: (volume_count, voxel_count), projected likewise and z-scored; repeats averaged.
        times, run: Each volume's time in seconds from the start of its run, and index in `runs`.
        nuisance: Of a single run: (volume_count, rank), orthonormal columns that span the drift
            and the confounds.
        confounds: Of a single run, as uploaded, at `times`.
        band, delay: Each column's index in `bands`, and its delay in seconds if there are delays.
        bands: For each, its feature space, time constant, time grid, layer scales, and the rows
            (start, stop) of each video in `reduced_features`.
        reduced_features: For each band, the PCA scores (row_count + 1, component_count) of the
            videos and then of the baseline. They are the arrays `features_0`, `features_1`, ….
        penalties, mixture: As in `PenaltyMixture`. Absent from a run of a common-space model.
        pool_design, pool_responses, pool_penalties, pool_mixture: Those of the other subjects,
            whose solution is added to the weights.
    """

    regressors: Array
    design: Array
    responses: Matrix
    weights: Matrix
    times: Array
    run: Array
    band: Array
    runs: list[dict[str, Any]]
    bands: list[dict[str, Any]]
    reduced_features: Sequence[Array]
    delay: Array | None = None
    nuisance: Array | None = None
    confounds: Array | None = None
    alpha: Array | None = None
    penalties: Array | None = None
    mixture: Matrix | None = None
    pool_design: Array | None = None
    pool_responses: Matrix | None = None
    pool_penalties: Array | None = None
    pool_mixture: Matrix | None = None

    @property
    def arrays(self) -> dict[str, Matrix]:
        features = {f"features_{index}": rows for index, rows in enumerate(self.reduced_features)}
        return {**super().arrays, **features}


def build_training_design(
    model: FittedModel,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> Design:
    """Return the matrices of the fit: all training runs, stacked, with repeats averaged."""
    if (data := model.build_training_data()) is None:
        raise InputError(
            "The training design requires the training responses, which a saved or imported model "
            "lacks. Give a recording."
        )
    scores = [reduction.load_training_scores() for reduction in model.reductions.values()]
    spaces = [space for group in smooth_spaces(scores, model.time_constants) for space in group]
    fields = _describe_columns(model, spaces) | _describe_rows(model, spaces, data.repeat_groups)
    fields |= _describe_penalties(model)
    step = scale_progress(progress, 0, 0.5 if model.pool else 1)
    shape = len(data.folds), data.voxel_count
    fields["responses"] = _write_blocks(data.read_block, shape, create_sink(), step)
    if pool := model.build_pool_data():
        fields["pool_design"] = pool.build_design(spaces, model.hemodynamics)
        fields["pool_responses"] = _write_blocks(
            lambda block: np.nan_to_num(pool.read_block(block)),
            (len(pool.folds), pool.voxel_count),
            create_sink(),
            scale_progress(progress, 0.5, 1),
        )
    if mixture := model.pool_mixture:
        fields |= {"pool_penalties": mixture.penalties, "pool_mixture": mixture.coefficients}
    notes = ["The voxels are the dimensions of the common space."] if model.alignment else []
    return Design(weights=_get_weights(model, None, None, create_sink), notes=notes, **fields)


def build_run_design(
    model: FittedModel,
    features: Mapping[str, FeatureSet],
    recording: Recording,
    alignment: Alignment | None = None,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> Design:
    """Return the matrices of one run of the model's subject, whether or not it is held out."""
    check_recordings([recording])
    alignment = model.resolve_alignment(alignment)
    check_subject_spaces([recording], alignment.training if alignment else model.training)
    videos, run = list_videos([recording]), recording.run
    spaces = model.project_videos(features, videos, scale_progress(progress, 0, 0.6))
    group = PreprocessedRepeats(group_repeats([run])[0], [recording.responses], model.detrend)
    shape = len(group.repeat_group.times), group.voxel_count
    step = scale_progress(progress, 0.6, 1)
    return Design(
        responses=_write_blocks(group.read_mean, shape, create_sink(), step),
        weights=_get_weights(model, recording.subject, alignment, create_sink),
        nuisance=group.distinct_bases[0],
        confounds=None if run.confounds is None else run.confounds[run.volume_indices],
        **_describe_columns(model, spaces),
        **_describe_rows(model, spaces, [group]),
        **({} if alignment else _describe_penalties(model)),
    )


def _write_blocks(
    read_block: Callable[[slice], Array],
    shape: tuple[int, ...],
    sink: Sink,
    progress: Progress = ignore_progress,
) -> Matrix:
    for block in iter_column_blocks(shape[1], shape[0], progress):
        sink.append(read_block(block))
    return sink.finish()


def _get_weights(
    model: FittedModel,
    subject: str | None,
    alignment: Alignment | None,
    create_sink: Callable[[], Sink],
) -> Matrix:
    weights, _ = model.get_weights(subject, alignment)
    if weights is model.weights:
        return weights
    return _write_blocks(lambda block: weights[:, block], weights.shape, create_sink())


def _describe_rows(
    model: FittedModel, spaces: Sequence[FeatureScores], groups: Sequence[PreprocessedRepeats]
) -> dict[str, Any]:
    timings = [group.repeat_group for group in groups]
    regressors = [
        build_design_matrix(spaces, t.events, t.times, model.hemodynamics) for t in timings
    ]
    pairs = zip(groups, regressors, strict=True)
    return {
        "regressors": np.vstack(regressors),
        "design": np.vstack([group.remove_nuisance(values) for group, values in pairs]),
        "times": np.concatenate([timing.times for timing in timings]),
        "run": np.repeat(np.arange(len(timings)), [len(timing.times) for timing in timings]),
        "runs": [
            {
                "recordings": [repeat.run.name for repeat in timing.repeats],
                "tr": timing.tr,
                "volumes": len(timing.times),
                "events": [*map(asdict, timing.events)],
            }
            for timing in timings
        ],
    }


def _describe_columns(model: FittedModel, spaces: Sequence[FeatureScores]) -> dict[str, Any]:
    band, delays = list_column_spaces(spaces, model.hemodynamics), model.hemodynamics.delays
    keys = [(tau, name) for tau in model.time_constants for name in model.reductions]
    bands = []
    for (time_constant, name), space in zip(keys, spaces, strict=True):
        edges = accumulate(map(len, space.scores.values()), initial=0)
        bands.append(
            {
                "name": name,
                "time_constant": time_constant,
                "components": space.baseline.shape[1],
                "rate": space.rate,
                "offset": space.offset,
                "layer_scales": {x.name: x.scale for x in model.reductions[name].basis.layers},
                "rows": dict(zip(space.scores, pairwise(edges), strict=True)),
            }
        )
    return {
        "band": band,
        "bands": bands,
        "delay": np.repeat(delays, len(band) // len(delays)) if delays else None,
        "reduced_features": [np.vstack([*s.scores.values(), s.baseline]) for s in spaces],
    }


def _describe_penalties(model: FittedModel) -> dict[str, Any]:
    mixture = model.mixture
    if model.ridge == "plain":
        fit_count, selection = 1, np.ones_like(model.alpha)
        if model.best_layer is not None:
            fit_count, selection = len(model.reductions), model.best_layer
        elif model.time_constant is not None:
            fit_count = len(model.time_constants)
            selection = np.searchsorted(model.time_constants, model.time_constant) + 1
        band_count = len(model.reductions) * len(model.time_constants)
        mixture = convert_alphas(model.alpha, selection, fit_count, band_count)
    arrays = {"penalties": mixture.penalties, "mixture": mixture.coefficients} if mixture else {}
    return {"alpha": model.alpha, **arrays}
