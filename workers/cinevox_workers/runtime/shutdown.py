"""A flag in shared memory, by which a worker asks its compute process for a final checkpoint.

Unlike `multiprocessing.Event`, it has no lock that a killed process could leave acquired.
"""

from ctypes import c_bool

_flag = c_bool(False)


def attach_shutdown_flag(flag: c_bool) -> None:
    global _flag
    _flag = flag


def is_shutting_down() -> bool:
    return _flag.value
