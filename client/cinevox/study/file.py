"""The study file's schema. Relative paths resolve against the file's directory."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cinevox.connection import Json
from cinevox.datasets.dataset import (
    Atlas,
    Dataset,
    Event,
    Features,
    Run,
    Source,
    Stimulus,
    Transcript,
    read_text,
)
from cinevox.datasets.filters import Patterns, select_labels
from cinevox.datasets.layouts import read_dataset
from cinevox.errors import Refused
from cinevox.study import templates
from cinevox.study.experiments import ExperimentSection
from cinevox_services.schemas.analyses.alignment import AlignRequest
from cinevox_services.schemas.analyses.decoding import DecodeRequest
from cinevox_services.schemas.analyses.evaluation import EvaluateRequest
from cinevox_services.schemas.analyses.maps import MapsRequest
from cinevox_services.schemas.analyses.model import ModelRequest
from cinevox_services.schemas.analyses.tuning import TuningRequest
from cinevox_services.schemas.base import Name, RepetitionTime, RequestModel
from cinevox_services.schemas.options import Precision
from cinevox_services.schemas.uploads import (
    EventFields,
    FeatureFields,
    FeatureName,
    RecordingFields,
    StimulusFields,
    TranscriptFields,
)


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {})["study_directory"], path.expanduser())


StudyPath = Annotated[Path, AfterValidator(_resolve_path)]


def _build_validator(request_type: type[RequestModel], **placeholders: Any) -> AfterValidator:
    """Validate a request's options early, with `placeholders` for fields that the study sets."""

    def validate_options(options: Json) -> Json:
        if reserved_keys := options.keys() & placeholders.keys():
            raise ValueError(f"`{min(reserved_keys)}` is reserved: the study sets it")
        try:
            # A model's `pool = true` stands for the other subjects' recordings.
            is_flag = request_type is ModelRequest and isinstance(options.get("pool"), bool)
            fields = {key: options[key] for key in options if not (is_flag and key == "pool")}
            request_type(**placeholders, **fields)
        except ValidationError as error:
            raise ValueError(_format_validation_error(error)) from None
        return options

    return AfterValidator(validate_options)


class DataSection(RequestModel):
    """`test_patterns` match the file names, or the path suffixes, of the test videos."""

    layout: Literal["bids", "purdue", "vim2"]
    directory: StudyPath = Field(alias="folder")
    subjects: list[str] | None = None
    test_patterns: list[str] = Field(default=[], alias="test")
    space: str | None = None
    subject: str | list[str] | None = None
    session: str | list[str] | None = None
    task: str | list[str] | None = None
    tr: RepetitionTime | None = None
    raw: StudyPath | None = None
    confounds: bool | None = None
    mask: StudyPath | None = None
    onset: float | None = None

    def read_dataset(self) -> Dataset:
        if self.subject and self.subjects:
            raise Refused("[data] has both `subject` and `subjects`. Specify only one.")
        options = self.model_dump(exclude={"subject", "subjects", "test_patterns"}, by_alias=False)
        dataset = read_dataset(**options, subject=self.subject or self.subjects)
        test_videos: set[Source] = set()
        for pattern in self.test_patterns:
            matches = {video for video in dataset.videos if _matches_pattern(video, pattern)}
            if not matches:
                dataset.notes.insert(0, f"The `test` pattern {pattern!r} matches no video.")
            test_videos |= matches
        for index, run in enumerate(dataset.runs if self.test_patterns else []):
            is_test = any(event.video in test_videos for event in run.events)
            dataset.runs[index] = replace(run, is_test=is_test)
        return dataset


