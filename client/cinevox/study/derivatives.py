"""A study's maps and region tables as a BIDS derivative data set.

BIDS defines no suffix for statistical maps. The files have only its entities, in its order, and the
suffixes `statmap` and `regions`, which `.bidsignore` declares.
"""

import csv
import json
import re
import shutil
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from cinevox.connection import Json
from cinevox.datasets.dataset import Dataset, Run
from cinevox.errors import Refused
from cinevox.result import Result
from cinevox_science.figures.labels import LABELS

ROOT_SUBPATH = "derivatives/cinevox"
_BIDS_VERSION = "1.11.0"
_DEFAULT_TASK = "movie"
_IGNORED_PATTERNS = ("*_statmap.*", "*_regions.*", "group")


class DerivativeWriter:
    """The constructor raises `Refused` unless each subject has its own valid label."""

    def __init__(self, dataset: Dataset) -> None:
        self._runs = dataset.runs
        subjects = [*dataset.subjects, *dataset.excluded_subjects]
        self._labels = {s: "".join(_split_words(s.removeprefix("sub-"))) for s in subjects}
        self._descriptions: dict[tuple[str, ...], str] = {}
        subjects_by_label: dict[str, str] = {}
        for subject, label in self._labels.items():
            if not label:
                raise Refused(f"A BIDS label requires ASCII letters or digits; got {subject!r}.")
            if (other := subjects_by_label.setdefault(label.casefold(), subject)) != subject:
                raise Refused(
                    f"The subjects {other!r} and {subject!r} are both sub-{label} in BIDS."
                )

    def get_subpath(self, subject: str | None) -> str:
        """Return the directory of a subject's files, or of those across subjects."""
        return f"{ROOT_SUBPATH}/{f'sub-{self._labels[subject]}/func' if subject else 'group'}"

    def write_description(self, output_directory: Path, title: str, result: Result) -> None:
        root = output_directory / ROOT_SUBPATH
        root.mkdir(parents=True, exist_ok=True)
        version = result["provenance"]["versions"]["cinevox"]
        description = {
            "Name": title,
            "BIDSVersion": _BIDS_VERSION,
            "DatasetType": "derivative",
            "GeneratedBy": [{"Name": "Cinevox", "Version": version}],
        }
        _write_json(root / "dataset_description.json", description)
        (root / ".bidsignore").write_text("".join(f"{line}\n" for line in _IGNORED_PATTERNS))
        (root / "README").write_text(
            f"{title}\n\nMaps (statmap) and region tables (regions) of voxel-wise encoding models, "
            "written by Cinevox.\nEach file's JSON sidecar describes it. The directory group "
            "contains the results across subjects.\n",
            "utf-8",
        )

    def write_file(
        self,
        source: Path,
        directory: Path,
        name: Sequence[str],
        subject: str | None,
        result: Result,
    ) -> list[str]:
        """Convert `source`, a file of `result` named ARRAY[.HEMISPHERE].EXTENSION, and write its
        sidecar. `name` identifies `result` without `subject`. Return the new file names, which
        are none unless `source` contains maps or a table."""
        array_name, _, extension = source.name.partition(".")
        array = result["arrays"].get(array_name)
        if array_name != "regions" and not (array and (array["rows"] or len(array["shape"]) == 1)):
            return []
        hemisphere = None
        if extension.endswith(".func.gii"):
            hemisphere, _, extension = extension.partition(".")
        is_table = extension == "csv"
        runs = [run for run in self._runs if subject in (None, run.subject)]
        words = (*name, *([array_name] if array else []))
        entities = {
            "sub": subject and self._labels[subject],
            "task": _find_common_entity(runs, "task") or _DEFAULT_TASK,
            "hemi": hemisphere,
            "space": None if is_table else _find_common_entity(runs, "space"),
            "desc": self._assign_description(words),
        }
        stem = "_".join(f"{key}-{label}" for key, label in entities.items() if label)
        stem += "_regions" if is_table else "_statmap"
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / f"{stem}.{'tsv' if is_table else extension}"
        content = LABELS.get(array_name, array_name) if array else "Values by region"
        sidecar: Json = {"Description": f"{content}: {result['title']}"}
        if is_table:
            sidecar |= {c: {"Description": LABELS.get(c, c)} for c in _convert_table(source, path)}
        else:
            shutil.copyfile(source, path)
            sidecar |= {"Array": array_name, "SkullStripped": False}
            sidecar |= {"Rows": array["rows"]} if array["rows"] else {}
        if entities["space"] and isinstance(runs[0].file, Path):
            sidecar["SpatialReference"] = runs[0].file.absolute().as_uri()
        sidecar["Cinevox"] = {
            key: result.get(key) for key in ("id", "kind", "models", "notes", "provenance")
        }
        _write_json(directory / f"{stem}.json", sidecar)
        return [path.name, f"{stem}.json"]

    def _assign_description(self, parts: tuple[str, ...]) -> str:
        """Return `parts` in camel case, with a number if other parts have that label."""
        if parts not in self._descriptions:
            first, *others = [word for part in parts for word in _split_words(part)]
            label = base = (first + "".join(word[0].upper() + word[1:] for word in others))[-120:]
            used_labels, number = {*map(str.casefold, self._descriptions.values())}, 1
            while label.casefold() in used_labels:
                label = f"{base}V{(number := number + 1)}"
            self._descriptions[parts] = label
        return self._descriptions[parts]


def _split_words(text: str) -> list[str]:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.findall("[A-Za-z0-9]+", ascii_text)


def _find_common_entity(runs: Sequence[Run], entity: str) -> str | None:
    """Return the label of `entity` if the file names of all `runs` have the same one."""
    matches = (re.search(rf"(?:^|_){entity}-([A-Za-z0-9]+)_", run.file.name) for run in runs)
    label, *other_labels = {match[1] if match else None for match in matches}
    return None if other_labels else label


def _convert_table(source: Path, path: Path) -> list[str]:
    """Write a CSV file as TSV, with `n/a` for missing values. Return the column names."""
    with source.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            ["n/a" if cell in ("", "NaN") else cell for cell in row] for row in csv.reader(file)
        ]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)
    return rows[0]


def _write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8")
