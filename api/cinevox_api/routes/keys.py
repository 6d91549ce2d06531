"""API key administration."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from sqlalchemy import select
from sqlalchemy.orm import Session

from cinevox_api.resources import BackendDep, Page, PageQuery, ResponseModel, Timestamp, fetch_page
from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.disk_reserve import write_with_reserve
from cinevox_services.db.models import ApiKey
from cinevox_services.errors import ConflictError
from cinevox_services.keys import add_key, generate_secret
from cinevox_services.schemas.base import Name, RequestModel

router = APIRouter(tags=["keys"])


class KeyRequest(RequestModel):
    name: Name
    role: Literal["read", "write", "admin"] = "write"


class KeyResponse(ResponseModel):
    name: str
    role: str
    revoked_at: Timestamp | None


class NewKeyResponse(KeyResponse):
    key: str


@router.post("/keys", status_code=201, name="make_key")
def create_key(backend: BackendDep, request: KeyRequest) -> NewKeyResponse:
    """Create a key. Only its hash is stored, so this is the only response that contains it."""
    secret = generate_secret()
    with backend.database.begin_write() as session:
        key = KeyResponse.model_validate(add_key(session, request.name, request.role, secret))
    return NewKeyResponse(**key.model_dump(), key=secret)


@router.get("/keys")
def list_keys(backend: BackendDep, paging: Annotated[PageQuery, Query()]) -> Page[KeyResponse]:
    with backend.database.begin_read() as session:
        keys, cursor = fetch_page(session, ApiKey, select(ApiKey), paging)
    return Page(items=[KeyResponse.model_validate(key) for key in keys], next=cursor)


@router.get("/keys/{id}")
def get_key(backend: BackendDep, id: str) -> KeyResponse:
    with backend.database.begin_read() as session:
        return KeyResponse.model_validate(get_or_raise(session, ApiKey, id))


@router.delete("/keys/{id}", status_code=204)
def revoke_key(backend: BackendDep, id: str) -> None:
    """Revoke a key. It remains listed."""

    def revoke_in_transaction(session: Session) -> None:
        key = get_or_raise(session, ApiKey, id)
        if session.scalars(select(ApiKey).filter_by(role="admin", revoked_at=None)).all() == [key]:
            raise ConflictError(f"{id} is the last admin key. Create another before revoking it.")
        if key.revoked_at is None:
            key.revoked_at = CurrentTime()

    write_with_reserve(backend.database, revoke_in_transaction)
