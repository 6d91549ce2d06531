"""Ridge with 15 alphas and 5 folds, against himalaya in float32.

himalaya's primal or kernel form is chosen by a trial on a smaller problem of the same shape. It
then runs at full size with each of `SOLVER_SETTINGS`, and the fastest is reported. Cinevox runs
before each, and its median is reported. Both are timed through the prediction of new volumes, and
through the computation of all weights.
"""

import warnings
from operator import attrgetter

import numpy as np
from himalaya.backend import set_backend
from himalaya.kernel_ridge import KernelRidgeCV
from himalaya.ridge import RidgeCV

from benchmarks.measurement import measure_resources, print_comparison
from cinevox_science import VoxelRidge

ALPHAS = np.logspace(-2, 5, 15)
CASES = {"tall": (4320, 1500, 59_412), "wide": (1440, 6000, 59_412)}
TRIAL_DIVISOR, VOXEL_BATCH_SIZE, TEST_VOLUME_COUNT = 5, 10_000, 360
# Backend, voxel batch size, and alpha batch size.
SOLVER_SETTINGS = (
    ("torch", VOXEL_BATCH_SIZE, 5),
    ("numpy", VOXEL_BATCH_SIZE, 5),
    ("numpy", 2000, 15),
)


def fit_himalaya(
    x, y, alphas, use_kernel=False, backend="numpy", voxel_batch_size=2000, alpha_batch_size=5
):
    set_backend(backend)
    batch_sizes = {"n_targets_batch": voxel_batch_size, "n_alphas_batch": alpha_batch_size}
    with warnings.catch_warnings(action="ignore"):
        return (KernelRidgeCV if use_kernel else RidgeCV)(
            alphas, cv=5, solver_params=batch_sizes
        ).fit(x, y)


def get_weights(model):
    """Return the weights, (feature_count, voxel_count)."""
    if isinstance(model, VoxelRidge):
        return model.coef_.T
    return np.asarray(model.get_primal_coef() if isinstance(model, KernelRidgeCV) else model.coef_)


def measure_fit(fit, test_x):
    """Return the model, its (predictions, weights), and the measurement through each of them."""
    with measure_resources() as weights_measurement:
        with measure_resources() as prediction_measurement:
            model = fit()
            predicted = np.asarray(model.predict(test_x))
        weights = get_weights(model)
    return model, (predicted, weights), (prediction_measurement, weights_measurement)


def is_kernel_form_faster(x, y):
    """Scale all dimensions equally, which preserves the relative cost of each step."""
    x, y = (
        array[: len(array) // TRIAL_DIVISOR, : array.shape[1] // TRIAL_DIVISOR].copy()
        for array in (x, y)
    )

    def time_trial(use_kernel):
        with measure_resources() as measurement:
            fit_himalaya(
                x, y, ALPHAS, use_kernel, voxel_batch_size=VOXEL_BATCH_SIZE // TRIAL_DIVISOR
            )
        return measurement.seconds

    # The best of three trials each, since one outlier could select the slower form.
    return min(3 * [False, True], key=time_trial)


def simulate_problem(volume_count, feature_count, voxel_count, rng):
    x = rng.standard_normal((volume_count + TEST_VOLUME_COUNT, feature_count), np.float32)
    x *= np.arange(1, feature_count + 1, dtype=np.float32) ** -0.5
    x, test_x = x[:volume_count], x[volume_count:]
    y = x @ rng.standard_normal((feature_count, voxel_count), np.float32)
    y *= rng.random(voxel_count, np.float32) / y.std(0)
    y += rng.standard_normal(y.shape, np.float32)
    return x, y, test_x


def compare_solvers(x, y, test_x, use_kernel, settings):
    """Assert that Cinevox and himalaya agree, and return the measurements of both."""
    model, outputs, measurements = measure_fit(lambda: VoxelRidge(ALPHAS).fit(x, y), test_x)
    peer_model, expected, peer_measurements = measure_fit(
        lambda: fit_himalaya(x, y, ALPHAS, use_kernel, *settings), test_x
    )
    equal_alpha_mask = np.isclose(np.asarray(peer_model.best_alphas_), model.alpha_, rtol=1e-3)
    error = max(
        np.linalg.norm((a - b)[:, equal_alpha_mask]) / np.linalg.norm(b[:, equal_alpha_mask])
        for a, b in zip(outputs, expected, strict=True)
    )
    assert equal_alpha_mask.mean() > 0.99 and error < 1e-3
    print(
        f"{measurements[0].seconds:.1f} s against {peer_measurements[0].seconds:.1f} s for "
        f"kernel={use_kernel}, {settings}; "
        f"{equal_alpha_mask.mean():.2%} of alphas equal, predictions and weights within {error:.0e}"
    )
    return measurements, peer_measurements


def main():
    rng = np.random.default_rng(0)
    for name, (volume_count, feature_count, voxel_count) in CASES.items():
        x, y, test_x = simulate_problem(volume_count, feature_count, voxel_count, rng)
        use_kernel = is_kernel_form_faster(x, y)
        measurements, peer_measurements = zip(
            *(compare_solvers(x, y, test_x, use_kernel, settings) for settings in SOLVER_SETTINGS),
            strict=True,
        )
        # Multiplications per voxel. A wide design's estimates take 4.3 n², and its scores 1.25 n².
        solve_cost = (
            6.55 * volume_count**2
            if feature_count > volume_count
            else feature_count * (10 * feature_count + 2 * volume_count)
        )
        stages = {
            "": solve_cost,
            " and all weights": solve_cost + feature_count * min(volume_count, feature_count),
        }
        for stage_index, (label, cost) in enumerate(stages.items()):
            _, median, _ = sorted(
                (pair[stage_index] for pair in measurements), key=attrgetter("seconds")
            )
            fastest = min(
                (pair[stage_index] for pair in peer_measurements), key=attrgetter("seconds")
            )
            print_comparison(
                f"ridge, {name}, predictions{label}", median, fastest, 2 * cost * voxel_count / 1e9
            )


if __name__ == "__main__":
    main()
