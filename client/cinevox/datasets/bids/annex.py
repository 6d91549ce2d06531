"""Read files whose content git-annex or Git LFS may not have fetched."""

import json
from pathlib import Path
from typing import Any

from cinevox.datasets.dataset import read_text
from cinevox.errors import Refused, convert_read_errors

_POINTER_PREFIXES = (b"/annex/objects/", b"version https://git-lfs")


class NotFetchedError(Exception):
    """The path in `args` is a placeholder for content that was not downloaded."""


def require_content(path: Path) -> Path:
    """Return `path`, unless it is a dangling link or a git-annex or Git LFS pointer file."""
    if path.is_symlink() and not path.exists():
        raise NotFetchedError(path)
    with convert_read_errors(path):
        is_small_file = path.is_file() and path.stat().st_size < 1024
        if is_small_file and path.read_bytes().startswith(_POINTER_PREFIXES):
            raise NotFetchedError(path)
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_fetched_text(path))
    except ValueError as error:
        raise Refused(f"{path} is not a JSON object: {error}.") from error
    if not isinstance(content, dict):
        raise Refused(f"{path} is not a JSON object, but a {type(content).__name__}.")
    return content


def read_fetched_text(path: Path) -> str:
    """Undecodable bytes are replaced, because they usually occur in unused fields."""
    return read_text(require_content(path), errors="replace")
