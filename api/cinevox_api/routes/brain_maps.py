"""What the page needs to draw a result's maps: their list, color scales, views and locations."""

import base64
import zlib
from typing import Annotated, Any, Literal, get_args

import numpy as np
from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, Field

from cinevox_api import brain_maps
from cinevox_api.brain_maps import AtlasOption
from cinevox_api.resources import BackendDep, load_result
from cinevox_api.routes import downloads
from cinevox_api.routes.figures import AtlasQuery, ScaleQuery, ViewQuery
from cinevox_science.arrays import Array
from cinevox_science.figures import meshes, volume_views
from cinevox_science.figures.layout import LabelLookup
from cinevox_science.figures.location import VoxelLocation, locate_voxel
from cinevox_science.figures.panels import Panel, RegionLabel
from cinevox_science.figures.scale import (
    ColormapName,
    ScaleOptions,
    ThresholdRule,
    fit_color_scale,
    get_palette,
)
from cinevox_science.figures.style import (
    ArrayStyle,
    MapSpec,
    find_map_spec,
    get_array_style,
    get_quantity,
)
from cinevox_science.figures.views import VIEWS, ViewOptions, build_view, list_views
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_services.errors import NotFoundError, RequestError

router = APIRouter(tags=["results"])

_VIEW_WIDTH_PIXELS = 1500
_MAX_LISTED_ROW_COUNT = 500
_ENCODING = "Row-major little-endian values, compressed with zlib, in base64."


class SliceRange(BaseModel):
    min: float
    max: float
    step: float


class MapListResponse(BaseModel):
    items: list[MapSpec] = Field(description=f"At most {_MAX_LISTED_ROW_COUNT} rows of an array.")
    views: dict[str, str] = Field(description="The label of each view. Empty without geometry.")
    colormaps: list[str]
    atlases: list[AtlasOption]
    atlas: str | None
    mesh_sizes: dict[str, int] = Field(description="The vertex count of `left` and `right`.")
    slice_ranges: list[SliceRange] = Field(description="x, y and z of a volume's voxels, in mm.")


class ScaleResponse(BaseModel):
    colormap: str
    palette: list[list[int]] = Field(description="255 RGB colors, in equal steps of the scale.")
    low: float
    high: float
    ticks: list[float]
    is_logarithmic: bool
    threshold_rule: ThresholdRule
    categories: list[str]


class PanelResponse(BaseModel):
    title: str
    directions: str = Field(description="The anatomical directions of the left and right edges.")
    width: int
    height: int
    voxel_indices: str = Field(description=f"int32; −1 is no voxel. {_ENCODING}")
    underlay: str = Field(description="uint8: the gray level where no value is shown.")
    brightness: str = Field(description="uint8: each color is multiplied by this over 255.")
    region_labels: list[RegionLabel]


class ViewResponse(BaseModel):
    panels: list[PanelResponse]
    column_count: int
    anatomy: str
    position: list[float] | None


class StyleResponse(ArrayStyle):
    """An array's label, unit and color scale. `palette` is `colormap` as 255 RGB triples.
    `step_seconds` is the interval between the rows of `accumulation`."""

    palette: list[list[int]]
    step_seconds: float | None


@router.get("/results/{id:resource_id}/maps")
def list_maps(
    backend: BackendDep, id: str, query: Annotated[AtlasQuery, Query()]
) -> MapListResponse:
    """A result's maps, and the views and atlases that they can be drawn with."""
    result = load_result(backend, id)
    atlases, default_atlas_id = brain_maps.list_atlas_options(backend, result)
    atlas_id = query.atlas and brain_maps.resolve_atlas_id(backend, result, query.atlas)
    layout = brain_maps.load_layout(backend, result, atlas_id or default_atlas_id)
    specs, hemispheres = brain_maps.list_result_maps(result), {}
    if layout:
        hemispheres = layout.voxels.hemispheres
    return MapListResponse(
        items=[spec for spec in specs if (spec.row or 0) < _MAX_LISTED_ROW_COUNT],
        views={name: VIEWS[name].label for name in list_views(layout)},
        colormaps=list(get_args(ColormapName)),
        atlases=atlases,
        atlas=atlas_id or default_atlas_id,
        mesh_sizes={meshes.SIDE_NAMES[side]: len(hemispheres[side]) for side in hemispheres},
        slice_ranges=_list_slice_ranges(layout.voxels) if layout else [],
    )


