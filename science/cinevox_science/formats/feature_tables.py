"""Features as CSV or TSV: one row per sample, or timed annotations with `onset` and `duration`."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode
from unicodedata import normalize

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats import tables
from cinevox_science.formats.brain_files import convert_parser_errors, open_stream
from cinevox_science.formats.table_layout import INDEX_HEADER, is_evenly_increasing
from cinevox_science.formats.tables import Row, is_missing_value, parse_number

TABLE_NAME = "feature table"
_MAX_CHARACTER_COUNT = 10**8
_MIN_UNNAMED_TIME_COUNT = 10
_SECONDS_SUFFIX = r"([ _]*[(\[]?(s|secs?|seconds)[)\]]?)?"
_ONSET_HEADER, _DURATION_HEADER, _TIME_HEADER = (
    re.compile(name + _SECONDS_SUFFIX, re.IGNORECASE)
    for name in ("onset", "duration", "(time|timestamp|t|second|sec|onset)")
)
_COUNTER_HEADER = re.compile(r"(frame|volume|vol|tr|scan|sample|time)([\W_].*)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")
_THREE_DIGITS = re.compile(r"-?\d{3}")
_BOOLEANS = {"true": 1.0, "false": 0.0}


@dataclass
class FeatureTable:
    """`names` has one name per column, or is empty. All `rows` have the same cell count."""

    names: list[str]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    _separators: set[str] = field(default_factory=set, init=False)

    @property
    def width(self) -> int:
        return len(self.rows[0].cells) if self.rows else len(self.names)

    @property
    def timing_indices(self) -> list[int]:
        """The indices of the `onset` and `duration` columns; empty unless both exist."""
        return _find_timing_columns(self.names)

    def get_cells(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]

    def parse_column(self, index: int, remedy: str = "") -> Array:
        """Return the finite float64 values of a column. `remedy` ends the error for other cells."""
        cells = self.get_cells(index)
        values = np.array(list(map(_parse_cell, cells)), float)
        name = repr(self.names[index]) if self.names else index + 1
        if (invalid_rows := np.flatnonzero(~(np.abs(values) <= np.finfo("f4").max))).size:
            line_number, cell = self.rows[invalid_rows[0]].line_number, cells[invalid_rows[0]]
            content = f"a missing value (NaN), {cell!r}" if is_missing_value(cell) else repr(cell)
            raise InputError(
                f"Line {line_number}, column {name} of the {TABLE_NAME} has {content:.60}; "
                f"expected a finite number.{remedy}"
            )
        # A separator is decimal, unless it may group the digits of integers, or both kinds occur.
        separated = [cell for cell in cells if "," in cell or "." in cell]
        self._separators.update(mark for mark in ",." if any(mark in cell for cell in separated))
        has_integers = any(map(_THREE_DIGITS.fullmatch, cells))
        has_integers |= len(separated) < len(cells) and any("," in cell for cell in separated)
        is_grouped = has_integers and all(map(_THOUSANDS.fullmatch, separated))
        if separated and (is_grouped or len(self._separators) > 1):
            raise InputError(
                f"Column {name} of the {TABLE_NAME} has {separated[0]!r:.40}, whose comma or point "
                "may separate thousands. Save it with decimal points and no thousands separators."
            )
        return values

    def is_text_column(self, index: int) -> bool:
        """Whether most of a column's values are text. A few are typing errors among numbers."""
        cells = [cell for cell in self.get_cells(index) if not is_missing_value(cell)]
        return not cells or 2 * sum(
            not re.match(r"[-+−(]?\W?\d", cell) and _is_text(cell) for cell in cells
        ) > len(cells)

    def find_time_columns(self) -> tuple[list[int], Array | None]:
        """Return the indices of the columns of times and row numbers, and the times in seconds."""
        indices, times = [], None
        for index, name in enumerate(self.names or [""]):
            is_time = bool(_TIME_HEADER.fullmatch(name))
            is_index = bool(self.names and index == 0 and INDEX_HEADER.fullmatch(name.lower()))
            is_candidate = _COUNTER_HEADER.fullmatch(name) or not (
                self.names or len(self.rows) < _MIN_UNNAMED_TIME_COUNT
            )
            if is_index:
                indices.append(index)
            if self.width < 2 or len(self.rows) < 3 or self.timing_indices:
                continue
            values = np.array(list(map(_parse_cell, self.get_cells(index))), float)
            if is_time and not is_evenly_increasing(values := self.parse_column(index)):
                steps = np.diff(values)
                row_index = int(np.abs(steps - np.median(steps)).argmax())
                raise InputError(
                    f"Column {name!r} of the {TABLE_NAME} steps from {values[row_index]:g} to "
                    f"{values[row_index + 1]:g} at line {self.rows[row_index + 1].line_number}; "
                    "expected equal steps. Annotations require `onset` and `duration` columns."
                )
            if is_time or (is_candidate and is_evenly_increasing(values)):
                indices.append(index)
                times = values if is_time else times
        return indices, times


