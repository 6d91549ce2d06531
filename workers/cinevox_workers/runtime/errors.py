"""Exceptions that the compute process sends to the supervisor.

Unpickling one imports this module, so it must not import torch, directly or indirectly.
"""


class BackendUnavailableError(Exception):
    """The database or the object store is unavailable. The supervisor requeues the job."""
