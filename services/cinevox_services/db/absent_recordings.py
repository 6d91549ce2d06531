"""The training recordings of imported models and alignments, of which only the timing is known.

Their ids are `RESULT_ID#INDEX`, and they are stored in the details of that result.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy.orm import Session

from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Result
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import Json, Schema
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import Span

DETAILS_KEY = "absent_recordings"
_OWNER_PREFIXES = (f"{JobKind.MODEL}_", f"{JobKind.ALIGNMENT}_")


class AbsentRecording(Schema):
    """`run` has the fields of the science's `Run`, and `space` is its space's description."""

    run: Json
    subject: str
    space: Json


class AbsentVideo(Schema):
    """`fingerprint` is the object key of a .npy file. The other fields are `VideoRecord`'s."""

    name: str
    aliases: list[str]
    digests: list[str]
    shared_clips: list[Json]
    fingerprint: str | None


class AbsentRecordings(Schema):
    """`videos` are by the ids that they have, or would have, on this server."""

    recordings: list[AbsentRecording]
    videos: dict[str, AbsentVideo]


def build_absent_id(result_id: str, index: int) -> str:
    return f"{result_id}#{index}"


def find_owner_id(recording_id: str) -> str | None:
    """Return the imported result that stores `recording_id`, or None for an uploaded recording."""
    owner_id, separator, _ = recording_id.partition("#")
    return owner_id if separator and owner_id.startswith(_OWNER_PREFIXES) else None


def load_absent_recordings(session: Session, spans: Sequence[Span]) -> AbsentRecordings | None:
    """Return the recordings of `spans`, which one stored result lists; None if they are uploads."""
    if not (spans and (owner_id := find_owner_id(spans[0].recording))):
        return None
    stored = AbsentRecordings(**get_or_raise(session, Result, owner_id).details[DETAILS_KEY])
    by_id = {recording.run["name"]: recording for recording in stored.recordings}
    return AbsentRecordings(recordings=[by_id[s.recording] for s in spans], videos=stored.videos)


def require_responses(recording_ids: Iterable[str]) -> None:
    """Reject the use of absent recordings as data."""
    if owner_id := next(filter(None, map(find_owner_id, recording_ids)), None):
        raise RequestError(
            f"This request requires the training recordings of {owner_id}, which was imported "
            "without them. Prediction, evaluation without `unique_variance`, decoding and maps "
            "with method='weights' do not."
        )
