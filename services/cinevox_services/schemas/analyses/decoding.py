"""Request, parameter and result models of `decoding` jobs."""

from typing import Self

from pydantic import Field, model_validator

from cinevox_services.schemas.base import (
    OPTIONAL_KEY,
    AnalysisSpec,
    Id,
    PreviousDefault,
    RequestModel,
    Schema,
    StoredResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ModelOptions, Recordings, Span


class DecodeRequest(RequestModel):
    """Identify the time in the test videos that each response comes from."""

    model: Id | None = None
    alignment: Id | None = Field(
        default=None, description=ModelOptions.model_fields["alignment"].description
    )
    recordings: Recordings | None = None
    evaluation: Id | None = Field(
        default=None,
        exclude_if=PreviousDefault(None),
        description="An evaluation or a cross-validation, in place of `model` and `recordings`.",
    )
    window: int = Field(default=1, ge=1, le=100, description="Volumes that are matched together.")
    voxels: int = Field(
        default=1000, ge=3, le=20_000, description="How many of the best voxels to use."
    )

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.model is None) == (self.evaluation is None):
            raise ValueError("exactly one of model and evaluation is required")
        return self


class DecodingParameters(DecodeRequest):
    """`evaluation` is set only for a cross-validation."""

    recordings: list[Span]  # type: ignore[assignment]


class DecodingSummary(Schema):
    model: str | None = OPTIONAL_KEY
    evaluation: str | None = OPTIONAL_KEY
    folds: int | None = OPTIONAL_KEY
    subjects: list[str]
    window: int
    accuracy: float
    chance: float
    accuracy_within_one: float
    chance_within_one: float
    median_rank: float
    p: float
    candidates: int
    voxels: int


class DecodingResult(StoredResult):
    kind = JobKind.DECODING
    parameters: DecodingParameters
    summary: DecodingSummary


SPEC = AnalysisSpec("decode", "/decode", "Decode", DecodeRequest)
