"""Freeing storage."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from cinevox_api.pruning import delete_cache_entries, list_cache_entries
from cinevox_api.resources import BackendDep
from cinevox_services.schemas.base import RequestModel

router = APIRouter(tags=["storage"])


class PruneRequest(RequestModel):
    dry_run: bool = Field(False, description="List the results without deleting them.")
    unused_days: float = Field(0, ge=0, le=1e5, description="Keep results used more recently.")


class PrunedResult(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    kind: str
    title: str
    size_bytes: int


class KeptResult(PrunedResult):
    reason: str


class PruneResponse(BaseModel):
    items: list[PrunedResult]
    size_bytes: int = Field(description="The total of `items`.")
    kept: list[KeptResult] = Field(description="Unused cached results that cannot be recomputed.")


@router.post("/prune")
def prune_cache(backend: BackendDep, request: PruneRequest) -> PruneResponse:
    """Delete the intermediate results, such as extracted features, that were never requested
    directly, that no result or active job requires, and that can be computed again."""
    entries = list_cache_entries(backend, request.unused_days)
    items = [entry for entry in entries if entry.reason is None]
    if not request.dry_run:
        ids = delete_cache_entries(backend, [entry.id for entry in items], request.unused_days)
        items = [entry for entry in items if entry.id in ids]
    kept = [entry for entry in entries if entry.reason]
    size_bytes = sum(entry.size_bytes for entry in items)
    return PruneResponse.model_validate({"items": items, "size_bytes": size_bytes, "kept": kept})
