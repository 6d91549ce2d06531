"""Request, parameter and result models of `gates` jobs."""

from cinevox_services.schemas.base import Json, RequestModel, Schema, StoredResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import FEATURES_VERSION, Precision


class GatesParameters(RequestModel):
    network: str
    frame_size: int
    precision: Precision
    features_version: int = FEATURES_VERSION
    videos: list[str]
    horizon: float


class GatesSummary(Schema):
    horizon: float
    segment_frames: int


class GatesDetails(Schema):
    accumulation: dict[str, Json]
    exponent: dict[str, Json]


class GatesResult(StoredResult):
    kind = JobKind.GATES
    summary: GatesSummary
    details: GatesDetails


SPEC = None
