"""Request, parameter and result models of `maps` jobs."""

from typing import Literal, Self

from pydantic import Field, model_validator

from cinevox_services.schemas.base import (
    OPTIONAL_KEY,
    AnalysisSpec,
    Id,
    Json,
    PreviousDefault,
    Schema,
    StoredResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ExtractionOptions, RegionOptions, ResolvedRegions


class MapsRequest(RegionOptions):
    """Map the hierarchy and the process memory of the voxels that a model predicts well."""

    evaluation: Id
    method: Literal["likelihood", "weights"] = Field(
        default="likelihood",
        exclude_if=PreviousDefault("weights"),
        description="`weights` is the paper's: the mean over the units with large weights.",
    )
    q: float | None = Field(default=None, gt=0, le=1, description="Map voxels under this q (0.01).")
    min_r: float | None = Field(default=None, ge=-1, lt=1, description="Or map those above this r.")
    horizon: float | None = Field(
        default=None,
        ge=1,
        le=120,
        description="The longest window: 60 s, or for trained gates at most half a test video.",
    )
    timescale: bool = False
    comparison: Id | None = Field(
        default=None, description="Adds each map's correlation with its Δz."
    )

    @model_validator(mode="after")
    def _apply_default_threshold(self) -> Self:
        if self.q is None and self.min_r is None:
            self.q = 0.01
        return self


class MapsParameters(ResolvedRegions, MapsRequest):
    """`feedforward` is VGG16, if the maps need it and the model is of another network."""

    horizon: float | None = None
    feedforward: ExtractionOptions | None = OPTIONAL_KEY

    @property
    def uses_likelihood(self) -> bool:
        return self.method == "likelihood" or self.timescale


class MapsSummary(Schema):
    subject: str
    evaluation: str
    method: str = "weights"
    voxels_mapped: int
    folds: int | None = OPTIONAL_KEY
    pooled_subjects: list[str] | None = OPTIONAL_KEY
    horizon: float | None
    timescale_hrf_peak: float | None = OPTIONAL_KEY
    contrasts: list[Json]
    level: Json
    trw: Json | None = OPTIONAL_KEY
    ple: Json | None = OPTIONAL_KEY
    timescale: Json | None = OPTIONAL_KEY


class AccumulationCurves(Schema):
    curves: dict[str, list[float | None]]
    rate: float
    fraction: float = Field(alias="share")


class StoredLikelihoods(Schema):
    """Array manifests. `tables` has, by map, `hypotheses` and `log_likelihoods`."""

    coordinates: Json
    tables: dict[str, tuple[Json, Json]]


class MapsDetails(Schema):
    """`fixed_time_constants` are those of the windows of `vgg16-memory`, in seconds."""

    fixed_time_constants: tuple[float, ...] | None = OPTIONAL_KEY
    likelihoods: StoredLikelihoods | None = OPTIONAL_KEY
    curves: AccumulationCurves | None = OPTIONAL_KEY
    contribution_threshold: float = 0.5
    time_constants: tuple[float, ...] = (0, 1, 2, 4, 8, 16)


class MapsResult(StoredResult):
    kind = JobKind.MAPS
    parameters: MapsParameters
    summary: MapsSummary
    details: MapsDetails


SPEC = AnalysisSpec("maps", "/maps", "Map", MapsRequest)
