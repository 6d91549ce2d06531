"""An HTTP connection to one server, which converts error responses to exceptions."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from cinevox.errors import NotAllowed, Refused, Unreachable

Json = dict[str, Any]

_RETRY_TIMEOUT_SECONDS = 120


class Connection:
    def __init__(self, url: str | None, key: str | None) -> None:
        self.url = url or os.environ.get("CINEVOX_URL") or "http://127.0.0.1:8000"
        if not self.url.startswith(("http://", "https://")):
            raise Unreachable(f"The server URL {self.url!r} must begin with http:// or https://.")
        is_local = httpx.URL(self.url).host in ("127.0.0.1", "localhost", "::1")
        key = key or os.environ.get("CINEVOX_API_KEY") or _read_local_key(is_local)
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key.strip()}"},
            timeout=httpx.Timeout(None, connect=10),
            trust_env=not is_local,
            # Loading certificates takes longer than a local request.
            verify=not (is_local and self.url.startswith("http:")),
        )

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def stream_response(self, method: str, route: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, route, **options) as response:
                _raise_for_status(response)
                yield response
        except httpx.TransportError as error:
            message = f"No response from {self.url} ({error}). Is `cinevox serve` running?"
            raise Unreachable(message) from error

    def request(self, method: str, route: str, **options: Any) -> httpx.Response:
        with self.stream_response(method, route, **options) as response:
            response.read()
            return response

    def get(self, route: str, **query: Any) -> Json:
        return dict(self.request("GET", route, params=drop_none_values(query) or None).json())

    def iter_resources(self, route: str, **query: Any) -> Iterator[Json]:
        """Yield the resources on all pages of a collection."""
        page = self.get(route, limit=1000, **query)
        yield from page["items"]
        while page["next"]:
            page = self.get(route, limit=1000, cursor=page["next"], **query)
            yield from page["items"]

    def get_with_retry(self, route: str, should_abort: Callable[[], bool] = lambda: False) -> Json:
        """Retry a GET while the server is unavailable, until the timeout or `should_abort`."""

        def is_retryable(error: BaseException) -> bool:
            return isinstance(error, Unreachable) and not should_abort()

        return Retrying(
            retry=retry_if_exception(is_retryable),
            stop=stop_after_delay(_RETRY_TIMEOUT_SECONDS),
            wait=wait_fixed(0.1),
            reraise=True,
        )(self.get, route)


def drop_none_values(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _raise_for_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    detail = f"{response.status_code} {response.reason_phrase}"
    if response.headers.get("content-type") == "application/problem+json" and response.content:
        detail = response.json()["detail"]
    if response.status_code in (401, 403):
        raise NotAllowed(detail)
    raise (Unreachable if response.is_server_error else Refused)(detail, response.status_code)


def _read_local_key(is_local: bool) -> str:
    """Read the key that `cinevox serve` generated. It is never sent to a remote host."""
    path = Path(os.environ.get("CINEVOX_DATA") or "~/.cinevox").expanduser() / "api-key"
    if not (is_local and path.exists()):
        raise NotAllowed("No key: pass `key`, set CINEVOX_API_KEY, or start `cinevox serve`.")
    return path.read_text()
