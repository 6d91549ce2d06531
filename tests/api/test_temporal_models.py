"""Video and speech models, through a real server."""

import pytest

from tests.support.plain_temporal import compute_relative_error, run_speech_loop, run_video_loop
from tests.support.sounds import generate_click, write_sound
from tests.support.videos import generate_texture, write_video


@pytest.mark.long
def test_speech_model_stores_requested_layer_and_pooling(harness, tmp_path):
    repository, samples = "openai/whisper-tiny", generate_click(2, 1.5, 16_000).astype("float32")
    path = write_sound(tmp_path / "click.wav", samples, "pcm_f32le", 16_000)
    video = harness.client.upload_video(path)
    result = harness.client.features(
        video=video, network=f"hf:{repository}", layers=["block1"], pooling="max"
    )
    expected = run_speech_loop(repository, samples, ["block1"], lambda x, axis: x.amax(axis))
    assert compute_relative_error({"block1": result.array("block1")}, expected) < 0.02
    report = harness.http.get(f"/results/{result.id}/report").text
    assert "30 s of sound" in report and "block1 were max-pooled" in report


@pytest.mark.long
def test_video_model_stores_requested_layer_and_pooling(harness, tmp_path):
    repository, path = "microsoft/xclip-base-patch32", tmp_path / "texture.mov"
    write_video(path, generate_texture(50), 25, codec="png", pixel_format="rgb24")
    video = harness.client.upload_video(path)
    result = harness.client.features(
        video=video, network=f"hf:{repository}", layers=["block2"], pooling="2x2"
    )
    expected = run_video_loop(repository, path, ["block2"], 8, grid_size=2)
    assert compute_relative_error({"block2": result.array("block2")}, expected) < 0.02
    assert "8 frames at 8 Hz" in harness.http.get(f"/results/{result.id}/report").text
