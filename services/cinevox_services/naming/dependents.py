"""The error for a deletion or a cancellation that other resources block."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from cinevox_services.db.models import (
    FeatureUpload,
    Job,
    JobDependency,
    NamedUpload,
    Recording,
    Resource,
    Result,
    Transcript,
)
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import Dependent, DependentsError
from cinevox_services.schemas.enums import ACTIVE_STATES

_MAX_LISTED_COUNT = 100
_MAX_QUOTED_COUNT = 5
_COLLECTIONS: dict[type[Resource], tuple[str, str]] = {
    Result: ("result", "results"),
    Job: ("job", "jobs"),
    Recording: ("recording", "recordings"),
    FeatureUpload: ("feature_upload", "features/uploads"),
    Transcript: ("transcript", "transcripts"),
}


def build_dependents_error(
    session: Session, resource: Resource, dependent_ids: Collection[str]
) -> DependentsError:
    """Name the dependents of `resource`. A job that no user requested cannot be cancelled alone,
    so the requested jobs that wait for it are named in its place."""
    ids = select_strings(_replace_internal_jobs(session, dependent_ids))
    rows = [
        row
        for table in _COLLECTIONS
        for row in session.scalars(
            select(table).where(table.id.in_(ids)).order_by(table.created_at, table.id)
        )
    ]
    dependents = [_describe_dependent(row) for row in rows[:_MAX_LISTED_COUNT]]
    names = "; ".join(map(_quote_resource, rows[:_MAX_QUOTED_COUNT]))
    if len(rows) > _MAX_QUOTED_COUNT:
        names += f"; and {len(rows) - _MAX_QUOTED_COUNT:,} more"
    actions = dict.fromkeys("cancel" if isinstance(row, Job) else "delete" for row in rows)
    instruction = f"{' or '.join(actions).capitalize()} {'it' if len(rows) == 1 else 'them'} first."
    subject = _quote_resource(resource)
    message = f"{subject[0].upper()}{subject[1:]} is needed by {names}. {instruction}"
    return DependentsError(message, dependents)


def _replace_internal_jobs(session: Session, ids: Collection[str]) -> set[str]:
    all_ids, internal_ids, frontier = set(ids), set[str](), set(ids)
    while frontier:
        query = select(Job.id).where(Job.id.in_(select_strings(frontier)), ~Job.is_requested)
        internal_ids.update(new_ids := session.scalars(query).all())
        is_edge = JobDependency.dependency_id.in_(select_strings(new_ids))
        query = select(Job.id).where(Job.id.in_(select(JobDependency.job_id).where(is_edge)))
        frontier = set(session.scalars(query.where(Job.state.in_(ACTIVE_STATES)))) - all_ids
        all_ids |= frontier
    return (all_ids - internal_ids) or all_ids


def _describe_dependent(row: Resource) -> Dependent:
    kind, collection = _COLLECTIONS[type(row)]
    kind = str(row.kind) if isinstance(row, Result) else kind
    return Dependent(row.id, kind, _get_title(row), f"/{collection}/{row.id}")


def _quote_resource(row: Resource) -> str:
    """The id follows the title, because commands take ids."""
    noun = f"the {row.state} job " if isinstance(row, Job) else ""
    return f"{noun}“{_get_title(row)}” ({row.id})"


def _get_title(row: Resource) -> str:
    match row:
        case Result():
            return row.title
        case Job():
            return row.name or row.label
        case Recording():
            return f"Recording {row.display_name} of {row.subject}"
        case FeatureUpload():
            return f"Features {row.name} of {row.video_name}"
        case Transcript():
            return f"Transcript {row.filename} of {row.video_name}"
        case NamedUpload():
            return row.display_name
    return row.id
