"""The feature uploads that a job reads."""

from sqlalchemy import exists, select
from sqlalchemy.orm import aliased

from cinevox_services.db.models import FeatureUpload, Reference, Result
from cinevox_services.schemas.enums import JobKind
from cinevox_workers.context import TaskContext

_MAX_NOTE_COUNT = 10


def list_replacement_notes(context: TaskContext) -> list[str]:
    """Name the job's uploads that replaced other values after the job's model was fitted. They may
    be corrections, or the first of a new version of the feature space."""
    input_ids = select(Reference.input_id).filter_by(dependent_id=context.attempt.job_id)
    earlier = aliased(FeatureUpload)
    replaces_upload = exists().where(
        earlier.name == FeatureUpload.name,
        earlier.video == FeatureUpload.video,
        earlier.created_at < FeatureUpload.created_at,
    )
    is_after_fit = exists().where(
        Result.id.in_(input_ids),
        Result.kind == JobKind.MODEL,
        Result.created_at < FeatureUpload.created_at,
    )
    query = (
        select(FeatureUpload)
        .where(FeatureUpload.id.in_(input_ids), replaces_upload, is_after_fit)
        .order_by(FeatureUpload.name, FeatureUpload.video)
    )
    with context.backend.database.begin_read() as session:
        return [
            f"The values of {upload.network} for {upload.video_name} were replaced after the "
            "model was fitted. This result uses the new ones, which must have the meaning and the "
            "units of the training features."
            for upload in session.scalars(query.limit(_MAX_NOTE_COUNT))
        ]
