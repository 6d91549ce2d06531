"""Splitting a label table into columns, and identifying its label and name columns."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median_low

from cinevox_science.errors import InputError
from cinevox_science.formats.tables import split_cells

_INTEGER = re.compile(r"-?[0-9]{1,15}(\.0*)?")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_HEX_COLOR = re.compile(r"#[0-9a-fA-F]{3,8}")
_TOKEN = re.compile(r'"([^"]*)"(?!\S)|(\S+)')
_SPACED_COLOR = re.compile(r" [\d.]+ +[\d.]+ +[\d.]+$")
_TRAILING_COMMENT = re.compile(r"\s#(\s.*|[0-9a-fA-F]{6})$")
_PREFIX = "(roi|region|parcel|label|area|struct|structure)"
# Headers are compared in lower case, without punctuation. Earlier patterns take precedence.
_NAME_HEADERS = ("names?", f"{_PREFIX}(names?|label)", f"{_PREFIX}s?")
_LABEL_NOUN = "(index|indices|idx|id|label|value|key|keyvalue|code|number|no|intensity)"
_LABEL_HEADER = f"{_PREFIX}?{_LABEL_NOUN}|{_PREFIX}"
_ATTRIBUTE_HEADER = "[rgbaxyz]|red|green|blue|alpha|opacity|size|volume|n?voxels"
_HEMISPHERE_PREFIXES = {"l": "L_", "lh": "L_", "left": "L_", "r": "R_", "rh": "R_", "right": "R_"}

type _Rows = Sequence[Sequence[str]]


def parse_label(cell: str) -> int | None:
    """Return the integer in `cell`, or None. pandas writes "1.0" in a column that contains NaN."""
    return int(float(cell)) if _INTEGER.fullmatch(cell.strip()) else None


def is_name_header(cell: str) -> bool:
    return _is_header_match("|".join(_NAME_HEADERS), cell)


def is_comment(line: str) -> bool:
    """A row that starts with a hexadecimal color is not a comment."""
    return bool(re.match(r"\s*#(?![0-9a-fA-F]{6,8}[\t,;|])", line))


@dataclass(frozen=True)
class LabelColumns:
    """A tokenized label table. `header` is empty if it has none. Rows may differ in length."""

    header: Sequence[str]
    rows: _Rows

    def get_column(self, index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in self.rows]

    def get_names(self, index: int) -> list[str]:
        """Return a column of names. Duplicates get `L_` or `R_` from a hemisphere column."""
        names = self.get_column(index)
        if not (hemisphere_indices := self._match_headers("hemi|hemisphere|side|lr")):
            return names
        name_counts = Counter(filter(None, names))
        return [
            _HEMISPHERE_PREFIXES.get(side.lower(), "") + name if name_counts[name] > 1 else name
            for side, name in zip(self.get_column(hemisphere_indices[0]), names, strict=True)
        ]

    def find_name_column(self) -> int:
        """Select by header; otherwise the text column with distinct values nearest to a label."""
        text_indices = self._find_columns(_is_text)
        for pattern in _NAME_HEADERS:
            for index in self._match_headers(pattern):
                if index in text_indices or pattern == _NAME_HEADERS[0]:
                    return index
        if not text_indices:
            raise InputError(f"`names` has no name column, only numbers: {self.rows[0]!r:.80}.")
        label_index = min(self._find_columns(_INTEGER.fullmatch), default=0)
        distinct_indices = [
            index for index in text_indices if len(set(self.get_column(index))) == len(self.rows)
        ]
        return min(distinct_indices or text_indices, key=lambda index: abs(index - label_index))

    def find_label_columns(self, name_index: int) -> list[int]:
        """Return the indices of integer columns that are not known to be colors or attributes."""
        excluded_indices = {name_index, *self._match_headers(_ATTRIBUTE_HEADER)}
        indices = sorted({*self._find_columns(_INTEGER.fullmatch)} - excluded_indices)
        if named_indices := sorted({*self._match_headers(_LABEL_HEADER)} & {*indices}):
            return named_indices
        # Three consecutive numbers after the first integer column are a color or a coordinate.
        numeric_indices = {*self._find_columns(_NUMBER.fullmatch)} - {*indices[:1]}
        triples = ({index, index + 1, index + 2} for index in numeric_indices)
        return sorted(set(indices).difference(*filter(numeric_indices.issuperset, triples)))

    def is_row_index(self, index: int) -> bool:
        """Whether column `index` is pandas' default row index: unnamed, and counting from 0."""
        return index in self._match_headers(r"|unnamed\d+") and _is_range(self.get_column(index))

    def _match_headers(self, pattern: str) -> list[int]:
        return [index for index, cell in enumerate(self.header) if _is_header_match(pattern, cell)]

    def _find_columns(self, predicate: Callable[[str], object]) -> list[int]:
        """Return the indices of columns in which at least half of the cells satisfy `predicate`."""
        indices = (index for row in self.rows for index, cell in enumerate(row) if predicate(cell))
        match_counts = Counter(indices)
        return sorted(index for index in match_counts if 2 * match_counts[index] >= len(self.rows))


