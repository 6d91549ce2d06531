"""Region names by label, from JSON, XML, a Workbench label list, a table or a plain list.

The labels that occur in the atlas resolve two ambiguities: whether a list starts at label
0 or 1, and which integer column contains the labels.
"""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from xml.etree import ElementTree

from cinevox_science.errors import InputError
from cinevox_science.formats import label_columns
from cinevox_science.formats.label_columns import LabelColumns, parse_label
from cinevox_science.formats.tables import split_lines
from cinevox_science.geometry.region_names import is_label_zero_name

_WORKBENCH_COLOR_LINE = re.compile(r"(-?\d{1,15})(\s+[\d.]+){4}")
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_RESERVED_BACKGROUND_NAME = re.compile(r"|background(\+.*)?|\?\?\?", re.IGNORECASE)
_FORMAT_HINT = 'Send a JSON object such as {"1": "V1"}, or a table of `index` and `name` columns.'

type Entries = list[tuple[int, str]]
"""(label, name) pairs in file order. A label may be repeated."""


def read_label_table(text: str, labels: Collection[int]) -> dict[int, str]:
    """Parse `names` for an atlas whose distinct values are `labels`.

    Raises InputError unless each positive label has exactly one name.
    """
    text = text.strip("\ufeff\r\n ")
    if text.startswith(("{", "[")):
        entries = _parse_json(text, labels)
    elif re.match(r"<(\?xml|!--|atlas\b)", text):
        entries = _parse_xml(text)
    else:
        entries = _parse_text(text, labels)
    used_labels = {*labels, 0}
    names = index_entries([entry for entry in entries if entry[0] in used_labels], "`names`")
    if missing := [label for label in labels if label > 0 and names.get(label, "") in ("", "n/a")]:
        raise InputError(
            f"`names` has no name for the label {min(missing)} ({len(missing)} total)."
        )
    if not is_label_zero_name(names.get(0, "")):
        raise InputError(
            f"`names` assigns label 0 the name {names[0]!r:.60}, but label 0 is the background. "
            "If the table or the atlas numbers regions from 0, add 1 to its labels; otherwise "
            "name label 0 'Background'."
        )
    return names


def index_entries(entries: Iterable[tuple[int, str]], source: str) -> dict[int, str]:
    """Build {label: name}, rejecting a repeated label. `source` names the table in errors."""
    names: dict[int, str] = {}
    for label, name in entries:
        if label in names:
            raise InputError(
                f"{source} has label {label} twice: {names[label]!r:.60}, {name!r:.60}."
            )
        if _INVALID_CHARACTER.search(name):
            raise InputError(f"{source} has a NUL or a lone surrogate in the name {name!a:.60}.")
        names[label] = name
    return names


class _JsonObject(list[tuple[str, Any]]):
    """An object's members as pairs, because `dict` would drop a repeated key."""


def _parse_json(text: str, labels: Collection[int]) -> Entries:
    try:
        document = json.loads(text, object_pairs_hook=_JsonObject)
    except (ValueError, RecursionError) as error:
        raise InputError(f"`names` is not valid JSON: {error}.") from error
    if not isinstance(document, _JsonObject):
        if document and all(isinstance(record, _JsonObject) for record in document):
            return _parse_records([dict(record) for record in document], labels)
        return _assign_labels([_require_string(name) for name in document], labels)
    if document and all(isinstance(column, _JsonObject) for _, column in document):
        # pandas' default orientation: {column: {row: value}}.
        records: dict[str, dict[str, Any]] = {}
        for header, column in document:
            for row_key, value in column:
                records.setdefault(row_key, {"": row_key})[header] = value
        return _parse_records(list(records.values()), labels) if records else []
    if all(type(label) is int and parse_label(name) is None for name, label in document):
        return [(label, name) for name, label in document]
    return [(_require_label(key, "the key"), _require_string(name)) for key, name in document]


def _parse_records(records: Sequence[dict[str, Any]], labels: Collection[int]) -> Entries:
    header = list(records[0])
    rows = [
        [str(value) if isinstance(value, str | int | float) else "" for value in values]
        for values in (map(record.get, header) for record in records)
    ]
    return _select_entries(LabelColumns(header, rows), labels)


def _require_label(text: str, description: str) -> int:
    if (label := parse_label(text)) is None:
        raise InputError(f"`names` has {description} {text!r:.60}; expected an integer label.")
    return label


def _require_string(name: object) -> str:
    if not isinstance(name, str):
        value = "a nested value" if isinstance(name, list) else json.dumps(name)[:60]
        raise InputError(f"`names` contains {value} as a name; expected a string, not a number.")
    return name


