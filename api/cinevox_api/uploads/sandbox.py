"""Uploads are parsed in a child process with resource limits, so no file can crash the gateway."""

import multiprocessing
import os
import resource
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import forkserver
from pathlib import Path

from cinevox_science.errors import InputError
from cinevox_services.runtime.processes import exit_on_parent_exit

_MEMORY_BYTES = 3 * 2**30
_CPU_SECONDS = 3600
_process_semaphore = threading.Semaphore(4)


def start_sandbox_server() -> None:
    """Children fork from a server that has the parsers loaded, so they start in milliseconds."""
    forkserver.set_forkserver_preload(["cinevox_api.uploads.conversion", "scipy.io", __name__])
    forkserver.ensure_running()


def run_in_sandbox[**Arguments, ReturnT](
    function: Callable[Arguments, ReturnT], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> ReturnT:
    context = multiprocessing.get_context("forkserver")
    with _process_semaphore, ProcessPoolExecutor(1, context, _set_resource_limits) as executor:
        try:
            return executor.submit(function, *args, **kwargs).result()
        except (BrokenProcessPool, MemoryError) as error:
            raise InputError(
                f"The file could not be parsed within {_MEMORY_BYTES >> 30} GiB of memory and "
                f"{_CPU_SECONDS} s of CPU time. It is corrupted, or its header overstates its size."
            ) from error


def _set_resource_limits() -> None:
    exit_on_parent_exit(os.getppid())
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    if sys.platform == "linux":
        # The limit is added to the current data segment, whose size depends on the core count.
        reserved_bytes = (
            int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        )
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        limit = min(reserved_bytes + _MEMORY_BYTES, hard_limit if hard_limit > 0 else sys.maxsize)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
