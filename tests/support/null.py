"""Evaluations of random models on simulated noise."""

import numpy as np

from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics
from cinevox_science.statistics.evaluation import score_predictions
from cinevox_science.timing.runs import Event, Run
from tests.support.simulation import generate_ar1_noise

NOISE_KINDS = ("ar1", "slow-plus-white")


def generate_noise(rng, shape, kind, tr):
    """The slow component has a time constant of 20 s, and as much variance as the white one."""
    if kind == "ar1":
        return generate_ar1_noise(rng, shape, 0.5)
    return generate_ar1_noise(rng, shape, np.exp(-tr / 20)) + rng.standard_normal(shape, np.float32)


def evaluate_noise(
    seed,
    noise_kind,
    voxel_count,
    volume_count,
    tr,
    *,
    video_count=1,
    repeat_count=1,
    confound_count=0,
    **options,
):
    """Return the arrays of `score_predictions`. Each run has its own slow confounds, which are
    also mixed into its responses. `options` are passed to `score_predictions`."""
    rng, duration = np.random.default_rng(seed), int(volume_count * tr)
    scores = {
        str(video): generate_ar1_noise(rng, (duration, 20), 0.7) for video in range(video_count)
    }
    runs, recordings = [], []
    for video in [*scores] * repeat_count:
        responses, confounds = (
            generate_noise(rng, (volume_count, voxel_count), noise_kind, tr),
            None,
        )
        if confound_count:
            confounds = generate_ar1_noise(rng, (volume_count, confound_count), 0.9)
            responses += confounds @ rng.standard_normal((confound_count, voxel_count), np.float32)
        events = (Event(video, 0, 0, duration),)
        runs.append(Run("run", tr, volume_count, events, confounds=confounds))
        recordings.append(responses)
    weights = rng.standard_normal((20, voxel_count), np.float32)
    space = FeatureScores(scores, np.zeros((1, 20)))
    return score_predictions(runs, recordings, [space], Hemodynamics(), weights, **options).arrays
