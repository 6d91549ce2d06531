"""`transcript:REPOSITORY`: a causal language model over a stimulus's timed words.

A word is the mean of its tokens. Row k pools the words whose midpoint is in seconds k to k + 1,
and is zero without one. Overlapping windows of tokens bound the memory; one forward pass gives all
tokens of a window that have enough context.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from cinevox_science.arrays import Array
from cinevox_science.compute.device import get_device
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import (
    ExtractionCheckpoint,
    Extractor,
    ExtractorOptions,
    FeatureSpace,
    Media,
)
from cinevox_science.features.spec import FeatureSpec, select_default_layers
from cinevox_science.features.transformers.blocks import (
    BlockRunner,
    build_config,
    get_block_names,
    truncate_blocks,
)
from cinevox_science.features.transformers.hub import Repository, open_repository
from cinevox_science.features.transformers.loading import load_model, load_pretrained
from cinevox_science.features.transformers.windows import ROW_OFFSET

# In tokens, including the start token.
_MAX_WINDOW_SIZE = 1024
_PROBE_TEXT = "one two three four"
_CAUSALITY_TOLERANCE = 1e-4


@dataclass(frozen=True)
class _Tokens:
    """Each token's id, its row, and its weight in that row."""

    ids: Array
    rows: Array
    weights: Array


