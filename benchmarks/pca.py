"""PCA of 1,440 s × 401,408 units to 90% of the variance, against scikit-learn's exact solver."""

import numpy as np
from sklearn.decomposition import PCA

from benchmarks import synthetic
from benchmarks.measurement import measure_resources, print_comparison
from cinevox_science.encoding.reduction import fit_basis
from tests.support.simulation import compute_column_correlations

ROW_COUNT, UNIT_COUNT = 1440, 401_408


def main():
    rows = np.hstack(
        list(synthetic.iter_synthetic_features(ROW_COUNT, UNIT_COUNT, 1.0, 0)), dtype=np.float32
    )
    with measure_resources() as measurement:
        _, scores = fit_basis([{"block2": rows}], use_second_stage=False, scale_layers=False)
    with measure_resources() as peer_measurement:
        expected = PCA(0.9, svd_solver="full", copy=False).fit_transform(rows)
    assert abs(scores.shape[1] - expected.shape[1]) <= 1
    min_r = np.abs(compute_column_correlations(scores[:, :100], expected[:, :100])).min()
    assert min_r > 0.999
    print(f"{scores.shape[1]} and {expected.shape[1]} components; first 100 agree at {min_r:.6f}")
    print_comparison(
        "PCA",
        measurement,
        peer_measurement,
        ROW_COUNT * UNIT_COUNT * (ROW_COUNT + 2 * scores.shape[1]) / 1e9,
    )


if __name__ == "__main__":
    main()
