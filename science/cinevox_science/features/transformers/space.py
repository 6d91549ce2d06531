"""`hf:REPOSITORY`: an image, video or speech model, according to its configuration.

Each kind has a module with the functions `get_spec(repository)`, `load_extractor(repository,
options)` and, if it reads frames, `get_frame_request(repository, options)`.
"""

from importlib import import_module
from typing import Any

from cinevox_science.errors import InputError
from cinevox_science.features.extractor import ExtractorOptions, FeatureSpace
from cinevox_science.features.transformers.hub import Repository, open_repository
from cinevox_science.formats.frame_format import FrameRequest

_VIDEO_KEYS = {"num_frames", "frames_per_clip", "tubelet_size"}


def get_model_kind(repository: Repository) -> str:
    config, preprocessor = repository.config, repository.read_json("preprocessor_config.json")
    if _VIDEO_KEYS & {*config, *(config.get("vision_config") or ())}:
        return "video"
    if "sampling_rate" in preprocessor:
        return "speech"
    if preprocessor or "processor_config.json" in repository.file_sizes:
        return "image"
    raise InputError(
        f"{repository.id} (model_type={config.get('model_type')!r}) has no preprocessor_config.json"
        f" of an image, video or speech model. For a language model use transcript:{repository.id}."
    )


def _dispatch(function_name: str, variant: str, *arguments: Any) -> Any:
    repository = open_repository(variant)
    module = import_module(f"{__package__}.{get_model_kind(repository)}")
    return getattr(module, function_name)(repository, *arguments)


def _get_frame_request(options: ExtractorOptions) -> FrameRequest | None:
    if get_model_kind(open_repository(options.variant)) == "speech":
        return None
    request: FrameRequest = _dispatch("get_frame_request", options.variant, options)
    return request


FEATURE_SPACE = FeatureSpace(
    lambda variant: _dispatch("get_spec", variant),
    lambda options: _dispatch("load_extractor", options.variant, options),
    get_frame_request=_get_frame_request,
)
