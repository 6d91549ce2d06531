"""The words of a transcript."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class TimedWord(NamedTuple):
    """`text` keeps its case and punctuation. The times are in seconds on the stimulus's clock,
    and `duration` may be 0."""

    text: str
    onset: float
    duration: float


def spread_words(texts: Sequence[str], start: float, end: float) -> list[TimedWord]:
    """Divide the seconds from `start` to `end` equally between `texts`."""
    duration = (end - start) / max(len(texts), 1)
    return [TimedWord(text, start + i * duration, duration) for i, text in enumerate(texts)]


def parse_timestamp(text: str) -> float | None:
    """Return the seconds of `[hours:]minutes:seconds[.fraction]`, or None for other text."""
    if not (match := re.fullmatch(r"(?:(\d{1,4}):)?(\d{1,3}):([0-5]?\d(?:[.,]\d+)?)", text)):
        return None
    return 3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3].replace(",", "."))


def encode_words(words: Iterable[TimedWord]) -> bytes:
    """Serialize words for storage. Equal words have equal bytes."""
    return json.dumps(list(words)).encode()


def decode_words(content: bytes) -> tuple[TimedWord, ...]:
    return tuple(TimedWord(*fields) for fields in json.loads(content))
