"""A joint model of motion energy and sound. The responses are simulated from the film's
parameters, not from its features."""

import numpy as np
import pytest

from tests.support.planted_film import write_planted_film
from tests.support.simulation import generate_ar1_noise, simulate_bold


@pytest.mark.long
def test_joint_model_credits_direction_to_motion_and_pitch_to_sound(harness, tmp_path):
    """Eight voxels prefer a direction, eight prefer a pitch, and eight are half of each."""
    client, rng, recordings = harness.client, np.random.default_rng(0), []
    for name, seconds in (("train", 200), ("test", 100)):
        directions, pitches = write_planted_film(path := tmp_path / f"{name}.mkv", seconds, rng)
        drives = (
            np.exp(np.cos(np.subtract.outer(directions, np.arange(8) * np.pi / 4))),
            np.exp(-(np.subtract.outer(pitches, np.arange(8) / 2) ** 2)),
        )
        motion, sound = (
            simulate_bold((x - x.mean(0)) / x.std(0), np.arange(seconds), offset=0.5)
            for x in drives
        )
        signal = np.hstack([motion, sound, motion + sound])
        responses = signal / signal.std(0) + 0.5 * generate_ar1_noise(rng, signal.shape, 0.3)
        recordings.append(client.upload_recording(np.float32(responses), "s", video=path, tr=1))
    features = {"motion": "motion-energy", "sound": "audio-spectrum"}
    model = client.fit(recordings=recordings[:1], features=features)
    evaluation = client.evaluate(model=model, recordings=recordings[1:])
    assert evaluation.summary["features"] == ["motion", "sound"]
    motion_r2, sound_r2 = evaluation.array("r2_split").reshape(2, 3, 8)
    assert min(motion_r2[0].min(), sound_r2[1].min()) > 0.4
    assert max(np.abs(sound_r2[0]).max(), np.abs(motion_r2[1]).max()) < 0.1
    assert min(motion_r2[2].mean(), sound_r2[2].mean()) > 0.2
    assert evaluation.array("winning_space")[:16].tolist() == [1] * 8 + [2] * 8
