"""Simulated runs for cross-validation."""

import numpy as np

from cinevox_science import EncodingModel, FeatureSet, cross_validate, load_recording
from tests.support.null import generate_noise
from tests.support.simulation import generate_ar1_noise, simulate_bold


class SimulatedFilms:
    """`video_count` videos of `duration` seconds, with one feature space per entry of `widths`."""

    def __init__(self, seed, video_count=4, duration=200, widths=(20,), tr=2.0):
        self.rng, self.tr = np.random.default_rng(seed), tr
        self.durations = {f"video{index}": duration for index in range(video_count)}
        self.features = {
            f"space{index}": FeatureSet(
                {v: generate_ar1_noise(self.rng, (duration, width), 0.7) for v in self.durations}
            )
            for index, width in enumerate(widths)
        }
        self.times = np.arange(0, duration, tr)

    def draw_signals(self, voxel_count, label="space0"):
        """Return each video's (volume_count, voxel_count), with about unit variance."""
        designs = [
            simulate_bold(layers["features"], self.times, offset=0.5)
            for layers in self.features[label].values.values()
        ]
        signals = designs @ self.rng.normal(size=(designs[0].shape[1], voxel_count))
        return signals / signals.std((0, 1))

    def load_run(self, responses, video, subject="s", **options):
        return load_recording(
            responses, subject, video=video, durations=self.durations, tr=self.tr, **options
        )

    def simulate_runs(self, voxel_count, signals=0, subject="s", noise_kind="ar1"):
        """Return one run per video: `signals` plus noise of about unit variance."""
        shape = len(self.times), voxel_count
        noise = [generate_noise(self.rng, shape, noise_kind, self.tr) for _ in self.durations]
        pairs = zip(np.array(noise) + signals, self.durations, strict=True)
        return [self.load_run(responses, video, subject) for responses, video in pairs]

    def cross_validate(self, runs, labels=None, **options):
        features = {label: self.features[label] for label in labels or self.features}
        return cross_validate(EncodingModel(hemodynamics="canonical"), features, runs, **options)

    def cross_validate_pooled(self, subjects, labels=None):
        """Cross-validate each list of runs in `subjects`, pooled with all others."""
        return [
            self.cross_validate(
                runs, labels, pool=[r for other in subjects if other is not runs for r in other]
            )
            for runs in subjects
        ]
