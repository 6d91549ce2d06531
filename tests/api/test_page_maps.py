"""The result screen in a browser: maps against planted values, their exports, and the film."""

import io
import re
from urllib.parse import parse_qsl, urlsplit

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from cinevox_science.figures.meshes import load_glasser_atlas
from cinevox_science.geometry.space import Space
from tests.support import planted_maps
from tests.support.browser import PHONE_VIEWPORT, allow_errors, expect, save_screenshot
from tests.support.harness import assert_problem_response
from tests.support.planted_maps import MNI_AFFINE, MNI_SHAPE, compute_centroid, match_color

pytest_plugins = ["tests.support.browser_fixtures"]

LAYERS = ["conv1", "conv2", "fc6"]
READ_FRAME_INDEX = """video => {
    const context = new OffscreenCanvas(64, 32).getContext("2d");
    context.drawImage(video, 0, 0, 64, 32);
    const { data } = context.getImageData(0, 16, 64, 1);
    return [...Array(16).keys()].reduce((sum, bit) => sum + (data[16 * bit + 8] > 127) * 2**bit, 0);
}"""


@pytest.fixture(scope="module")
def evaluation(harness):
    return planted_maps.create_film_evaluation(harness)


@pytest.fixture(scope="module")
def plant_result(harness, evaluation):
    ids = []

    def store_result(space, arrays, **summary):
        ids.append(planted_maps.store_planted_result(harness, evaluation, space, arrays, **summary))
        return ids[-1]

    yield store_result
    for id in ids:
        harness.client.delete(f"/results/{id}")


@pytest.fixture(scope="module")
def occipital_result(plant_result):
    """On fsaverage5. `r` is 0.75 in the left occipital cortex, and from 0 to 0.2 elsewhere."""
    space, is_occipital = planted_maps.build_left_occipital_map(10_242)
    arrays = {
        "r": np.where(is_occipital, 0.75, np.linspace(0, 0.2, len(is_occipital))),
        "q": np.where(is_occipital, 0.001, 0.5),
        "best_layer": np.where(is_occipital, 1, 3),
    }
    return plant_result(space, arrays, layers=LAYERS), is_occipital


def open_result(page, harness, id, query=""):
    page.locator("main").evaluate("main => main.replaceChildren()")
    page.goto(f"{harness.server.url}/#/results/{id}{query}")
    wait_for_map(page)


def wait_for_map(page):
    expect(page.locator(".viewport")).to_have_attribute("aria-busy", "false")


def select_view(page, label):
    page.get_by_role("button", name=label, exact=True).click()
    wait_for_map(page)


