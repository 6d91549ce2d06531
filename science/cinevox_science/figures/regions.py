"""Figures of region tables and accumulation curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from cinevox_science.arrays import Array
from cinevox_science.figures.rendering import create_figure, render_as_png
from cinevox_science.figures.style import LABELS

Row = Mapping[str, Any]

BarSeries = tuple[str, str, str]
"""The field of the bar heights, the field of their standard errors, and the legend label."""

_MAX_BAR_COUNT = 40
_MAX_LINE_LENGTH = 70
_CHARACTER_INCHES = 0.075
_BAR_COLORS = ("#6aa5d6", "#e8a45c")


@render_as_png
def plot_accuracy_by_region(rows: Sequence[Row]) -> Figure:
    """Plot each region's `r` ± `se` and, if present, its noise ceiling."""
    figure, (axes,) = _create_panels(1, rows)
    plotted_rows = _plot_bars(axes, rows, [("r", "se", "r ± SE across test videos")])
    if "ceiling" in rows[0]:
        low, ceiling, high = _get_columns(plotted_rows, "ceiling_low", "ceiling", "ceiling_high")
        ticks, label = np.arange(len(plotted_rows)), "95% range of the ceiling"
        axes.bar(ticks, high - low, 0.9, low, color="0.85", zorder=0, label=label)
        axes.hlines(ceiling, ticks - 0.45, ticks + 0.45, "0.3", label="Noise ceiling")
    axes.set_ylabel(LABELS["r"])
    figure.legend(loc="outside upper center", ncols=3)
    return figure


@render_as_png
def plot_means_by_region(rows: Sequence[Row], field: str, name: str, unit: str) -> Figure:
    """Plot each row's `field`, a mean of the array `name`, with its standard error across
    sampling units such as `unit="subject"`."""
    figure, (axes,) = _create_panels(1, rows)
    series = [(field, "se", f"Mean ± SE across {unit}s")]
    _plot_bars(
        axes, rows, _build_mean_series(rows[0], "se", unit) if "raw_mean" in rows[0] else series
    )
    axes.set_ylabel(LABELS.get(name, name))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@render_as_png
def plot_maps_by_region(rows: Sequence[Row]) -> Figure:
    """Plot each region's estimate, or else its voxels' mean, with one panel per map."""
    names = list(dict.fromkeys(row["map"] for row in rows))
    figure, panels = _create_panels(len(names), [row for row in rows if row["map"] == names[0]])
    for axes, name in zip(panels, names, strict=True):
        map_rows = [row for row in rows if row["map"] == name]
        if "estimate" in map_rows[0]:
            plotted_rows = _plot_bars(axes, map_rows, [("estimate", "", "Estimate, 90% interval")])
            low, high = _get_columns(plotted_rows, "low", "high")
            axes.vlines(np.arange(len(plotted_rows)), low, high, "k")
        else:
            plotted_rows = _plot_bars(
                axes, map_rows, _build_mean_series(map_rows[0], "se_voxels", "voxel")
            )
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, borderaxespad=0
        )
        axes.set_ylabel(LABELS[name].replace(" of ", "\nof ").replace(" window", "\nwindow"))
        if any(row.get("censored") for row in plotted_rows):
            template = "{region}\n{censored:.0%} censored"
            axes.set_xticklabels([template.format_map(row) for row in plotted_rows])
    return figure


@render_as_png
def plot_accumulation_curves(
    curves: Mapping[str, Sequence[float]], rate: float, fraction: float
) -> Figure:
    """Plot cumulative fractions sampled at `rate` Hz, and a line at the fraction `fraction`."""
    figure, axes = create_figure(6.4, 3.6)
    for curve in curves.values():
        axes.plot(np.arange(len(curve) + 1) / rate, [0, *curve])
    axes.legend(axes.lines, list(curves), loc="lower right")
    axes.axhline(fraction, color="0.5", linestyle=":")
    axes.set(xlabel="Window length (s)", ylabel="Cumulative fraction", xlim=0, ylim=(0, 1.02))
    return figure


@render_as_png
def plot_layers_by_region(rows: Sequence[Row]) -> Figure:
    """Plot each layer's accuracy, and the fraction of significant voxels that it predicts best."""
    plotted_rows, layers = _select_rows(rows, "r"), list(rows[0]["layer_r"])
    width = 2.5 + _measure_names(plotted_rows) + 0.9 * len(layers)
    figure = Figure((width, 1.6 + 0.25 * len(plotted_rows)))
    panels = (("layer_r", LABELS["r"]), ("best_layer_share", "Fraction of significant voxels"))
    for axes, (field, label) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        values = np.array([[row[field][layer] for layer in layers] for row in plotted_rows], float)
        figure.colorbar(axes.imshow(values, aspect="auto"), label=label, location="top")
        axes.set_xticks(range(len(layers)), layers, rotation=90)
        axes.set_yticks(range(len(plotted_rows)), [row["region"] for row in plotted_rows])
    return figure


