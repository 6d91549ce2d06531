"""Hugging Face repositories at a fixed commit. It imports neither torch nor transformers."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.error import URLError

import huggingface_hub
from huggingface_hub import constants, errors

from cinevox_science.errors import InputError
from cinevox_science.features.spec import FeatureSpec

ARCHITECTURES = ("hf", "transcript")
"""The feature spaces whose variant is OWNER/NAME[@REVISION]."""
_VARIANT_PATTERN = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII)
_WEIGHTS_PATTERN = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_METADATA_PATTERN = re.compile(r"[^/]+\.(json|txt|model)")
_WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# With these keys, transformers loads code, another repository or a file that is not safetensors.
_FORBIDDEN_KEYS = (
    "backbone",
    "configuration_files",
    "quantization_config",
    "transformers_weights",
    "use_timm_backbone",
)
_IMPLEMENTATION_KEYS = ("attn_implementation", "experts_implementation")
_BUILT_IN_IMPLEMENTATIONS = ("eager", "sdpa")


@dataclass(frozen=True)
class Repository:
    """`id` is OWNER/NAME. Only `download` fetches weights."""

    id: str
    commit: str

    @property
    def variant(self) -> str:
        return f"{self.id}@{self.commit}"

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        config = self.read_json("config.json")
        _check_config(self.id, config)
        return config

    @cached_property
    def file_sizes(self) -> dict[str, int]:
        """The size in bytes of each file that loading may read, by name."""
        sizes = self._list_files()
        weight_names = (
            [_WEIGHTS_FILE] if _WEIGHTS_FILE in sizes else filter(_WEIGHTS_PATTERN.fullmatch, sizes)
        )
        names = [*filter(_METADATA_PATTERN.fullmatch, sizes), *weight_names]
        return {name: sizes[name] for name in names}

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the object in the file `name`, or an empty one if there is no such file."""
        if name not in self.file_sizes:
            return {}
        try:
            content = json.loads(download_file(self.id, name, self.commit).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{name} of {self.id} is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise InputError(f"{name} of {self.id} is not a JSON object.")
        return content

    def build_spec(self, architecture: str, layers: Sequence[str], **fields: Any) -> FeatureSpec:
        """Return a `FeatureSpec` with this repository's `variant` and `download_bytes`."""
        self._check_weights()
        size = sum(self.file_sizes.values())
        return FeatureSpec(
            architecture, tuple(layers), variant=self.variant, download_bytes=size, **fields
        )

    def download(self) -> Path:
        """Cache the configuration, tokenizer and weights, and return their directory."""
        self._check_weights()
        return self.download_files(self.file_sizes)

    def download_files(self, names: Iterable[str]) -> Path:
        """Cache those of `names` that exist, and return their directory."""
        paths = [download_file(self.id, n, self.commit) for n in names if n in self.file_sizes]
        return paths[0].parent

    def _check_weights(self) -> None:
        if not self.config.get("model_type"):
            raise InputError(f"config.json of {self.id} has no `model_type` of transformers.")
        if "adapter_config.json" in self.file_sizes:
            raise InputError(f"{self.id} is an adapter; expected a complete model.")
        names = [_WEIGHTS_FILE]
        if _WEIGHTS_FILE not in self.file_sizes:
            names = list(self.read_json(_INDEX_FILE).get("weight_map", {}).values()) or names
        for name in names:
            if not (name in self.file_sizes and _WEIGHTS_PATTERN.fullmatch(name)):
                raise InputError(
                    f"{self.variant} has no safetensors file {name!r}. Weights in other formats "
                    "can execute code and are not loaded."
                )

    def _list_files(self) -> dict[str, int]:
        try:
            return self._list_cached_tree()
        except errors.CachedRepoTreeNotFoundError:
            pass
        with convert_download_errors(self.variant):
            # If the Hub is reachable, this caches the listing.
            snapshot = huggingface_hub.snapshot_download(
                self.id, revision=self.commit, allow_patterns="config.json"
            )
        try:
            return self._list_cached_tree()
        except errors.CachedRepoTreeNotFoundError as error:
            # A cache that `from_pretrained` filled has no listing.
            sizes = {path.name: path.stat().st_size for path in Path(snapshot).iterdir()}
            if not any(map(_WEIGHTS_PATTERN.fullmatch, sizes)):
                raise _build_missing_model_error(self.variant, "no connection") from error
            return sizes

    def _list_cached_tree(self) -> dict[str, int]:
        files = huggingface_hub.get_cached_repo_tree(self.id, revision=self.commit)
        return {file.path: file.size for file in files}


def parse_variant(variant: str) -> tuple[str, str | None]:
    """Split OWNER/NAME[@REVISION] into the repository's id and the revision."""
    if not (match := _VARIANT_PATTERN.fullmatch(variant)):
        raise InputError(
            f"{variant!r} is not a Hugging Face repository; expected OWNER/NAME or "
            "OWNER/NAME@REVISION, such as facebook/dinov2-small."
        )
    return match[1], match[2]


def open_repository(variant: str) -> Repository:
    """Resolve the revision of OWNER/NAME[@REVISION] to a commit; from the cache if offline."""
    repository_id, revision = parse_variant(variant)
    snapshot_directory = download_file(repository_id, "config.json", revision).parent
    return Repository(repository_id, snapshot_directory.name)


def download_file(repository_id: str, name: str, revision: str | None) -> Path:
    """Return the cached file's path. A cached file of a commit requires no connection."""
    with convert_download_errors(f"{repository_id}@{revision}" if revision else repository_id):
        return Path(huggingface_hub.hf_hub_download(repository_id, name, revision=revision))


@contextmanager
def convert_download_errors(model_name: str) -> Iterator[None]:
    """Raise the Hub's errors as an `InputError` that names the model and `HF_HOME`."""
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"{model_name!r} is not a Hugging Face repository: {error}") from error
    except errors.HfHubHTTPError as error:
        cause = f"HTTP {error.response.status_code}"
        if error.response.status_code in (401, 403, 404):
            cause += "; check the name and revision, and `HF_TOKEN` if access is restricted"
        raise _build_missing_model_error(model_name, cause) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, URLError) as error:
        cause = "HF_HUB_OFFLINE is set" if constants.is_offline_mode() else "no connection"
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            cause = f"HTTP {error.__cause__.response.status_code}"
        raise _build_missing_model_error(model_name, cause) from error


def _build_missing_model_error(model_name: str, cause: str) -> InputError:
    return InputError(
        f"The model {model_name} is not in the cache under HF_HOME ({constants.HF_HUB_CACHE}) and "
        f"could not be downloaded ({cause}). For a machine with no network, run `cinevox "
        "download-weights` on another, and copy its HF_HOME."
    )


def _check_config(repository_id: str, config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        is_kernel = key.lstrip("_") in _IMPLEMENTATION_KEYS and value not in (
            _BUILT_IN_IMPLEMENTATIONS
        )
        is_wrapper = key == "model_type" and str(value).startswith("timm")
        if value and (key in _FORBIDDEN_KEYS or is_kernel or is_wrapper):
            raise InputError(
                f"config.json of {repository_id} sets `{key}`, which can load code or files from "
                "elsewhere and is not supported."
            )
        if isinstance(value, Mapping) and key not in ("id2label", "label2id"):
            _check_config(repository_id, value)
