"""Text for the stored parameters of a result: a model's options, and what differs between results.

Parameters are read as JSON, so that this also describes kinds that extensions add.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy.orm import Session

from cinevox_services.db.database import is_valid_id
from cinevox_services.db.models import Atlas, NamedUpload, Recording, Result, Video
from cinevox_services.schemas.analyses.model import ModelRequest
from cinevox_services.schemas.base import Json, Naming, PreviousDefault
from cinevox_services.schemas.options import NetworkOptions

_MAX_LISTED_COUNT = 2
_MAX_DIFFERENCE_COUNT = 3
_FLAG_LABELS = {
    "per_layer": "layer by layer",
    "smoothing": "smoothed",
    "pool": "pooled",
    "alignment": "aligned",
}
_ID_KEYS = {"recordings", "pool", "results", "a", "b", "atlas", "stimuli", "subjects", "test"}
_ID_KEYS |= {"model", "evaluation", "comparison", "alignment", "base", "video", "network"}
_FIT_KEYS = [
    key
    for key in ModelRequest.model_fields
    if key not in (*NetworkOptions.model_fields, "recordings", "features")
]


def get_parameters(result: Result) -> Json:
    return dict((result.provenance or {}).get("parameters") or {})


def list_spaces(parameters: Json) -> list[Json]:
    """Return the options of each feature space of a model, in order of label."""
    spaces = parameters.get("features") or {"": parameters}
    return [space for _, space in sorted(spaces.items()) if space.get("network")]


def get_network_title(session: Session, space: Json) -> str:
    network = session.get(Result, space["network"])
    return network.title if network else str(space["network"])


def format_model_label(session: Session, parameters: Json) -> str:
    """Return a model's networks, and each option that differs from its default."""
    spaces = list_spaces(parameters)
    networks = [format_space_label(session, space, len(spaces) > 1) for space in spaces]
    options = []
    for key in _FIT_KEYS:
        value = _get_option(parameters, key)
        if value != ModelRequest.model_fields[key].default:
            options.append(_FLAG_LABELS.get(key) or _format_option(key, value))
    if parameters.get("delays"):
        options.remove("hemodynamics delays")
    return ", ".join([" + ".join(networks), *options])


def format_space_label(session: Session, space: Json, is_joint: bool = False) -> str:
    """Return a feature space's network, and each option that differs from that network's default.
    If `is_joint`, the options are in parentheses."""
    network = session.get(Result, space["network"])
    spec = network.summary if network else {}
    has_sampling = spec.get("frame_size") and not spec.get("row_offset")
    defaults = {
        "frame_size": spec.get("frame_size"),
        "layers": list(spec.get("default_layers") or spec.get("layers") or ()),
        "pooling": next(iter(spec.get("poolings") or ()), None),
        "sampling": "mean" if has_sampling else "point",
        "precision": "fast",
    }
    values = {key: _get_option(space, key) for key in defaults if network}
    options = ", ".join(
        _format_option(key, value)
        for key, value in values.items()
        if value not in (defaults[key], None)
    )
    title = get_network_title(session, space)
    if not options:
        return title
    return f"{title} ({options})" if is_joint else f"{title}, {options}"


def describe_differences(session: Session, results: Sequence[Result]) -> list[str]:
    """Return a distinct text for each of `results`, from the parameters in which they differ.

    Results whose parameters read the same are numbered, in the order of `results`.
    """
    parameters = [get_parameters(result) for result in results]
    descriptions: list[tuple[str, ...]] = [()] * len(results)
    for key in dict.fromkeys(key for fields in parameters for key in fields):
        if len(set(descriptions)) == len(results) or len(descriptions[0]) == _MAX_DIFFERENCE_COUNT:
            break
        values = [_get_option(fields, key) for fields in parameters]
        if all(value == values[0] for value in values):
            continue
        texts = _format_values(session, key, values)
        extended = [(*parts, text) for parts, text in zip(descriptions, texts, strict=True)]
        if len(set(extended)) > len(set(descriptions)):
            descriptions = extended
    return [
        ", ".join(parts)
        if descriptions.count(parts) == 1
        else ", ".join([*parts, f"no. {descriptions[: index + 1].count(parts)}"])
        for index, parts in enumerate(descriptions)
    ]


def join_names(names: Iterable[str], separator: str = ", ") -> str:
    """Join the first few distinct `names`, and count the others."""
    distinct_names = list(dict.fromkeys(names))
    return _join_first(distinct_names[:_MAX_LISTED_COUNT], len(distinct_names), separator)


def _join_first(names: Sequence[str], total_count: int, separator: str = ", ") -> str:
    remaining_count = total_count - len(names)
    return separator.join(names) + (f" and {remaining_count} more" if remaining_count else "")


def _get_option(parameters: Json, key: str) -> Any:
    """A model's stored parameters exclude the fields that have their `PreviousDefault`."""
    field = ModelRequest.model_fields.get(key)
    if key in parameters or field is None:
        return parameters.get(key)
    previous = field.exclude_if
    return previous.value if isinstance(previous, PreviousDefault) else field.default


def _format_option(key: str, value: Any) -> str:
    words = key.replace("_", " ").replace("hrf", "HRF")
    if value is None or isinstance(value, bool):
        return words if value else f"no {words}"
    return f"{words} {'/'.join(map(_format_scalar, value if isinstance(value, list) else [value]))}"


def _format_scalar(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_values(session: Session, key: str, values: Sequence[Any]) -> list[str]:
    """Describe each value of the parameter `key` by the elements that not all `values` have."""
    element_lists = [_flatten_value(value) for value in values]
    common_elements = set.intersection(*map(set, element_lists))
    texts = []
    for value, elements in zip(values, element_lists, strict=True):
        if not value or value is True:
            texts.append(_format_option(key, value if value == 0 else value or None))
            continue
        distinct = [element for element in elements if element not in common_elements] or elements
        listed = distinct[:_MAX_LISTED_COUNT]
        names = [_format_element(session, key, *element) for element in listed]
        text = _join_first(list(dict.fromkeys(names)), len(distinct) - len(names) + len({*names}))
        is_self_describing = key in ("recordings", "results", "model", "evaluation")
        texts.append(text if is_self_describing else _format_option(key, text))
    return texts


def _flatten_value(value: Any, prefix: str = "") -> list[tuple[str, str, str]]:
    """Return (prefix, text, suffix) for each scalar or span in `value`."""
    if isinstance(value, list):
        return [element for child in value for element in _flatten_value(child, prefix)]
    if not isinstance(value, dict):
        return [(prefix, _format_scalar(value), "")]
    if "recording" in value:
        start, stop = value.get("start") or 0, value.get("stop")
        span = f" {start:g}–{stop:g} s" if stop else f" from {start:g} s" if start else ""
        return [(prefix, str(value["recording"]), span)]
    return [
        element
        for key, child in value.items()
        for element in _flatten_value(child, f"{prefix}{key.replace('_', ' ')} ")
    ]


def _format_element(session: Session, key: str, prefix: str, text: str, suffix: str) -> str:
    """An id is replaced by its upload's name, or by what distinguishes its result."""
    for table in (Recording, Result, Video, Atlas) if key in _ID_KEYS and is_valid_id(text) else ():
        match session.get(table, text):
            case Result() as result:
                qualifier = result.naming and Naming.parse_stored(result.naming).qualifier
                return f"{prefix}{qualifier if qualifier and key != 'base' else result.title}"
            case NamedUpload() as upload:
                return f"{prefix}{upload.display_name}{suffix}"
    return f"{prefix}{text}{suffix}"
