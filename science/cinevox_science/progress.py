"""Long-running functions report the completed fraction to a callback, which may raise to cancel."""

from collections.abc import Callable

Progress = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """The default callback."""


def scale_progress(progress: Progress, start: float, stop: float) -> Progress:
    """Return the callback of a step that advances `progress` from `start` to `stop` (fractions)."""
    return lambda fraction: progress(start + (stop - start) * fraction)
