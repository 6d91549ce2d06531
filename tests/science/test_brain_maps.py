"""Maps on the brain against planted anatomy: each view, each color scale and each file format."""

import base64
import io
import re
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.errors import InputError
from cinevox_science.figures import brain, meshes
from cinevox_science.figures.layout import build_layout
from cinevox_science.figures.location import locate_voxel
from cinevox_science.figures.rasterization import rasterize_mesh
from cinevox_science.figures.rendering import use_output_format
from cinevox_science.figures.scale import ScaleOptions, fit_color_scale
from cinevox_science.figures.style import list_map_specs
from cinevox_science.figures.template import is_mni152
from cinevox_science.figures.views import ViewOptions, build_view, list_views
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import LEFT, RIGHT, Space
from tests.support import planted_maps
from tests.support.planted_maps import MNI_AFFINE, MNI_SHAPE, compute_centroid, match_color

# By panel: its edge directions, and the ranges of x and y in which the left occipital lobe lies.
LEFT_OCCIPITAL_POSITIONS = {
    "Left, lateral": ("AP", (0.8, 1), (0.2, 0.6)),
    "Left, medial": ("PA", (0, 0.2), (0.2, 0.6)),
    "Left, flat": ("", (0.8, 1), (0.3, 0.8)),
    "Top": ("LR", (0.1, 0.5), (0, 0.2)),
    "Bottom": ("RL", (0.5, 0.9), (0, 0.2)),
    "Back": ("LR", (0.1, 0.45), (0.2, 0.7)),
}


def build_panels(layout, view, width=400, **options):
    values = np.zeros(layout.voxels.labels.max() + 1)
    panels = build_view(layout, values, ViewOptions(view=view, **options), width).panels
    return {panel.title: panel for panel in panels}


def select_pixels(panel, voxel_mask):
    return np.r_[voxel_mask, False][panel.voxel_indices]


def get_spec(name, **summary):
    return list_map_specs({name: (1,)}, summary)[0]


@pytest.mark.parametrize(
    "vertex_count", [10_242, 32_492, 40_962, pytest.param(163_842, marks=pytest.mark.long)]
)
def test_left_occipital_patch_appears_there_in_every_view(vertex_count):
    space, is_occipital = planted_maps.build_left_occipital_map(vertex_count)
    layout, panels = build_layout(space), {}
    for view in ("inflated", "top", "bottom", "back", "flat"):
        panels |= build_panels(layout, view)
    masks = {title: select_pixels(panel, is_occipital) for title, panel in panels.items()}
    assert {title for title in masks if masks[title].any()} == LEFT_OCCIPITAL_POSITIONS.keys()
    for title, (directions, x_range, y_range) in LEFT_OCCIPITAL_POSITIONS.items():
        x, y = compute_centroid(masks[title])
        assert x_range[0] < x < x_range[1] and y_range[0] < y < y_range[1], title
        assert panels[title].directions == directions
        # No pole is cut off, and the lateral views show the vertices that are far from the midline.
        is_covered = panels[title].voxel_indices >= 0
        assert not is_covered[[0, -1]].any() and not is_covered[:, [0, -1]].any()
    x_mm = meshes.load_midthickness_points(vertex_count, LEFT)[:, 0]
    lateral, medial = (panels[f"Left, {aspect}"].voxel_indices for aspect in ("lateral", "medial"))
    assert np.median(x_mm[lateral[lateral >= 0]]) < -35 < np.median(x_mm[medial[medial >= 0]])


def test_subdivided_fsaverage_keeps_the_vertices_and_the_flat_area_of_fsaverage5():
    areas = []
    for vertex_count in (10_242, 40_962):
        points, faces = meshes.load_flat_mesh(vertex_count, RIGHT)
        edges = points[faces[:, 1:]] - points[faces[:, :1]]
        areas.append(np.abs(np.cross(edges[:, 0], edges[:, 1])[:, 2]).sum())
    assert areas[1] == pytest.approx(areas[0], rel=1e-4)
    coarse, fine = (meshes.load_midthickness_points(count, RIGHT) for count in (10_242, 40_962))
    np.testing.assert_array_equal(fine[:10_242], coarse)


