"""Hyperalignment of one region, on z-scored responses (volume_count, voxel_count).

Filtered data have many directions of very small variance, which float32 would rotate arbitrarily.
The arithmetic is therefore in float64, unless a prior makes every cross-product well-conditioned.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import to_device, to_numpy
from cinevox_science.compute.linalg import eigh, matmul

MAX_ITERATION_COUNT = 50
# The iteration stops when the template's energy changes by less than this fraction.
CONVERGENCE_TOLERANCE = 1e-4
_MIN_EIGENVALUE_RATIO = 1e-11
# Filtered or short recordings leave directions unconstrained, and rounding would rotate them
# differently on every machine. This much larger bias keeps them near the identity.
_TIE_BREAK_WEIGHT = 1e-11
# This many Newton–Schulz steps converge only if the condition number is below about 1,000.
_MAX_NEWTON_SCHULZ_STEP_COUNT = 14
# Below this norm of XXᵀ − I, one more step reaches the precision of float32.
_NEWTON_SCHULZ_TOLERANCE = 5e-3


class _IllConditionedError(ArithmeticError):
    """The polar factor requires float64."""


def solve_procrustes(responses: Array, template: Array, prior: Array | None = None) -> Array:
    """Return the orthogonal map (voxel_count, dimension_count) from `responses` that best fits
    `template` (volume_count, dimension_count).

    `prior` has the shape of the map, and is added to the cross-product divided by volume_count.
    """
    x, y = to_device(responses, torch.float64), to_device(template, torch.float64)
    product = matmul(x.T, y) / len(x)
    return to_numpy(_solve_polar(product if prior is None else product + to_device(prior)).float())


def fit_hyperalignment(
    subjects: Sequence[Array], priors: Sequence[Array] | None = None
) -> list[Array]:
    """Return each subject's map (voxel_count, dimension_count), where dimension_count is the
    largest voxel count. `priors` contains one prior per subject; see `solve_procrustes`.

    Starts from the largest subject and alternates Procrustes with averaging. A map with orthonormal
    rows is equivalent to zero-padding the subject and rotating.
    """
    voxel_counts = [responses.shape[1] for responses in subjects]
    scale = len(subjects[0]) ** 0.5
    stacked = _compress_rows(to_device(np.hstack(subjects), torch.float64) / scale)
    biases = [to_device(prior) for prior in priors or np.zeros((len(subjects), 1, 1))]
    if all(bias.any() for bias in biases):
        with suppress(_IllConditionedError):
            blocks = stacked.float().split(voxel_counts, 1)
            return _iterate_procrustes(blocks, biases, _run_newton_schulz)
    return _iterate_procrustes(stacked.split(voxel_counts, 1), biases, _solve_polar)


def _iterate_procrustes(
    blocks: Sequence[Tensor], biases: Sequence[Tensor], solve_polar: Callable[[Tensor], Tensor]
) -> list[Array]:
    reference_index = int(np.argmax([x.shape[1] for x in blocks]))
    rotations = [
        torch.eye(x.shape[1]).to(x)
        if index == reference_index
        else solve_polar(matmul(x.T, blocks[reference_index]) + biases[index])
        for index, x in enumerate(blocks)
    ]
    # Without a prior, one Procrustes solution is the optimum for two subjects.
    is_optimal = len(blocks) == 2 and not any(bias.any() for bias in biases)
    terms = [matmul(x, rotations[index] / len(blocks)) for index, x in enumerate(blocks)]
    template, energy = torch.stack(terms).sum(0), 0.0
    for _ in range(0 if is_optimal else MAX_ITERATION_COUNT):
        for index, x in enumerate(blocks):
            # The energy of a subject's term is invariant under rotation. Excluding the term
            # preserves the optimum, and converges in far fewer iterations.
            template -= terms[index]
            rotations[index] = solve_polar(matmul(x.T, template).add_(biases[index]))
            terms[index] = matmul(x, rotations[index] / len(blocks))
            template += terms[index]
        energy, previous_energy = float(template.square().sum()), energy
        if abs(energy - previous_energy) <= CONVERGENCE_TOLERANCE * energy:
            break
    return [to_numpy(rotation.float()) for rotation in rotations]


def _compress_rows(responses: Tensor) -> Tensor:
    """Replace a long recording by the Cholesky factor of its Gram matrix, which has the same
    cross-products."""
    if len(responses) <= 1.5 * responses.shape[1]:
        return responses
    gram = matmul(responses.T, responses)
    # Smoothed or duplicated voxels make it singular, and rounding then makes it indefinite.
    gram.diagonal().add_(1e-13 * gram.diagonal().mean())
    factor, error_code = torch.linalg.cholesky_ex(gram, upper=True)
    return responses if error_code else factor


def _run_newton_schulz(matrix: Tensor) -> Tensor:
    """Return the orthogonal polar factor from matrix products, by the Newton–Schulz iteration with
    Chen and Chow's scaling. Overestimating the smallest singular value only adds steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return _run_newton_schulz(matrix.T).T
    gram = matmul(matrix, matrix.T)
    if not (squared_norm_bound := float(gram.abs().sum(1).max())) > 0:
        raise _IllConditionedError
    factor, diagonal = matrix / squared_norm_bound**0.5, gram.div_(squared_norm_bound).diagonal()
    min_singular_value = max(0.8 * float(diagonal.min()) ** 0.5, 0.05)
    for _ in range(_MAX_NEWTON_SCHULZ_STEP_COUNT):
        gram.diagonal().sub_(1)
        is_last_step = float(gram.norm()) < _NEWTON_SCHULZ_TOLERANCE
        scale = 1 if is_last_step else (3 / (1 + min_singular_value + min_singular_value**2)) ** 0.5
        gram.mul_(-(scale**3) / 2).diagonal().add_((3 * scale - scale**3) / 2)
        factor = matmul(gram, factor)
        if is_last_step:
            return factor
        min_singular_value *= scale * (3 - (scale * min_singular_value) ** 2) / 2
        gram = matmul(factor, factor.T)
    raise _IllConditionedError


def _solve_polar(matrix: Tensor) -> Tensor:
    """Return the orthogonal polar factor UVᵀ. For a well-conditioned `matrix`, an
    eigendecomposition is faster than the SVD."""
    if matrix.shape[0] > matrix.shape[1]:
        return _solve_polar(matrix.T).T
    eigenvalues, eigenvectors = eigh(matmul(matrix, matrix.T))
    if eigenvalues[0] > _MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
        factor = eigenvectors * eigenvalues**-0.25
        return matmul(matmul(factor, factor.T), matrix)
    bias = _TIE_BREAK_WEIGHT * eigenvalues[-1].sqrt() * torch.eye(*matrix.shape).to(matrix)
    u, _, vt = torch.linalg.svd(matrix + bias, full_matrices=False)
    return matmul(u, vt)
