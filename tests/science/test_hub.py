"""Loading from Hugging Face repositories, against a local server of the Hub's protocol."""

import json
import shutil
import socket

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from cinevox_science import EncodingModel, extract_features, load_recording
from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.features.policy import RepositoryPolicy
from tests.support.hub import save_image_model
from tests.support.videos import generate_texture, write_quadrant_video, write_video

UNRESTRICTED = RepositoryPolicy(["*"], 10**9)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", generate_texture(2), 1)


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    return [save_image_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in range(2)]


@pytest.fixture
def model_directory(model_directories, tmp_path):
    return shutil.copytree(model_directories[0], tmp_path / "model")


def extract_rows(video, network):
    return extract_features(video, network, sampling="point").values["a.mp4"]["block3"]


def update_config(directory, **fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_commit_keeps_its_features_after_repository_changes(hub, video, model_directories):
    first_commit = hub.publish("lab/vit", model_directories[0])
    first = extract_features(video, "hf:lab/vit", sampling="point")
    second_commit = hub.publish("lab/vit", model_directories[1])
    second = extract_features(video, "hf:lab/vit", sampling="point")
    pinned = extract_features(video, f"hf:lab/vit@{first_commit}", sampling="point")
    assert registry.pin_revision("hf:lab/vit@main") == f"hf:lab/vit@{second_commit}"
    assert first_commit in first.origin
    assert pinned.origin == first.origin != second.origin
    rows = [features.values["a.mp4"]["block3"] for features in (first, pinned, second)]
    assert np.array_equal(rows[0], rows[1])
    assert not np.allclose(rows[0], rows[2], atol=0.01)


def test_library_model_rejects_features_of_another_commit(hub, model_directories, tmp_path):
    path, states = write_quadrant_video(tmp_path / "a.mp4", 60, seed=0)
    recording = load_recording(states + 0.0, "s", video="a.mp4", durations={"a.mp4": 60}, tr=1)
    options = {"sampling": "point", "layers": ["block1"], "pooling": "2x2"}
    commit = hub.publish("lab/vit", model_directories[0])
    features = extract_features(path, "hf:lab/vit", **options)
    model = EncodingModel(hemodynamics="none").fit(features, recording)
    hub.publish("lab/vit", model_directories[1])
    with pytest.raises(InputError, match=commit):
        model.predict(extract_features(path, "hf:lab/vit", **options), "a.mp4")
    pinned = extract_features(path, f"hf:lab/vit@{commit}", **options)
    assert np.array_equal(*(model.predict(f, "a.mp4").prediction for f in (features, pinned)))


@pytest.mark.parametrize("is_offline_mode", [True, False])
def test_downloaded_model_loads_without_network(
    hub, video, model_directories, monkeypatch, is_offline_mode
):
    hub.publish("lab/vit", model_directories[0])
    pinned_name = registry.download_weights("hf:lab/vit", UNRESTRICTED)
    expected, request_count = extract_rows(video, pinned_name), len(hub.requests)
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        if is_offline_mode:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            url = f"http://127.0.0.1:{refusing_socket.getsockname()[1]}"
            template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.url, url)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        for name in ("hf:lab/vit", pinned_name):
            assert np.array_equal(extract_rows(video, name), expected)
    assert len(hub.requests) == request_count


def test_cache_without_file_listing_loads_offline(hub, video, model_directory, monkeypatch):
    hub.publish("lab/vit", model_directory)
    expected = extract_rows(video, "hf:lab/vit")
    shutil.rmtree(f"{constants.HF_HUB_CACHE}/models--lab--vit/trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(extract_rows(video, "hf:lab/vit"), expected)


@pytest.mark.parametrize("is_offline_mode", [True, False])
def test_missing_model_error_names_model_and_hf_home(hub, video, monkeypatch, is_offline_mode):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline_mode)
    with pytest.raises(InputError, match=r"timm/vgg16\.tv_in1k.*HF_HOME"):
        Vgg16()
    for network in ("hf:lab/absent", "transcript:lab/absent"):
        with pytest.raises(InputError, match=r"lab/absent.*HF_HOME"):
            registry.get_built_in_spec(network)
    with pytest.raises(InputError, match=r"timm/test_vit\.r160_in1k.*HF_HOME"):
        extract_features(video, "timm:test_vit.r160_in1k")