def test_cifti_of_164k_vertices_is_not_drawn_on_fsaverage():
    space = Space(
        "surface", (), Space.from_meshes({LEFT: 9}).positions, None, {LEFT: 163_842}, "cifti"
    )
    assert list_views(build_layout(space)) == []


def test_rasterization_gives_each_pixel_the_nearest_vertex_of_the_nearest_face():
    triangle = np.array([[0, 0, 0], [2, 0, 0], [1, 3**0.5, 0]])
    points = np.vstack([triangle + np.array([0, 0, 1]), triangle])
    vertex_indices, _ = rasterize_mesh(points, np.array([[0, 1, 2], [3, 4, 5]]), 104)
    y, x = np.nonzero(vertex_indices >= 0)
    pixel_points = np.c_[(x - 1.5) / 50, 3**0.5 - (y - 1.5) / 50]
    nearest = np.linalg.norm(pixel_points[:, None] - triangle[:, :2], axis=2).argmin(1)
    assert np.mean(vertex_indices[y, x] == nearest) > 0.999
    assert len(x) == pytest.approx(3**0.5 * 50**2, rel=0.01)


def test_parcel_values_lie_on_their_own_vertices():
    """The parcels are in another order than their regions in the atlas."""
    names, atlas = ["R_MT", "L_V1", "L_4"], meshes.load_glasser_atlas()
    layout = build_layout(planted_maps.build_parcel_space(names))
    vertex_panels = build_panels(build_layout(atlas.space), "inflated")
    for title, panel in build_panels(layout, "inflated").items():
        for index, name in enumerate(names):
            expected = select_pixels(
                vertex_panels[title], atlas.labels == atlas.regions.index(name)
            )
            np.testing.assert_array_equal(panel.voxel_indices == index, expected)
    # Published centers of right MT and left V1, in MNI coordinates.
    for index, center in enumerate([(48, -69, 6), (-10, -84, 2)]):
        location = locate_voxel(layout, index)
        assert location.parcel == names[index]
        assert np.linalg.norm(np.subtract(location.coordinates, center)) < 10


def test_flat_map_outlines_and_labels_the_regions():
    atlas = meshes.load_glasser_atlas()
    layout = build_layout(atlas.space, atlas)
    panel = build_panels(layout, "flat", 1200)["Left, flat"]
    height, width = panel.voxel_indices.shape
    assert {"V1", "V2", "4"} < {label.text for label in panel.region_labels}
    for text, x, y in panel.region_labels:
        voxel_index = panel.voxel_indices[round(y * height), round(x * width)]
        assert atlas.regions[atlas.labels[voxel_index]] == f"L_{text}"
        assert panel.brightness[round(y * height), round(x * width)] == 255
    is_v1 = select_pixels(panel, atlas.labels == atlas.regions.index("L_V1"))
    assert panel.brightness[:, 1:][is_v1[:, 1:] != is_v1[:, :-1]].max() < 50


def test_values_without_geometry_require_an_atlas_with_one_region_each():
    atlas = Atlas(
        Space("volume", (3, 1, 1), np.arange(3), np.eye(4)), np.array([1, -1, 0]), [*"ab"]
    )
    assert build_layout(Space.from_voxel_count(2)) is None
    layout = build_layout(Space.from_voxel_count(2), atlas)
    assert [locate_voxel(layout, index).coordinates for index in (0, 1)] == [[2, 0, 0], [0, 0, 0]]
    with pytest.raises(InputError, match="one region per value"):
        build_layout(Space.from_voxel_count(3), atlas)


