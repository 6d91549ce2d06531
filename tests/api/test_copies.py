"""Copies of training video, through HTTP."""

import numpy as np
import pytest

from cinevox import JobFailed
from cinevox_services.db.models import VideoFingerprint
from tests.support.copies import generate_block_frames, resize_frames
from tests.support.harness import LONG_IF_DISTRIBUTED
from tests.support.sounds import write_sound
from tests.support.videos import write_video


@pytest.mark.parametrize("harness", LONG_IF_DISTRIBUTED, indirect=True)
def test_copies_are_rejected_and_few_shared_seconds_are_excluded(harness):
    client, rng = harness.client, np.random.default_rng(0)

    def upload_run(name, frames):
        video = client.upload_video(write_video(harness.directory / name, frames, 1))
        responses = rng.normal(size=(len(frames), 5))
        return video, [client.upload_recording(responses, "copies", video=video, tr=1)]

    def list_fingerprinted_videos():
        return {video for (video,) in harness.run_query("SELECT video FROM video_fingerprints")}

    frames, other_frames = generate_block_frames(10, 30), generate_block_frames(11, 64)
    video, training = upload_run("original.mp4", frames)
    copy_video, copy = upload_run("rescaled.mkv", resize_frames(frames[7:], (48, 48)))
    _, partial = upload_run("partial.mp4", other_frames[:20] + frames[10:16] + other_frames[20:])
    assert video not in list_fingerprinted_videos()
    model = client.fit(recordings=training, network="vgg16", frame_size=32, hrf_peak=5)
    # Videos that earlier releases stored and fitted have no fingerprint.
    with harness.backend.database.begin_write() as session:
        session.delete(session.get_one(VideoFingerprint, video))
    with pytest.raises(JobFailed, match=f"to 30 of video {video}.* in the copy {copy_video}"):
        client.evaluate(model=model, recordings=copy)
    assert {video, copy_video} <= list_fingerprinted_videos()

    evaluation = client.evaluate(model=model, recordings=partial)
    assert np.flatnonzero(np.isnan(evaluation.array("measured")[:, 0])).tolist() == [*range(20, 42)]
    assert evaluation.summary["runs"][0]["scored_volumes"] == 48
    assert "22 volumes" in evaluation.notes[0]
    assert "were excluded" in harness.http.get(f"/results/{evaluation.id}/report").text

    assert harness.http.delete(f"/recordings/{copy[0]}").is_success
    assert harness.http.delete(f"/videos/{copy_video}").is_success
    assert copy_video not in list_fingerprinted_videos()


def test_reencoded_sound_file_is_rejected(harness, tmp_path):
    client, rng = harness.client, np.random.default_rng(0)
    samples = rng.normal(0, 0.1, 30 * 8000)
    training, copy = (
        client.upload_recording(
            rng.normal(size=(30, 5)),
            "sound copies",
            video=client.upload_video(write_sound(tmp_path / name, samples, codec, 8000)),
            tr=1,
        )
        for name, codec in (("story.wav", "pcm_s16le"), ("story.flac", "flac"))
    )
    model = client.fit(recordings=[training], network="audio-spectrum", hrf_peak=5)
    with pytest.raises(JobFailed, match="in the copy"):
        client.evaluate(model=model, recordings=[copy])
