"""Loading of a result's maps, their layout on the brain, and the atlases that suit them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from sqlalchemy import select

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.figures import meshes
from cinevox_science.figures.layout import BrainLayout, build_layout, list_compatible_atlases
from cinevox_science.figures.style import MapSpec, list_map_specs
from cinevox_science.geometry import regions
from cinevox_science.geometry.space import Space
from cinevox_services.backend import Backend
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Atlas, Result
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import Json

GLASSER_ATLAS_ID = "hcp-mmp1"
_GLASSER_ATLAS_NAME = "HCP-MMP1.0 (built in)"
_CACHED_LAYOUT_COUNT = 8
_SAMPLED_VOLUME_FRACTIONS = (0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class AtlasOption:
    id: str
    name: str


def load_space(backend: Backend, geometry: Json) -> Space:
    return Space.from_stored(geometry, lambda manifest: backend.open_array(manifest).load())


def list_result_maps(result: Result) -> list[MapSpec]:
    if "geometry" not in result.details:
        return []
    axes = result.details.get("axes", {})
    shapes = {
        name: manifest["shape"]
        for name, manifest in result.arrays.items()
        if name not in axes or (axes[name]["has_voxels"] and not axes[name].get("geometry"))
    }
    row_names = {name: array_axes.get("rows") for name, array_axes in axes.items()}
    return list_map_specs(shapes, result.summary, row_names)


def load_map_values(backend: Backend, result: Result, array_name: str, row: int | None) -> Array:
    """Return the array `array_name`, or its `row` if it is 2-D."""
    array = backend.open_array(result.arrays[array_name])
    if len(array.shape) == 1 or row is None:
        return array.load()
    row_count, voxel_count = array.shape
    if row >= row_count:
        raise RequestError(f"`row` is {row}, but {array_name} has only {row_count}.")
    blocks = iter_column_blocks(voxel_count, 4 * row_count)
    return np.concatenate([array[row : row + 1, block][0].copy() for block in blocks])


def load_scale_values(backend: Backend, result: Result, spec: MapSpec) -> Array:
    """Return the values to fit a color scale to. A time series has one scale for all volumes."""
    if not spec.is_time_series:
        return load_map_values(backend, result, spec.array, spec.row)
    volume_count = result.arrays[spec.quantity]["shape"][0]
    rows = [int(fraction * volume_count) for fraction in _SAMPLED_VOLUME_FRACTIONS]
    return np.concatenate([load_map_values(backend, result, spec.quantity, row) for row in rows])


def list_atlas_options(backend: Backend, result: Result) -> tuple[list[AtlasOption], str | None]:
    """Return the atlases that suit `result`, and the id of its default.

    The default is an atlas whose regions have the names of the result's columns, or else the one
    that the analysis used, or else HCP-MMP1.0 for vertices of fsLR 32k.
    """
    space = _load_result_space(backend, result)
    with backend.database.begin_read() as session:
        rows = session.scalars(select(Atlas).order_by(Atlas.created_at.desc())).all()
    entries = [(AtlasOption(row.id, row.name), row.space, row.regions) for row in rows]
    if meshes.FSLR_VERTEX_COUNT in space.vertices.values():
        glasser = meshes.load_glasser_atlas()
        option = AtlasOption(GLASSER_ATLAS_ID, _GLASSER_ATLAS_NAME)
        entries.append((option, glasser.space.to_description(), glasser.regions))
    indices = list_compatible_atlases(space, [(grid, len(names)) for _, grid, names in entries])
    options, preferred_ids = [], []
    for option, grid, names in (entries[index] for index in indices):
        options.append(option)
        names_sha256 = Space.from_voxel_count(len(names), names).parcel_names_sha256
        is_parcellation = space.kind == "array" and grid["kind"] in ("volume", "surface")
        if is_parcellation and names_sha256 == space.parcel_names_sha256:
            preferred_ids.append(option.id)
    preferred_ids += [result.provenance.get("parameters", {}).get("atlas"), GLASSER_ATLAS_ID]
    ids = {option.id for option in options}
    return options, next((id for id in preferred_ids if id in ids), None)


def resolve_atlas_id(backend: Backend, result: Result, atlas_id: str | None) -> str | None:
    """Return the result's default for None, and raise `NotFoundError` for a deleted atlas."""
    if atlas_id is None:
        return list_atlas_options(backend, result)[1]
    if atlas_id != GLASSER_ATLAS_ID:
        _get_row(backend, Atlas, atlas_id)
    return atlas_id


def load_layout(backend: Backend, result: Result, atlas_id: str | None) -> BrainLayout | None:
    """`atlas_id` is a result of `resolve_atlas_id`."""
    return _load_cached_layout(backend, result.id, result.created_at, atlas_id)


@lru_cache(_CACHED_LAYOUT_COUNT)
def _load_cached_layout(
    backend: Backend, id: str, created_at: float, atlas_id: str | None
) -> BrainLayout | None:
    """`created_at` distinguishes a result that was deleted and computed again with the same id."""
    space = _load_result_space(backend, _get_row(backend, Result, id))
    return build_layout(space, _load_atlas(backend, atlas_id) if atlas_id else None)


def _load_result_space(backend: Backend, result: Result) -> Space:
    if "geometry" not in result.details:
        raise RequestError(f"{result.id} has no maps, since its arrays have no axis of voxels.")
    return load_space(backend, result.details["geometry"])


def _load_atlas(backend: Backend, id: str) -> regions.Atlas:
    if id == GLASSER_ATLAS_ID:
        return meshes.load_glasser_atlas()
    row = _get_row(backend, Atlas, id)
    space = load_space(backend, {"space": row.space, "positions": row.arrays["positions"]})
    return regions.Atlas(space, backend.open_array(row.arrays["labels"]).load(), row.regions)


def _get_row[T: (Atlas, Result)](backend: Backend, table: type[T], id: str) -> T:
    with backend.database.begin_read() as session:
        return get_or_raise(session, table, id)
