"""The views in which a map can be drawn, for the page and the figures."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.figures import meshes, surface_views, template, volume_views
from cinevox_science.figures.layout import BrainLayout
from cinevox_science.figures.panels import Panel

ViewName = Literal[
    "inflated", "lateral", "medial", "top", "bottom", "back", "flat", "slices", "axial", "scatter"
]


class ViewSpec(NamedTuple):
    """`relative_size` is a panel's longer side, as a fraction of the whole figure's width."""

    label: str
    column_count: int
    relative_size: float
    is_volume: bool = False


VIEWS: dict[ViewName, ViewSpec] = {
    "inflated": ViewSpec("Lateral and medial", 2, 0.48),
    "lateral": ViewSpec("Lateral", 2, 0.48),
    "medial": ViewSpec("Medial", 2, 0.48),
    "top": ViewSpec("Top", 1, 0.48),
    "bottom": ViewSpec("Bottom", 1, 0.48),
    "back": ViewSpec("Back", 1, 0.48),
    "flat": ViewSpec("Flat", 2, 0.48),
    "slices": ViewSpec("Three planes", 3, 0.31, is_volume=True),
    "axial": ViewSpec("Axial series", 4, 0.23, is_volume=True),
}


@dataclass(frozen=True, kw_only=True)
class ViewOptions:
    """
    Attributes:
        view: The default is `inflated` for a map with a cortical mesh, otherwise `axial`.
            `scatter` plots the values by index, and is the default without geometry.
        outlines: Whether to outline the regions. By default, only the flat view does.
        x, y, z: The position of the view `slices` in mm. The default is central in the data.
    """

    view: ViewName | None = None
    outlines: bool | None = None
    x: float | None = None
    y: float | None = None
    z: float | None = None


class BrainView(NamedTuple):
    """`anatomy` names the template that the map is drawn on. `position` is that of `slices`."""

    panels: list[Panel]
    column_count: int
    anatomy: str
    position: list[float] | None = None


def list_views(layout: BrainLayout | None) -> list[ViewName]:
    if layout is None:
        return []
    has_mesh, has_volume = bool(layout.voxels.hemispheres), bool(len(layout.voxels.volume_labels))
    return [name for name, spec in VIEWS.items() if (has_volume if spec.is_volume else has_mesh)]


def build_view(
    layout: BrainLayout | None, values: Array, options: ViewOptions, width: int
) -> BrainView:
    """Build the panels of a figure that is `width` pixels wide. Only the slice positions depend on
    `values` (voxel_count,)."""
    names = list_views(layout)
    name: ViewName = options.view or ("inflated" if "inflated" in names else "axial")
    if layout is None or name not in names:
        raise InputError(f"`view` is {name!r}; this map has {', '.join(names) or 'no views'}.")
    spec, voxels = VIEWS[name], layout.voxels
    size, position = round(width * spec.relative_size), None
    outlines = name == "flat" if options.outlines is None else options.outlines
    if name == "slices":
        defaults = volume_views.find_default_position(voxels, values)
        pairs = zip((options.x, options.y, options.z), defaults, strict=True)
        position = [default if value is None else value for value, default in pairs]
        panels = volume_views.build_orthogonal_panels(layout, position, size, outlines)
    elif name == "axial":
        panels = volume_views.build_axial_panels(layout, values, size, outlines)
    else:
        panels = surface_views.build_surface_panels(layout, name, size, outlines)
    if spec.is_volume:
        anatomy = "MNI152" if template.is_mni152(voxels.space) else ""
    else:
        mesh_names = (meshes.MESH_NAMES[len(labels)] for labels in voxels.hemispheres.values())
        anatomy = " and ".join(dict.fromkeys(mesh_names))
    column_count = len(voxels.hemispheres) if spec.column_count == 2 else spec.column_count
    return BrainView(panels, min(column_count, len(panels)), anatomy, position)