def split_columns(lines: Sequence[str], labels: Collection[int]) -> LabelColumns | None:
    """Split `lines` into a table, or return None if they are one name per line.

    No line may be blank, and at least one must not be a comment.
    """
    for delimiter in "\t;,|":
        if any(delimiter in line for line in lines) and (table := _split_fields(lines, delimiter)):
            return table
    return _split_at_whitespace([line for line in lines if not is_comment(line)], labels)


def _split_fields(lines: Sequence[str], delimiter: str) -> LabelColumns | None:
    try:
        rows = [[cell.strip() for cell in split_cells(line, delimiter)] for line in lines]
    except csv.Error as error:
        raise InputError(f"`names` is not a valid table: {error}.") from error
    content = {index: row for index, row in enumerate(rows) if not is_comment(lines[index])}
    data_indices = [index for index, row in content.items() if _is_data_row(row)]
    # pandas numbers unnamed columns from 0, after an empty cell for the row index.
    if data_indices and _is_range((row := rows[data_indices[0]])[row[0] == "" :]):
        del data_indices[0]
    body = [rows[index] for index in data_indices]
    if not _is_table_body(len(body), len(content)):
        # Without labels, only a header distinguishes columns from names that contain the delimiter.
        header, *body = content.values()
        is_table = body and len(header) > 1 and any(map(is_name_header, header))
        return LabelColumns(header, body) if is_table else None
    if delimiter == "\t" and any(map(_SPACED_COLOR.search, body[0])):
        return None
    width = len(body[0])
    # The nearest header takes precedence, and an uncommented one over a commented one.
    preamble = [rows[index] for index in sorted(range(data_indices[0]), key=content.__contains__)]
    headers = [row for row in preamble if sum(map(bool, row)) >= min(2, width - 1)]
    header = headers[-1] if headers and len(headers[-1]) >= width - 1 else []
    if delimiter == ",":
        _reject_unquoted_commas(header, body)
    return LabelColumns(_pad_header(header, width), body)


def _reject_unquoted_commas(header: Sequence[str], rows: _Rows) -> None:
    width = max(len(header), min(map(len, rows)))
    for row in rows:
        if len(row) > width + bool(header and len(rows[0]) > len(header)) and any(row[width:]):
            raise InputError(
                f"`names` has {len(row)} columns in the row {','.join(row)!r:.80}; expected "
                f"{width}. Quote names that contain a comma."
            )