@render_as_png
def plot_variance_by_region(rows: Sequence[Row]) -> Figure:
    """Stack each space's part of R²; in a second panel, if present, unique and shared variance.
    Negative parts are stacked below zero."""
    plotted_rows, labels = _select_rows(rows, "r"), list(rows[0]["r2_split"])
    fields = [field for field in ("r2_split", "r2_unique") if field in rows[0]]
    figure, panels = _create_panels(len(fields), rows)
    ticks, palette = np.arange(len(plotted_rows)), colormaps["tab20"]
    colors = [palette(2 * index % 20 + index // 10) for index in range(len(labels))]
    colors.append((0.8, 0.8, 0.8, 1))
    names = [row["region"] for row in plotted_rows]
    for axes, field in zip(panels, fields, strict=True):
        parts = _get_columns([row[field] for row in plotted_rows], *labels)
        if field == "r2_unique":
            parts = np.vstack([parts, _get_columns(plotted_rows, "r2_shared")])
        tops, bottoms = np.zeros((2, len(ticks)))
        for part, color in zip(np.nan_to_num(parts), colors, strict=False):
            axes.bar(ticks, part, 0.7, np.where(part < 0, bottoms, tops), color=color)
            tops, bottoms = tops + part.clip(min=0), bottoms + part.clip(max=0)
        axes.axhline(0, color="0.2", linewidth=0.8)
        axes.set_xticks(ticks, names, rotation=0 if _fits_one_line(names) else 90)
        axes.set_ylabel("Unique and shared R²" if field == "r2_unique" else "Split of held-out R²")
    if len(plotted_rows) < len(rows):
        title = f"The {len(names)} best predicted of {len(rows)}"
        panels[0].set_title(title, fontsize=9, loc="right")
    legend = labels + ["Shared"] * (len(fields) - 1)
    handles = [Patch(color=color) for color in colors[: len(legend)]]
    column_count = np.clip(_MAX_LINE_LENGTH // max(map(len, legend)), 1, 4)
    figure.legend(handles, legend, loc="outside upper center", ncols=int(column_count))
    return figure


def _create_panels(panel_count: int, rows: Sequence[Row]) -> tuple[Figure, list[Axes]]:
    """Each panel has a bar per row, and room for the rotated region names."""
    width = max(6.4, 1.5 + 0.26 * min(len(rows), _MAX_BAR_COUNT))
    name_height = 0 if _fits_one_line([row["region"] for row in rows]) else _measure_names(rows)
    figure = Figure((width, 1.1 + (2.3 + name_height) * panel_count))
    return figure, list(figure.subplots(panel_count, squeeze=False)[:, 0])


def _fits_one_line(names: Sequence[str]) -> bool:
    return len(names) * max(map(len, names)) <= _MAX_LINE_LENGTH


def _measure_names(rows: Sequence[Row]) -> float:
    """Return the approximate length of the longest region name, in inches."""
    return _CHARACTER_INCHES * max(len(row["region"]) for row in rows)


def _build_mean_series(row: Row, error_field: str, unit: str) -> list[BarSeries]:
    """Results that version 0.1 stored also have means that were adjusted for accuracy."""
    series = [
        ("raw_mean", f"raw_{error_field}", f"Mean ± SE across {unit}s"),
        ("adjusted_mean", f"adjusted_{error_field}", "Adjusted for accuracy"),
    ]
    return [entry for entry in series if entry[0] in row]


def _select_rows(rows: Sequence[Row], field: str) -> Sequence[Row]:
    """Select up to `_MAX_BAR_COUNT` rows in their original order: the groups, then the regions
    with the highest `r` or, in a table without `r`, the largest absolute `field`."""
    scores = [(row["r"] or 0) if "r" in row else abs(row[field] or 0) for row in rows]
    order = np.lexsort((np.negative(scores), [not row["group"] for row in rows]))
    return [rows[index] for index in sorted(order[:_MAX_BAR_COUNT].tolist())]


def _plot_bars(axes: Axes, rows: Sequence[Row], series: Sequence[BarSeries]) -> Sequence[Row]:
    """Plot grouped bars, and return the plotted rows."""
    plotted_rows = _select_rows(rows, series[0][0])
    ticks, width = np.arange(len(plotted_rows)), 0.7 / len(series)
    for index, (field, error_field, label) in enumerate(series):
        centers = ticks + (index - (len(series) - 1) / 2) * width
        heights, errors = _get_columns(plotted_rows, field, error_field)
        axes.bar(centers, heights, width, yerr=errors, color=_BAR_COLORS[index], label=label)
    if group_count := sum(row["group"] for row in plotted_rows):
        axes.axvline(group_count - 0.5, color="0.6", linestyle=":")
    axes.axhline(0, color="0.2", linewidth=0.8)
    names = [row["region"] for row in plotted_rows]
    axes.set_xticks(ticks, names, rotation=0 if _fits_one_line(names) else 90)
    if len(plotted_rows) < len(rows):
        criterion = "best predicted" if "r" in rows[0] else "furthest from zero"
        axes.set_title(f"The {len(names)} {criterion} of {len(rows)}", fontsize=9, loc="right")
    return plotted_rows


def _get_columns(rows: Sequence[Row], *fields: str) -> Array:
    """Return (field_count, row_count), with NaN for None and for a missing field."""
    return np.array([[row.get(field) for row in rows] for field in fields], float)
