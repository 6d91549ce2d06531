"""Request, parameter and result models of `group` jobs."""

from pydantic import Field

from cinevox_services.schemas.analyses.maps import StoredLikelihoods
from cinevox_services.schemas.base import (
    OPTIONAL_KEY,
    AnalysisSpec,
    Id,
    Json,
    Name,
    PreviousDefault,
    Schema,
    StoredResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import RegionOptions, ResolvedRegions


class GroupRequest(RegionOptions):
    """Summarize one map across subjects."""

    results: list[Id] = Field(min_length=2, max_length=1000, description="One for each subject.")
    array: Name
    feature: Name | None = Field(
        default=None,
        exclude_if=PreviousDefault(None),
        description="For `r2_split`, `r2_unique` or `space_weights`: the feature space's label.",
    )


class GroupParameters(ResolvedRegions, GroupRequest):
    pass


class MemberSummary(Schema):
    subject: str | None = None
    horizon: float | None = None
    method: str | None = None
    features: list[str] | None = None
    folds: int | None = None
    pooled_subjects: list[str] | None = None


class MemberDetails(Schema):
    likelihoods: StoredLikelihoods | None = None


class GroupMember(StoredResult):
    """A result of any kind, as an input of a group."""

    summary: MemberSummary
    details: MemberDetails


class GroupSummary(Schema):
    array: str
    feature: str | None = OPTIONAL_KEY
    se_factor: float | None = OPTIONAL_KEY
    is_tested: bool = Field(default=True, exclude_if=PreviousDefault(True))
    subjects: list[str]
    contrasts: list[Json]
    region_values: str = Field(default="voxel means", description="Or `likelihood` estimates.")


class GroupResult(StoredResult):
    kind = JobKind.GROUP
    summary: GroupSummary


SPEC = AnalysisSpec("group", "/group", "Group", GroupRequest)
