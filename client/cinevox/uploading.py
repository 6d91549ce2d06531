"""Upload paths, arrays and images, unless the server already stores their content."""

import codecs
import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cinevox.connection import Connection, Json, drop_none_values
from cinevox.errors import convert_read_errors
from cinevox.progress import create_progress_bar
from cinevox.resumable import ResumableTransfer
from cinevox_services.schemas.uploads import UPLOAD_ID_MEDIA_TYPE


class Image(Protocol):
    """A nibabel image."""

    def to_bytes(self) -> bytes: ...


@runtime_checkable
class DataFrame(Protocol):
    """A pandas data frame."""

    def to_csv(self, *, index: bool, na_rep: str) -> str: ...


File = str | os.PathLike[str] | NDArray[Any] | Image
Text = str | os.PathLike[str] | NDArray[Any] | Mapping[Any, Any] | Sequence[Any]
"""A small file's path, or its content: an array for a table, or a JSON-serializable value."""

# A larger file is sent as a resumable upload, with a progress bar.
_MAX_MULTIPART_BYTES = 2**25


def upload_resource(
    connection: Connection,
    route: str,
    files: Mapping[str, File | DataFrame | None],
    texts: Mapping[str, Text | None],
    fields: Json,
    show_progress: bool,
) -> str:
    """Send a multipart form to `route`, without the None values, and return the resource's id."""
    fields = drop_none_values(fields)
    with ExitStack() as stack:
        parts: Json = {}
        for name, file in drop_none_values({**files}).items():
            parts[name] = _open_file_part(file, stack)
        for name, text in drop_none_values({**texts}).items():
            parts[name] = name, io.BytesIO(_encode_text(text))
        get_hash = cache(lambda name: _hash_file(parts[name][1]))
        find_id = partial(_find_stored_id, connection, route, parts, fields, get_hash)
        sizes = {name: parts[name][1].seek(0, os.SEEK_END) for name in files if name in parts}
        large_sizes = {name: size for name, size in sizes.items() if size > _MAX_MULTIPART_BYTES}
        if not large_sizes:
            return find_id() or _post_form(connection, route, fields, parts)
        if stored_id := find_id():
            return stored_id
        label, total_bytes = f"Uploading {parts['file'][0]}", sum(large_sizes.values())
        report_progress = stack.enter_context(create_progress_bar(label, show_progress))
        transfer = ResumableTransfer(connection, lambda count: report_progress(count / total_bytes))

        def send_form() -> str:
            # After a lost response, or another process's upload, the resource may exist.
            if transfer.has_failed and (stored_id := find_id()):
                return stored_id
            references = {}
            for name in large_sizes:
                upload_id = transfer.send_file(parts[name][1], get_hash(name))
                references[name] = parts[name][0], upload_id.encode(), UPLOAD_ID_MEDIA_TYPE
            return _post_form(connection, route, fields, parts | references)

        return transfer.run_with_retry(send_form)


def _post_form(connection: Connection, route: str, fields: Json, parts: Json) -> str:
    return str(connection.request("POST", route, data=fields, files=parts).json()["id"])


def _find_stored_id(
    connection: Connection, route: str, parts: Json, fields: Json, get_hash: Callable[[str], str]
) -> str | None:
    """Query the server by the files' hashes for the id that the upload would return."""
    request: Json
    if route == "/videos":
        request = {"json": {"sha256": get_hash("file"), "name": parts["file"][0]}}
    elif route == "/recordings":
        # The server resolves these on every request: a video's name may have become ambiguous.
        texts = {name: parts[name] for name in ("events", "sidecar") if name in parts}
        hashes = {name: get_hash(name) for name in parts if name not in texts}
        filenames = {"filename": parts["file"][0], "right_filename": parts.get("right", ("",))[0]}
        request = {"data": fields | hashes | filenames, "files": texts}
    else:
        return None
    stored_id: str | None = connection.request("POST", f"{route}/lookup", **request).json()["id"]
    return stored_id


def _hash_file(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _open_file_part(file: File | DataFrame, stack: ExitStack) -> tuple[str, IO[bytes]]:
    if isinstance(file, str | os.PathLike):
        with convert_read_errors(file):
            return Path(file).name, stack.enter_context(Path(file).expanduser().open("rb"))
    if isinstance(file, np.ndarray):
        np.save(buffer := io.BytesIO(), file, allow_pickle=False)
        return "array.npy", buffer
    if isinstance(file, DataFrame):
        return "table.csv", io.BytesIO(file.to_csv(index=False, na_rep="n/a").encode())
    return "image", io.BytesIO(file.to_bytes())


def _encode_text(text: Text) -> bytes:
    if isinstance(text, str | os.PathLike):
        with convert_read_errors(text):
            return Path(text).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8)
    if isinstance(text, np.ndarray):
        np.savetxt(buffer := io.BytesIO(), text, delimiter="\t")
        return buffer.getvalue()
    return json.dumps(text, default=convert_numpy_to_json).encode()


def convert_numpy_to_json(value: Any) -> Any:
    """The `default` hook of `json.dumps` for numpy scalars and arrays."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A value of type {type(value).__name__} is not JSON serializable.")
