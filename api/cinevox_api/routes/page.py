"""The web page's files."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_PAGE_DIRECTORY = Path(__file__).parents[1] / "page"
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; connect-src 'self' data: blob:; "
    "object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# Browsers must revalidate, or after an upgrade they would mix cached scripts with new ones.
_HEADERS = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"}


class _PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_HEADERS)
        return response


def mount_page(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def get_index() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "index.html", headers=_HEADERS)

    app.mount("/page", _PageFiles(directory=_PAGE_DIRECTORY))
