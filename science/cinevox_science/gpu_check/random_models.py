"""A Hugging Face cache of models with random weights."""

from pathlib import Path
from typing import Any

import timm
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from cinevox_science.features.networks.vgg16 import Vgg16

TIMM_NAMES = ("resnet18.a1_in1k", "vit_tiny_patch16_224.augreg_in21k")
# Most of its names are untyped or loaded lazily.
_transformers: Any = transformers
_COMMIT = "0" * 40
_DIMENSIONS = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_models(cache_directory: Path) -> None:
    """Write VGG16, `TIMM_NAMES`, and small transformers as the repositories random/MODEL_TYPE."""
    torch.manual_seed(0)
    _transformers.logging.disable_progress_bar()
    repository, commit = Vgg16.source.split("@")
    weights = {f"features.{k}": v for k, v in build_vgg16_features().state_dict().items()}
    save_file(weights, _create_snapshot(cache_directory, repository, commit) / "model.safetensors")
    for name in TIMM_NAMES:
        directory = _create_snapshot(cache_directory, f"timm/{name}")
        save_file(timm.create_model(name).state_dict(), directory / "model.safetensors")
    for model_type, (options, processor) in _build_configurations().items():
        directory = _create_snapshot(cache_directory, f"random/{model_type}")
        config = _transformers.AutoConfig.for_model(model_type, **options)
        _transformers.AutoModel.from_config(config).save_pretrained(directory)
        processor.save_pretrained(directory)


def build_vgg16_features() -> torch.nn.Sequential:
    """Return VGG16's convolutions, initialized so that activations keep their scale."""
    modules, channel_count = list[torch.nn.Module](), 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            convolution = torch.nn.Conv2d(channel_count, channel_count := width, 3, padding=1)
            torch.nn.init.kaiming_normal_(convolution.weight)
            modules += [convolution, torch.nn.ReLU(inplace=True)]
        modules.append(torch.nn.MaxPool2d(2))
    return torch.nn.Sequential(*modules)


def _build_configurations() -> dict[str, tuple[dict[str, Any], Any]]:
    """Return each model type's options and its processor."""
    geometry = {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}
    image_options = _DIMENSIONS | {"image_size": 64, "patch_size": 8}
    text_options = _DIMENSIONS | {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    return {
        "dinov2": (image_options, _transformers.BitImageProcessor(**geometry)),
        "vjepa2": (
            _DIMENSIONS | {"crop_size": 64, "frames_per_clip": 32, "pred_num_hidden_layers": 1},
            _transformers.VJEPA2VideoProcessor(crop_size=64),
        ),
        "xclip": (
            {"vision_config": image_options, "text_config": text_options, "projection_dim": 512},
            _transformers.VideoMAEImageProcessor(**geometry),
        ),
        "whisper": (
            {"d_model": 96, "encoder_layers": 2, "decoder_layers": 1},
            _transformers.WhisperFeatureExtractor(),
        ),
        "wav2vec2": (
            _DIMENSIONS | {"conv_dim": [32] * 7},
            _transformers.Wav2Vec2FeatureExtractor(),
        ),
        "gpt2": (text_options, _build_byte_tokenizer()),
    }


def _build_byte_tokenizer() -> Any:
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    return _transformers.GPT2Tokenizer({token: i for i, token in enumerate(tokens)}, [])


def _create_snapshot(cache_directory: Path, repository: str, commit: str = _COMMIT) -> Path:
    root = cache_directory / f"models--{repository.replace('/', '--')}"
    for directory in (root / "refs", root / "snapshots" / commit):
        directory.mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    return directory
