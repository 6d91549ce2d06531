"""BIDS file names and the inheritance principle."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ancpbids.schema import load as load_schema
from ancpbids.utils import parse_bids_name

from cinevox.datasets.bids.annex import read_json
from cinevox.datasets.dataset import glob_visible

Entities = dict[str, str]
ScanKey = tuple[str | None, ...]

# Files that agree in these entities derive from the same scan.
SCAN_ENTITIES = ("sub", "ses", "task", "acq", "ce", "dir", "run")
_SCHEMA = load_schema("1.11.1")
_LABEL_ESCAPES = str.maketrans({"-": "%2D", ".": "%2E"})


@dataclass(frozen=True, eq=False)
class BidsFile:
    """Index entities are normalized, because fMRIPrep has written `run-01` as `run-1`."""

    path: Path
    entities: Entities
    suffix: str
    extension: str

    @property
    def scan(self) -> ScanKey:
        return tuple(self.entities.get(name) for name in SCAN_ENTITIES)

    @property
    def relative_directory(self) -> Path:
        """`sub-*/func` or `sub-*/ses-*/func`."""
        depth = 3 if self.path.parents[1].name.startswith("ses-") else 2
        return self.path.parent.relative_to(self.path.parents[depth])

    def is_applicable_to(self, run: BidsFile, ignored_entities: tuple[str, ...] = ()) -> bool:
        """Whether `run` has all of this file's entities, except for `ignored_entities`.

        A run that combines echoes or parts has no such entity, but its metadata may.
        """
        return all(
            name in ignored_entities
            or label == run.entities.get(name, label if name in ("echo", "part") else None)
            for name, label in self.entities.items()
        )


def parse_file(path: Path) -> BidsFile | None:
    """Return None if the name is not of the form `key-label_…_suffix.extension`."""
    if "_" not in path.name:
        return BidsFile(path, {}, path.stem, path.suffix)
    # The parser truncates labels such as `desc-preproc-smooth` and rejects `res-1.5`.
    name = re.sub(r"(?<=-)[^_]+(?=_)", lambda label: label[0].translate(_LABEL_ESCAPES), path.name)
    if (parts := parse_bids_name(name)) is None:
        return None
    labels = parts["entities"]
    entities = {key: normalize_label(key, unquote(label)) for key, label in labels.items()}
    return BidsFile(path, entities, parts["suffix"], parts["extension"])


def normalize_label(entity: str, label: str) -> str:
    return str(_SCHEMA.process_entity_value(entity, label))  # type: ignore[no-untyped-call]


def is_preprocessed(path: Path) -> bool:
    return "_space-" in path.name or "_desc-" in path.name


class FileIndex:
    """The files of one BIDS data set, including those whose content is not fetched."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._cache: dict[Path, list[BidsFile]] = {}

    def list_files(self, directory: Path, suffix: str, *extensions: str) -> list[BidsFile]:
        """List `directory`, which is relative to the root, in order of increasing entity count."""
        if directory not in self._cache:
            files = filter(None, map(parse_file, glob_visible(self.root / directory, "*")))
            self._cache[directory] = sorted(files, key=lambda file: len(file.entities))
        listing = self._cache[directory]
        return [file for file in listing if file.suffix == suffix and file.extension in extensions]

    def list_inherited_files(self, run: BidsFile, suffix: str, extension: str) -> list[BidsFile]:
        """List the files that apply to `run`, from the most general to the most specific."""
        return [
            file
            for level in (*reversed(run.relative_directory.parents), run.relative_directory)
            for file in self.list_files(level, suffix, extension)
            if file.is_applicable_to(run)
        ]

    def read_metadata(self, run: BidsFile) -> dict[str, Any]:
        """Merge the JSON sidecars that apply to `run`."""
        metadata: dict[str, Any] = {}
        for file in self.list_inherited_files(run, "bold", ".json"):
            metadata |= read_json(file.path)
        return metadata
