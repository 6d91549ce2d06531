"""Transfers by the tus protocol, which continue after a dropped connection or in a new process."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod
from typing import IO, Any

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception

from cinevox.connection import Connection
from cinevox.errors import CinevoxError, Refused, Unreachable

CHUNK_BYTES = 16 * 2**20
_ROUTE = "/uploads"
_PROTOCOL_HEADERS = {"Tus-Resumable": "1.0.0"}
# A connection that drops without a FIN is detected only by its silence.
_TIMEOUT = httpx.Timeout(60, connect=10)
_MAX_FAILURE_COUNT = 10
_MAX_BACKOFF_SECONDS = 30


class ResumableTransfer:
    """The large files of one upload form. `on_progress` receives the total of their offsets."""

    def __init__(self, connection: Connection, on_progress: Callable[[int], None]) -> None:
        self._connection, self._on_progress = connection, on_progress
        self._offsets: dict[str, int] = {}
        self._upload_ids: set[str] = set()
        self._failure_count, self.has_failed = 0, False

    def send_file(self, file: IO[bytes], sha256: str) -> str:
        """Complete this key's upload with the hash `sha256`, or a new one, and return its id."""
        # Imported here because it loads aiohttp and requests.
        from tusclient.client import TusClient
        from tusclient.exceptions import TusCommunicationError

        size_bytes = file.seek(0, os.SEEK_END)
        matches = [
            (upload["offset"], f"{_ROUTE}/{upload['id']}")
            for upload in self._connection.request("GET", _ROUTE, timeout=_TIMEOUT).json()["items"]
            if (upload["metadata"].get("sha256"), upload["size_bytes"]) == (sha256, size_bytes)
        ]
        uploader = TusClient(_ROUTE).uploader(
            file_stream=file,
            url=max(matches)[1] if matches else None,
            metadata={"sha256": sha256},
            chunk_size=CHUNK_BYTES,
            session=_Session(self._connection),
        )
        while True:
            if uploader.offset > self._offsets.get(sha256, 0):
                self._offsets[sha256], self._failure_count = uploader.offset, 0
                self._on_progress(sum(self._offsets.values()))
            if uploader.offset == size_bytes:
                self._upload_ids.add(upload_id := _get_upload_id(str(uploader.url)))
                return upload_id
            try:
                uploader.upload_chunk()  # type: ignore[no-untyped-call]
            except TusCommunicationError as error:
                raise Refused(f"The upload cannot continue. {error}.") from error

    def run_with_retry(self, send_form: Callable[[], str]) -> str:
        """Call `send_form` until it succeeds, or fails repeatedly with no offset advancing. After
        a success, delete the server's uploads."""

        def count_failure(_: RetryCallState) -> bool:
            self._failure_count, self.has_failed = self._failure_count + 1, True
            return self._failure_count >= _MAX_FAILURE_COUNT

        self._connection.get(_ROUTE)  # Fails at once if there is no server, or no valid key.
        resource_id = Retrying(
            retry=retry_if_exception(_is_transient),
            stop=count_failure,
            wait=lambda _: min(2**self._failure_count, _MAX_BACKOFF_SECONDS),
            reraise=True,
        )(send_form)
        for upload_id in self._upload_ids:
            with suppress(CinevoxError):  # The upload expires anyway.
                route = f"{_ROUTE}/{upload_id}"
                self._connection.request("DELETE", route, headers=_PROTOCOL_HEADERS)
        return resource_id


def _is_transient(error: BaseException) -> bool:
    """404 and 409 occur if another process of this key sends or deletes the same upload."""
    if isinstance(error, Refused):
        return error.status in (404, 409)
    return isinstance(error, Unreachable) and error.status in (None, 502, 503, 504)


def _get_upload_id(url: str) -> str:
    return url.rpartition("/")[2]


class _Session:
    """The part of `requests.Session` that tuspy calls. With it, tuspy uses the connection's key,
    address, proxy and certificates, whatever host a `Location` header names."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def request(
        self, method: str, url: str, headers: dict[str, str], data: bytes | None = None, **_: Any
    ) -> httpx.Response:
        route = _ROUTE if method == "POST" else f"{_ROUTE}/{_get_upload_id(url)}"
        return self._connection.request(
            method, route, headers=headers, content=data, timeout=_TIMEOUT
        )

    head = partialmethod(request, "HEAD")
    patch = partialmethod(request, "PATCH")
    post = partialmethod(request, "POST")
