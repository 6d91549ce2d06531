"""What the gateway requires of each analysis."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from cinevox_api.analyses.resolver import InputResolver
from cinevox_services.backend import Backend
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.base import StoredResult
from cinevox_services.schemas.enums import JobKind


@dataclass(frozen=True)
class AnalysisHandler[T: StoredResult]:
    """
    Attributes:
        plan_job: Validates a request and returns its job. None if only other jobs request it.
        describe_methods: Yields a result's sentences for the methods paragraph.
        figures: PNG renderers by name, in addition to the brain map of each per-voxel array.
    """

    result_type: type[T]
    plan_job: Callable[[InputResolver, Any], JobSpec] | None
    describe_methods: Callable[[InputResolver, T], Iterable[str]]
    figures: Mapping[str, Callable[[Backend, T], bytes]] = field(default_factory=dict)


@cache
def load_handlers() -> dict[str, AnalysisHandler[Any]]:
    return {kind: import_module(f"{__package__}.{kind}").HANDLER for kind in JobKind}
