"""The spoken words of SRT and WebVTT subtitles.

The cues are parsed here because pysubs2 reads WebVTT as SRT: identifiers and comments become text,
and a line with two inline timestamps becomes a cue.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from cinevox_science.errors import InputError
from cinevox_science.formats.words import TimedWord, parse_timestamp, spread_words

TIMING_LINE = re.compile(r"\s*(-?\d+:[\d:.,]+)\s*(?:[-–—]+ ?>|→)\s*(-?[\d:.,]*)")
_MALFORMED_TIMING_LINE = re.compile(r".*\d\s*-->|\s*\d+:\d+:\d+[.,]\d+\s")
_METADATA_BLOCK = re.compile(r"(?:^|\n\n)(?:NOTE|STYLE|REGION|WEBVTT)(?!\S)[^\n]*(?:\n[^\n]+)*")
_INLINE_TIMESTAMP = re.compile(r"<(\d+:[\d:.]+)>")
# While the text is cleaned, inline timestamp i is the private-use character _FIRST_MARKER + i.
_FIRST_MARKER = 0xF0000
_MARKER = re.compile("[\U000f0000-\U000ffffd]")
_MARKUP = re.compile(r"<rt>[^<]*|< ?/? ?[A-Za-z][^<>]*>|\{[^{}]*\}")
_INVISIBLE_CHARACTER = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
_DESCRIPTION = re.compile(
    r"\[[^\[\]]*\]|\([^()]*\)|\uff08[^\uff08\uff09]*\uff09|(?<!\S)\*[^*]+\*(?!\S)|[♪♫♬♩]"
)
_SPEAKER_CHANGE = re.compile(r"^\s*(?:>>+|[-\u2010–—]+(?!\d))?\s*:?\s*")
_SPEAKER_LABEL = re.compile(r"([^\W\d][\w.'\u2019#& -]{0,30}):(?:\s+|$)")
_CLOSING_PUNCTUATION = re.compile(r"[?!.,:;…»%]+")
_MAX_ROLLING_GAP_SECONDS = 0.25
_MIN_ROLLING_FRACTION = 0.4
_MAX_CUE_CHARACTER_COUNT = 20_000


@dataclass
class _Token:
    """A word. `start` and `end` are in seconds if inline timestamps give them."""

    text: str
    starts_line: bool
    start: float | None = None
    end: float | None = None


@dataclass(frozen=True)
class _RawCue:
    start: float
    end: float
    lines: tuple[str, ...]
    inline_times: tuple[float, ...]


@dataclass(frozen=True)
class _Cue:
    start: float
    end: float
    tokens: list[_Token]


def read_subtitles(lines: Sequence[str]) -> tuple[list[TimedWord], bool, list[str]]:
    """Return the words, whether the times of any are interpolated, and notes."""
    raw_cues = sorted(dict.fromkeys(_iter_cues(lines)), key=lambda cue: cue.start)
    labels = _find_speaker_labels(raw_cues)
    cues = [_Cue(c.start, c.end, _tokenize_cue(c, labels)) for c in raw_cues]
    cues, notes = [cue for cue in cues if cue.tokens], []
    if labels:
        notes.append(f"The speaker labels {', '.join(sorted(labels)[:10])} are excluded.")
    overlaps = [_count_repeated_words(previous, cue) for previous, cue in pairwise(cues)]
    # Dialogue repeats itself too, but not in a large fraction of its cues.
    if sum(map(bool, overlaps)) >= max(2, _MIN_ROLLING_FRACTION * len(overlaps)):
        cues = _remove_repeated_words(cues, overlaps)
        notes.append("The captions are rolling: words that repeat the previous cue count once.")
    words, is_interpolated = [], False
    for cue, next_cue in zip(cues, [*cues[1:], None], strict=False):
        # Automatic captions remain on screen while the next cue is spoken.
        end = next_cue.start if next_cue and cue.start < next_cue.start < cue.end else cue.end
        for texts, start, stop in _iter_timed_groups(cue.tokens, cue.start, end):
            words += spread_words(texts, start, stop)
            is_interpolated |= len(texts) > 1
    return words, is_interpolated, notes


def _iter_cues(lines: Sequence[str]) -> Iterator[_RawCue]:
    indices = []
    for index, line in enumerate(lines):
        if TIMING_LINE.match(line):
            indices.append(index)
        elif _MALFORMED_TIMING_LINE.match(line):
            raise _build_timing_error(index, line)
    preamble = "\n".join(lines[: indices[0]]).strip()
    is_webvtt, is_numbered = "WEBVTT" in preamble, preamble.rpartition("\n")[2].isdigit()
    for index, next_index in pairwise([*indices, len(lines)]):
        match = TIMING_LINE.match(lines[index])
        assert match is not None
        start, end = parse_timestamp(match[1]), parse_timestamp(match[2])
        if start is None or end is None or end < start:
            raise _build_timing_error(index, lines[index])
        body = [line.strip() for line in lines[index + 1 : next_index]]
        if next_index < len(lines):
            body = _remove_identifier(body, is_webvtt, is_numbered)
        if len(text := "\n".join(body)) > _MAX_CUE_CHARACTER_COUNT:
            raise InputError(
                f"The cue at line {index + 1} has {len(text):,} characters; the limit is "
                f"{_MAX_CUE_CHARACTER_COUNT:,}."
            )
        if is_webvtt:
            text = _METADATA_BLOCK.sub("", f".\n{text}")[2:]
        yield _RawCue(start, end, *_clean_text(text, start))


def _build_timing_error(index: int, line: str) -> InputError:
    return InputError(
        f"Line {index + 1} of the subtitles is {line.strip()!r:.80}; expected a start and a later "
        "end, such as 00:01:02,500 --> 00:01:04,000."
    )


def _remove_identifier(body: list[str], is_webvtt: bool, is_numbered: bool) -> list[str]:
    """Remove the next cue's number or name from the lines that precede its timing line."""
    if is_webvtt and len(body) > 1 and body[-1] and not body[-2]:
        return body[:-1]
    while is_numbered and body and not body[-1]:
        body = body[:-1]
    return body[:-1] if body and body[-1].lstrip("\ufeff").isdigit() else body