def _parse_xml(text: str) -> Entries:
    """Parse FSL's `<label index=…>` or AAL's `<label><index>…<name>…` elements."""
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"`names` is not valid XML: {error}.") from error
    atlas_type = root.findtext("header/type", "").strip()
    # In a probabilistic or statistic atlas, `index` is a volume of the 4-D image, and the 3-D
    # summary image stores index + 1. Some of FSL's files spell the type "Probabalistic".
    offsets = {"label": 0, "probabilistic": 1, "probabalistic": 1, "statistic": 1}
    entries = []
    for element in root.iter("label"):
        label = _require_label(element.get("index", element.findtext("index", "")), "the index")
        offset = offsets.get(atlas_type.lower()) if "index" in element.attrib else 0
        if offset is None:
            raise InputError(
                f"`names` has the FSL atlas <type> {atlas_type!r:.60}; expected Label, "
                "Probabilistic or Statistic, which determines whether indices start at 0."
            )
        entries.append((label + offset, element.findtext("name", element.text or "").strip()))
    return entries


def _parse_text(text: str, labels: Collection[int]) -> Entries:
    if text.startswith("%!VEST"):
        raise InputError(f"`names` is an FSLView color map, which has no names. {_FORMAT_HINT}")
    lines = [line for line in split_lines(text) if line.strip(' \t,;"')]
    content = [line.strip() for line in lines if not label_columns.is_comment(line)]
    if not content:
        return _assign_labels([], labels)
    colors = [_WORKBENCH_COLOR_LINE.fullmatch(line) for line in content]
    if len(content) % 2 == 0 and all(colors[1::2]) and not any(colors[::2]):
        pairs = zip(colors[1::2], content[::2], strict=True)
        return [(int(color[1]), name) for color, name in pairs if color]
    if table := label_columns.split_columns(lines, labels):
        return _select_entries(table, labels)
    if all(line.endswith((",", ";")) for line in content):
        content = [line.rstrip(",;") for line in content]
    names = [_remove_quotes(line) for line in content]
    # pandas writes "0" as the header of an unnamed column.
    if names[0] == "0" or (label_columns.is_name_header(names[0]) and len(names) != max(labels)):
        del names[0]
    _reject_numeric_names(names)
    return _assign_labels(names, labels)


def _remove_quotes(line: str) -> str:
    return line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', line) else line


def _reject_numeric_names(names: Sequence[str]) -> None:
    """A few numeric names are valid: Glasser's atlas has areas 1, 2, 4 and 44."""
    numbers = [name for name in names if re.fullmatch(r"[-+\d.,;\s]+", name)]
    if 2 * len(numbers) > len(names):
        raise InputError(
            f"`names` has numbers as names, such as {numbers[0]!r:.60}. {_FORMAT_HINT}"
        )


def _select_entries(table: LabelColumns, labels: Collection[int]) -> Entries:
    """Pair the name column with the label column that contains each positive label once."""
    name_index = table.find_name_column()
    names = table.get_names(name_index)
    _reject_numeric_names(names)
    positive_labels = {label for label in labels if label > 0}
    candidates: dict[int, Entries] = {}
    index_by_assignment: dict[frozenset[tuple[int, str]], int] = {}
    for index in table.find_label_columns(name_index):
        pairs = zip(map(parse_label, table.get_column(index)), names, strict=True)
        candidates[index] = [(label, name) for label, name in pairs if label is not None]
        assignment = [entry for entry in candidates[index] if entry[0] in positive_labels]
        if len(assignment) == len(dict(assignment)) == len(positive_labels):
            index_by_assignment.setdefault(frozenset(assignment), index)
    if len(matching_indices := list(index_by_assignment.values())) > 1:
        raise InputError(
            f"Columns {matching_indices[0] + 1} and {matching_indices[1] + 1} of `names` both "
            f"match the atlas's labels, but assign different names. {_FORMAT_HINT}"
        )
    if matching_indices:
        return candidates[matching_indices[0]]
    if all(map(table.is_row_index, candidates)):
        return _assign_labels(names, labels)
    # The caller reports the label that is missing or repeated in the closest column.
    return min(candidates.values(), key=lambda entries: len(positive_labels - {*dict(entries)}))


def _assign_labels(names: Sequence[str], labels: Collection[int]) -> Entries:
    """Assign labels to names that have none. The count must match the atlas exactly."""
    positive_labels = sorted(label for label in labels if label > 0)
    max_label = max(positive_labels, default=0)
    has_background = bool(names) and is_label_zero_name(names[0])
    if has_background and len(names) == max_label + 1:
        return list(enumerate(names))
    if len(names) == max_label:
        # "Background" in an atlas that contains 0 indicates a list from 0 that is one name short.
        if not (names and 0 in labels and _RESERVED_BACKGROUND_NAME.fullmatch(names[0])):
            return list(enumerate(names, 1))
    elif has_background and len(names) == len(positive_labels) + 1:
        # nilearn lists the names of non-consecutive labels, such as AAL's, in ascending order.
        return list(zip([0, *positive_labels], names, strict=True))
    example = f", starting with {names[0]!r:.60}" if names else ""
    raise InputError(
        f"`names` lists {len(names):,} names{example}, but the atlas has {len(positive_labels):,} "
        f"labels up to {max_label}. A list requires one name for each label from 1 to {max_label}, "
        f"after an optional 'Background' for label 0. {_FORMAT_HINT}"
    )