def read_feature_rows(path: Path) -> list[Row]:
    """Tokenize a table, gzipped or not. Cells are stripped."""
    with (
        convert_parser_errors(TABLE_NAME),
        io.TextIOWrapper(open_stream(path), "utf-8-sig", errors="replace") as stream,
    ):
        text = stream.read(_MAX_CHARACTER_COUNT + 1)
    if len(text) > _MAX_CHARACTER_COUNT:
        raise InputError(
            f"The {TABLE_NAME} has more than {_MAX_CHARACTER_COUNT:,} characters. Save it as .npy."
        )
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise InputError("The feature file is not .npy, .npz, HDF5, MAT or UTF-8 text.")
    rows = tables.read_rows(tables.split_lines(normalize("NFC", text)), TABLE_NAME)
    return [row._replace(cells=[cell.strip() for cell in row.cells]) for row in rows]


def transpose_table(table: FeatureTable) -> FeatureTable:
    """A first column of text becomes the header. A header of sample numbers is discarded."""
    columns = [list(cells) for cells in zip(*(row.cells for row in table.rows), strict=True)]
    if table.is_text_column(0):
        return FeatureTable(columns[0], [Row(n, cells) for n, cells in enumerate(columns[1:], 1)])
    has_index = bool(table.names and INDEX_HEADER.fullmatch(table.names[0].lower()))
    return FeatureTable([], [Row(n, cells) for n, cells in enumerate(columns[has_index:], 1)])


def build_table(rows: Sequence[Row], expected_row_count: int | None) -> FeatureTable:
    """Separate titles, the header and the data of `rows`. `expected_row_count` distinguishes a
    header of column numbers from data."""
    filled_rows = [row for row in rows if any(row.cells)]
    if not filled_rows:
        raise InputError(f"The {TABLE_NAME} is empty.")
    names, start = _find_header(filled_rows, expected_row_count)
    header = filled_rows[start - 1].cells if names else None
    data_rows = [row for row in filled_rows[start:] if row.cells != header]
    width = mode(len(row.cells) for row in data_rows) if data_rows else len(names)
    if is_annotation := bool(_find_timing_columns(names)):
        # R writes no header cell above its row names.
        has_row_names = width == len(names) + 1 and any(row.cells[-1] for row in data_rows)
        width = len(names) + has_row_names
    names = [""] * (width - len(names)) + names if names else []
    for row in data_rows:
        is_complete = is_annotation or len(row.cells) >= width
        if not is_complete or any(row.cells[width:]):
            raise tables.build_row_error(row, width, TABLE_NAME)
        row.cells[:] = (row.cells + [""] * width)[:width]
    indices = [
        index
        for index in range(width)
        if (names and names[index]) or any(row.cells[index] for row in data_rows)
    ]
    table = FeatureTable(
        [names[index] for index in indices] if names else [],
        [Row(row.line_number, [row.cells[index] for index in indices]) for row in data_rows],
    )
    if duplicates := [name for name, count in Counter(table.names).items() if count > 1]:
        raise InputError(f"The {TABLE_NAME} has several columns named {duplicates[0]!r}.")
    if is_annotation:
        return table
    if not data_rows:
        raise InputError(f"The {TABLE_NAME} has a header, but no data row.")
    lines = range(data_rows[0].line_number, data_rows[-1].line_number)
    empty_rows = [row for row in rows if row.line_number in lines and not any(row.cells)]
    if empty_rows and len(data_rows) != expected_row_count and not table.find_time_columns()[0]:
        raise InputError(
            f"Line {empty_rows[0].line_number} of the {TABLE_NAME} has only missing values (NaN). "
            "Delete it if it is not a sample."
        )
    return table


