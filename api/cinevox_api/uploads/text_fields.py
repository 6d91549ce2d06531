"""Form fields that contain a table or JSON, sent either as text or as a file."""

import re

from fastapi import UploadFile
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError

from cinevox_services.errors import RequestError

TextField = UploadFile | str
_MAX_TEXT_BYTES = 2**24
JSON_LIST_START = re.compile(r"""\[\s*["'\]]""")
_NAME_LIST = TypeAdapter(list[str])


def read_text_field(value: TextField, field_name: str, errors: str = "strict") -> str:
    """Return the text of the field `field_name`. `errors` is passed to `bytes.decode`."""
    if isinstance(value, str):
        return value
    content = value.file.read(_MAX_TEXT_BYTES + 1)
    if len(content) > _MAX_TEXT_BYTES:
        raise RequestError(f"`{field_name}` is larger than the limit of {_MAX_TEXT_BYTES:,} bytes.")
    try:
        return content.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise RequestError(f"`{field_name}` is not UTF-8 text. Save it as UTF-8.") from error


def parse_json_field[ValueT](adapter: TypeAdapter[ValueT], text: str, field_name: str) -> ValueT:
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        errors = [entry | {"loc": ("body", field_name, *entry["loc"])} for entry in error.errors()]
        raise RequestValidationError(errors) from error


def parse_name_list(values: list[str] | None, field_name: str) -> list[str] | None:
    """Parse a form field that is repeated, or else is a JSON list or separated by commas."""
    if values and len(values) == 1:
        is_json = JSON_LIST_START.match(text := values[0].strip())
        values = parse_json_field(_NAME_LIST, text, field_name) if is_json else text.split(",")
    return [name.strip() for name in values or () if name.strip()] or None
