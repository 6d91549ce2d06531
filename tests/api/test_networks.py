"""C3D and timm. The C3D checkpoints here contain random weights in the public layouts."""

import numpy as np
import pytest
import timm
import torch

from cinevox import CinevoxError
from cinevox_science import InputError
from cinevox_science.features.extract import extract_features
from cinevox_science.features.networks.c3d_checkpoints import convert_checkpoint
from cinevox_science.features.registry import get_built_in_spec
from tests.support import reference
from tests.support.harness import assert_problem_response
from tests.support.plain_c3d import PREPROCESSORS, PlainC3d
from tests.support.simulation import simulate_bold
from tests.support.videos import generate_texture, write_video


@pytest.fixture(scope="module")
def plain_c3d():
    return PlainC3d()


def upload_checkpoint(harness, checkpoint, is_legacy=False, **fields):
    path = harness.directory / "c3d.pth"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=not is_legacy)
    return harness.client.upload_network(path, "c3d", **fields)


def compute_errors(actual, expected):
    assert [rows.shape for rows in actual] == [rows.shape for rows in expected]
    return [
        np.linalg.norm(a - b.numpy()) / b.norm().item()
        for a, b in zip(actual, expected, strict=True)
    ]


def download_layers(result):
    return [result.array(layer) for layer in result["summary"]["layers"]]


def compute_plain_features(plain_c3d, layout, path, clip_count):
    """The video ends after 12 frames of its last clip, which is padded with the last of them."""
    frames = reference.decode_reference_frames(path, 16, 112, 16 * clip_count, is_normalized=False)
    frames[-4:] = frames[-5]
    return plain_c3d(
        PREPROCESSORS[layout](frames.permute(0, 2, 3, 1).unflatten(0, (clip_count, 16)))
    )


@pytest.mark.parametrize("layout", ["DavideA", "mmaction2"])
def test_checkpoint_layout_matches_plain_c3d(tmp_path, plain_c3d, layout):
    """The next test covers the third layout, through the server."""
    video = write_video(tmp_path / "a.mp4", generate_texture(18), 25)
    checkpoint = tmp_path / "c3d.pth"
    is_zip = layout != "DavideA"
    torch.save(
        plain_c3d.build_checkpoint(layout), checkpoint, _use_new_zipfile_serialization=is_zip
    )
    with pytest.warns(UserWarning, match="layout|script"):
        features = extract_features(video, "c3d", weights=checkpoint).values["a.mp4"]
    expected = compute_plain_features(plain_c3d, layout, video, 1)
    assert max(compute_errors(list(features.values()), expected)) < 0.03


@pytest.mark.long
def test_preprocessing_override_and_weight_round_trip(harness, tmp_path, plain_c3d):
    video = write_video(tmp_path / "a.mp4", generate_texture(43), 25)
    network = upload_checkpoint(
        harness, plain_c3d.build_checkpoint("jfzhang95") | {"accuracy": np.float64(0.8)}
    )
    request = {"video": harness.client.upload_video(video), "network": network}
    features = download_layers(harness.client.run("/features", **request))
    expected = compute_plain_features(plain_c3d, "jfzhang95", video, 2)
    assert max(compute_errors(features, expected)) < 0.03

    preprocessing = {"channels": "BGR", "mean": [90, 98, 102]}
    assert (
        upload_checkpoint(
            harness, plain_c3d.build_checkpoint("DavideA"), is_legacy=True, **preprocessing
        )
        == network
    )
    (tmp_path / "downloaded").write_bytes(harness.http.get(f"/networks/{network}/weights").content)
    assert harness.client.upload_network(tmp_path / "downloaded", "c3d") == network
    assert "takes 112" in assert_problem_response(
        harness.http.post("/features", json={**request, "frame_size": 224})
    )


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_invalid_checkpoints_are_rejected(harness, tmp_path, plain_c3d):
    partial_checkpoint = dict(list(plain_c3d.build_checkpoint("DavideA").items())[:4])
    for checkpoint, message in [
        (partial_checkpoint, "lacks conv3a.weight"),
        (
            partial_checkpoint | {"conv2.weight": torch.zeros(128, 64, 3, 3)},
            r"conv2.weight has shape \(128, 64, 3, 3\)",
        ),
    ]:
        torch.save(checkpoint, tmp_path / "c3d.pth")
        with pytest.raises(InputError, match=message):
            convert_checkpoint(tmp_path / "c3d.pth", {})
    with pytest.raises(CinevoxError, match="plain tensors"):
        upload_checkpoint(
            harness, {"conv1.weight": FileCreator(str(harness.directory / "created"))}
        )
    assert not (harness.directory / "created").exists()
    torch.save(partial_checkpoint, harness.directory / "complete.pth")
    truncated_upload = {"file": (harness.directory / "complete.pth").read_bytes()[:5_000]}
    assert "truncated" in assert_problem_response(
        harness.http.post("/networks", files=truncated_upload, data={"architecture": "c3d"})
    )
    request = {"video": harness.create_video(2)[0], "network": "c3d"}
    assert "will not use random ones" in assert_problem_response(
        harness.http.post("/features", json=request)
    )


