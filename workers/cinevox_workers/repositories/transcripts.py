"""The transcripts that a job reads."""

from sqlalchemy import ColumnElement, Select, select

from cinevox_science.formats.words import TimedWord, decode_words
from cinevox_services.db.models import Reference, Transcript
from cinevox_workers.context import TaskContext

_MAX_NAME_COUNT = 5


def load_words(context: TaskContext, id: str) -> tuple[TimedWord, ...]:
    transcript = context.get_resource(Transcript, id)
    return decode_words(context.fetch_file(transcript.object_key).read_bytes())


def list_transcript_notes(context: TaskContext) -> list[str]:
    """Name the job's stimuli whose word times are approximate, and those whose transcript was
    replaced after the job's model or evaluation read it."""
    input_ids = _select_inputs([context.attempt.job_id])
    result_input_ids = _select_inputs(input_ids)
    is_approximate = Transcript.id.in_(input_ids) & Transcript.is_interpolated
    is_replaced = ~Transcript.is_current & (
        Transcript.id.in_(result_input_ids) | Transcript.id.in_(_select_inputs(result_input_ids))
    )
    notes = []
    if names := _format_video_names(context, is_approximate):
        notes.append(
            f"The word times of {names} are approximate: the words of each cue were spread evenly "
            "over its duration."
        )
    if names := _format_video_names(context, is_replaced):
        notes.append(
            f"This result's model or evaluation read an earlier transcript of {names}. Request it "
            "again to use the current one."
        )
    return notes


def _select_inputs(dependent_ids: list[str] | Select[str]) -> Select[str]:
    return select(Reference.input_id).where(Reference.dependent_id.in_(dependent_ids))


def _format_video_names(context: TaskContext, condition: ColumnElement[bool]) -> str:
    with context.backend.database.begin_read() as session:
        names = sorted(
            row.video_name for row in session.scalars(select(Transcript).where(condition))
        )
    suffix = f" and {len(names) - _MAX_NAME_COUNT:,} more" * (len(names) > _MAX_NAME_COUNT)
    return ", ".join(names[:_MAX_NAME_COUNT]) + suffix
