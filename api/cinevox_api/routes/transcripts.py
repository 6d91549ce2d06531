"""Transcript uploads. The latest upload for a video is the current one."""

import hashlib
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, File, Query, Response, UploadFile
from pydantic import BaseModel, Field
from sqlalchemy import select, update

from cinevox_api import resources
from cinevox_api.resources import BackendDep, ResponseModel, convert_not_found_to_422
from cinevox_api.uploads import sandbox
from cinevox_api.uploads.files import create_upload_directory, get_or_create_resource
from cinevox_science.formats.transcripts import read_transcript
from cinevox_science.formats.words import decode_words, encode_words
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Transcript, Video, generate_id
from cinevox_services.jobs.submission import compute_content_key
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.schemas.base import Id
from cinevox_services.schemas.uploads import TranscriptFields
from cinevox_services.storage.arrays import StagedObjects
from cinevox_services.storage.verification import repair_from_file

router = APIRouter(tags=["transcripts"])


class TranscriptForm(TranscriptFields[UploadFile]):
    video: Id


class TranscriptResponse(ResponseModel):
    size_bytes: int
    video: str
    video_name: str
    is_current: bool = Field(description="False after an upload of other words.")
    filename: str
    sha256: str
    word_count: int
    is_interpolated: bool = Field(description="Whether words were spread over their cues.")
    notes: list[str]


class WordResponse(BaseModel):
    word: str
    onset: float
    duration: float


class WordList(BaseModel):
    items: list[WordResponse]


class TranscriptQuery(resources.UploadPageQuery):
    video: Id | None = Query(None, pattern=r"^\w+$")


@router.post("/transcripts", **resources.describe_upload_route(TranscriptResponse))
def upload_transcript(
    backend: BackendDep, form: Annotated[TranscriptForm, File()], response: Response
) -> Transcript:
    """Store the words of a video, sound file or stimulus, for the `transcript:` feature spaces, in
    place of any earlier words. Responds 200 if these words are already stored."""
    with convert_not_found_to_422(), create_upload_directory(backend) as save_upload:
        with backend.database.begin_read() as session:
            video = get_or_raise(session, Video, form.video)
        video.require_duration("A transcript")
        file = save_upload(form.file)
        parsed = sandbox.run_in_sandbox(read_transcript, file.path, video.duration, form.offset)
        content, words_path = encode_words(parsed.words), file.path.with_name("words")
        words_path.write_bytes(content)
        # Equal words in another file are the same upload, and outdate no features.
        key = compute_content_key(
            video.id, hashlib.sha256(content).hexdigest(), parsed.is_interpolated
        )
        id = generate_id("transcript", key)

        def build_resource(staged: StagedObjects) -> Transcript:
            return Transcript(
                id=id,
                video=video.id,
                is_current=False,
                filename=file.name,
                sha256=file.sha256,
                object_key=staged.move_file(words_path),
                word_count=len(parsed.words),
                is_interpolated=parsed.is_interpolated,
                notes=parsed.notes,
            )

        query = select(Transcript).filter_by(id=id)
        transcript, is_new = get_or_create_resource(backend, query, build_resource, [video.id])
        if not is_new:
            response.status_code = 200
            repair_from_file(backend, id, transcript.object_key, words_path)
        with backend.database.begin_write() as session:
            statement = update(Transcript).filter_by(video=video.id)
            session.execute(statement.values(is_current=Transcript.id == id))
            return get_or_raise(session, Transcript, id)


@router.get("/transcripts/{id}/words")
def get_transcript_words(backend: BackendDep, id: str) -> WordList:
    """The words as they were parsed, with their times in seconds."""
    with backend.database.begin_read() as session:
        transcript = get_or_raise(session, Transcript, id)
    with create_temporary_directory(backend.settings) as directory:
        content = backend.store.fetch_file(transcript.object_key, Path(directory)).read_bytes()
    words = decode_words(content)
    return WordList(
        items=[WordResponse(word=w.text, onset=w.onset, duration=w.duration) for w in words]
    )


resources.add_collection(
    router, "/transcripts", Transcript, TranscriptResponse, filters=TranscriptQuery
)
