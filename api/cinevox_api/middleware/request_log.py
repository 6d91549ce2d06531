"""Assigns each request an id, which appears in its response headers and its log lines."""

import logging
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import bind_contextvars, clear_contextvars

_log = logging.getLogger(__name__)


class RequestLogMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, start_time = secrets.token_hex(8), time.perf_counter()
        clear_contextvars()
        bind_contextvars(request_id=request_id)

        async def send_and_log(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                # Successful GET requests are not logged, since polling would dominate the log.
                if scope["method"] != "GET" or message["status"] >= 400:
                    fields = {"method": scope["method"], "path": scope["path"]}
                    fields["status"] = message["status"]
                    fields["seconds"] = round(time.perf_counter() - start_time, 3)
                    _log.info("Request completed", extra=fields)
            await send(message)

        await self._app(scope, receive, send_and_log)
