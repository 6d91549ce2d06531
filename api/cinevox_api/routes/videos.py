"""Uploads and downloads of videos, sound files and still images."""

import mimetypes
import re
from dataclasses import asdict, fields
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, File, Header, HTTPException, Query, Response, UploadFile
from pydantic import Field
from sqlalchemy import select

from cinevox_api import resources
from cinevox_api.resources import BackendDep, ResponseModel
from cinevox_api.routes.downloads import DownloadResponse, verify_before_response
from cinevox_api.uploads import files, sandbox
from cinevox_api.uploads.files import LookupResponse, Sha256
from cinevox_api.uploads.video_lookup import add_video_alias
from cinevox_science.formats.excerpt import encode_excerpt
from cinevox_science.formats.media import MediaInfo, probe_media
from cinevox_services.backend import Backend
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Blob, Video, generate_id
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.schemas.base import RequestModel
from cinevox_services.storage.arrays import StagedObjects
from cinevox_services.storage.verification import repair_from_file, verify_objects

router = APIRouter(tags=["videos"])

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp")
_VIDEO_CONTENT: dict[str, Any] = {
    "content": {
        name: {} for name in ("video/*", "audio/*", *_IMAGE_TYPES, DownloadResponse.media_type)
    }
}
_EXCERPT_CONTENT: dict[str, Any] = {"content": {"video/mp4": {}}}


class ExcerptQuery(RequestModel):
    start: float = Field(default=0, ge=0, description="Seconds from the first frame.")
    duration: float = Field(default=10, ge=0.1, le=60, description="Seconds.")
    sound: bool = Field(default=True, description="Whether to include a video's soundtrack.")


class VideoForm(RequestModel):
    file: UploadFile


class VideoLookupRequest(RequestModel):
    sha256: Sha256
    name: str


class VideoResponse(ResponseModel):
    name: str
    sha256: str
    size_bytes: int
    kind: str = Field(description="`video`, `sound` or `image`. Sizes that do not apply are 0.")
    duration: float
    width: int
    height: int
    frame_rate: float
    has_sound: bool | None = Field(description="False for a silent stream too; null if unknown.")


@router.post("/videos", **resources.describe_upload_route(VideoResponse))
def upload_video(
    backend: BackendDep, form: Annotated[VideoForm, File()], response: Response
) -> Video:
    """Store a video, a sound file or a still image. Responds 200 if it is already stored."""
    settings = backend.settings
    with files.create_upload_directory(backend) as save_upload:
        file = save_upload(form.file)

        def build_resource(staged: StagedObjects) -> Video:
            info = sandbox.run_in_sandbox(
                probe_media, file.path, settings.max_pixels, settings.max_video_seconds
            )
            return Video(
                id=generate_id("video", file.sha256),
                name=file.name,
                sha256=file.sha256,
                object_key=staged.move_file(file.path),
                **asdict(info),
            )

        query = select(Video).filter_by(sha256=file.sha256)
        video, is_new = files.get_or_create_resource(backend, query, build_resource)
        if not is_new:
            response.status_code = 200
            repair_from_file(backend, video.id, video.object_key, file.path)
            add_video_alias(backend.database, video, file.name)
        return video


@router.post("/videos/lookup")
def look_up_video(backend: BackendDep, request: VideoLookupRequest) -> LookupResponse:
    """Equivalent to uploading the file, if the video is stored and passes verification."""
    with backend.database.begin_read() as session:
        video = session.scalar(select(Video).filter_by(sha256=request.sha256))
    if video is None or verify_objects(backend, video.id).errors:
        return LookupResponse(id=None)
    add_video_alias(backend.database, video, files.sanitize_filename(request.name))
    return LookupResponse(id=video.id)


@router.get(
    "/videos/{id}/content",
    response_class=DownloadResponse,
    responses={200: _VIDEO_CONTENT, 206: _VIDEO_CONTENT},
)
def get_video_content(
    backend: BackendDep, id: str, range: Annotated[str | None, Header()] = None
) -> Response:
    """The file as it was uploaded, or one range of its bytes."""
    with backend.database.begin_read() as session:
        video = get_or_raise(session, Video, id)
        video.require_file("A download", "frames or sound")
        byte_count = session.get_one(Blob, video.object_key).size
    byte_range = _parse_byte_range(range, byte_count)
    # The file name is user input, so no type that can run a script may be derived from it.
    guessed_type = mimetypes.guess_type(video.name)[0] or ""
    is_safe = guessed_type.startswith(("video/", "audio/")) or guessed_type in _IMAGE_TYPES
    media_type = guessed_type if is_safe else None
    verify_before_response(backend, [video.object_key], byte_range)
    return DownloadResponse(
        backend.store.stream_object(video.object_key, byte_range),
        206 if byte_range else 200,
        _build_range_headers(byte_range, byte_count),
        media_type,
    )


@router.get(
    "/videos/{id}/excerpt",
    response_class=Response,
    responses={200: _EXCERPT_CONTENT, 206: _EXCERPT_CONTENT},
)
def get_video_excerpt(
    backend: BackendDep,
    id: str,
    query: Annotated[ExcerptQuery, Query()],
    range: Annotated[str | None, Header()] = None,
) -> Response:
    """A part of a video or a sound file that browsers can play. Its time 0 is `start`."""
    with backend.database.begin_read() as session:
        video = get_or_raise(session, Video, id)
    video.require_file("An excerpt", "frames or sound")
    info = MediaInfo(**{field.name: getattr(video, field.name) for field in fields(MediaInfo)})
    content = _encode_excerpt(
        backend, video.object_key, info, query.start, query.duration, query.sound
    )
    byte_range = _parse_byte_range(range, len(content))
    headers = _build_range_headers(byte_range, len(content))
    headers["Cache-Control"] = "private, max-age=86400"
    body = content[slice(*byte_range)] if byte_range else content
    return Response(body, 206 if byte_range else 200, headers, "video/mp4")


# A browser requests several ranges of each excerpt.
@lru_cache(maxsize=16)
def _encode_excerpt(
    backend: Backend, key: str, info: MediaInfo, start: float, duration: float, has_sound: bool
) -> bytes:
    with create_temporary_directory(backend.settings) as directory:
        path = backend.store.fetch_file(key, Path(directory))
        return sandbox.run_in_sandbox(encode_excerpt, path, info, start, duration, has_sound)


def _build_range_headers(byte_range: tuple[int, int] | None, byte_count: int) -> dict[str, str]:
    headers = {"Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
    start, stop = byte_range or (0, byte_count)
    if byte_range:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{byte_count}"
    return headers | {"Content-Length": str(stop - start)}


def _parse_byte_range(header: str | None, byte_count: int) -> tuple[int, int] | None:
    """RFC 9110 lets a server ignore ranges that it does not support, such as several at once."""
    match = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header or "")
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    start = int(first) if first else max(0, byte_count - int(last))
    stop = min(byte_count, int(last) + 1) if first and last else byte_count
    if start >= stop:
        detail = f"`Range` is {header!r}, but the video has {byte_count:,} bytes."
        raise HTTPException(416, detail, {"Content-Range": f"bytes */{byte_count}"})
    return start, stop


resources.add_collection(
    router,
    "/videos",
    Video,
    VideoResponse,
    filters=resources.UploadPageQuery,
    where=Video.has_file.expression,
)
