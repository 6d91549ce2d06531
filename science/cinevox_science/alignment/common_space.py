"""Alignment of subjects region by region, and its inter-subject correlation on held-out time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise, product

import numpy as np

from cinevox_science.alignment.procrustes import fit_hyperalignment, solve_procrustes
from cinevox_science.alignment.sampling import select_candidate
from cinevox_science.alignment.transforms import RegionRotation, Transform
from cinevox_science.arrays import Array
from cinevox_science.compute.threads import map_single_threaded
from cinevox_science.errors import InputError
from cinevox_science.geometry.space import MAX_ALIGNMENT_VOXEL_COUNT, gather_by_position
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.statistics.correlation import correlate_columns

PRIOR_WEIGHTS = (0.0, 1.0, 3.0, 10.0, 30.0, 100.0)
# Up to this region size, BLAS thread synchronization dominates, especially on a loaded machine.
_MAX_SINGLE_THREADED_SIZE = 1500


@dataclass(frozen=True)
class SubjectResponses:
    """One subject's input to the alignment.

    Attributes:
        training: Z-scores (volume_count, voxel_count) at the times common to all subjects; NaN for
            unusable voxels.
        test: Held-out z-scores in the same layout.
        region_voxels: The voxel indices of each region.
        positions: (voxel_count,), if all subjects are in one anatomical space.
    """

    training: Array
    test: Array
    region_voxel_indices: Mapping[str, Array]
    positions: Array | None = None

    def find_usable_voxels(self, region: str) -> Array:
        voxel_indices = self.region_voxel_indices.get(region, np.empty(0, int))
        return np.asarray(voxel_indices[np.isfinite(self.training[:, voxel_indices]).all(0)])


@dataclass(frozen=True)
class CommonSpace:
    """`anchor_positions` (dimension_count,) is the anatomical position that initialized each
    dimension, if the subjects have a common anatomy. `prior_weight` is the k of the prior k·I that
    regularizes each rotation toward those positions."""

    transforms: dict[str, Transform]
    anchor_positions: Array | None
    prior_weight: float


def fit_common_space(
    subjects: Mapping[str, SubjectResponses], progress: Progress = ignore_progress
) -> CommonSpace:
    """Hyperalign each region that has usable voxels in every subject."""
    responses, index_sets, sizes, prior_weight = list(subjects.values()), {}, {}, 0.0
    for region in responses[0].region_voxel_indices:
        index_sets[region] = [subject.find_usable_voxels(region) for subject in responses]
        if all(map(len, index_sets[region])):
            sizes[region] = max(map(len, index_sets[region]))
            _check_region_size(region, sizes[region])
    if not sizes:
        raise InputError(f"None of {len(index_sets)} regions has usable voxels in every subject.")
    if responses[0].positions is not None:
        search_progress = scale_progress(progress, 0, 0.6)
        prior_weight = _select_prior_weight(responses, index_sets, sizes, search_progress)
        progress = scale_progress(progress, 0.6, 1)
    solutions = _map_by_size(
        lambda region: _fit_rotations(responses, index_sets[region], prior_weight), sizes, progress
    )
    transforms = {}
    for index, (name, subject) in enumerate(subjects.items()):
        rotations, offset = [], 0
        for region, (matrices, _) in solutions.items():
            voxel_indices = index_sets[region][index]
            rotations.append(RegionRotation(region, voxel_indices, offset, matrices[index]))
            offset += sizes[region]
        transforms[name] = Transform(rotations, subject.training.shape[1])
    anchors = [positions for _, positions in solutions.values() if positions is not None]
    return CommonSpace(transforms, np.concatenate(anchors) if anchors else None, prior_weight)


def add_subjects(
    space: CommonSpace,
    reference_subjects: Mapping[str, SubjectResponses],
    new_subjects: Mapping[str, SubjectResponses],
) -> CommonSpace:
    """Return `space` with each of `new_subjects` fitted to the mean of `reference_subjects`."""
    aligned_responses = (
        space.transforms[name].to_common_space(subject.training)
        for name, subject in reference_subjects.items()
    )
    template = np.asarray(sum(aligned_responses)) / len(reference_subjects)
    transforms = dict(space.transforms)
    for name, subject in new_subjects.items():
        transforms[name] = _fit_transform(space, template, name, subject)
    return replace(space, transforms=transforms)


def compute_aligned_isc(subjects: Mapping[str, SubjectResponses], space: CommonSpace) -> Array:
    """Correlate each subject's aligned test data with the mean of the other subjects. Returns
    (subject_count, dimension_count)."""
    return _compute_leave_one_out_correlation(
        space.transforms[name].to_common_space(subject.test) for name, subject in subjects.items()
    )


def compute_anatomical_isc(
    subjects: Mapping[str, SubjectResponses], space: CommonSpace
) -> Array | None:
    """As `compute_aligned_isc`, with voxels matched by position; None without positions."""
    matched = []
    for subject in subjects.values():
        if space.anchor_positions is None or subject.positions is None:
            return None
        matched.append(gather_by_position(space.anchor_positions, subject.positions, subject.test))
    return _compute_leave_one_out_correlation(map(np.nan_to_num, matched))


def _select_prior_weight(
    subjects: Sequence[SubjectResponses],
    index_sets: Mapping[str, Sequence[Array]],
    sizes: Mapping[str, int],
    progress: Progress,
) -> float:
    """Return the prior weight with the highest ISC on the last quarter of the training time."""
    split_index, regions = len(subjects[0].training) * 3 // 4, list(sizes)
    correlation_count, round_count = len(subjects) * sum(sizes.values()), 0

    def compute_trial_isc(trial: tuple[str, float]) -> Array:
        region, prior_weight = trial
        pairs = zip(subjects, index_sets[region], strict=True)
        responses = [subject.training[:, indices] for subject, indices in pairs]
        z_scores = [_standardize_columns(series[:split_index]) for series in responses]
        priors, _ = _build_priors(subjects, index_sets[region], prior_weight)
        return _compute_leave_one_out_correlation(
            series[split_index:] @ rotation
            for series, rotation in zip(
                responses, fit_hyperalignment(z_scores, priors), strict=True
            )
        )

    def compute_terms(region_indices: Sequence[int], weights: Sequence[float]) -> Array:
        nonlocal round_count
        trials = product([regions[index] for index in region_indices], weights)
        # The final sample size is unknown, so each round takes half of the remaining progress.
        start, stop = 1 - 0.5**round_count, 1 - 0.5 ** (round_count + 1)
        round_count += 1
        step = scale_progress(progress, start, stop)
        isc = _map_by_size(compute_trial_isc, {trial: sizes[trial[0]] for trial in trials}, step)
        sums = [np.nansum(r, dtype=float) for r in isc.values()]
        return np.reshape(sums, (-1, len(weights))) / correlation_count

    priorities = _compute_priorities(subjects, index_sets, sizes, split_index)
    return select_candidate(PRIOR_WEIGHTS, priorities, compute_terms)


def _compute_priorities(
    subjects: Sequence[SubjectResponses],
    index_sets: Mapping[str, Sequence[Array]],
    sizes: Mapping[str, int],
    volume_count: int,
) -> Array:
    """Return each region's sampling priority, from the first `volume_count` training volumes.

    The prior weight matters most where subjects share a signal, which may be in few regions. The
    agreement of their cross-products between two halves of the time measures it without rotations.
    """
    halves = slice(volume_count // 2), slice(volume_count // 2, volume_count)

    def estimate_shared_signal(region: str) -> float:
        pairs, agreement = zip(subjects, index_sets[region], strict=True), 0.0
        for first, second in pairwise(subject.training[:, indices] for subject, indices in pairs):
            agreement += float(np.vdot(*(first[rows].T @ second[rows] for rows in halves)))
        return float(np.sqrt(max(agreement, 0) / sizes[region]))

    signals = np.array([*_map_by_size(estimate_shared_signal, sizes, ignore_progress).values()])
    # Neyman allocation: a region's weight in the mean is its size, and its cost the cube of that.
    return np.asarray((signals + (signals.mean() or 1)) / np.sqrt([*sizes.values()]))


def _standardize_columns(series: Array) -> Array:
    centered = series - series.mean(0)
    return np.asarray(centered / np.maximum(centered.std(0), 1e-6))


def _fit_rotations(
    subjects: Sequence[SubjectResponses], index_sets: Sequence[Array], prior_weight: float
) -> tuple[list[Array], Array | None]:
    """Return one region's rotations, and the anchor positions of its dimensions."""
    pairs = zip(subjects, index_sets, strict=True)
    responses = [subject.training[:, indices] for subject, indices in pairs]
    priors, anchors = _build_priors(subjects, index_sets, prior_weight)
    return fit_hyperalignment(responses, priors), anchors


