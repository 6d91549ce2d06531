"""One module per `JobKind`: its request, resolved parameters, summary, details and `SPEC`.

Every parameter, default and limit of an analysis is declared here. Jobs that only other jobs
request have no `SPEC`.
"""

from importlib import import_module

from cinevox_services.schemas.base import AnalysisSpec
from cinevox_services.schemas.enums import JobKind

ANALYSES: dict[JobKind, AnalysisSpec] = {
    kind: spec for kind in JobKind if (spec := import_module(f"{__name__}.{kind}").SPEC)
}
