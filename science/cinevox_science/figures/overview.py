"""The figures of a report's summary: one model against another, and one voxel's response."""

import textwrap

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from cinevox_science.arrays import Array
from cinevox_science.figures.rendering import create_figure, render_as_png

_MAX_POINT_COUNT = 2000
_BIN_COUNT = 80
_LABEL_WIDTH = 36


@render_as_png
def plot_model_scatter(x: Array, y: Array, x_label: str, y_label: str, title: str) -> Figure:
    """Plot two models' accuracies (voxel_count,) on equal axes; as a density if there are many."""
    mask = np.isfinite(x) & np.isfinite(y)
    points = np.array([x[mask], y[mask]], float)
    limits = points.min(initial=0) - 0.03, points.max(initial=0) + 0.03
    figure, axes = create_figure(3.8, 3)
    if mask.sum() <= _MAX_POINT_COUNT:
        axes.plot(*points, ".", markersize=3)
    else:
        x_values, y_values = points
        counts, *_ = np.histogram2d(y_values, x_values, _BIN_COUNT, (limits, limits))
        image = axes.imshow(counts, norm=LogNorm(), origin="lower", extent=(*limits, *limits))
        figure.colorbar(image, label="Voxels", format="{x:,.0f}", shrink=0.8)
    axes.plot(limits, limits, color="0.4", linewidth=0.8)
    x_label, y_label = (textwrap.fill(f"r, {label}", _LABEL_WIDTH) for label in (x_label, y_label))
    axes.set(xlim=limits, ylim=limits, xlabel=x_label, ylabel=y_label, aspect=1)
    axes.set_title(title, fontsize=9)
    return figure


@render_as_png
def plot_response_trace(times: Array, measured: Array, predicted: Array, title: str) -> Figure:
    """Plot one voxel's series (volume_count,), in z units, at `times` in seconds."""
    figure, axes = create_figure(4.8, 3)
    axes.plot(times, measured, color="0.55", linewidth=1, label="Measured")
    axes.plot(times, predicted, linewidth=1.5, label="Predicted")
    axes.set(xlabel="Time in the run (s)", ylabel="Response (z)")
    axes.set_title(title, fontsize=9)
    figure.legend(loc="outside lower center", ncols=2)
    return figure
