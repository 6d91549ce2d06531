"""Removal of drift and confounds from measured responses and from their regressors."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.interpolate import make_interp_spline

from cinevox_science.arrays import CACHE_ELEMENT_COUNT, Array, Matrix, iter_column_blocks
from cinevox_science.compute.threads import map_across_cores
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics, build_design_matrix
from cinevox_science.timing.repeats import Repeat, RepeatGroup

_SECONDS_PER_DEGREE = 150
# A residual or singular value below this fraction of the input's scale is rounding error.
_RELATIVE_TOLERANCE = 1e-5
# A run drifts if the polynomial explains this fraction of the variance in a tenth of its voxels.
_DRIFT_VARIANCE_FRACTION = 0.1


class PreprocessedRepeats:
    """A repeat group with its runs' confounds and drift projected out.

    The drift is a polynomial, or only the mean if `detrend` is False. Both are removed in one
    projection, so that neither reintroduces the other. `recordings[repeat.index]` is a repeat's
    (volume_count, voxel_count) matrix.
    """

    def __init__(self, group: RepeatGroup, recordings: Sequence[Matrix], detrend: bool) -> None:
        self.repeat_group, self._recordings = group, recordings
        self.has_confounds = any(repeat.run.confounds is not None for repeat in group.repeats)
        offsets = group.volume_offsets
        degree = 1 + int((offsets[-1] + 1) * group.tr // _SECONDS_PER_DEGREE) if detrend else 0
        positions = np.linspace(-1, 1, offsets[-1] + 1)[offsets]
        polynomials = np.polynomial.legendre.legvander(positions, degree)
        self._drift_basis = np.linalg.qr(polynomials)[0].astype(np.float32)
        self.nuisance_bases = {repeat: self._build_basis(repeat) for repeat in group.repeats}

    @property
    def voxel_count(self) -> int:
        return self._recordings[self.repeat_group.repeats[0].index].shape[1]

    @property
    def distinct_bases(self) -> list[Array]:
        """The orthonormal columns projected out of each repeat; one entry if they are equal."""
        return list(self.nuisance_bases.values()) if self.has_confounds else [self._drift_basis]

    def build_design(
        self, spaces: Sequence[FeatureScores], hemodynamics: Hemodynamics, drift_only: bool = False
    ) -> Array:
        """Return the regressors (volume_count, regressor_count), preprocessed like the mean of the
        repeats. With `drift_only`, the confounds are not projected out."""
        group = self.repeat_group
        design = build_design_matrix(spaces, group.events, group.times, hemodynamics)
        return self.remove_nuisance(design, drift_only)

    def remove_nuisance(self, series: Array, drift_only: bool = False) -> Array:
        """Project the drift and confounds out of `series` (volume_count, column_count).

        Repeats with different confounds give the mean of their projections, which is symmetric
        but not idempotent. With `drift_only`, the confounds are not projected out.
        """
        bases = [self._drift_basis] if drift_only else self.distinct_bases
        return np.asarray(sum(_project_out(basis, series) for basis in bases) / len(bases))

    def read_repeats(self, block: slice) -> Array:
        """Return `compute_z_scores` of all repeats, (repeat_count, volume_count, voxel_count)."""
        repeats = self.repeat_group.repeats
        return np.stack([self.compute_z_scores(repeat, block) for repeat in repeats])

    def read_mean(self, block: slice, ignores_missing: bool = False) -> Array:
        """Return the repeats' mean z-scores (volume_count, voxel_count). A voxel is NaN if it is
        in any repeat or, with `ignores_missing`, in all of them."""
        first, *others = self.repeat_group.repeats
        total = self.compute_z_scores(first, block)
        counts = np.isfinite(total[0]).astype(np.float32)
        for repeat in others:
            z_scores = self.compute_z_scores(repeat, block)
            mask = np.isfinite(z_scores[0])
            if ignores_missing:
                total[:, counts == 0] = z_scores[:, ~mask] = 0
            total += z_scores
            counts += mask
        total /= np.where(counts > 0, counts, np.nan)
        return total

    def compute_z_scores(self, repeat: Repeat, block: slice) -> Array:
        """Return the z-scores (volume_count, voxel_count) of the voxels in `block`; NaN where a
        voxel is constant or not finite."""
        series = _crop_series(self._recordings[repeat.index][:, block], repeat)
        basis = self.nuisance_bases[repeat]
        z_scores = np.empty_like(series, np.float32, shape=(len(basis), series.shape[1]))
        dtype = np.promote_types(series.dtype, np.float32)
        block_width = max(CACHE_ELEMENT_COUNT // len(series), 64)
        for start in range(0, series.shape[1], block_width):
            part = np.asarray(series[:, start : start + block_width], dtype)
            if not (finite_mask := np.isfinite(part).all(0)).all():
                part = np.where(finite_mask, part, np.float32(0))
            residual = _project_out(basis, _resample_series(part, repeat))
            std = np.sqrt(np.einsum("tv,tv->v", residual, residual) / len(residual))
            divisor = np.where(std > _RELATIVE_TOLERANCE, std, np.nan)
            np.divide(residual, divisor, out=z_scores[:, start : start + block_width])
        return z_scores

    def _build_basis(self, repeat: Repeat) -> Array:
        """Return orthonormal columns that span the drift and the repeat's confounds."""
        if repeat.run.confounds is None:
            return self._drift_basis
        confounds = _crop_series(repeat.run.confounds, repeat).astype(np.float64)
        columns = np.hstack([self._drift_basis, _resample_series(confounds, repeat)]).astype(
            np.float64
        )
        vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
        rank_mask = singular_values > _RELATIVE_TOLERANCE * singular_values[0]
        return np.asarray(vectors[:, rank_mask], np.float32)


