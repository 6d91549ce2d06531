"""Figures of tables and series against planted values, by their artists."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.container import BarContainer
from PIL import Image

from cinevox_science.figures import regions, series
from cinevox_science.figures.style import get_array_style
from cinevox_science.formats.export import RowAxis
from tests.support.planted_maps import compute_centroid, match_color


def build_figure(plot, *arguments):
    """Call a plotting function without its PNG encoding."""
    return plot.__wrapped__(*arguments)


def get_bars(axes):
    return [container for container in axes.containers if isinstance(container, BarContainer)]


def get_error_ranges(bars):
    return np.array([segment[:, 1] for segment in bars.errorbar.lines[2][0].get_segments()])


def get_texts(labels):
    return [label.get_text() for label in labels]


def build_rows(**columns):
    """Build a region table whose regions are R0, R1, …"""
    return [
        {"region": f"R{index}", "group": False, **dict(zip(columns, cells, strict=True))}
        for index, cells in enumerate(zip(*columns.values(), strict=True))
    ]


def test_accuracy_bars_errors_and_ceilings_match_table():
    rows = build_rows(
        r=[0.5, -0.1],
        se=[0.1, 0.2],
        ceiling=[0.7, 0.3],
        ceiling_low=[0.6, 0.1],
        ceiling_high=[0.9, 0.4],
    )
    (axes,) = build_figure(regions.plot_accuracy_by_region, rows).axes
    accuracy_bars, ceiling_bars = get_bars(axes)
    assert get_texts(axes.get_xticklabels()) == ["R0", "R1"]
    centers = [bar.get_center()[0] for bar in accuracy_bars]
    assert centers == pytest.approx(axes.get_xticks())
    assert accuracy_bars.datavalues == pytest.approx([0.5, -0.1])
    np.testing.assert_allclose(get_error_ranges(accuracy_bars), [[0.4, 0.6], [-0.3, 0.1]])
    ceiling_ranges = [bar.get_bbox().intervaly for bar in ceiling_bars]
    np.testing.assert_allclose(ceiling_ranges, [[0.6, 0.9], [0.1, 0.4]])
    assert [segment[0, 1] for segment in axes.collections[-1].get_segments()] == [0.7, 0.3]


@pytest.mark.parametrize(
    ("field", "expected_indices"),
    [("r", range(11, 50)), ("delta_z", [*range(20), *range(31, 50)])],
)
def test_long_table_is_reduced_to_groups_and_top_regions(field, expected_indices):
    values = np.arange(50) - 24.75
    group = {"region": "early", "group": True, field: 0.0, "se": None}
    rows = [group, *build_rows(**{field: values}, se=[None] * 50)]
    (axes,) = build_figure(regions.plot_means_by_region, rows, field, field, "video").axes
    expected_names = ["early", *(f"R{index}" for index in expected_indices)]
    assert get_texts(axes.get_xticklabels()) == expected_names
    assert list(get_bars(axes)[0].datavalues) == [0, *values[expected_indices]]
    assert axes.get_title("right").endswith("of 51")


def test_group_figure_plots_stored_raw_and_adjusted_means():
    rows = build_rows(raw_mean=[2, 4], raw_se=[1, 2], adjusted_mean=[3, 5], adjusted_se=[0.5, 1])
    figure = build_figure(regions.plot_means_by_region, rows, "mean", "trw", "subject")
    raw_bars, adjusted_bars = get_bars(figure.axes[0])
    assert get_error_ranges(raw_bars).tolist() == [[1, 3], [2, 6]]
    assert get_error_ranges(adjusted_bars).tolist() == [[2.5, 3.5], [4, 6]]
    expected_legend = ["Mean ± SE across subjects", "Adjusted for accuracy"]
    assert get_texts(figure.legends[0].get_texts()) == expected_legend


def test_each_map_has_a_panel_with_its_means():
    errors = {"raw_se_voxels": [0.1, 0.1], "adjusted_se_voxels": [0.1, 0.1]}
    rows = [
        *build_rows(
            map=["trw"] * 2, raw_mean=[2, 9], adjusted_mean=[3, 8], censored=[0, 0.25], **errors
        ),
        *build_rows(map=["ple"] * 2, raw_mean=[5, 6], adjusted_mean=[4, 7], **errors),
    ]
    trw_axes, ple_axes = build_figure(regions.plot_maps_by_region, rows).axes
    assert [list(bars.datavalues) for bars in get_bars(trw_axes)] == [[2, 9], [3, 8]]
    assert [list(bars.datavalues) for bars in get_bars(ple_axes)] == [[5, 6], [4, 7]]
    assert get_texts(trw_axes.get_xticklabels()) == ["R0\n0% censored", "R1\n25% censored"]
    assert ple_axes.get_ylabel().startswith("Power-law exponent")


def test_map_panel_shows_likelihood_estimates_with_intervals():
    rows = build_rows(map=["trw"] * 2, estimate=[2, 9], low=[1, 8], high=[5, 10], raw_mean=[3, 3])
    (axes,) = build_figure(regions.plot_maps_by_region, rows).axes
    assert [list(bars.datavalues) for bars in get_bars(axes)] == [[2, 9]]
    assert [list(line[:, 1]) for line in axes.collections[-1].get_segments()] == [[1, 5], [8, 10]]


def test_layer_matrices_have_regions_as_rows_and_layers_as_columns():
    rows = build_rows(
        r=[0.4, 0.3],
        layer_r=[{"conv": 0.4, "fc": 0.1}, {"conv": 0.2, "fc": 0.3}],
        best_layer_share=[{"fc": 0.25, "conv": 0.75}, {"fc": 1.0, "conv": 0.0}],
    )
    accuracy_axes, fraction_axes, *_ = build_figure(regions.plot_layers_by_region, rows).axes
    assert accuracy_axes.images[0].get_array().tolist() == [[0.4, 0.1], [0.2, 0.3]]
    assert fraction_axes.images[0].get_array().tolist() == [[0.75, 0.25], [0, 1]]
    assert get_texts(fraction_axes.get_xticklabels()) == ["conv", "fc"]
    assert get_texts(accuracy_axes.get_yticklabels()) == ["R0", "R1"]


def test_accumulation_curves_are_plotted_in_seconds():
    curves = {"V1": [0.9, 1.0], "_MT": [0.2, 0.6]}
    (axes,) = build_figure(regions.plot_accumulation_curves, curves, 5, 0.95).axes
    _, curve, threshold_line = axes.lines
    assert curve.get_xydata().tolist() == [[0, 0], [0.2, 0.2], [0.4, 0.6]]
    assert list(threshold_line.get_ydata()) == [0.95, 0.95]
    assert get_texts(axes.get_legend().get_texts()) == list(curves)
    assert axes.get_legend().legend_handles[1].get_color() == curve.get_color()


def test_carpet_subsamples_voxels_evenly_across_blocks(monkeypatch):
    monkeypatch.setattr("cinevox_science.arrays.BLOCK_ELEMENT_COUNT", 1)
    values = np.arange(4 * 2500.0).reshape(4, 2500)
    figure = build_figure(series.plot_carpet, values, RowAxis.from_time_step(4, 2, 10), "z")
    (image,) = figure.axes[0].images
    np.testing.assert_array_equal(image.get_array(), values[:, ::3].T)
    assert list(image.get_extent()) == [9, 17, 2499.5, -0.5]
    assert image.get_clim() == pytest.approx(np.percentile(values[:, ::3], [1, 99]))


def test_series_is_plotted_against_times_or_row_names():
    values = np.array([3.0, 1.0])
    (axes,) = build_figure(series.plot_series, values, RowAxis.from_time_step(2, 1.5, 4), "z").axes
    assert axes.lines[0].get_xydata().tolist() == [[4, 3], [5.5, 1]]
    (axes,) = build_figure(series.plot_series, values, RowAxis(["conv", "fc"]), "z").axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 3], [1, 1]]
    assert get_texts(axes.get_xticklabels()) == ["conv", "fc"]


def test_losses_are_plotted_from_epoch_one():
    (axes,) = build_figure(series.plot_losses, {"loss": [3, 1], "cnn_loss": [4, 2]}).axes
    assert {line.get_label(): line.get_xydata().tolist() for line in axes.lines} == {
        "This network": [[1, 3], [2, 1]],
        "The CNN alone": [[1, 4], [2, 2]],
    }


def test_similarity_png_shows_planted_cell_in_upper_right():
    values = np.zeros((4, 4))
    values[0, 3] = 1
    png = series.plot_similarity(values)
    assert png == series.plot_similarity(values.copy())
    assert png != series.plot_similarity(values.T)
    pixels = np.asarray(Image.open(io.BytesIO(png)))
    background_x, background_y = compute_centroid(match_color(pixels, "viridis", 0, 1))
    cell_x, cell_y = compute_centroid(match_color(pixels, "viridis", 1, 1))
    assert cell_x > background_x + 0.2
    assert cell_y > background_y + 0.2


def test_long_region_names_are_distinct_and_inside_the_figure():
    names = [f"17Networks_LH_DefaultB_PFCd_parcel_{index}" for index in range(8)]
    rows = [{"region": name, "group": False, "r": 0.5, "se": None} for name in names]
    figure = build_figure(regions.plot_accuracy_by_region, rows)
    figure.set_layout_engine("constrained")
    FigureCanvasAgg(figure).draw()
    labels = figure.axes[0].get_xticklabels()
    assert get_texts(labels) == names
    assert min(label.get_window_extent().y0 for label in labels) >= 0
    assert figure.axes[0].bbox.height / figure.dpi > 2


def test_region_names_are_not_parsed_as_mathtext():
    rows = [{"region": r"$\invalid$", "group": False, "r": 0.5, "se": None}]
    assert regions.plot_accuracy_by_region(rows).startswith(b"\x89PNG")


def test_array_style_is_serializable_without_matplotlib():
    script = "import sys, cinevox_science.figures.style; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    style = json.loads(json.dumps(get_array_style("q")))
    assert style["is_logarithmic"]
    assert style["is_probability"]
    assert get_array_style("trw")["unit"] == "s"
