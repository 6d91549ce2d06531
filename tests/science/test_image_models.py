"""Image models of transformers and timm, against plain loops."""

import numpy as np
import pytest
import torch

from cinevox_science import extract_features
from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.extractor import ExtractorOptions
from cinevox_science.features.spec import VGG16
from cinevox_science.features.transformers import blocks
from cinevox_science.features.transformers.image import MODEL_TYPES
from cinevox_science.formats.video import sample_frames
from tests.support.hub import TRANSFORMER_CONFIG, save_image_model
from tests.support.image_models import (
    compute_error,
    decode_frames,
    load_timm_reference,
    load_transformers_reference,
    pool_output,
)
from tests.support.videos import generate_texture, write_video

TIMM_DINOV2 = "vit_small_patch14_dinov2.lvd142m"
CROP = {"image_processor_type": "CLIPImageProcessor", "size": 56, "crop_size": 48}
STRETCH_AND_CROP = {"image_processor_type": "DeiTImageProcessor", "size": 64, "crop_size": 48}
CROP_FRACTION = {"image_processor_type": "ConvNextImageProcessor", "size": 64, "crop_pct": 0.8}
TEXT_CONFIG = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
TWO_TOWERS = {"vision_config": TRANSFORMER_CONFIG, "text_config": TEXT_CONFIG}
STAGES = {"hidden_sizes": [8, 16, 24], "depths": [1, 1, 1]}
REGISTERS = TRANSFORMER_CONFIG | {"num_register_tokens": 2}
# By model type: the configuration, the processor, and the number of tokens before the patches.
CASES = {
    **dict.fromkeys(("vit", "vit_msn", "beit", "data2vec-vision"), (TRANSFORMER_CONFIG, None, 1)),
    **dict.fromkeys(("dinov2", "clip_vision_model"), (TRANSFORMER_CONFIG, CROP, 1)),
    **dict.fromkeys(("ijepa", "siglip_vision_model"), (TRANSFORMER_CONFIG, None, 0)),
    **dict.fromkeys(("dinov2_with_registers", "dinov3_vit"), (REGISTERS, CROP, 3)),
    **dict.fromkeys(("convnext", "convnextv2"), (STAGES | {"num_stages": 3}, CROP_FRACTION, 0)),
    **dict.fromkeys(("resnet", "regnet"), (STAGES | {"embedding_size": 8}, CROP_FRACTION, 0)),
    "deit": (TRANSFORMER_CONFIG, STRETCH_AND_CROP, 2),
    "clip": (TWO_TOWERS, CROP, 1),
    "siglip": (TWO_TOWERS, None, 0),
}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    frames = generate_texture(9)[::8]
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", frames, 1, qp="0")


@pytest.fixture(scope="module")
def natural_video(tmp_path_factory, public_data):
    source = public_data / "videos" / "big_buck_bunny_0_30.webm"
    frames = [frame[:252] for frame in sample_frames(source, 1, 448, 14, 12)]
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", frames, 1, qp="0")


@pytest.fixture(params=["native", pytest.param("bfloat16", marks=pytest.mark.long)])
def fast_dtype(request, monkeypatch):
    """The dtype of `precision="fast"`: this machine's, or bfloat16 where a model tolerates it."""
    if request.param == "bfloat16":
        monkeypatch.setattr(blocks, "get_fast_dtype", lambda: torch.bfloat16)


def extract_layers(video, network, **options):
    return extract_features(video, network, **options).values["a.mp4"]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_model_type_matches_plain_loop(hub, video, tmp_path, model_type):
    config, processor, prefix_count = CASES[model_type]
    directory = save_image_model(tmp_path / "model", model_type, processor, **config)
    hub.publish("lab/model", directory)
    outputs = load_transformers_reference(directory)(decode_frames(video))
    features = extract_features(video, "hf:lab/model", pooling="none", precision="float32")
    for (layer, rows), output in zip(features.values["a.mp4"].items(), outputs, strict=True):
        assert compute_error(rows, pool_output(output, 100, prefix_count)) < 0.02
        layout = features.source.spec.get_unit_layout(layer, rows.shape[1])
        assert layout == (output.shape[1:] if output.ndim == 4 else (16, 6, 6))


