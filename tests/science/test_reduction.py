import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from cinevox_science import InputError, arrays
from cinevox_science.compute import linalg
from cinevox_science.compute.linalg import matmul
from cinevox_science.encoding import eigenvectors
from cinevox_science.encoding.reduction import fit_basis, project_features
from tests.support.simulation import compute_column_correlations


def generate_layer(rng, row_count, unit_count, scale):
    rank = min(row_count, unit_count)
    sources = rng.normal(size=(row_count, rank)) * 0.8 ** np.arange(rank)
    signal = sources @ rng.normal(size=(rank, unit_count))
    return (scale * (signal + 3 * rng.normal(size=unit_count))).astype(np.float32)


def compute_expected_scores(train, test, variance, is_scaled):
    """Return scikit-learn's scores, and the smallest distance of a stage's cumulative variance
    from `variance`."""
    stages, layer_scores = [], []
    for name, rows in train.items():
        scale = rows.var(0, ddof=1).sum() ** -0.5 if is_scaled else 1
        stages.append(PCA(variance, svd_solver="full").fit(rows.astype(float) * scale))
        layer_scores.append(
            stages[-1].transform(np.vstack([rows, test[name]]).astype(float) * scale)
        )
    stages.append(PCA(variance, svd_solver="full").fit(np.hstack(layer_scores)[: len(rows)]))
    margin = min(np.abs(pca.explained_variance_ratio_.cumsum() - variance).min() for pca in stages)
    return stages[-1].transform(np.hstack(layer_scores)), margin


@given(
    seed=st.integers(0, 2**16),
    row_count=st.integers(8, 60),
    unit_counts=st.lists(st.integers(2, 700), min_size=1, max_size=4),
    variance=st.floats(0.5, 0.99),
    is_scaled=st.booleans(),
)
def test_scores_match_scikit_learn(seed, row_count, unit_counts, variance, is_scaled):
    rng = np.random.default_rng(seed)
    layers = {
        str(index): generate_layer(rng, row_count + 5, unit_count, 3.0**index)
        for index, unit_count in enumerate(unit_counts)
    }
    train = {name: matrix[:row_count] for name, matrix in layers.items()}
    test = {name: matrix[row_count:] for name, matrix in layers.items()}
    expected, margin = compute_expected_scores(train, test, variance, is_scaled)
    assume(margin > 1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "BLOCK_ELEMENT_COUNT", 1)
        training_mask = np.arange(row_count + 5) < row_count
        basis, scores = fit_basis(
            [train, test], training_mask, variance=variance, scale_layers=is_scaled
        )
        projected = np.vstack(project_features(basis, [train, test]))
    tolerance = 2e-3 * np.abs(expected).max()
    np.testing.assert_allclose(
        scores * np.sign((scores * expected).sum(0)), expected, atol=tolerance
    )
    np.testing.assert_allclose(projected, scores, atol=tolerance)
    np.testing.assert_allclose(
        basis.components @ basis.components.T, np.eye(scores.shape[1]), atol=1e-3
    )


def test_basis_is_independent_of_held_out_rows():
    rng = np.random.default_rng(0)
    rows, training_mask = generate_layer(rng, 40, 100, 1), np.arange(40) < 30
    modified_rows = np.where(training_mask[:, None], rows, 100 * rows[::-1])
    expected, basis = (
        fit_basis([{"layer": matrix}], training_mask)[0] for matrix in (rows, modified_rows)
    )
    assert np.array_equal(basis.components, expected.components)


@pytest.mark.parametrize(
    ("row_count", "scale", "expected_message"),
    [
        (21, 1, "Layer 'audio' has total variance 0 over 21 training rows"),
        (21, np.nan, "total variance nan"),
        (1, 1, "at least 2 training rows; got 1"),
    ],
    ids=["constant", "nan", "single-row"],
)
def test_fit_basis_rejects_features_without_variance(row_count, scale, expected_message):
    rows = np.tile(np.float32([0.1, 0.7, 3.3]) * scale, (row_count, 1))
    with pytest.raises(InputError, match=expected_message):
        fit_basis([{"audio": rows}])


def test_randomized_solver_matches_exact_solver(monkeypatch):
    rng = np.random.default_rng(0)
    videos = [
        {
            name: (rng.normal(size=(600, 900)) * np.arange(1, 901) ** -slope).astype(np.float32)
            for name, slope in (("a", 0.7), ("b", 1.0))
        }
    ]
    _, expected = fit_basis(videos)
    monkeypatch.setattr(eigenvectors, "MAX_EXACT_SIZE", 50)
    monkeypatch.setattr(eigenvectors, "RANDOMIZED_RANKS", (16, 128))
    basis, scores = fit_basis(videos)
    assert scores.shape == expected.shape
    assert np.abs(compute_column_correlations(scores, expected)).min() > 0.999
    np.testing.assert_allclose(project_features(basis, videos)[0], scores, atol=1e-4)
    monkeypatch.setattr(eigenvectors, "RANDOMIZED_RANKS", (16,))
    basis, scores = fit_basis(videos)
    assert basis.layers[0].explained < 0.89
    np.testing.assert_allclose(project_features(basis, videos)[0], scores, atol=1e-4)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (2, 2), (50, 7), (50, 50)])
def test_largest_eigenpairs_match_numpy(size, count, monkeypatch):
    monkeypatch.setattr(linalg, "_PANEL_WIDTH", 16)
    rows = np.random.default_rng(0).normal(size=(2 * size, size))
    gram = rows.T @ rows
    values, vectors = linalg.compute_largest_eigenpairs(
        torch.tensor(gram).float().tril(), lambda _: count
    )
    expected_values, expected_vectors = (x[..., ::-1][..., :count] for x in np.linalg.eigh(gram))
    np.testing.assert_allclose(values.numpy(), expected_values, rtol=1e-4)
    np.testing.assert_allclose(abs(vectors.numpy().T @ expected_vectors), np.eye(count), atol=1e-3)


def test_matmul_with_few_rows_matches_torch():
    a, b = torch.randn(11, 2100), torch.randn(2100, 2100)
    for operand in (b, b.T):
        torch.testing.assert_close(matmul(a, operand), a @ operand, atol=1e-3, rtol=1e-4)


@pytest.mark.long
def test_add_gram_handles_matrix_above_symmetric_product_limit():
    """Runs in a subprocess, because the BLAS crash occurs only with several threads."""
    script = """
import torch
from cinevox_science.compute.linalg import add_gram, matmul
rows, gram = torch.randn(1024, 32_000), torch.ones(32_000, 32_000)
add_gram(gram, rows)
for row in (0, 2047, 2048, 31_999):
    expected = 1 + rows[:, row] @ rows[:, : row + 1]
    torch.testing.assert_close(gram[row, : row + 1], expected, atol=1e-3, rtol=1e-4)
del gram
rows = rows[:, :17_000].double()
torch.testing.assert_close(matmul(rows.T, rows)[-1], rows[:, -1] @ rows)
"""
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
