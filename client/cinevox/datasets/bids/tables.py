"""A run's events and confounds."""

from pathlib import Path, PureWindowsPath

from cinevox.datasets.bids.annex import read_fetched_text
from cinevox.datasets.bids.files import BidsFile, FileIndex
from cinevox.datasets.dataset import Event
from cinevox.errors import Refused
from cinevox_science.errors import InputError
from cinevox_science.formats.events import NoVideoEventsError, read_events


def get_events(run: BidsFile, pipeline: FileIndex, raw: FileIndex) -> tuple[list[Event], list[str]]:
    """Return the events of the most specific table that applies to `run`, and notes."""
    query = run, "events", ".tsv"
    tables = pipeline.list_inherited_files(*query) or raw.list_inherited_files(*query)
    if not tables:
        return [], []
    *other_tables, table = tables
    text = read_fetched_text(table.path)
    for other in other_tables:
        is_overridden = other.entities.items() <= table.entities.items()
        is_same_level = other.path.parent == table.path.parent
        if is_same_level and not is_overridden and read_fetched_text(other.path) != text:
            raise Refused(
                f"{other.path} and {table.path.name} differ, and both apply to {run.path.name}. "
                "BIDS allows one such table in a directory."
            )
    try:
        rows, notes = read_events(text)
    except NoVideoEventsError:
        return [], []
    except InputError as error:
        raise Refused(f"{table.path}: {error}") from error
    events = []
    for row in rows:
        video = _resolve_stim_file(row.file, table.path, raw.root)
        events.append(Event(video, row.onset, row.start if row.has_start else None, row.duration))
    return events, [f"{table.path.name}: {note}" for note in notes]


def find_confounds(run: BidsFile, pipeline: FileIndex) -> Path | None:
    tables = [
        table
        for suffix in ("regressors", "timeseries")
        for table in pipeline.list_files(run.relative_directory, suffix, ".tsv")
        if table.entities.get("desc") == "confounds" and table.is_applicable_to(run, ("desc",))
    ]
    return max(reversed(tables), key=lambda table: len(table.entities)).path if tables else None


def _resolve_stim_file(stim_file: str, table_path: Path, raw_root: Path) -> Path:
    relative_path = PureWindowsPath(stim_file)
    if relative_path.anchor or ".." in relative_path.parts:
        raise Refused(f"{table_path} names {stim_file}, which is outside stimuli/.")
    path = raw_root.joinpath("stimuli", *relative_path.parts)
    # BIDS paths are relative to stimuli/, but many tables are relative to the root.
    if relative_path.parts[:1] == ("stimuli",) and not path.exists(follow_symlinks=False):
        return raw_root.joinpath(*relative_path.parts)
    return path
