"""Request, parameter and result models of `cross_validation` jobs."""

from typing import Literal

from pydantic import Field

from cinevox_services.schemas.analyses.evaluation import (
    EvaluateRequest,
    EvaluationDetails,
    EvaluationResult,
    EvaluationSummary,
)
from cinevox_services.schemas.analyses.model import ModelParameters, ModelRequest
from cinevox_services.schemas.base import OPTIONAL_KEY, AnalysisSpec, Id, RequestModel
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import RegionOptions, ResolvedRegions

_EVALUATE_FIELDS = EvaluateRequest.model_fields


class FoldOptions(RequestModel):
    max_folds: int = Field(
        default=20, ge=2, le=100, description="With more runs than this, several share a fold."
    )
    null_method: Literal["phase", "block"] = Field(
        default="phase", description=_EVALUATE_FIELDS["null_method"].description
    )
    unique_variance: bool = Field(
        default=False, description=_EVALUATE_FIELDS["unique_variance"].description
    )


class CrossValidateRequest(FoldOptions, RegionOptions, ModelRequest):
    """Score a model on all of one subject's recordings, holding out each run or film in turn."""

    alignment: Id | None = Field(
        default=None, description="Fit in this common space, which other videos determined."
    )


class CrossValidationParameters(FoldOptions, ResolvedRegions, ModelParameters):
    """`recordings` are in the order of the request, which the folds follow."""


class CrossValidationSummary(EvaluationSummary):
    model: str | None = OPTIONAL_KEY  # type: ignore[assignment]
    folds: int
    fold_unit: str
    hemodynamics: str
    hrf_peak: float | None
    fold_hrf_peaks: list[float | None]
    mean_r: float


class CrossValidationDetails(EvaluationDetails):
    """The gaps before and after each test span, and within the inner folds, are in seconds."""

    gap_seconds: tuple[float, float]
    inner_gap_seconds: float
    has_confounds: bool
    repeated_seconds: float


class CrossValidationResult(EvaluationResult):
    kind = JobKind.CROSS_VALIDATION
    parameters: CrossValidationParameters  # type: ignore[assignment]
    summary: CrossValidationSummary
    details: CrossValidationDetails


SPEC = AnalysisSpec("cross_validate", "/cross-validate", "Cross-validate", CrossValidateRequest)
