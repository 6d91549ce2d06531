"""Recovery of planted variance fractions, and false positives of their tests, on simulated voxels.

Usage: python -m benchmarks.partition
"""

from itertools import product

import numpy as np

from cinevox_science import EncodingModel
from tests.support.spaces import PlantedSpaces

WIDTHS, NOISE_VARIANCE, SEEDS = {"a": 20, "b": 10, "c": 5}, 0.5, (100, 101)
VARIANCES = np.repeat([[0.3], [0.2], [0]], 200, 1)


def main():
    for seconds, correlation in product((600, 2400), (0, 0.7)):
        errors, null_p = {}, []
        for seed in SEEDS:
            durations = {"train": seconds, "test": 600}
            planted = PlantedSpaces(durations, WIDTHS, VARIANCES, correlation, seed)
            train, test = (
                planted.load_run(video, planted.simulate_responses(video, NOISE_VARIANCE))
                for video in durations
            )
            model = EncodingModel().fit(planted.features, train)
            evaluation = model.evaluate(planted.features, test, unique_variance=True)
            for name, expected in planted.compute_partition("test", NOISE_VARIANCE).items():
                error = np.abs((evaluation.arrays[name] - expected).mean(-1)).max()
                errors[name] = max(errors.get(name, 0), error)
            null_p.append(evaluation.p_unique[2])
        print(
            f"{seconds} s of training, correlation {correlation}: largest error of the voxel mean "
            + ", ".join(f"{name} {error:.3f}" for name, error in errors.items())
            + f"; p_unique < 0.05 in {np.mean(np.array(null_p) < 0.05):.1%} for the unused space"
        )


if __name__ == "__main__":
    main()
