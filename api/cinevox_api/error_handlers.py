"""Conversion of every exception to an RFC 9457 problem response."""

import json
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from obstore.exceptions import GenericError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from cinevox_science.errors import InputError
from cinevox_services.db.database import DATABASE_CONNECTION_ERRORS
from cinevox_services.db.validation import escape_invalid_characters
from cinevox_services.errors import Dependent, DependentsError, RequestError
from cinevox_services.storage.store import is_disk_full

_MEDIA_TYPE = "application/problem+json"
_HANDLED_ERRORS = (
    *(RequestError, InputError, RequestValidationError, HTTPException, GenericError),
    *(*DATABASE_CONNECTION_ERRORS, RecursionError, UnicodeEncodeError, Exception),
)


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    dependents: list[Dependent] = Field(
        default=[], description="With 409: up to 100 resources that block the request."
    )


def _build_problem_schema() -> dict[str, Any]:
    """The schema is embedded in each route, where a reference to its `$defs` would not resolve."""
    schema = Problem.model_json_schema()
    schema["properties"]["dependents"]["items"] = schema.pop("$defs")["Dependent"]
    return schema


_PROBLEM_CONTENT = {_MEDIA_TYPE: {"schema": _build_problem_schema()}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "Rejected; `detail` has the reason.", "content": _PROBLEM_CONTENT},
    "5XX": {"description": "Server error; retry the request.", "content": _PROBLEM_CONTENT},
}


def install_error_handlers(app: FastAPI) -> None:
    async def handle_error(_: Request, error: Exception) -> Response:
        return build_problem_response(error)

    for error_type in _HANDLED_ERRORS:
        app.add_exception_handler(error_type, handle_error)


def build_problem_response(error: Exception) -> Response:
    status, detail = _get_status_and_detail(error)
    headers = dict(getattr(error, "headers", None) or {})
    if status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    detail = escape_invalid_characters(detail)
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    if isinstance(error, DependentsError):
        problem.dependents = list(error.dependents)
    body = problem.model_dump(exclude=None if problem.dependents else {"dependents"})
    return Response(json.dumps(body), status, headers, _MEDIA_TYPE)


def _get_status_and_detail(error: Exception) -> tuple[int, str]:
    match error:
        case RequestError():
            return error.status, str(error)
        case InputError():
            return 422, str(error)
        case RequestValidationError():
            return 422, "; ".join(map(_format_validation_error, error.errors()[:5])) + "."
        case HTTPException(status_code=507):
            return error.status_code, error.detail
        case _ if is_disk_full(error.__cause__ or error):
            return 507, "The server's disk is full. Nothing was stored; free some space."
        case HTTPException(__cause__=RecursionError()) | RecursionError():
            return 422, "The request contains JSON or a file that is nested too deeply."
        case UnicodeEncodeError(encoding="utf-8"):
            code_point = ord(error.object[error.start])
            return 422, f"The request contains the invalid character U+{code_point:04X}."
        case HTTPException(__cause__=ValueError() as cause):
            return 422, f"The body cannot be parsed: {cause}."
        case HTTPException():
            return error.status_code, error.detail
        case _ if isinstance(error, DATABASE_CONNECTION_ERRORS):
            return 503, "The database is unavailable. Try again shortly."
        case GenericError():
            return 503, "The object store is unavailable. Try again shortly."
    return 500, "Internal server error. The server's log has the details."


def _format_validation_error(error: dict[str, Any]) -> str:
    # Pydantic includes union member names in `loc`; they are not field names.
    path = [str(part) for part in error["loc"][1:] if not any(c in str(part) for c in "-[")]
    location = ".".join(path) or "the body"
    if error["type"] == "json_invalid":
        return f"{'The body' if location.isdecimal() else location} is not valid JSON"
    if error["type"] == "extra_forbidden":
        return f"{location}: no such field"
    value = error.get("input")
    suffix = f", not {value!r:.80}" if isinstance(value, str | int | float) else ""
    return f"{location}: {error['msg'].removeprefix('Value error, ')}{suffix}"
