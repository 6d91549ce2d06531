"""Saving uploaded files, and inserting a resource atomically with its objects."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import HTTPException, UploadFile
from pydantic import BaseModel, Field
from sqlalchemy import Select
from sqlalchemy.orm import Session

from cinevox_api.uploads import resumable
from cinevox_science.formats.hashing import hash_file
from cinevox_services.backend import Backend
from cinevox_services.db.database import require_resources
from cinevox_services.db.models import Reference, Resource, generate_id
from cinevox_services.errors import ConflictError, RequestError
from cinevox_services.request_context import MAX_BODY_BYTES
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.schemas.uploads import UPLOAD_ID_MEDIA_TYPE
from cinevox_services.settings import Settings
from cinevox_services.storage.arrays import StagedObjects

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class LookupResponse(BaseModel):
    id: str | None = Field(description="The stored resource, or null if the upload is required.")


@dataclass(frozen=True)
class SavedUpload:
    """`name` is user input and is never used as a path. The server generates `path`."""

    path: Path
    name: str
    sha256: str


@contextmanager
def create_upload_directory(backend: Backend) -> Iterator[Callable[[UploadFile], SavedUpload]]:
    """Yield a function that saves an upload in a temporary directory, which is deleted on exit."""
    with create_temporary_directory(backend.settings) as directory:
        total_bytes = 0

        def save_upload(upload: UploadFile) -> SavedUpload:
            nonlocal total_bytes
            path = Path(directory, generate_id("part"))
            if upload.content_type == UPLOAD_ID_MEDIA_TYPE:
                source = _get_complete_upload(backend.settings, upload)
                _check_total_size(total_bytes := total_bytes + source.size_bytes)
                sha256 = _link_and_verify(source, path)
            else:
                _check_total_size(total_bytes := total_bytes + (upload.size or 0))
                sha256 = _copy_and_hash(upload, path)
            return SavedUpload(path, sanitize_filename(upload.filename or ""), sha256)

        yield save_upload


def _check_total_size(byte_count: int) -> None:
    if byte_count > (limit := MAX_BODY_BYTES.get()):
        detail = f"The files' size of {byte_count:,} bytes is larger than the limit, {limit:,}."
        raise HTTPException(413, detail)


def _copy_and_hash(upload: UploadFile, path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file, upload.file:
        while chunk := upload.file.read(2**20):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _get_complete_upload(settings: Settings, part: UploadFile) -> resumable.ResumableUpload:
    id = part.file.read(80).decode(errors="replace").strip()
    if not (upload := resumable.find_upload(settings, id)):
        raise ConflictError(f"This key has no upload with the id {id!r}. It may have expired.")
    if upload.offset < upload.size_bytes:
        raise ConflictError(
            f"Upload {id} is incomplete: {upload.offset:,} of {upload.size_bytes:,} bytes arrived."
        )
    return upload


def _link_and_verify(upload: resumable.ResumableUpload, path: Path) -> str:
    """Return the upload's SHA-256, which must match that in its metadata, if there is one."""
    resumable.link_upload(upload, path)
    if (sha256 := hash_file(path)) != (expected := upload.metadata.get("sha256", sha256)):
        resumable.delete_upload_files(upload.path)
        raise RequestError(
            f"Upload {upload.id} has the SHA-256 {sha256}; expected {expected:.64}. The file may "
            "have changed during the upload. Send it again."
        )
    return sha256


def sanitize_filename(name: str) -> str:
    return "".join(filter(str.isprintable, name))[-255:] or "unnamed"


@contextmanager
def stage_objects(backend: Backend) -> Iterator[StagedObjects]:
    """Yield staged objects that are deleted on exit, unless `insert_resource` commits them."""
    staged = StagedObjects(backend.store, f"uploads/{generate_id('upload')}")
    try:
        yield staged
    finally:
        staged.discard_objects()


def insert_resource(
    session: Session, resource: Resource, staged: StagedObjects, input_ids: Collection[str] = ()
) -> None:
    """`input_ids` cannot be deleted while `resource` exists."""
    if input_ids:
        require_resources(session, set(input_ids))
        session.add_all(Reference(dependent_id=resource.id, input_id=id) for id in set(input_ids))
    session.add(resource)
    session.flush()  # If the row is invalid, the objects remain staged and are discarded.
    staged.commit_objects(session, resource.id)
    session.flush()
    session.refresh(resource)


def get_or_create_resource[ResourceT: Resource](
    backend: Backend,
    query: Select[ResourceT],
    build_resource: Callable[[StagedObjects], ResourceT],
    input_ids: Collection[str] = (),
) -> tuple[ResourceT, bool]:
    """Return (resource, is_new). `build_resource` is called only if `query` selects no row."""
    with backend.database.begin_read() as session:
        if resource := session.scalar(query):
            return resource, False
    with stage_objects(backend) as staged:
        new_resource = build_resource(staged)
        with backend.database.begin_write() as session:
            if resource := session.scalar(query):
                return resource, False
            insert_resource(session, new_resource, staged, input_ids)
        return new_resource, True
