"""`EncodingModel`: the server's fit, prediction and evaluation, in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.basis import Reduction, reduce_features
from cinevox_science.analyses.design import Design, build_run_design, build_training_design
from cinevox_science.analyses.evaluation import Evaluation, evaluate_model
from cinevox_science.analyses.model import (
    FittedModel,
    fit_model,
    list_hrf_candidates,
)
from cinevox_science.analyses.pooling import RidgeMethod, check_pool
from cinevox_science.analyses.prediction import Prediction, predict_responses
from cinevox_science.analyses.result import Groups
from cinevox_science.analyses.validation import check_training_recordings
from cinevox_science.encoding.hemodynamics import Hemodynamics
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.media_inputs import Stimuli, Transcripts
from cinevox_science.geometry.regions import Atlas
from cinevox_science.library.inputs import FilePath
from cinevox_science.library.legacy_format import load_legacy_fields
from cinevox_science.library.serialization import build_record, restore_state
from cinevox_science.library.state import (
    ModelState,
    describe_provenance,
    describe_space,
    extract_space,
)
from cinevox_science.library.videos import Spaces, VideoIndex, bind_videos, check_video
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.sharing.card import format_model_card
from cinevox_science.sharing.model_file import FORMAT_KEY, read_model_file, write_model_file
from cinevox_science.sharing.records import ModelRecord, OptionsRecord
from cinevox_science.sharing.redaction import hash_video_name
from cinevox_science.sharing.tensor_file import read_metadata
from cinevox_science.statistics.evaluation import NullMethod
from cinevox_science.timing.recordings import (
    Recording,
    RecordingInfo,
    list_training_rows,
    list_videos,
)

if TYPE_CHECKING:
    from cinevox_science.library.feature_inputs import FeatureInput

type Features = FeatureSet | Spaces
type Recordings = Recording | Sequence[Recording]


@dataclass(kw_only=True, eq=False)
class EncodingModel:
    """A ridge model for every voxel, on the PCA components of one or more feature spaces.

    Wherever a method takes `features`, that is a `FeatureSet` or a mapping {label: FeatureSet}.

    Args:
        hemodynamics: "fitted" selects the HRF's peak by cross-validation, "canonical" fixes it at
            5 s, "delays" uses delayed copies of the features, and "none" takes them as convolved.
        hrf_peak: With "fitted": the peak in seconds, in place of a search.
        delays: With "delays": the delays in seconds; 3, 4, 5 and 6 by default.
        detrend: Whether to remove each run's polynomial drift.
        variance: The fraction of the variance that each PCA stage retains.
        scaling: "layer" scales each layer to a total variance of 1; "none" does not.
        per_layer: Fit each layer alone, and give each voxel its best.
        smoothing: Give each voxel its best of several temporal smoothings of the features. This is
            the control for a recurrent network.
        ridge: "banded" gives each space its own penalty, and averages over penalties; "plain" is
            the paper's, with one selected penalty per voxel.
    """

    hemodynamics: Literal["fitted", "canonical", "delays", "none"] = "fitted"
    hrf_peak: float | None = None
    delays: Sequence[float] | None = None
    detrend: bool = True
    variance: float = 0.9
    scaling: Literal["layer", "none"] = "layer"
    per_layer: bool = False
    smoothing: bool = False
    ridge: RidgeMethod = "banded"
    _state: ModelState | None = field(default=None, repr=False)

    @property
    def state(self) -> ModelState:
        if self._state is None:
            raise InputError("The model is not fitted; call `fit` first.")
        return self._state

    @property
    def fitted(self) -> FittedModel:
        """The fit's arrays (`cv_r`, `alpha`, `weights`), `hrf_peak` and `notes`."""
        return self.state.fitted

    def fit(
        self,
        features: Features,
        recordings: Recordings,
        *,
        alignment: Alignment | None = None,
        pool: Recordings = (),
        progress: Progress = ignore_progress,
    ) -> Self:
        """Fit one subject's `recordings`, or with `alignment` several subjects' mean.

        `pool` lists other subjects' recordings to borrow strength from, on the same grid or in
        `alignment`. Their videos count as training video.
        """
        candidates, index, spaces = self.list_candidates(), VideoIndex(), to_spaces(features)
        records = {label: describe_space(space) for label, space in spaces.items()}
        recordings = to_list(recordings)
        spaces, bound, alignment = bind_videos(
            index, spaces, recordings + to_list(pool), alignment, is_training=True
        )
        training, pool = bound[: len(recordings)], bound[len(recordings) :]
        check_training_recordings(training, aligned := alignment.training if alignment else ())
        check_pool(training, pool, aligned)
        parts = {
            "/".join(filter(None, (label, layer))): (label, layer)
            for label, space in spaces.items()
            for layer in (space.unit_counts if self.per_layer else [None])
        }
        fitted = fit_model(
            {
                n: self.reduce_space(spaces[label], bound, layer)
                for n, (label, layer) in parts.items()
            },
            training,
            candidates,
            combination="best" if self.per_layer else "joint",
            detrend=self.detrend,
            smoothing=self.smoothing,
            ridge=self.ridge,
            pool=pool,
            space_labels=[label for label, _ in parts.values()],
            alignment=alignment,
            progress=progress,
        )
        labels = {name: label for name, (label, _) in parts.items()}
        has_atlas = bool(alignment and alignment.base_inputs and alignment.base_inputs[2])
        provenance = describe_provenance(spaces, training)
        self._state = ModelState(fitted, index, records, labels, provenance, has_atlas)
        return self

    def predict(
        self,
        features: Features,
        video: str | None = None,
        *,
        tr: float | None = None,
        subject: str | None = None,
        alignment: Alignment | None = None,
    ) -> Prediction:
        """Predict (volume_count, voxel_count), every `tr` seconds from the onset of `video`.

        `video` is optional if `features` has only one, and `tr` is the training runs' by default.
        A common-space model predicts the voxels of `subject`, who may be in a later `alignment`.
        """
        spaces = self.check_spaces(features)
        first, tr = next(iter(spaces.values())), self.fitted.tr if tr is None else tr
        if video is None and len(first.values) > 1:
            raise InputError(
                f"`video` is required, since `features` has {list(first.values)[:10]}."
            )
        if tr is None or not tr > 0:
            raise InputError(f"`tr` is {tr}; give a positive one, as the training runs' differ.")
        check_video(spaces, video := video or next(iter(first.values)))
        return predict_responses(
            self.fitted,
            self._index_by_reduction(spaces),
            video,
            duration=first.durations[video],
            tr=tr,
            subject=subject,
            alignment=alignment,
        )

    def evaluate(
        self,
        features: Features,
        recordings: Recordings,
        *,
        atlas: Atlas | None = None,
        groups: Groups = None,
        alignment: Alignment | None = None,
        null_method: NullMethod = "phase",
        unique_variance: bool = False,
        progress: Progress = ignore_progress,
    ) -> Evaluation:
        """Score one subject's `recordings`. Responses to training video are excluded, and a run
        that consists of 10% or more of it is rejected.

        `atlas` adds a region table, and `groups` names unions of its regions. `null_method` is
        "phase" for phase randomization, or "block" for the paper's liberal block permutation.
        `unique_variance` adds `r2_unique` and `r2_shared`, by one more fit for each space.
        """
        spaces, test, alignment = self.bind_test(features, recordings, alignment)
        return evaluate_model(
            self.fitted,
            spaces,
            test,
            atlas=atlas,
            groups=groups,
            null_method=null_method,
            unique_variance=unique_variance,
            alignment=alignment,
            progress=progress,
        )

    def build_design(
        self,
        features: Features | None = None,
        recording: Recording | None = None,
        *,
        alignment: Alignment | None = None,
    ) -> Design:
        """Return the design matrix, preprocessed responses and penalties of `recording`, or
        without arguments those of the fit."""
        if features is None and recording is None:
            return build_training_design(self.fitted)
        if features is None or recording is None:
            raise InputError(f"Give `features` with `recording`; got {features} and {recording}.")
        spaces, (bound,), alignment = self.bind_test(features, recording, alignment)
        return build_run_design(self.fitted, spaces, bound, alignment)

    def extract_features(
        self,
        videos: Stimuli,
        *,
        transcripts: Transcripts | None = None,
        progress: Progress = ignore_progress,
    ) -> dict[str, FeatureSet]:
        """Extract, by label, each space that the model computes from files, with the options and
        the weights of the fit. Add any user-supplied spaces to the result; see `load_features`."""
        origins = {label: s.extractor for label, s in self.state.spaces.items() if s.extractor}
        if not origins:
            raise InputError("All of the model's features are user-supplied; use `load_features`.")
        features = {}
        for index, label in enumerate(origins):
            step = scale_progress(progress, index / len(origins), (index + 1) / len(origins))
            features[label] = extract_space(self.state.spaces[label], videos, transcripts, step)
        return features

    def load_features(
        self,
        files: Mapping[str, "FeatureInput"],
        durations: Mapping[str, float],
        rate: float | Mapping[str, float] | None = None,
        *,
        label: str = "",
        **options: Any,
    ) -> FeatureSet:
        """As `cinevox_science.load_features`, with the columns and the time grid of the model's
        space `label`. A single space has an empty label."""
        from cinevox_science.library.feature_inputs import load_features

        spaces = {name: s for name, s in self.state.spaces.items() if not s.extractor}
        if label not in spaces:
            raise InputError(f"`label` is {label!r}; the user-supplied spaces are {list(spaces)}.")
        # `like` is read only for its `layout`.
        return load_features(
            files, durations, rate, like=cast(FeatureSet, spaces[label]), **options
        )

    @property
    def card(self) -> str:
        """The model card, in Markdown."""
        return format_model_card(self._build_record())

    def save(self, path: FilePath, *, title: str = "", description: str = "") -> None:
        """Write one safetensors file, which a server imports too. It has the timing of the
        recordings, but no responses. `title` and `description` head the model card."""
        record = self._build_record()
        texts: dict[str, Any] = {"title": title, "description": description}
        provenance = replace(record.provenance, **{k: text for k, text in texts.items() if text})
        write_model_file(replace(record, provenance=provenance), Path(path))

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read the output of `save` or of a server's export. The held-out checks still apply."""
        if read_metadata(path := Path(path)).get(FORMAT_KEY) == "1":
            return cls(**load_legacy_fields(path))
        record = read_model_file(path)
        return cls(**vars(record.options), _state=restore_state(record))

    def _build_record(self) -> ModelRecord:
        options = {f.name: getattr(self, f.name) for f in fields(OptionsRecord)}
        options |= {
            "delays": [*map(float, self.fitted.hemodynamics.delays)] or None,
            "hrf_peak": self.hrf_peak and float(self.hrf_peak),
            "variance": float(self.variance),
        }
        return build_record(OptionsRecord(**options), self.state)

    def reduce_space(
        self, space: FeatureSet, training: Sequence[RecordingInfo], layer: str | None = None
    ) -> Reduction:
        rows = list_training_rows(training, space.rate)
        return reduce_features(
            space, rows, variance=self.variance, scaling=self.scaling, layer=layer
        )

    def bind_test(
        self, features: Features, recordings: Recordings, alignment: Alignment | None
    ) -> tuple[Spaces, list[Recording], Alignment | None]:
        """Return the features by reduction, and the other arguments with the model's video keys."""
        index, spaces = self.state.videos.copy(), self.check_spaces(features)
        # A model file has only the hash of a name that is a path.
        for name in list_videos(to_list(recordings)):
            if key := index.keys_by_digest.get(hash_video_name(name)):
                index.keys_by_name[name] = key
        spaces, test, alignment = bind_videos(index, spaces, to_list(recordings), alignment)
        return self._index_by_reduction(spaces), test, alignment

    def _index_by_reduction(self, spaces: Spaces) -> Spaces:
        return {name: spaces[label] for name, label in self.state.labels.items()}

    def check_spaces(self, features: Features) -> Spaces:
        if (signatures := describe_spaces(spaces := to_spaces(features))) != self.state.signatures:
            raise InputError(
                f"`features` is {signatures}; the model was fitted on {self.state.signatures}."
            )
        return spaces

    def list_candidates(self) -> list[Hemodynamics]:
        is_valid = {
            "hemodynamics": self.hemodynamics in ("fitted", "canonical", "delays", "none"),
            "hrf_peak": self.hrf_peak is None
            or (self.hemodynamics == "fitted" and 1 <= self.hrf_peak <= 10),
            "delays": self.delays is None
            or (self.hemodynamics == "delays" and all(0 <= d <= 30 for d in self.delays)),
            "variance": 0 < self.variance <= 1,
            "scaling": self.scaling in ("layer", "none"),
        }
        if invalid_names := [name for name in is_valid if not is_valid[name]]:
            raise InputError(
                f"`{invalid_names[0]}` is invalid in {self!r}. `hrf_peak` is 1 to 10 s and "
                "requires "
                "hemodynamics='fitted'; `delays` are 0 to 30 s and require hemodynamics='delays'; "
                "`variance` is in (0, 1]; `scaling` is 'layer' or 'none'."
            )
        delays = sorted(set(() if self.delays is None else self.delays)) or [3.0, 4.0, 5.0, 6.0]
        return list_hrf_candidates(
            self.hemodynamics, self.hrf_peak, delays if self.hemodynamics == "delays" else None
        )


def to_spaces(features: Features) -> Spaces:
    spaces = features if isinstance(features, Mapping) else {"": features}
    if not spaces or not all(isinstance(space, FeatureSet) for space in spaces.values()):
        types = [type(space).__name__ for space in spaces.values()]
        raise InputError(f"`features` must be a FeatureSet or a mapping of them; got {types}.")
    return {"": next(iter(spaces.values()))} if len(spaces) == 1 else dict(sorted(spaces.items()))


def describe_spaces(spaces: Spaces) -> dict[str, str]:
    return {label: describe_space(space).signature for label, space in spaces.items()}


def to_list(recordings: Recordings) -> list[Recording]:
    return [recordings] if isinstance(recordings, Recording) else list(recordings)
