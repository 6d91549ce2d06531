"""SQL for sets of any size, on SQLite and Postgres.

Each query has one JSON bind parameter, whereas a plain `in_` list can exceed the limit on the
parameter count. Use it in `in_` or in `from_select`.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import JSON, Label, Select, String, bindparam, literal_column, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


def select_strings(values: Iterable[str]) -> Select[str]:
    """Build a query with one row for each of `values`."""
    rows = _JsonRows(bindparam(None, [(value,) for value in values], JSON))
    return select(_get_column(0)).select_from(rows.alias())


def select_pairs(pairs: Iterable[tuple[str, str]]) -> Select[str, str]:
    """Build a query with one row of two columns for each of `pairs`."""
    rows = _JsonRows(bindparam(None, list(pairs), JSON))
    return select(_get_column(0), _get_column(1)).select_from(rows.alias())


def _get_column(index: int) -> Label[str]:
    return literal_column(f"value ->> {index}", String).label(f"column_{index}")


class _JsonRows(FunctionElement[str]):
    """A table-valued function whose column `value` has the elements of a JSON array."""

    inherit_cache = True


@compiles(_JsonRows)
def _compile_json_rows(element: _JsonRows, compiler: SQLCompiler, **options: Any) -> str:
    function = "json_each" if compiler.dialect.name == "sqlite" else "json_array_elements"
    return f"{function}({compiler.process(element.clauses, **options)})"
