"""Figures of one value per voxel: on the cortex, in slices, or as a scatter plot.

Positions are fixed and in inches, because a layout engine would take most of the rendering time.
"""

import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.figures.layout import BrainLayout, build_layout
from cinevox_science.figures.panels import REGION_LABEL_HEIGHT, Panel
from cinevox_science.figures.rendering import PRINT_DPI, render_as_png
from cinevox_science.figures.scale import (
    COLOR_COUNT,
    ColorScale,
    ScaleOptions,
    fit_color_scale,
    get_palette,
)
from cinevox_science.figures.style import MapSpec, list_map_specs
from cinevox_science.figures.views import BrainView, ViewOptions, build_view, list_views
from cinevox_science.geometry.space import Space

FIGURE_WIDTH_INCHES = 7.0
_TITLE_INCHES, _LINE_INCHES, _BAR_WIDTH_INCHES = 0.24, 0.16, 2.8
_SCATTER_INCHES = 2.6
_HIDDEN_LEVEL = 221
_CAPTION_CHARACTER_COUNT = 90
_THRESHOLD_TEMPLATES = {
    "min": "value ≥ {:g}",
    "min_absolute": "|value| ≥ {:g}",
    "max": "value ≤ {:g}",
}


def plot_brain_map(values: Array, space: Space, name: str) -> bytes:
    """Plot `values` (voxel_count,) with the label and the default scale of the array `name`."""
    (spec,) = list_map_specs({name: values.shape}, {})
    return plot_map(values, spec, build_layout(space), ScaleOptions(), ViewOptions())


@render_as_png
def plot_map(
    values: Array,
    spec: MapSpec,
    layout: BrainLayout | None,
    scale_options: ScaleOptions,
    view_options: ViewOptions,
    q_values: Array | None = None,
) -> Figure:
    """Plot `values` (voxel_count,). `q_values` are required with `scale_options.max_q`."""
    scale = fit_color_scale(spec, values, scale_options)
    color_indices, caption = scale.compute_color_indices(values), spec.label
    if scale.threshold is not None:
        caption += ", " + _THRESHOLD_TEMPLATES[scale.threshold_rule].format(scale.threshold)
    if (max_q := scale_options.max_q) is not None:
        if q_values is None or np.isnan(q_values).all():
            raise InputError(f"`max_q` is {max_q:g}, but {spec.array} has no q-values.")
        color_indices[~(q_values.astype(float) < max_q)] = 0
        caption += f", {spec.q_label} < {max_q:g}"
    if view_options.view == "scatter" or not (view_options.view or list_views(layout)):
        axes = _create_canvas(_SCATTER_INCHES, scale, values, caption)
        _plot_scatter(axes, values, color_indices, scale, spec.label)
    else:
        dpi = min(matplotlib.rcParams["figure.dpi"], PRINT_DPI)
        view = build_view(layout, values, view_options, round(FIGURE_WIDTH_INCHES * dpi))
        row_inches = _TITLE_INCHES + max(len(panel.underlay) for panel in view.panels) / dpi
        row_count = -(-len(view.panels) // view.column_count)
        caption += f", on {view.anatomy}" if view.anatomy else ""
        axes = _create_canvas(row_count * row_inches, scale, values, caption)
        _plot_panels(axes, view, color_indices, get_palette(scale.colormap), row_inches, dpi)
    return axes.figure  # type: ignore[return-value]


def _create_canvas(body_inches: float, scale: ColorScale, values: Array, caption: str) -> Axes:
    """Return an axes that fills a figure, in inches from its top left corner, with the legend and
    `caption` below `body_inches`."""
    lines = textwrap.wrap(caption, _CAPTION_CHARACTER_COUNT)
    legend_rows = _wrap_categories(scale.categories)
    legend_top = body_inches + 0.12
    caption_top = legend_top + _LINE_INCHES * (len(legend_rows) or 2) + 0.04
    height = caption_top + _LINE_INCHES * len(lines) + 0.08
    figure = Figure((FIGURE_WIDTH_INCHES, height))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, FIGURE_WIDTH_INCHES), ylim=(height, 0))
    axes.set_autoscale_on(False)
    axes.set_axis_off()
    if scale.categories:
        _plot_categories(axes, scale, legend_rows, legend_top)
    else:
        _plot_color_bar(axes, scale, values, legend_top)
    axes.text(FIGURE_WIDTH_INCHES / 2, caption_top, "\n".join(lines), ha="center", va="top")
    return axes


def _plot_color_bar(axes: Axes, scale: ColorScale, values: Array, top: float) -> None:
    """The values that the threshold hides are gray. A limit that values exceed has ≤ or ≥."""
    bin_centers = scale.invert(np.linspace(0, 1, 2 * COLOR_COUNT + 1)[1::2])
    colors = _get_colors(scale, scale.compute_color_indices(bin_centers))
    left = (FIGURE_WIDTH_INCHES - _BAR_WIDTH_INCHES) / 2
    _draw_image(axes, colors[None], "Color bar", left, top, _BAR_WIDTH_INCHES, 0.11)
    values = np.asarray(values, float)
    prefixes = "≤ " * bool((values < scale.low).any()), "", "≥ " * bool((values > scale.high).any())
    for fraction, prefix, value in zip(
        (0, 0.5, 1), prefixes, scale.list_tick_values(), strict=True
    ):
        text = f"{prefix}{value:.4g}".replace("-", "−")
        axes.text(left + fraction * _BAR_WIDTH_INCHES, top + 0.15, text, ha="center", va="top")


