import gc
from collections import Counter

import pytest
from hypothesis import settings

from tests.support.data import PublicData
from tests.support.deployment import BackendServers, list_missing_programs
from tests.support.requirements import skip_or_fail

# The longest groups run first, so that the processes finish at about the same time.
SLOWEST_GROUPS = (
    *("browser", "distributed", "test_docs", "test_empty_server", "test_jobs"),
    *("test_study_files", "test_command", "test_deployment", "test_stored_data"),
)
SHARED_SERVERS_KEY = pytest.StashKey()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    return PublicData()


@pytest.fixture(scope="session")
def servers(pytestconfig):
    if list_missing_programs():
        skip_or_fail("servers")
    with BackendServers() as backend_servers:
        pytestconfig.stash[SHARED_SERVERS_KEY] = backend_servers
        yield backend_servers
        del pytestconfig.stash[SHARED_SERVERS_KEY]


def pytest_runtest_setup(item):
    if backend_servers := item.config.stash.get(SHARED_SERVERS_KEY, None):
        backend_servers.restart_busy_seaweedfs()


def get_xdist_group(item):
    """One process runs all tests of the browsers, of the distributed server, or of a module.

    It may run two groups that share a module, and would set up a module's fixture for each. A
    fixture that both groups use must therefore have session scope, or undo its changes.
    """
    if "browser" in item.fixturenames:
        return "browser"
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "distributed_server" in item.fixturenames or parameters.get("harness") == "distributed":
        return "distributed"
    return item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_xdist_group(item)))
    ranks = {name: rank for rank, name in enumerate(SLOWEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(get_xdist_group(item), len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported modules from garbage collection, which is a third of import time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise extension modules report frozen objects as leaks at exit.


def pytest_terminal_summary(terminalreporter):
    """Group the skipped tests by reason. Each reason says how to enable them."""
    skip_reports = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skip_reports)
    terminalreporter.section("skipped tests")
    for reason, test_count in reasons.most_common():
        terminalreporter.line(f"{test_count} skipped. {reason}")
    if not reasons:
        terminalreporter.line("None.")