@pytest.mark.parametrize(
    "linear_part",
    [np.diag([2, 2, 2]), np.diag([-2, 2, -2]), [[0, 0, -2], [2, 0, 0], [0, 2, 0]]],
    ids=["RAS", "LAI", "ASL"],
)
def test_volume_blob_has_planted_coordinates_in_each_orientation(linear_part):
    """The voxel centers span ±9 mm and the panels ±11 mm. The blob is centered on (−6, 6, 3)."""
    affine = np.eye(4)
    affine[:3] = np.c_[linear_part, -np.dot(linear_part, [4.5] * 3)]
    x, y, z = affine[:3, :3] @ np.indices((10, 10, 10)).reshape(3, -1) + affine[:3, 3:]
    is_blob = (x < -2) & (y > 2) & (z == 3)
    layout = build_layout(Space("volume", (10, 10, 10), np.arange(1000), affine))
    panels = build_panels(layout, "slices", x=-5, y=5, z=3)
    expected = {"x = −5 mm": (6, 3), "y = 5 mm": (-6, 3), "z = 3 mm": (-6, 6)}
    for title, center_mm in expected.items():
        centroid = compute_centroid(select_pixels(panels[title], is_blob))
        assert centroid == pytest.approx(0.5 + np.divide(center_mm, 22), abs=0.01)
    assert [panel.directions for panel in panels.values()] == ["PA", "LR", "LR"]
    series = build_panels(layout, "axial")
    assert [title for title in series if select_pixels(series[title], is_blob).any()] == [
        "z = 3 mm"
    ]


def test_slices_open_on_the_voxels_that_have_values():
    layout = build_layout(Space("volume", (9, 9, 9), np.arange(729), np.eye(4)))
    values = np.full((9, 9, 9), np.nan)
    values[1, 7, 2] = 1
    assert build_view(layout, values.ravel(), ViewOptions(view="slices"), 99).position == [1, 7, 2]


@pytest.mark.parametrize(
    ("shift_mm", "affine_code", "expected"),
    [(0, 4, True), (0, 2, True), (5, 4, True), (5, 2, False), (0, 1, False), (0, 3, False)],
)
def test_template_requires_a_declared_or_standard_mni152_grid(shift_mm, affine_code, expected):
    affine = MNI_AFFINE.copy()
    affine[1, 3] += shift_mm
    space = Space("volume", MNI_SHAPE, np.arange(2), affine, affine_code=affine_code)
    assert is_mni152(space) == expected
    underlay = build_panels(build_layout(space), "slices", z=0)["z = 0 mm"].underlay
    assert (len(np.unique(underlay)) > 2) == expected


def test_template_is_in_register_with_the_voxels():
    """The body of the left lateral ventricle is dark, and the white matter beside it is bright."""
    masks = [planted_maps.compute_ball_mask((x, -16, 24), 2) for x in (-10, -28)]
    positions = np.concatenate([np.flatnonzero(mask) for mask in masks])
    layout = build_layout(Space("volume", MNI_SHAPE, positions, MNI_AFFINE))
    panel = build_panels(layout, "slices", 700, z=24)["z = 24 mm"]
    is_ventricle = np.arange(len(positions)) < masks[0].sum()
    assert panel.underlay[select_pixels(panel, is_ventricle)].max() < 140
    assert panel.underlay[select_pixels(panel, ~is_ventricle)].min() > 200


@pytest.mark.parametrize(
    ("spec", "values", "expected"),
    [
        (get_spec("r"), np.linspace(0, 1, 101), ("viridis", 0.01, 0.99, "min")),
        (get_spec("t"), np.linspace(-1, 3, 101), ("RdBu_r", -3, 3, "min_absolute")),
        (get_spec("mean", array="delta_z"), np.ones(3), ("RdBu_r", -1, 1, "min_absolute")),
        (get_spec("mean", array="r2_unique"), np.ones(3), ("RdBu_r", -1, 1, "min_absolute")),
        (get_spec("isc_change"), np.ones(3), ("RdBu_r", -1, 1, "min_absolute")),
        (get_spec("contrast_q"), np.logspace(-10, 0, 101), ("viridis", 1e-10, 1, "max")),
        (get_spec("polar_angle"), np.ones(3), ("twilight", -180, 180, "min")),
        (get_spec("trw"), np.full(101, 4.0), ("viridis", 3.5, 4.5, "min")),
        (get_spec("r"), np.full(101, np.nan), ("viridis", 0.01, 0.99, "min")),
        (get_spec("best_layer", layers=[*"abc"]), np.ones(3), ("turbo", 0.5, 3.5, "min")),
        (get_spec("mean", array="best_layer"), np.arange(101), ("viridis", 1, 99, "min")),
    ],
)
def test_default_scale_follows_the_quantity(spec, values, expected):
    scale = fit_color_scale(spec, values, ScaleOptions())
    assert (scale.colormap, scale.low, scale.high, scale.threshold_rule) == expected


