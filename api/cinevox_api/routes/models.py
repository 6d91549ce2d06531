"""Export and import of fitted models."""

from typing import Annotated

from fastapi import APIRouter, File, Query, Response, UploadFile
from pydantic import Field

from cinevox_api import resources
from cinevox_api.download_names import build_filename
from cinevox_api.resources import BackendDep
from cinevox_api.routes import downloads
from cinevox_api.routes.results import ResultResponse
from cinevox_api.sharing.exporting import build_model_record
from cinevox_api.sharing.importing import import_model_file
from cinevox_api.uploads.files import create_upload_directory
from cinevox_science.sharing.model_file import encode_model_file
from cinevox_services.db.models import Result
from cinevox_services.schemas.base import RequestModel

router = APIRouter(tags=["results"])


class ModelForm(RequestModel):
    file: UploadFile = Field(description="From /models/{id}/export or `EncodingModel.save`.")


class ExportQuery(RequestModel):
    description: str | None = Query(
        None,
        max_length=5000,
        pattern=r"^[^\x00]*$",
        description="Text for the model card, such as its authors and license.",
    )


@router.get("/models/{id}/export", response_class=downloads.DownloadResponse)
def export_model(backend: BackendDep, id: str, query: Annotated[ExportQuery, Query()]) -> Response:
    """The model as one safetensors file, with a model card and without responses."""
    chunks, size = encode_model_file(build_model_record(backend, id, query.description))
    filename = build_filename(resources.load_result(backend, id), "export.safetensors")
    response = downloads.build_download_response(chunks, filename)
    response.headers["Content-Length"] = str(size)
    return response


@router.post("/models/import", **resources.describe_upload_route(ResultResponse))
def import_model(
    backend: BackendDep, form: Annotated[ModelForm, File()], response: Response
) -> Result:
    """Import a model file. Responds 200 if it is already stored."""
    with create_upload_directory(backend) as save_upload:
        model, is_new = import_model_file(backend, save_upload(form.file))
    response.status_code = 201 if is_new else 200
    return model
