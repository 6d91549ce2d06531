"""Groups of fields that several analyses share."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StringConstraints, model_validator
from pydantic.json_schema import SkipJsonSchema

from cinevox_services.schemas.base import (
    OPTIONAL_KEY,
    Id,
    Name,
    PreviousDefault,
    RequestModel,
    Schema,
    Seconds,
)

FrameSize = Annotated[
    int | None,
    Field(description="The side of the network's input in pixels: one of its `frame_sizes`."),
]
Precision = Annotated[
    Literal["fast", "float32"],
    Field(description="`fast` runs networks in bfloat16 and int8 where the hardware can."),
]
# A name with a repository and a commit can exceed the length of an `Id`.
NetworkId = Annotated[str, StringConstraints(min_length=1, max_length=250)]
_SUGGESTED_NETWORKS: list[JsonValue] = [
    "vgg16",
    "vgg16-memory",
    "motion-energy",
    "audio-spectrum",
    "hf:facebook/dinov2-small",
    "hf:microsoft/xclip-base-patch32",
    "hf:openai/whisper-tiny",
    "transcript:openai-community/gpt2",
]
FEATURES_VERSION = Field(default=1, exclude_if=PreviousDefault(1))


class Span(RequestModel):
    """Part of a run, in seconds from its first volume."""

    recording: Id
    start: Seconds = 0.0
    stop: Seconds | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.stop is not None and self.stop <= self.start:
            raise ValueError(f"stop ({self.stop:g}) must come after start ({self.start:g})")
        return self


Recordings = Annotated[list[Id | Span], Field(min_length=1, max_length=2000)]


class NetworkOptions(RequestModel):
    network: NetworkId = Field(
        description="`vgg16`, `vgg16-memory`, `motion-energy`, `audio-spectrum`, `timm:NAME`, "
        "`hf:REPOSITORY` (an image, video or speech model), `transcript:REPOSITORY` (a language "
        "model), `uploaded:NAME`, or a trained or imported network. `REPOSITORY@REVISION` selects "
        "a commit, branch or tag.",
        json_schema_extra={"x-suggestions": _SUGGESTED_NETWORKS},
    )
    frame_size: FrameSize = None
    sampling: Literal["mean", "point"] = Field(
        default="mean",
        exclude_if=PreviousDefault("point"),
        description="For image and recurrent networks: `mean` averages each row over its second, "
        "and `point` reads the frame at its start.",
    )
    layers: list[Name] | None = Field(
        default=None, min_length=1, description="By default all, or four of a transformer's."
    )
    pooling: Name | None = Field(
        default=None,
        exclude_if=PreviousDefault(None),
        description="For transformers, one of the network's `poolings`. Patches are averaged over "
        "a grid: `4x4` (default), `2x2`, `8x8` or `mean`. `none` keeps all, and `cls` takes the "
        "class token. Speech models take `mean` (default) or `max`, and language models `sum` "
        "(default) or `mean`.",
    )
    precision: Precision = "fast"

    @property
    def network_options(self) -> dict[str, NetworkOptions]:
        """The request's feature spaces by label. A single space has an empty label."""
        return {"": self}

    def replace_networks(self, convert_name: Callable[[str], str]) -> None:
        """Replace the name of each space's network with the result of `convert_name`."""
        self.network = convert_name(self.network)


class SchedulingHints(RequestModel):
    """Fields of every analysis that affect no result. They are for programs, and not in OpenAPI.

    `upcoming_features` are spaces that later requests will extract from the same videos.
    """

    upcoming_features: SkipJsonSchema[list[NetworkOptions]] = Field(
        default=[], max_length=100, exclude=True
    )


class StoredLayout(Schema):
    """The fields of the science's `FeatureLayout`."""

    rate: float
    offset: float
    column_count: int
    columns: tuple[str, ...]
    categorical: tuple[str, ...]
    is_empty: bool


class ExtractionOptions(NetworkOptions):
    """Network options with their defaults resolved, and the version of feature extraction.

    `uploaded` is the layout to which uploaded features are converted.
    """

    layers: list[str]
    features_version: int = FEATURES_VERSION
    uploaded: StoredLayout | None = OPTIONAL_KEY


class ModelOptions(RequestModel):
    model: Id
    alignment: Id | None = Field(
        default=None,
        description="Required only if a subject has joined the model's space more than once.",
    )


class RegionOptions(RequestModel):
    atlas: Id | None = Field(default=None, description="Adds a table of regions.")
    groups: dict[Name, Annotated[list[Name], Field(min_length=1)]] | None = Field(
        default=None,
        max_length=30,
        description="Named unions of regions. Glasser's atlas has early, ventral and dorsal.",
    )

    @model_validator(mode="after")
    def _require_atlas_for_groups(self) -> Self:
        if self.groups and self.atlas is None:
            raise ValueError(f"groups {list(self.groups)} are unions of regions, and need an atlas")
        return self


class ResolvedRegions(RegionOptions):
    """`groups` lists the atlas's own region names, which need not be valid `Name`s."""

    groups: dict[str, list[str]] | None = None