def test_layers_and_poolings_select_outputs(hub, video, tmp_path):
    hub.publish("lab/model", directory := save_image_model(tmp_path / "model"))
    output = load_transformers_reference(directory)(decode_frames(video))[1]
    expected = {"cls": output[:, 0].numpy(), "mean": output[:, 1:].mean(1).numpy()}
    expected["2x2"] = output[:, 1:].view(2, 2, 3, 2, 3, 16).mean((2, 4)).permute(0, 3, 1, 2).numpy()
    expected["8x8"] = output[:, 1:].transpose(1, 2).numpy()
    origins = set()
    for pooling, rows in expected.items():
        features = extract_features(video, "hf:lab/model", layers=["block2"], pooling=pooling)
        assert list(features.unit_counts) == ["block2"]
        assert compute_error(features.values["a.mp4"]["block2"], rows.reshape(2, -1)) < 0.02
        origins.add(features.origin)
    assert len(origins) == len(expected)
    for network in ("hf:lab/model", "vgg16"):
        with pytest.raises(InputError, match="`pooling` is '3x3'"):
            extract_features(video, network, pooling="3x3")


def test_computation_stops_at_deepest_layer(hub, video, tmp_path):
    hub.publish("lab/model", save_image_model(tmp_path / "model"))
    variant = registry.get_built_in_spec("hf:lab/model").variant
    options = ExtractorOptions(variant, None, "float32", 48, "point", ("block1",), "mean")
    extractor, module_names = registry.load_extractor("hf", options), []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: module_names.append(type(module).__name__)
    ):
        extractor.compute_baseline()
    assert module_names.count("ViTLayer") == 1
    assert "ViTPooler" not in module_names


@pytest.mark.parametrize(
    ("processor", "field_of_view", "text"),
    [
        (None, (1, 1), "resized to 48 × 48 pixels (bilinear) and normalized"),
        (STRETCH_AND_CROP, (0.75, 0.75), "64 × 64 pixels (bicubic), cropped to the central 48 ×"),
        (CROP, (48 / 112, 48 / 56), "shorter side of 56 pixels (bicubic), cropped to the central"),
    ],
)
def test_spec_describes_preprocessing(hub, tmp_path, processor, field_of_view, text):
    hub.publish("lab/model", save_image_model(tmp_path / "model", processor=processor))
    spec = registry.get_built_in_spec("hf:lab/model")
    assert spec.get_field_of_view(2) == pytest.approx(field_of_view)
    assert spec.get_field_of_view(0.5) == pytest.approx(field_of_view[::-1])
    assert text in spec.describe_extraction("the model", ["block1"], 48, "mean", "4x4")


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (CROP | {"do_center_crop": False}, "must resize frames to a square"),
        (CROP | {"image_processor_type": "MobileViTImageProcessor"}, "step that is not supported"),
    ],
)
def test_unsupported_processor_is_rejected(hub, tmp_path, processor, message):
    hub.publish("lab/model", save_image_model(tmp_path / "model", processor=processor))
    with pytest.raises(InputError, match=message):
        registry.get_built_in_spec("hf:lab/model")


@pytest.mark.usefixtures("fast_dtype")
@pytest.mark.parametrize(
    "name",
    [
        "facebook/dinov2-small",
        pytest.param("google/vit-base-patch16-224", marks=pytest.mark.long),
        pytest.param("microsoft/resnet-50", marks=pytest.mark.long),
    ],
)
def test_pretrained_model_matches_plain_loop(natural_video, name):
    outputs = load_transformers_reference(name)(decode_frames(natural_video))
    layers = extract_layers(natural_video, f"hf:{name}")
    numbers = np.arange(1, 5) * len(outputs) // 4
    assert list(layers) == [f"block{number}" for number in numbers]
    for rows, number in zip(layers.values(), numbers, strict=True):
        assert compute_error(rows, pool_output(outputs[number - 1], 4)) < 0.02


@pytest.mark.usefixtures("fast_dtype")
def test_timm_transformer_matches_plain_loop(natural_video):
    outputs = load_timm_reference(TIMM_DINOV2, 224)(decode_frames(natural_video))
    layers = extract_layers(natural_video, f"timm:{TIMM_DINOV2}")
    assert list(layers) == ["blocks.2", "blocks.5", "blocks.8", "blocks.11"]
    for rows, output in zip(layers.values(), outputs[2::3], strict=True):
        assert compute_error(rows, pool_output(output, 4)) < 0.02


def test_unit_layout_of_convolutional_networks():
    assert VGG16.get_unit_layout("block3", 256 * 12 * 12) == (256, 12, 12)
    spec = registry.get_built_in_spec("timm:resnet18.a1_in1k")
    assert spec.get_unit_layout("layer2", 128 * 28 * 28) == (128, 28, 28)
    assert (spec.get_field_of_view(16 / 9), spec.poolings) == ((1, 1), ())
