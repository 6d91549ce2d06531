"""Feature uploads. The latest upload of a name for a video is the current one."""

import hashlib
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, File, Query, Response, UploadFile
from pydantic import Field, model_validator
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from cinevox_api import resources
from cinevox_api.resources import BackendDep, ResponseModel, convert_not_found_to_422
from cinevox_api.uploads import sandbox
from cinevox_api.uploads.conversion import FEATURE_DTYPE, convert_features
from cinevox_api.uploads.files import create_upload_directory
from cinevox_api.uploads.parsed_resources import get_or_create_parsed_resource
from cinevox_api.uploads.text_fields import parse_name_list
from cinevox_science.features.feature_set import DEFAULT_LAYER
from cinevox_science.features.files import FeatureFileOptions
from cinevox_science.features.layout import UPLOADED_ARCHITECTURE
from cinevox_science.features.spec import FeatureSpec
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import FeatureUpload, Result, Video
from cinevox_services.jobs.submission import compute_content_key
from cinevox_services.schemas.base import Id
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.uploads import FeatureFields, FeatureName
from cinevox_services.storage.arrays import StagedObjects

router = APIRouter(tags=["features"])


class FeatureForm(FeatureFields[UploadFile]):
    video: Id
    name: FeatureName


class FeatureUploadResponse(ResponseModel):
    size_bytes: int
    name: str
    network: str = Field(description="The feature space, for `network` and `features`.")
    video: str
    video_name: str
    is_current: bool = Field(description="False after an upload of other values.")
    filename: str
    sha256: str
    source_rate: float | None = Field(description="The file's rate; null for annotations.")
    rate: float = Field(description="The stored rows per second.")
    offset: float = Field(description="The center of stored row 0, in seconds.")
    rows: int
    column_count: int
    columns: list[str] = Field(description="Empty if the columns are unnamed.")
    notes: list[str]

    @model_validator(mode="before")
    @classmethod
    def _flatten_layout(cls, upload: Any) -> Any:
        if not isinstance(upload, FeatureUpload):
            return upload
        row_count = upload.arrays[DEFAULT_LAYER]["shape"][0]
        return {**vars(upload), **upload.layout, "network": upload.network, "rows": row_count}


class FeatureUploadQuery(resources.UploadPageQuery):
    name: FeatureName | None = Query(None)
    video: Id | None = Query(None, pattern=r"^\w+$")


@router.post("/features/upload", **resources.describe_upload_route(FeatureUploadResponse))
def upload_features(
    backend: BackendDep, form: Annotated[FeatureForm, File()], response: Response
) -> FeatureUpload:
    """Store the feature space `uploaded:NAME` for one video or stimulus, in place of any earlier
    values. Responds 200 if these values are already stored."""
    with convert_not_found_to_422(), create_upload_directory(backend) as save_upload:
        with backend.database.begin_read() as session:
            video = get_or_raise(session, Video, form.video)
        video.require_duration("A feature upload")
        file = save_upload(form.file)
        options = FeatureFileOptions(
            video.duration,
            form.rate,
            form.offset,
            form.variable,
            parse_name_list(form.columns, "columns"),
            parse_name_list(form.categorical, "categorical"),
            file.name,
            file.path.parent,
        )
        tile_path, shape, content = sandbox.run_in_sandbox(convert_features, file.path, options)
        # Equal values in another file are the same upload, and do not outdate any model.
        with tile_path.open("rb") as tile:
            digest = hashlib.file_digest(tile, "sha256").hexdigest()
        layout = asdict(content.layout)
        key = compute_content_key(form.video, form.name, layout, content.source_rate, digest)

        def build_resource(staged: StagedObjects) -> FeatureUpload:
            writer = staged.create_writer()
            writer.append_file(tile_path, shape, FEATURE_DTYPE)
            return FeatureUpload(
                name=form.name,
                video=form.video,
                is_current=False,
                filename=file.name,
                sha256=file.sha256,
                source_rate=content.source_rate,
                layout=layout,
                arrays={DEFAULT_LAYER: writer.manifest},
                notes=content.notes,
            )

        upload, is_new = get_or_create_parsed_resource(backend, key, build_resource, [form.video])
        response.status_code = 201 if is_new else 200
        with backend.database.begin_write() as session:
            return _make_current(session, get_or_raise(session, FeatureUpload, upload.id))


def _make_current(session: Session, upload: FeatureUpload) -> FeatureUpload:
    """Also list the feature space among the networks. Its rate depends on the videos used."""
    statement = update(FeatureUpload).filter_by(name=upload.name, video=upload.video)
    session.execute(statement.values(is_current=False))
    upload.is_current = True
    if session.scalar(select(Result.id).filter_by(id=upload.network)) is None:
        spec = FeatureSpec(UPLOADED_ARCHITECTURE, (DEFAULT_LAYER,), cost=1e-4, variant=upload.name)
        network = Result(id=spec.name, kind=JobKind.NETWORK, title=spec.name, summary=asdict(spec))
        session.add(network)
    return upload


resources.add_collection(
    router, "/features/uploads", FeatureUpload, FeatureUploadResponse, filters=FeatureUploadQuery
)
