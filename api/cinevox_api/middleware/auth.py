"""Checks the API key and the size before a request's body is read. Access is denied by default."""

import asyncio
import zlib

from fastapi import Depends
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cinevox_api.batching import BatchLoader
from cinevox_api.error_handlers import build_problem_response
from cinevox_api.readiness import AUTHENTICATION_TIMEOUT_SECONDS
from cinevox_services.backend import Backend
from cinevox_services.db.database import DATABASE_CONNECTION_ERRORS
from cinevox_services.errors import RequestError, UnauthorizedError, UnavailableError
from cinevox_services.keys import Credential, get_grants
from cinevox_services.request_context import KEY_ID, MAX_BODY_BYTES

# `/login` and `/logout` validate their own credentials, and read no body.
_PUBLIC_PATHS = ("/", "/health", "/docs", "/openapi.json", "/login", "/logout")
_UPLOAD_PATHS = (
    "/videos",
    "/features/upload",
    "/recordings",
    "/networks",
    "/atlases",
    "/models/import",
)
_MAX_JSON_BYTES = 16 * 2**20


class AuthMiddleware:
    openapi_security = Depends(HTTPBearer(auto_error=False, scheme_name="API key"))

    def __init__(self, app: ASGIApp, backend: Backend) -> None:
        self._app = app
        self._backend = backend
        self._grant_loader = BatchLoader(backend.database, get_grants)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_public(scope["path"]):
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        is_upload = scope["path"] in _UPLOAD_PATHS or scope["path"].startswith("/uploads/")
        max_bytes = self._backend.settings.max_upload_bytes if is_upload else _MAX_JSON_BYTES
        MAX_BODY_BYTES.set(max_bytes)
        received_bytes = 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            _check_size(received_bytes, max_bytes)
            return message

        try:
            await self._authorize_request(_get_required_role(scope), request)
            _check_size(int(request.headers.get("content-length", 0)), max_bytes)
        except (RequestError, HTTPException, *DATABASE_CONNECTION_ERRORS) as error:
            return await build_problem_response(error)(scope, receive, send)
        return await self._app(scope, receive_with_limit, send)

    async def _authorize_request(self, required_role: str, request: HTTPConnection) -> None:
        cookie = "".join(request.cookies.get(name, "") for name in get_cookie_names(request))
        if cookie and required_role == "read" and "authorization" not in request.headers:
            credential = Credential(cookie, is_cookie=True)
        else:
            credential = Credential(get_bearer_token(request))
        timeout = AUTHENTICATION_TIMEOUT_SECONDS if request.scope["path"] == "/ready" else None
        try:
            async with asyncio.timeout(timeout):
                grant = await self._grant_loader.load_value(credential)
        except TimeoutError:
            raise UnavailableError("Not ready: no response from the database.") from None
        KEY_ID.set(credential.require_role(required_role, grant).key_id)


def get_bearer_token(request: HTTPConnection) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise UnauthorizedError("Send your key in the header `Authorization: Bearer KEY`.")
    return secret.strip()


def get_cookie_names(request: HTTPConnection) -> tuple[str, str]:
    """Return the names of the credential's HttpOnly half and of its script-accessible half.

    They are specific to the host and port, since browsers do not scope cookies by port.
    """
    name = f"cinevox-{zlib.crc32(request.headers.get('host', '').encode()):x}"
    return name, f"{name}-script"


def _is_public(path: str) -> bool:
    return path in _PUBLIC_PATHS or path.startswith("/page/")


def _get_required_role(scope: Scope) -> str:
    if scope["path"].split("/")[1:2] == ["keys"]:
        return "admin"
    return "read" if scope["method"] in ("GET", "HEAD") else "write"


def _check_size(byte_count: int, max_bytes: int) -> None:
    # FastAPI's body parser propagates only `HTTPException`.
    if byte_count > max_bytes:
        message = f"A body of {byte_count:,} bytes or more is larger than the limit, {max_bytes:,}."
        raise HTTPException(413, message)
