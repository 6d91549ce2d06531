"""Reading model format 1, a tree of class names and fields. It executes no code."""

import json
from ast import literal_eval
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cinevox_science.alignment.common_space import CommonSpace
from cinevox_science.alignment.transforms import RegionRotation, Transform
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.basis import Reduction
from cinevox_science.analyses.model import FittedModel
from cinevox_science.encoding.hemodynamics import Hemodynamics
from cinevox_science.encoding.reduction import Basis, LayerStatistics
from cinevox_science.errors import InputError
from cinevox_science.features.origin import FeatureOrigin
from cinevox_science.geometry.space import Space
from cinevox_science.library.state import ModelState
from cinevox_science.library.videos import VideoIndex
from cinevox_science.sharing.records import ProvenanceRecord, SpaceRecord
from cinevox_science.sharing.redaction import describe_zero_baseline
from cinevox_science.timing.recordings import RecordingInfo
from cinevox_science.timing.runs import Event, Run, SharedClip

_CLASSES = (
    *(VideoIndex, FittedModel, Reduction, Basis, LayerStatistics),
    *(Hemodynamics, Space, RecordingInfo, Run, Event, SharedClip),
    *(Alignment, CommonSpace, Transform, RegionRotation),
)


def load_legacy_fields(path: Path) -> dict[str, Any]:
    """Return the arguments of `EncodingModel`."""
    constructors: dict[str, Callable[..., Any]] = {cls.__name__: cls for cls in _CLASSES}
    constructors |= {"dict": dict, "EncodingModel": dict, "ModelState": _build_state}

    def decode_value(value: Any) -> Any:
        match value:
            case list():
                return [*map(decode_value, value)]
            case {"class": "array", "content": key}:
                return file.get_tensor(key)
            case {"class": "tuple", "content": content}:
                return tuple(map(decode_value, content))
            case {"class": name, "content": content}:
                return constructors[name](**{k: decode_value(v) for k, v in content.items()})
        return value

    try:
        with safe_open(path, "numpy") as file:
            # Files that predate `ridge` used the plain method.
            return {"ridge": "plain", **decode_value(json.loads(file.metadata()["content"]))}
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a saved model, or is corrupt: {error}") from error


def _build_state(
    fitted: FittedModel, videos: VideoIndex, signatures: dict[str, str], labels: dict[str, str]
) -> ModelState:
    spaces = {}
    for label, signature in signatures.items():
        reductions = [fitted.reductions[name] for name in labels if labels[name] == label]
        layers = [layer for reduction in reductions for layer in reduction.basis.layers]
        origin, columns = signature.partition(", units ")[0], signature.partition(", columns ")[2]
        extractor = FeatureOrigin.parse_text(origin)
        spaces[label] = SpaceRecord(
            unit_counts={layer.name: layer.units for layer in layers},
            rate=reductions[0].rate,
            offset=reductions[0].offset,
            extractor=extractor,
            origin="" if extractor else origin,
            columns=literal_eval(columns or "()"),
            is_tabular=layers[0].max_norm is not None,
            has_zero_baseline=origin == describe_zero_baseline(sum(x.units for x in layers)),
        )
    return ModelState(fitted, videos, spaces, labels, ProvenanceRecord())