@router.get("/results/{id:resource_id}/maps/{name}/scale")
def get_color_scale(
    backend: BackendDep, id: str, name: str, query: Annotated[ScaleQuery, Query()]
) -> ScaleResponse:
    """The color scale that the map's figure has with the same parameters."""
    result = load_result(backend, id)
    spec = find_map_spec(brain_maps.list_result_maps(result), name, query.row)
    options = ScaleOptions(colormap=query.colormap, low=query.low, high=query.high)
    scale = fit_color_scale(spec, brain_maps.load_scale_values(backend, result, spec), options)
    palette = get_palette(scale.colormap).tolist()
    return ScaleResponse(**vars(scale), palette=palette, ticks=scale.list_tick_values())


@router.get("/results/{id:resource_id}/maps/{name}/view")
def get_view(
    backend: BackendDep, id: str, name: str, query: Annotated[ViewQuery, Query()]
) -> ViewResponse:
    """The panels of the map's figure, as images of voxel indices."""
    result = load_result(backend, id)
    find_map_spec(brain_maps.list_result_maps(result), name, query.row)
    atlas_id = brain_maps.resolve_atlas_id(backend, result, query.atlas)
    view = build_view(
        brain_maps.load_layout(backend, result, atlas_id),
        brain_maps.load_map_values(backend, result, name, query.row),
        ViewOptions(**query.model_dump(exclude={"atlas", "row"})),
        _VIEW_WIDTH_PIXELS,
    )
    return ViewResponse(**view._asdict() | {"panels": [*map(_encode_panel, view.panels)]})


@router.get("/results/{id:resource_id}/vertices")
def get_vertex_voxels(
    backend: BackendDep, id: str, query: Annotated[AtlasQuery, Query()]
) -> dict[str, str]:
    """For `left` and `right`, the voxel index at each vertex, encoded as in a view's panels."""
    result = load_result(backend, id)
    atlas_id = brain_maps.resolve_atlas_id(backend, result, query.atlas)
    layout = brain_maps.load_layout(backend, result, atlas_id)
    hemispheres = layout.voxels.hemispheres if layout else {}
    return {meshes.SIDE_NAMES[side]: _encode_array(hemispheres[side]) for side in hemispheres}


@router.get("/results/{id:resource_id}/voxels/{index}")
def get_voxel_location(
    backend: BackendDep,
    id: str,
    index: Annotated[int, Path(ge=0)],
    query: Annotated[AtlasQuery, Query()],
) -> VoxelLocation:
    """The coordinates, structure and region of one index of the arrays' last axis."""
    result = load_result(backend, id)
    atlas_id = brain_maps.resolve_atlas_id(backend, result, query.atlas)
    layout = brain_maps.load_layout(backend, result, atlas_id)
    if index >= (voxel_count := result.details["geometry"]["space"]["voxels"]):
        raise RequestError(f"`index` is {index}, but {id} has only {voxel_count} voxels.")
    return locate_voxel(layout, index) if layout else VoxelLocation()


@router.get("/meshes/{vertices}/{side}", response_class=downloads.DownloadResponse)
def get_mesh(vertices: int, side: Literal["left", "right"]) -> Response:
    """An inflated hemisphere as GIFTI: fsLR 32k (32492 vertices), fsaverage5 (10242), fsaverage6
    (40962) or fsaverage (163842)."""
    if vertices not in meshes.MESH_NAMES:
        raise NotFoundError(f"`vertices` is {vertices}; meshes have {list(meshes.MESH_NAMES)}.")
    content = meshes.encode_gifti_mesh(vertices, downloads.HEMISPHERE_STRUCTURES[side])
    headers = {"Cache-Control": "private, max-age=86400"}
    return Response(content, 200, headers, downloads.DownloadResponse.media_type)


@router.get("/results/{id:resource_id}/styles")
def get_styles(backend: BackendDep, id: str) -> dict[str, StyleResponse]:
    """The label, unit and color scale of each array of a result, as its figures use them."""
    result, styles = load_result(backend, id), {}
    for name in result.arrays:
        style = get_array_style(get_quantity(name, result.summary))
        palette: Any = get_palette(style["colormap"]).tolist()
        step_seconds = 1 / GATE_FRAME_RATE if name == "accumulation" else None
        styles[name] = StyleResponse(**style, palette=palette, step_seconds=step_seconds)
    return styles


def _list_slice_ranges(voxels: LabelLookup) -> list[SliceRange]:
    if not len(points := voxels.volume_points):
        return []
    columns = zip(points.min(0), points.max(0), volume_views.get_voxel_sizes(voxels), strict=True)
    return [SliceRange(min=low, max=high, step=step) for low, high, step in columns]


def _encode_panel(panel: Panel) -> PanelResponse:
    height, width = panel.underlay.shape
    images = {
        name: _encode_array(value)
        for name, value in vars(panel).items()
        if isinstance(value, np.ndarray)
    }
    return PanelResponse(**vars(panel) | images, width=width, height=height)


def _encode_array(values: Array) -> str:
    return base64.b64encode(zlib.compress(values.tobytes(), 1)).decode()
