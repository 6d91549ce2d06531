"""The database's clock, the only time source that is common to all hosts."""

from typing import Any

from sqlalchemy import Double
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement


class CurrentTime(FunctionElement[float]):
    """Unix time in seconds."""

    type = Double()
    inherit_cache = True


@compiles(CurrentTime, "sqlite")
def _compile_for_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(CurrentTime, "postgresql")
def _compile_for_postgres(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"
