"""Resumable uploads on the gateway's disk, in one directory per API key.

An upload is a data file and a `.json` file. The data file's size is the upload's offset, and its
modification time determines the expiry.
"""

import asyncio
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from tuspyserver.storage import TusStorage

from cinevox_services.db.disk_reserve import get_unreserved_bytes
from cinevox_services.errors import ConflictError
from cinevox_services.request_context import KEY_ID
from cinevox_services.schemas.base import Json
from cinevox_services.settings import Settings
from cinevox_services.storage.store import is_disk_full

_BUFFER_BYTES = 2**20
_ID_PATTERN = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class ResumableUpload:
    """`size_bytes` is the declared length, `offset` the received one, `expires_at` a Unix time."""

    id: str
    path: Path
    metadata: dict[str, str]
    size_bytes: int
    offset: int
    expires_at: float


def find_upload(settings: Settings, id: str) -> ResumableUpload | None:
    """Return the requesting key's upload `id`, unless it is unknown or has expired."""
    if not _ID_PATTERN.fullmatch(id):
        return None
    path = _get_key_directory(settings) / id
    try:
        status, fields = path.stat(), json.loads(path.with_suffix(".json").read_bytes())
    except FileNotFoundError, ValueError:
        return None
    expires_at = _compute_expiry(settings, status)
    upload = ResumableUpload(id, path, **fields, offset=status.st_size, expires_at=expires_at)
    return upload if expires_at > time.time() else None


def list_uploads(settings: Settings) -> list[ResumableUpload]:
    paths = sorted(_get_key_directory(settings).glob("*"))
    return [upload for path in paths if (upload := find_upload(settings, path.name))]


def delete_upload_files(path: Path) -> None:
    path.with_suffix(".json").unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def delete_expired_uploads(settings: Settings) -> None:
    """Delete the expired uploads of all keys."""
    for path in _get_root_directory(settings).glob("*/*"):
        with suppress(FileNotFoundError):
            if not path.suffix and _compute_expiry(settings, path.stat()) < time.time():
                delete_upload_files(path)


def require_disk_space(settings: Settings, byte_count: int) -> None:
    if byte_count > (available_bytes := get_unreserved_bytes(settings.temporary_directory)):
        raise HTTPException(
            507,
            f"The server's disk is full: the upload requires {byte_count:,} more bytes, and "
            f"{available_bytes:,} are available.",
        )


def _get_root_directory(settings: Settings) -> Path:
    return settings.temporary_directory / "uploads"


def _get_key_directory(settings: Settings) -> Path:
    return _get_root_directory(settings) / KEY_ID.get()


def _compute_expiry(settings: Settings, status: os.stat_result) -> float:
    return status.st_mtime + settings.upload_expiry_days * 86400


@dataclass
class _PendingWrite:
    """The bytes of one PATCH request that are not yet written, and their `offset` in the file."""

    offset: int = 0
    content: bytearray = field(default_factory=bytearray)


_pending_write: ContextVar[_PendingWrite] = ContextVar("pending_write")


class UploadStorage(TusStorage):
    """The storage backend of tuspyserver.

    Its own backends lock an upload for the duration of a request, so a connection that drops
    without a FIN would block every later one. This one locks each write, and rejects it unless it
    continues the file.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def location(self, uid: str) -> str:
        return str(self._get_path(uid))

    @asynccontextmanager
    async def lock(self, uid: str) -> AsyncIterator[None]:  # type: ignore[override]
        with _pending_write.set(_PendingWrite()):
            yield

    async def create(self, uid: str) -> None:
        def create_file(path: Path) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

        await asyncio.to_thread(create_file, self._get_path(uid))

    async def exists(self, uid: str) -> bool:
        return await asyncio.to_thread(find_upload, self._settings, uid) is not None

    async def size(self, uid: str) -> int:
        return (await asyncio.to_thread(self._get_path(uid).stat)).st_size

    async def append(self, uid: str, chunk: bytes) -> None:
        (pending := _pending_write.get()).content += chunk
        if len(pending.content) >= _BUFFER_BYTES:
            await asyncio.to_thread(self._write_pending_bytes, uid, is_final=False)

    async def flush(self, uid: str) -> None:
        await asyncio.to_thread(self._write_pending_bytes, uid, is_final=True)

    async def finalize(self, uid: str) -> None:
        """A complete file requires no further step."""

    async def read(self, uid: str) -> bytes:
        return await asyncio.to_thread(self._get_path(uid).read_bytes)

    async def delete(self, uid: str) -> None:
        await asyncio.to_thread(delete_upload_files, self._get_path(uid))

    async def read_info(self, uid: str) -> Json | None:
        if not (upload := await asyncio.to_thread(find_upload, self._settings, uid)):
            return None
        if pending := _pending_write.get(None):
            pending.offset = upload.offset  # The library compares it with `Upload-Offset`.
        return {
            # The library's HEAD route requires these two entries.
            "metadata": {"name": "", "type": ""} | upload.metadata,
            "size": upload.size_bytes,
            "offset": upload.offset,
            "created_at": "",
            "expires": upload.expires_at,
        }

    async def write_info(self, uid: str, data: dict[str, Any]) -> None:
        """Store the fields of a new upload. Later calls change only what the data file implies."""
        if not _pending_write.get(None):
            content = json.dumps({"metadata": data["metadata"], "size_bytes": data["size"]})
            await asyncio.to_thread(self._get_path(uid).with_suffix(".json").write_text, content)

    async def list_uids(self) -> list[str]:
        return [upload.id for upload in await asyncio.to_thread(list_uploads, self._settings)]

    def _get_path(self, uid: str) -> Path:
        return _get_key_directory(self._settings) / uid

    def _write_pending_bytes(self, uid: str, *, is_final: bool) -> None:
        pending = _pending_write.get()
        require_disk_space(self._settings, len(pending.content))
        with _convert_write_errors(), self._get_path(uid).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if (size := file.seek(0, os.SEEK_END)) != pending.offset:
                detail = f"Another request moved the offset from {pending.offset:,} to {size:,}."
                raise HTTPException(409, detail)
            pending.offset += file.write(pending.content)
            file.flush()
            if is_final:
                os.fsync(file.fileno())
        pending.content.clear()


@contextmanager
def _convert_write_errors() -> Iterator[None]:
    """tuspyserver responds 503 to every exception except `HTTPException`."""
    try:
        yield
    except FileNotFoundError as error:
        raise HTTPException(404, "The upload has been deleted.") from error
    except OSError as error:
        if is_disk_full(error):
            raise HTTPException(507) from error
        raise


def link_upload(upload: ResumableUpload, path: Path) -> None:
    """Give the complete `upload` a second `path`, which may be moved into the object store."""
    try:
        path.hardlink_to(upload.path)
    except FileNotFoundError as error:
        raise ConflictError(f"Upload {upload.id} has been deleted.") from error
    except OSError:  # exFAT and some network file systems have no hard links.
        shutil.copyfile(upload.path, path)
