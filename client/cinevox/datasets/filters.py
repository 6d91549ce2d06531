"""Select subjects, sessions and tasks by pattern."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from cinevox.errors import Refused

Patterns = str | Sequence[str] | None
"""Shell-style patterns for labels. A string may contain several, separated by commas."""


def select_labels(labels: Iterable[str], patterns: Patterns, option: str, prefix: str) -> set[str]:
    """Return the `labels` that match any of `patterns`, or all if there are no patterns.

    Each label starts with `prefix`, such as `sub-`, which a pattern may omit.
    """
    labels = set(labels)
    if not patterns:
        return labels
    selected_labels = set()
    for text in (patterns if isinstance(patterns, str) else ",".join(patterns)).split(","):
        pattern = text.strip()
        matches = {label for label in labels if fnmatchcase(label.removeprefix(prefix), pattern)}
        matches |= {label for label in labels if fnmatchcase(label, pattern)}
        if not matches:
            available = ", ".join(sorted(labels)[:20]) + ", …" * (len(labels) > 20)
            raise Refused(f"`{option}` {pattern!r} matches nothing; labels: {available or 'none'}.")
        selected_labels |= matches
    return selected_labels
