"""Formats a result's summary and regions for the web page and the report."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from cinevox_science.figures.labels import LABELS
from cinevox_services.schemas.base import Json

type KeyPath = tuple[str, ...]

# Long or internal summary keys. The provenance has their values.
_HIDDEN_KEYS = (
    *("contrasts", "runs", "frame_sizes", "cost", "row_offset", "variant", "bands", "videos"),
    *("hrf_peak_scores", "frame_size", "description", "channel_counts", "keeps_aspect_ratio"),
    *("crop_fraction", "download_bytes", "retains_all_components", "video"),
)
# These treat voxels as independent samples, so a reader would mistake them for tests.
_DESCRIPTIVE_P_KEYS = ("p_voxels", "p_voxels_won")
# The nested keys of these are statistics. Other nested keys are names of layers, spaces, subjects.
_STATISTICS_KEYS = ("level", "trw", "ple", "timescale", "overall")
_ROW_NAME_KEYS = ("region", "name", "a", "b")
_NO_TEST_NOTE = (
    "These values are descriptive, and have no test: voxels are not independent samples. A test "
    "requires several subjects or, for a comparison, several test videos."
)


class Table(BaseModel):
    """`columns` are the display names of `keys`. `note` qualifies the whole table."""

    title: str
    keys: list[str]
    columns: list[str]
    rows: list[list[str]]
    note: str | None = None

    @property
    def text_indices(self) -> list[int]:
        """The columns that contain names, which can be long."""
        text_keys = (*_ROW_NAME_KEYS, "winning_space")
        return [index for index, key in enumerate(self.keys) if key in text_keys]

    def split_columns(self, max_column_count: int) -> list[Table]:
        """Return tables of near-equal width, each of which repeats the columns that name a row."""
        name_indices = [index for index, key in enumerate(self.keys) if key in _ROW_NAME_KEYS]
        value_indices = [index for index in range(len(self.keys)) if index not in name_indices]
        part_count = max(1, -(-len(value_indices) // (max_column_count - len(name_indices))))
        width, parts = -(-len(value_indices) // part_count), []
        for part_index in range(part_count):
            indices = name_indices + value_indices[part_index * width : (part_index + 1) * width]
            parts.append(
                Table(
                    title=self.title + ", continued" * (part_index > 0),
                    keys=[self.keys[index] for index in indices],
                    columns=[self.columns[index] for index in indices],
                    rows=[[row[index] for index in indices] for row in self.rows],
                    note=self.note if part_index == part_count - 1 else None,
                )
            )
        return parts


def _flatten_dict(fields: Json, prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_dict(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def flatten_dict(fields: Json) -> Iterator[tuple[str, Any]]:
    """Yield the values of nested `fields`, with their keys joined by dots."""
    return ((".".join(path), value) for path, value in _flatten_dict(fields))


def format_label(key: str, *nested_keys: str) -> str:
    """Return the display name of a key. One that `LABELS` lacks is written as words."""
    label = LABELS.get(key) or key.replace("_", " ").capitalize()
    names = map(format_label, nested_keys) if key in _STATISTICS_KEYS else nested_keys
    return ": ".join([label, *names])


def format_value(value: Any) -> str:
    match value:
        case None:
            return "–"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        case list():
            return ", ".join(map(format_value, value))
    return str(value)


def format_percent(fraction: float, digit_count: int = 10) -> str:
    """Write `fraction` with `digit_count` significant digits, or with more where it would
    otherwise round to 100%."""
    while (text := f"{100 * fraction:.{digit_count}g}") == "100" and fraction < 1:
        digit_count += 1
    return f"{text}%"


def join_words(words: Iterable[str], conjunction: str = "and") -> str:
    *first_words, last_word = words
    return f"{', '.join(first_words)} {conjunction} {last_word}" if first_words else last_word


def shorten_labels(labels: Iterable[str]) -> dict[str, str]:
    """Map each of several models' labels to one without the options that all of them list."""
    parts = {label: re.split(r", (?![^(]*\))", label) for label in labels}
    option_sets = [set(options) for _, *options in parts.values()]
    common_options = set.intersection(*option_sets) if len(parts) > 1 else set()
    return {
        label: ", ".join([network, *(option for option in options if option not in common_options)])
        for label, (network, *options) in parts.items()
    }


def format_summary(summary: Json) -> tuple[dict[str, str], dict[str, str]]:
    """Return the values as text, and their display names, both by dotted key."""
    entries = _flatten_dict({key: summary[key] for key in summary if key not in _HIDDEN_KEYS})
    values = {path: value for path, value in entries if value not in (None, [])}
    return (
        {".".join(path): format_value(value) for path, value in values.items()},
        {".".join(path): format_label(*path) for path in values},
    )


def build_tables(regions: list[Json], summary: Json) -> list[Table]:
    """Return the region table and the contrasts, separately for each map if there are several."""
    tables = []
    for title, records in (("Regions", regions), ("Contrasts", summary.get("contrasts") or [])):
        for name in dict.fromkeys(record.get("map") for record in records):
            selected = [record for record in records if record.get("map") == name]
            tables.append(
                _build_table(f"{title}: {format_label(name)}" if name else title, selected)
            )
    return tables


def _build_table(title: str, records: Sequence[Json]) -> Table:
    rows = [dict(_flatten_dict(record)) for record in records]
    excluded_keys = ("group", "map", *_DESCRIPTIVE_P_KEYS)
    all_paths = dict.fromkeys(path for row in rows for path in row if row[path] is not None)
    paths = [path for path in all_paths if path[0] not in excluded_keys]
    # A comparison stores its effect after the statistics that describe it.
    paths.sort(key=lambda path: path[0] not in (*_ROW_NAME_KEYS, "voxels", "delta_z"))
    lacks_test = ("p_voxels",) in rows[0] and ("p",) not in paths
    return Table(
        title=title,
        keys=[".".join(path) for path in paths],
        columns=[format_label(*path) for path in paths],
        rows=[[format_value(row.get(path)) for path in paths] for row in rows],
        note=_NO_TEST_NOTE if lacks_test else None,
    )