def _find_header(rows: Sequence[Row], expected_row_count: int | None) -> tuple[list[str], int]:
    """Return the column names, and the index of the first data row."""
    sample = rows[: tables.SAMPLE_ROW_COUNT]
    for index, row in enumerate(sample):
        if _find_timing_columns(names := tables.uncomment_header(row.cells, len(row.cells))):
            return names, index + 1
    second_half = [row.cells for row in sample[len(sample) // 2 :]]
    width = mode(map(len, second_half))
    columns = zip(*(cells for cells in second_half if len(cells) == width), strict=True)
    numeric_indices = [i for i, cells in enumerate(columns) if not any(map(_is_text, cells))]
    names = []
    for index, row in enumerate(sample):
        cells = tables.uncomment_header(row.cells, width)
        if len(cells) not in (width - 1, width):
            if tables.is_numeric_row(cells):
                raise tables.build_row_error(row, width, TABLE_NAME)
            continue
        values = [cells[i] for i in numeric_indices if i < len(cells) and cells[i]]
        if numeric_indices and values and tables.is_numeric_row(values):
            is_header = not names and _is_numbered_header(rows[index:], expected_row_count)
            return (cells, index + 1) if is_header else (names, index)
        if numeric_indices and values and not any(map(_is_text, values)):
            return names, index
        # Of a title, a row of names and a row of units, the names have the most distinct values.
        if len(set(cells) - {""}) > len(set(names) - {""}) and (width < 3 or any(cells[1:])):
            names = cells
            if not numeric_indices:
                return names, index + 1
    raise InputError(f"The {TABLE_NAME} has no data row in its first {len(sample)} rows.")


def _is_numbered_header(rows: Sequence[Row], expected_row_count: int | None) -> bool:
    """Whether the first of `rows` has column numbers, as pandas writes them, or label ids."""
    cells = rows[0].cells
    if not cells[0] or _COUNTER_HEADER.fullmatch(cells[0]) or _TIME_HEADER.fullmatch(cells[0]):
        return len(cells) > 1 and is_range(cells[1:])
    if not all(map(str.isdecimal, cells)) or len(set(cells)) < len(cells):
        return False
    is_extra_row = len(rows) - 1 == expected_row_count
    has_decimals = not all(cell.lstrip("-").isdecimal() for row in rows[1:] for cell in row.cells)
    if is_range(cells):
        is_possible = len(cells) > 1 and has_decimals and len(rows) != expected_row_count
        return len(cells) > 3 or is_extra_row or is_possible
    return is_extra_row and len(cells) > 2 and (has_decimals or len(cells) > 5)


def is_range(cells: Sequence[str]) -> bool:
    """Whether `cells` are the consecutive integers from 0 or 1."""
    return any(cells == [str(n) for n in range(first, first + len(cells))] for first in (0, 1))


def _find_timing_columns(names: Sequence[str]) -> list[int]:
    indices = [
        [index for index, name in enumerate(names) if header.fullmatch(name)]
        for header in (_ONSET_HEADER, _DURATION_HEADER)
    ]
    return [matches[0] for matches in indices] if all(indices) else []


def _parse_cell(cell: str) -> float | None:
    return _BOOLEANS.get(cell.lower()) if (value := parse_number(cell)) is None else value


def _is_text(cell: str) -> bool:
    return _parse_cell(cell) is None
