"""`level` for the layers of a transformer, of which only every third or sixth is selected."""

import numpy as np
import pytest

from cinevox_science.maps.likelihood.hypotheses import list_level_hypotheses
from cinevox_science.maps.likelihood.kernels import PEAKS
from cinevox_science.maps.likelihood.posterior import Likelihoods


def build_likelihoods(spacing):
    """Of 40 voxels, 28 clearly follow the first of four layers and 12 the second."""
    levels = {f"block{index}": spacing * index for index in range(1, 5)}
    hypotheses = list_level_hypotheses(levels, "own", "own")
    values = np.array([hypothesis.value for hypothesis in hypotheses]) / spacing
    table = -20 * np.abs(np.subtract.outer(values, np.repeat([1, 2], [28, 12])))
    table = table[:, None].repeat(len(PEAKS), 1).astype(np.float32)
    return Likelihoods.from_hypotheses("level", hypotheses, table, np.eye(40))


@pytest.mark.parametrize("spacing", [3, 6])
def test_estimates_scale_with_the_spacing_of_layers(spacing):
    actual, expected = build_likelihoods(spacing), build_likelihoods(1)
    np.testing.assert_allclose(
        actual.estimate_voxels()[0], spacing * expected.estimate_voxels()[0], rtol=1e-3
    )
    _, low, high = actual.estimate_regions([np.arange(40)])[0].compute_quantiles()
    assert low < 1.3 * spacing < high
