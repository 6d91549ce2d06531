"""Determining a surface file's hemisphere from its metadata or file name."""

import re
from collections.abc import Sequence

from cinevox_science.errors import InputError
from cinevox_science.geometry.space import LEFT, RIGHT

# FreeSurfer's lh.aparc.annot, BIDS's hemi-L, and the HCP's 100307.L.aparc.label.gii.
_FILENAME_PATTERNS = {
    LEFT: r"(?i:(?<![a-z])(lh|left)(?![a-z])|hemi-l(?![a-z]))|(^|[._])L\.",
    RIGHT: r"(?i:(?<![a-z])(rh|right)(?![a-z])|hemi-r(?![a-z]))|(^|[._])R\.",
}


def parse_hemisphere(filename: str) -> str | None:
    """Return LEFT or RIGHT, or None if `filename` indicates neither or both."""
    basename = re.split(r"[/\\]", filename)[-1]
    sides = [side for side, pattern in _FILENAME_PATTERNS.items() if re.search(pattern, basename)]
    return sides[0] if len(sides) == 1 else None


def assign_hemispheres(declared_sides: Sequence[str | None]) -> tuple[list[str], list[str]]:
    """Return the structures of `file` and, if present, `right`, and notes.

    `declared_sides` contains each file's hemisphere, or None if it is unknown.
    """
    first, last = declared_sides[0], declared_sides[-1]
    if len(declared_sides) == 1:
        note = "The file does not declare its hemisphere; the left hemisphere was assumed."
        return [first or LEFT], [] if first else [note]
    if first == RIGHT or last == LEFT:
        raise InputError(
            "`file` must be the left hemisphere and `right` the right, but their metadata or file "
            f"names indicate {first or 'no hemisphere'} and {last or 'no hemisphere'}."
        )
    return [LEFT, RIGHT], []
