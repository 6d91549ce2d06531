"""From a wheel and from git, each in a fresh environment: run a study, and open its page."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect
from uv import find_uv_bin

from tests.support.browser import launch_chromium, open_monitored_page, read_canvas_pixels
from tests.support.data import DATA_DIRECTORY
from tests.support.deployment import find_free_port

CHECKOUT = Path(__file__).parents[1]
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("CINEVOX_", "PYTHON"))
}
STUDY = """
[models.cnn]
network = "vgg16"
frame_size = 96
""" + "".join(
    f"""[[runs]]
subject = "V1"
tr = 1.317
file = "retinotopy/{split}.npy"
video = "retinotopy/{split}.mp4"
test = {str(split == "test").lower()}
"""
    for split in ("train", "test")
)


def time_command(directory, *command):
    start_time = time.perf_counter()
    process = subprocess.run(
        command, cwd=directory, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return f"{time.perf_counter() - start_time:.1f} s", process.stdout


def measure_installation(directory, source):
    shutil.copytree(DATA_DIRECTORY / "retinotopy", directory / "retinotopy")
    (directory / "study.toml").write_text(STUDY)
    time_command(directory, sys.executable, "-m", "venv", "environment")
    print("installed in", time_command(directory, "environment/bin/pip", "install", source)[0])
    cinevox = directory / "environment/bin/cinevox"
    print("first run:", *time_command(directory, cinevox, "run", "study.toml"), sep="\n")
    print("second run:", time_command(directory, cinevox, "run", "study.toml")[0])
    print("--help:", time_command(directory, cinevox, "--help")[0])
    port = find_free_port()
    command = [cinevox, "serve", "--data", "study-results/server", "--port", str(port)]
    with subprocess.Popen(
        command,
        cwd=directory,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as server:
        try:
            link = next(line for line in server.stdout if "#token=" in line).split()[-1]
            with launch_chromium() as browser, open_monitored_page(browser, link) as page:
                page.get_by_role("link", name="Accuracy in V1").click()
                assert read_canvas_pixels(page).std() > 10
                expect(page.locator(".color-bar")).to_contain_text("2,308 of 2,365")
            print("the printed link signs in, and the page draws the map")
        finally:
            server.terminate()


def main():
    with TemporaryDirectory() as wheel_directory:
        time_command(
            wheel_directory,
            find_uv_bin(),
            "build",
            "--wheel",
            "--out-dir",
            wheel_directory,
            CHECKOUT,
        )
        for source in (*Path(wheel_directory).glob("*.whl"), f"git+{CHECKOUT.as_uri()}"):
            with TemporaryDirectory() as directory:
                measure_installation(Path(directory), source)


if __name__ == "__main__":
    main()
