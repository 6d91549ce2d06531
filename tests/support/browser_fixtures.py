"""The pytest plugin that runs a test in each browser. A module lists it in `pytest_plugins`."""

from contextlib import ExitStack
from functools import cache

import httpx
import pytest

from tests.support.browser import (
    allow_errors,
    launch_chromium,
    launch_firefox,
    open_monitored_page,
    sign_in,
)
from tests.support.proxy import FaultProxy

_LAUNCHERS = {"chromium": launch_chromium, "firefox": launch_firefox}


def pytest_generate_tests(metafunc):
    if "browser" not in metafunc.fixturenames:
        return
    markers = {marker.name for marker in metafunc.definition.iter_markers()}
    firefox = pytest.param("firefox", marks=() if "browser_core" in markers else pytest.mark.long)
    names = ["chromium"] if "chromium_only" in markers else ["chromium", firefox]
    metafunc.parametrize("browser", names, indirect=True)


@pytest.fixture(scope="session")
def get_browser():
    """`get_browser(name)` launches each browser at most once per process."""
    with ExitStack() as cleanup:
        yield cache(lambda name: cleanup.enter_context(_LAUNCHERS[name]()))


@pytest.fixture
def browser(request, get_browser):
    return get_browser(request.param)


@pytest.fixture
def page(browser, harness):
    """A page that is signed in to `harness`."""
    with open_monitored_page(browser, harness.server.url) as monitored_page:
        sign_in(monitored_page, harness.server.key)
        yield monitored_page


@pytest.fixture
def proxy(harness):
    with FaultProxy(httpx.URL(harness.server.url).port) as fault_proxy:
        yield fault_proxy


@pytest.fixture
def proxied_page(browser, harness, proxy):
    """A page that is signed in to `harness` through `proxy`, and accepts network errors."""
    with open_monitored_page(browser, f"http://127.0.0.1:{proxy.port}") as monitored_page:
        allow_errors(monitored_page, "net::ERR_")
        sign_in(monitored_page, harness.server.key)
        yield monitored_page
