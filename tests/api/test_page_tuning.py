"""The tuning panel in a browser."""

import numpy as np
import pytest

from tests.support.browser import expect, save_screenshot

pytest_plugins = ["tests.support.browser_fixtures"]

# Pauses the clip half a second in, and returns the range of luminance in its top right quadrant.
READ_CONTRAST = """async video => {
    await video.play();
    video.pause();
    await new Promise(resolve => Object.assign(video, { onseeked: resolve, currentTime: 0.5 }));
    const context = new OffscreenCanvas(32, 32).getContext("2d");
    context.drawImage(video, 0, 0, 32, 32);
    const reds = context.getImageData(20, 8, 8, 1).data.filter((_, index) => index % 4 === 0);
    return Math.max(...reds) - Math.min(...reds);
}"""


@pytest.mark.chromium_only
def test_panel_plays_the_clips_of_a_region(page, study):
    client = study.harness.client
    atlas = client.upload_atlas(np.arange(40) % 4 + 1)
    result = client.tuning(model=study.model, atlas=atlas, clip_seconds=2)
    page.goto(f"{study.harness.server.url}/#/results/{result.id}")
    panel = page.locator("section:has(> h2:text-is('Tuning'))")
    panel.locator("select").select_option(result["regions"][1]["region"])
    expect(panel.locator("video")).to_have_count(10)
    expect(panel.locator("canvas")).to_be_visible()
    save_screenshot(page, "tuning")
    assert panel.locator("video").nth(0).evaluate(READ_CONTRAST) > 100
    assert panel.locator("video").nth(5).evaluate(READ_CONTRAST) < 30