def _split_at_whitespace(lines: Sequence[str], labels: Collection[int]) -> LabelColumns | None:
    """Split into leading numbers, one name that may contain spaces, and trailing numbers."""
    rows = [list(map("".join, _TOKEN.findall(_TRAILING_COMMENT.sub("", line)))) for line in lines]
    for label_index in (0, -1):
        body = [row for row in rows if len(row) > 1 and _INTEGER.fullmatch(row[label_index])]
        if _is_table_body(len(body), len(rows)):
            break
    else:
        return None
    first_index, width = rows.index(body[0]), len(body[0])
    header = rows[first_index - 1] if first_index else []
    if all(_count_leading_numbers(row[:2]) == 2 for row in body):  # A row index, then the label.
        header = _pad_header(header, width)
    if any(map(is_name_header, header)) and all(len(row) == len(header) for row in body):
        return LabelColumns(header, body)
    name_index = min(_count_leading_numbers(row[:-1]) for row in body)
    trailing_count = _count_trailing_columns([row[name_index:] for row in body])
    joined_rows = [_join_name(row, name_index, trailing_count) for row in body]
    if trailing_count >= 3 or _has_code_column(joined_rows, name_index + 1, labels):
        return LabelColumns([], joined_rows)
    joined_rows = [_join_name(row, name_index, 0) for row in body]
    return LabelColumns([], joined_rows) if name_index else None


def _has_code_column(rows: _Rows, index: int, labels: Collection[int]) -> bool:
    """Distinguish a code after the name ("Precentral_L 2001") from its last word ("Area 44")."""
    rows = [row for row in rows if len(row) > index]
    return bool(rows) and (
        {parse_label(row[index]) for row in rows} >= {label for label in labels if label > 0}
        # MRIcron's AAL tables have the label first, then a copy of it or a four-digit code.
        or (index > 1 and all(row[index] == row[0] or len(row[index]) == 4 for row in rows))
    )


def _count_trailing_columns(rows: _Rows) -> int:
    """Count the numbers after the name: a color, or AAL's code. Others are part of the name."""
    number_counts = [_count_leading_numbers(row[:0:-1]) for row in rows]
    min_count = min(median_low(number_counts), 3)
    column_count = min(number_count for number_count in number_counts if number_count >= min_count)
    while column_count not in (0, 3, 4):
        joined_rows = [_join_name(row, 0, column_count) for row in rows]
        codes = [row[-1] for row in joined_rows if len(row) > 1]
        has_distinct_names = len({row[0] for row in joined_rows}) == len(rows)
        if has_distinct_names and (column_count > 4 or len(set(codes)) == len(codes)):
            break
        column_count -= 1
    return column_count


def _join_name(tokens: Sequence[str], name_index: int, trailing_count: int) -> list[str]:
    """Join the tokens from `name_index` up to the last `trailing_count`, if those are numbers."""
    has_trailing_numbers = _count_leading_numbers(tokens[:name_index:-1]) >= trailing_count
    end_index = len(tokens) - trailing_count * has_trailing_numbers
    return [*tokens[:name_index], " ".join(tokens[name_index:end_index]), *tokens[end_index:]]


def _count_leading_numbers(tokens: Sequence[str]) -> int:
    return len(list(takewhile(_NUMBER.fullmatch, tokens)))


def _is_table_body(row_count: int, line_count: int) -> bool:
    """Allow for a header and titles, but not for a list in which a few names contain a number."""
    return 2 * row_count >= line_count or (row_count > 1 and line_count - row_count <= 3)


def _is_data_row(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(map(_INTEGER.fullmatch, cells))


def _is_range(cells: Sequence[str]) -> bool:
    return all(cell == str(index) for index, cell in enumerate(cells))


def _pad_header(header: list[str], width: int) -> list[str]:
    """R writes no header cell above its row names."""
    return ["", *header] if header and len(header) == width - 1 else header


def _is_text(cell: str) -> bool:
    return bool(cell) and not (_NUMBER.fullmatch(cell) or _HEX_COLOR.fullmatch(cell))


def _is_header_match(pattern: str, cell: str) -> bool:
    return bool(re.fullmatch(pattern, re.sub(r"[\W_]", "", cell.lower())))
