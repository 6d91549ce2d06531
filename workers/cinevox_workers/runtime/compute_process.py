"""A long-lived child process that executes tasks and caches loaded networks.

The worker survives its crash, and can kill it. Celery's pools terminate a task only through remote
control, which the embedded broker does not support.
"""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from ctypes import c_bool

from cinevox_services.runtime.processes import exit_on_parent_exit, start_logging
from cinevox_services.settings import Settings
from cinevox_workers.runtime.shutdown import attach_shutdown_flag

# Idle torch and numpy threads spin while they wait for work. With the default spin durations they
# compete with each other and the decoder, and jobs run many times slower on a loaded machine.
_SPIN_WAIT_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000", "OPENBLAS_THREAD_TIMEOUT": "16"}

# glibc would release each layer's output to the kernel, and page-fault on it again for every frame.
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(2**27),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_ARENA_MAX": "1",
}


class ComputeProcess:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._shutdown_flag = settings, multiprocessing.RawValue(c_bool)
        for name, value in (_SPIN_WAIT_ENVIRONMENT | MALLOC_ENVIRONMENT).items():
            os.environ.setdefault(name, value)
        self._start_pool()

    def get_device_name(self) -> str:
        """Wait until the process has started. Raises `DeviceError` if its GPU is unusable."""
        return self._startup.result()

    def submit(self, job_id: str, attempt_number: int) -> Future[None]:
        try:
            return self._pool.submit(_execute_attempt, job_id, attempt_number)
        except BrokenProcessPool:
            # The process exited while idle, which must not count as a crash of this job.
            self.restart()
            return self._pool.submit(_execute_attempt, job_id, attempt_number)

    def request_checkpoint(self) -> None:
        """Ask the task to save a checkpoint as soon as it can, and to requeue its job."""
        self._shutdown_flag.value = True

    def kill(self) -> None:
        for child in multiprocessing.active_children():
            child.kill()
        self._pool.shutdown()

    def restart(self) -> None:
        self.kill()
        self._start_pool()

    def _start_pool(self) -> None:
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        arguments = (self._settings, os.getpid(), self._shutdown_flag)
        self._pool = ProcessPoolExecutor(1, context, _initialize_process, arguments)
        self._startup = self._pool.submit(_prepare_device)


def _initialize_process(settings: Settings, parent_pid: int, shutdown_flag: c_bool) -> None:
    # The worker handles signals sent to the process group, and requeues the job.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    attach_shutdown_flag(shutdown_flag)
    exit_on_parent_exit(parent_pid)
    # The gateway and the lease renewal have CPU priority over computation.
    os.nice(10)
    start_logging()
    # Garbage collection would take a third of the import time, and modules are never freed.
    gc.disable()
    # Imported here so that only the child loads torch.
    from cinevox_workers.runtime import execution

    gc.freeze()
    gc.enable()
    execution.connect_backend(settings)


def _prepare_device() -> str:
    from cinevox_science.compute.device import get_device_name, probe_operators

    probe_operators()
    return get_device_name()


def _execute_attempt(job_id: str, attempt_number: int) -> None:
    from cinevox_workers.runtime import execution

    execution.execute_attempt(job_id, attempt_number)