def test_threshold_of_p_is_an_upper_bound_and_keeps_zero():
    values, options = np.array([0, 1e-4, 0.01, 0.02, np.nan]), {"low": 1e-8, "threshold": 0.01}
    scale = fit_color_scale(get_spec("p"), values, ScaleOptions(high=1, **options))
    assert scale.compute_color_indices(values).tolist() == [1, 128, 192, 0, 0]


def test_each_row_of_a_split_has_its_own_q_values():
    shapes = {"q": (5,), "r2_split": (2, 5), "q_split": (2, 5), "space_weights": (2, 5)}
    specs = list_map_specs(shapes, {"features": ["vision", "words"]})
    assert (specs[2].label, specs[2].row, specs[2].q_array) == ("Part of R²: words", 1, "q_split")


def test_caption_names_the_test_of_the_mask():
    shapes = dict.fromkeys(("r", "q", "r2_shared", "ceiling"), (5,))
    labels = [spec.q_label for spec in list_map_specs(shapes, {})]
    assert labels == ["q", "q", "accuracy q", "accuracy q"]


def test_exports_show_the_range_colormap_and_threshold():
    """The patch has 0.75. The other vertices are below the threshold, or not significant."""
    space, is_occipital = planted_maps.build_left_occipital_map(10_242)
    is_right = np.arange(len(is_occipital)) >= 10_242
    values, q_values = np.where(is_occipital | is_right, 0.75, 0.4), np.where(is_right, 0.5, 0)
    options = ScaleOptions(colormap="magma", low=0.5, high=1.5, threshold=0.5, max_q=0.05)
    arguments = values, get_spec("r"), build_layout(space), options, ViewOptions(view="lateral")
    files = {}
    for format in ("png", "svg", "pdf"):
        with use_output_format(format, 100):
            files[format] = brain.plot_map(*arguments, q_values)

    pixels = np.asarray(Image.open(io.BytesIO(files["png"])))
    assert pixels.shape[1] == 700
    patch_mask = match_color(pixels[:250], "magma", 0.25)
    assert patch_mask.sum() == pytest.approx((np.ptp(pixels[:250, :, :3], axis=2) > 9).sum(), 0.01)
    assert 0.4 < compute_centroid(patch_mask)[0] < 0.5
    svg = files["svg"].decode()
    assert ">Held-out accuracy (r), value ≥ 0.5, q &lt; 0.05, on fsaverage5<" in svg
    assert ">≤ 0.5<" in svg and ">1.5<" in svg
    _, left, right = (
        match_color(np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))), "magma", 0.25)
        for text in re.findall(r'base64,([^"]+)"', svg)
    )
    assert compute_centroid(left)[0] > 0.8 and not right.any()
    assert re.findall(rb"/Width (\d+)", files["pdf"]).count(b"%d" % left.shape[1]) >= 2


def test_map_without_geometry_plots_values_and_histogram():
    values = np.array([0.1, np.nan, 0.9, 0.9, 0.9])
    figure = brain.plot_map.__wrapped__(values, get_spec("r"), None, ScaleOptions(), ViewOptions())
    _, scatter_axes, histogram_axes = figure.axes
    np.testing.assert_array_equal(scatter_axes.collections[0].get_offsets()[:, 1], values)
    assert list(histogram_axes.patches[0].get_data().values) == [1, *[0] * 38, 3]


def test_library_figure_of_a_mean_difference_is_diverging(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class GroupMean(AnalysisResult):
        array: str
        mean: np.ndarray

    space = Space("volume", (2, 1, 1), np.arange(2), np.eye(4))
    result = GroupMean(array="delta_z", mean=np.array([-1.0, 3]), space=space)
    result.save_figure("mean", tmp_path / "mean.svg", high=4, threshold=2)
    svg = (tmp_path / "mean.svg").read_text()
    assert ">−4<" in svg and ">Δz (a − b), mean across subjects, |value| ≥ 2<" in svg
    with pytest.raises(InputError, match=r"\.png, \.svg or \.pdf"):
        result.save_figure("mean", tmp_path / "mean.jpg")
