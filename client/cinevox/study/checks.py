"""The checks of a dry run: the server's readers and validators, applied to the local files."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from cinevox.connection import Json
from cinevox.datasets.dataset import Dataset, GeneratedFile, Run, Source, Stimulus, read_text
from cinevox.errors import Refused
from cinevox.stimuli import list_files
from cinevox.study.experiments import ExperimentSection
from cinevox.study.file import Study
from cinevox_science.analyses.experiment_design import resolve_design, resolve_image_duration
from cinevox_science.analyses.validation import check_atlas_space, check_test_recordings
from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.files import FeatureFileOptions, read_feature_file
from cinevox_science.features.spec import VGG16
from cinevox_science.formats.atlas import read_atlas
from cinevox_science.formats.events import StimulusEventRow
from cinevox_science.formats.media import probe_media_files, probe_timed_media
from cinevox_science.formats.recording import ReadOptions
from cinevox_science.formats.sidecar import Sidecar, read_sidecar
from cinevox_science.formats.transcripts import read_transcript
from cinevox_science.geometry.regions import resolve_groups
from cinevox_science.timing.events import resolve_event_rows
from cinevox_science.timing.holdout import check_held_out
from cinevox_science.timing.reading import read_run_file
from cinevox_science.timing.recordings import RecordingInfo, check_recordings, list_runs
from cinevox_science.timing.shared_clips import resolve_shared_clips
from cinevox_services.schemas.analyses.model import ModelRequest
from cinevox_services.schemas.enums import UPLOADED_PREFIX

_MAX_LISTED_ERRORS = 20


def check_study(study: Study, dataset: Dataset, clip_datasets: list[Dataset]) -> list[str]:
    """Read every input. Return notes, or raise `Refused` with the errors of all inputs."""
    checker = _StudyChecker(study, dataset)
    checker.check_inputs([video for clips in clip_datasets for video in clips.videos])
    if errors := list(dict.fromkeys(checker.errors)):
        remaining_count = len(errors) - _MAX_LISTED_ERRORS
        suffix = [f"There are {remaining_count} more errors."] if remaining_count > 0 else []
        raise Refused("\n".join([*errors[:_MAX_LISTED_ERRORS], *suffix]))
    return checker.notes


class _StudyChecker:
    def __init__(self, study: Study, dataset: Dataset) -> None:
        self._study, self._dataset = study, dataset
        self._durations: dict[Source, float] = {}
        # Videos in different directories may have the same file name.
        self._video_ids = {
            video: str(video.resolve()) if isinstance(video, Path) else video.name
            for video in dataset.videos
        }
        self.errors: list[str] = []
        self.notes: list[str] = []

    def check_inputs(self, clips: list[Source]) -> None:
        dataset = self._dataset
        for name, options in self._study.models.items():
            with self._collect_error(f"models.{name}"):
                self._check_model(name, options)
        for video in dict.fromkeys([*dataset.videos, *clips]):
            with self._collect_error(_format_source(video)):
                self._durations[video] = _measure_duration(video)
        for features in dataset.features:
            if duration := self._durations.get(features.video):
                with self._collect_error(features.file), TemporaryDirectory() as directory:
                    fields: Json = {
                        "filename": features.file.name,
                        "temporary_directory": Path(directory),
                    }
                    file_options = FeatureFileOptions(duration, **features.fields | fields)
                    self._add_notes(
                        features.file, read_feature_file(features.file, file_options).notes
                    )
        for transcript in dataset.transcripts:
            if duration := self._durations.get(transcript.video):
                with self._collect_error(transcript.file):
                    words = read_transcript(transcript.file, duration, transcript.offset)
                    self._add_notes(transcript.file, words.notes)
        recordings: dict[Run, RecordingInfo] = {}
        for run in dataset.runs:
            if all(event.video in self._durations for event in run.events):
                with self._collect_error(_format_source(run.file)):
                    recordings[run] = self._read_run(run)
        for subject in dataset.subjects:
            with self._collect_error(f"Subject {subject}"):
                self._check_subject(subject, recordings)
        for label, section in self._study.experiments.items():
            with self._collect_error(f"experiments.{label}"):
                _check_experiment(section)

    def _check_model(self, name: str, options: Json) -> None:
        """Only the specification of VGG16 is available without loading or downloading weights."""
        request = ModelRequest(**options | {"recordings": ["?"], "pool": None})
        for space in request.network_options.values():
            if space.network in self._study.networks:
                continue
            if space.network == VGG16.name:
                VGG16.resolve_layers(space.layers)
                VGG16.resolve_frame_size(space.frame_size)
                VGG16.resolve_pooling(space.pooling)
            elif space.network.startswith(UPLOADED_PREFIX):
                label = space.network.removeprefix(UPLOADED_PREFIX)
                videos = {f.video for f in self._dataset.features if f.name == label}
                if missing := [video.name for video in self._dataset.videos if video not in videos]:
                    self.notes.append(
                        f"models.{name}: the study has no features {label!r} for {missing[0]}. "
                        "The run fails unless the server has them already."
                    )
            elif not (
                registry.is_registered(space.network) or space.network.startswith("network_")
            ):
                names = ", ".join([*self._study.networks, *registry.list_network_names()])
                raise InputError(f"`network` is {space.network!r}; expected one of {names}.")

    def _read_run(self, run: Run) -> RecordingInfo:
        fields, videos = run.fields, dict.fromkeys(event.video for event in run.events)
        rows = [
            StimulusEventRow(
                e["video"], e["onset"], e.get("start", 0.0), e["duration"], "start" in e
            )
            for e in run.serialize_events(self._video_ids.__getitem__)
        ]
        durations = {
            self._video_ids[video]: (video.name, self._durations[video]) for video in videos
        }
        events, notes = resolve_event_rows(rows, durations)
        sidecar, confounds = (_read_field(fields.get(key)) for key in ("sidecar", "confounds"))
        table = (confounds, fields.get("confound_columns")) if confounds else None
        with _open_files() as get_path:
            path, right = get_path(run.file), fields.get("right")
            options = ReadOptions(
                tr=fields.get("tr"),
                sidecar=read_sidecar(sidecar) if sidecar else Sidecar(),
                mask=get_path(fields["mask"]) if fields.get("mask") else None,
                right=right,
                variable=fields.get("variable"),
                time_axis=fields.get("time_axis"),
                filename=path.name,
                right_filename=right.name if right else "",
            )
            content = read_run_file(path, options, events, fields.get("skip", 0), table, len)
        name = _format_source(run.file)
        self._add_notes(name, [*notes, *content.notes])
        clips = {
            video.name: resolve_shared_clips(video.shared_clips, video.name, video.duration)
            for video in videos
            if isinstance(video, Stimulus)
        }
        timing = replace(
            content.run, name=name, source=f"{name} {content.variable}", shared_clips=clips
        )
        recording = RecordingInfo(timing, run.subject, content.space.to_description())
        return recording.select_span(run.start, run.stop)

    def _check_subject(self, subject: str, recordings: Mapping[Run, RecordingInfo]) -> None:
        runs = [run for run in recordings if run.subject == subject]
        if not runs:
            return
        training, test = (
            [recordings[run] for run in runs if run.events and run.is_test == is_test]
            for is_test in (False, True)
        )
        for part in filter(None, (training, test)):
            check_recordings(part)
        if training and test:
            check_test_recordings(test, training, [])
        if test and (shared_training := self._list_shared_training(recordings)):
            check_held_out(list_runs(shared_training), list_runs(test))
        if source := self._dataset.atlases.get(subject):
            with _open_files() as get_path:
                path, right_name = get_path(source.file), source.right.name if source.right else ""
                atlas = read_atlas(
                    path, source.right, _read_field(source.names), path.name, right_name
                )
            check_atlas_space(atlas.space.to_description(), [recordings[runs[0]].space_description])
            resolve_groups(atlas.regions, self._study.atlas.groups)

    def _list_shared_training(self, recordings: Mapping[Run, RecordingInfo]) -> list[RecordingInfo]:
        """A pool, an alignment or a common model contains every subject's training runs."""
        is_pooled = any(options.get("pool") is True for options in self._study.models.values())
        is_shared = is_pooled or self._study.align is not None
        return [recordings[r] for r in recordings if is_shared and r.events and not r.is_test]

    def _add_notes(self, source: object, notes: list[str]) -> None:
        self.notes += [f"{source}: {note}" for note in notes]

    @contextmanager
    def _collect_error(self, source: object) -> Iterator[None]:
        try:
            yield
        except (InputError, Refused, OSError) as error:
            self.errors.append(f"{source}: {error}")


