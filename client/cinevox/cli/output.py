"""Command output: ids, tables or JSON on standard output, and messages on standard error."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import cinevox

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, without progress bars.")]


@contextmanager
def exit_on_error(as_json: bool = False) -> Iterator[None]:
    """Convert a client or I/O error to a message and an exit code."""
    try:
        yield
    except (cinevox.CinevoxError, OSError) as error:
        exit_code = getattr(error, "exit_code", cinevox.Refused.exit_code)
        if as_json:
            print_json({"error": str(error), "exit_code": exit_code})
        print_to_stderr(str(error))
        raise typer.Exit(exit_code) from None


@contextmanager
def open_client(as_json: bool = False) -> Iterator[cinevox.Client]:
    """Open a client for the configured server, and exit on its errors."""
    with exit_on_error(as_json), cinevox.Client(progress=not as_json) as client:
        yield client


def print_to_stderr(*lines: str) -> None:
    for line in lines:
        print(format_value(line), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_resource(resource: dict[str, Any], as_json: bool) -> None:
    """Print the numeric summary and the notes to standard error, and the id to standard output."""
    if as_json:
        return print_json(resource)
    for name, value in get_summary(resource).items():
        if isinstance(value, int | float):
            print_to_stderr(f"{name}: {format_value(value)}")
    if conclusion := resource.get("conclusion"):
        print_to_stderr(conclusion["text"])
    print_to_stderr(*(f"Note: {note}" for note in resource.get("notes", [])))
    return print(resource["id"])


def get_summary(resource: dict[str, Any]) -> dict[str, Any]:
    """Return the summary, without the counts of significant voxels if no test was possible."""
    is_untested = resource.get("conclusion") and not resource["conclusion"]["is_tested"]
    excluded_keys = ("a_better", "b_better") if is_untested else ()
    summary = resource.get("summary", {})
    return {key: value for key, value in summary.items() if key not in excluded_keys}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print one line per row regardless of the terminal's width, so that no id is truncated."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(format_value, row))
    Console(width=sys.maxsize, markup=False, emoji=False).print(table)


def format_value(value: object) -> str:
    """Control characters are replaced, so that a name cannot inject terminal escape sequences."""
    text = "–" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)