class TranscriptExtractor(Extractor):
    def __init__(self, repository: Repository, options: ExtractorOptions) -> None:
        spec = get_spec(repository)
        self.layers = spec.resolve_layers(options.layers)
        self._pooling = spec.resolve_pooling(options.pooling)
        self._window_size = _get_window_size(build_config(repository))
        self._tokenizer = tokenizer = load_pretrained(repository, transformers.AutoTokenizer)
        start_ids = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None]
        probe_ids = sorted(set(tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)))[:2]
        # Without tokenizer files, transformers returns a tokenizer with an empty vocabulary.
        if not (tokenizer.is_fast and start_ids and len(probe_ids) == 2):
            raise InputError(
                f"{repository.id} has no usable tokenizer; expected one with a vocabulary, "
                "character offsets, and a `bos_token` or an `eos_token`."
            )
        self._start_id = start_ids[0]
        model = load_model(repository)
        blocks = truncate_blocks(model, len(spec.layers), self.layers)
        self._runner = BlockRunner(model, blocks, self.layers, options.precision)
        self.provenance = self._runner.get_provenance(repository)
        # Some configurations make an otherwise causal architecture bidirectional.
        states, other_states = (
            self._compute_states(np.array([*probe_ids, last_id]))[:-1] for last_id in probe_ids
        )
        if not len(states) or (states - other_states).norm() > _CAUSALITY_TOLERANCE * states.norm():
            raise _build_causality_error(repository)
        self._zero_row = torch.zeros_like(states[0])

    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterator[dict[str, Tensor]]:
        tokens, row_count = self._tokenize_words(media), media.count_samples(1)
        sums = dict[int, Tensor]()
        for context_start, start, stop in iter_token_windows(len(tokens.ids), self._window_size):
            rows = tokens.rows[start:stop]
            if rows.max() < checkpoint.row_count:
                continue
            states = self._compute_states(tokens.ids[context_start:stop])[start - context_start :]
            states *= torch.from_numpy(tokens.weights[start:stop, None, None])
            for row in np.unique(rows[rows >= checkpoint.row_count]).tolist():
                sums[row] = sums.get(row, 0) + states[torch.from_numpy(rows == row)].sum(0)
            # Rows are not sorted where words overlap.
            yield from self._iter_rows(sums, checkpoint, tokens.rows[stop:].min(initial=row_count))
        yield from self._iter_rows(sums, checkpoint, row_count)

    def compute_baseline(self) -> dict[str, Tensor]:
        return self._split_layers(self._zero_row)

    def _iter_rows(
        self, sums: dict[int, Tensor], checkpoint: ExtractionCheckpoint, stop_row: int
    ) -> Iterator[dict[str, Tensor]]:
        for row in range(checkpoint.row_count, stop_row):
            checkpoint.row_count = row + 1
            yield self._split_layers(sums.pop(row, self._zero_row))

    def _split_layers(self, row: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.layers, row[:, None], strict=True))

    def _compute_states(self, token_ids: Array) -> Tensor:
        """Return float32 (token_count, layer_count, channel_count) on the CPU.

        The start token takes position 0, whose activations are orders of magnitude larger.
        """
        input_ids = torch.tensor([[self._start_id, *token_ids.tolist()]], device=get_device())
        mask = torch.ones_like(input_ids)
        outputs = self._runner(input_ids=input_ids, attention_mask=mask, use_cache=False)
        return torch.stack([output[0, 1:].float() for output in outputs], 1).cpu()

    def _tokenize_words(self, media: Media) -> _Tokens:
        words = media.get_words()
        encoding = self._tokenizer(
            " ".join(word.text for word in words),
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        word_ends = np.cumsum([len(word.text) + 1 for word in words]) - 1
        # A token belongs to the word in which it ends, and a space to the word that follows it.
        token_ends = [max(start + 1, end) for start, end in encoding["offset_mapping"]]
        word_indices = np.searchsorted(word_ends, token_ends)
        midpoints = np.array([word.onset + word.duration / 2 for word in words])
        word_rows = np.minimum(midpoints.astype(int), media.count_samples(1) - 1)
        rows, weights = word_rows[word_indices], 1 / np.bincount(word_indices)[word_indices]
        if self._pooling == "mean":
            weights /= np.bincount(word_rows)[rows]
        return _Tokens(np.array(encoding["input_ids"]), rows, weights.astype(np.float32))


def iter_token_windows(token_count: int, window_size: int) -> Iterator[tuple[int, int, int]]:
    """Yield (context_start, start, stop), such that the ranges start:stop partition the tokens.

    With the start token, a window has at most `window_size` tokens. Each token is preceded by all
    earlier ones or by at least `window_size // 2`, regardless of the tokens that follow it.
    """
    context_start = start = 0
    while start < token_count:
        stop = min(context_start + window_size - 1, token_count)
        yield context_start, start, stop
        context_start, start = stop - window_size // 2, stop


def get_spec(repository: Repository) -> FeatureSpec:
    config = build_config(repository)
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if (
        config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or config.is_encoder_decoder
        or (is_encoder and not getattr(config, "is_decoder", False))
    ):
        raise _build_causality_error(repository)
    if not (block_count := getattr(config.get_text_config(), "num_hidden_layers", 0)):
        raise InputError(f"config.json of {repository.id} has no `num_hidden_layers`.")
    layers, window_size = get_block_names(block_count), _get_window_size(config)
    return repository.build_spec(
        "transcript",
        layers,
        cost=0.01,
        row_offset=ROW_OFFSET,
        modality="words",
        default_layers=select_default_layers(layers),
        poolings=("sum", "mean"),
        description=(
            "The transcript was passed through the causal language model {network}. Each token's "
            f"context was a start token and {window_size // 2} to {window_size - 2} preceding "
            "tokens, or all of them if there were fewer. The outputs of {layers} were averaged "
            "over each word's tokens, and {pooling} over the words whose midpoint fell in each "
            "second. Seconds without a word were zero."
        ),
    )


def _get_window_size(config: Any) -> int:
    position_count = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    window_size = min(position_count, _MAX_WINDOW_SIZE) if position_count > 0 else _MAX_WINDOW_SIZE
    if window_size < 4:
        raise InputError(f"`max_position_embeddings` is {position_count}; expected at least 4.")
    return window_size


def _build_causality_error(repository: Repository) -> InputError:
    return InputError(
        f"{repository.id} (model_type={repository.config['model_type']!r}) is not a causal "
        "language model, so a word's features could depend on later words. Use a decoder-only "
        "model, such as transcript:openai-community/gpt2."
    )


FEATURE_SPACE = FeatureSpace(
    lambda variant: get_spec(open_repository(variant)),
    lambda options: TranscriptExtractor(open_repository(options.variant), options),
)
