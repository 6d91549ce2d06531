"""The runs, clips and atlases of a data set."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cinevox.errors import Refused, convert_read_errors


@dataclass(frozen=True, eq=False)
class GeneratedFile:
    """A file that `write` generates on demand, with deterministic content."""

    name: str
    write: Callable[[Path], object]


@dataclass(frozen=True, eq=False)
class Stimulus:
    """A film that has no video file. The fields are keywords of `Client.create_stimulus`."""

    name: str
    duration: float
    shared_clips: list[dict[str, Any]] = field(default_factory=list)


Source = Path | GeneratedFile | Stimulus


@dataclass(frozen=True, eq=False)
class Features:
    """`fields` are keywords of `Client.upload_features`."""

    video: Source
    name: str
    file: Path
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Transcript:
    """The fields are keywords of `Client.upload_transcript`."""

    video: Source
    file: Path
    offset: float | None = None


@dataclass(frozen=True)
class Event:
    """Times are in seconds. `start` is None if the data set has no offset into the video."""

    video: Source
    onset: float = 0.0
    start: float | None = None
    duration: float | None = None


@dataclass(frozen=True, eq=False)
class Run:
    """`fields` are keywords of `Client.upload_recording`. A study evaluates on the runs with
    `is_test`, and uses each run from `start` to `stop`, in seconds."""

    subject: str
    file: Source
    events: list[Event]
    fields: dict[str, Any] = field(default_factory=dict)
    is_test: bool = False
    start: float = 0.0
    stop: float | None = None

    def serialize_events(self, get_video_name: Callable[[Source], str]) -> list[dict[str, Any]]:
        """Return the events as JSON objects.

        A video that occurs once starts at 0 by default. Otherwise a missing `start` is omitted:
        the server, which has the video's duration, distinguishes repetitions from parts.
        """
        video_counts = Counter(event.video for event in self.events)
        serialized_events = []
        for event in self.events:
            fields = {**vars(event), "video": get_video_name(event.video)}
            if event.start is None:
                fields["start"] = 0.0
                if video_counts[event.video] > 1:
                    del fields["start"]
            serialized_events.append(fields)
        return serialized_events


@dataclass(frozen=True)
class Clip:
    video: Path
    label: str
    split: str


@dataclass(frozen=True)
class Atlas:
    file: Source
    right: Path | None = None
    names: Any = None


@dataclass
class Dataset:
    """`atlases` is keyed by subject."""

    runs: list[Run] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)
    atlases: dict[str, Atlas] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    features: list[Features] = field(default_factory=list)
    transcripts: list[Transcript] = field(default_factory=list)
    excluded_subjects: list[str] = field(default_factory=list)

    @property
    def has_test_runs(self) -> bool:
        return any(run.is_test and run.events for run in self.runs)

    @property
    def subjects(self) -> list[str]:
        return list(dict.fromkeys(run.subject for run in self.runs))

    @property
    def videos(self) -> list[Source]:
        run_videos = (event.video for run in self.runs for event in run.events)
        return list(dict.fromkeys([*run_videos, *(clip.video for clip in self.clips)]))

    def select_subjects(self, subjects: Collection[str]) -> None:
        """Remove the other subjects' runs and atlases, and the inputs of unused videos."""
        self.excluded_subjects += [subject for subject in self.subjects if subject not in subjects]
        self.runs = [run for run in self.runs if run.subject in subjects]
        self.atlases = {s: atlas for s, atlas in self.atlases.items() if s in subjects}
        videos = set(self.videos)
        self.features = [features for features in self.features if features.video in videos]
        self.transcripts = [entry for entry in self.transcripts if entry.video in videos]

    def check_files(self) -> None:
        """Raise `Refused` if a file is missing, so that an import fails before its first upload."""
        values = [value for run in self.runs for value in (run.file, *run.fields.values())]
        values += [value for atlas in self.atlases.values() for value in vars(atlas).values()]
        values += [features.file for features in self.features]
        values += [transcript.file for transcript in self.transcripts]
        paths = dict.fromkeys(path for path in (*self.videos, *values) if isinstance(path, Path))
        if missing_paths := [path for path in paths if not path.is_file()]:
            suffix = f", and {len(missing_paths) - 5} more" if len(missing_paths) > 5 else ""
            raise Refused(f"There is no file {', nor '.join(map(str, missing_paths[:5]))}{suffix}.")

    def build_manifest(self) -> dict[str, Any]:
        """Return the runs with their input files, the clips and the atlases, as JSON."""
        return {
            "runs": [
                {
                    "subject": run.subject,
                    "file": run.file.name,
                    "test": run.is_test,
                    "events": run.serialize_events(lambda video: video.name),
                    **{key: getattr(value, "name", value) for key, value in run.fields.items()},
                }
                for run in self.runs
            ],
            "clips": [{**vars(clip), "video": clip.video.name} for clip in self.clips],
            "atlases": {subject: atlas.file.name for subject, atlas in self.atlases.items()},
            "notes": self.notes,
        }


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with convert_read_errors(path):
            return path.read_text("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def glob_visible(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted matches without hidden files, such as macOS's `._*` metadata files."""
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))
