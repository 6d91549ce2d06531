"""The clock of a result's time series, and the video that was presented at each time."""

from collections.abc import Iterator

from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from cinevox_api.resources import BackendDep
from cinevox_science.timing.runs import Event
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Recording, Result, Video
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import Json

router = APIRouter(tags=["results"])


class TimelineRun(BaseModel):
    """`volumes` consecutive rows of the time series, `tr` seconds apart from the time `start`."""

    start: float
    tr: float
    volumes: int


class TimelineClip(BaseModel):
    """`duration` seconds of `video`, from its own time `start`, presented at the time `onset`."""

    video: str
    name: str
    kind: str | None = Field(description="`video`, `sound` or `image`; null if it has no file.")
    onset: float
    start: float
    duration: float


class TimelineResponse(BaseModel):
    runs: list[TimelineRun]
    clips: list[TimelineClip]


@router.get("/results/{id:resource_id}/timeline")
def get_timeline(backend: BackendDep, id: str) -> TimelineResponse:
    """The times of the rows of `prediction` (then of `tail`), and of the videos, in seconds.

    One run keeps the times of its recording. Several runs are concatenated, from 0.
    """
    with backend.database.begin_read() as session:
        result = get_or_raise(session, Result, id)
        if "prediction" not in result.arrays:
            raise RequestError(f"{id} has no time series; it has no array `prediction`.")
        if "runs" in result.summary:
            return _build_run_timeline(session, result.summary["runs"])
        names = [name for name in ("prediction", "tail") if name in result.arrays]
        volume_count = sum(result.arrays[name]["shape"][0] for name in names)
        run = TimelineRun(start=0, tr=result.summary["tr"], volumes=volume_count)
        video = session.get(Video, result.summary["video"])
        events = [Event(video.id, 0, 0, video.duration)] if video else []
        return TimelineResponse(runs=[run], clips=list(_list_clips(session, events, run, 0)))


def _build_run_timeline(session: Session, runs: list[Json]) -> TimelineResponse:
    timeline = TimelineResponse(runs=[], clips=[])
    clock_seconds = runs[0]["start"] if len(runs) == 1 else 0
    for fields in runs:
        run = TimelineRun(start=clock_seconds, tr=fields["tr"], volumes=fields["volumes"])
        timeline.runs.append(run)
        # A repeat group has the times of its first recording.
        if recording := session.get(Recording, fields["recordings"][0]):
            run_fields = recording.get_run_fields({"start": 0, "stop": None})
            events = [Event(**event) for event in run_fields["events"]]
            timeline.clips += _list_clips(session, events, run, run.start - fields["start"])
        clock_seconds += run.volumes * run.tr
    return timeline


def _list_clips(
    session: Session, events: list[Event], run: TimelineRun, shift_seconds: float
) -> Iterator[TimelineClip]:
    """Shift `events` by `shift_seconds` onto the clock, and crop them to `run`."""
    for event in events:
        onset = max(event.onset + shift_seconds, run.start)
        end = min(event.end + shift_seconds, run.start + run.volumes * run.tr)
        if onset < end and (video := session.get(Video, event.video)):
            yield TimelineClip(
                video=video.id,
                name=video.name,
                kind=video.kind if video.has_file else None,
                onset=onset,
                start=event.start + onset - (event.onset + shift_seconds),
                duration=end - onset,
            )