def enter_value(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    wait_for_map(page)


def get_panel(page, title):
    return page.get_by_role("img", name=title, exact=True)


def read_pixels(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"))


def click_mask_center(page, locator, pixel_mask):
    """Click the mask's pixel nearest to its median position, and return the selected voxel."""
    positions = np.argwhere(pixel_mask)
    y, x = positions[np.abs(positions - np.median(positions, 0)).sum(1).argmin()]
    locator.click(position={"x": int(x), "y": int(y)})
    voxel_index = int(page.get_by_label("Voxel", exact=True).input_value())
    expect(page.get_by_role("heading", name=f"Voxel {voxel_index}", exact=True)).to_be_visible()
    return voxel_index


def reload_page(page, expected_query_text):
    page.wait_for_function(f"() => location.hash.includes('{expected_query_text}')")
    page.reload()
    wait_for_map(page)


def get_export_url(page, label):
    return page.get_by_role("link", name=label).first.get_attribute("href")


@pytest.mark.browser_core
def test_planted_patch_is_drawn_picked_restored_and_exported(page, harness, occipital_result):
    id, is_occipital = occipital_result
    open_result(page, harness, id)
    page.get_by_label("Colours").select_option("magma")
    enter_value(page, "Scale maximum", "1")
    enter_value(page, "Scale minimum", "0")
    enter_value(page, "Threshold", "0.5")
    expect(page.locator(".color-bar")).to_contain_text(
        f"value ≥ 0.5, on fsaverage5 · {is_occipital.sum():,} of"
    )
    # Posterior is on the right in the left lateral view.
    panel = get_panel(page, "Left, lateral")
    patch_mask = match_color(read_pixels(panel), "magma", 0.75)
    assert patch_mask.mean() > 0.03
    assert compute_centroid(patch_mask)[0] > 0.8
    assert np.ptp(read_pixels(get_panel(page, "Right, lateral")), axis=2).max() < 10

    voxel_index = click_mask_center(page, panel, patch_mask)
    assert is_occipital[voxel_index]
    pattern = rf"left cortex · vertex {voxel_index} · −[\d.]+, −(7|8|9|10)\d[.,].* mm \(MNI305\)"
    expect(page.locator(".location p")).to_have_text(re.compile(pattern))
    marker_box, panel_box = page.locator(".marker").first.bounding_box(), panel.bounding_box()
    x, y = (int(marker_box[axis] + marker_box["width"] / 2 - panel_box[axis]) for axis in "xy")
    assert patch_mask[y, x]
    save_screenshot(page, "maps-inflated")

    select_view(page, "Bottom")
    reload_page(page, "view=bottom")
    expect(page.get_by_role("heading", name=f"Voxel {voxel_index}")).to_be_visible()
    expect(page.locator(".panels figcaption span")).to_have_text(["R", "Bottom", "L"])
    x, y = compute_centroid(match_color(read_pixels(get_panel(page, "Bottom")), "magma", 0.75))
    assert x > 0.5 and y < 0.2

    with page.expect_download() as download:
        page.get_by_role("link", name="PNG (300 dpi)").click()
    assert re.fullmatch(r".*planted.*_r_bottom\.png", download.value.suggested_filename)
    image = Image.open(download.value.path())
    assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert compute_centroid(match_color(np.asarray(image), "magma", 0.75))[0] > 0.5
    svg = harness.http.get(get_export_url(page, "SVG"))
    assert "Held-out accuracy (r), value ≥ 0.5, on fsaverage5" in svg.text
    assert harness.http.get(get_export_url(page, "PDF")).content.startswith(b"%PDF")


def test_screen_and_export_have_equal_colors(page, harness, plant_result):
    """The page and matplotlib each color a difference, with a threshold on it and on q."""
    values = np.linspace(-2, 1, 27)
    space = Space("volume", (3, 9, 1), np.arange(27), np.eye(4))
    id = plant_result(space, {"delta_z": values, "q": np.arange(27) % 5 / 40})
    open_result(page, harness, id, "?view=axial&threshold=0.3&max_q=0.05&high=1.5")
    expect(page.locator(".ticks span")).to_have_text(["≤ −1.5", "0", "1.5"])
    screen_colors = page.locator(".viewport canvas").evaluate("""canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return [...new Set(new Uint32Array(data.buffer))];
    }""")
    png = harness.http.get(get_export_url(page, "PNG (300 dpi)")).content
    pixels = np.asarray(Image.open(io.BytesIO(png)))[80:560].copy()
    # The grays are the underlay and the text.
    colors = [
        {tuple(color) for color in rgba.view(np.uint8).reshape(-1, 4) if np.ptp(color[:3])}
        for rgba in (np.uint32(screen_colors), np.unique(pixels.view(np.uint32)))
    ]
    assert colors[0] == colors[1]
    is_visible = (np.abs(values) >= 0.3) & (np.arange(27) % 5 < 2)
    assert len(colors[0]) == len(set(values[is_visible].clip(min=-1.5)))


def test_mask_applies_to_a_row_and_requires_a_test(page, harness, plant_result):
    space, values = Space("volume", (3, 9, 1), np.arange(27), np.eye(4)), np.linspace(0.1, 1, 27)
    arrays = {"r": values, "layer_r": np.tile(values, (len(LAYERS), 1)), "q": np.arange(27) / 99}
    open_result(page, harness, plant_result(space, arrays, layers=LAYERS), "?max_q=0.05")
    page.get_by_label("Map", exact=True).select_option(label=f"Accuracy by layer (r): {LAYERS[1]}")
    expect(page.locator(".color-bar")).to_contain_text("accuracy q < 0.05 · 5 of 27")

    id = plant_result(space, {"delta_z": values, "q": values * np.nan})
    open_result(page, harness, id)
    page.get_by_label("Voxels shown").select_option("0.05")
    expect(page.get_by_text("This map was not tested")).to_be_visible()
    response = harness.http.get(f"/results/{id}/figures/delta_z", params={"max_q": 0.05})
    assert "has no q-values" in response.text


def test_scale_is_shared_between_results_and_layers_are_named(
    page, harness, occipital_result, evaluation
):
    open_result(page, harness, evaluation.id)
    enter_value(page, "Scale minimum", "-0.25")
    enter_value(page, "Scale maximum", "1.25")
    page.get_by_label("Use this scale for all results").check()
    wait_for_map(page)
    open_result(page, harness, occipital_result[0], "?view=lateral")
    expect(page.locator(".ticks span")).to_have_text(["−0.25", "0.5", "1.25"])

    page.get_by_label("Map", exact=True).select_option("best_layer")
    expect(page.locator(".categories li")).to_have_text(LAYERS)
    panel = get_panel(page, "Left, lateral")
    first_layer_mask = match_color(read_pixels(panel), "turbo", 1 / 6)
    assert match_color(read_pixels(page.locator(".swatch").first), "turbo", 1 / 6).mean() > 0.5
    assert occipital_result[1][click_mask_center(page, panel, first_layer_mask)]
    expect(page.locator("dd").filter(has_text=re.compile("^conv1$"))).to_be_visible()
    save_screenshot(page, "maps-categories")


@pytest.mark.chromium_only
def test_failed_load_keeps_the_displayed_map_and_its_caption(page, harness, occipital_result):
    allow_errors(page, "503", "404", "422")
    open_result(page, harness, occipital_result[0], "?view=lateral")
    page.route("**/arrays/q?*", lambda route: route.fulfill(status=503, body="{}"))
    page.get_by_label("Map", exact=True).select_option("q")
    expect(page.get_by_role("alert").first).to_contain_text("503")
    enter_value(page, "Threshold", "0.5")
    expect(page.get_by_label("Map", exact=True)).to_have_value("r")
    caption = f"accuracy (r), value ≥ 0.5, on fsaverage5 · {occipital_result[1].sum():,} of"
    expect(page.locator(".color-bar")).to_contain_text(caption)
    assert "/figures/r?" in get_export_url(page, "SVG")

    enter_value(page, "Scale minimum", "5")
    expect(page.get_by_role("alert").first).to_contain_text("expected `low` < `high`")
    enter_value(page, "Scale maximum", "6")
    expect(page.locator(".ticks span")).to_have_text(["≤ 5", "5.5", "6"])

    open_result(page, harness, occipital_result[0], "?atlas=deleted&map=best_layer")
    expect(page.get_by_role("alert").first).to_contain_text("deleted")
    expect(page.locator(".color-bar")).to_contain_text("Held-out accuracy (r)")


def test_volume_opens_on_a_small_mask_and_slices_move(page, harness, plant_result):
    mask = planted_maps.compute_ball_mask((-12, -88, 2), 9)
    space = Space("volume", MNI_SHAPE, np.flatnonzero(mask), MNI_AFFINE, affine_code=4)
    open_result(page, harness, plant_result(space, {"r": np.ones(mask.sum())}))
    expect(page.locator(".color-bar")).to_contain_text("on MNI152")
    for title in ("x = −12 mm", "y = −88 mm", "z = 2 mm"):
        patch_mask = match_color(read_pixels(get_panel(page, title)), "viridis", 0.5, 1)
        assert compute_centroid(patch_mask)[0] < 0.48
    save_screenshot(page, "maps-slices")

    page.get_by_label("Axial slice").fill("8")
    reload_page(page, "z=8")
    panel = get_panel(page, "z = 8 mm")
    voxel_index = click_mask_center(page, panel, match_color(read_pixels(panel), "viridis", 0.5, 1))
    assert nib.affines.apply_affine(MNI_AFFINE, np.argwhere(mask)[voxel_index])[2] == 8
    enter_value(page, "Voxel", "0")
    x, y, z = nib.affines.apply_affine(MNI_AFFINE, np.argwhere(mask)[0])
    expected_text = f"{x:g}, {y:g}, {z:g} mm (MNI152)".replace("-", "−")
    expect(page.locator(".location p")).to_have_text(expected_text)
    expect(get_panel(page, f"x = −{-x:g} mm")).to_be_visible()
    query = dict(parse_qsl(urlsplit(get_export_url(page, "SVG")).query))
    assert [float(query[axis]) for axis in "xyz"] == [x, y, z]


def test_cifti_has_outlined_flat_map_and_subcortical_slices(page, harness, plant_result):
    space = planted_maps.build_grayordinate_space(planted_maps.compute_ball_mask((-12, -18, 8), 8))
    atlas = load_glasser_atlas()
    is_right_mt = atlas.labels == atlas.regions.index("R_MT")
    values = np.r_[is_right_mt, np.ones(len(space.positions) - len(is_right_mt))]
    page.set_viewport_size(PHONE_VIEWPORT)
    open_result(page, harness, plant_result(space, {"r": values}), "?view=flat&threshold=0.5")
    panel = get_panel(page, "Right, flat")
    assert is_right_mt[
        click_mask_center(page, panel, match_color(read_pixels(panel), "viridis", 1))
    ]
    expect(page.locator(".location p")).to_contain_text("R_MT · right cortex")
    expect(page.locator(".region-label").filter(has_text=re.compile("^V1$"))).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    save_screenshot(page, "maps-flat-phone")

    select_view(page, "Three planes")
    panel = get_panel(page, "z = 8 mm")
    click_mask_center(page, panel, match_color(read_pixels(panel), "viridis", 1))
    expect(page.locator(".location p")).to_contain_text("left thalamus")
    save_screenshot(page, "maps-subcortex-phone")


def test_values_without_geometry_are_plotted_or_drawn_through_an_atlas(page, harness, evaluation):
    """The atlas has six cubes from left to right, so voxel 0 is the leftmost."""
    labels = np.zeros((24, 4, 4), np.int16)
    labels[:] = np.arange(24)[:, None, None] // 4 * 10 + 10
    nib.save(nib.Nifti1Image(labels, np.eye(4)), path := harness.directory / "six-cubes.nii")
    atlas = harness.client.upload_atlas(path)
    r = evaluation.array("r")
    threshold = np.sort(r)[-2:].mean()
    open_result(page, harness, evaluation.id, f"?threshold={threshold}&low=0&high={threshold}")
    plot = page.get_by_role("img", name="Values by voxel")
    assert click_mask_center(page, plot, match_color(read_pixels(plot), "viridis", 1)) == r.argmax()

    page.get_by_label("Atlas").select_option(atlas)
    expect(page.locator(".panels figure")).to_have_count(3)
    patch_mask = match_color(read_pixels(page.locator(".panels canvas").last), "viridis", 1)
    assert compute_centroid(patch_mask)[0] == pytest.approx((4 * r.argmax() + 2.5) / 25, abs=0.03)
    expect(page.locator(".location p")).to_contain_text(f"{10 * r.argmax() + 10} · centre")
    harness.client.delete(f"/atlases/{atlas}")


def test_rotatable_view_picks_the_planted_patch(page, harness, occipital_result):
    id, is_occipital = occipital_result
    open_result(page, harness, id, "?view=rotatable&threshold=0.5&high=0.75")
    canvas = get_panel(page, "The rotatable cortex")
    patch_mask = match_color(read_pixels(canvas), "viridis", 1)
    assert is_occipital[click_mask_center(page, canvas, patch_mask)]
    save_screenshot(page, "maps-rotatable")


def wait_for_frame(page, seconds):
    """Wait until the film shows the frame of its time `seconds`, as read from the stripes."""
    index = int(seconds * planted_maps.FILM_FRAME_RATE)
    page.wait_for_function(
        f"() => ({READ_FRAME_INDEX})(document.querySelector('video')) == {index}"
    )


def test_film_and_series_share_one_clock(page, harness, evaluation):
    onset, start = planted_maps.FILM_ONSET_SECONDS, planted_maps.TEST_START_SECONDS
    open_result(page, harness, evaluation.id, "?voxel=2&time=17.1")
    wait_for_frame(page, 17.1 - onset)
    plot = page.get_by_role("img", name="Predicted against measured")
    plot.locator(".u-over").click()
    # The legend shows the values at the cursor.
    expect(plot.locator(".u-value").first).to_have_text(re.compile(r"^\d+$"))
    seconds, *legend_values = map(float, plot.locator(".u-value").all_inner_texts())
    rows = [evaluation.array(name)[int(seconds) - start] for name in ("prediction", "measured")]
    assert legend_values == pytest.approx([row[2] for row in rows], abs=1e-3)
    clock_seconds = float(page.get_by_label("Film position").input_value())
    assert clock_seconds == pytest.approx(seconds, abs=0.6)
    wait_for_frame(page, clock_seconds - onset)
    playhead_box, plot_box = (plot.locator(css).bounding_box() for css in (".playhead", ".u-over"))
    assert playhead_box["x"] == pytest.approx(plot_box["x"] + plot_box["width"] / 2, abs=3)
    save_screenshot(page, "maps-film")

    # Playback continues into the next excerpt, which starts at 20 s of the film.
    page.get_by_label("Film position").fill(str(onset + 19.6))
    page.get_by_role("button", name="Play").click()
    page.wait_for_function(f"() => document.querySelector('.film input').value > {onset + 20.2}")
    expect(page.locator("video")).to_have_attribute("src", re.compile("start=20&"))


def test_predicted_map_follows_the_clock_into_the_tail(page, harness, evaluation):
    (clip,) = harness.client.get(f"/results/{evaluation.id}/timeline")["clips"]
    prediction = harness.client.predict(model=evaluation.summary["model"], video=clip["video"])
    open_result(page, harness, prediction.id, "?threshold=0.5")
    page.get_by_label("Time", exact=True).fill("7")
    visible_count = (np.abs(prediction.array("prediction")[7]) >= 0.5).sum()
    expect(page.locator(".color-bar")).to_contain_text(f"7 s, |value| ≥ 0.5 · {visible_count} of")
    wait_for_frame(page, 7)
    assert "Predicted response (z) at 7 s" in harness.http.get(get_export_url(page, "SVG")).text
    page.get_by_label("Time", exact=True).fill("50")
    expect(page.locator(".color-bar")).to_contain_text("at 50 s")
    assert "/figures/tail?row=0&" in get_export_url(page, "SVG")


def test_accumulation_curve_is_plotted_in_seconds(page, harness, plant_result):
    arrays = {"trw": [1, 2], "accumulation": np.linspace(0.1, 1, 10)[:, None] ** [1, 2]}
    open_result(page, harness, plant_result(Space.from_voxel_count(2), arrays), "?voxel=1")
    plot = page.get_by_role("img", name="Fraction accumulated")
    plot.locator(".u-over").hover()
    expect(plot.locator(".u-value")).to_have_text(["1", "0.25"])


@pytest.mark.parametrize(
    ("path", "expected_detail"),
    [
        ("figures/r?view=slices", "this map has inflated, lateral"),
        ("figures/r?row=1", "`row` is 1"),
        ("figures/q?low=0", "logarithmic"),
        ("figures/best_layer?high=2", "categories"),
        ("figures/r?atlas=hcp-mmp1", "expected the same grid"),
        ("maps/other/scale", "the maps are r, q, best_layer"),
        ("voxels/20484", "only 20484"),
        ("timeline", "no time series"),
    ],
)
def test_invalid_map_request_names_the_cause(harness, occipital_result, path, expected_detail):
    response = harness.http.get(f"/results/{occipital_result[0]}/{path}")
    assert expected_detail in assert_problem_response(response)


def test_styles_match_matplotlib_colormaps(harness, plant_result):
    arrays = dict.fromkeys(("mean", "q", "accumulation"), np.ones(3))
    id = plant_result(Space.from_voxel_count(3), arrays, array="delta_z")
    styles = harness.client.get(f"/results/{id}/styles")
    # The end colors of ColorBrewer's RdBu, and of viridis.
    assert styles["mean"]["is_signed"] and styles["mean"]["palette"][-1] == [103, 0, 31]
    assert styles["q"]["is_probability"] and styles["q"]["palette"][0] == [68, 1, 84]
    assert len(styles["q"]["palette"]) == 255
    assert styles["accumulation"]["step_seconds"] == 0.2
