"""One voxel's or region's part of a tuning result."""

from dataclasses import dataclass
from typing import Annotated, Self

from fastapi import APIRouter, Query
from pydantic import Field, model_validator
from sqlalchemy import select

from cinevox_api.resources import BackendDep
from cinevox_science.arrays import Array
from cinevox_science.tuning.profile import RowLabels, TuningProfile, build_profile
from cinevox_services.backend import Backend
from cinevox_services.db.database import get_result_or_raise
from cinevox_services.db.models import Video
from cinevox_services.errors import NotFoundError
from cinevox_services.schemas.analyses.tuning import TuningResult
from cinevox_services.schemas.base import Json, RequestModel

router = APIRouter(tags=["results"])


class ProfileQuery(RequestModel):
    voxel: int | None = Field(default=None, ge=0)
    region: str | None = Field(default=None, description="A name in the region table.")
    columns: int = Field(default=10, ge=0, le=10_000, description="Columns of each sign.")

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if (self.voxel is None) == (self.region is None):
            raise ValueError("exactly one of voxel and region is required")
        return self


@dataclass(frozen=True)
class ClipVideo:
    """With `has_file`, `/videos/{id}/excerpt` plays the clips of this video."""

    name: str
    has_file: bool


@dataclass(frozen=True)
class ProfileResponse(TuningProfile):
    """`videos` contains the clips' videos that this server has, by id."""

    videos: dict[str, ClipVideo]


@router.get("/results/{id}/tuning")
def get_tuning_profile(
    backend: BackendDep, id: str, query: Annotated[ProfileQuery, Query()]
) -> ProfileResponse:
    """The receptive field, layers, clips and largest column weights of a voxel or a region."""
    with backend.database.begin_read() as session:
        result = TuningResult.from_row(get_result_or_raise(session, TuningResult.kind, id))
    manifests, index = _locate_target(result, query)
    axes, summary = result.details.axes, result.summary
    columns = (axes["column_weights"].rows or ()) if "column_weights" in axes else ()
    profile = build_profile(
        {name: _read_index(backend, manifest, index) for name, manifest in manifests.items()},
        RowLabels(summary.layers, columns, result.details.column_stds, summary.videos),
        query.columns,
    )
    video_ids = {clip.video for clip in (*profile.most, *profile.least)}
    with backend.database.begin_read() as session:
        rows = session.scalars(select(Video).where(Video.id.in_(video_ids)))
        videos = {row.id: ClipVideo(row.display_name, row.has_file) for row in rows}
    return ProfileResponse(**vars(profile), videos=videos)


def _locate_target(result: TuningResult, query: ProfileQuery) -> tuple[dict[str, Json], int]:
    """Return the manifests of the arrays that contain the target, and its index in them."""
    if query.voxel is not None:
        if query.voxel >= (voxel_count := result.arrays["x"]["shape"][0]):
            raise NotFoundError(f"`voxel` is {query.voxel}; {result.id} has {voxel_count} voxels.")
        return result.arrays, query.voxel
    if query.region not in (names := [row["region"] for row in result.regions]):
        raise NotFoundError(f"{result.id} has no region {query.region!r}; it has {names[:10]}.")
    return result.details.region_arrays, names.index(query.region)


def _read_index(backend: Backend, manifest: Json, index: int) -> Array:
    array = backend.open_array(manifest)
    return array[:, index : index + 1].reshape(array.shape[:-1])
