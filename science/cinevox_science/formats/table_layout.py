"""Layout inference for numeric tables: titles, the header, coordinate rows and label columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mode

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats import coordinates, tables
from cinevox_science.formats.coordinates import count_leading_coordinates
from cinevox_science.formats.tables import Row, is_numeric_row, parse_number

UNRECOGNIZED_FORMAT_MESSAGE = (
    "The recording is not NIfTI, CIFTI, GIFTI, MGH, .npy, .npz, HDF5, MAT or a table of numbers."
)
LEADING_COLUMN_COUNT = 4
"""The number of leading columns that are inspected for labels, indices and times."""

_TIME_HEADER = re.compile(
    r"(times?|t|tr|seconds?|secs?|onset|volume|vol|frame|scan|time.?(point|stamp))"
    r"(\W.*|_(s|ms|secs?|seconds|index|number))?"
)
INDEX_HEADER = re.compile(r"|index|idx|row|#|no\.?|unnamed: \d+|\.\.\.\d+")
_LABEL_HEADER = re.compile(
    r"(voxel|vertex|parcel|roi|region|label|id|name|subject|run|session)(.?(id|name))?"
)


@dataclass(frozen=True)
class Layout:
    """The structure of a numeric table.

    Attributes:
        header: One name per column, or empty if the table has no header.
        width: The number of cells in a data row.
        first_row_index: The index of the first data row in the sample.
        label_indices: The columns that contain names or identifiers.
        coordinate_line_numbers: The rows of voxel coordinates above the data rows.
    """

    header: list[str]
    width: int
    first_row_index: int
    label_indices: list[int]
    coordinate_line_numbers: list[int]


def find_layout(sample: list[Row]) -> Layout:
    """Infer the layout from a table's first rows, of which the second half are taken as data."""
    nonempty_rows = [row.cells for row in sample if any(map(str.strip, row.cells))]
    if not nonempty_rows:
        raise InputError("The table is empty.")
    second_half = nonempty_rows[len(nonempty_rows) // 2 :]
    width = mode(map(len, second_half))
    data_rows = [cells for cells in second_half if len(cells) == width]
    label_indices = list(range(width))
    for cells in data_rows:
        label_indices = [index for index in label_indices if parse_number(cells[index]) is None]
    values = _parse_rows(cells[:200] for cells in data_rows)
    # Voxels outside the brain are zero in integer and floating-point data alike.
    values = values[np.isfinite(values) & (values != 0)]
    has_integer_data = bool(2 * np.sum(values % 1 == 0) > len(values))

    header: list[str] = []
    has_numeric_header = False
    coordinate_line_numbers = _find_coordinate_lines(sample, width, label_indices)
    for row_index, row in enumerate(sample):
        if row.line_number in coordinate_line_numbers:
            continue
        cells = row.cells
        value_cells = (cell for index, cell in enumerate(cells) if index not in label_indices)
        if not (is_numeric := is_numeric_row(value_cells)):
            cells = tables.uncomment_header(cells, width)
        elif not has_numeric_header and _is_numeric_header(cells, has_integer_data):
            has_numeric_header = True
        elif len(cells) != width:
            raise tables.build_row_error(row, width)
        else:
            label_indices = sorted({*label_indices, *_find_identifier_columns(header, data_rows)})
            return Layout(header, width, row_index, label_indices, coordinate_line_numbers)
        name_count = sum(map(bool, cells))
        if len(cells) in (width - 1, width) and 2 * name_count >= width - 1:
            # R writes no header cell above its row names.
            is_title = name_count == 1 and width - len(label_indices) > 2
            header = header if is_title else [""] * (width - len(cells)) + cells
        elif is_numeric:
            raise tables.build_row_error(row, width)
    raise InputError(UNRECOGNIZED_FORMAT_MESSAGE)


def _parse_rows(rows: Iterable[Iterable[str]]) -> Array:
    """Convert rows of equal length to a float array, with NaN for text."""
    return np.array([list(map(parse_number, cells)) for cells in rows], float)


def _find_identifier_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the indices of leading columns with a name such as `roi` and no fractional value."""
    return [
        index
        for index, name in enumerate(header[:LEADING_COLUMN_COUNT])
        if _LABEL_HEADER.fullmatch(name.strip().lower())
        and not any((parse_number(cells[index]) or 0) % 1 > 0 for cells in rows)
    ]


def _find_coordinate_lines(sample: list[Row], width: int, label_indices: list[int]) -> list[int]:
    """Return the line numbers of leading rows that contain each column's voxel coordinates."""
    rows = [row for row in sample if len(row.cells) == width and is_numeric_row(row.cells[:200])]
    if not (rows := rows[: coordinates.SAMPLE_VALUE_COUNT]):
        return []
    row_names = [row.cells[0].strip().lower() for row in rows]
    if indices := coordinates.find_named_coordinates(row_names):
        return [rows[index].line_number for index in indices]
    values = _parse_rows(row.cells[: coordinates.SAMPLE_VOXEL_COUNT] for row in rows).T
    values = np.delete(values, [index for index in label_indices if index < len(values)], axis=0)
    values = values[~np.isnan(values).all(axis=1)]
    # The first column may be a row index.
    row_count = count_leading_coordinates(values) or count_leading_coordinates(values[1:])
    # These criteria do not detect a mask of a few voxels, or of collinear voxels.
    if not row_count and len(values) > 1 and coordinates.count_leading_integers(values) == 3:
        row_count = 3 * (len(np.unique(values[:, :3], axis=0)) == len(values))
    return [row.line_number for row in rows[:row_count]]


def _is_numeric_header(cells: Sequence[str], has_integer_data: bool) -> bool:
    """Whether a numeric row is a header: pandas' column indices, atlas labels, or times."""
    name = cells[0].strip().lower()
    if name and any(regex.fullmatch(name) for regex in (_TIME_HEADER, INDEX_HEADER, _LABEL_HEADER)):
        return True
    values = _parse_rows([cells])[0]
    if len(finite_indices := np.flatnonzero(np.isfinite(values))):
        values = values[finite_indices[0] : finite_indices[-1] + 1]
    is_range = values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))
    if has_integer_data:
        return is_range and len(values) > 2
    is_label_set = np.all(np.rint(values) == values) and len(np.unique(values)) == len(values) > 2
    is_label_set = is_label_set and (len(values) > 5 or np.all(np.diff(values) > 0))
    return bool(is_range or is_label_set or (len(values) > 4 and is_evenly_increasing(values)))


def find_time_headers(names: Sequence[str]) -> set[int]:
    """Return the indices of those lower-case column `names` that denote time."""
    return {index for index, name in enumerate(names) if _TIME_HEADER.fullmatch(name)}


def is_evenly_increasing(values: Array) -> bool:
    """Whether all steps of 1-D `values` are positive and within 15% of their mean.

    The tolerance allows for rounded times. A missing row doubles a step.
    """
    steps = np.diff(values)
    return bool(steps.min() > 0 and np.abs(steps - steps.mean()).max() <= 0.15 * steps.mean())
