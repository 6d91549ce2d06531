"""Listing the stimulus files of a directory. It imports no decoder, so the client can use it."""

import mimetypes
import re
from pathlib import Path

from cinevox_science.errors import InputError

_MEDIA_TYPES = ("image/", "video/", "audio/")
# The platform's table of media types may lack these.
_MEDIA_SUFFIXES = (".webp", ".mkv", ".m4v", ".m4a", ".ogg", ".ogv", ".flac", ".opus")


def list_media_files(directory: Path) -> dict[str, Path]:
    """Return the image, video and sound files in `directory` and its subdirectories, by relative
    path. Hidden files are excluded. Numbers are sorted by value, so `2.png` precedes `10.png`."""
    paths = {}
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        for path in (parent / name for name in file_names if _is_media_name(name)):
            paths[path.relative_to(directory).as_posix()] = path
    if not paths:
        raise InputError(f"The directory {directory} contains no image, video or sound file.")
    return {name: paths[name] for name in sorted(paths, key=_get_sort_key)}


def group_by_subdirectory(names: list[str]) -> dict[str, list[str]]:
    """Group the relative paths `names` by their first component."""
    groups: dict[str, list[str]] = {}
    for name in names:
        if "/" not in name:
            raise InputError(
                f"`sets` requires a directory with one subdirectory per set, but {name!r} is in "
                "no subdirectory."
            )
        groups.setdefault(name.partition("/")[0], []).append(name)
    return groups


def _is_media_name(name: str) -> bool:
    media_type = mimetypes.guess_type(name)[0] or ""
    is_media = media_type.startswith(_MEDIA_TYPES) or name.lower().endswith(_MEDIA_SUFFIXES)
    return is_media and not name.startswith(".")


def _get_sort_key(name: str) -> tuple[list[str], str]:
    parts = re.sub(r"[0-9]+", lambda match: match[0].zfill(20), name.casefold()).split("/")
    return parts, name
