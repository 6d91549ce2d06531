"""The randomized PCA at the length of the paper's 12.8 h subject, on one narrow synthetic layer.

Read time grows with the unit count; the solver's time and memory depend only on the row count.
"""

import numpy as np

from benchmarks import synthetic
from benchmarks.measurement import measure_resources
from cinevox_science.encoding.reduction import fit_basis

ROW_COUNT, UNIT_COUNT = 46_080, 4096


def main():
    rows = np.hstack(
        list(synthetic.iter_synthetic_features(ROW_COUNT, UNIT_COUNT, 1.2, 0, block_size=1024))
    )
    with measure_resources() as measurement:
        basis, scores = fit_basis([{"layer": rows}], use_second_stage=False)
    centered = rows.astype(np.float32) - rows.mean(0, np.float32)
    eigenvalues = np.linalg.eigvalsh(centered.T @ centered)[::-1]
    exact_count = int((eigenvalues.cumsum() < 0.9 * eigenvalues.sum()).sum()) + 1
    print(
        f"{ROW_COUNT:,} s × {UNIT_COUNT:,} units: {measurement.seconds:.0f} s, "
        f"{measurement.peak_gb:.1f} GB; "
        f"{scores.shape[1]} components explain {basis.layers[0].explained:.2%}; "
        f"exact PCA requires {exact_count}"
    )
    assert exact_count <= scores.shape[1] <= 1.05 * exact_count


if __name__ == "__main__":
    main()
