"""A result's figures: those of its analysis, and each map on the brain."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import ConfigDict, Field

from cinevox_api import brain_maps
from cinevox_api.analyses.handler import load_handlers
from cinevox_api.brain_maps import load_space as load_space
from cinevox_api.download_names import build_filename
from cinevox_api.resources import BackendDep, load_result
from cinevox_science.figures import brain
from cinevox_science.figures.rendering import PRINT_DPI, SCREEN_DPI, FigureFormat, use_output_format
from cinevox_science.figures.scale import ColormapName, ScaleOptions, fit_color_scale
from cinevox_science.figures.style import find_map_spec, get_quantity
from cinevox_science.figures.views import ViewName, ViewOptions
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.errors import NotFoundError, RequestError
from cinevox_services.schemas.base import Id, Json, RequestModel

router = APIRouter(tags=["results"])

_CACHED_FIGURE_COUNT = 128
_MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf"}
# An SVG file contains user-supplied names, and a browser can open it as a document.
_SVG_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"

Millimeters = Annotated[
    float | None, Field(ge=-1e6, le=1e6, description="For the view `slices`: its position in mm.")
]
Limit = Annotated[float | None, Field(ge=-1e100, le=1e100, description="An end of the scale.")]


class PngResponse(Response):
    media_type = "image/png"


class AtlasQuery(RequestModel):
    model_config = ConfigDict(frozen=True)

    atlas: Id | None = Field(
        default=None,
        description="Names and outlines the regions; `hcp-mmp1` is built in for fsLR 32k. For a "
        "result without geometry, an atlas with one region per value draws value i on region i.",
    )


class RowQuery(RequestModel):
    row: int | None = Field(default=None, ge=0, description="For a 2-D array: the map's row.")


class ScaleQuery(RowQuery):
    colormap: ColormapName | None = None
    low: Limit = None
    high: Limit = None


class ViewQuery(RowQuery, AtlasQuery):
    view: ViewName | None = None
    outlines: bool | None = Field(default=None, description="By default, only in the view `flat`.")
    x: Millimeters = None
    y: Millimeters = None
    z: Millimeters = None


class FigureQuery(ScaleQuery, ViewQuery):
    threshold: float | None = Field(
        default=None,
        description="Hide lower values: in absolute value on a diverging scale. For p and q, hide "
        "higher values.",
    )
    max_q: float | None = Field(default=None, gt=0, le=1, description="Show only q below this.")
    format: FigureFormat = "png"
    dpi: int | None = Field(
        default=None, ge=72, le=600, description="130 for PNG, and 300 for SVG and PDF."
    )


_DEFAULT_QUERY = FigureQuery()


def list_figure_names(
    kind: str, shapes: Mapping[str, Sequence[int]], regions: list[Json], details: Json
) -> list[str]:
    """Return the figures of `kind` whose optional data the result has, then its brain maps."""
    has_data = {
        "regions": bool(regions),
        "layers": bool(regions) and "best_layer_share" in regions[0],
        "accumulation": "curves" in details,
        "variance": bool(regions) and "r2_split" in regions[0],
        "loss": "loss" in shapes,
    }
    figures = handler.figures if (handler := load_handlers().get(kind)) else {}
    map_names = [name for name in shapes if len(shapes[name]) == 1 and "geometry" in details]
    return [name for name in figures if has_data.get(name, True)] + map_names


def list_result_figures(result: Result) -> list[str]:
    shapes = {name: manifest["shape"] for name, manifest in result.arrays.items()}
    return list_figure_names(result.kind, shapes, result.regions, result.details)


@router.get(
    "/results/{id}/figures/{name}",
    response_class=PngResponse,
    responses={200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
)
def get_figure(
    backend: BackendDep, id: str, name: str, query: Annotated[FigureQuery, Query()] = _DEFAULT_QUERY
) -> Response:
    """One of a result's `figures`: its region table, a curve, or a map on the brain. `row` selects
    a map of a 2-D array. Only `format` and `dpi` apply to figures other than maps."""
    result = load_result(backend, id)
    names = list_result_figures(result)
    if name not in names and name not in (s.array for s in brain_maps.list_result_maps(result)):
        raise NotFoundError(f"{id} has no figure {name!r}; it has {', '.join(names) or 'none'}.")
    content = render_figure(backend, result, name, query)
    parts = (name, query.row, query.view)
    stem = "_".join(str(part) for part in parts if part is not None)
    filename = build_filename(result, f"{stem}.{query.format}")
    headers = {"Content-Disposition": f'inline; filename="{filename}"'}
    if query.format == "svg":
        headers["Content-Security-Policy"] = _SVG_POLICY
    return Response(content, 200, headers, _MEDIA_TYPES[query.format])


def render_figure(
    backend: Backend, result: Result, name: str, query: FigureQuery = _DEFAULT_QUERY
) -> bytes:
    is_map = query.row is not None or name not in load_handlers()[result.kind].figures
    if is_map:
        atlas_id = brain_maps.resolve_atlas_id(backend, result, query.atlas)
        query = query.model_copy(update={"atlas": atlas_id})
    elif options := query.model_dump(exclude={"format", "dpi"}, exclude_none=True):
        raise RequestError(f"{', '.join(options)}: only for maps, and {name!r} is not a map.")
    return _render_cached_figure(backend, result.id, result.created_at, name, is_map, query)


@lru_cache(_CACHED_FIGURE_COUNT)
def _render_cached_figure(
    backend: Backend, id: str, created_at: float, name: str, is_map: bool, query: FigureQuery
) -> bytes:
    """`created_at` distinguishes a result that was deleted and computed again with the same id."""
    result = load_result(backend, id)
    default_dpi = SCREEN_DPI if query.format == "png" else PRINT_DPI
    with use_output_format(query.format, query.dpi or default_dpi):
        if is_map:
            return _plot_map(backend, result, name, query)
        handler = load_handlers()[result.kind]
        return handler.figures[name](backend, handler.result_type.from_row(result))


def _plot_map(backend: Backend, result: Result, name: str, query: FigureQuery) -> bytes:
    spec = find_map_spec(brain_maps.list_result_maps(result), name, query.row)
    values = brain_maps.load_map_values(backend, result, name, query.row)
    scale_options, q_values = _build_options(ScaleOptions, query), None
    if query.max_q is not None and spec.q_array:
        q_values = brain_maps.load_map_values(backend, result, spec.q_array, query.row)
    if spec.is_time_series:
        sample = brain_maps.load_scale_values(backend, result, spec)
        scale = fit_color_scale(spec, sample, scale_options)
        scale_options = replace(scale_options, low=scale.low, high=scale.high)
        volume_index = (query.row or 0) + (result.summary["volumes"] if name == "tail" else 0)
        spec = replace(spec, label=f"{spec.label} at {volume_index * result.summary['tr']:g} s")
    layout = brain_maps.load_layout(backend, result, query.atlas)
    view_options = _build_options(ViewOptions, query)
    return brain.plot_map(values, spec, layout, scale_options, view_options, q_values)


def _build_options[T: (ScaleOptions, ViewOptions)](options_type: type[T], query: FigureQuery) -> T:
    options: dict[str, Any] = {f.name: getattr(query, f.name) for f in fields(options_type)}
    return options_type(**options)


def get_style_name(result: Result, array_name: str) -> str:
    return get_quantity(array_name, result.summary)
