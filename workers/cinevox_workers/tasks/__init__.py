"""One module per `JobKind`. Its `run_task` loads the inputs, calls the science and stores."""

from collections.abc import Callable
from importlib import import_module

from cinevox_services.schemas.enums import JobKind
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput

TASKS: dict[str, Callable[[TaskContext], TaskOutput]] = {
    kind: import_module(f"{__name__}.{kind}").run_task for kind in JobKind
}
