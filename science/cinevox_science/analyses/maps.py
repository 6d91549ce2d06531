"""Map the hierarchy and the process memory of well-predicted voxels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.comparison import Comparison
from cinevox_science.analyses.cross_validation import CrossValidation
from cinevox_science.analyses.evaluation import Evaluation
from cinevox_science.analyses.gates import GateMemory
from cinevox_science.analyses.likelihood_maps import (
    TrainingFeatures,
    list_peak_notes,
    map_by_likelihood,
)
from cinevox_science.analyses.map_tables import build_map_table
from cinevox_science.analyses.model import FittedModel
from cinevox_science.analyses.result import AnalysisResult, Groups, find_regions
from cinevox_science.analyses.validation import (
    check_compared,
    check_mapped_model,
    check_voxel_selection,
    select_mapped_recordings,
)
from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.geometry.regions import MAX_PAIRED_REGION_COUNT, Atlas, Region
from cinevox_science.geometry.space import Space, gather_by_position
from cinevox_science.maps.fixed_memory import FixedMemory
from cinevox_science.maps.gate_statistics import MIN_SEGMENT_FRAME_COUNT, SEGMENT_FRAME_COUNT
from cinevox_science.maps.likelihood.posterior import Likelihoods
from cinevox_science.maps.memory import WINDOW_FRACTION, map_voxels
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.statistics.correlation import correlate_maps
from cinevox_science.statistics.inference import SIGNIFICANT_Q, compute_nan_mean
from cinevox_science.statistics.tables import Row

PROPERTY_NAMES = ("level", "trw", "ple", "timescale")
# The note on imprecise windows applies if most intervals span more than this factor.
_WIDE_INTERVAL_RATIO = 8
_FIXED_MEMORY_NOTE = (
    "`vgg16-memory` is Cinevox's own network, not that of Shi et al. Its gates are constant, so "
    "there is no `ple`, and its memory is a linear filter, as the HRF is. Windows under about 12 s "
    "can hardly be told from a slower HRF; trained gates separate the two better."
)

Method = Literal["likelihood", "weights"]


@dataclass(frozen=True, kw_only=True, repr=False)
class VoxelMaps(AnalysisResult):
    """Arrays are (voxel_count,) unless stated, and NaN for voxels that were not selected.

    Attributes:
        level: The layer that drives the voxel, counted from 1.
        accumulation: (lag_count, voxel_count): the fraction of the state within each window.
        trw: The temporal receptive window in seconds; `trw_censored` is 1 beyond `horizon`.
        ple: The power-law exponent of the gates; None if they are constant.
        timescale: The response's time constant in seconds.
        level_low, level_high: With the likelihood method, the 90% interval; likewise for `trw` and
            `timescale`. `hrf_peak` is then each voxel's HRF peak in seconds.
        likelihoods: By map, the evidence from which regions are estimated.
        statistics: For each of those maps, its median and its correlation with accuracy.
        curves: The mean accumulation of each region, (lag_count,).
    """

    space: Space
    subject: str
    voxels_mapped: int
    horizon: float | None
    timescale_hrf_peak: float | None
    statistics: dict[str, Row]
    contrasts: list[Row]
    curves: dict[str, list[float]]
    method: Method
    folds: int | None
    pooled_subjects: list[str] | None
    likelihoods: dict[str, Likelihoods]
    level: Array
    level_low: Array | None = None
    level_high: Array | None = None
    accumulation: Array | None = None
    trw: Array | None = None
    trw_low: Array | None = None
    trw_high: Array | None = None
    trw_censored: Array | None = None
    ple: Array | None = None
    timescale: Array | None = None
    timescale_low: Array | None = None
    timescale_high: Array | None = None
    hrf_peak: Array | None = None
    r: Array


def compute_maps(
    model: FittedModel | None,
    evaluation: Evaluation,
    levels: Mapping[str, int],
    *,
    method: Method,
    features: TrainingFeatures | None,
    is_scaled: bool,
    q: float | None = None,
    min_r: float | None = None,
    memory: GateMemory | FixedMemory | None = None,
    timescale: bool = False,
    comparison: Comparison | None = None,
    atlas: Atlas | None = None,
    groups: Groups = None,
    alignment: Alignment | None = None,
    progress: Progress = ignore_progress,
) -> VoxelMaps:
    """Map the voxels below `q` (0.01 by default) or above `min_r`.

    `levels` numbers the network's layers, and `is_scaled` is whether the PCA scaled them.
    `features` is required unless `method` is "weights" and `timescale` is False.
    `model` is None for a cross-validation, all of whose recordings enter the likelihood.
    """
    q = SIGNIFICANT_Q if q is None and min_r is None else q
    lacks_weights = method == "weights" and model is None
    check_mapped_model(
        evaluation.layer_r is not None, len(evaluation.features or [""]), lacks_weights
    )
    check_voxel_selection(q, min_r, evaluation.min_q, evaluation.max_r)
    if model and evaluation.model != model.id:
        raise InputError(f"`evaluation` is of {evaluation.model}; expected {model.id}.")
    if comparison:
        check_compared(evaluation.id, comparison.evaluation_ids)
    r, space = evaluation.r.astype(float), evaluation.space
    mask = r > float(min_r or 0) if q is None else evaluation.q.astype(float) < q
    regions = find_regions(atlas, groups, space)
    names = ["level", "trw"] * (method == "likelihood") + ["timescale"] * timescale
    maps, likelihoods, notes = dict[str, Array](), dict[str, Likelihoods](), []
    if model and method == "weights":
        (reduction,) = model.reductions.values()
        weights, _ = model.get_weights(evaluation.subject, alignment)
        units = memory.units if isinstance(memory, GateMemory) else None
        if isinstance(memory, FixedMemory):
            units = memory.build_unit_memory({x.name: x.units for x in reduction.basis.layers})
        maps = map_voxels(
            reduction.basis,
            weights,
            mask,
            levels,
            units,
            scale_by_unit_count=is_scaled,
            progress=scale_progress(progress, 0, 0.5 if names else 1),
        )
        if isinstance(memory, FixedMemory):
            del maps["ple"]
        progress = scale_progress(progress, 0.5, 1)
        notes.append(
            "Ridge spreads the weights over correlated units, so this method pulls `level` and "
            "`trw` toward the network's average, the more so in noisy voxels. The default method, "
            "`likelihood`, does not."
        )
    if names:
        assert features is not None
        recordings = select_mapped_recordings(
            model.training if model else (), evaluation.recordings
        )
        detrend = (model or cast(CrossValidation, evaluation)).detrend
        estimates, likelihoods = map_by_likelihood(
            names, recordings, detrend, mask, features, levels, memory, progress
        )
        maps |= estimates
        notes += list_peak_notes(maps["hrf_peak"]) if memory or timescale else []
    if timescale:
        notes.append(
            "`timescale` is the time constant of a linear filter, which slow vessels can imitate. "
            "It is not a temporal receptive window."
        )
    notes += _list_memory_notes(memory, maps, mask)

    covariates = {"r": r}
    if comparison:
        positions = comparison.space.positions
        covariates["delta_z"] = gather_by_position(space.positions, positions, comparison.delta_z)
    statistics: dict[str, Row] = {}
    rows, contrasts = [], []
    for name in filter(maps.__contains__, PROPERTY_NAMES):
        values, censored = maps[name], maps["trw_censored"] if name == "trw" else None
        max_value = memory.horizon if memory and name == "trw" else np.inf
        statistics[name] = {
            "median": None if np.isnan(values).all() else np.nanmedian(values),
            **{f"correlation_with_{n}": correlate_maps(values, c) for n, c in covariates.items()},
            **({} if censored is None else {"censored": compute_nan_mean(censored)}),
        }
        map_rows, map_contrasts = build_map_table(
            name, values, r, regions, censored, likelihoods.get(name), max_value
        )
        rows += map_rows
        contrasts += map_contrasts
    return VoxelMaps(
        subject=evaluation.subject,
        voxels_mapped=int(mask.sum()),
        horizon=memory.horizon if memory else None,
        timescale_hrf_peak=float(np.nanmedian(maps["hrf_peak"])) if timescale else None,
        method=method,
        folds=evaluation.folds if isinstance(evaluation, CrossValidation) else None,
        pooled_subjects=list(evaluation.pooled_subjects) or None,
        likelihoods=likelihoods,
        statistics=statistics,
        contrasts=contrasts,
        curves=_average_curves(maps["accumulation"], mask, regions) if memory else {},
        r=evaluation.r,
        space=space,
        regions=rows,
        notes=notes,
        **maps,
    )


def _average_curves(
    accumulation: Array, mask: Array, regions: Sequence[Region]
) -> dict[str, list[float]]:
    """Average within each region if there are few, else within each group."""
    regions = [region for region in regions if mask[region.voxel_indices].any()]
    if sum(not region.is_group for region in regions) > MAX_PAIRED_REGION_COUNT:
        regions = [region for region in regions if region.is_group]
    return {
        r.name: accumulation[:, r.voxel_indices[mask[r.voxel_indices]]]
        .mean(1, float)
        .round(4)
        .tolist()
        for r in regions or [Region("All mapped voxels", np.flatnonzero(mask))]
    }


def _list_memory_notes(
    memory: GateMemory | FixedMemory | None, maps: Mapping[str, Array], mask: Array
) -> list[str]:
    if memory is None:
        return ["There are no gates to analyze, so there is no `trw` or `ple`."]
    notes = []
    if censored_count := int(np.nansum(maps["trw_censored"])):
        notes.append(
            f"{censored_count:,} of {mask.sum():,} voxels had not accumulated "
            f"{WINDOW_FRACTION:.0%} "
            f"at the horizon of {memory.horizon:g} s. Their `trw` is the horizon, they are marked "
            "in `trw_censored`, and means that include them are lower bounds."
        )
    if "trw_low" in maps:
        low, high = np.nanmedian(maps["trw_low"]), np.nanmedian(maps["trw_high"])
        interval_ratios = maps["trw_high"] / np.maximum(maps["trw_low"], 1)
        if np.nanmedian(interval_ratios) > _WIDE_INTERVAL_RATIO:
            notes.append(
                "The training data barely constrain single voxels' windows: the median bounds of "
                f"their intervals are {low:.1f} and {high:.1f} s."
                + " Read the regions' estimates."
                * isinstance(memory, GateMemory)
            )
    if isinstance(memory, FixedMemory):
        notes.append(_FIXED_MEMORY_NOTE)
    elif memory.segment_frames < MIN_SEGMENT_FRAME_COUNT:
        seconds = MIN_SEGMENT_FRAME_COUNT / GATE_FRAME_RATE
        notes.append(f"`ple` is NaN: it requires a test video of {seconds:g} s or more.")
    elif memory.segment_frames < SEGMENT_FRAME_COUNT:
        notes.append(
            f"No test video lasts {SEGMENT_FRAME_COUNT / GATE_FRAME_RATE:g} s, so `ple` comes from "
            f"spectra of {memory.segment_frames / GATE_FRAME_RATE:g} s and omits the lowest "
            "frequencies of its band."
        )
    return notes
