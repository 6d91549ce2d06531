"""Transcripts: subtitles or a table of timed words, on the clock of a stimulus."""

import math
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from cinevox_science.errors import InputError
from cinevox_science.formats.subtitles import TIMING_LINE, read_subtitles
from cinevox_science.formats.tables import split_lines
from cinevox_science.formats.word_tables import read_word_table
from cinevox_science.formats.words import TimedWord

MAX_TRANSCRIPT_BYTES = 2**24
INTERPOLATION_NOTE = (
    "The words of each cue are spread evenly over its duration, so their times are approximate."
)
# A word further outside the stimulus indicates another film, another cut or another unit.
_MAX_EXCESS_SECONDS = 5
# Language models tokenize "don't" differently with a typographic apostrophe.
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


@dataclass(frozen=True)
class Transcript:
    """`words` are in order of onset. `is_interpolated` is True if some lacked their own times."""

    words: tuple[TimedWord, ...]
    is_interpolated: bool
    notes: list[str]


def read_transcript(path: Path, duration: float, offset: float | None = None) -> Transcript:
    """Read the words that start within a stimulus of `duration` seconds.

    Args:
        path: An SRT or WebVTT file, or a table with the columns `onset` and `word`.
        duration: That of the stimulus.
        offset: Seconds to add to every time. Unless it is None, the file may cover more than the
            stimulus.
    """
    if not math.isfinite(offset or 0):
        raise InputError(f"`offset` is {offset}; expected a finite number of seconds.")
    lines = split_lines(_read_text(path))
    read_lines = read_subtitles if any(map(TIMING_LINE.match, lines)) else read_word_table
    file_words, is_interpolated, notes = read_lines(lines)
    if not file_words:
        raise InputError("The transcript contains no spoken words.")
    words = sorted(
        (_normalize_word(word, offset or 0) for word in file_words), key=lambda word: word.onset
    )
    first, last = words[0].onset, words[-1].onset
    retained = tuple(word for word in words if 0 <= word.onset < duration)
    if not retained or (offset is None and max(-first, last - duration) > _MAX_EXCESS_SECONDS):
        raise InputError(
            f"The transcript's words span {first:g} to {last:g} s, but the stimulus lasts "
            f"{duration:g} s. If the stimulus is an excerpt, set `offset` to the seconds to add "
            "to every time, which may be 0. If a table is in milliseconds, append `_ms` to the "
            "names of its time columns."
        )
    if excluded_count := len(words) - len(retained):
        notes.append(f"{excluded_count:,} of {len(words):,} words start outside the stimulus.")
    return Transcript(retained, is_interpolated, [INTERPOLATION_NOTE] * is_interpolated + notes)


def _normalize_word(word: TimedWord, offset: float) -> TimedWord:
    """Equal words from different files must be equal: times are rounded, and -0.0 becomes 0.0."""
    onset = round(word.onset + offset, 6) + 0.0
    return TimedWord(word.text.translate(_STRAIGHT_QUOTES), onset, round(word.duration, 6))


def _read_text(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_TRANSCRIPT_BYTES:
        raise InputError(
            f"The transcript has {size:,} bytes; the limit is {MAX_TRANSCRIPT_BYTES:,}."
        )
    # A final Ctrl-Z or NUL padding is not content.
    text = path.read_bytes().decode("utf-8-sig", "replace").rstrip("\0\x1a")
    if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
        raise InputError("The transcript is not UTF-8 text. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text)
