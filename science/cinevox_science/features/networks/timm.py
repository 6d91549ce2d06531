"""Any pretrained convolutional model or vision transformer of the timm library, as `timm:NAME`."""

import hashlib
from dataclasses import replace
from typing import Any, cast

import timm
import torch
from timm.layers.patch_embed import PatchEmbed
from timm.models import Beit, Eva, VisionTransformer

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_convolution_dtype, get_device
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import ExtractorOptions, FeatureSpace
from cinevox_science.features.networks.convolution import to_channels_last
from cinevox_science.features.networks.frame_extractor import FrameExtractor, get_frame_request
from cinevox_science.features.networks.interface import Activations, ImageNetwork, normalize_frames
from cinevox_science.features.spec import (
    DEFAULT_FRAME_SIZE,
    FRAME_SIZES,
    SPATIAL_POOLINGS,
    FeatureSpec,
    estimate_transformer_cost,
    select_default_layers,
)
from cinevox_science.features.transformers.hub import convert_download_errors
from cinevox_science.formats.frame_format import FrameRequest, Resample

# In these, the tokens are a class token and registers, if any, and then a grid of patches.
_TRANSFORMER_CLASSES = (Beit, Eva, VisionTransformer)


class TimmNetwork(ImageNetwork):
    """The layers are the outputs of the model's stages, under timm's names."""

    def __init__(self, name: str, precision: str) -> None:
        model, self.source = _load_model(name, features_only=True)
        self.layers = tuple(model.feature_info.module_name())
        self.dtype = get_convolution_dtype(precision)
        self._mean, self._std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
        self._model = model.to(memory_format=torch.channels_last)

    def __call__(self, frames: Array) -> Activations:
        images = to_channels_last(normalize_frames(frames, self._mean, self._std), torch.float32)
        with torch.autocast(get_device().type, torch.bfloat16, self.dtype == torch.bfloat16):
            return list(self._model(images))


def _load_model(name: str, **options: Any) -> tuple[Any, str]:
    """Return the frozen model on the device, and its name with a hash of its weights."""
    with convert_download_errors(f"timm/{name}"):
        model = timm.create_model(name, pretrained=True, **options)
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    source = f"timm/{name}, sha256 {digest.hexdigest()}"
    return model.eval().requires_grad_(False).to(get_device()), source


def _load_transformer(options: ExtractorOptions) -> ImageNetwork:
    # Imported here, because it loads transformers, which takes seconds.
    from cinevox_science.features.networks.pooled_network import PooledNetwork

    # timm interpolates the position embeddings to `img_size` while it loads them.
    model, source = _load_model(options.variant, img_size=options.frame_size)
    normalization = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    layers, patch_count = _list_blocks(model), model.patch_embed.num_patches
    return PooledNetwork(
        model,
        model.blocks,
        layers,
        patch_count,
        normalization,
        options,
        source,
        tolerates_bfloat16=options.variant.startswith("vit_small_patch14_dinov2."),
    )


def _list_blocks(model: Any) -> tuple[str, ...]:
    return tuple(f"blocks.{index}" for index in range(len(model.blocks)))


def _get_spec(variant: str) -> FeatureSpec:
    # Only names in timm's list are accepted: others can refer to any repository or directory.
    if variant not in timm.list_pretrained():
        suggestions = ", ".join(timm.list_pretrained(f"{variant.partition('.')[0]}*")[:5])
        raise InputError(
            f"timm has no pretrained model {variant!r}. Give the full name with its tag, such as "
            f"{suggestions or 'resnet18.a1_in1k'}."
        )
    with torch.device("meta"):
        model = timm.create_model(variant)
    is_transformer = isinstance(model, _TRANSFORMER_CLASSES) and isinstance(
        model.patch_embed, PatchEmbed
    )
    spec = _get_transformer_spec(variant, model) if is_transformer else _get_cnn_spec(variant)
    return replace(spec, download_bytes=sum(t.nbytes for t in model.state_dict().values()))


def _get_transformer_spec(variant: str, model: Any) -> FeatureSpec:
    layers, patch_size = _list_blocks(model), model.patch_embed.patch_size[0]
    max_size = max(FRAME_SIZES[-1], model.patch_embed.img_size[0])
    frame_sizes = tuple(range(2 * patch_size, max_size + 1, patch_size))
    frame_size, channel_counts = _select_frame_size(frame_sizes), (model.embed_dim,) * len(layers)
    return FeatureSpec(
        "timm",
        layers,
        estimate_transformer_cost(channel_counts, (frame_size // patch_size) ** 2),
        frame_size,
        frame_sizes,
        variant=variant,
        default_layers=select_default_layers(layers),
        poolings=SPATIAL_POOLINGS + ("cls",) * (model.cls_token is not None),
        channel_counts=channel_counts,
        description="Frames were resized to {frame_size} × {frame_size} pixels "
        f"({_get_filter(variant)}), and the outputs "
        "of {layers} of {network} were {pooling} and {sampling}.",
    )


def _get_cnn_spec(variant: str) -> FeatureSpec:
    message = (
        f"{variant} is neither a plain vision transformer nor a convolutional network that takes "
        f"a `frame_size` from {FRAME_SIZES[0]} to {FRAME_SIZES[-1]}."
    )
    with torch.device("meta"):
        try:
            model: Any = timm.create_model(variant, features_only=True).eval()
        except (AssertionError, RuntimeError) as error:
            raise InputError(message) from error
        frame_sizes = tuple(size for size in FRAME_SIZES if _is_supported_size(model, size))
    if not frame_sizes or (len(frame_sizes) == 1 and model.pretrained_cfg.get("fixed_input_size")):
        raise InputError(message)
    return FeatureSpec(
        "timm",
        tuple(model.feature_info.module_name()),
        0.02,
        _select_frame_size(frame_sizes),
        frame_sizes,
        variant=variant,
        channel_counts=tuple(model.feature_info.channels()),
    )


def _select_frame_size(frame_sizes: tuple[int, ...]) -> int:
    return min(frame_sizes, key=lambda size: abs(size - DEFAULT_FRAME_SIZE))


def _is_supported_size(model: Any, frame_size: int) -> bool:
    """Whether every stage returns a non-empty, channels-first tensor for a square frame."""
    try:
        activations = model(torch.empty(1, 3, frame_size, frame_size))
    except (AssertionError, RuntimeError, ValueError):
        return False
    channel_counts = [layer.shape[1] for layer in activations if layer.numel()]
    return bool(channel_counts == model.feature_info.channels())


def _get_frame_request(options: ExtractorOptions) -> FrameRequest:
    request = get_frame_request(options)
    if not options.pooling:
        return request
    # FFmpeg's faster scaler would change DINOv2's patch tokens by 8%.
    resample = _get_filter(options.variant)
    return replace(request, frame_format=replace(request.frame_format, resample=resample))


def _get_filter(variant: str) -> Resample:
    return cast(Resample, timm.models.get_pretrained_cfg_value(variant, "interpolation"))


def _load_extractor(options: ExtractorOptions) -> FrameExtractor:
    # A stored spec that has no poolings denotes `TimmNetwork`, whatever the architecture.
    if options.pooling:
        frame_format = _get_frame_request(options).frame_format
        return FrameExtractor(_load_transformer(options), options, frame_format)
    return FrameExtractor(TimmNetwork(options.variant, options.precision), options)


FEATURE_SPACE = FeatureSpace(_get_spec, _load_extractor, get_frame_request=_get_frame_request)
