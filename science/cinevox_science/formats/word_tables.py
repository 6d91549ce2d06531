"""Tables of timed words.

`tables.read_table` does not apply: it treats words such as "NA" as missing values, and a quotation
mark before a word as the start of a cell that spans several rows.
"""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cinevox_science.errors import InputError
from cinevox_science.formats.tables import Row, build_row_error, parse_number
from cinevox_science.formats.words import TimedWord, parse_timestamp, spread_words

# By role, in order of precedence. The names are in lower case, without separators and units.
_COLUMN_NAMES = {
    "word": ("word", "words", "token", "text", "transcript", "label"),
    "onset": (
        *("wordonset", "wordstart", "onset", "onsets", "onsettime", "start", "starttime"),
        *("begin", "begintime", "tmin", "xmin", "time"),
    ),
    "duration": ("wordduration", "duration", "durations", "dur"),
    "end": (
        *("wordoffset", "wordend", "end", "endtime", "stop", "stoptime", "offset", "offsets"),
        *("offsettime", "tmax", "xmax"),
    ),
    "tier": ("tier", "type", "kind", "trialtype"),
}
_UNIT_SUFFIX = re.compile(
    r"[\W_]+(?:in[\W_])?(?:s|secs?|seconds|(ms|msecs?|milliseconds))\W*$", re.IGNORECASE
)
# Forced aligners list pauses and noises as words, and other units as further tiers.
_NON_SPEECH = re.compile(r"n/a|#N/A|sp|spn|sil|<[^>]*>|\[[^\]]*\]|\{[^}]*\}")
_OTHER_TIER = re.compile(r"(phone|phoneme|syllable|sentence|segment|utterance)s?")
_MAX_HEADER_LINE_NUMBER = 100


@dataclass(frozen=True)
class _Column:
    index: int
    name: str
    is_milliseconds: bool


@dataclass(frozen=True)
class _Header:
    line_index: int
    delimiter: str
    cells: list[str]
    columns: dict[str, _Column]


def read_word_table(lines: Sequence[str]) -> tuple[list[TimedWord], bool, list[str]]:
    """Return the words, whether the times of any are interpolated, and notes."""
    header = _find_header(lines)
    rows, notes = list(_iter_rows(lines, header)), []
    word_index = header.columns["word"].index
    if tier := header.columns.get("tier"):
        rows = [r for r in rows if not _OTHER_TIER.fullmatch(r.cells[tier.index].lower())] or rows
    # Excluded rows are parsed too, so that the remainder of a split row is an error.
    intervals = {row.line_number: _parse_interval(row, header) for row in rows}
    word_rows = [row for row in rows if _is_spoken(row.cells[word_index])]
    if excluded_count := len(rows) - len(word_rows):
        notes.append(f"{excluded_count:,} rows are excluded, as pauses, noises or punctuation.")
    entries = [(row.cells[word_index], *intervals[row.line_number]) for row in word_rows]
    untimed_rows = [r for r, entry in zip(word_rows, entries, strict=True) if math.isnan(entry[1])]
    if 2 * len(untimed_rows) > len(entries):
        raise InputError(
            f"{len(untimed_rows):,} of the transcript's {len(entries):,} words have no onset, "
            f"first at line {untimed_rows[0].line_number}."
        )
    if untimed_rows:
        notes.append(f"{len(untimed_rows):,} words have no onset, and follow the previous word.")
    words = [
        word
        for text, onset, duration in _fill_missing_onsets(entries)
        for word in spread_words(text.split(), onset, onset + duration)
    ]
    return words, any(len(entry[0].split()) > 1 for entry in entries), notes


