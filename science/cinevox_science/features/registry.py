"""Feature spaces by name: the built-in ones, and those of other packages' entry points.

A feature space's module, and with it torch, is imported only when the space is loaded.
"""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from cinevox_science.errors import InputError
from cinevox_science.features.extractor import Extractor, ExtractorOptions, FeatureSpace
from cinevox_science.features.policy import RepositoryPolicy
from cinevox_science.features.spec import C3D, PROCESS_MEMORY, VGG16, FeatureSpec
from cinevox_science.features.transformers import hub

_GROUP = "cinevox.feature_spaces"
_BUILT_IN_MODULES = {
    "vgg16": "networks.vgg16",
    "timm": "networks.timm",
    "process-memory": "gate_space",
    "c3d": "networks.c3d",
    "vgg16-memory": "networks.fixed_memory",
    "hf": "transformers.space",
    "transcript": "transformers.transcript",
    "motion-energy": "motion_energy",
    "audio-spectrum": "audio_spectrum",
}
_VARIANT_PLACEHOLDERS = {"timm": ":NAME"} | dict.fromkeys(hub.ARCHITECTURES, ":OWNER/NAME")
_TRAINED_ARCHITECTURES = (PROCESS_MEMORY.architecture, C3D.architecture)


def is_registered(name: str) -> bool:
    """Whether the architecture of `name`, `architecture` or `architecture:variant`, exists."""
    return name.partition(":")[0].replace("_", "-") in _find_entry_points()


def list_network_names() -> list[str]:
    """Return the networks that need no weights from the user, with placeholders for variants."""
    names = (name for name in _find_entry_points() if name not in _TRAINED_ARCHITECTURES)
    return sorted(name + _VARIANT_PLACEHOLDERS.get(name, "") for name in names)


def load_feature_space(architecture: str) -> FeatureSpace:
    entry_point = _find_entry_points().get(architecture.replace("_", "-"))
    if entry_point is None:
        names = ", ".join(_find_entry_points())
        raise InputError(f"There is no architecture {architecture!r}; expected one of {names}.")
    feature_space: FeatureSpace = entry_point.load()
    return feature_space


def load_extractor(architecture: str, options: ExtractorOptions) -> Extractor:
    extractor = load_feature_space(architecture).load_extractor(options)
    # Point samples that were timed as means would be half a row late.
    if extractor.sampling != options.sampling:
        raise InputError(
            f"The extractor of {architecture!r} does not implement sampling={options.sampling!r}; "
            f"request sampling={extractor.sampling!r}."
        )
    return extractor


def pin_revision(name: str) -> str:
    """Return `name` with its repository's commit, as in `hf:OWNER/NAME@COMMIT`, if it has one."""
    architecture, _, variant = name.partition(":")
    if architecture not in hub.ARCHITECTURES:
        return name
    return f"{architecture}:{hub.open_repository(variant).variant}"


def get_built_in_spec(name: str) -> FeatureSpec:
    """Return the specification of a network that requires no weights from the user."""
    if not is_registered(name):
        names = ", ".join(list_network_names())
        raise InputError(f"There is no network with the id {name!r}; expected one of {names}.")
    name = pin_revision(name)
    architecture, _, variant = name.partition(":")
    feature_space = load_feature_space(architecture)
    if feature_space.convert_weights:
        raise InputError(
            f"There is no network with the id {name!r}: Cinevox has no weights for it, and will "
            "not use random ones. Train one at /networks/train, import one at /networks, or pass "
            "`weights` to `extract_features`."
        )
    spec = feature_space.get_spec(variant)
    if (spec.architecture, spec.variant) != (architecture, variant):
        raise InputError(f"There is no network with the id {name!r}; expected {spec.name!r}.")
    return spec


def download_weights(name: str, policy: RepositoryPolicy) -> str:
    """Cache all files of the network `name` by loading it, and return its pinned name."""
    policy.check_name(name)
    spec = VGG16 if name == PROCESS_MEMORY.architecture else get_built_in_spec(name)
    policy.check_spec(spec)
    options = ExtractorOptions(
        spec.variant,
        frame_size=spec.frame_size,
        layers=tuple(spec.resolve_layers(None)),
        pooling=spec.resolve_pooling(None),
        sampling=spec.resolve_sampling("mean"),
    )
    load_extractor(spec.architecture, options)
    return spec.name


def import_weights(
    architecture: str, path: Path, options: Mapping[str, Any], output_path: Path
) -> tuple[FeatureSpec, list[str]]:
    """Validate a user's weights, write them to `output_path`, and return the spec and notes."""
    feature_space = load_feature_space(architecture)
    if not feature_space.convert_weights:
        raise InputError(
            f"Weights cannot be imported for {architecture!r}; try process-memory or c3d."
        )
    weights, notes = feature_space.convert_weights(path, options)
    output_path.write_bytes(weights)
    return feature_space.get_spec(""), notes


@cache
def _find_entry_points() -> dict[str, EntryPoint]:
    """Built-in names take precedence. Hyphens and underscores are equivalent."""
    built_ins = (
        EntryPoint(name, f"{__package__}.{module}:FEATURE_SPACE", _GROUP)
        for name, module in _BUILT_IN_MODULES.items()
    )
    return {e.name.replace("_", "-"): e for e in (*entry_points(group=_GROUP), *built_ins)}
