"""Request, parameter and result models of `model` jobs."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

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
from cinevox_services.schemas.options import (
    FEATURES_VERSION,
    ExtractionOptions,
    NetworkId,
    NetworkOptions,
    Recordings,
    Span,
    StoredLayout,
)


class ModelRequest(NetworkOptions):
    """Fit a model for every voxel of one subject, or of a common space."""

    network: NetworkId | None = Field(  # type: ignore[assignment]
        default=None, description=NetworkOptions.model_fields["network"].description
    )
    recordings: Recordings
    features: dict[Name, NetworkId | NetworkOptions] | None = Field(
        default=None,
        min_length=1,
        max_length=20,
        exclude_if=PreviousDefault(None),
        description="Several feature spaces by label, in place of `network` and its options.",
    )
    hemodynamics: Literal["fitted", "canonical", "delays", "none"] = Field(
        default="fitted", description="`none` is for features that are convolved already."
    )
    hrf_peak: float | None = Field(
        default=None, ge=1, le=10, description="With `fitted`: use this peak instead of a search."
    )
    delays: list[Annotated[float, Field(ge=0, le=30)]] | None = Field(
        default=None,
        min_length=1,
        max_length=10,
        description="With `delays`: 3, 4, 5 and 6 s by default.",
    )
    detrend: bool = True
    variance: float = Field(
        default=0.9, gt=0, le=1, description="The fraction that each PCA keeps."
    )
    scaling: Literal["layer", "none"] = Field(
        default="layer",
        description="`layer` gives each layer a total variance of 1 before the PCA.",
    )
    per_layer: bool = Field(
        default=False, description="Fit each layer alone; a voxel takes its best."
    )
    smoothing: bool = Field(
        default=False,
        exclude_if=PreviousDefault(False),
        description="Each voxel takes the best of several temporal smoothings of the features: "
        "the control for a recurrent network.",
    )
    alignment: Id | None = Field(
        default=None, description="Fit the mean of these aligned subjects."
    )
    ridge: Literal["banded", "plain"] = Field(
        default="banded",
        exclude_if=PreviousDefault("plain"),
        description="`banded` gives each space its own penalty, and averages over penalties; "
        "`plain` is the paper's, with one selected penalty per voxel.",
    )
    pool: Recordings | None = Field(
        default=None,
        exclude_if=PreviousDefault(None),
        description="Other subjects' recordings to borrow strength from, on the same grid or in "
        "`alignment`. Their videos count as training video.",
    )

    @property
    def network_options(self) -> dict[str, NetworkOptions]:
        return {
            label: NetworkOptions(network=options) if isinstance(options, str) else options
            for label, options in (self.features or {"": self}).items()
        }

    def replace_networks(self, convert_name: Callable[[str], str]) -> None:
        spaces = self.network_options
        for options in spaces.values():
            options.network = convert_name(options.network)
        if self.features:
            self.features = dict(spaces)

    @model_validator(mode="after")
    def _check_options(self, info: ValidationInfo) -> Self:
        if (self.network is None) == (self.features is None):
            raise ValueError("exactly one of network and features is required")
        has_options = self.frame_size or self.layers or self.pooling or self.precision != "fast"
        # Stored parameters without a `sampling` key read as "point".
        has_sampling = self.sampling != "mean" and info.context != "stored"
        if self.features and (has_options or has_sampling):
            raise ValueError(
                "with features, set frame_size, sampling, layers, pooling and precision in each "
                "space"
            )
        if self.smoothing and self.per_layer:
            raise ValueError("smoothing and per_layer are mutually exclusive")
        for option, mode in (("hrf_peak", "fitted"), ("delays", "delays")):
            if getattr(self, option) is not None and self.hemodynamics != mode:
                raise ValueError(
                    f"{option} requires hemodynamics '{mode}', not '{self.hemodynamics}'"
                )
        if self.hemodynamics == "delays":
            self.delays = sorted(set(self.delays or (3.0, 4.0, 5.0, 6.0)))
        return self


class ModelParameters(ModelRequest):
    """A single space is always stored as `network` and its options."""

    recordings: list[Span]  # type: ignore[assignment]
    features: dict[str, ExtractionOptions] | None = OPTIONAL_KEY  # type: ignore[assignment]
    pool: list[Span] | None = OPTIONAL_KEY  # type: ignore[assignment]
    uploaded: StoredLayout | None = OPTIONAL_KEY
    features_version: int = FEATURES_VERSION

    @property
    def spaces(self) -> dict[str, ExtractionOptions]:
        """The feature spaces in order of label. A single space has an empty label."""
        return dict(
            sorted((self.features or {"": ExtractionOptions.from_attributes(self)}).items())
        )

    @property
    def reductions(self) -> dict[str, tuple[ExtractionOptions, str | None]]:
        """By name, each PCA's space, and its layer if `per_layer`."""
        return {
            "/".join(filter(None, (label, layer))): (space, layer)
            for label, space in self.spaces.items()
            for layer in (space.layers if self.per_layer else [None])
        }

    @property
    def reduction_labels(self) -> list[str]:
        """The label of the space of each of `reductions`."""
        return [
            label
            for label, space in self.spaces.items()
            for _ in (space.layers if self.per_layer else [None])
        ]


class ModelSummary(Schema):
    subject: str | None
    subjects: list[str]
    pooled_subjects: list[str] | None = OPTIONAL_KEY
    network: str | None
    features: list[str] | None = OPTIONAL_KEY
    layers: list[str]
    components: int
    layer_components: dict[str, int]
    training_seconds: int | float
    hemodynamics: str
    hrf_peak: float | None
    hrf_peak_scores: dict[str, float | None]
    tr: float | None
    recordings: int
    runs_with_confounds: int
    volumes: int
    voxels: int
    voxels_left_out: int
    median_cv_r: float | None
    ridge: str = "plain"
    median_pool_weight: float | None = OPTIONAL_KEY
    fraction_at_min_alpha: float | None = OPTIONAL_KEY
    fraction_at_max_alpha: float | None = OPTIONAL_KEY


class StoredHemodynamics(Schema):
    peak: float
    delays: tuple[float, ...]
    window_seconds: float = 0.0
    is_convolved: bool = False


class StoredMixture(Schema):
    """The manifests of a `PenaltyMixture`."""

    penalties: Json
    coefficients: Json


class ImportDetails(Schema):
    """`sha256` hashes the model file, and `provenance` has the fields of its `ProvenanceRecord`.
    `unscaled_labels` are the uploaded spaces whose columns the fit did not scale singly."""

    sha256: str
    provenance: Json
    unscaled_labels: list[str]


class ModelDetails(Schema):
    """`bases` follows `ModelParameters.reductions`, and so does `weights` if `per_layer`.

    `gap_seconds` is None if the folds were not isolated, and `peak_significance_level` is None if
    a search took the HRF peak with the best score.
    """

    bases: list[str]
    weights: list[Json]
    hemodynamics: StoredHemodynamics
    time_constants: tuple[float, ...] = (0.0,)
    fold_count: int = 5
    gap_seconds: float | None = None
    peak_significance_level: float | None = None
    mixture: StoredMixture | None = OPTIONAL_KEY
    pool_mixture: StoredMixture | None = OPTIONAL_KEY
    imported: ImportDetails | None = OPTIONAL_KEY


class ModelResult(StoredResult):
    kind = JobKind.MODEL
    parameters: ModelParameters
    summary: ModelSummary
    details: ModelDetails


SPEC = AnalysisSpec("fit", "/models", "Fit", ModelRequest)
