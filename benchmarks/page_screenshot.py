"""Write the README's picture of the page, from the results of `make demo`.

Usage: python -m benchmarks.page_screenshot [DEMO_DIRECTORY]
"""

import json
import sys
from pathlib import Path

from cinevox.local import LocalServer
from tests.support.browser import launch_chromium, open_monitored_page

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "figures" / "page.png"
_TIMEOUT_MILLISECONDS = 600_000

if __name__ == "__main__":
    directory = Path(sys.argv[1] if len(sys.argv) > 1 else "cinevox-demo").resolve()
    results = json.loads((directory / "results.json").read_text())["results"]
    maps_id = results["vision/simulated/maps"]["id"]
    with (
        LocalServer(directory / "server") as server,
        launch_chromium() as browser,
        open_monitored_page(browser, f"{server.url}/#/results/{maps_id}?map=trw") as page,
    ):
        page.set_default_timeout(_TIMEOUT_MILLISECONDS)
        page.set_viewport_size({"width": 1280, "height": 1120})
        page.get_by_label("API key").fill(server.key)
        page.keyboard.press("Enter")
        page.wait_for_selector(".viewport[aria-busy=false]")
        page.screenshot(path=OUTPUT_PATH)
    print(OUTPUT_PATH)
