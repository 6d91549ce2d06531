"""Response models, pagination, and the list, get, rename and delete routes of every collection."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Annotated, Any, Self, cast

from fastapi import APIRouter, Depends, Query, Request
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    model_validator,
)
from sqlalchemy import ColumnElement, Select, select, tuple_
from sqlalchemy.orm import Session
from starlette.convertors import StringConvertor, register_url_convertor

from cinevox_services.backend import Backend
from cinevox_services.db.database import get_or_raise, get_result_or_raise
from cinevox_services.db.disk_reserve import refill_reserve, write_with_reserve
from cinevox_services.db.models import NamedUpload, Resource, Result
from cinevox_services.deletion import delete_resource
from cinevox_services.errors import NotFoundError, RequestError
from cinevox_services.naming import rename_resource
from cinevox_services.schemas.base import Name, RequestModel
from cinevox_services.schemas.enums import JobKind


async def _get_backend(request: Request) -> Backend:
    return cast(Backend, request.app.state.backend)


BackendDep = Annotated[Backend, Depends(_get_backend)]
Timestamp = Annotated[
    datetime,
    BeforeValidator(lambda t: datetime.fromtimestamp(t, UTC) if isinstance(t, float) else t),
]


class _ResourceIdConvertor(StringConvertor):
    """The id of a repository's network, such as hf:OWNER/NAME@COMMIT, contains a slash."""

    regex = "(?:(?:hf|transcript):[^/]+/)?[^/]+"


register_url_convertor("resource_id", _ResourceIdConvertor())


class ResponseModel(BaseModel):
    """A resource's representation in the API."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    created_at: Timestamp

    @model_validator(mode="wrap")
    @classmethod
    def _apply_custom_name(cls, source: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        response = validate(source)
        if isinstance(source, NamedUpload) and source.custom_name:
            return response.model_copy(update={"name": source.custom_name})
        return response


class RenameRequest(RequestModel):
    name: Name | None = Field(description="Null restores the default.")


class Page[ResponseT: ResponseModel](BaseModel):
    items: list[ResponseT]
    next: str | None


class PageQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    limit: int = Query(100, ge=1, le=1000)
    cursor: str | None = Query(None, description="The `next` of the previous page.")


class UploadPageQuery(PageQuery):
    sha256: str | None = Query(None, pattern="^[0-9a-f]{64}$", description="Filter by file hash.")


def fetch_page[ResourceT: Resource](
    session: Session, table: type[ResourceT], query: Select[ResourceT], paging: PageQuery
) -> tuple[list[ResourceT], str | None]:
    """Return one page of resources, newest first, and the cursor of the next page."""
    if paging.cursor:
        query = query.where(tuple_(table.created_at, table.id) < _decode_cursor(paging.cursor))
    query = query.order_by(table.created_at.desc(), table.id.desc()).limit(paging.limit + 1)
    resources = list(session.scalars(query))
    if len(resources) <= paging.limit:
        return resources, None
    position = f"{resources[-2].created_at!r} {resources[-2].id}"
    return resources[:-1], base64.urlsafe_b64encode(position.encode()).decode()


def _decode_cursor(cursor: str) -> tuple[float, str]:
    try:
        created_at, id = base64.urlsafe_b64decode(cursor).decode("ascii").split(" ")
        if id.isprintable():
            return float(created_at), id
    except ValueError:
        pass
    raise RequestError(f"`cursor` is {cursor!r:.80}; expected the `next` of a previous page.")


@contextmanager
def convert_not_found_to_422() -> Iterator[None]:
    """An unknown id in a request's body is a 422; 404 is reserved for ids in the path."""
    try:
        yield
    except NotFoundError as error:
        raise RequestError(str(error)) from error


def load_result(backend: Backend, id: str) -> Result:
    with backend.database.begin_read() as session:
        return get_or_raise(session, Result, id)


def delete_and_clean_up(backend: Backend, find_resource: Callable[[Session], Resource]) -> None:
    object_keys = write_with_reserve(
        backend.database, lambda s: delete_resource(s, find_resource(s))
    )
    backend.store.delete_objects(object_keys)
    refill_reserve(backend.database)


def describe_upload_route(response_model: type[BaseModel]) -> dict[str, Any]:
    """Return the options of a route that responds 201 if a resource is new, and 200 otherwise."""
    responses = {200: {"model": response_model}}
    return {"status_code": 201, "response_model": response_model, "responses": responses}


def add_collection(
    router: APIRouter,
    path: str,
    table: type[Resource],
    response_model: Any,
    kind: JobKind | None = None,
    filters: type[PageQuery] = PageQuery,
    where: ColumnElement[bool] | None = None,
    noun: str | None = None,
) -> None:
    """Add the list, get and delete routes of `table` under `path`, and the rename route of
    results and named uploads.

    `kind` restricts the results table to one kind. The extra fields of `filters` filter by column,
    and `where` restricts the list. `noun` names the operations.
    """
    noun = noun or kind or table.__name__.lower()

    def find_resource(session: Session, id: str) -> Resource:
        return get_result_or_raise(session, kind, id) if kind else get_or_raise(session, table, id)

    def list_resources(backend: BackendDep, paging: PageQuery) -> Any:
        query = select(table).filter_by(kind=kind) if kind else select(table)
        query = query if where is None else query.where(where)
        query = query.filter_by(**paging.model_dump(exclude={"limit", "cursor"}, exclude_none=True))
        with backend.database.begin_read() as session:
            resources, cursor = fetch_page(session, table, query, paging)
        return {"items": resources, "next": cursor}

    list_resources.__annotations__["paging"] = Annotated[filters, Query()]
    router.get(path, name=f"list {path[1:]}", response_model=Page[response_model])(list_resources)

    @router.get(path + "/{id:resource_id}", name=f"get {noun}", response_model=response_model)
    def get_resource(backend: BackendDep, id: str) -> Any:
        with backend.database.begin_read() as session:
            return find_resource(session, id)

    @router.delete(path + "/{id:resource_id}", name=f"delete {noun}", status_code=204)
    def remove_resource(backend: BackendDep, id: str) -> None:
        delete_and_clean_up(backend, lambda session: find_resource(session, id))

    def set_name(backend: BackendDep, id: str, request: RenameRequest) -> Any:
        with backend.database.begin_write() as session:
            resource = find_resource(session, id)
            rename_resource(session, resource, request.name)
            return resource

    if issubclass(table, Result | NamedUpload):
        route_options = {"name": f"rename {noun}", "response_model": response_model}
        router.patch(path + "/{id:resource_id}", **route_options)(set_name)
