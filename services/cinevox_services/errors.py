"""Errors reported to the user. The gateway responds to a `RequestError` with its `status`."""

from collections.abc import Sequence
from dataclasses import dataclass


class StoreMismatchError(Exception):
    """The database, the object store or a backup is incomplete or of another installation."""


class RequestError(Exception):
    status = 422


class UnauthorizedError(RequestError):
    status = 401


class ForbiddenError(RequestError):
    status = 403


class NotFoundError(RequestError):
    status = 404


class ConflictError(RequestError):
    status = 409


@dataclass(frozen=True)
class Dependent:
    """A resource that requires another. `kind` is a result's kind or the resource's type, and
    `path` is its route."""

    id: str
    kind: str
    title: str
    path: str


class DependentsError(ConflictError):
    def __init__(self, message: str, dependents: Sequence[Dependent]) -> None:
        super().__init__(message)
        self.dependents = dependents


class UnavailableError(RequestError):
    status = 503
