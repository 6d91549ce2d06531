"""Maps by marginal likelihood, from one subject's responses."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cinevox_science.analyses.gates import GateMemory
from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.memory_bank import compute_accumulation
from cinevox_science.maps.fixed_memory import FixedMemory, select_input_units
from cinevox_science.maps.likelihood import hypotheses as families
from cinevox_science.maps.likelihood.bands import assign_bands
from cinevox_science.maps.likelihood.estimation import UnitSource, compute_likelihoods
from cinevox_science.maps.likelihood.kernels import PEAKS
from cinevox_science.maps.likelihood.posterior import Likelihoods
from cinevox_science.progress import Progress
from cinevox_science.timing.recordings import Recording, RecordingInfo, split_recordings
from cinevox_science.timing.repeats import group_repeats

_PEAK_MARGIN_SECONDS = 0.5


@dataclass(frozen=True)
class TrainingFeatures:
    """The features of a model's training videos: its `own`, and those of a `feedforward` network,
    which may be the same object. With `is_convolved`, `own` includes the HRF."""

    own: FeatureSet
    feedforward: FeatureSet
    is_convolved: bool


def map_by_likelihood(
    names: Collection[str],
    recordings: Sequence[RecordingInfo],
    detrend: bool,
    voxel_mask: Array,
    features: TrainingFeatures,
    levels: Mapping[str, int],
    memory: GateMemory | FixedMemory | None,
    progress: Progress,
) -> tuple[dict[str, Array], dict[str, Likelihoods]]:
    """Estimate the maps `names`, of "level", "trw" and "timescale", with their companion arrays.

    The arrays' last axis has all voxels, and is NaN outside `voxel_mask`. `trw` requires `memory`.
    """
    loaded = [recording for recording in recordings if isinstance(recording, Recording)]
    if not loaded:
        raise InputError(
            "Likelihood maps require the training responses, which a saved model lacks. Fit the "
            "model again, or use method='weights' without `timescale`."
        )
    feedforward = "own" if features.feedforward is features.own else "feedforward"
    own, is_fixed = features.own, isinstance(memory, FixedMemory)
    uses_own_timing = len(own.unit_counts) > 1 or ("timescale" in names and feedforward == "own")
    uses_own_timing |= is_fixed and "trw" in names
    if features.is_convolved and uses_own_timing:
        raise InputError(
            "Likelihood maps apply each voxel's HRF to the features, but `hemodynamics` is "
            "'none'. Use features that are not convolved, or method='weights'."
        )
    # A constant gate is linear, so it is applied with the HRF, on a finer grid than the bank's.
    own = select_input_units(own) if is_fixed else own
    sources = {feedforward: UnitSource(own if feedforward == "own" else features.feedforward)}
    hypotheses = {}
    if "level" in names:
        sources["own"] = UnitSource(own)
        own_levels = {layer: levels[layer] for layer in own.unit_counts}
        source_without_memory = feedforward if isinstance(memory, GateMemory) else "own"
        hypotheses["level"] = families.list_level_hypotheses(
            own_levels, "own", source_without_memory
        )
    if is_fixed and "trw" in names:
        sources["own"] = UnitSource(own)
        hypotheses["trw"] = families.list_fixed_window_hypotheses("own")
    elif isinstance(memory, GateMemory) and "trw" in names:
        bands = assign_bands(memory.units, list(own.unit_counts))
        sources["own"] = UnitSource(own, bands.band_indices)
        hypotheses["trw"] = families.list_window_hypotheses(bands.windows, "own", feedforward)
    if "timescale" in names:
        hypotheses["timescale"] = families.list_timescale_hypotheses(feedforward)
    runs, responses = split_recordings(loaded)
    groups = [PreprocessedRepeats(group, responses, detrend) for group in group_repeats(runs)]
    read_responses = partial(_read_responses, voxel_mask)
    likelihoods = compute_likelihoods(hypotheses, sources, groups, read_responses, progress)

    maps: dict[str, Array] = {}
    for name in sorted(likelihoods, key=("level", "timescale", "trw").index):
        quantiles, maps["hrf_peak"], posterior = likelihoods[name].estimate_voxels()
        if memory and name == "trw":
            maps["trw_censored"] = quantiles[0] > memory.horizon
            quantiles = np.minimum(quantiles, memory.horizon)
            if isinstance(memory, FixedMemory):
                curves = _compute_fixed_curves(hypotheses[name], memory.lag_count)
            else:
                curves, exponents = bands.compute_properties(hypotheses[name])
                with np.errstate(invalid="ignore"):
                    maps["ple"] = (
                        np.nan_to_num(exponents) @ posterior / (~np.isnan(exponents) @ posterior)
                    )
            maps["accumulation"] = curves.T @ posterior
        maps[name], maps[f"{name}_low"], maps[f"{name}_high"] = quantiles
    for name, values in maps.items():
        maps[name] = np.full((*values.shape[:-1], len(voxel_mask)), np.nan, np.float32)
        maps[name][..., voxel_mask] = values
    return maps, likelihoods


def list_peak_notes(peaks: Array) -> list[str]:
    """`peaks` is the map `hrf_peak`, in seconds."""
    if (
        PEAKS[0] + _PEAK_MARGIN_SECONDS
        < (peak := np.nanmedian(peaks))
        < PEAKS[-1] - _PEAK_MARGIN_SECONDS
    ):
        return []
    return [
        f"The voxels' median HRF peak is {peak:.1f} s, at the edge of the range of {PEAKS[0]:g} to "
        f"{PEAKS[-1]:g} s. A timing offset would bias `trw` and `timescale`: check each `onset`."
    ]


def _compute_fixed_curves(hypotheses: Sequence[families.Hypothesis], lag_count: int) -> Array:
    """Return the accumulation (hypothesis_count, lag_count) of hypotheses with constant gates."""
    curves = [[compute_accumulation(tau, lag_count) for tau in h.taus] for h in hypotheses]
    return np.array([np.mean(members, 0) for members in curves], np.float32)


def _read_responses(voxel_mask: Array, group: PreprocessedRepeats) -> Array:
    """A voxel of a common model may be constant in one of the subject's runs, and is then zero."""
    blocks = iter_column_blocks(len(voxel_mask), len(group.repeat_group.times))
    responses = [
        group.read_repeats(b).mean(0)[:, voxel_mask[b]] for b in blocks if voxel_mask[b].any()
    ]
    return np.nan_to_num(np.hstack(responses), copy=False)
