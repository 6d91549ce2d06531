"""Request, parameter and result models of `network` jobs."""

from typing import Literal

from pydantic import Field

from cinevox_services.schemas.base import (
    AnalysisSpec,
    Id,
    Name,
    PreviousDefault,
    RequestModel,
    Schema,
    StoredResult,
)
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import FrameSize, Precision


class LabelledClip(RequestModel):
    video: Id
    label: Name | int


class TrainRequest(RequestModel):
    """Train the recurrent network's gates, or C3D, to recognize actions."""

    architecture: Literal["process-memory", "c3d"]
    base: Id | None = Field(default=None, description="A C3D network to fine-tune.")
    train: list[LabelledClip] = Field(min_length=2)
    validation: list[LabelledClip] = Field(min_length=1)
    frame_size: FrameSize = None
    epochs: int = Field(default=12, ge=1, le=1000)
    seed: int = Field(default=0, ge=0, lt=2**32)
    precision: Precision = "fast"
    gate_inputs: Literal["scaled", "raw"] = Field(
        default="scaled",
        exclude_if=PreviousDefault("raw"),
        description="`raw` is the paper's recipe, under which most gates saturate.",
    )


class NetworkSummary(Schema):
    """The fields of `FeatureSpec`, and the results of training."""

    architecture: str
    layers: tuple[str, ...]
    cost: float
    frame_size: int | None
    frame_sizes: tuple[int, ...]
    row_offset: float
    variant: str
    rate: float = 1.0
    modality: Literal["picture", "sound", "words"] = "picture"
    default_layers: tuple[str, ...] = ()
    poolings: tuple[str, ...] = ()
    channel_counts: tuple[int, ...] = ()
    keeps_aspect_ratio: bool = False
    crop_fraction: float = 1.0
    download_bytes: int = 0
    description: str = ""
    retains_all_components: bool = False
    top1: float | None = None
    cnn_top1: float | None = None
    classes: int | None = None


class NetworkDetails(Schema):
    weights: str | None = None


class NetworkResult(StoredResult):
    """Built-in and imported networks have no `parameters`."""

    kind = JobKind.NETWORK
    parameters: TrainRequest | None
    summary: NetworkSummary
    details: NetworkDetails


SPEC = AnalysisSpec("train", "/networks/train", "Train a network", TrainRequest)
