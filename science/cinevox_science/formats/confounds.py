"""Tables of nuisance regressors, such as fMRIPrep's."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats import tables
from cinevox_science.formats.tables import Row, is_numeric_row, normalize_column_name, parse_number

# fMRIPrep's names since version 1.2, and before.
_MOTION_COLUMNS = ("trans_x trans_y trans_z rot_x rot_y rot_z", "x y z rotx roty rotz")
_OUTLIER_PATTERNS = ("motion_outlier*", "non_steady_state_outlier*", "nonsteadystateoutlier*")
_MIN_DEGREES_OF_FREEDOM = 10


def read_confounds(text: str, patterns: Sequence[str] | None) -> tuple[Array, list[str]]:
    """Return the selected columns, of shape (volume_count, confound_count), and their names.

    `patterns` are column names or glob patterns. None selects the motion and outlier columns, or
    all columns of a table without a header.
    """
    rows = list(tables.read_rows(tables.split_lines(text), "confounds table"))
    rows = [row for row in rows if any(row.cells)]
    first_index = next((index for index, row in enumerate(rows) if is_numeric_row(row.cells)), None)
    if first_index is None:
        raise InputError(f"None of the confounds table's {len(rows):,} rows contains numbers.")
    width = len(rows[first_index].cells)
    # Of titles, names and units, the names have the most distinct values.
    candidates = [row for row in rows[:first_index] if 2 * sum(map(bool, row.cells)) > width]
    header = max(candidates, key=lambda row: len(set(row.cells)), default=None)
    body = [row for row in rows[first_index:] if not header or row.cells != header.cells]
    while width > 2 and not any(body[-1].cells[1:]) and not is_numeric_row(body[-1].cells):
        body.pop()
    if header:
        names = [name.strip() for name in tables.uncomment_header(header.cells, width)]
        # R writes no header cell above its row names.
        names = [""] * (len(header.cells) == width - 1 and bool(body[0].cells[-1])) + names
        # A comment may be prose that has as many words as the table has columns.
        indices = _select_columns(names, patterns, ["*"] if header.is_comment else None)
    elif patterns:
        raise InputError(
            f"`confound_columns` is {patterns}, but the confounds table has no header."
        )
    else:
        indices = list(range(width - (not body[-1].cells[-1])))
        names = [f"column {index + 1}" for index in indices]
    expected_width = len(names) if len(names) > width + 1 else width
    if ragged_rows := [row for row in body if not len(row.cells) == width == expected_width]:
        raise tables.build_row_error(ragged_rows[0], expected_width, "confounds table")
    values = np.column_stack([_parse_column(body, index, names[index]) for index in indices])
    return values, [names[index] for index in indices]


def check_confounds(confounds: Array, volume_count: int) -> None:
    """Validate `confounds`, of shape (row_count, confound_count), against a run's length."""
    row_count, confound_count = confounds.shape
    if row_count != volume_count:
        raise InputError(
            f"The confounds table has {row_count:,} rows, but the run has {volume_count:,} volumes."
        )
    if confound_count > volume_count - _MIN_DEGREES_OF_FREEDOM:
        raise InputError(
            f"Regressing {confound_count} confounds out of {volume_count} volumes leaves fewer "
            f"than {_MIN_DEGREES_OF_FREEDOM} degrees of freedom. Select fewer `confound_columns`."
        )


def _select_columns(
    names: list[str], patterns: Sequence[str] | None, default: Sequence[str] | None
) -> list[int]:
    """Match `patterns`; if None, the motion and outlier columns or, if absent, `default`."""
    keys = [normalize_column_name(name) for name in names]

    def match_columns(pattern: str) -> list[int]:
        literal, glob = normalize_column_name(pattern), _normalize_pattern(pattern)
        if literal in keys:
            return [index for index, key in enumerate(keys) if key == literal]
        return [index for index, key in enumerate(keys) if key and fnmatchcase(key, glob)]

    listing = ", ".join(names[:12]) + (" …" if len(names) > 12 else "")
    if not patterns:
        motion_names = next(filter(set(keys).issuperset, map(str.split, _MOTION_COLUMNS)), None)
        outlier_patterns = filter(match_columns, _OUTLIER_PATTERNS)
        patterns = [*motion_names, *outlier_patterns] if motion_names else default
    if patterns is None:
        raise InputError(
            "The confounds table does not contain the six motion columns, trans_x to rot_z. Set "
            f"`confound_columns`; it has {listing}."
        )
    if unmatched := [pattern for pattern in patterns if not match_columns(pattern)]:
        raise InputError(f"The confounds table has no column {unmatched[0]!r}; it has {listing}.")
    return sorted({index for pattern in patterns for index in match_columns(pattern)})


def _normalize_pattern(pattern: str) -> str:
    """Apply `normalize_column_name` outside brackets, where a hyphen is not a range.

    `[^…]` becomes fnmatch's negation, `[!…]`.
    """
    return "".join(
        part.lower().replace("[^", "[!") if index % 2 else normalize_column_name(part)
        for index, part in enumerate(re.split(r"(\[[^\]]+\])", pattern))
    )


def _parse_column(rows: Sequence[Row], column_index: int, name: str) -> Array:
    cells = [row.cells[column_index] if column_index < len(row.cells) else "" for row in rows]
    values = np.array([parse_number(cell) for cell in cells], float)
    # A temporal derivative has no first value.
    if len(values) > 1 and np.isnan(values[0]) and parse_number(cells[0]) is not None:
        values[0] = np.nan_to_num(values[1:]).mean()
    if invalid_indices := np.flatnonzero(~np.isfinite(values)).tolist():
        raise InputError(
            f"Line {rows[invalid_indices[0]].line_number} of the confounds table has "
            f"{cells[invalid_indices[0]]!r:.40} for {name}; expected a finite number."
        )
    return values
