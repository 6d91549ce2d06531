"""Video models under `hf:`. A window has the number of frames that the model was trained with."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, repeat
from typing import Any, Literal

import numpy as np
import transformers
from torch import Tensor

from cinevox_science.arrays import Array
from cinevox_science.compute.device import copy_to_device_async
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import ExtractorOptions, Media
from cinevox_science.features.spec import (
    SPATIAL_POOLINGS,
    FeatureSpec,
    estimate_transformer_cost,
    select_default_layers,
)
from cinevox_science.features.transformers.blocks import (
    BlockRunner,
    build_config,
    get_block_names,
    select_fast_dtype,
    truncate_blocks,
)
from cinevox_science.features.transformers.hub import Repository
from cinevox_science.features.transformers.loading import load_model
from cinevox_science.features.transformers.pooling import pool_tokens
from cinevox_science.features.transformers.preprocessing import Preprocessing
from cinevox_science.features.transformers.windows import ROW_OFFSET, WindowExtractor, WindowLayout
from cinevox_science.formats.frame_format import GRAY_LEVEL, FrameRequest
from cinevox_science.formats.video import count_samples

# In Hz. A model with fewer frames per window has a window of one second.
_MAX_FRAME_RATE = 16
_PHASE = Fraction(1, 2)


@dataclass(frozen=True)
class _Architecture:
    """`token_order` is that of a block's output, after `prefix_count` class tokens.

    With `frame`, each frame is a sequence of its own, so its class token belongs to one row.
    """

    processor_class: str
    token_order: Literal["time-major", "space-major", "frame"]
    prefix_count: int = 0
    encoder_name: str = ""
    tolerates_bfloat16: bool = False


_ARCHITECTURES = {
    "vjepa2": _Architecture("VJEPA2VideoProcessor", "time-major", encoder_name="encoder"),
    "xclip": _Architecture(
        "VideoMAEVideoProcessor", "frame", 1, "vision_model", tolerates_bfloat16=True
    ),
    "videomae": _Architecture("VideoMAEVideoProcessor", "time-major"),
    "vivit": _Architecture("VivitVideoProcessor", "time-major", 1),
    "timesformer": _Architecture("TimesformerVideoProcessor", "space-major", 1),
}


class _VideoConfig:
    """The properties of a video model that are known without its weights."""

    def __init__(self, repository: Repository) -> None:
        if (model_type := repository.config.get("model_type")) not in _ARCHITECTURES:
            raise InputError(
                f"{repository.id} is a video model with model_type={model_type!r}; expected one "
                f"of {', '.join(_ARCHITECTURES)}."
            )
        self.architecture, config = _ARCHITECTURES[model_type], build_config(repository)
        config = getattr(config, "vision_config", config)
        if getattr(config, "attention_type", None) == "space_only":
            raise InputError(f"{repository.id} has attention_type='space_only': it ignores time.")
        self.layers = get_block_names(config.num_hidden_layers)
        self.channel_count: int = config.hidden_size
        self.processor = _build_processor(repository, self.architecture)
        self.preprocessing = Preprocessing.from_processor(self.processor)
        side = config.crop_size if model_type == "vjepa2" else config.image_size
        if self.preprocessing.frame_size != side:
            raise InputError(
                f"The processor of {repository.id} gives frames of "
                f"{self.preprocessing.frame_size} pixels; the model expects {side}."
            )
        tubelet_size = getattr(config, "tubelet_size", 1)
        if model_type == "vivit":
            tubelet_size, patch_size, _ = config.tubelet_size
        else:
            patch_size = config.patch_size
        frame_count, frame_rate = config.num_frames, min(config.num_frames, _MAX_FRAME_RATE)
        if frame_count % tubelet_size or frame_rate % tubelet_size:
            raise InputError(
                f"{repository.id} has tubelet_size={tubelet_size}; expected a divisor of its "
                f"{frame_count} frames per window and of the frame rate, {frame_rate} Hz."
            )
        self.patch_count: int = (side // patch_size) ** 2
        token_count = frame_count // tubelet_size * self.patch_count
        self.layout = WindowLayout(frame_rate, frame_count, frame_rate // tubelet_size, token_count)


class VideoExtractor(WindowExtractor):
    """Units are in the order channel, row, column."""

    def __init__(self, repository: Repository, options: ExtractorOptions) -> None:
        spec, self._config = get_spec(repository), _VideoConfig(repository)
        self.layout, self.layers = self._config.layout, spec.resolve_layers(options.layers)
        self._pooling = str(spec.resolve_pooling(options.pooling))
        self.storage_dtype = np.float32 if options.precision == "float32" else np.float16
        model = load_model(repository).get_submodule(self._config.architecture.encoder_name)
        blocks = truncate_blocks(model, len(spec.layers), self.layers)
        if repository.config["model_type"] == "vjepa2":
            # Its rotary angles are computed in the dtype of the queries and keys. In float16 they
            # would have errors of up to 0.01 rad.
            for block in blocks:
                for name in ("attention.query", "attention.key"):
                    block.get_submodule(name).register_forward_hook(_convert_output_to_float32)
        fast_dtype = select_fast_dtype(self._config.architecture.tolerates_bfloat16)
        self._runner = BlockRunner(
            model, blocks, self.layers, options.precision, self._pool_tokens, fast_dtype
        )
        self.provenance = self._runner.get_provenance(repository)

    def iter_samples(self, media: Media, start: int, stop: int) -> Iterator[Array]:
        """Sample k is the frame displayed at (k + 0.5) / rate, so that a row's frames are centered
        on its time. Gray precedes the video, and its last sample is repeated after it."""
        rate, frame_format = self.layout.sample_rate, self._config.preprocessing.frame_format
        frame_count = count_samples(media.duration - _PHASE / rate, rate)
        # A video with only one sample may end before that sample's time.
        phase = _PHASE if frame_count > 1 else 0
        first_index = min(max(start, 0), frame_count - 1)
        yield self.build_baseline_window()[: max(-start, 0)]
        frames = media.sample_frames(rate, frame_format, first_index, frame_count, phase)
        yield from (frame[None] for frame in islice(_repeat_last(frames), stop - max(start, 0)))

    def build_baseline_window(self) -> Array:
        side = self._config.preprocessing.frame_size
        return np.full((self.layout.sample_count, side, side, 3), GRAY_LEVEL, np.uint8)

    def compute_steps(self, windows: Array) -> list[Tensor]:
        videos = list(copy_to_device_async(windows).permute(0, 1, 4, 2, 3))
        # The processor only normalizes. Some add an offset that `Preprocessing` does not have.
        inputs = self._config.processor(
            videos,
            do_resize=False,
            do_center_crop=False,
            do_sample_frames=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        pixels = inputs[self._config.processor.model_input_names[0]]
        is_per_frame = self._config.architecture.token_order == "frame"
        return self._runner(pixels.flatten(0, 1) if is_per_frame else pixels)

    def _pool_tokens(self, tokens: Tensor) -> Tensor:
        """Return the last second as (window_count, step_rate, channel_count, side, side)."""
        architecture, patch_count = self._config.architecture, self._config.patch_count
        prefix_count, step_rate = architecture.prefix_count, self.layout.step_rate
        if architecture.token_order == "frame":
            steps = tokens.unflatten(0, (-1, self.layout.sample_count))
        elif architecture.token_order == "time-major":
            steps, prefix_count = tokens[:, prefix_count:].unflatten(1, (-1, patch_count)), 0
        else:
            steps = tokens[:, prefix_count:].unflatten(1, (patch_count, -1)).transpose(1, 2)
            prefix_count = 0
        pooled = pool_tokens(steps[:, -step_rate:].flatten(0, 1), self._pooling, prefix_count)
        output: Tensor = pooled.unflatten(0, (-1, step_rate))
        return output


def get_spec(repository: Repository) -> FeatureSpec:
    config = _VideoConfig(repository)
    layout, channel_counts = config.layout, (config.channel_count,) * len(config.layers)
    has_class_tokens = config.architecture.token_order == "frame"
    return repository.build_spec(
        "hf",
        config.layers,
        cost=estimate_transformer_cost(channel_counts, layout.token_count),
        row_offset=ROW_OFFSET,
        default_layers=select_default_layers(config.layers),
        poolings=SPATIAL_POOLINGS + ("cls",) * has_class_tokens,
        channel_counts=channel_counts,
        description=(
            f"{config.preprocessing.describe_steps()} For each second, the encoder of {{network}} "
            f"received {layout.sample_count} frames at {layout.sample_rate} Hz: the "
            f"{layout.duration:g} s up to the end of that second, with gray frames before the "
            "stimulus. The outputs of {layers} for the frames of that second were {pooling}, and "
            "averaged over time."
        ),
        **config.preprocessing.spec_fields,
    )


def load_extractor(repository: Repository, options: ExtractorOptions) -> VideoExtractor:
    return VideoExtractor(repository, options)


def get_frame_request(repository: Repository, options: ExtractorOptions) -> FrameRequest:
    config = _VideoConfig(repository)
    return FrameRequest(
        "sampled", config.preprocessing.frame_format, config.layout.sample_rate, _PHASE
    )


def _build_processor(repository: Repository, architecture: _Architecture) -> Any:
    settings = (
        repository.read_json("processor_config.json").get("video_processor")
        or repository.read_json("video_preprocessor_config.json")
        or repository.read_json("preprocessor_config.json")
    )
    if not settings:
        raise InputError(f"{repository.id} has no preprocessor configuration.")
    return getattr(transformers, architecture.processor_class).from_dict(settings)


def _repeat_last(frames: Iterator[Array]) -> Iterator[Array]:
    for frame in frames:
        yield frame
    yield from repeat(frame)


def _convert_output_to_float32(module: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.float()
