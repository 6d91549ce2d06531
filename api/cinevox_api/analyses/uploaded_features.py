"""Resolution of the feature space `uploaded:NAME` to its current uploads."""

from collections.abc import Iterable, Sequence

from sqlalchemy import select

from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.features.layout import (
    FeatureLayout,
    check_columns,
    merge_layouts,
)
from cinevox_services.db.models import FeatureUpload, Reference, Video
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import RequestError
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.enums import UPLOADED_PREFIX


def resolve_layout(inputs: InputResolver, network: str, video_ids: Iterable[str]) -> FeatureLayout:
    """Return the layout that the uploads of `network` for `video_ids` have in common."""
    videos = inputs.get_videos(video_ids)
    return merge_layouts(_label_layouts(videos, _get_current_uploads(inputs, network, videos)))


def get_upload_ids(
    inputs: InputResolver, network: str, layout: FeatureLayout, videos: Sequence[Video]
) -> list[str]:
    """Return the current upload of each of `videos`, whose columns must be those of `layout`."""
    uploads = _get_current_uploads(inputs, network, videos)
    check_columns({"the model": layout, **_label_layouts(videos, uploads)})
    return [upload.id for upload in uploads]


def check_models_are_current(inputs: InputResolver, job: JobSpec) -> None:
    """Reject a job that applies a model or its evaluation to current uploads after theirs were
    replaced, since the values may have another meaning now."""
    if not job.upload_ids:
        return
    ids = select_strings(filter(None, job.input_ids))
    ancestor_ids = select(Reference.input_id).where(Reference.dependent_id.in_(ids))
    query = (
        select(Reference.dependent_id, FeatureUpload)
        .join(FeatureUpload, FeatureUpload.id == Reference.input_id)
        .where(Reference.dependent_id.in_(ids) | Reference.dependent_id.in_(ancestor_ids))
        .where(~FeatureUpload.is_current)
    )
    query = query.order_by(Reference.dependent_id.desc(), FeatureUpload.id).limit(1)
    if row := inputs.session.execute(query).first():
        result_id, upload = row
        raise RequestError(
            f"{result_id} was computed from values of {upload.network} for {upload.video_name} "
            f"that a later upload replaced. Request it again, or upload the earlier values "
            f"({upload.filename}) again for all stimuli."
        )


def _get_current_uploads(
    inputs: InputResolver, network: str, videos: Sequence[Video]
) -> list[FeatureUpload]:
    query = select(FeatureUpload).where(
        FeatureUpload.name == network.removeprefix(UPLOADED_PREFIX),
        FeatureUpload.video.in_(select_strings(video.id for video in videos)),
        FeatureUpload.is_current,
    )
    uploads = {upload.video: upload for upload in inputs.session.scalars(query)}
    if missing := [f"{video.name} ({video.id})" for video in videos if video.id not in uploads]:
        suffix = f" and {len(missing) - 5:,} more" * (len(missing) > 5)
        raise RequestError(
            f"{network} has no values for {', '.join(missing[:5])}{suffix}. Send them to "
            "/features/upload."
        )
    return [uploads[video.id] for video in videos]


def _label_layouts(
    videos: Sequence[Video], uploads: Sequence[FeatureUpload]
) -> dict[str, FeatureLayout]:
    return {
        f"{upload.network} of {video.name} ({video.id})": FeatureLayout.from_dict(upload.layout)
        for video, upload in zip(videos, uploads, strict=True)
    }
