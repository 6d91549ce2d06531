"""Request, parameter and result models of `prediction` jobs."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from cinevox_services.schemas.base import (
    AnalysisSpec,
    Id,
    Name,
    PreviousDefault,
    RepetitionTime,
    RequestModel,
    StoredResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ModelOptions, RegionOptions

_MAX_SET_COUNT = 100
_Stimuli = Annotated[list[Id], Field(min_length=1, max_length=100_000)]
_Labels = Name | Annotated[list[Name], Field(min_length=1)]
_EXPERIMENT_FIELDS = ("contrasts", "duration", "atlas", "groups")


class ContrastRequest(RequestModel):
    """The stimuli of the sets `a` minus those of the sets `b`."""

    a: _Labels
    b: _Labels


class PredictRequest(RegionOptions, ModelOptions):
    """Predict every voxel's response to a video, or its amplitude for each of many stimuli."""

    video: Id | None = Field(default=None, description="Gives the response over time.")
    tr: RepetitionTime | None = Field(default=None, description="The training runs' by default.")
    subject: Name | None = Field(
        default=None, description="With a common model: any aligned subject."
    )
    stimuli: _Stimuli | None = Field(
        default=None,
        exclude_if=PreviousDefault(None),
        description="Instead of `video`: clips or still images. Gives one amplitude for each.",
    )
    sets: dict[Name, _Stimuli] | None = Field(
        default=None,
        min_length=1,
        max_length=_MAX_SET_COUNT,
        exclude_if=PreviousDefault(None),
        description="Labelled sets of stimuli to contrast. They need not be listed in `stimuli`.",
    )
    contrasts: list[ContrastRequest] | None = Field(
        default=None,
        max_length=_MAX_SET_COUNT,
        exclude_if=PreviousDefault(None),
        description="Each has labels of `sets` as `a` and `b`. By default the first of two sets "
        "minus the second, or each of more sets minus all others.",
    )
    duration: float | None = Field(
        default=None,
        exclude_if=PreviousDefault(None),
        description="The seconds for which each still image is presented: 0.1 to 60, by default 1.",
    )

    @model_validator(mode="after")
    def _require_stimuli(self) -> Self:
        if bool(self.video) == bool(self.stimuli or self.sets):
            raise ValueError("expected either `video`, or `stimuli` or `sets`")
        if self.video and (
            names := [n for n in _EXPERIMENT_FIELDS if getattr(self, n) is not None]
        ):
            raise ValueError(f"`{names[0]}` requires `stimuli` or `sets` in place of `video`")
        if self.tr and not self.video:
            raise ValueError("`tr` requires `video`: an amplitude has no time axis")
        return self


class PredictionParameters(ModelOptions):
    video: Id
    tr: float
    subject: str | None = None


class PredictionSummary(PredictionParameters):
    volumes: int
    voxels: int


class PredictionResult(StoredResult):
    kind = JobKind.PREDICTION
    summary: PredictionSummary


SPEC = AnalysisSpec("predict", "/predict", "Predict", PredictRequest)
