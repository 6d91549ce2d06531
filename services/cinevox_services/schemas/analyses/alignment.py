"""Request, parameter and result models of `alignment` jobs."""

from typing import Annotated

from pydantic import Field

from cinevox_services.schemas.axes import ArrayAxes
from cinevox_services.schemas.base import (
    OPTIONAL_KEY,
    AnalysisSpec,
    Id,
    Json,
    Name,
    RequestModel,
    Schema,
    StoredResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import Recordings, Span

Subjects = Annotated[dict[Name, Recordings], Field(min_length=1, max_length=200)]


class AlignRequest(RequestModel):
    """Find a space common to subjects who watched the same videos."""

    subjects: Subjects = Field(description="Each subject's recordings, in matching order.")
    test: Subjects | None = Field(
        default=None, description="By default the last quarter of the time."
    )
    atlas: Id | dict[Name, Id] | None = Field(
        default=None, description="One, or one for each subject."
    )
    base: Id | None = Field(
        default=None, description="An alignment to join. Its space does not change."
    )
    detrend: bool | None = Field(default=None, description="By default, only runs that drift.")


class AlignmentParameters(AlignRequest):
    """The spans include the subjects that defined `base`'s space; `atlases` does not."""

    atlases: dict[str, str | None]
    training_spans: dict[str, list[Span]]
    test_spans: dict[str, list[Span]]


class AlignmentSummary(Schema):
    subjects: list[str]
    pieces: int
    dimensions: int
    pull: float
    isc_before: float | None
    isc_after: float | None
    isc_by_subject: dict[str, float | None] | None = OPTIONAL_KEY
    array_suffixes: dict[str, str] | None = OPTIONAL_KEY


class AlignedSubject(Schema):
    """`voxels` and `rotations` concatenate all regions. `regions` lists each one's name, first
    dimension, and rotation shape."""

    regions: list[tuple[str, int, int, int]] = Field(alias="pieces")
    voxels: Json
    rotations: Json
    geometry: Json
    training_spans: list[Span]


class AlignmentDetails(Schema):
    root: str | None
    anchors: Json | None
    subjects: dict[str, AlignedSubject]
    axes: dict[str, ArrayAxes] | None = OPTIONAL_KEY


class AlignmentResult(StoredResult):
    kind = JobKind.ALIGNMENT
    parameters: AlignmentParameters
    summary: AlignmentSummary
    details: AlignmentDetails

    @property
    def space_id(self) -> str:
        """The id of the alignment that defined the space."""
        return self.details.root or self.id

    @property
    def training_spans(self) -> list[Span]:
        return [span for member in self.details.subjects.values() for span in member.training_spans]


SPEC = AnalysisSpec("align", "/align", "Align", AlignRequest)
