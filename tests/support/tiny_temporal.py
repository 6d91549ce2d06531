"""Video, speech and language models with random weights, in a temporary Hugging Face cache."""

import hashlib

import numpy as np
import torch
import transformers
from huggingface_hub import constants

from cinevox_science.features import registry
from cinevox_science.features.extraction import iter_feature_chunks
from cinevox_science.features.extractor import ExtractionCheckpoint, ExtractorOptions

DIMENSIONS = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}


def use_offline_cache(monkeypatch, directory):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(directory))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def save_model(cache_directory, name, config, processor=None):
    """Cache a model as the repository tests/NAME, and return the directory of its files."""
    root, commit = cache_directory / f"models--tests--{name}", hashlib.sha1(b"tests").hexdigest()
    directory = root / "snapshots" / commit
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(directory)
    if processor is not None:
        processor.save_pretrained(directory)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(commit)
    return directory


def load_extractor(network, precision="float32", **options):
    spec = registry.get_built_in_spec(network)
    options = ExtractorOptions(spec.variant, precision=precision, **options)
    return registry.load_extractor(spec.architecture, options)


def extract_rows(extractor, media, start_row=0):
    """Return {layer: (row_count, unit_count)}, resuming from a checkpoint at `start_row`."""
    layers, checkpoint = extractor.layers, ExtractionCheckpoint(start_row)
    chunks = list(iter_feature_chunks(extractor, media, layers, 1, checkpoint))
    assert checkpoint.row_count == media.count_samples(1)
    return {layer: np.concatenate([chunk[layer] for chunk in chunks]) for layer in layers}


def list_changed_rows(rows, other_rows):
    differences = [np.abs(rows[layer] - other_rows[layer]).max(1) for layer in rows]
    return np.flatnonzero(np.max(differences, 0) > 1e-5).tolist()
