"""Request, parameter and result models of `design` jobs."""

from pydantic import Field

from cinevox_services.schemas.base import AnalysisSpec, Id, Json, Schema, StoredResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ModelOptions, Span


class DesignRequest(ModelOptions):
    """Export a model's design matrix, preprocessed responses and penalties."""

    recording: Id | Span | None = Field(
        default=None,
        description="Any run of the model's subject. By default all training runs, as in the fit.",
    )


class DesignParameters(DesignRequest):
    recording: Span | None


class DesignSummary(Schema):
    """`runs` and `bands` are those of the science's `Design`."""

    model: str
    recording: str | None
    volumes: int
    columns: int
    voxels: int
    hrf_peak: float | None
    runs: list[Json]
    bands: list[Json]


class DesignResult(StoredResult):
    kind = JobKind.DESIGN
    parameters: DesignParameters
    summary: DesignSummary


SPEC = AnalysisSpec("design", "/designs", "Export a design", DesignRequest)