def _build_priors(
    subjects: Sequence[SubjectResponses], index_sets: Sequence[Array], prior_weight: float
) -> tuple[list[Array], Array | None]:
    """Return each subject's prior in one region, and the anchor positions of its dimensions.
    Without positions there are neither."""
    position_sets = [
        subject.positions[indices]
        for subject, indices in zip(subjects, index_sets, strict=True)
        if subject.positions is not None
    ]
    if (anchors := max(position_sets, key=len, default=None)) is None:
        return [], None
    return [_build_prior(prior_weight, positions, anchors) for positions in position_sets], anchors


def _fit_transform(
    space: CommonSpace, template: Array, name: str, subject: SubjectResponses
) -> Transform:
    regions = next(iter(space.transforms.values())).rotations

    def fit_region(region_index: int) -> RegionRotation:
        region, prior = regions[region_index], None
        if not len(indices := subject.find_usable_voxels(region.name)):
            raise InputError(f"Subject {name!r} has no usable voxel in {region.name!r}.")
        _check_region_size(region.name, len(indices))
        if space.anchor_positions is not None and subject.positions is not None:
            anchors = space.anchor_positions[region.dimensions]
            prior = _build_prior(space.prior_weight, subject.positions[indices], anchors)
        responses = subject.training[:, indices]
        rotation = solve_procrustes(responses, template[:, region.dimensions], prior)
        return replace(region, voxel_indices=indices, rotation=rotation)

    sizes = {index: region.rotation.shape[1] for index, region in enumerate(regions)}
    rotations = _map_by_size(fit_region, sizes, ignore_progress)
    return Transform(list(rotations.values()), subject.training.shape[1])


