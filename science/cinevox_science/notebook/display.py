"""HTML for a notebook's output cell. All text is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from numbers import Integral, Real
from typing import Any

from cinevox_science.notebook.axes import ResultView, describe_axes
from cinevox_science.notebook.conversion import find_tables, flatten_mapping

_MAX_ROW_COUNT = 20
_MAX_LISTED_COUNT = 10


def format_html(view: ResultView) -> str:
    tables = find_tables(view)
    summary = flatten_mapping({k: v for k, v in view.summary.items() if k not in tables})
    facts = [(key, value) for key, value in summary if value not in (None, [], (), "")]
    arrays = [
        (name, " × ".join(f"{a.name} ({len(a.labels):,})" for a in describe_axes(view, name)))
        for name in view.arrays
    ]
    parts = [
        f"<h4>{_format_cell(view.title)}</h4>",
        *(f"<p><em>{_format_cell(note)}</em></p>" for note in view.notes),
        _format_table("summary", ("key", "value"), facts, is_open=True),
        _format_table("arrays", ("name", "dimensions"), arrays, is_open=True),
    ]
    for name, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[row.get(column) for column in columns] for row in rows[:_MAX_ROW_COUNT]]
        caption = name + f" (first {_MAX_ROW_COUNT} of {len(rows):,})" * (len(cells) < len(rows))
        parts.append(_format_table(caption, columns, cells))
    # These classes stop MathJax from typesetting text between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _format_table(
    caption: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], is_open: bool = False
) -> str:
    if not rows:
        return ""
    body = "".join(_format_row("td", row) for row in rows)
    return (
        f"<details{' open' * is_open}><summary>{escape(caption)}</summary><table>"
        f"<thead>{_format_row('th', columns)}</thead><tbody>{body}</tbody></table></details>"
    )


def _format_row(tag: str, values: Iterable[Any]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_format_cell(value)}</{tag}>' for value in values)}</tr>"


def _format_cell(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, Mapping):
        return _format_cell([f"{key}={item}" for key, item in value.items()])
    if isinstance(value, list | tuple):
        cells = [*map(_format_cell, value[:_MAX_LISTED_COUNT])]
        return ", ".join(cells + ["…"] * (len(value) > _MAX_LISTED_COUNT))
    if isinstance(value, Real) and not isinstance(value, bool):
        is_whole = isinstance(value, Integral) or abs(float(value)) >= 1000
        return f"{float(value):,.0f}" if is_whole else f"{float(value):.4g}"
    return escape(str(value))