def _is_spoken(cell: str) -> bool:
    return (cell == "&" or any(map(str.isalnum, cell))) and not _NON_SPEECH.fullmatch(cell)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Quotation marks that do not enclose a cell are part of its text."""
    line = line.strip(" ")
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = line.split(None if delimiter == " " else delimiter)
    return [cell.strip() for cell in cells]


def _find_header(lines: Sequence[str]) -> _Header:
    for line_index, line in enumerate(lines[:_MAX_HEADER_LINE_NUMBER]):
        for delimiter in "\t;|, ":
            cells = _split_line(line[:10_000], delimiter)
            names = [re.sub(r"[\W_]", "", _UNIT_SUFFIX.sub("", c[:100])).lower() for c in cells]
            matches = {
                role: next((name for name in candidates if name in names), None)
                for role, candidates in _COLUMN_NAMES.items()
            }
            # A title such as "Word onset times" is not a header.
            is_title = delimiter == " " and not _has_numeric_row(
                lines[line_index + 1 :], len(cells)
            )
            if is_title or not (matches["word"] and matches["onset"]):
                continue
            columns = {}
            for role, name in matches.items():
                if name is None:
                    continue
                if names.count(name) > 1:
                    raise InputError(f"The transcript has two columns named {name!r}.")
                unit = _UNIT_SUFFIX.search(cell := cells[names.index(name)])
                columns[role] = _Column(names.index(name), cell, bool(unit and unit[1]))
            return _Header(line_index, delimiter, cells, columns)
    first_line = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        "The transcript is not SRT, WebVTT, or a table with the columns `onset`, `word` and "
        f"optionally `duration` or `end`. It starts with {first_line!r:.80}."
    )


def _has_numeric_row(lines: Sequence[str], width: int) -> bool:
    """Whether the first line that is not blank has `width` fields, including a number."""
    cells = _split_line(next((line for line in lines if line.strip()), "-"), " ")
    return len(cells) == width and any(cell[:1].isdigit() for cell in cells)


def _iter_rows(lines: Sequence[str], header: _Header) -> Iterator[Row]:
    width = len(header.cells)
    for line_number, line in enumerate(lines[header.line_index + 1 :], header.line_index + 2):
        if not line.strip() or line.startswith("# "):
            continue
        cells = _split_line(line, header.delimiter)
        if any(cells[width:]):
            raise build_row_error(Row(line_number, cells), width, "transcript")
        if any(cells) and cells != header.cells:
            yield Row(line_number, cells + [""] * (width - len(cells)))


def _parse_interval(row: Row, header: _Header) -> tuple[float, float]:
    """Return the onset, which is NaN if it is missing, and the duration."""
    onset, duration, end = (
        _parse_seconds(row, header.columns[role]) if role in header.columns else math.nan
        for role in ("onset", "duration", "end")
    )
    duration = end - onset if math.isnan(duration) else duration
    if duration < 0:
        raise InputError(
            f"Line {row.line_number} of the transcript has a word that ends at {onset + duration:g}"
            f" s, before its onset at {onset:g} s."
        )
    return onset, 0.0 if math.isnan(duration) else duration


def _parse_seconds(row: Row, column: _Column) -> float:
    cell = row.cells[column.index]
    if (seconds := parse_timestamp(cell)) is not None:
        return seconds
    # In milliseconds, "1,250" may have a thousands separator or a decimal comma.
    is_ambiguous = column.is_milliseconds and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    if (value := parse_number(cell)) is None or math.isinf(value) or is_ambiguous:
        raise InputError(
            f"Line {row.line_number} of the transcript has {cell!r:.40} in the column "
            f"{column.name!r}; expected a number without thousands separators, or MM:SS.mmm."
        )
    return value / 1000 if column.is_milliseconds else value


def _fill_missing_onsets(
    entries: Sequence[tuple[str, float, float]],
) -> Iterator[tuple[str, float, float]]:
    """Omit duplicate rows, and put a word without an onset at the end of the previous one."""
    pending_texts: list[str] = []
    previous_end, seen_entries = math.inf, set()
    for entry in entries:
        text, onset, duration = entry
        if math.isnan(onset):
            pending_texts.append(text)
        elif entry not in seen_entries:
            yield from ((pending, min(previous_end, onset), 0.0) for pending in pending_texts)
            yield entry
            pending_texts, previous_end = [], onset + duration
            seen_entries.add(entry)
    yield from ((pending, previous_end, 0.0) for pending in pending_texts)