def test_local_directory_with_repository_name_is_ignored(
    hub, video, model_directories, tmp_path, monkeypatch
):
    hub.publish("lab/vit", model_directories[0])
    expected = extract_rows(video, "hf:lab/vit")
    for name in ("lab/vit", "lab/local"):
        shutil.copytree(model_directories[1], tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert np.array_equal(extract_rows(video, "hf:lab/vit"), expected)
    with pytest.raises(InputError, match="HTTP 404"):
        extract_rows(video, "hf:lab/local")
    for variant in (tmp_path / "lab/vit", "./lab/vit", "../vit", "vit", "lab/vit@../main", ""):
        with pytest.raises(InputError, match="expected OWNER/NAME"):
            extract_rows(video, f"hf:{variant}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attn_implementation": "lab/kernel"}, "sets `attn_implementation`"),
        ({"vision_config": {"_attn_implementation": "lab/kernel"}}, "_attn_implementation"),
        ({"transformers_weights": "adapter_model.bin"}, "sets `transformers_weights`"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "sets `quantization_config`"),
        ({"model_type": "custom", "auto_map": {"AutoModel": "code.Model"}}, "supported image"),
        ({"model_type": "vit_mae"}, "supported image models are beit"),
        ({"image_size": 64}, "image_size=64"),
    ],
)
def test_unsupported_configuration_is_rejected(hub, model_directory, fields, message):
    update_config(model_directory, **fields)
    hub.publish("lab/vit", model_directory)
    with pytest.raises(InputError, match=message):
        registry.download_weights("hf:lab/vit", UNRESTRICTED)
    assert "model.safetensors" not in hub.downloads


def test_repository_code_is_not_downloaded(hub, video, model_directory):
    auto_map = {"AutoModel": "code.Model", "AutoConfig": "code.Config"}
    update_config(model_directory, auto_map=auto_map)
    (model_directory / "code.py").write_text("raise SystemExit")
    hub.publish("lab/vit", model_directory)
    assert len(extract_rows(video, "hf:lab/vit")) == 2
    assert "code.py" not in hub.downloads


def test_pickled_weights_are_rejected(hub, model_directory):
    path = model_directory / "model.safetensors"
    torch.save(load_file(path), model_directory / "pytorch_model.bin")
    path.unlink()
    hub.publish("lab/vit", model_directory)
    with pytest.raises(InputError, match="no safetensors file"):
        registry.get_built_in_spec("hf:lab/vit")


def test_incomplete_weights_are_rejected(hub, video, model_directory):
    weights = load_file(path := model_directory / "model.safetensors")
    del weights["embeddings.cls_token"]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, path)
    hub.publish("lab/vit", model_directory)
    with pytest.raises(InputError, match="cls_token; they would be random"):
        extract_rows(video, "hf:lab/vit")


def test_sharded_weights_give_same_features(hub, video, model_directory, tmp_path):
    hub.publish("lab/whole", model_directory)
    hub.publish("lab/sharded", save_image_model(tmp_path / "sharded", max_shard_size="20KB"))
    assert np.array_equal(*(extract_rows(video, f"hf:lab/{n}") for n in ("whole", "sharded")))


def test_policy_is_checked_before_download(hub, model_directory):
    commit = hub.publish("lab/vit", model_directory)
    size = sum(path.stat().st_size for path in model_directory.iterdir())
    for name in ("hf:lab/vit", "transcript:lab/vit", "timm:resnet18.a1_in1k"):
        with pytest.raises(InputError, match="CINEVOX_ALLOWED_REPOSITORIES"):
            registry.download_weights(name, RepositoryPolicy(["facebook/*", "lab/vi"], size))
    assert not hub.requests
    with pytest.raises(InputError, match="CINEVOX_ALLOWED_REPOSITORIES"):
        registry.download_weights("hf:lab/vit", RepositoryPolicy([f"lab/vit@{'0' * 40}"], size))
    for name in ("hf:lab/vit", "timm:test_vit.r160_in1k"):
        with pytest.raises(InputError, match="CINEVOX_MAX_MODEL_BYTES"):
            registry.download_weights(name, RepositoryPolicy(["lab/*", "timm/*"], size - 1))
    assert "model.safetensors" not in hub.downloads
    policy = RepositoryPolicy([f"Lab/*@{commit}"], size)
    assert registry.download_weights("hf:lab/vit", policy) == f"hf:lab/vit@{commit}"
    assert "model.safetensors" in hub.downloads
