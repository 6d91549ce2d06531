"""Recording uploads."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, File, Response, UploadFile
from pydantic import BaseModel, Field, TypeAdapter, computed_field

from cinevox_api import resources
from cinevox_api.resources import BackendDep, ResponseModel, convert_not_found_to_422
from cinevox_api.uploads import parsed_resources, sandbox
from cinevox_api.uploads.conversion import RESPONSE_DTYPE, TileFile, convert_recording
from cinevox_api.uploads.events import resolve_events
from cinevox_api.uploads.files import LookupResponse, Sha256, create_upload_directory
from cinevox_api.uploads.parsed_resources import RECORDING_READER_VERSION, select_by_request
from cinevox_api.uploads.text_fields import (
    JSON_LIST_START,
    TextField,
    parse_json_field,
    read_text_field,
)
from cinevox_science.formats.hemispheres import parse_hemisphere
from cinevox_science.formats.limits import Limits
from cinevox_science.formats.recording import ReadOptions
from cinevox_science.formats.sidecar import Sidecar, read_sidecar
from cinevox_science.geometry.space import LEFT, RIGHT
from cinevox_science.timing.reading import RunFile
from cinevox_science.timing.runs import Event
from cinevox_services.backend import Backend
from cinevox_services.db.models import Recording
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import compute_content_key
from cinevox_services.schemas.base import Id, Json, Name
from cinevox_services.schemas.uploads import RecordingFields
from cinevox_services.storage.arrays import StagedObjects
from cinevox_services.storage.verification import verify_objects

router = APIRouter(tags=["recordings"])

_FILE_FIELDS = ("file", "mask", "right")
_TEXT_FIELDS = ("events", "sidecar", "confounds")
_COLUMN_LIST = TypeAdapter(Annotated[list[Name], Field(min_length=1, max_length=1000)])
# Matches up to the next comma outside a character class.
_COLUMN_PATTERN = re.compile(r"(?:\[[^]]{0,255}]|[^,])+")


class RecordingForm(RecordingFields[UploadFile, TextField, Id, TextField]):
    """One run of one subject."""


class RecordingLookupForm(RecordingFields[Sha256, TextField, Id, TextField]):
    """`RecordingForm` with the SHA-256 of each large file in place of the file."""

    confounds: Sha256 | None = None
    filename: str = ""
    right_filename: str = ""


type _Form = RecordingForm | RecordingLookupForm


class EventResponse(BaseModel):
    video: str
    onset: float
    start: float
    duration: float


class RecordingResponse(ResponseModel):
    size_bytes: int
    name: str
    sha256: str
    subject: str
    tr: float
    skip: int
    start_time: float
    variable: str | None
    mask_name: str | None
    sources: dict[str, str] = Field(description="The SHA-256 of each file and text sent.")
    given: dict[str, Any] = Field(description="The other fields sent.")
    volumes: int
    voxels: int
    events: list[EventResponse]
    space: dict[str, Any]
    notes: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def video(self) -> str | None:
        """The video's id, if all events present the same video."""
        videos = {event.video for event in self.events}
        return videos.pop() if len(videos) == 1 else None


@router.post("/recordings", **resources.describe_upload_route(RecordingResponse))
def upload_recording(
    backend: BackendDep, form: Annotated[RecordingForm, File()], response: Response
) -> Recording:
    """Store one run of one subject. Responds 200 if it is already stored."""
    texts = _read_text_fields(form)
    sidecar, events, notes = _resolve_timing(backend, form, texts)
    columns = _parse_confound_columns(form)
    settings = backend.settings

    with convert_not_found_to_422(), create_upload_directory(backend) as save_upload:
        files = {name: save_upload(file) for name in _FILE_FIELDS if (file := getattr(form, name))}
        sources = {name: file.sha256 for name, file in files.items()}
        sources |= {name: hashlib.sha256(texts[name].encode()).hexdigest() for name in texts}
        key = _compute_request_key(form, sources, events, sidecar)

        def build_resource(staged: StagedObjects) -> Recording:
            path = files["file"].path
            options = ReadOptions(
                tr=form.tr,
                sidecar=sidecar,
                mask=files["mask"].path if form.mask else None,
                right=files["right"].path if form.right else None,
                variable=form.variable,
                time_axis=form.time_axis,
                limits=Limits(settings.max_voxels, settings.max_volumes, settings.max_upload_bytes),
                temporary_directory=path.parent,
                filename=files["file"].name,
                right_filename=files["right"].name if form.right else "",
            )
            confounds = (texts["confounds"], columns) if "confounds" in texts else None
            converted = sandbox.run_in_sandbox(
                convert_recording, path, options, events, form.skip, confounds
            )
            return Recording(
                reader_version=RECORDING_READER_VERSION,
                name=files["file"].name,
                sha256=sources["file"],
                variable=converted.variable,
                mask_name=files["mask"].name if form.mask else None,
                subject=form.subject,
                tr=converted.run.tr,
                skip=form.skip,
                start_time=converted.start_time,
                sources=sources,
                given=form.model_dump(
                    exclude={*_FILE_FIELDS, *_TEXT_FIELDS}, exclude_defaults=True
                ),
                volumes=converted.run.volume_count,
                voxels=len(converted.space.positions),
                events=[asdict(event) for event in events],
                space=converted.space.to_description(),
                arrays=_stage_arrays(converted, staged),
                notes=notes + converted.notes,
            )

        video_ids = [event.video for event in events]
        recording, is_new = parsed_resources.get_or_create_parsed_resource(
            backend, key, build_resource, video_ids
        )
        response.status_code = 201 if is_new else 200
        return recording


