"""The state of a fitted `EncodingModel`, and the descriptions of its feature spaces."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from cinevox_science.analyses.model import FittedModel
from cinevox_science.compute.device import get_device_name
from cinevox_science.encoding.isolation import GAP_SECONDS
from cinevox_science.encoding.peak_selection import SIGNIFICANCE_LEVEL
from cinevox_science.errors import InputError
from cinevox_science.features.extract import extract_features
from cinevox_science.features.feature_set import FeatureSet, compute_digest
from cinevox_science.features.media_inputs import Stimuli, Transcripts
from cinevox_science.features.origin import FeatureOrigin
from cinevox_science.library.videos import Spaces, VideoIndex
from cinevox_science.progress import Progress
from cinevox_science.sharing.records import ProvenanceRecord, SpaceRecord
from cinevox_science.sharing.redaction import describe_array_origin
from cinevox_science.sharing.tensor_file import load_tensor
from cinevox_science.timing.folds import FOLD_COUNT
from cinevox_science.timing.recordings import Recording


@dataclass(frozen=True)
class ModelState:
    """`spaces` describes each feature space by label; `labels` names each reduction's space.
    `has_atlas` is whether the model's alignment used one."""

    fitted: FittedModel
    videos: VideoIndex
    spaces: dict[str, SpaceRecord]
    labels: dict[str, str]
    provenance: ProvenanceRecord
    has_atlas: bool = False

    @property
    def signatures(self) -> dict[str, str]:
        return {label: space.signature for label, space in self.spaces.items()}


def describe_space(space: FeatureSet) -> SpaceRecord:
    extractor = FeatureOrigin.parse_text(space.origin)
    origin = space.origin or describe_array_origin(compute_digest(space.baseline))
    return SpaceRecord(
        unit_counts=space.unit_counts,
        rate=space.rate,
        offset=space.offset,
        extractor=extractor,
        weights=space.source.weights if space.source else None,
        origin="" if extractor else origin,
        columns=space.columns,
        categorical=space.categorical,
        is_tabular=space.is_tabular,
        has_zero_baseline=not any(values[:, :].any() for values in space.baseline.values()),
    )


def extract_space(
    space: SpaceRecord, videos: Stimuli, transcripts: Transcripts | None, progress: Progress
) -> FeatureSet:
    """The inverse of `describe_space`, for a space that has an extractor."""
    origin = space.extractor
    assert origin is not None
    if origin.weights_sha256 and space.weights is None:
        raise InputError(
            f"The model lacks the weights of {origin.network} (SHA-256 {origin.weights_sha256}). "
            "Pass them to `cinevox_science.extract_features`."
        )
    with TemporaryDirectory() as directory:
        path = Path(directory, "weights.safetensors")
        if space.weights is not None:
            load_tensor(space.weights).tofile(path)
        features = extract_features(
            videos,
            origin.network,
            transcripts=transcripts,
            weights=path if path.exists() else None,
            frame_size=origin.frame_size,
            sampling=origin.sampling,
            layers=list(space.unit_counts),
            pooling=origin.pooling,
            precision=origin.precision,
            decoding_version=origin.decoding_version,
            progress=progress,
        )
    if features.origin != str(origin):
        raise InputError(f"The extractor here is {features.origin}; the model's was {origin}.")
    return features


def describe_provenance(spaces: Spaces, recordings: Sequence[Recording]) -> ProvenanceRecord:
    """A package that runs from its source directory has no version."""
    names = ("cinevox", "numpy", "scipy", "torch")
    versions = {name: package.version for name in names for package in distributions(name=name)}
    sources = [space.source for space in spaces.values() if space.source]
    precisions = {name for source in sources for name in source.extractor.provenance.precisions}
    runs = {recording.run.name: recording.run for recording in recordings}.values()
    return ProvenanceRecord(
        versions=versions | {"python": platform.python_version()},
        device=get_device_name(),
        precision=", ".join(sorted(precisions)) or None,
        runs_with_confounds=sum(run.confounds is not None for run in runs),
        fold_count=FOLD_COUNT,
        gap_seconds=GAP_SECONDS,
        peak_significance_level=SIGNIFICANCE_LEVEL,
    )
