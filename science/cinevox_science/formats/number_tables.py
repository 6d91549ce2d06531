"""Recordings as CSV or TSV, excluding titles, the header, times, labels and coordinates."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats import coordinates, table_layout, tables
from cinevox_science.formats.brain_files import convert_parser_errors, open_stream
from cinevox_science.formats.containers import MatrixSource
from cinevox_science.formats.coordinates import SAMPLE_VALUE_COUNT, SAMPLE_VOXEL_COUNT
from cinevox_science.formats.limits import Limits
from cinevox_science.formats.table_layout import LEADING_COLUMN_COUNT, Layout
from cinevox_science.formats.tables import Row, is_numeric_row, parse_number

_BLOCK_CHARACTER_COUNT = 2**19
_MAX_CELL_BYTES = 32
_MAX_EXTRA_LINE_COUNT = 1000
_MIN_VOLUME_COUNT = 10
"""With fewer volumes, names such as t1 or increasing values are not evidence of a time axis."""
_NA_VALUES = ["NaN", *tables.MISSING_VALUES, *map(str.upper, tables.MISSING_VALUES)]
_VOLUME_HEADER = re.compile(r"(t|tr|tp|time|time.?point|vol|volume|frame|scan)[\W_]*\d[\d.]* ?s?")
_VOXEL_HEADER = re.compile(r"(voxel|vertex|parcel|roi|region)(.?(id|name))?")


def read_number_table(path: Path, limits: Limits, temporary_directory: Path) -> MatrixSource:
    """Parse a table, gzipped or not, into a float32 memory map in `temporary_directory`.

    The result has shape (row_count, response_column_count); either axis may be time.
    """
    values_path = temporary_directory / "table"
    with convert_parser_errors("table"):
        _check_size(path, limits)
        with io.TextIOWrapper(open_stream(path), "utf-8-sig", errors="replace") as text:
            rows = tables.read_rows(_iter_bounded_lines(text, limits), "recording")
            sample = list(islice(rows, tables.SAMPLE_ROW_COUNT))
            layout = table_layout.find_layout(sample)
            body = sample[layout.first_row_index :]
            with values_path.open("wb") as file:
                line_numbers, empty_row = _write_values(chain(body, rows), layout, limits, file)
    values = np.memmap(values_path, np.float32, "r", shape=(len(line_numbers), layout.width))
    names, label_indices = [name.strip().lower() for name in layout.header], layout.label_indices
    has_coordinate_rows = bool(layout.coordinate_line_numbers)
    coordinate_indices = set() if has_coordinate_rows else _find_coordinate_columns(values, names)
    time_indices: set[int] = set()
    # Rows with coordinates are voxels, whose indices need not be consecutive.
    if not coordinate_indices:
        time_indices = _find_time_columns(values, names, label_indices, line_numbers)
        if empty_row and not time_indices:
            raise InputError(
                f"Line {empty_row.line_number} of the table has only empty cells, so it may be a "
                "missing volume. Delete it if it is not."
            )
    has_last_column = any(row.cells[-1].strip() for row in body) or any(names[layout.width - 1 :])
    column_count = layout.width if has_last_column else layout.width - 1
    excluded_indices = [*label_indices, *time_indices, *coordinate_indices]
    response_indices = np.setdiff1d(np.arange(column_count), excluded_indices)
    if not len(response_indices):
        raise InputError(f"None of the table's {layout.width:,} columns contains responses.")
    has_names = bool(names) and parse_number(names[response_indices[0]]) is None
    column_names = [names[index] for index in response_indices] if has_names else []
    has_volume_names = all(map(_VOLUME_HEADER.fullmatch, column_names))
    value_sample = values[:SAMPLE_VOXEL_COUNT, response_indices[:SAMPLE_VALUE_COUNT]]

    time_axis, evidence = None, ""
    if time_indices & table_layout.find_time_headers(names):
        time_axis, evidence = 0, "the table has a column of times"
    elif has_coordinate_rows:
        time_axis, evidence = 0, "the table has rows of voxel coordinates, so columns are voxels"
    elif coordinate_indices:
        time_axis, evidence = 1, "the table has columns of voxel coordinates, so rows are voxels"
    elif has_volume_names and len(column_names) >= _MIN_VOLUME_COUNT:
        time_axis, evidence = 1, f"the table's columns are named as volumes ({column_names[0]!r})"
    elif column_names and not any(_VOXEL_HEADER.fullmatch(names[index]) for index in label_indices):
        evidence = f"they have names such as {column_names[0]!r:.40}, which indicates voxels"
    elif integer_count := coordinates.count_leading_integers(value_sample):
        evidence = f"the first {integer_count} contain only integers, as indices or coordinates do"
    return MatrixSource(
        _ColumnView(values, response_indices),
        time_axis=time_axis,
        axis_evidence=evidence,
        column_names=column_names,
        notes=_build_notes(layout, time_indices, coordinate_indices),
    )


class _ColumnView:
    """Selected columns of a memory map, read by row slice."""

    def __init__(self, values: Array, column_indices: Array) -> None:
        self._values, self._column_indices = values, column_indices
        self.shape = (len(values), len(column_indices))

    def __getitem__(self, row_slice: slice) -> Array:
        return self._values[row_slice][:, self._column_indices]


def _build_notes(layout: Layout, time_indices: set[int], coordinate_indices: set[int]) -> list[str]:
    header, notes = layout.header, []
    for indices, content in (
        (time_indices.union(layout.label_indices) - coordinate_indices, "times, indices or names"),
        (coordinate_indices, "voxel coordinates"),
    ):
        if columns := [(header and header[index]) or index + 1 for index in sorted(indices)]:
            listing = ", ".join(map(repr, columns))
            notes.append(f"These columns contain {content}, and were excluded: {listing}.")
    if len(header) == 1 and is_numeric_row(header):
        notes.append(f"The first line, {header[0]!r}, was read as a header and not as a volume.")
    if listing := ", ".join(map(str, layout.coordinate_line_numbers)):
        notes.append(f"These lines contain voxel coordinates, and were excluded: {listing}.")
    return notes


def _check_size(path: Path, limits: Limits) -> None:
    """Reject a binary or oversized file from its byte and line counts, without parsing it."""
    line_count = byte_count = line_byte_count = 0
    max_length = max(limits.max_voxel_count, limits.max_volume_count)
    with open_stream(path) as file:
        while chunk := file.read(2**22):
            is_text = byte_count or chunk.startswith((b"\xff\xfe", b"\xfe\xff"))
            if not is_text and re.search(rb"[\0-\x08]", chunk[:4096]):
                raise InputError(table_layout.UNRECOGNIZED_FORMAT_MESSAGE)
            newline_count = chunk.count(b"\n") or chunk.count(b"\r")
            line_count, byte_count = line_count + newline_count, byte_count + len(chunk)
            line_byte_count = 0 if newline_count else line_byte_count + len(chunk)
            is_too_wide = line_byte_count > _MAX_CELL_BYTES * max_length
            if is_too_wide or line_count > max_length + _MAX_EXTRA_LINE_COUNT:
                raise _build_size_error(limits)
            if byte_count > limits.max_bytes:
                raise InputError(
                    f"The uncompressed table exceeds the {limits.max_bytes:,}-byte limit."
                )


def _build_size_error(limits: Limits) -> InputError:
    limit = f"{limits.max_voxel_count:,} voxels and {limits.max_volume_count:,} volumes"
    return InputError(f"The table is too large; the limit is {limit}.")


def _iter_bounded_lines(lines: Iterable[str], limits: Limits) -> Iterator[str]:
    """Reject a line with too many delimiters before it is tokenized."""
    max_cell_count = max(limits.max_voxel_count, limits.max_volume_count) + _MAX_EXTRA_LINE_COUNT
    for line in lines:
        if len(line) > max_cell_count and max(map(line.count, ",;\t")) > 2 * max_cell_count:
            raise _build_size_error(limits)
        yield line


def _write_values(
    rows: Iterable[Row], layout: Layout, limits: Limits, file: IO[bytes]
) -> tuple[list[int], Row | None]:
    """Write the data rows to `file` as float32, with NaN in label columns.

    Returns their line numbers, and the first empty row that precedes a data row.
    """
    header, width = layout.header, layout.width
    line_numbers: list[int] = []
    block: list[Row] = []
    separators: set[str] = set()
    empty_row = footnote = None
    character_count = 0
    # A repeated header is skipped, unless it is a few numbers that a volume could equal.
    is_header_distinctive = len(header) > 3 or not is_numeric_row(header)
    for row in rows:
        line_number, cells, _ = row
        if not any(map(str.strip, cells)):
            empty_row = empty_row or row
            continue
        if is_header_distinctive and cells in (header, header[1:]):
            continue
        if width > 2 and not any(cells[1:]) and parse_number(cells[0]) is None:
            footnote = footnote or row
            continue
        if footnote or len(cells) != width:
            raise tables.build_row_error(footnote or row, width)
        line_numbers.append(line_number)
        limits.check_matrix_size(len(line_numbers), max(1, width - LEADING_COLUMN_COUNT))
        cells = list(cells)
        for index in layout.label_indices:
            cells[index] = "nan"
        text = "\t".join(cells)
        separators.update(separator for separator in ",." if separator in text)
        if len(separators) > 1:
            raise InputError(
                f"The table's numbers up to line {line_number} contain both commas and periods. "
                "Save it without thousands separators."
            )
        block.append(Row(line_number, cells))
        if (character_count := character_count + len(text) + 1) > _BLOCK_CHARACTER_COUNT:
            file.write(_parse_block(block, width).tobytes())
            block, character_count = [], 0
    if not line_numbers:
        raise InputError("The table has a header, but no data row.")
    file.write(_parse_block(block, width).tobytes())
    is_interior = empty_row is not None and empty_row.line_number < line_numbers[-1]
    return line_numbers, empty_row if is_interior else None


@np.errstate(over="ignore")
def _parse_block(rows: Sequence[Row], width: int) -> Array:
    """Convert `rows` to a float32 array of shape (row_count, width).

    pandas receives all cells as one column, because its cost per column dominates in a wide table.
    The leading 0 prevents it from reading a block of True and False as numbers. If it rejects a
    cell, or splits one at a tab, `parse_number` converts the block or locates the invalid cell.

    NumPy converts a block that contains C's "-nan", whose sign bit pandas cannot preserve.
    """
    text = "\t".join(["0", *("\t".join(row.cells) for row in rows), ""])
    text = text.replace(",", ".").replace("−", "-")
    with suppress(ValueError):
        if "-nan" in text:
            return np.array(text.split("\t")[1:-1], np.float32).reshape(len(rows), width)
        column = pd.read_csv(
            io.StringIO(text),
            header=None,
            dtype=float,
            lineterminator="\t",
            quoting=csv.QUOTE_NONE,
            skip_blank_lines=False,
            na_values=_NA_VALUES,
            keep_default_na=False,
            low_memory=False,
        )
        return column.to_numpy(np.float32)[1:].reshape(len(rows), width)
    values = [parse_number(cell.replace("−", "-")) for row in rows for cell in row.cells]
    if None in values:
        row_index, column_index = divmod(values.index(None), width)
        raise InputError(
            f"Line {rows[row_index].line_number}, column {column_index + 1} of the table contains "
            f"{rows[row_index].cells[column_index]!r:.40}, which is not a number."
        )
    return np.array(values, np.float32).reshape(len(rows), width)


def _find_coordinate_columns(values: Array, names: list[str]) -> set[int]:
    """Return the indices of the voxel coordinate columns, and of any index column before them."""
    if table_layout.find_time_headers(names):
        return set()
    indices = coordinates.find_named_coordinates(names)
    if indices and len(indices) < len(names) - 1:
        return {0, *indices} if table_layout.INDEX_HEADER.fullmatch(names[0]) else set(indices)
    sample = np.array(values[:SAMPLE_VOXEL_COUNT, :SAMPLE_VALUE_COUNT], float)
    return set(range(coordinates.count_leading_coordinates(sample)))


def _find_time_columns(
    values: Array, names: list[str], label_indices: list[int], line_numbers: list[int]
) -> set[int]:
    """Return the indices of time and row index columns. An uneven step is a missing volume."""
    named_indices = table_layout.find_time_headers(names)
    if names and table_layout.INDEX_HEADER.fullmatch(names[0]):
        named_indices.add(0)
    candidate_indices = named_indices.union(range(min(LEADING_COLUMN_COUNT, values.shape[1])))
    time_indices = set()
    for index in sorted(candidate_indices - {*label_indices}) if len(values) > 2 else ():
        times = np.array(values[:, index], float)
        steps = np.diff(times)
        if index in named_indices or (len(times) >= _MIN_VOLUME_COUNT and np.all(steps > 0)):
            if not table_layout.is_evenly_increasing(times):
                deviations: Array = steps - np.nanmedian(steps)
                row_index = np.nan_to_num(abs(deviations), nan=np.inf).argmax()
                raise InputError(
                    f"Column {index + 1} of the table contains times or row indices, but steps "
                    f"from {times[row_index]:g} to {times[row_index + 1]:g} at line "
                    f"{line_numbers[row_index + 1]}; expected one row per volume, in order."
                )
            time_indices.add(index)
    return time_indices
