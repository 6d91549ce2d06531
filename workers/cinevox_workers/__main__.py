# ruff: noqa: E402
import gc
import sys

# Garbage collection during the imports frees almost nothing, and takes a fifth of their CPU time.
gc.disable()

from cinevox_services.runtime.processes import exit_on_parent_exit, start_logging
from cinevox_services.settings import load_settings_or_exit
from cinevox_workers.runtime.worker import run_worker

gc.freeze()
gc.enable()
start_logging()
exit_on_parent_exit()
run_worker(load_settings_or_exit(), exit_when_idle="--exit-when-idle" in sys.argv)
