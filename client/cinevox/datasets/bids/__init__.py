"""BIDS derivatives as fMRIPrep writes them, with the events and stimuli of the raw data set."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cinevox.datasets.bids.annex import NotFetchedError, require_content
from cinevox.datasets.bids.files import BidsFile, FileIndex, ScanKey, is_preprocessed, parse_file
from cinevox.datasets.bids.masks import VOLUME_EXTENSIONS, create_common_mask, find_mask
from cinevox.datasets.bids.roots import find_pipeline_root, find_raw_root, list_bold_paths
from cinevox.datasets.bids.selection import filter_runs, select_version
from cinevox.datasets.bids.tables import find_confounds, get_events
from cinevox.datasets.bids.timing import read_timing
from cinevox.datasets.dataset import Dataset, Run
from cinevox.datasets.filters import Patterns
from cinevox.errors import Refused

_MAX_NOTES_PER_TOPIC = 3


def read_directory(
    root: Path,
    space: str | None = None,
    subject: Patterns = None,
    session: Patterns = None,
    task: Patterns = None,
    tr: float | None = None,
    raw: Path | None = None,
    confounds: bool = True,
) -> Dataset:
    if raw and not raw.is_dir():
        raise Refused(f"`raw` is {raw}, which is not a directory.")
    # Symbolic links are not resolved, since `derivatives` often links to another disk.
    directory = Path(os.path.abspath(root))  # noqa: PTH100
    pipeline_root = find_pipeline_root(directory)
    raw_root = raw or find_raw_root(pipeline_root, directory)
    reader = _RunReader(pipeline_root, raw_root, tr, confounds)
    files = filter_runs(reader.list_files(), subject=subject, session=session, task=task)
    runs = reader.read_runs(files, select_version(files, space))
    return Dataset(runs, notes=reader.summarize_notes())


class _RunReader:
    """Pairs BOLD files with their other inputs, and records a note for each excluded run."""

    def __init__(self, pipeline: Path, raw: Path, tr: float | None, use_confounds: bool) -> None:
        self._pipeline, self._raw = FileIndex(pipeline), FileIndex(raw)
        self._tr, self._use_confounds = tr, use_confounds
        self._notes_by_topic: dict[str, list[str]] = defaultdict(list)

    def list_files(self) -> list[BidsFile]:
        files = []
        for path in list_bold_paths(self._pipeline.root):
            if file := parse_file(path):
                files.append(file)
            else:
                self._exclude_file("invalid name", path, "it is not a BIDS name")
        if not files:
            raise Refused(" ".join(self.summarize_notes()))
        return files

    def read_runs(self, files: Sequence[BidsFile], version_files: Sequence[BidsFile]) -> list[Run]:
        """Read `version_files`, the selected version among `files`."""
        files_by_scan: dict[ScanKey, list[BidsFile]] = {file.scan: [] for file in files}
        for file in version_files:
            files_by_scan[file.scan].append(file)
        for file in {file.scan: file for file in files if not files_by_scan[file.scan]}.values():
            self._exclude_file("no version", file.path, "its scan lacks the selected `space`")
        runs = []
        for scan_files in filter(None, files_by_scan.values()):
            try:
                if run := self._read_run(scan_files):
                    runs.append(run)
            except NotFetchedError as error:
                is_bold = any(file.path in error.args for file in scan_files)
                self._add_note(
                    "BOLD not fetched" if is_bold else "input not fetched",
                    f"{scan_files[0].path.name} is excluded until the content is fetched: "
                    f"`datalad get {error}`.",
                )
        if not runs:
            raise self._build_no_runs_error()
        self._apply_common_masks(runs)
        missing_count = sum("confounds" not in run.fields for run in runs)
        if self._use_confounds and missing_count:
            self._add_note("confounds", f"{missing_count} of {len(runs)} runs have no confounds.")
        if not any(is_preprocessed(file.path) for file in version_files):
            self._add_note("raw", "The runs appear raw. Cinevox does not realign or register them.")
        return runs

    def summarize_notes(self) -> list[str]:
        summary = []
        for topic_notes in self._notes_by_topic.values():
            notes = list(dict.fromkeys(topic_notes))
            if len(notes) > _MAX_NOTES_PER_TOPIC:
                notes = [f"{notes[0]} The same applies to {len(notes) - 1} more files."]
            summary += notes
        return summary

    def _add_note(self, topic: str, note: str) -> None:
        self._notes_by_topic[topic].append(note)

    def _exclude_file(self, topic: str, path: Path, reason: str) -> None:
        self._add_note(topic, f"{path.name} is excluded: {reason}.")

    def _read_run(self, scan_files: Sequence[BidsFile]) -> Run | None:
        """`scan_files` is one file, or the left and right hemispheres."""
        hemispheres = sorted(file.entities.get("hemi", "") for file in scan_files)
        file, *other_files = sorted(scan_files, key=lambda file: file.entities.get("hemi", ""))
        if other_files and hemispheres != ["L", "R"]:
            raise Refused(f"{file.path} duplicates {other_files[0].path.name}. Remove one.")
        events, event_notes = get_events(file, self._pipeline, self._raw)
        if not events:
            self._exclude_file("no events", file.path, "no events table assigns it a video")
            return None
        paths = {
            "mask": find_mask(file, self._pipeline),
            "right": other_files[0].path if other_files else None,
            "confounds": find_confounds(file, self._pipeline) if self._use_confounds else None,
        }
        for path in (file.path, *paths.values(), *(event.video for event in events)):
            if isinstance(path, Path):
                require_content(path)
        timing, timing_notes = read_timing(file, self._pipeline, self._raw, self._tr is not None)
        for topic, note in timing_notes.items():
            self._add_note(topic, note)
        for note in event_notes:
            self._add_note("start column" if "`stim_start`" in note else "blank screen", note)
        if file.extension in VOLUME_EXTENSIONS and not paths["mask"]:
            self._add_note("no mask", f"{file.path.name} has no matching brain mask.")
        fields = {name: value for name, value in {"sidecar": timing, **paths}.items() if value}
        tr_field = {} if self._tr is None else {"tr": self._tr}
        return Run(f"sub-{file.entities['sub']}", file.path, events, {**fields, **tr_field})

    def _apply_common_masks(self, runs: Sequence[Run]) -> None:
        """Replace each run's mask with the intersection of its subject's masks."""
        for subject in {run.subject for run in runs}:
            subject_runs = [run for run in runs if run.subject == subject]
            if paths := [run.fields["mask"] for run in subject_runs if "mask" in run.fields]:
                common_mask = create_common_mask(subject, paths)
                for run in subject_runs:
                    run.fields["mask"] = common_mask

    def _build_no_runs_error(self) -> Refused:
        if self._notes_by_topic.keys() & {"BOLD not fetched", "input not fetched"}:
            return Refused("\n".join(["No run has all its files.", *self.summarize_notes()]))
        return Refused(
            f"No run has an events.tsv with videos in `stim_file`, in {self._pipeline.root} or "
            f"{self._raw.root}. If the raw data set is elsewhere, specify it as `raw`; if it is a "
            "DataLad subdataset, install it with `datalad get -n`."
        )
