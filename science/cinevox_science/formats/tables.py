"""Delimited text with an inferred delimiter and optional titles, comments and blank lines.

Rows are tokenized by `csv`, because errors require each row's line number and cell count, which
pandas does not report, and because the light client imports this module and has no pandas.
"""

import csv
import heapq
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from cinevox_science.errors import InputError

MISSING_VALUES = {"", "n/a", "na", "nan", "#n/a", "null", "none", "-"}
SAMPLE_ROW_COUNT = 40
_MAX_HEADER_LINE_NUMBER = 1000
# Without the space, "#" can be the name of an index column, and "#N/A" is a missing value.
_COMMENT = re.compile(r"#+( |$)")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

type _NumberedLine = tuple[int, str]


class Row(NamedTuple):
    """A tokenized row. `line_number` is that of its first line, and starts at 1."""

    line_number: int
    cells: list[str]
    is_comment: bool = False


def split_lines(text: str) -> list[str]:
    """Split at CR and LF only. `str.splitlines` also splits at characters that cells contain."""
    return re.split(r"\r\n?|\n", text)


def split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def read_rows(lines: Iterable[str], table_name: str) -> Iterator[Row]:
    """Tokenize `lines` lazily, omitting blank lines and comments other than a header."""
    comments: list[_NumberedLine] = []

    def iter_content_lines() -> Iterator[_NumberedLine]:
        for line_number, raw_line in enumerate(lines, 1):
            line = raw_line.strip(" \r\n")
            if line and not _COMMENT.match(line):
                yield line_number, line
            elif line and line_number <= _MAX_HEADER_LINE_NUMBER:
                comments.append((line_number, line))

    content_lines = iter_content_lines()
    sample = list(islice(content_lines, SAMPLE_ROW_COUNT))
    if any("\0" in line for _, line in sample):
        raise InputError(f"The {table_name} is not UTF-8 text: it contains NUL. Save it as UTF-8.")
    delimiter = _infer_delimiter(sample)
    header = _find_commented_header(comments, sample, delimiter) if comments else None
    rows = _tokenize_lines(chain(sample, content_lines), delimiter, table_name)
    return heapq.merge([header], rows) if header else rows


def _infer_delimiter(sample: Sequence[_NumberedLine]) -> str:
    """Return the first delimiter that splits most lines in the second half of `sample`.

    The first half may contain titles. A comma has low precedence: it may be a decimal separator.
    """
    lines = [line[:10_000] for _, line in sample[len(sample) // 2 :]]
    for delimiter in "\t;|, ":
        if 2 * sum(len(split_cells(line, delimiter)) > 1 for line in lines) > len(lines):
            return delimiter
    return "\t"


def _tokenize_lines(lines: Iterable[_NumberedLine], delimiter: str, name: str) -> Iterator[Row]:
    """A quoted cell may span several lines. An unterminated one is an error."""
    row_line_numbers: list[int] = []

    def iter_line_texts() -> Iterator[str]:
        for line_number, line in lines:
            row_line_numbers.append(line_number)
            yield line + "\n"

    reader = csv.reader(iter_line_texts(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield Row(row_line_numbers[0], cells)
            row_line_numbers.clear()
    except csv.Error as error:
        raise InputError(f"Line {row_line_numbers[0]} of the {name} is invalid: {error}.") from None


def _find_commented_header(
    comments: Sequence[_NumberedLine], sample: Sequence[_NumberedLine], delimiter: str
) -> Row | None:
    """Find a header such as `numpy.savetxt` writes: a comment with one name for each column.

    An uncommented header takes precedence. Of a row of names and a row of units, the names have
    more distinct values.
    """
    max_title_width = 0
    with suppress(csv.Error):
        for data_line_number, line in sample:
            if not is_numeric_row(cells := split_cells(line, delimiter)):
                max_title_width = max(max_title_width, sum(map(bool, cells)))
                continue
            widths = (len(cells) - (not cells[-1]), len(cells))
            candidates = [
                Row(line_number, names + [""] * (len(cells) - len(names)), is_comment=True)
                for line_number, comment in reversed(comments)
                if line_number < data_line_number and not re.search(r"[=<>]|: ", comment)
                for separator in dict.fromkeys(delimiter + "\t;, ")
                if len(names := split_cells(comment.lstrip("# "), separator)) in widths
                and not is_numeric_row(names)
            ]
            header = max(candidates, key=lambda row: len(set(row.cells)), default=None)
            return header if max_title_width < max(2, widths[0] - 1) else None
    return None


def read_table(
    text: str, required: Sequence[str], table_name: str, optional: Sequence[str] = ()
) -> list[tuple[int, dict[str, str]]]:
    """Return each row's line number and its cells by normalized column name.

    The header is the first row that contains all `required` names. A `required` or `optional` name
    must not be repeated. Missing values become empty strings.
    """
    rows = read_rows(split_lines(text), table_name)
    for header in rows:
        names = [normalize_column_name(cell.strip()) for cell in header.cells]
        if set(required) <= set(names):
            break
    else:
        raise InputError(f"The {table_name} requires a header with the columns {list(required)}.")
    if duplicates := [name for name in (*required, *optional) if names.count(name) > 1]:
        raise InputError(f"The {table_name} has two columns named {duplicates[0]!r}.")
    table = []
    for line_number, raw_cells, _ in rows:
        cells = ["" if is_missing_value(cell) else cell.strip() for cell in raw_cells]
        if any(cells[len(names) :]):
            raise build_row_error(Row(line_number, cells), len(names), table_name)
        if any(cells) and raw_cells != header.cells:
            table.append((line_number, dict(zip(names, cells + [""] * len(names), strict=False))))
    return table


def build_row_error(row: Row, width: int, table_name: str = "table") -> InputError:
    """Build the error for a row that does not have `width` cells, or else is not numeric."""
    location = f"Line {row.line_number} of the {table_name}"
    if len(row.cells) == width:
        return InputError(f"{location} contains {row.cells[:4]!r:.60}; expected {width:,} numbers.")
    return InputError(f"{location} has {len(row.cells):,} cells; expected {width:,}.")


def is_missing_value(cell: str) -> bool:
    return cell.strip().lower() in MISSING_VALUES


def parse_number(cell: str) -> float | None:
    """Return NaN for a missing value, and None for text. A comma is a decimal separator."""
    try:
        return float(cell.strip().replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan if is_missing_value(cell) else None


def is_numeric_row(cells: Iterable[str]) -> bool:
    """Whether more cells contain numbers than text. Missing values count as neither."""
    values = [parse_number(cell) for cell in cells]
    return sum(value is not None and not math.isnan(value) for value in values) > values.count(None)


def uncomment_header(cells: Sequence[str], width: int) -> list[str]:
    """Remove the marker from a header that starts with "#time" or with an extra "#" cell."""
    if cells[0] in ("#", "%") and len(cells) == width + 1:
        return list(cells[1:])
    return [re.sub(r"^[#%]+ ?(?=[^\W\d])", "", cells[0]), *cells[1:]]


def normalize_column_name(name: str) -> str:
    return name.lower().replace(" ", "_").replace("-", "_")


def encode_csv_line(cells: Iterable[object]) -> bytes:
    """Encode one CSV row. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    line = io.StringIO()
    csv.writer(line).writerow(map(_format_cell, cells))
    return line.getvalue().encode()


def _format_cell(cell: object) -> str:
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return "NaN" if cell != cell else str("" if cell is None else cell)
