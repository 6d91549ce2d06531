"""The Python client and the command for a Cinevox server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cinevox.errors import CinevoxError, JobFailed, NotAllowed, Refused, Unreachable

if TYPE_CHECKING:
    from cinevox.client import Client
    from cinevox.result import Result

__all__ = ["CinevoxError", "Client", "JobFailed", "NotAllowed", "Refused", "Result", "Unreachable"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the command starts without loading numpy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("cinevox.client"), name)