@router.post("/recordings/lookup")
def look_up_recording(
    backend: BackendDep, form: Annotated[RecordingLookupForm, File()]
) -> LookupResponse:
    """Equivalent to the upload, if the current parsers produced the stored recording and it
    passes verification."""
    sidecar, events, _ = _resolve_timing(backend, form, _read_text_fields(form))
    sources = form.model_dump(include={*_FILE_FIELDS, "confounds"})
    query = select_by_request(Recording, _compute_request_key(form, sources, events, sidecar))
    with backend.database.begin_read() as session:
        candidates = session.scalars(query.filter_by(reader_version=RECORDING_READER_VERSION))
        matches = [recording for recording in candidates if _has_same_hemispheres(recording, form)]
    is_usable = len(matches) == 1 and not verify_objects(backend, matches[0].id).errors
    return LookupResponse(id=matches[0].id if is_usable else None)


def _has_same_hemispheres(recording: Recording, form: RecordingLookupForm) -> bool:
    """File names are not in the request key, but they can determine a surface's hemisphere."""
    side, right_side = parse_hemisphere(form.filename), parse_hemisphere(form.right_filename)
    if form.right:
        return side != RIGHT and right_side != LEFT
    stored_sides = list(recording.space["vertices"])
    if stored_sides == [LEFT]:
        return side != RIGHT
    if stored_sides == [RIGHT]:
        is_from_metadata = parse_hemisphere(recording.name) != RIGHT
        return side == RIGHT or is_from_metadata
    return True


def _read_text_fields(form: _Form) -> dict[str, str]:
    # An events table often has free text in unused columns. In a used column, U+FFFD is an error.
    return {
        name: read_text_field(value, name, "replace" if name == "events" else "strict")
        for name in _TEXT_FIELDS
        if (value := getattr(form, name)) is not None
    }


def _resolve_timing(
    backend: Backend, form: _Form, texts: dict[str, str]
) -> tuple[Sidecar, list[Event], list[str]]:
    """Return the sidecar, the events and notes about them."""
    sidecar = read_sidecar(texts["sidecar"]) if "sidecar" in texts else Sidecar()
    with convert_not_found_to_422(), backend.database.begin_read() as session:
        return sidecar, *resolve_events(session, form.video, form.onset, texts.get("events"))


def _compute_request_key(
    form: _Form, sources: dict[str, str], events: Sequence[Event], sidecar: Sidecar
) -> str:
    timing = {"tr": sidecar.tr, "start_time": sidecar.start_time or 0.0}
    if sidecar.start_time == 0:
        timing["overrides_header"] = True
    return compute_content_key(
        [sources.get(name) for name in (*_FILE_FIELDS, "confounds")],
        form.model_dump(include={"subject", "tr", "skip", "time_axis", "variable"}),
        [asdict(event) for event in events],
        timing,
        _parse_confound_columns(form),
    )


def _parse_confound_columns(form: _Form) -> list[str] | None:
    if not form.confound_columns:
        return None
    if form.confounds is None:
        raise RequestError("`confound_columns` requires `confounds`, which is missing.")
    text = ",".join(form.confound_columns).strip()
    if JSON_LIST_START.match(text):
        return parse_json_field(_COLUMN_LIST, text, "confound_columns")
    patterns = (p for value in form.confound_columns for p in _COLUMN_PATTERN.findall(value))
    return [pattern.strip() for pattern in patterns if pattern.strip()] or None


def _stage_arrays(converted: RunFile[TileFile], staged: StagedObjects) -> Json:
    responses = staged.create_writer(converted.axis)
    for tile_path, shape in converted.chunks:
        responses.append_file(tile_path, shape, RESPONSE_DTYPE)
    geometry, confounds = converted.space.to_stored(staged.put_array), converted.run.confounds
    return {
        "responses": responses.manifest,
        "positions": geometry["positions"],
        "parcels": geometry["parcels"],
        "confounds": None if confounds is None else staged.put_array(confounds),
    }


resources.add_collection(
    router, "/recordings", Recording, RecordingResponse, filters=resources.UploadPageQuery
)
