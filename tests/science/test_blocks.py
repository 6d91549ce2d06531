import numpy as np
import pytest
import torch

from cinevox_science import VoxelRidge
from cinevox_science.compute import blocks
from cinevox_science.encoding.banded.fitting import fit_banded_voxels
from cinevox_science.encoding.fitting import TrainingData, fit_voxels
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics
from cinevox_science.encoding.reduction import fit_basis, project_features
from cinevox_science.timing.runs import Event, Run


def list_parts(columns, max_width):
    def return_part(part):
        if part.stop - part.start > max_width:
            raise torch.OutOfMemoryError
        return part.start, part.stop

    return list(blocks.map_within_memory(return_part, columns, 100))


def test_parts_are_halved_after_out_of_memory_error():
    assert list_parts(slice(5, 16), 11) == [(5, 16)]
    assert list_parts(slice(5, 16), 10) == [(5, 10), (10, 15), (15, 16)]
    assert list_parts(slice(0, 3), 1) == [(0, 1), (1, 2), (2, 3)]
    with pytest.raises(torch.OutOfMemoryError):
        list_parts(slice(0, 3), 0)


def test_parts_fit_in_free_memory(monkeypatch):
    monkeypatch.setattr(blocks, "get_free_bytes", lambda: 450)
    assert list_parts(slice(0, 10), 10) == [(0, 4), (4, 8), (8, 10)]


def test_results_do_not_depend_on_free_memory(monkeypatch):
    rng = np.random.default_rng(0)
    videos = [{name: rng.random((60, 90), np.float32).cumsum(1) for name in "ab"} for _ in range(2)]
    space = FeatureScores({"v": rng.normal(size=(120, 4))}, np.zeros((1, 4)))
    responses = rng.standard_normal((120, 9), np.float32)
    with_constant_voxel = np.hstack([responses, 0 * responses[:, :1]])
    data = TrainingData([Run("run", 1.0, 120, (Event("v", 0, 0, 120),))], [with_constant_voxel])

    def compute_results():
        basis, scores = fit_basis(videos, np.arange(120) % 50 < 40)
        signs = np.sign(scores[0])
        return [
            basis.components.T * signs,
            scores * signs,
            np.vstack(project_features(basis, videos)) * signs,
            VoxelRidge().fit(space.scores["v"], responses).coef_,
            fit_voxels(data, [space], Hemodynamics()).weights,
            fit_banded_voxels(data, [space], Hemodynamics()).weights,
        ]

    expected_results = compute_results()
    monkeypatch.setattr(blocks, "get_free_bytes", lambda: 25_000)
    for actual, expected in zip(compute_results(), expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
