"""Figures of arrays other than maps: carpet plots, line plots and matrices."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from cinevox_science.arrays import Array, Matrix, iter_column_blocks
from cinevox_science.figures.rendering import create_figure, render_as_png
from cinevox_science.figures.style import LABELS, get_array_style
from cinevox_science.formats.export import RowAxis

_MAX_IMAGE_ROW_COUNT = 1000
_MAX_TICK_COUNT = 20


@render_as_png
def plot_carpet(values: Matrix, rows: RowAxis, name: str) -> Figure:
    """Plot `values` (row_count, voxel_count) as an image, with the voxels evenly subsampled to at
    most `_MAX_IMAGE_ROW_COUNT`. `name` labels the color bar."""
    row_count, voxel_count = len(rows.names), values.shape[-1]
    stride = -(-voxel_count // _MAX_IMAGE_ROW_COUNT)
    blocks = iter_column_blocks(voxel_count, 4 * row_count)
    # copy() releases each block.
    samples = [values[:, block][:, -block.start % stride :: stride].copy() for block in blocks]
    pixels, percentiles = np.hstack(samples).T, get_array_style(name)["percentiles"]
    low, high = np.nanpercentile(pixels, percentiles) if np.isfinite(pixels).any() else (0, 1)
    start, step = (rows.start, rows.step) if rows.step else (0, 1)
    figure, axes = create_figure(7, 4)
    extent = (start - step / 2, start + (row_count - 0.5) * step, voxel_count - 0.5, -0.5)
    image = axes.imshow(pixels, aspect="auto", extent=extent, interpolation="nearest")
    image.set_clim(low, high)
    axes.set_xlabel("Seconds" if rows.step else "Row")
    axes.set_ylabel("Voxel" if stride == 1 else f"Voxel (one in {stride})")
    if not rows.step and row_count <= _MAX_TICK_COUNT:
        axes.set_xticks(range(row_count), rows.names)
    figure.colorbar(image, label=name, extend="both")
    return figure


@render_as_png
def plot_series(values: Array, rows: RowAxis, name: str) -> Figure:
    """Plot one voxel's `values` (row_count,). `name` labels the y-axis."""
    figure, axes = create_figure(7, 2.6)
    if rows.step:
        axes.plot(rows.start + rows.step * np.arange(len(values)), values, lw=1)
    else:
        axes.plot(rows.names if len(values) <= _MAX_TICK_COUNT else range(len(values)), values, "o")
    axes.set(xlabel="Seconds" if rows.step else "Row", ylabel=name)
    return figure


@render_as_png
def plot_losses(losses: Mapping[str, Array]) -> Figure:
    """Plot training losses, each of shape (epoch_count,)."""
    figure, axes = create_figure(6.4, 2.8)
    for name, loss in losses.items():
        label = "The CNN alone" if name == "cnn_loss" else "This network"
        axes.plot(np.arange(len(loss)) + 1, loss, ".-", label=label)
    axes.set(xlabel="Epoch", ylabel=LABELS["loss"], ylim=0)
    axes.locator_params("x", integer=True)
    axes.legend()
    return figure


@render_as_png
def plot_similarity(values: Array) -> Figure:
    """Plot the correlations (window_count, window_count) of observed and predicted windows."""
    stride = -(-len(values) // _MAX_IMAGE_ROW_COUNT)
    figure, axes = create_figure(5.4, 4.4)
    image = axes.imshow(values[::stride, ::stride], extent=(0, len(values), len(values), 0))
    axes.set(xlabel="Predicted window", ylabel="Observed window")
    figure.colorbar(image, label=LABELS["similarity"])
    return figure
