"""Uploads of many small stimulus files, with one parser process and one transaction."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, File, UploadFile
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from cinevox_api.resources import BackendDep
from cinevox_api.routes.videos import VideoResponse
from cinevox_api.uploads import files, sandbox
from cinevox_api.uploads.video_lookup import add_video_alias
from cinevox_science.formats.media import probe_media_files
from cinevox_services.db.models import Video, generate_id
from cinevox_services.db.sql import select_strings
from cinevox_services.schemas.base import RequestModel
from cinevox_services.storage.verification import repair_from_file

router = APIRouter(tags=["videos"])


class VideoBatchForm(RequestModel):
    files: list[UploadFile] = Field(min_length=1, max_length=200)


class VideoBatchResponse(BaseModel):
    items: list[VideoResponse]


@router.post("/videos/batch", response_model=VideoBatchResponse)
def upload_video_batch(
    backend: BackendDep, form: Annotated[VideoBatchForm, File()]
) -> dict[str, list[Video]]:
    """Store still images or short clips, of up to 16 MB together, and list them in the order sent.
    If one is invalid, none is stored."""
    settings = backend.settings
    with files.create_upload_directory(backend) as save_upload, ExitStack() as stack:
        uploads = [save_upload(file) for file in form.files]
        with backend.database.begin_read() as session:
            videos = _find_videos(session, uploads)
        unique_uploads = {upload.sha256: upload for upload in reversed(uploads)}
        for digest, video in videos.items():
            repair_from_file(backend, video.id, video.object_key, unique_uploads[digest].path)
        if new_uploads := [u for digest, u in unique_uploads.items() if digest not in videos][::-1]:
            named_paths = [(upload.name, upload.path) for upload in new_uploads]
            infos = sandbox.run_in_sandbox(
                probe_media_files, named_paths, settings.max_pixels, settings.max_video_seconds
            )
            pending = []
            for upload, info in zip(new_uploads, infos, strict=True):
                staged = stack.enter_context(files.stage_objects(backend))
                video = Video(
                    id=generate_id("video", upload.sha256),
                    name=upload.name,
                    sha256=upload.sha256,
                    object_key=staged.move_file(upload.path),
                    **asdict(info),
                )
                pending.append((video, staged))
            with backend.database.begin_write() as session:
                # Another request may have stored some of them since.
                videos |= _find_videos(session, new_uploads)
                pending = [
                    (video, staged) for video, staged in pending if video.sha256 not in videos
                ]
                session.add_all(video for video, _ in pending)
                for video, staged in pending:
                    staged.commit_objects(session, video.id)
    with backend.database.begin_read() as session:
        videos = _find_videos(session, uploads)
    for upload in uploads:
        add_video_alias(backend.database, videos[upload.sha256], upload.name)
    return {"items": [videos[upload.sha256] for upload in uploads]}


def _find_videos(session: Session, uploads: list[files.SavedUpload]) -> dict[str, Video]:
    query = select(Video).where(Video.sha256.in_(select_strings(u.sha256 for u in uploads)))
    return {video.sha256: video for video in session.scalars(query)}
