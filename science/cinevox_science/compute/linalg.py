"""Matrix products and decompositions, with the fastest library for each device."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from cinevox_science.compute import onednn

SMALL_ROW_COUNT = 32
# OpenBLAS's threaded `x @ x.T` crashes on large results, such as 17,000 rows of float64.
_MAX_SYMMETRIC_SIZE = 10_000
_PANEL_WIDTH = 2048


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b`. A CPU uses NumPy's BLAS, because torch's runs at half speed on AMD
    processors and does not exploit the symmetry of `x @ x.T`."""
    if a.is_cuda or a.dtype == torch.bfloat16:
        return a @ b
    is_memory_bound = a.ndim == 2 and 0 < len(a) <= SMALL_ROW_COUNT and b.numel() > 2**18
    if is_memory_bound and _is_supported_by_onednn(b):
        return onednn.multiply_matrices(a, b)  # Unlike BLAS, it does not copy `b` first.
    if len(a) > _MAX_SYMMETRIC_SIZE and a.data_ptr() == b.data_ptr():
        b = b.clone()
    return torch.from_numpy(a.numpy() @ b.numpy())


def matmul_in_thread(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b` for a 2-D `b`. Unlike `matmul`, it uses the caller's torch thread count."""
    return onednn.multiply_matrices(a, b) if _is_supported_by_onednn(b) else a @ b


def _is_supported_by_onednn(b: Tensor) -> bool:
    is_supported = not b.is_cuda and b.dtype == torch.float32 and b.numel() > 0
    return is_supported and onednn.probe_matrix_product()


def add_gram(gram: Tensor, rows: Tensor) -> None:
    """Add `rows.T @ rows`, for `rows` (row_count, size), to `gram` (size, size) in place.

    On a CPU only the lower triangle is valid.
    """
    if gram.is_cuda:
        gram.addmm_(rows.T, rows)
    elif len(gram) > _MAX_SYMMETRIC_SIZE:
        for start in range(0, len(gram), _PANEL_WIDTH):
            stop = start + _PANEL_WIDTH
            gram[start:stop, :stop] += matmul(rows[:, start:stop].T, rows[:, :stop])
    else:
        scipy.linalg.blas.ssyrk(1.0, rows.numpy().T, 1.0, gram.numpy().T, overwrite_c=True)


def matmul_symmetric(lower: Tensor, b: Tensor) -> Tensor:
    """Multiply a matrix (size, size) computed by `add_gram` with `b` (size, column_count)."""
    if lower.is_cuda:
        return lower @ b
    return torch.from_numpy(scipy.linalg.blas.ssymm(1.0, lower.numpy().T, b.numpy()))


def compute_largest_eigenpairs(
    lower: Tensor, select_count: Callable[[Tensor], int]
) -> tuple[Tensor, Tensor]:
    """As `eigh` in float32, for the largest eigenvalues and in descending order. `select_count`
    receives all eigenvalues in ascending order, and returns the number to keep.

    On a CPU only those eigenvectors are transformed back from the tridiagonal form.
    """
    if lower.is_cuda or len(lower) == 1:
        eigenvalues, eigenvectors = eigh(lower)
        count = select_count(eigenvalues)
        return eigenvalues[-count:].flip(0), eigenvectors[:, -count:].flip(1)
    # SciPy can apply only the reflectors from LAPACK's lower triangle, which is torch's upper one.
    for start in range(0, len(lower), _PANEL_WIDTH):
        panel = slice(start, start + _PANEL_WIDTH)
        lower[panel, start:] = lower[start:, panel].T.clone()
    lapack, workspace_size = scipy.linalg.lapack, 64 * (len(lower) + 65)
    reflectors, diagonal, subdiagonal, factors, _ = lapack.ssytrd(
        lower.numpy().T, lower=True, lwork=workspace_size, overwrite_a=True
    )
    values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, subdiagonal, lapack_driver="stevd")
    count = select_count(torch.from_numpy(values))
    values, vectors = values[::-1][:count].copy(), vectors[:, ::-1][:, :count].copy("F")
    arguments = reflectors[1:, :-1], factors, vectors[1:], workspace_size
    vectors[1:] = lapack.sormqr("L", "N", *arguments)[0]
    return torch.from_numpy(values), torch.from_numpy(vectors)


def eigh(lower: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending eigenvalues (size,) and eigenvectors (size, size), as columns.

    Only the lower triangle is read, and `lower` may be overwritten. On a CPU, OpenBLAS's LAPACK is
    up to twice as fast as torch's. NumPy's call releases the GIL, but only SciPy's computes in
    float32.
    """
    if lower.is_cuda:
        return tuple(torch.linalg.eigh(lower))
    if lower.dtype == torch.float64:
        arrays = np.linalg.eigh(lower.numpy())
    else:
        arrays = scipy.linalg.eigh(lower.numpy().T, lower=False, overwrite_a=True, driver="evd")
    return torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1])
