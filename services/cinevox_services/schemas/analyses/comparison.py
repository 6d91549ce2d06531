"""Request, parameter and result models of `comparison` jobs."""

from pydantic import Field

from cinevox_services.schemas.base import OPTIONAL_KEY, AnalysisSpec, Id, Json, Schema, StoredResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import RegionOptions, ResolvedRegions


class CompareRequest(RegionOptions):
    """Test model a against model b on the same recordings. Positive values favor a."""

    a: list[Id] = Field(
        min_length=1, max_length=1000, description="Evaluations or cross-validations."
    )
    b: list[Id] = Field(min_length=1, max_length=1000, description="Paired with `a`, in order.")


class ComparisonParameters(ResolvedRegions, CompareRequest):
    pass


class ComparisonSummary(Schema):
    subject: str | None
    subjects: int
    test_videos: int
    hrf_peak: dict[str, list[float | None]]
    a_better: int
    b_better: int
    unit: str
    overall: Json
    contrasts: list[Json]
    folds: int | None = OPTIONAL_KEY
    se_factor: float | None = OPTIONAL_KEY
    pooled_subjects: list[str] | None = OPTIONAL_KEY


class ComparisonResult(StoredResult):
    kind = JobKind.COMPARISON
    parameters: ComparisonParameters
    summary: ComparisonSummary


SPEC = AnalysisSpec("compare", "/compare", "Compare", CompareRequest)
