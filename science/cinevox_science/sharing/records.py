"""The content of a model file. Field names are JSON keys, and a new field requires a default."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cinevox_science.features.layout import FeatureLayout
from cinevox_science.features.origin import FeatureOrigin
from cinevox_science.geometry.space import Space
from cinevox_science.sharing.tensor_file import Tensor, load_tensor
from cinevox_science.timing.runs import Event, Run, SharedClip


class Record:
    __pydantic_config__: Any = {  # noqa: RUF012
        "extra": "forbid",
        "allow_inf_nan": False,
        "arbitrary_types_allowed": True,
    }


@dataclass(frozen=True, kw_only=True)
class GeometryRecord(Record):
    """The output of `Space.to_stored`."""

    space: dict[str, Any]
    positions: Tensor
    parcels: Tensor | None = None

    def to_space(self) -> Space:
        return Space.from_stored(vars(self), load_tensor)


@dataclass(frozen=True, kw_only=True)
class VideoRecord(Record):
    """What identifies a training video.

    Attributes:
        name: For display. It is never a path.
        aliases: The names under which the library recognizes it.
        digests: The SHA-256 of its file, if it has one, and then the library's other hashes.
    """

    name: str
    aliases: list[str]
    digests: list[str]
    shared_clips: list[SharedClip]
    fingerprint: Tensor | None


@dataclass(frozen=True, kw_only=True)
class RecordingRecord(Record):
    """The timing of a `Run`. `space` is the output of `Space.to_description`."""

    subject: str
    space: dict[str, Any]
    source: str
    tr: float
    volume_count: int
    skip: int
    start: float
    stop: float | None
    events: tuple[Event, ...]

    def to_run(self, name: str, **tables: Any) -> Run:
        timing = {k: v for k, v in vars(self).items() if k not in ("subject", "space")}
        return Run(name, **timing, **tables)


@dataclass(frozen=True, kw_only=True)
class SpaceRecord(Record):
    """A feature space: the output of `extractor`, or else values that the user supplies.

    Attributes:
        weights: The safetensors file of the extractor's trained or imported weights, as bytes.
        origin: Without `extractor`, the `origin` of the `FeatureSet` or the hash of its baseline.
        upload_name: The NAME of `uploaded:NAME`, if the model was fitted on a server.
    """

    unit_counts: dict[str, int]
    rate: float
    offset: float
    extractor: FeatureOrigin | None = None
    weights: Tensor | None = None
    origin: str = ""
    upload_name: str = ""
    columns: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    is_tabular: bool = False
    has_zero_baseline: bool = False

    @property
    def signature(self) -> str:
        """A model accepts the features whose signatures equal its own."""
        columns = f", columns {self.columns}" * bool(self.columns)
        return (
            f"{self.extractor or self.origin}, units {self.unit_counts}, rate {self.rate:g}, "
            f"offset {self.offset:g}{columns}"
        )

    @property
    def layout(self) -> FeatureLayout:
        unit_count = sum(self.unit_counts.values())
        return FeatureLayout(self.rate, self.offset, unit_count, self.columns, self.categorical)


@dataclass(frozen=True, kw_only=True)
class LayerRecord(Record):
    """The fields of `LayerStatistics`."""

    name: str
    units: int
    scale: float
    components: int
    explained: float
    max_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class ReductionRecord(Record):
    """The fields of a `Reduction` of the space `label`, and those of its `Basis`."""

    label: str
    layers: list[LayerRecord]
    mean: Tensor
    components: Tensor
    scores: Tensor
    rows: dict[str, tuple[int, int]]
    training_seconds: int | float


@dataclass(frozen=True, kw_only=True)
class TransformRecord(Record):
    """`voxels` and `rotations` concatenate all regions. `regions` lists each one's name, first
    dimension, and rotation shape."""

    regions: list[tuple[str, int, int, int]]
    voxels: Tensor
    rotations: Tensor
    geometry: GeometryRecord


@dataclass(frozen=True, kw_only=True)
class AlignmentRecord(Record):
    space_id: str
    transforms: dict[str, TransformRecord]
    anchors: Tensor | None
    prior_weight: float
    has_atlas: bool
    training: list[RecordingRecord]


@dataclass(frozen=True, kw_only=True)
class MixtureRecord(Record):
    """The fields of `PenaltyMixture`."""

    penalties: Tensor
    coefficients: Tensor


@dataclass(frozen=True, kw_only=True)
class OptionsRecord(Record):
    """The arguments of `EncodingModel`."""

    hemodynamics: Literal["fitted", "canonical", "delays", "none"]
    hrf_peak: float | None
    delays: list[float] | None
    detrend: bool
    variance: float
    scaling: Literal["layer", "none"]
    per_layer: bool
    smoothing: bool
    ridge: Literal["banded", "plain"]


@dataclass(frozen=True, kw_only=True)
class HemodynamicsRecord(Record):
    """The fields of `Hemodynamics`."""

    peak: float
    delays: tuple[float, ...]
    window_seconds: float
    is_convolved: bool


@dataclass(frozen=True, kw_only=True)
class ProvenanceRecord(Record):
    """How a model was fitted.

    Attributes:
        methods: The methods paragraph, if a server wrote one.
        gap_seconds: None if the folds were not isolated.
        peak_significance_level: None if a search took the HRF peak with the best score.
    """

    title: str = ""
    description: str = ""
    methods: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    device: str | None = None
    precision: str | None = None
    runs_with_confounds: int = 0
    fold_count: int = 5
    gap_seconds: float | None = None
    peak_significance_level: float | None = None


@dataclass(frozen=True, kw_only=True)
class ModelRecord(Record):
    """The fields of a `FittedModel`, and what it requires of new features and recordings.

    Attributes:
        spaces: By label, in order. A single space has an empty label.
        videos: By the keys that events and reductions use.
        weights: One matrix, or one per reduction if `options.per_layer`.
        arrays: The other per-voxel arrays.
    """

    id: str
    options: OptionsRecord
    provenance: ProvenanceRecord
    notes: list[str]
    spaces: dict[str, SpaceRecord]
    reductions: dict[str, ReductionRecord]
    hemodynamics: HemodynamicsRecord
    hrf_peak_scores: dict[str, float | None]
    time_constants: tuple[float, ...]
    volumes: int
    fraction_at_min_alpha: float | None
    fraction_at_max_alpha: float | None
    geometry: GeometryRecord
    weights: list[Tensor]
    arrays: dict[str, Tensor]
    mixture: MixtureRecord | None
    pool_mixture: MixtureRecord | None
    videos: dict[str, VideoRecord]
    training: list[RecordingRecord]
    pool: list[RecordingRecord]
    alignment: AlignmentRecord | None

    @property
    def subjects(self) -> list[str]:
        return sorted({recording.subject for recording in self.training})

    @property
    def component_count(self) -> int:
        return sum(reduction.components.shape[0] for reduction in self.reductions.values())

    @property
    def training_seconds(self) -> int | float:
        return next(iter(self.reductions.values())).training_seconds

    @property
    def hrf_peak(self) -> float | None:
        has_peak = not (self.hemodynamics.delays or self.hemodynamics.is_convolved)
        return self.hemodynamics.peak if has_peak else None
