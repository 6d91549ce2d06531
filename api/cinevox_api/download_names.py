"""File names of downloads. They are ASCII, so they are safe in headers and on every file system."""

import re
import unicodedata

from cinevox_services.db.models import Result
from cinevox_services.schemas.base import StoredResult, get_models, get_subject

_MAX_PREFIX_LENGTH = 150
_ID_SUFFIX_LENGTH = 8


def build_filename(result: Result | StoredResult, filename: str) -> str:
    """Prefix `filename` with the result's title, and with its subject and models unless the title
    has them. The prefix has no period, so a file's suffix starts at the first one."""
    subject, models = get_subject(result.naming), get_models(result.naming)
    texts = dict.fromkeys(filter(None, [subject, *(model.label for model in models[:1])]))
    title = f"-{_convert_to_slug(result.title)}-"
    parts = [text for text in texts if f"-{_convert_to_slug(text)}-" not in title] + [result.title]
    prefix = "_".join(filter(None, map(_convert_to_slug, parts)))
    is_lossy = any(c.isalnum() and not _convert_to_slug(c) for part in parts for c in part)
    if is_lossy or not 0 < len(prefix) <= _MAX_PREFIX_LENGTH:
        id_suffix = _convert_to_slug(result.id)[-_ID_SUFFIX_LENGTH:]
        prefix = f"{prefix[:_MAX_PREFIX_LENGTH]}_{id_suffix}".lstrip("_-")
    return f"{prefix}_{sanitize_download_name(filename)}"


def sanitize_download_name(filename: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", filename)


def _convert_to_slug(text: str) -> str:
    """Remove accents, and replace each sequence of other non-alphanumeric characters by `-`."""
    decomposed = unicodedata.normalize("NFKD", text)
    letters = "".join(character for character in decomposed if not unicodedata.combining(character))
    return re.sub(r"[^A-Za-z0-9]+", "-", letters).strip("-")
