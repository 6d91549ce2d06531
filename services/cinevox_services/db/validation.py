"""Validation of every value that the ORM writes, so that no row can break a later response.

Core statements on tables are not checked: backups and migrations copy rows as they are.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Integer, event, inspect
from sqlalchemy.orm import Mapper, ORMExecuteState, Session

from cinevox_services.errors import RequestError

# UTF-8 cannot encode a surrogate, and Postgres cannot store NUL in text.
_INVALID_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_INVALID_JSON_ESCAPE = re.compile(r"\\u(?:0000|d[89a-f])")
_MAX_DEPTH = 32
# Never serialized in a response, and may contain an infinite loss or a 128-bit generator state.
_UNCHECKED_COLUMNS = {("jobs", "checkpoint")}


class ValidatingSession(Session):
    """Raises `RequestError` for a value that cannot be stored, or cannot be returned as JSON."""


def escape_invalid_characters(text: str) -> str:
    """Replace NUL and surrogates by their backslash escapes. Distinct names stay distinct."""
    return _INVALID_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def parse_stored_json(text: str | bytes) -> Any:
    """Parse a JSON column. Rows that predate validation may contain invalid characters."""
    text = text.decode() if isinstance(text, bytes) else text
    value = json.loads(text)
    return _escape_strings(value) if _INVALID_JSON_ESCAPE.search(text) else value


def _escape_strings(value: Any) -> Any:
    match value:
        case str():
            return escape_invalid_characters(value)
        case list():
            return [_escape_strings(element) for element in value]
        case dict():
            return {_escape_strings(key): _escape_strings(child) for key, child in value.items()}
    return value


@event.listens_for(ValidatingSession, "before_flush")
def _validate_flush(session: Session, *_: Any) -> None:
    for row in (*session.new, *session.dirty):
        state = inspect(row)
        changes = {name: state.dict[name] for name in state.dict.keys() - state.unmodified}
        _validate_row(state.mapper, changes)


@event.listens_for(ValidatingSession, "do_orm_execute")
def _validate_bulk_statement(state: ORMExecuteState) -> None:
    if (state.is_insert or state.is_update) and state.bind_mapper and state.parameters:
        rows = state.parameters
        for values in [rows] if isinstance(rows, Mapping) else rows:
            _validate_row(state.bind_mapper, values)


def _validate_row(mapper: Mapper[Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        column = mapper.columns.get(name)
        if column is None or (column.table.name, name) in _UNCHECKED_COLUMNS:
            continue
        is_32_bit = type(value) is int and type(column.type) is Integer
        if violation := _find_violation(value, 32 if is_32_bit else 64, _MAX_DEPTH):
            model_name = mapper.class_.__name__.lower()
            raise RequestError(f"The {model_name} cannot be stored: {name}{violation}.")


def _find_violation(value: Any, integer_bits: int, max_depth: int) -> str | None:
    """Describe the first invalid element of `value`, beginning with its subscripts."""
    if isinstance(value, str):
        if match := _INVALID_CHARACTER.search(value):
            return f" is {value!r:.80}, which contains the invalid character U+{ord(match[0]):04X}"
    elif isinstance(value, float):
        if not math.isfinite(value):
            return f" is {value}; expected a finite number"
    elif isinstance(value, int):
        if not -(2 ** (integer_bits - 1)) <= value < 2 ** (integer_bits - 1):
            return f" is outside the range of a {integer_bits}-bit integer"
    elif isinstance(value, dict | list | tuple):
        if max_depth == 0:
            return f" is nested more than {_MAX_DEPTH} levels deep"
        for key, element in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str) and (violation := _find_violation(key, integer_bits, 0)):
                return f" has a key that{violation}"
            if violation := _find_violation(element, integer_bits, max_depth - 1):
                return f"[{key!r:.80}]{violation}"
    return None
