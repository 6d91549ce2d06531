"""The time of a change of threshold in the page, on a map of 91,282 simulated grayordinates."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cinevox.local import LocalServer
from tests.support import planted_maps
from tests.support.browser import expect, launch_chromium, open_monitored_page, sign_in
from tests.support.harness import ServerHarness

SUBCORTICAL_VOXEL_COUNT, CHANGE_COUNT = 31_870, 20
# From the input event until the frame after the one that shows the new map.
MEASURE_CHANGES = """async (input, count) => {
    const waitForFrame = () => new Promise(requestAnimationFrame);
    const durations = [];
    for (let index = 1; index <= count; index++) {
        const start = performance.now();
        input.value = index / 50;
        input.dispatchEvent(new Event("input"));
        const caption = document.querySelector(".color-bar");
        do await waitForFrame(); while (!caption.textContent.includes(`≥ ${input.value},`));
        await waitForFrame();
        durations.push(performance.now() - start);
    }
    return durations;
}"""


def store_map(harness):
    subcortex_mask = planted_maps.compute_ball_mask((0, -20, 0), 42)
    subcortex_mask.flat[np.flatnonzero(subcortex_mask)[SUBCORTICAL_VOXEL_COUNT:]] = False
    space = planted_maps.build_grayordinate_space(subcortex_mask)
    values = np.random.default_rng(0).random(len(space.positions))
    evaluation = planted_maps.create_film_evaluation(harness)
    return planted_maps.store_planted_result(harness, evaluation, space, {"r": values}), len(values)


def main():
    with (
        TemporaryDirectory() as directory,
        LocalServer(Path(directory, "data")) as server,
        ServerHarness(server) as harness,
        launch_chromium() as browser,
        open_monitored_page(browser, server.url) as page,
    ):
        id, voxel_count = store_map(harness)
        sign_in(page, server.key)
        page.goto(f"{server.url}/#/results/{id}")
        for view in ("Lateral and medial", "Flat", "Three planes"):
            page.get_by_role("button", name=view, exact=True).click()
            expect(page.locator(".viewport")).to_have_attribute("aria-busy", "false")
            durations = page.get_by_label("Threshold").evaluate(MEASURE_CHANGES, CHANGE_COUNT)
            print(
                f"{voxel_count:,} grayordinates, {view.lower()}: median {np.median(durations):.0f} "
                f"ms, maximum {max(durations):.0f} ms over {CHANGE_COUNT} changes of threshold"
            )


if __name__ == "__main__":
    main()
