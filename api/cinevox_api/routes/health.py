"""Liveness and readiness."""

from fastapi import APIRouter, Request

from cinevox_api.readiness import ReadinessProbes
from cinevox_services.errors import UnavailableError

public_router = APIRouter(tags=["status"])
router = APIRouter(tags=["status"])


@public_router.get("/health", name="health")
async def check_liveness() -> dict[str, str]:
    """Whether the gateway is running. Requires no key."""
    return {"status": "ok"}


@router.get("/ready", name="ready")
async def check_readiness(request: Request) -> dict[str, bool]:
    """200 if the database, the store, the broker and a worker respond; else 503 within 3 s."""
    probes: ReadinessProbes = request.app.state.readiness
    statuses = await probes.get_statuses()
    if unavailable := [name for name, is_available in statuses.items() if not is_available]:
        raise UnavailableError(f"Not ready: no response from the {' or the '.join(unavailable)}.")
    return statuses
