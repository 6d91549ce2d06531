"""Resumable uploads, by the tus 1.0 protocol."""

from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from tuspyserver import create_tus_router

from cinevox_api.resources import BackendDep, Timestamp
from cinevox_api.uploads import resumable
from cinevox_services.errors import RequestError
from cinevox_services.settings import Settings

REQUEST_HEADERS = ("Tus-Resumable", "Upload-Length", "Upload-Metadata", "Upload-Offset")
RESPONSE_HEADERS = ("Tus-Resumable", "Upload-Expires", "Upload-Length", "Upload-Offset")
# A method override would bypass the role check, which uses the request's actual method.
_UNSUPPORTED_HEADERS = ("Upload-Concat", "Upload-Defer-Length", "X-HTTP-Method-Override")

router = APIRouter(tags=["uploads"])


class UploadResponse(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    metadata: dict[str, str]
    size_bytes: int
    offset: int = Field(description="The bytes received.")
    expires_at: Timestamp


class UploadList(BaseModel):
    items: list[UploadResponse]


@router.get("/uploads")
def list_uploads(backend: BackendDep) -> UploadList:
    """This key's resumable uploads, which a tus 1.0 client creates at this path. In any upload
    form, a file of the type `application/vnd.cinevox.upload-id` that contains an upload's id
    stands for that upload."""
    return UploadList.model_validate({"items": resumable.list_uploads(backend.settings)})


def create_protocol_router(settings: Settings) -> APIRouter:
    parent = APIRouter(include_in_schema=False)

    def check_request(
        request: Request, upload_length: Annotated[int | None, Header(ge=0)] = None
    ) -> None:
        for name in _UNSUPPORTED_HEADERS:
            if name in request.headers:
                raise RequestError(f"The header `{name}` is not supported.")
        if request.method != "POST":
            return
        if upload_length is None:
            raise RequestError("The header `Upload-Length` is required.")
        if int(request.headers.get("content-length", 0)):
            raise RequestError("Creating an upload takes no body. Send the bytes with PATCH.")
        if upload_length > (limit := settings.max_upload_bytes):
            detail = f"`Upload-Length` is {upload_length:,}, larger than the limit, {limit:,}."
            raise HTTPException(413, detail)
        resumable.require_disk_space(settings, upload_length)

    # Precedes the library's route, which lists the extensions that `check_request` rejects.
    @parent.options("/uploads")
    @parent.options("/uploads/")
    def describe_protocol() -> Response:
        headers = dict.fromkeys(("Tus-Resumable", "Tus-Version"), "1.0.0")
        headers["Tus-Extension"] = "creation,expiration,termination"
        return Response(None, 204, headers | {"Tus-Max-Size": str(settings.max_upload_bytes)})

    tus_router = create_tus_router(
        "uploads",
        max_size=settings.max_upload_bytes,
        days_to_keep=settings.upload_expiry_days,
        storage=resumable.UploadStorage(settings),
    )
    parent.include_router(tus_router, dependencies=[Depends(check_request)])
    return parent