def _clean_text(text: str, start: float) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Return the lines without markup and sound descriptions, and the inline times."""
    times: list[float] = []

    def mark_timestamp(match: re.Match[str]) -> str:
        times.append(parse_timestamp(match[1]) or start)
        return chr(_FIRST_MARKER + len(times) - 1)

    text = _INLINE_TIMESTAMP.sub(mark_timestamp, _MARKER.sub("", text))
    text = re.sub(r"\\[Nn]|<br ?/?>", "\n", text).replace("\\h", " ")
    text = _INVISIBLE_CHARACTER.sub("", html.unescape(_MARKUP.sub("", text)))
    lines = (_SPEAKER_CHANGE.sub("", line) for line in _DESCRIPTION.sub(" ", text).split("\n"))
    return tuple(filter(None, lines)), tuple(times)


def _find_speaker_labels(cues: Sequence[_RawCue]) -> set[str]:
    """Return the names before a colon that are in upper case, or capitalized and recurring."""
    matches = (_SPEAKER_LABEL.match(line) for cue in cues for line in cue.lines)
    counts = Counter(match[1].strip() for match in matches if match)
    return {
        label
        for label, count in counts.items()
        if len(parts := label.split()) <= 3
        and (label.isupper() or (count > 1 and not any(part[0].islower() for part in parts)))
    }


def _tokenize_cue(cue: _RawCue, speaker_labels: set[str]) -> list[_Token]:
    def get_time(character: str) -> float | None:
        index = ord(character) - _FIRST_MARKER
        return cue.inline_times[index] if 0 <= index < len(cue.inline_times) else None

    tokens: list[_Token] = []
    next_start = None
    for line in cue.lines:
        label, line_start = _SPEAKER_LABEL.match(line), len(tokens)
        for part in line[
            label.end() if label and label[1].strip() in speaker_labels else 0 :
        ].split():
            text, start, end = _MARKER.sub("", part), get_time(part[0]), get_time(part[-1])
            if text == "&" or any(map(str.isalnum, text)):
                start = next_start if start is None else start
                tokens.append(_Token(text, len(tokens) == line_start, start, end))
                next_start = None
            elif tokens and _CLOSING_PUNCTUATION.fullmatch(text):
                tokens[-1].text += text
            next_start = next_start if end is None else end
    return tokens


def _count_repeated_words(previous: _Cue, cue: _Cue) -> int:
    """Count the leading words of `cue` that are the last lines of `previous`."""
    if cue.start - previous.end > _MAX_ROLLING_GAP_SECONDS:
        return 0
    previous_texts, texts = ([token.text for token in c.tokens] for c in (previous, cue))
    for index, token in enumerate(previous.tokens):
        count = len(previous_texts) - index
        if token.starts_line and previous_texts[index:] == texts[:count]:
            return count
    return 0


def _remove_repeated_words(cues: Sequence[_Cue], overlaps: Sequence[int]) -> list[_Cue]:
    result = [cues[0]]
    for (previous, cue), overlap in zip(pairwise(cues), overlaps, strict=True):
        if overlap < len(cue.tokens):
            result.append(replace(cue, tokens=cue.tokens[overlap:]))
        elif overlap == len(previous.tokens) == len(result[-1].tokens):
            # The same text continues, as in captions that highlight one word at a time.
            result[-1] = replace(result[-1], end=cue.end)
    return result


def _iter_timed_groups(
    tokens: Sequence[_Token], start: float, end: float
) -> Iterator[tuple[list[str], float, float]]:
    """Yield the words between consecutive known times, with those times."""
    indices = [i for i, token in enumerate(tokens) if i == 0 or token.start is not None]
    for first, last in pairwise([*indices, len(tokens)]):
        start = min(max(tokens[first].start or start, start), end)
        next_start = tokens[last].start if last < len(tokens) else None
        stop = min(max(tokens[last - 1].end or next_start or end, start), end)
        yield [token.text for token in tokens[first:last]], start, stop
