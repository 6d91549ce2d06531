"""Request, parameter and result models of `basis` jobs."""

from pydantic import Field

from cinevox_services.schemas.base import Json, Schema, StoredResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ExtractionOptions


class BasisParameters(ExtractionOptions):
    videos: list[str]
    training_rows: list[tuple[str, int, int]] = Field(alias="footage")
    variance: float
    scaling: str
    layer: str | None = Field(alias="only")


class BasisSummary(Schema):
    components: int
    layer_components: dict[str, int]
    training_seconds: int | float


class BasisDetails(Schema):
    layers: list[Json]
    mean: Json
    components: Json
    scores: Json
    rows: dict[str, tuple[int, int]]
    offset: float = Field(alias="row_offset")
    rate: float = 1.0


class BasisResult(StoredResult):
    kind = JobKind.BASIS
    parameters: BasisParameters
    summary: BasisSummary
    details: BasisDetails


SPEC = None
