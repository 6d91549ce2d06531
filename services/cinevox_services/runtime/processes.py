"""Initialization of long-lived processes."""

import logging
import os
import sys
import threading
import time

from structlog import contextvars, dev, processors, stdlib
from structlog.typing import Processor

PARENT_VARIABLE = "CINEVOX_PARENT_PID"


def start_logging() -> None:
    """Log one JSON object per line, with the request and job ids, or plain text on a terminal."""
    renderers: list[Processor] = [processors.format_exc_info, processors.JSONRenderer()]
    if sys.stderr.isatty():
        renderers = [dev.ConsoleRenderer()]
    formatter = stdlib.ProcessorFormatter(
        foreign_pre_chain=[
            contextvars.merge_contextvars,
            stdlib.ExtraAdder(),
            stdlib.add_log_level,
            processors.TimeStamper("iso"),
        ],
        processors=[stdlib.ProcessorFormatter.remove_processors_meta, *renderers],
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("cinevox_api", "cinevox_science", "cinevox_services", "cinevox_workers"):
        logging.getLogger(package).setLevel(logging.INFO)


def exit_on_parent_exit(parent_pid: int | None = None) -> None:
    """Exit when the parent process exits, even by SIGKILL."""
    parent_pid = parent_pid or int(os.environ.get(PARENT_VARIABLE, 0))

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    if parent_pid:
        threading.Thread(target=poll_parent, daemon=True).start()
