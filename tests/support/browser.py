"""Helpers that drive the web page in Chromium or Firefox."""

import io
import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from PIL import Image
from playwright import sync_api
from selenium import webdriver

from tests.support.firefox import TIMEOUT_SECONDS, FirefoxAssertions, FirefoxContext, FirefoxLocator
from tests.support.requirements import skip_or_fail

LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
PHONE_VIEWPORT = {"width": 390, "height": 800}
# Neither browser resolves a host name or uses a proxy, so each reaches only 127.0.0.1.
_CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    # Only WebGL uses the software GPU, since compositing on it dominates the CPU time.
    "--disable-gpu-compositing",
    "--disable-gpu-rasterization",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
]
_NAVIGATION_SCRIPT = """hash => {
    history.pushState(null, "", hash);
    dispatchEvent(new HashChangeEvent("hashchange"));
}"""
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "webgl.force-enabled": True,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "pdfjs.disabled": True,
}


def _find_executable(name, requirement):
    return shutil.which(name) or skip_or_fail(requirement)


@contextmanager
def launch_chromium():
    executable = _find_executable("chromium", "chromium")
    sync_api.expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_ARGUMENTS)

        def create_context(base_url):
            context = chromium.new_context(viewport=LAPTOP_VIEWPORT)
            context.set_default_timeout(1000 * TIMEOUT_SECONDS)
            context.errors = errors = []
            context.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
            context.on("weberror", lambda event: errors.append(str(event.error)))
            context.on("dialog", lambda dialog: (errors.append(dialog.type), dialog.dismiss()))
            prefixes = (base_url, "data:", "blob:")
            context.on("request", lambda it: it.url.startswith(prefixes) or errors.append(it.url))
            return context

        yield SimpleNamespace(name="chromium", create_context=create_context)


@contextmanager
def _start_x_server():
    """Yield the name of a virtual display. Headless Firefox has no WebGL without one."""
    command = [_find_executable("Xvfb", "firefox"), "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f":{process.stdout.readline().strip()}"
        finally:
            process.terminate()


@contextmanager
def launch_firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = _find_executable("firefox-esr", "firefox")
    options.enable_bidi = True
    options.add_argument("-headless")
    geckodriver = _find_executable("geckodriver", "firefox")
    with TemporaryDirectory() as directory, _start_x_server() as display:
        service = webdriver.FirefoxService(geckodriver, env=os.environ | {"DISPLAY": display})
        for name, value in (_FIREFOX_PREFERENCES | {"browser.download.dir": directory}).items():
            options.set_preference(name, value)
        with webdriver.Firefox(options, service) as driver:
            yield SimpleNamespace(
                name="firefox",
                create_context=lambda _: FirefoxContext(driver, Path(directory), LAPTOP_VIEWPORT),
            )


@contextmanager
def open_monitored_page(browser, start_url):
    """Yield a page in a new context. On exit, assert that no script in it raised an error.

    Chromium also reports failed requests, native dialogs and cross-origin requests as errors.
    """
    with closing(browser.create_context(start_url.partition("#")[0])) as context:
        context.allowed_errors = []
        page = context.new_page()
        page.goto(start_url)
        yield page
        allowed = context.allowed_errors
        assert [error for error in context.errors if not any(it in error for it in allowed)] == []


def allow_errors(page, *substrings):
    """Accept the browser errors that contain one of `substrings`, such as an expected "422"."""
    page.context.allowed_errors.extend(substrings)


def expect(locator):
    is_firefox = isinstance(locator, FirefoxLocator)
    return FirefoxAssertions(locator) if is_firefox else sync_api.expect(locator)


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Results")).to_be_visible()


def open_view(page, route):
    """Navigate to the fragment `#/ROUTE`, and wait until its view is displayed."""
    page.evaluate("document.querySelector('main').replaceChildren()")
    page.evaluate(_NAVIGATION_SCRIPT, f"#/{route}")
    expect(page.locator("h1")).to_be_visible()


def fill_fields(scope, texts_by_label):
    for label, text in texts_by_label.items():
        scope.get_by_label(label, exact=True).fill(text)


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def read_canvas_pixels(page):
    expect(page.get_by_label("Threshold")).to_be_enabled()
    screenshot = page.locator(".viewport").screenshot()
    return np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB"), int)


def save_screenshot(page, name):
    if output_directory := os.environ.get("CINEVOX_SCREENSHOTS"):
        page.screenshot(path=Path(output_directory, f"{name}.png"), full_page=True)
