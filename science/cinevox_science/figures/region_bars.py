"""Figures of region tables that have several means per region, and no standard errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cinevox_science.figures.labels import LABELS
from cinevox_science.figures.rendering import create_figure, render_as_png

type _Rows = Sequence[Mapping[str, Any]]

_MAX_REGION_COUNT = 30
# The default colors repeat after this many series.
_MAX_LEGEND_SIZE = 10


@render_as_png
def plot_amplitudes_by_region(rows: _Rows, sets: Sequence[str]) -> Figure:
    """Plot each set's mean amplitude, or without `sets` that of all stimuli."""
    series = {label: [row["set_amplitude"][label] for row in rows] for label in sets}
    series = series or {"All stimuli": [row["mean_amplitude"] for row in rows]}
    return _plot_series(rows, series, LABELS["amplitude"], "cv_r", "best predicted")


@render_as_png
def plot_isc_by_region(rows: _Rows) -> Figure:
    labels = {"isc_before": "Before alignment", "isc_after": "After alignment"}
    series = {labels[key]: [row[key] for row in rows] for key in labels if key in rows[0]}
    return _plot_series(rows, series, "Held-out ISC (r)", "isc_after", "highest")


def _plot_series(
    rows: _Rows, series: Mapping[str, Sequence[float | None]], label: str, key: str, criterion: str
) -> Figure:
    """Plot the groups, and the regions with the highest `key`, which `criterion` describes."""
    order = sorted(range(len(rows)), key=lambda i: (not rows[i]["group"], -(rows[i][key] or 0)))
    indices = sorted(order[:_MAX_REGION_COUNT])
    names = [rows[index]["region"] for index in indices]
    name_length = max(map(len, names))
    is_rotated = name_length * len(names) > 70
    height = 3.6 + 0.075 * name_length * is_rotated
    figure, axes = create_figure(max(6.4, 1.5 + 0.3 * len(indices)), height)
    ticks, width = np.arange(len(indices)), 0.8 / len(series)
    bars = [
        axes.bar(ticks - 0.4 + (index + 0.5) * width, np.array(heights, float)[indices], width)
        for index, heights in enumerate(series.values())
    ]
    axes.axhline(0, color="0.2", linewidth=0.8)
    axes.set_xticks(ticks, names, rotation=90 if is_rotated else 0)
    axes.set_ylabel(label)
    if len(indices) < len(rows):
        axes.set_title(f"The {len(indices)} {criterion} of {len(rows)}", fontsize=9, loc="right")
    labels = [f"{name:.24}" for name in series]
    if len(series) <= _MAX_LEGEND_SIZE:
        figure.legend([bar[0] for bar in bars], labels, loc="outside upper center", ncols=5)
    return figure
