"""The leading eigenvectors of a Gram matrix: exact, or randomized for a very large matrix."""

import torch
from torch import Tensor

from cinevox_science.compute.device import get_device
from cinevox_science.compute.linalg import (
    compute_largest_eigenpairs,
    eigh,
    matmul,
    matmul_symmetric,
)

# Above this size an exact decomposition takes hours and the memory of three more matrices.
MAX_EXACT_SIZE = 20_000
# The subspace ranks that the randomized solver tries in order. The last bounds its memory.
RANDOMIZED_RANKS = (1024, 3072, 8192)
_POWER_ITERATION_COUNT = 3
_CONVERGED_RANK_FRACTION = 0.8
# Below this fraction of the largest eigenvalue, a float32 Gram matrix contains only rounding error.
_RANK_TOLERANCE = 1e-6


def uses_exact_solver(size: int) -> bool:
    return size <= MAX_EXACT_SIZE


def compute_leading_eigenvectors(gram: Tensor, variance_fraction: float) -> tuple[Tensor, Tensor]:
    """Return the fewest eigenvalues that sum to `variance_fraction` of the trace, in descending
    order, and their eigenvectors (size, component_count).

    `gram` (size, size) is the output of `add_gram`, and is overwritten. The randomized solver
    returns less variance if its largest rank is insufficient.
    """
    target_variance = variance_fraction * float(gram.diagonal().double().sum())
    if uses_exact_solver(len(gram)):
        return compute_largest_eigenpairs(
            gram, lambda eigenvalues: _count_components(eigenvalues, target_variance)
        )
    for rank in RANDOMIZED_RANKS:
        eigenvalues, eigenvectors = _run_subspace_iteration(gram, rank)
        component_count = _count_components(eigenvalues, target_variance)
        if component_count <= _CONVERGED_RANK_FRACTION * rank:
            break
    return eigenvalues[-component_count:].flip(0), eigenvectors[:, -component_count:].flip(1)


def _count_components(ascending_eigenvalues: Tensor, target_variance: float) -> int:
    eigenvalues = ascending_eigenvalues.flip(0).clamp(min=0).double()
    rank = int((eigenvalues > _RANK_TOLERANCE * eigenvalues[0]).sum())
    return min(int((eigenvalues.cumsum(0) < target_variance).sum()) + 1, rank)


def _run_subspace_iteration(gram: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Run Halko, Martinsson and Tropp's range finder with a fixed seed. The smallest of the
    returned eigenpairs have not converged."""
    generator = torch.Generator().manual_seed(0)
    subspace = torch.randn(rank, len(gram), generator=generator).T.to(get_device())
    for _ in range(_POWER_ITERATION_COUNT):
        subspace = torch.linalg.qr(matmul_symmetric(gram, subspace)).Q
    eigenvalues, eigenvectors = eigh(matmul(subspace.T, matmul_symmetric(gram, subspace)))
    return eigenvalues, matmul(subspace, eigenvectors)
