"""Request, parameter and result models of `features` jobs."""

from pydantic import Field

from cinevox_services.schemas.base import OPTIONAL_KEY, AnalysisSpec, Id, Json, Schema, StoredResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ExtractionOptions, NetworkOptions


class FeaturesRequest(NetworkOptions):
    """Run a video through a network, or read its uploaded features."""

    video: Id


class FeaturesParameters(ExtractionOptions):
    video: Id
    upload: Id | None = OPTIONAL_KEY
    transcript: Id | None = OPTIONAL_KEY


class FeaturesSummary(Schema):
    video: str
    network: str
    layers: list[str]
    seconds: int
    rate: float = 1.0
    offset: float | None = OPTIONAL_KEY
    columns: list[str] | None = OPTIONAL_KEY


class FeaturesDetails(Schema):
    baseline: dict[str, Json] = Field(alias="grey")


class FeaturesResult(StoredResult):
    kind = JobKind.FEATURES
    parameters: FeaturesParameters
    summary: FeaturesSummary
    details: FeaturesDetails


SPEC = AnalysisSpec("features", "/features", "Extract features", FeaturesRequest)
