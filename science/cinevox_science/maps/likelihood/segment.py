"""The marginal likelihood of each voxel under each hypothesis, in one segment of the training runs.

Under a hypothesis, a voxel's responses are Gaussian with the covariance σ²(s·K + N). K is the
units' Gram matrix after the HRF, and N the noise's covariance. In the eigenbasis of K whitened by
N, the likelihood is a sum over eigenvalues, so the signal-to-noise ratio s and the scale σ are
integrated out at little cost. The responses are first projected on the subspace that the features
reach most; the likelihood of that projection is exact.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import eigh, matmul
from cinevox_science.compute.threads import map_single_threaded
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.maps.likelihood.hypotheses import Hypothesis, UnitGroup
from cinevox_science.maps.likelihood.kernels import (
    HRF_SHAPES,
    NOISE_PROCESSES,
    PEAKS,
    NoiseProcess,
    compute_step_response,
)
from cinevox_science.maps.likelihood.source import SegmentSource
from cinevox_science.progress import Progress

_MAX_DIMENSION_COUNT = 320
_MAX_ONSET_DIMENSION_COUNT = 6
_SIGNAL_TO_NOISE_RATIOS = np.geomspace(0.02, 500, 45)
_MIDDLE_PEAK = PEAKS[len(PEAKS) // 2]
_MAX_NOISE_HYPOTHESIS_COUNT = 12
# Relative to the features' mean eigenvalue. It admits all directions that are not nuisance.
_NOISE_EIGENVALUE = 0.01
# Features of low rank leave directions with equal eigenvalues, among which rounding errors would
# select. These terms prefer the directions of other (shape index, peak, tau), then slow ones.
_AXIS_KERNEL_WEIGHTS = {(0, _MIDDLE_PEAK, 0.0): 1.0} | dict.fromkeys(
    [(0, 3.0, 0.0), (0, 7.0, 0.0), (0, 5.0, 5.0), (0, 5.0, 16.0), (1, 5.0, 0.0)], 0.01
)
_AXIS_NOISE = NoiseProcess(0.9, 5)


class Segment:
    """The signal and noise covariances of consecutive repeat groups, in their informative subspace.

    Attributes:
        axes: (volume_count, dimension_count), orthonormal. Project the responses on them.
    """

    def __init__(
        self,
        groups: Sequence[PreprocessedRepeats],
        sources: Mapping[str, SegmentSource],
        grams: Mapping[UnitGroup, Tensor],
    ) -> None:
        self._groups, self._sources, self._grams = groups, sources, grams
        self._splits = np.cumsum([len(group.repeat_group.times) for group in groups])[:-1]
        self.axes = self._find_axes()
        self._raw_axes = self._remove_nuisance(self.axes)

    def compute_log_likelihoods(
        self, hypotheses: Sequence[Hypothesis], coordinates: Array, progress: Progress
    ) -> Array:
        """Return (hypothesis_count, peak_count, voxel_count), up to a constant per voxel.

        `coordinates` is (dimension_count, voxel_count). Each voxel has the noise process that
        explains it best.
        """
        covariances, responses = self._compute_covariances(hypotheses), to_device(coordinates)
        whiteners = [self._compute_whitener(process) for process in NOISE_PROCESSES]

        def compute_table(
            tasks: Sequence[tuple[Hypothesis, float]], whitener: Tensor, responses: Tensor
        ) -> Tensor:
            whitened = matmul(whitener, responses)

            def compute_row(task: tuple[Hypothesis, float]) -> Tensor:
                hypothesis, peak = task
                kernels = [(hypothesis.shape_index, peak, tau) for tau in hypothesis.taus]
                terms = [covariances[key] for key in product(hypothesis.groups, kernels)]
                if len(kernels) > 1:
                    terms = [term / term.trace().clamp(min=1e-30) for term in terms]
                covariance = torch.stack(terms).sum(0)
                return _integrate_likelihood(
                    matmul(matmul(whitener, covariance), whitener.T), whitened
                )

            return torch.stack([*map_single_threaded(compute_row, tasks)])

        tasks = [(h, _MIDDLE_PEAK) for h in hypotheses if h.shape_index == 0 and not h.is_mixture]
        tasks = tasks[:: -(-len(tasks) // _MAX_NOISE_HYPOTHESIS_COUNT)]
        noise_scores = [
            compute_table(tasks, whitener, responses).logsumexp(0) + whitener.diag().log().sum()
            for whitener in whiteners
        ]
        noise_indices = torch.stack(noise_scores).argmax(0)
        tasks = [(hypothesis, peak) for hypothesis in hypotheses for peak in PEAKS]
        table = responses.new_empty(len(tasks), responses.shape[1])
        for index, whitener in enumerate(whiteners):
            if (voxel_mask := noise_indices == index).any():
                table[:, voxel_mask] = compute_table(tasks, whitener, responses[:, voxel_mask])
            progress((index + 1) / len(whiteners))
        return to_numpy(table.unflatten(0, (len(hypotheses), len(PEAKS))))

    def _remove_nuisance(self, series: Array) -> Array:
        pairs = zip(self._groups, np.split(series, self._splits), strict=True)
        return np.vstack([group.remove_nuisance(rows) for group, rows in pairs])

    def _find_axes(self) -> Array:
        """The response to the stimulus's onset and offset as such is excluded, since it depends on
        attention and eye movements more than on the features."""
        volume_count = sum(len(group.repeat_group.times) for group in self._groups)
        covariance = _NOISE_EIGENVALUE * _AXIS_NOISE.compute_covariance(np.arange(volume_count))
        for name, (kernel, weight) in product(self._sources, _AXIS_KERNEL_WEIGHTS.items()):
            designs, _ = self._sources[name].build_design(compute_step_response(*kernel))
            design = to_device(self._remove_nuisance(np.vstack(designs)))
            signal = to_numpy(matmul(matmul(design, self._grams[UnitGroup(name)]), design.T))
            covariance += weight * signal / max(signal.diagonal().mean(), 1e-30)
        kernels = [(0, _MIDDLE_PEAK, 3.0), (0, _MIDDLE_PEAK, 10.0), (len(HRF_SHAPES) - 1, 5.0, 0.0)]
        kernels += [(0, peak, 0.0) for peak in PEAKS]
        source = [*self._sources.values()][-1]
        onsets = np.array([source.build_design(compute_step_response(*k))[1] for k in kernels]).T
        vectors, singular_values, _ = np.linalg.svd(self._remove_nuisance(onsets), False)
        count = min(_MAX_ONSET_DIMENSION_COUNT, volume_count // 20, np.sum(singular_values > 0.01))
        for _ in range(2):
            covariance = self._remove_nuisance(covariance)
            projection: Array = vectors[:, :count].T @ covariance
            covariance = (covariance - vectors[:, :count] @ projection).T
        eigenvalues, eigenvectors = eigh(to_device(np.ascontiguousarray(covariance)))
        axes = eigenvectors[:, eigenvalues > _NOISE_EIGENVALUE / 2]
        return np.ascontiguousarray(to_numpy(axes[:, -_MAX_DIMENSION_COUNT:]))

    def _compute_covariances(
        self, hypotheses: Sequence[Hypothesis]
    ) -> dict[tuple[UnitGroup, tuple[int, float, float]], Tensor]:
        groups: dict[tuple[str, tuple[int, float, float]], set[UnitGroup]] = {}
        for hypothesis in hypotheses:
            for group, peak, tau in product(hypothesis.groups, PEAKS, hypothesis.taus):
                kernel = hypothesis.shape_index, peak, tau
                groups.setdefault((group.source, kernel), set()).add(group)
        covariances, axes = {}, to_device(self._raw_axes).T
        for (source, kernel), members in groups.items():
            designs, _ = self._sources[source].build_design(compute_step_response(*kernel))
            design = matmul(axes, to_device(np.vstack(designs), copy=False))
            for group in members:
                covariances[group, kernel] = matmul(matmul(design, self._grams[group]), design.T)
        return covariances

    def _compute_whitener(self, process: NoiseProcess) -> Tensor:
        """Return the inverse of the Cholesky factor of the noise's covariance in the subspace."""
        covariance = np.zeros(2 * self.axes.shape[1:])
        for group, axes in zip(self._groups, np.split(self._raw_axes, self._splits), strict=True):
            times, repeat_count = group.repeat_group.times, len(group.repeat_group.repeats)
            covariance += axes.T @ process.compute_covariance(times) @ axes / repeat_count
        return to_device(np.linalg.inv(np.linalg.cholesky(covariance)))


def _integrate_likelihood(covariance: Tensor, responses: Tensor) -> Tensor:
    """Return the log likelihood (voxel_count,) of whitened `responses` (dimension_count,
    voxel_count), under log-uniform priors on the scale and on the signal-to-noise ratio."""
    # In float32 the log likelihood would be wrong by up to 0.4 at the highest ratios.
    eigenvalues, eigenvectors = eigh(covariance.double())
    eigenvalues = eigenvalues.relu() / eigenvalues.mean().clamp(min=1e-300)
    variances = (1 + torch.outer(to_device(_SIGNAL_TO_NOISE_RATIOS, None), eigenvalues)).float()
    squares = matmul(eigenvectors.T.float(), responses).square_()
    log_residuals = matmul(1 / variances, squares).log_().mul_(len(eigenvalues))
    return log_residuals.add_(variances.log().sum(1, keepdim=True)).mul_(-0.5).logsumexp(0)