def _crop_series(series: Array, repeat: Repeat) -> Array:
    return series[repeat.run.volume_indices.start : repeat.run.volume_indices.stop]


def _resample_series(series: Array, repeat: Repeat) -> Array:
    """Rescale cropped columns to [-1, 1] and sample them at the times of the repeat group.

    Scanner values are large, so subtracting the first volume preserves float32 precision, and
    makes constant columns exactly zero.
    """
    series = series - series[0]
    series /= np.maximum(np.abs(series).max(0), np.finfo(np.float32).tiny)
    positions = repeat.volume_positions - repeat.run.volume_indices.start
    if positions[0].is_integer():
        span = series[int(positions[0]) : int(positions[-1]) + 1]
        has_gaps = len(span) > len(positions)
        return np.asarray(series[positions.astype(int)] if has_gaps else span, np.float32)
    spline = make_interp_spline(np.arange(len(series)), series, k=5)
    return np.asarray(spline(positions), np.float32)


def _project_out(basis: Array, series: Array) -> Array:
    coefficients = basis.T @ series
    # In the memory order of `series`, the subtraction needs no transposition.
    fitted = np.matmul(basis, coefficients, out=np.empty_like(series, coefficients.dtype))
    residual: Array = np.subtract(series, fitted, out=fitted)
    return residual


def iter_alignment_z_scores(
    group: RepeatGroup, recordings: Sequence[Matrix], detrend: bool | None
) -> Iterator[Array]:
    """Yield each repeat's z-scores (volume_count, voxel_count).

    If `detrend` is None, only runs that drift are detrended: drift would be aligned like signal,
    but detrending data that are already filtered degrades the fit.
    """
    raw, detrended = (PreprocessedRepeats(group, recordings, flag) for flag in (False, True))
    for repeat in group.repeats:
        voxel_count = recordings[repeat.index].shape[1]
        z_scores = _read_z_scores(detrended if detrend else raw, repeat, voxel_count)
        if detrend is None:
            coefficients = detrended.nuisance_bases[repeat].T @ z_scores
            fractions = np.square(coefficients).sum(0) / len(z_scores)
            if np.sum(fractions > _DRIFT_VARIANCE_FRACTION) > np.isfinite(fractions).sum() / 10:
                z_scores = _read_z_scores(detrended, repeat, voxel_count)
        yield z_scores


def _read_z_scores(group: PreprocessedRepeats, repeat: Repeat, voxel_count: int) -> Array:
    """Return `compute_z_scores` of all voxels, in column-major order."""
    volume_count = len(group.repeat_group.times)
    z_scores = np.empty((volume_count, voxel_count), np.float32, order="F")

    def read_block(block: slice) -> None:
        z_scores[:, block] = group.compute_z_scores(repeat, block)

    list(map_across_cores(read_block, [*iter_column_blocks(voxel_count, 4 * volume_count)]))
    return z_scores
