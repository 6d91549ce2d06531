"""Feature spaces from Hugging Face repositories, through HTTP."""

import os
import subprocess
import sys

import numpy as np
import pytest

from cinevox.errors import CinevoxError
from cinevox_science import extract_features
from cinevox_science.features.registry import pin_revision
from tests.support.browser import expect, save_screenshot
from tests.support.harness import assert_problem_response
from tests.support.hub import save_image_model, serve_hub
from tests.support.videos import generate_texture, write_quadrant_video, write_video

pytest_plugins = ["tests.support.browser_fixtures"]

DINOV2 = "hf:facebook/dinov2-small"


@pytest.mark.long
def test_image_model_is_pinned_and_described(harness):
    path = write_video(harness.directory / "texture.mp4", generate_texture(2), 1)
    options = {"layers": ["block2"], "pooling": "2x2"}
    request = {"video": harness.client.upload_video(path), **options}
    result = harness.client.run("/features", network=DINOV2, **request)
    expected = extract_features(path, DINOV2, **options).values["texture.mp4"]["block2"]
    np.testing.assert_allclose(result.array("block2"), expected, atol=0.01)
    assert expected.shape == (2, 384 * 4)
    pinned_name = pin_revision(DINOV2)
    assert result["provenance"]["parameters"]["network"] == pinned_name
    assert result["provenance"]["pretrained"] == [pinned_name.removeprefix("hf:")]
    assert harness.client.run("/features", network=pinned_name, **request).id == result.id
    for route in ("/networks/{}", "/results/{}", "/results/{}/description", "/results/{}/styles"):
        assert harness.http.get(route.format(pinned_name)).status_code == 200
    report = harness.http.get(f"/results/{result.id}/report").text
    assert "cropped to the central 224 × 224 pixels" in report
    assert "block2 of facebook/dinov2-small were averaged over a grid of at most 2 × 2" in report


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"network": "dinov2"}, "hf:OWNER/NAME, motion-energy, timm:NAME"),
        ({"network": "hf:/var/models"}, "expected OWNER/NAME"),
        ({"network": "vgg16", "pooling": "mean"}, "vgg16 takes no `pooling`"),
    ],
)
def test_invalid_network_is_rejected(harness, fields, message):
    response = harness.http.post("/features", json={"video": "video_0", **fields})
    assert message in assert_problem_response(response)


@pytest.mark.long
@pytest.mark.chromium_only
def test_page_offers_pretrained_spaces(page, harness):
    video, _ = harness.create_video(2)
    page.goto(f"{harness.server.url}/#/analyse/fit")
    expect(page.get_by_label("Network", exact=True)).to_contain_text("hf:openai/whisper-tiny")
    save_screenshot(page, "pretrained-spaces")
    page.goto(f"{harness.server.url}/#/analyse/features?video={video}")
    expect(page.get_by_role("button", name="Extract features")).to_be_visible()
    page.get_by_label("Another pretrained space").fill("timm:resnet18.a1_in1k")
    with page.expect_response("**/features") as submission:
        page.get_by_role("button", name="Extract features").click()
    assert submission.value.status == 202
    assert submission.value.request.post_data_json["network"] == "timm:resnet18.a1_in1k"


@pytest.mark.long
def test_offline_server_keeps_commit_and_enforces_policy(start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "weights"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)

    def download_weights(*names):
        command = [sys.executable, "-m", "cinevox", "download-weights", *names]
        environment = os.environ | {"HF_ENDPOINT": hub.url}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def run_features(network):
        return harness.http.post("/features", json={"video": video, "network": network})

    with serve_hub(tmp_path / "hub") as hub:
        commit = hub.publish("lab/vit", save_image_model(tmp_path / "first"))
        process = download_weights("hf:lab/absent", "hf:lab/vit")
        assert (process.returncode, process.stdout) == (1, f"hf:lab/vit@{commit}\n")
        assert "lab/absent" in process.stderr
        with monkeypatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")
            harness = start_server("embedded", allowed_repositories="lab/*")
        video, states = harness.create_video(60)
        recording = harness.client.upload_recording(states + 0.0, "s", video=video, tr=1)
        spaces = {"a": "hf:lab/vit", "b": {"network": "hf:lab/vit", "pooling": "cls"}}
        fit = {"features": spaces, "recordings": [recording], "hemodynamics": "none"}
        model = harness.client.run("/models", **fit)
        test_video = harness.create_video(10, seed=1)[0]
        prediction = harness.client.run("/predict", model=model.id, video=test_video)
        expected = prediction.array("prediction")
        new_commit = hub.publish("lab/vit", save_image_model(tmp_path / "second", seed=1))
        assert new_commit in download_weights("hf:lab/vit").stdout
    # The same frames in another file, so that nothing is reused.
    other_video = harness.client.upload_video(write_quadrant_video(tmp_path / "a.mkv", 10, 1)[0])
    prediction = harness.client.run("/predict", model=model.id, video=other_video)
    assert np.array_equal(prediction.array("prediction"), expected)
    assert prediction["provenance"]["pretrained"] == [f"lab/vit@{commit}"]
    assert harness.client.run("/models", **fit)["provenance"]["pretrained"] == [
        f"lab/vit@{new_commit}"
    ]
    assert "HF_HOME" in assert_problem_response(run_features("hf:lab/absent"))
    for network in (DINOV2, "transcript:openai-community/gpt2", "timm:resnet18.a1_in1k"):
        assert "CINEVOX_ALLOWED_REPOSITORIES" in assert_problem_response(run_features(network))
    with pytest.raises(CinevoxError, match=r"timm/vgg16.*HF_HOME"):
        harness.client.run("/features", video=video, network="vgg16")
