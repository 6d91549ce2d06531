"""Readiness with suspended or stopped servers, which must not be the shared `servers`."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.support.deployment import BackendServers, DistributedDeployment
from tests.support.harness import ServerHarness, assert_problem_response

CONCURRENT_REQUEST_COUNT = 50


@contextmanager
def suspend_process_tree(process):
    root = psutil.Process(process.pid)
    root.suspend()
    processes = [root, *root.children(recursive=True)]
    try:
        for tree_process in processes:
            with suppress(psutil.NoSuchProcess):
                tree_process.suspend()
        yield
    finally:
        for tree_process in processes:
            with suppress(psutil.NoSuchProcess):
                tree_process.resume()


@pytest.mark.usefixtures("servers")
@pytest.mark.long
def test_gateway_waits_for_database_and_is_not_ready_while_server_is_suspended(tmp_path):
    with BackendServers() as servers, ExitStack() as cleanup:
        stack = DistributedDeployment(servers, tmp_path / "data")
        cleanup.push(stack)
        servers.stop_service("postgres")
        with ThreadPoolExecutor(1) as executor:
            worker = stack.start_process("worker")
            gateway_future = executor.submit(stack.start_process, "gateway")
            while stack.log_path.read_text().count("Waiting for the database") < 2:
                assert worker.poll() is None and not gateway_future.done(), (
                    stack.log_path.read_text()
                )
                time.sleep(0.1)
            servers.start_service("postgres")
            gateway = psutil.Process(gateway_future.result().pid)
        harness = cleanup.enter_context(ServerHarness(stack))
        expected = {"database": True, "worker": True, "store": True, "broker": True}
        assert harness.client.connection.get_with_retry("/ready") == expected

        for server_name, component in (
            ("redis", "broker"),
            ("seaweedfs", "store"),
            ("postgres", "database"),
        ):
            thread_count = gateway.num_threads()
            with (
                suspend_process_tree(servers.processes[server_name]),
                ThreadPoolExecutor(CONCURRENT_REQUEST_COUNT) as executor,
            ):
                routes = ["/ready"] * (2 * CONCURRENT_REQUEST_COUNT)
                for response in executor.map(harness.http.get, routes):
                    assert (
                        assert_problem_response(response, 503)
                        == f"Not ready: no response from the {component}."
                    )
                    assert response.elapsed.total_seconds() < 3
                assert gateway.num_threads() <= thread_count + 4
            assert harness.client.connection.get_with_retry("/ready") == expected
