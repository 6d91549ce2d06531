"""Simulated subjects whose responses are known mixtures of several feature spaces."""

import numpy as np

from cinevox_science import FeatureSet, load_recording
from tests.support.simulation import generate_ar1_noise, simulate_bold


class PlantedSpaces:
    """Spaces with `widths` columns, by label, for videos with `durations` in seconds.

    Column k of every space has `correlation` with column k of the others. `variances`
    (space_count, voxel_count) scale each space's signal. The TR is 1 s.
    """

    def __init__(self, durations, widths, variances, correlation=0.0, seed=0):
        self.rng, self.durations = np.random.default_rng(seed), durations
        self._correlation = correlation
        rows = {label: {} for label in widths}
        for video, seconds in durations.items():
            shared = self.rng.normal(size=(seconds, max(widths.values()))) * correlation**0.5
            for label, width in widths.items():
                unique = self.rng.normal(size=(seconds, width)) * (1 - correlation) ** 0.5
                rows[label][video] = shared[:, :width] + unique
        self.features = {label: FeatureSet(rows[label]) for label in widths}
        self.regressors = {
            video: [simulate_bold(rows[k][video], np.arange(seconds), offset=0.5) for k in widths]
            for video, seconds in durations.items()
        }
        # The spaces share their weights, so that correlated spaces give correlated signals.
        weights = self.rng.normal(size=(max(widths.values()), len(variances[0])))
        self.weights = []
        for index, width in enumerate(widths.values()):
            signal = np.vstack([x[index] for x in self.regressors.values()]) @ weights[:width]
            self.weights.append(weights[:width] * np.sqrt(variances[index]) / signal.std(0))

    def compute_signals(self, video):
        """Return (space_count, volume_count, voxel_count)."""
        return np.array([*map(np.matmul, self.regressors[video], self.weights, strict=True)])

    def compute_partition(self, video, noise_variance):
        """Return `r2_split`, `r2_unique` and `r2_shared` of the true weights on `video`. The true
        model without a space follows from the population covariance of the columns."""
        widths = [len(weights) for weights in self.weights]
        columns = np.concatenate([np.arange(width) for width in widths])
        spaces, weights = np.repeat(np.arange(len(widths)), widths), np.vstack(self.weights)
        covariance = np.where(columns[:, None] == columns, float(self._correlation), 0)
        np.fill_diagonal(covariance, 1)
        design, signals = np.hstack(self.regressors[video]), self.compute_signals(video)
        total = signals.sum(0) - signals.sum(0).mean(0)
        variance, unique = total.var(0) + noise_variance, []
        for mask in spaces != np.arange(len(widths))[:, None]:
            reduced = np.linalg.solve(covariance[np.ix_(mask, mask)], covariance[mask] @ weights)
            unique.append((total - design[:, mask] @ reduced).var(0) / variance)
        split = (signals * total).mean(1) / variance
        shared = split.sum(0) - sum(unique)
        return {"r2_split": split, "r2_unique": np.array(unique), "r2_shared": shared}

    def simulate_responses(self, video, noise_variance):
        signal = self.compute_signals(video).sum(0)
        return signal + noise_variance**0.5 * generate_ar1_noise(self.rng, signal.shape, 0.3)

    def load_run(self, video, responses, subject="s", **options):
        return load_recording(
            responses, subject, video=video, durations=self.durations, tr=1, **options
        )
