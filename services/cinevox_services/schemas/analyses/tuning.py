"""Request, parameter and result models of `tuning` jobs."""

from typing import Annotated

from pydantic import Field

from cinevox_services.schemas.axes import ArrayAxes
from cinevox_services.schemas.base import AnalysisSpec, Id, Json, Name, Schema, StoredResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ModelOptions, RegionOptions, ResolvedRegions


class TuningRequest(RegionOptions, ModelOptions):
    """Find what drives each predicted voxel: its receptive field, layers, columns and clips."""

    voxels: list[Annotated[int, Field(ge=0)]] | None = Field(
        default=None,
        min_length=1,
        max_length=200_000,
        description="Only these indices; the others are NaN.",
    )
    evaluation: Id | None = Field(
        default=None,
        description="Select the voxels with q < 0.01 in this evaluation of the model, in place of "
        "the model's `cv_r`.",
    )
    min_r: float | None = Field(
        default=None,
        ge=-1,
        le=1,
        description="Select the voxels above this accuracy. By default `cv_r` must exceed noise.",
    )
    subject: Name | None = Field(
        default=None, description="For a model in a common space: whose voxels to describe."
    )
    videos: list[Id] | None = Field(
        default=None, min_length=1, description="Search these for clips, not the training video."
    )
    clip_count: int = Field(default=5, ge=1, le=20, description="Clips of each extreme.")
    clip_seconds: float = Field(default=4, ge=1, le=60)
    aspect_ratio: float | None = Field(
        default=None,
        ge=0.1,
        le=10,
        description="The displayed width over the height; the training videos' by default.",
    )


class TuningParameters(ResolvedRegions, TuningRequest):
    """`has_training_features` is whether the job depends on the uploaded training features."""

    has_training_features: bool


class TuningSummary(Schema):
    model: str
    subject: str | None
    pooled_subjects: list[str]
    voxels_selected: int
    voxels_localized: int
    min_r: float | None
    aspect_ratio: float | None
    layers: list[str]
    videos: list[str]


class TuningDetails(Schema):
    """`axes` names the arrays' rows. `region_arrays` are manifests, and `sizes` the candidate
    standard deviations."""

    axes: dict[str, ArrayAxes]
    column_stds: list[float] | None
    region_arrays: dict[str, Json]
    sizes: tuple[float, ...]


class TuningResult(StoredResult):
    kind = JobKind.TUNING
    parameters: TuningParameters
    summary: TuningSummary
    details: TuningDetails


SPEC = AnalysisSpec("tuning", "/tuning", "Tuning", TuningRequest)
