"""The active workers."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from cinevox_api.resources import BackendDep
from cinevox_services.jobs.recovery import list_active_workers

router = APIRouter(tags=["status"])


class WorkerResponse(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    host: str | None
    device: str | None
    queues: list[str]


class WorkerList(BaseModel):
    items: list[WorkerResponse]


@router.get("/workers")
def list_workers(backend: BackendDep) -> WorkerList:
    """The workers that have sent a heartbeat within 15 s, with the device that each computes on."""
    with backend.database.begin_read() as session:
        return WorkerList.model_validate({"items": list_active_workers(session)})