@pytest.fixture(scope="module")
def c3d_networks(harness):
    """A C3D trained from random weights, and that network fine-tuned."""
    clips = [{"video": harness.create_video(1, seed)[0], "label": seed} for seed in (11, 12)]
    request = {
        "architecture": "c3d",
        "train": clips,
        "validation": [{"video": harness.create_video(1, 14)[0], "label": 11}],
    }
    base_network = harness.client.run("/networks/train", **request, epochs=2)
    return base_network, harness.client.run(
        "/networks/train", **request, epochs=1, base=base_network["id"]
    )


@pytest.mark.long
def test_c3d_trains_and_fine_tunes(c3d_networks):
    base_network, tuned_network = c3d_networks
    loss = base_network.array("loss")
    assert loss[-1] < loss[0] == pytest.approx(np.log(2))
    assert base_network["id"] in tuned_network["provenance"]["inputs"]
    assert tuned_network["notes"] == []
    assert "random weights" in base_network["notes"][0]


@pytest.mark.long
def test_per_layer_c3d_model_recovers_hrf_peak(harness, c3d_networks):
    _, tuned_network = c3d_networks
    video, stimulus = harness.create_video(30, seed=13)
    # Clip k spans second k, so it is centered at k + 0.5 s.
    responses = simulate_bold(stimulus, np.arange(0, 30, 0.5) - 0.5, peak=4)
    recording = harness.client.upload_recording(responses, "c3d", video=video, tr=0.5, time_axis=0)
    options = {"network": tuned_network["id"], "per_layer": True, "layers": ["block2", "fc6"]}
    model = harness.client.run("/models", recordings=[recording], **options)
    assert model["summary"]["hrf_peak"] == 4
    assert model["summary"]["median_cv_r"] > 0.9


@pytest.mark.long
def test_timm_features_match_timm_on_server_and_in_library(harness, tmp_path):
    path, name = write_video(tmp_path / "a.mp4", generate_texture(15)), "resnet18.a1_in1k"
    with torch.no_grad():
        model = timm.create_model(name, pretrained=True, features_only=True).eval()
        layers = model(reference.decode_reference_frames(path, 5, 96, 15))
        expected = [layer.flatten(1).unflatten(0, (3, 5)).mean(1) for layer in layers]
    request = {
        "video": harness.client.upload_video(path),
        "network": f"timm:{name}",
        "frame_size": 96,
    }
    for precision, tolerance in (("fast", 0.03), ("float32", 0.001)):
        result = harness.client.run("/features", **request, precision=precision)
        assert max(compute_errors(download_layers(result), expected)) < tolerance
        features = extract_features(path, f"timm:{name}", frame_size=96, precision=precision)
        for layer, rows in features.values["a.mp4"].items():
            assert rows.dtype == (np.float16 if precision == "fast" else np.float32)
            assert np.array_equal(rows, result.array(layer))
    assert result["summary"]["layers"] == ["act1", "layer1", "layer2", "layer3", "layer4"]
    invalid_request = {**request, "network": "timm:resnet18"}
    assert "such as resnet18." in assert_problem_response(
        harness.http.post("/features", json=invalid_request)
    )
    with pytest.raises(InputError, match="neither a plain vision transformer"):
        get_built_in_spec("timm:swin_tiny_patch4_window7_224.ms_in1k")


@pytest.mark.parametrize(
    ("name", "minimum_size", "default_size"),
    [("inception_v3.tv_in1k", 96, 224), ("halonet26t.a1h_in1k", 256, 256)],
)
def test_timm_spec_lists_only_supported_frame_sizes(name, minimum_size, default_size):
    spec = get_built_in_spec(f"timm:{name}")
    assert min(spec.frame_sizes) == minimum_size
    assert spec.frame_size == default_size
    model = timm.create_model(name, features_only=True).eval().requires_grad_(False)
    assert len(model(torch.zeros(1, 3, minimum_size, minimum_size))) == len(spec.layers)
    with pytest.raises((AssertionError, RuntimeError)):
        model(torch.zeros(1, 3, minimum_size - 32, minimum_size - 32))
