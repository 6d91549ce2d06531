"""Speech models under `hf:`: Whisper's encoder, and the wav2vec 2.0 family.

Each window is normalized by its own statistics, as the model's feature extractor specifies. The
convolutions of overlapping windows therefore differ and cannot be shared.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import ExtractorOptions, Media
from cinevox_science.features.spec import FeatureSpec, select_default_layers
from cinevox_science.features.transformers.blocks import (
    BlockRunner,
    build_config,
    get_block_names,
    select_fast_dtype,
    truncate_blocks,
)
from cinevox_science.features.transformers.hub import Repository
from cinevox_science.features.transformers.loading import load_model, load_pretrained
from cinevox_science.features.transformers.windows import ROW_OFFSET, WindowExtractor, WindowLayout

_MODEL_TYPES = (
    *("whisper", "wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio"),
    *("unispeech", "unispeech-sat"),
)
# For the models that accept any length. Whisper's is fixed by its position embeddings.
_WINDOW_SECONDS = 4
_WHISPER_FRAMES_PER_TOKEN = 2


class SpeechExtractor(WindowExtractor):
    def __init__(self, repository: Repository, options: ExtractorOptions) -> None:
        spec = get_spec(repository)
        self.layout, self.layers = _get_layout(repository), spec.resolve_layers(options.layers)
        self._pooling = spec.resolve_pooling(options.pooling)
        self._processor = load_pretrained(repository, transformers.AutoFeatureExtractor)
        model, step_rate = load_model(repository), self.layout.step_rate
        blocks = truncate_blocks(model.encoder, len(spec.layers), self.layers)
        if is_whisper := model.config.model_type == "whisper":
            model, self._processor.dither = model.encoder, 0.0
            blocks[-1] = _FinalWhisperBlock(blocks[-1], step_rate)
        self._input_name = model.main_input_name
        self._runner = BlockRunner(
            model,
            blocks,
            self.layers,
            options.precision,
            lambda tokens: tokens[:, -step_rate:].float(),
            select_fast_dtype(tolerates_bfloat16=is_whisper),
        )
        self.provenance = self._runner.get_provenance(repository)

    def iter_samples(self, media: Media, start: int, stop: int) -> Iterator[Array]:
        return media.iter_audio(self.layout.sample_rate, start, stop)

    def build_baseline_window(self) -> Array:
        return np.zeros(self.layout.sample_count, np.float32)

    def compute_steps(self, windows: Array) -> list[Tensor]:
        device, rate = get_device(), self.layout.sample_rate
        inputs = self._processor(
            windows, sampling_rate=rate, return_tensors="pt", device=device.type
        )
        return self._runner(inputs[self._input_name].to(device))

    def pool_steps(self, steps: Tensor) -> Tensor:
        return steps.amax(0, keepdim=True) if self._pooling == "max" else super().pool_steps(steps)


class _FinalWhisperBlock(nn.Module):
    """Computes only the last `token_count` outputs of `block`, which attend to all inputs."""

    def __init__(self, block: Any, token_count: int) -> None:
        super().__init__()
        self.block, self._token_count = block, token_count

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block, tokens = self.block, slice(-self._token_count, None)
        normalized = block.self_attn_layer_norm(inputs)
        attended, _ = block.self_attn(normalized[:, tokens], key_value_states=normalized)
        states: Tensor = inputs[:, tokens] + attended
        update: Tensor = block.fc2(block.activation_fn(block.fc1(block.final_layer_norm(states))))
        return states + update


def get_spec(repository: Repository) -> FeatureSpec:
    layout, config = _get_layout(repository), build_config(repository)
    layers = get_block_names(config.num_hidden_layers)
    return repository.build_spec(
        "hf",
        layers,
        cost=0.4,
        row_offset=ROW_OFFSET,
        modality="sound",
        default_layers=select_default_layers(layers),
        poolings=("mean", "max"),
        description=(
            f"The soundtrack was mixed to mono at {layout.sample_rate} Hz. For each second, the "
            f"encoder of {{network}} received the {layout.duration:.0f} s of sound up to the end "
            "of that second, preprocessed separately by the model's feature extractor, with "
            f"silence outside the stimulus. The outputs of {{layers}} were {{pooling}} over the "
            f"{layout.step_rate} tokens of that second."
        ),
    )


def load_extractor(repository: Repository, options: ExtractorOptions) -> SpeechExtractor:
    return SpeechExtractor(repository, options)


def _get_layout(repository: Repository) -> WindowLayout:
    if (model_type := repository.config.get("model_type")) not in _MODEL_TYPES:
        raise InputError(
            f"{repository.id} is an audio model with model_type={model_type!r}; expected one of "
            f"{', '.join(_MODEL_TYPES)}."
        )
    config, processor = build_config(repository), repository.read_json("preprocessor_config.json")
    sample_rate = processor["sampling_rate"]
    if model_type == "whisper":
        stride = _WHISPER_FRAMES_PER_TOKEN * processor.get("hop_length", 160)
        token_count = config.max_source_positions
        sample_count = token_count * stride
    else:
        stride = receptive_field = 1
        for kernel_size, layer_stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            receptive_field += (kernel_size - 1) * stride
            stride *= layer_stride
        token_count = _WINDOW_SECONDS * sample_rate // stride
        # With this length the last token ends at the last sample.
        sample_count = (token_count - 1) * stride + receptive_field
    if sample_rate % stride:
        raise InputError(
            f"{repository.id} has {sample_rate / stride:g} tokens per second; expected an integer."
        )
    return WindowLayout(sample_rate, sample_count, sample_rate // stride, token_count)