def _map_by_size[Key, Result](
    function: Callable[[Key], Result], sizes: Mapping[Key, int], progress: Progress
) -> dict[Key, Result]:
    """Apply `function` to the keys of `sizes`, and return the results in their order. The sizes
    are voxel counts; small keys run concurrently, on one thread each."""
    small_keys = [key for key, size in sizes.items() if size <= _MAX_SINGLE_THREADED_SIZE]
    large_keys = [key for key, size in sizes.items() if size > _MAX_SINGLE_THREADED_SIZE]
    outputs = chain(map_single_threaded(function, small_keys), map(function, large_keys))
    results = {}
    for key, result in zip(small_keys + large_keys, outputs, strict=True):
        results[key] = result
        progress(len(results) / len(sizes))
    return {key: results[key] for key in sizes}


def _build_prior(prior_weight: float, positions: Array, anchors: Array) -> Array:
    """Build k·I, generalized to subjects with different masks."""
    return np.asarray(np.float32(prior_weight) * (positions[:, None] == anchors))


def _check_region_size(region: str, voxel_count: int) -> None:
    if voxel_count > MAX_ALIGNMENT_VOXEL_COUNT:
        raise InputError(
            f"Region {region!r} has {voxel_count:,} voxels, and at most "
            f"{MAX_ALIGNMENT_VOXEL_COUNT:,} "
            "can be aligned together. Send an `atlas` with smaller regions."
        )


def _compute_leave_one_out_correlation(responses: Iterable[Array]) -> Array:
    total = np.sum(responses := list(responses), 0)
    return np.array([correlate_columns(series, total - series) for series in responses])
