"""Stimuli that have no video file. They are rows of the videos table."""

from fastapi import APIRouter, Response
from pydantic import Field
from sqlalchemy import select

from cinevox_api import resources
from cinevox_api.resources import BackendDep, ResponseModel
from cinevox_api.uploads.files import get_or_create_resource
from cinevox_science.timing.shared_clips import resolve_shared_clips
from cinevox_services.db.models import Video, generate_id
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import compute_content_key
from cinevox_services.schemas.base import Name
from cinevox_services.schemas.uploads import SharedClipFields, StimulusFields

router = APIRouter(tags=["stimuli"])


class StimulusRequest(StimulusFields):
    name: Name = Field(description="Also matches `stim_file` in an events table.")


class StimulusResponse(ResponseModel):
    size_bytes: int
    name: str
    duration: float
    shared_clips: list[SharedClipFields] | None


@router.post("/stimuli", **resources.describe_upload_route(StimulusResponse))
def create_stimulus(backend: BackendDep, request: StimulusRequest, response: Response) -> Video:
    """Register a film that cannot be uploaded. Its id is accepted wherever a video's is, with
    uploaded features. Responds 200 if it is already stored."""
    if request.duration > (limit := backend.settings.max_video_seconds):
        raise RequestError(f"`duration` is {request.duration:g} s; the limit is {limit:g} s.")
    fields = [clip.model_dump() for clip in request.shared_clips]
    clips = [vars(clip) for clip in resolve_shared_clips(fields, request.name, request.duration)]
    key = compute_content_key(request.name, request.duration, clips)
    stimulus = Video(
        id=generate_id("stimulus", key),
        name=request.name,
        sha256=key,
        duration=request.duration,
        width=0,
        height=0,
        frame_rate=0.0,
        object_key="",
        shared_clips=clips,
    )
    query = select(Video).filter_by(sha256=key)
    stimulus, is_new = get_or_create_resource(backend, query, lambda _: stimulus)
    response.status_code = 201 if is_new else 200
    return stimulus


resources.add_collection(
    router, "/stimuli", Video, StimulusResponse, where=~Video.has_file, noun="stimulus"
)
