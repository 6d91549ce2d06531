"""Request, parameter and result models of `evaluation` jobs."""

from typing import Literal

from pydantic import Field

from cinevox_services.schemas.base import (
    OPTIONAL_KEY,
    AnalysisSpec,
    Json,
    PreviousDefault,
    Schema,
    StoredResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import (
    ModelOptions,
    Recordings,
    RegionOptions,
    ResolvedRegions,
    Span,
)


class EvaluateRequest(RegionOptions, ModelOptions):
    """Compare a model's predictions with recordings that it was not fitted on."""

    recordings: Recordings
    null_method: Literal["phase", "block"] = Field(
        default="phase",
        exclude_if=PreviousDefault("block"),
        description="The null distribution of `p`: phase randomization, or the paper's block "
        "permutation, which is liberal.",
    )
    unique_variance: bool = Field(
        default=False,
        exclude_if=PreviousDefault(False),
        description="For a model of several spaces: add `r2_unique` and `r2_shared`, by fitting "
        "it again without each space.",
    )


class EvaluationParameters(ResolvedRegions, EvaluateRequest):
    """`is_aligned_per_layer` separates such jobs from stored ones without `layer_r`."""

    recordings: list[Span]  # type: ignore[assignment]
    is_aligned_per_layer: bool = Field(default=False, exclude_if=PreviousDefault(False))


class EvaluationSummary(Schema):
    model: str
    subject: str
    voxels: int
    voxels_left_out: int
    significant: int
    median_r: float
    max_r: float
    min_q: float
    median_ceiling: float | None
    null_method: str = "block"
    block_seconds: float | None
    runs: list[Json]
    layers: list[str] | None = OPTIONAL_KEY
    median_r2: float | None = OPTIONAL_KEY
    features: list[str] | None = OPTIONAL_KEY
    pooled_subjects: list[str] | None = OPTIONAL_KEY


class EvaluationDetails(Schema):
    repeat_groups: list[str] = Field(alias="viewings")
    draw_count: int = 10_000
    significance_level: float = 0.01
    reliability_level: float | None = OPTIONAL_KEY
    segment_count: int | None = OPTIONAL_KEY


class EvaluationResult(StoredResult):
    kind = JobKind.EVALUATION
    parameters: EvaluationParameters
    summary: EvaluationSummary
    details: EvaluationDetails


SPEC = AnalysisSpec("evaluate", "/evaluate", "Evaluate", EvaluateRequest)