class StimulusSection(StimulusFields):
    """A film with its uploaded `features` and its `transcript`. It has a `duration`, or else its
    `video` is a path."""

    video: StudyPath | None = None
    duration: float | None = Field(default=None, gt=0)  # type: ignore[assignment]
    features: dict[FeatureName, FeatureFields[StudyPath]] = Field(default={})
    transcript: TranscriptFields[StudyPath] | None = None

    @field_validator("transcript", mode="before")
    @classmethod
    def _expand_transcript_path(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if bool(self.video) == bool(self.duration) or (self.video and self.shared_clips):
            raise ValueError("expected either `duration` and any `shared_clips`, or `video`")
        return self

    def to_source(self, name: str) -> Source:
        clips = [clip.model_dump() for clip in self.shared_clips]
        return self.video or Stimulus(name, self.duration or 0.0, clips)


class RunSection(RecordingFields[StudyPath, StudyPath, StudyPath, list[EventFields[StudyPath]]]):
    """A recording, of which the study uses the seconds from `start` to `stop`. A `video` is a path
    or a key of [stimuli]. A run with neither `video` nor `events` is for [align]."""

    is_test: bool = Field(default=False, alias="test")
    start: float = 0.0
    stop: float | None = None

    @model_validator(mode="after")
    def _require_stimulus(self) -> Self:
        if (self.video and self.events) or (self.onset and not self.video):
            raise ValueError("expected either `video` and `onset`, or `events`")
        return self

    def to_run(self, stimuli: Mapping[Path, Source]) -> Run:
        """The keys of `stimuli` are their names, resolved as paths."""
        fields = self.model_dump(exclude_unset=True, by_alias=False)
        stimulus = {name: fields.pop(name) for name in ("video", "onset") if name in fields}
        events = [
            Event(**event) for event in fields.pop("events", None) or [stimulus] * bool(self.video)
        ]
        events = [replace(e, video=stimuli.get(cast(Path, e.video), e.video)) for e in events]
        names = fields.keys() & {"subject", "file", "is_test", "start", "stop"}
        return Run(events=events, **{name: fields.pop(name) for name in names}, fields=fields)


class AtlasSection(RequestModel):
    """Without `file`, `groups` applies to the data set's atlases."""

    file: StudyPath | None = None
    right: StudyPath | None = None
    names: list[str] | dict[int, str] | StudyPath | None = None
    groups: dict[str, list[str]] | None = None

    def to_atlas(self, subject: str) -> Atlas:
        """Paths may contain `{subject}`."""

        def fill_path(value: Any) -> Any:
            if not (isinstance(value, Path) and templates.has_placeholder(value)):
                return value
            return Path(templates.fill_template(str(value), {"subject": subject}, Path()))

        return Atlas(*map(fill_path, (self.file, self.right, self.names)))


class NetworkSection(RequestModel):
    """A network to import from `weights`, to train on `clips`, or both."""

    architecture: Literal["process-memory", "c3d"] = "process-memory"
    weights: StudyPath | None = None
    channels: str | None = None
    mean: list[float] | None = None
    clips: StudyPath | None = None
    frame_size: int | None = None
    epochs: int | None = None
    seed: int | None = None
    precision: Precision | None = None
    gate_inputs: Literal["scaled", "raw"] | None = None

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if not (self.weights or self.clips):
            raise ValueError("expected `weights` or `clips`")
        if self.weights and not self.weights.is_file():
            raise ValueError(f"`weights` is {self.weights}, which is not a file")
        return self


_FIT_VALIDATOR = _build_validator(ModelRequest, recordings=["?"], alignment=None)
_EVALUATE_VALIDATOR = _build_validator(
    EvaluateRequest, model="?", recordings=["?"], atlas=None, groups=None, alignment=None
)
_MAPS_VALIDATOR = _build_validator(
    MapsRequest, evaluation="?", atlas=None, groups=None, comparison=None
)
_TUNING_VALIDATOR = _build_validator(
    TuningRequest,
    model="?",
    **dict.fromkeys(("evaluation", "subject", "alignment", "atlas", "groups", "videos")),
)
_ALIGN_VALIDATOR = _build_validator(AlignRequest, subjects={"?": ["?"]}, test=None, atlas=None)
_DECODE_VALIDATOR = _build_validator(DecodeRequest, model="?", recordings=["?"], evaluation=None)


class CrossValidationSection(RequestModel):
    max_folds: int | None = Field(default=None, ge=2)


def _validate_cross_validation(options: Json) -> Json:
    return CrossValidationSection(**options).model_dump(exclude_none=True)


class Study(RequestModel):
    title: str
    description: str | None = None
    data: DataSection | None = None
    stimuli: dict[Name, StimulusSection] = Field(default={})
    runs: list[RunSection] = Field(default=[])
    atlas: AtlasSection = AtlasSection()
    networks: dict[str, NetworkSection] = Field(default={})
    models: dict[str, Annotated[Json, _FIT_VALIDATOR]]
    experiments: dict[Name, ExperimentSection] = Field(default={})
    evaluate: Annotated[Json, _EVALUATE_VALIDATOR] = Field(default={})
    cross_validate: Annotated[Json, AfterValidator(_validate_cross_validation)] = Field(default={})
    maps: Annotated[Json, _MAPS_VALIDATOR] = Field(default={})
    align: Annotated[Json, _ALIGN_VALIDATOR] | None = None
    tuning: Annotated[Json, _TUNING_VALIDATOR] | None = None
    decode: Annotated[Json, _DECODE_VALIDATOR] | None = None

    _directory: Path = Path()
    _template_notes: Sequence[str] = ()

    @model_validator(mode="after")
    def _store_directory(self, info: ValidationInfo) -> Self:
        self._directory = _resolve_path(Path(), info)
        self._template_notes = (info.context or {}).get("template_notes", ())
        return self

    def read_dataset(self, subject_patterns: Patterns = None) -> Dataset:
        """Combine [data], [stimuli], [[runs]] and [atlas], and check that their files exist.

        `subject_patterns` select subjects, unless each one's results depend on all the others.
        """
        dataset = self.data.read_dataset() if self.data else Dataset()
        dataset.notes += self._template_notes
        sources = {self._directory / name: s.to_source(name) for name, s in self.stimuli.items()}
        dataset.runs += [section.to_run(sources) for section in self.runs]
        shown_videos = set(dataset.videos)
        for (name, stimulus), source in zip(self.stimuli.items(), sources.values(), strict=True):
            if source not in shown_videos:
                raise Refused(f"No run shows the stimulus {name!r}. Name it in a run's `video`.")
            dataset.features += [
                Features(source, label, fields.file, fields.model_dump(exclude={"file"}))
                for label, fields in stimulus.features.items()
            ]
            if stimulus.transcript:
                dataset.transcripts.append(Transcript(source, **dict(stimulus.transcript)))
        if not (subjects := dataset.subjects):
            raise Refused("The study has no runs. Add [[runs]] or a [data] section.")
        self._check_models(dataset)
        # A study with no test run is cross-validated.
        for subject in subjects if dataset.has_test_runs else ():
            test_flags = {r.is_test for r in dataset.runs if r.subject == subject and r.events}
            if len(test_flags) == 1:
                split = "training" if True in test_flags else "test"
                raise Refused(f"{subject!r} has no {split} run. Mark the test runs with `test`.")
        if self.atlas.file:
            dataset.atlases = {subject: self.atlas.to_atlas(subject) for subject in subjects}
        if self.align is None and not any(model.get("pool") for model in self.models.values()):
            dataset.select_subjects(select_labels(subjects, subject_patterns, "--subject", "sub-"))
        dataset.check_files()
        return dataset

    def _check_models(self, dataset: Dataset) -> None:
        """Runs that show no stimulus can only be aligned."""
        if self.align is None and (run := next((r for r in dataset.runs if not r.events), None)):
            raise Refused(
                f"The run {run.file.name} has no `video` or `events`, and there is no [align]."
            )
        if bool(self.models) != any(run.events for run in dataset.runs):
            raise Refused(
                "Expected both [models.NAME] and runs with `video` or `events`, or neither."
            )
        for name, section in self.experiments.items():
            if not self.models or not set(section.models or ()) <= self.models.keys():
                raise Refused(
                    f"[experiments.{name}] has models={section.models}; "
                    f"the study's models are {list(self.models)}."
                )


def read_study(path: Path) -> Study:
    runs: list[tuple[int, Json]] = []
    try:
        fields: Json = {"title": path.stem, **tomllib.loads(read_text(path))}
        run_defaults, model_defaults = fields.pop("every_run", {}), fields.pop("every_model", {})
        blocks = [run_defaults | block for block in fields.get("runs", [])]
        runs, notes = templates.expand_runs(blocks, path.parent)
        fields["runs"] = [run for _, run in runs]
        has_stimuli = "data" in fields or any(run.keys() & {"video", "events"} for _, run in runs)
        models = fields.get("models", {"cnn": {"network": "vgg16"}} if has_stimuli else {})
        fields["models"] = {name: model_defaults | options for name, options in models.items()}
        context = {"study_directory": path.parent, "template_notes": notes}
        return Study.model_validate(fields, context=context, by_alias=True, by_name=False)
    except ValidationError as error:
        message = _format_validation_error(error, [block_index for block_index, _ in runs])
        raise Refused(f"{path}: {message}.") from None
    except tomllib.TOMLDecodeError as error:
        raise Refused(f"{path} is not valid TOML: {error}.") from None
    except TypeError, AttributeError:
        raise Refused(f"{path}: expected the tables [[runs]] and [models.NAME].") from None


def _matches_pattern(video: Source, pattern: str) -> bool:
    """Match from the right, so that `a.mp4` and `test/*.mp4` both match `stimuli/test/a.mp4`."""
    path = video if isinstance(video, Path) else Path(video.name)
    return path.full_match(f"**/{pattern}", case_sensitive=True)


def _format_validation_error(error: ValidationError, block_indices: Sequence[int] = ()) -> str:
    """`block_indices` has the index in the file of the [[runs]] block of each run."""
    messages = []
    for detail in error.errors():
        location = list(detail["loc"])
        if block_indices and location[:1] == ["runs"] and len(location) > 1:
            location[1] = block_indices[int(location[1])]
        key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in location)
        message = "unknown key" if detail["type"] == "extra_forbidden" else detail["msg"]
        messages.append(f"{key}: " * bool(key) + message.removeprefix("Value error, "))
    return "; ".join([*dict.fromkeys(messages)][:5])
