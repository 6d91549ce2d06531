"""Atlas uploads."""

from typing import Annotated, Any

from fastapi import APIRouter, File, Response, UploadFile
from pydantic import Field

from cinevox_api import resources
from cinevox_api.resources import BackendDep, ResponseModel
from cinevox_api.uploads import sandbox
from cinevox_api.uploads.files import create_upload_directory
from cinevox_api.uploads.parsed_resources import get_or_create_parsed_resource
from cinevox_api.uploads.text_fields import TextField, read_text_field
from cinevox_science.formats.atlas import read_atlas
from cinevox_services.db.models import Atlas
from cinevox_services.jobs.submission import compute_content_key
from cinevox_services.schemas.base import RequestModel
from cinevox_services.storage.arrays import StagedObjects

router = APIRouter(tags=["atlases"])


class AtlasForm(RequestModel):
    file: UploadFile
    right: UploadFile | None = Field(None, description="With GIFTI or annot: the right hemisphere.")
    names: TextField | None = Field(
        None, description="JSON, or a table whose first columns are the label and its name."
    )


class AtlasResponse(ResponseModel):
    size_bytes: int
    name: str
    sha256: str
    regions: list[str]
    space: dict[str, Any]


@router.post("/atlases", **resources.describe_upload_route(AtlasResponse))
def upload_atlas(
    backend: BackendDep, form: Annotated[AtlasForm, File()], response: Response
) -> Atlas:
    """Store an atlas. Responds 200 if it is already stored."""
    with create_upload_directory(backend) as save_upload:
        file, right = save_upload(form.file), form.right and save_upload(form.right)
        names = None if form.names is None else read_text_field(form.names, "names")
        request_key = compute_content_key(file.sha256, right and right.sha256, names)

        def build_resource(staged: StagedObjects) -> Atlas:
            right_path, right_name = (right.path, right.name) if right else (None, "")
            atlas = sandbox.run_in_sandbox(
                read_atlas, file.path, right_path, names, file.name, right_name
            )
            arrays = {"positions": atlas.space.positions, "labels": atlas.labels}
            return Atlas(
                name=file.name,
                sha256=file.sha256,
                regions=atlas.regions,
                space=atlas.space.to_description(),
                arrays={name: staged.put_array(array) for name, array in arrays.items()},
            )

        stored_atlas, is_new = get_or_create_parsed_resource(backend, request_key, build_resource)
        response.status_code = 201 if is_new else 200
        return stored_atlas


resources.add_collection(
    router, "/atlases", Atlas, AtlasResponse, filters=resources.UploadPageQuery
)
