"""Causal language models under `transcript:`."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from cinevox_science import extract_features
from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.extraction import extract_baseline
from cinevox_science.features.extractor import Media
from cinevox_science.features.transformers.transcript import iter_token_windows
from cinevox_science.formats.video import DECODING_VERSION
from cinevox_science.formats.words import TimedWord
from cinevox_science.library.videos import VideoIndex
from tests.support.plain_temporal import compute_relative_error, run_transcript_loop
from tests.support.sounds import generate_tone, write_sound
from tests.support.tiny_temporal import (
    DIMENSIONS,
    extract_rows,
    list_changed_rows,
    load_extractor,
    save_model,
    use_offline_cache,
)

TEXT = "The unflappable stork, 😀 who spoke 日本語 <|endoftext|> didn't fly to Zürich."
LAYERS = ("block1", "block3")
# The fifth word outlasts its successors, rows 4 and 5 are empty, and the last word ends after 9 s.
WORDS = tuple(
    TimedWord(text, onset, duration)
    for text, onset, duration in zip(
        TEXT.split(),
        (0.0, 0.4, 0.9, 1.5, 1.6, 1.7, 2.0, 2.5, 6.0, 6.0, 7.2, 8.8),
        (0.3, 0.5, 0.4, 0.0, 3.0, 0.2, 0.4, 0.3, 0.2, 0.2, 0.3, 2.0),
        strict=True,
    )
)


def build_media(words=WORDS):
    return Media(Path("absent"), 9.0, DECODING_VERSION, tuple(words))


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """Return the cache's directory and each model's. A token is a byte, and a window has 16."""
    cache_directory = tmp_path_factory.mktemp("hub")
    symbols = ["<|endoftext|>", *map(chr, range(33, 324))]
    tokenizer = transformers.GPT2Tokenizer({s: i for i, s in enumerate(symbols)}, [])
    options = DIMENSIONS | {"vocab_size": len(symbols), "max_position_embeddings": 16}
    options |= {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    decoder_options = options | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 12}
    configs = {
        "gpt2": transformers.GPT2Config(**options),
        "llama": transformers.LlamaConfig(**decoder_options),
        "bert": transformers.BertConfig(**options, intermediate_size=32),
        "t5": transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1, num_heads=1),
        "gemma3": transformers.Gemma3TextConfig(
            **decoder_options, use_bidirectional_attention=True
        ),
    }
    directories = {n: save_model(cache_directory, n, c, tokenizer) for n, c in configs.items()}
    save_model(cache_directory, "no-tokenizer", configs["gpt2"])
    return cache_directory, directories


@pytest.fixture
def model_directories(tiny_models, monkeypatch):
    use_offline_cache(monkeypatch, tiny_models[0])
    return tiny_models[1]


@pytest.fixture
def extractor(model_directories):
    return load_extractor("transcript:tests/gpt2", layers=LAYERS)


@pytest.mark.parametrize(
    "repository",
    ["distilbert/distilgpt2", pytest.param("openai-community/gpt2", marks=pytest.mark.long)],
)
def test_pretrained_model_matches_plain_loop(repository):
    actual = extract_rows(load_extractor(f"transcript:{repository}", "fast"), build_media())
    assert len(actual) == 4
    assert compute_relative_error(actual, run_transcript_loop(repository, WORDS, 9, actual)) < 0.02


@pytest.mark.parametrize(("name", "pooling"), [("gpt2", "sum"), ("llama", "mean")])
def test_long_transcript_matches_one_pass_per_token(model_directories, name, pooling):
    reduce = getattr(torch, pooling)
    expected = run_transcript_loop(model_directories[name], WORDS, 9, LAYERS, reduce, True)
    extractor = load_extractor(f"transcript:tests/{name}", layers=LAYERS, pooling=pooling)
    assert compute_relative_error(extract_rows(extractor, build_media()), expected) < 1e-4


def test_rows_depend_only_on_preceding_words(extractor):
    rows = extract_rows(extractor, build_media())
    for index, first_row in ((1, 0), (2, 1), (7, 2), (8, 6), (11, 8)):
        words = [*WORDS[:index], WORDS[index]._replace(text="changed"), *WORDS[index + 1 :]]
        assert list_changed_rows(rows, extract_rows(extractor, build_media(words)))[0] == first_row
    earlier_rows = extract_rows(extractor, build_media(WORDS[:8]))
    assert list_changed_rows(rows, earlier_rows) == [6, 7, 8]


def test_rows_without_words_equal_baseline(extractor):
    assert not extract_baseline(extractor, LAYERS)["block3"].any()
    rows = extract_rows(extractor, build_media())["block3"]
    assert np.flatnonzero(~rows.any(1)).tolist() == [4, 5]
    np.testing.assert_array_equal(extract_rows(extractor, build_media(()))["block3"], 0 * rows)


def test_resumed_rows_are_identical(extractor):
    expected = extract_rows(extractor, build_media())["block3"]
    for start_row in range(1, 9):
        actual = extract_rows(extractor, build_media(), start_row)["block3"]
        np.testing.assert_array_equal(actual, expected[start_row:])


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_bidirectional_architecture_is_rejected_without_loading(model_directories, name):
    with pytest.raises(InputError, match="is not a causal language model"):
        registry.get_built_in_spec(f"transcript:tests/{name}")


@pytest.mark.parametrize(
    ("name", "message"),
    [("gemma3", "is not a causal language model"), ("no-tokenizer", "no usable tokenizer")],
)
def test_unusable_model_is_rejected(model_directories, name, message):
    with pytest.raises(InputError, match=message):
        load_extractor(f"transcript:tests/{name}")


@given(st.integers(0, 200), st.integers(4, 40))
def test_token_windows_guarantee_context(token_count, window_size):
    tokens = []
    for context_start, start, stop in iter_token_windows(token_count, window_size):
        assert start - context_start >= min(start, window_size // 2)
        assert context_start >= 0 and 1 + stop - context_start <= window_size
        tokens += range(start, stop)
    assert tokens == list(range(token_count))


def test_words_without_a_file_join_a_space_of_the_file(model_directories, tmp_path):
    sound = write_sound(tmp_path / "story.wav", generate_tone(40, 300))
    (transcript := tmp_path / "words.tsv").write_text("onset\tword\n1\tone\n20\ttwo\n")
    spaces = {
        "sound": extract_features(sound, "audio-spectrum"),
        "words": extract_features(
            {sound.name: 40}, "transcript:tests/gpt2", transcripts=transcript
        ),
    }
    assert VideoIndex().add_videos(spaces, [sound.name]) == {sound.name: sound.name}