def _check_experiment(section: ExperimentSection) -> None:
    def list_paths(sources: list[Path] | None) -> list[str]:
        return [str(path) for source in sources or () for path in list_files(source).values()]

    sets = {label: list_paths(sources) for label, sources in (section.sets or {}).items()}
    contrasts = section.model_dump(include={"contrasts"})["contrasts"]
    design = resolve_design(list_paths(section.stimuli), sets, contrasts)
    infos = probe_media_files((path, Path(path)) for path in design.stimuli)
    resolve_image_duration(section.duration, any(info.kind == "image" for info in infos))


def _measure_duration(video: Source) -> float:
    if isinstance(video, Stimulus):
        return video.duration
    with _open_files() as get_path:
        return probe_timed_media(get_path(video)).duration


@contextmanager
def _open_files() -> Iterator[Callable[[Source], Path]]:
    """Yield a function that returns a source's path, and writes a generated file temporarily."""
    with TemporaryDirectory() as directory:

        def get_path(source: Source) -> Path:
            if not isinstance(source, GeneratedFile):
                assert isinstance(source, Path), f"{source.name} has no file."
                return source
            source.write(path := Path(directory, source.name))
            return path

        yield get_path


def _read_field(value: object) -> str | None:
    """Return the text of an upload's field, which is a path, a JSON value or None."""
    if value is None:
        return None
    return read_text(value) if isinstance(value, Path) else json.dumps(value)


def _format_source(source: Source) -> str:
    return str(source) if isinstance(source, Path) else source.name
