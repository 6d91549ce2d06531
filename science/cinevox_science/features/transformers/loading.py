"""Loading of a repository's model and processors, without code from the Hub."""

import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from cinevox_science.compute.device import get_device
from cinevox_science.errors import InputError
from cinevox_science.features.transformers.hub import Repository

# No extractor reads these parameters, and many checkpoints omit them.
_UNUSED_PARAMETER_PATTERN = re.compile(r"\b(pooler|masked_spec_embed|mask_token)\b")
_PROCESSOR_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")


def load_model(
    repository: Repository,
    model_class: Any = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Any:
    """Return the frozen model on the device. `model_class` is `AutoModel` by default."""
    # `use_kernels=False` does not cover the kernels that some models fetch in their constructor.
    os.environ["USE_HUB_KERNELS"] = "NO"
    model, report = load_pretrained(
        repository,
        model_class or transformers.AutoModel,
        dtype=dtype,
        use_safetensors=True,
        use_kernels=False,
        output_loading_info=True,
        **options,
    )
    missing_keys = [k for k in report["missing_keys"] if not _UNUSED_PARAMETER_PATTERN.search(k)]
    if missing_keys:
        raise InputError(
            f"{repository.id} has no weights for {len(missing_keys)} parameters of "
            f"{type(model).__name__}, such as {min(missing_keys)}; they would be random."
        )
    return model.eval().requires_grad_(False).to(get_device())


def load_pretrained(repository: Repository, loader: Any, **options: Any) -> Any:
    """Call `loader.from_pretrained` on the cached commit, after downloading all of its files.

    `loader` is a class such as `AutoTokenizer`. It is given the absolute path of the snapshot,
    because it would prefer a local directory that has the repository's name.
    """
    return _load_directory(repository, repository.download(), loader, **options)


def load_image_processor(repository: Repository) -> Any:
    """Unlike `load_pretrained`, this downloads no weights."""
    directory = repository.download_files(_PROCESSOR_FILES)
    return _load_directory(repository, directory, transformers.AutoImageProcessor)


def _load_directory(repository: Repository, directory: Path, loader: Any, **options: Any) -> Any:
    try:
        return loader.from_pretrained(
            directory, local_files_only=True, trust_remote_code=False, **options
        )
    except (ValueError, OSError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].replace(str(directory), repository.id)
        raise InputError(
            f"{loader.__name__} cannot load {repository.id} without remote code: {reason}"
        ) from error