def _wrap_categories(categories: Sequence[str]) -> list[Sequence[str]]:
    column_count = max(1, int(FIGURE_WIDTH_INCHES / _get_category_inches(categories)))
    return [categories[i : i + column_count] for i in range(0, len(categories), column_count)]


def _get_category_inches(categories: Sequence[str]) -> float:
    return 0.35 + 0.07 * max(map(len, categories), default=0)


def _plot_categories(
    axes: Axes, scale: ColorScale, rows: Sequence[Sequence[str]], top: float
) -> None:
    numbers = np.arange(len(scale.categories)) + 1
    colors = iter(_get_colors(scale, scale.compute_color_indices(numbers)) / 255)
    width = _get_category_inches(scale.categories)
    left = max(0.05, (FIGURE_WIDTH_INCHES - width * len(rows[0])) / 2)
    for row_index, row in enumerate(rows):
        for column_index, name in enumerate(row):
            x, y = left + column_index * width, top + row_index * _LINE_INCHES
            axes.add_artist(Rectangle((x, y), 0.11, 0.11, facecolor=next(colors)))
            axes.text(x + 0.16, y + 0.06, name, va="center", size=8)


def _plot_panels(
    axes: Axes, view: BrainView, color_indices: Array, palette: Array, row_inches: float, dpi: float
) -> None:
    column_inches = FIGURE_WIDTH_INCHES / view.column_count
    for index, panel in enumerate(view.panels):
        row_index, column_index = divmod(index, view.column_count)
        height, width = (size / dpi for size in panel.underlay.shape)
        left = (column_index + 0.5) * column_inches - width / 2
        top = row_index * row_inches + _TITLE_INCHES
        pixels = panel.compute_pixels(color_indices, palette)
        _draw_image(axes, pixels, panel.title, left, top, width, height)
        _label_panel(axes, panel, left, top, width, height)


def _label_panel(
    axes: Axes, panel: Panel, left: float, top: float, width: float, height: float
) -> None:
    axes.text(left + width / 2, top - 0.05, panel.title, ha="center")
    for direction, x, alignment in zip(
        panel.directions,
        (left + 0.08 * width, left + 0.92 * width),
        ("left", "right"),
        strict=False,
    ):
        axes.text(x, top - 0.05, direction, ha=alignment, color="0.35", size=8)
    halo, size = [withStroke(linewidth=1, foreground="white")], 72 * REGION_LABEL_HEIGHT * width
    for text, x, y in panel.region_labels:
        position = left + x * width, top + y * height
        axes.text(*position, text, ha="center", va="center", size=size, path_effects=halo)


def _draw_image(
    axes: Axes, pixels: Array, label: str, left: float, top: float, width: float, height: float
) -> None:
    extent = (left, left + width, top + height, top)
    axes.imshow(pixels, aspect="auto", extent=extent, interpolation="none", label=label)


def _plot_scatter(
    canvas: Axes, values: Array, color_indices: Array, scale: ColorScale, label: str
) -> None:
    """Plot `values` against the voxel index, and their histogram."""
    values = np.asarray(values, float)
    if scale.is_logarithmic:
        values, label = np.log10(np.where(values > 0, values, np.nan)), f"log₁₀ {label}"
    height = canvas.get_ylim()[0]
    bottom, top = 1 - (_SCATTER_INCHES - 0.45) / height, 1 - 0.15 / height
    scatter_axes = canvas.figure.add_axes((0.12, bottom, 0.62, top - bottom), xlabel="Voxel")
    histogram_axes = canvas.figure.add_axes((0.77, bottom, 0.2, top - bottom), sharey=scatter_axes)
    scatter_axes.scatter(
        np.arange(len(values)),
        values,
        4 if len(values) > 500 else 16,
        _get_colors(scale, color_indices) / 255,
        linewidths=0,
        rasterized=len(values) > 5000,
    )
    scatter_axes.set_ylabel(textwrap.fill(label, 32))
    if len(finite_values := values[np.isfinite(values)]):
        counts, edges = np.histogram(finite_values, 40)
        histogram_axes.stairs(counts, edges, orientation="horizontal", fill=True, color="0.6")
    histogram_axes.set_xlabel("Voxels")
    histogram_axes.tick_params(labelleft=False)


def _get_colors(scale: ColorScale, color_indices: Array) -> Array:
    colors = np.vstack([np.full(3, _HIDDEN_LEVEL, np.uint8), get_palette(scale.colormap)])
    return np.asarray(colors[color_indices])
