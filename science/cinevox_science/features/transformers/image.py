"""The image models of `hf:REPOSITORY`, and the image encoders of CLIP and SigLIP."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import ExtractorOptions
from cinevox_science.features.networks import frame_extractor
from cinevox_science.features.networks.pooled_network import PooledNetwork
from cinevox_science.features.spec import (
    SPATIAL_POOLINGS,
    FeatureSpec,
    estimate_transformer_cost,
    select_default_layers,
)
from cinevox_science.features.transformers.blocks import (
    build_config,
    get_block_names,
    truncate_blocks,
)
from cinevox_science.features.transformers.hub import Repository
from cinevox_science.features.transformers.loading import load_image_processor, load_model
from cinevox_science.features.transformers.preprocessing import Preprocessing
from cinevox_science.formats.frame_format import FrameRequest

# Other types may shuffle, mask or append tokens, so that pooling them as a grid would be wrong.
_ANY_SIZE_TYPES = ("beit", "data2vec-vision", "dinov2", "dinov2_with_registers", "dinov3_vit")
_CLASS_TOKEN_TYPES = (*_ANY_SIZE_TYPES, "clip", "clip_vision_model", "deit", "vit", "vit_msn")
_CONVOLUTIONAL_TYPES = ("convnext", "convnextv2", "regnet", "resnet")
MODEL_TYPES = (*_CLASS_TOKEN_TYPES, *_CONVOLUTIONAL_TYPES, "ijepa", "siglip", "siglip_vision_model")
_CONVOLUTIONAL_COST = 0.05
_DINOV2_SMALL_WIDTH = 384
_TEST_FRAME_SHAPE = (480, 640)
# On a 0–1 scale: rounding to uint8 and to whole pixels.
_PROCESSOR_TOLERANCE = 0.03


def get_spec(repository: Repository) -> FeatureSpec:
    config, patch_count = _read_config(repository)
    if patch_count is None:
        channel_counts, cost = tuple(config.hidden_sizes), _CONVOLUTIONAL_COST
    else:
        channel_counts = (config.hidden_size,) * config.num_hidden_layers
        cost = estimate_transformer_cost(channel_counts, patch_count)
    layers, preprocessing = get_block_names(len(channel_counts)), _read_preprocessing(repository)
    has_class_token = repository.config["model_type"] in _CLASS_TOKEN_TYPES
    spec = repository.build_spec(
        "hf",
        layers,
        cost=cost,
        default_layers=select_default_layers(layers),
        poolings=SPATIAL_POOLINGS + ("cls",) * has_class_token,
        channel_counts=channel_counts,
        description=f"{preprocessing.describe_steps()} The outputs of {{layers}} of {{network}} "
        "were {pooling} and {sampling}.",
        **preprocessing.spec_fields,
    )
    _check_preprocessing(repository, spec, preprocessing)
    return spec


def load_extractor(
    repository: Repository, options: ExtractorOptions
) -> frame_extractor.FrameExtractor:
    spec, preprocessing = get_spec(repository), _read_preprocessing(repository)
    model, (config, patch_count) = load_model(repository), _read_config(repository)
    model = getattr(model, "vision_model", model)
    network = PooledNetwork(
        model,
        truncate_blocks(model, len(spec.layers), options.layers),
        spec.layers,
        patch_count,
        (preprocessing.mean, preprocessing.std),
        # In bfloat16, ResNet-50's error exceeds 2%.
        options if patch_count else replace(options, precision="float32"),
        repository.variant,
        tolerates_bfloat16=config.model_type == "dinov2"
        and config.hidden_size <= _DINOV2_SMALL_WIDTH,
    )
    return frame_extractor.FrameExtractor(network, options, preprocessing.frame_format)


def get_frame_request(repository: Repository, options: ExtractorOptions) -> FrameRequest:
    frame_format = _read_preprocessing(repository).frame_format
    return replace(frame_extractor.get_frame_request(options), frame_format=frame_format)


def _read_config(repository: Repository) -> tuple[Any, int | None]:
    """Return the image encoder's configuration, and its patch count if it is a transformer."""
    if (model_type := repository.config.get("model_type")) not in MODEL_TYPES:
        raise InputError(
            f"{repository.id} has {model_type=}; the supported image models are "
            f"{', '.join(sorted(MODEL_TYPES))}."
        )
    config = build_config(repository)
    config = getattr(config, "vision_config", config)
    if model_type in _CONVOLUTIONAL_TYPES:
        return config, None
    frame_size = _read_preprocessing(repository).frame_size
    has_valid_size = model_type in _ANY_SIZE_TYPES or config.image_size == frame_size
    if not (has_valid_size and isinstance(config.patch_size, int)):
        raise InputError(
            f"{repository.id} has image_size={config.image_size} and patch_size="
            f"{config.patch_size}; expected square patches and its processor's size, {frame_size}."
        )
    return config, (frame_size // config.patch_size) ** 2


@lru_cache(16)
def _read_preprocessing(repository: Repository) -> Preprocessing:
    return Preprocessing.from_processor(load_image_processor(repository))


def _check_preprocessing(
    repository: Repository, spec: FeatureSpec, preprocessing: Preprocessing
) -> None:
    """Reject a processor with other steps, such as padding, by its output for a color gradient."""
    height, width = _TEST_FRAME_SHAPE
    frame = np.round(255 * _render_gradient(height, width, (1, 1))).astype(np.uint8)
    processor = load_image_processor(repository)
    pixels = processor(frame, return_tensors="np")["pixel_values"][0]
    size, field_of_view = preprocessing.frame_size, spec.get_field_of_view(width / height)
    if pixels.shape == (3, size, size):
        actual = np.moveaxis(pixels, 0, -1) * preprocessing.std + preprocessing.mean
        error = np.abs(actual - _render_gradient(size, size, field_of_view))
        if error.max() < _PROCESSOR_TOLERANCE:
            return
    raise InputError(
        f"{type(processor).__name__} of {repository.id} has a step that is not supported; expected "
        "only resizing, a center crop and normalization."
    )


def _render_gradient(height: int, width: int, field_of_view: tuple[float, float]) -> Array:
    """Return (height, width, 3), with the position in the whole frame in red (x) and green (y)."""
    x, y = (
        0.5 + fraction * ((np.arange(count) + 0.5) / count - 0.5)
        for count, fraction in zip((width, height), field_of_view, strict=True)
    )
    return np.stack(np.broadcast_arrays(x, y[:, None], np.array(0.25)), axis=-1)
