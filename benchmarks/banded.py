"""Banded ridge with three feature spaces and 5 folds, against himalaya with 20 draws and 15 alphas.

The data are simulated. himalaya's estimator, backend and batch sizes are chosen by trials on a
smaller problem of the same shape. Both solvers are timed through the prediction of new volumes.
A first case measures the memory of a whole cortex, including the data and all weights.
"""

import warnings
from itertools import product

import numpy as np
from himalaya.backend import set_backend
from himalaya.kernel_ridge import MultipleKernelRidgeCV
from himalaya.ridge import GroupRidgeCV

from benchmarks.measurement import measure_resources
from cinevox_science import BandedVoxelRidge

# Volume count, band sizes and voxel count.
CASES = {"tall": (1500, (300, 200, 100), 3000), "wide": (1000, (3000, 2000, 1000), 4000)}
CORTEX_CASE = (1440, (3000, 2000, 1000), 59_412)
ALPHAS = np.logspace(-2, 5, 15)
TRIAL_DIVISOR, TEST_VOLUME_COUNT = 4, 1000
# Whether to use kernels, backend, number of voxel batches, and alpha batch size.
SOLVER_SETTINGS = [
    (use_kernels, backend, *batching)
    for use_kernels, backend, batching in product(
        (False, True), ("numpy", "torch"), ((1, 5), (4, 15))
    )
]


def simulate_problem(volume_count, bands, voxel_count, rng):
    """Return training and test (x, y). The spaces are correlated and have power-law spectra. Each
    voxel has its own variance fractions, and a signal of up to 1.5 times the noise."""
    row_count = volume_count + TEST_VOLUME_COUNT
    shared = rng.standard_normal((row_count, max(bands)), np.float32)
    fractions = rng.dirichlet([0.5] * len(bands), voxel_count).T
    amplitudes = (np.sqrt(fractions) * rng.uniform(0, 1.5, voxel_count)).astype(np.float32)
    y, spaces = rng.standard_normal((row_count, voxel_count), np.float32), []
    for size, amplitude in zip(bands, amplitudes, strict=True):
        space = rng.standard_normal((row_count, size), np.float32) + shared[:, :size] / 2
        space *= np.arange(1, size + 1, dtype=np.float32) ** -0.5
        space /= np.sqrt(space.var(0).sum())
        y += space @ (rng.standard_normal((size, voxel_count), np.float32) * amplitude)
        spaces.append(space)
    x = np.hstack(spaces)
    return (x[:volume_count], y[:volume_count]), (x[volume_count:], y[volume_count:])


def predict_with_himalaya(x, y, test_x, bands, settings):
    use_kernels, backend, voxel_batch_count, alpha_batch_size = settings
    set_backend(backend)
    parameters = {"n_iter": 20, "alphas": ALPHAS, "progress_bar": False}
    parameters |= {"n_targets_batch": y.shape[1] // voxel_batch_count}
    parameters |= {"n_alphas_batch": alpha_batch_size}
    inputs, test_inputs = (np.split(array, np.cumsum(bands)[:-1], 1) for array in (x, test_x))
    if use_kernels:
        test_inputs = np.stack([a @ b.T for a, b in zip(test_inputs, inputs, strict=True)])
        inputs = np.stack([space @ space.T for space in inputs])
        model = MultipleKernelRidgeCV("precomputed", solver_params=parameters, random_state=0)
    else:
        model = GroupRidgeCV("input", solver_params=parameters, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(model.fit(inputs, y).predict(test_inputs))


def select_settings(volume_count, bands, voxel_count, rng):
    """Scale all dimensions equally, which preserves the relative cost of each step."""
    bands = [size // TRIAL_DIVISOR for size in bands]
    sizes = volume_count // TRIAL_DIVISOR, bands, voxel_count // TRIAL_DIVISOR
    (x, y), _ = simulate_problem(*sizes, rng)

    def time_trial(settings):
        with measure_resources() as measurement:
            predict_with_himalaya(x, y, x[:10], bands, settings)
        return measurement.seconds

    return min(SOLVER_SETTINGS, key=time_trial)


def compute_mean_correlation(predicted, y):
    predicted, y = predicted - predicted.mean(0), y - y.mean(0)
    return np.mean((predicted * y).sum(0) / np.sqrt((predicted**2).sum(0) * (y**2).sum(0)))


def measure_cortex(rng):
    (x, y), _ = simulate_problem(*CORTEX_CASE, rng)
    with measure_resources() as measurement:
        weights = BandedVoxelRidge(CORTEX_CASE[1]).fit(x, y).coef_
    print(
        f"banded ridge, {len(x)} volumes, weights of shape {weights.shape}: "
        f"{measurement.seconds:.1f} s and {measurement.peak_gb:.1f} GB"
    )


def compare_solvers(name, case, rng):
    bands, settings = case[1], select_settings(*case, rng)
    (x, y), (test_x, test_y) = simulate_problem(*case, rng)
    with measure_resources() as measurement:
        predicted = BandedVoxelRidge(bands).fit(x, y).predict(test_x)
    with measure_resources() as peer_measurement:
        peer_predicted = predict_with_himalaya(x, y, test_x, bands, settings)
    r, peer_r = (compute_mean_correlation(p, test_y) for p in (predicted, peer_predicted))
    print(
        f"banded ridge, {name}: {measurement.seconds:.1f} s against "
        f"{peer_measurement.seconds:.1f} s, {peer_measurement.seconds / measurement.seconds:.1f}×; "
        f"held-out r {r:.4f} against {peer_r:.4f}; himalaya's settings {settings}"
    )


def main():
    rng = np.random.default_rng(0)
    measure_cortex(rng)
    for name, case in CASES.items():
        compare_solvers(name, case, rng)


if __name__ == "__main__":
    main()
