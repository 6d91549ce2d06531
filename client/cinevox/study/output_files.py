"""The maps and tables in a study's output directory, and the removal of stale ones."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from cinevox.result import Format, Result
from cinevox.study.analysis import ResultName
from cinevox.study.derivatives import DerivativeWriter
from cinevox_services.schemas.enums import JobKind

_MANIFEST_NAME = ".files.json"
_EXTENSION_PATTERN = re.compile(r"\.(?:[LR]\.func\.gii|\w+\.nii|nii\.gz|\w+)$")


class _Entry(NamedTuple):
    """The files that a run wrote in one subdirectory."""

    result_id: str | None
    filenames: list[str]
    subject: str | None = None


def write_result_files(
    results: Mapping[ResultName, Result],
    output_directory: Path,
    subjects: Collection[str],
    is_subset: bool,
    derivatives: DerivativeWriter | None,
) -> None:
    """Write every map in the recordings' native format, and every region table.

    A manifest lists the files of each subdirectory. Those that only a previous run wrote are
    deleted, so that no stale file is mistaken for a current one. If `is_subset`, that applies only
    to the files of `subjects`.
    """
    old_manifest = _read_manifest(output_directory)
    manifest: dict[str, _Entry] = {}
    for name, result in results.items():
        has_subject = len(name) > 2 and name[1] in subjects and result["kind"] != JobKind.GROUP
        subject = name[1] if has_subject else None
        reserved = [path for path, e in old_manifest.items() if e.subject not in (None, *subjects)]
        subpath = _choose_subpath(name, [*manifest, *(reserved if is_subset else ())])
        directory = output_directory / subpath
        old_id, filenames, _ = old_manifest.get(subpath, _Entry(None, []))
        if old_id != result.id or not all((directory / file).exists() for file in filenames):
            filenames = _save_result(result, directory)
        manifest[subpath] = _Entry(result.id, filenames, subject)
        if derivatives and filenames:
            subpath = derivatives.get_subpath(subject)
            entry = manifest.setdefault(subpath, _Entry(None, [], subject))
            parts = (name[0], *name[2:]) if subject else name
            for filename in filenames:
                source, target = directory / filename, output_directory / subpath
                entry.filenames.extend(
                    derivatives.write_file(source, target, parts, subject, result)
                )
    # On a case-insensitive file system, a stale name can refer to a current file.
    current_ids = {
        _get_file_id(output_directory / subpath / filename)
        for subpath, entry in manifest.items()
        for filename in entry.filenames
    }
    # It is read again, because runs of other subjects may have finished in the meantime.
    for subpath, entry in _read_manifest(output_directory).items():
        if is_subset and entry.subject not in subjects:
            manifest[subpath] = _merge_entries(entry, manifest.get(subpath))
            continue
        for filename in set(entry.filenames) - set(manifest.get(subpath, _Entry(None, []))[1]):
            if _get_file_id(path := output_directory / subpath / filename) not in current_ids:
                path.unlink(missing_ok=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = output_directory / f"{_MANIFEST_NAME}.{os.getpid()}"
    temporary_path.write_text(json.dumps(manifest))
    temporary_path.replace(output_directory / _MANIFEST_NAME)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    return ((status := path.stat()).st_dev, status.st_ino) if path.exists() else None


def _merge_entries(old: _Entry, new: _Entry | None) -> _Entry:
    """A new result replaces an old one. The shared directory of derivatives accumulates files."""
    if new is None:
        return old
    return new if new.result_id else new._replace(filenames=sorted({*old[1], *new[1]}))


def _read_manifest(output_directory: Path) -> dict[str, _Entry]:
    path = output_directory / _MANIFEST_NAME
    entries = json.loads(path.read_text()) if path.exists() else {}
    return {subpath: _Entry(*entry) for subpath, entry in entries.items()}


def _choose_subpath(name: ResultName, existing_subpaths: Iterable[str]) -> str:
    """Sanitize user-defined names into a unique path inside the output directory."""
    subpath = "/".join(["maps", *map(_sanitize_name, name)])
    while subpath.casefold() in map(str.casefold, existing_subpaths):
        subpath += "_"
    return subpath


def _save_result(result: Result, directory: Path) -> list[str]:
    """Save the maps, the arrays whose rows have labels, all arrays of an alignment, and the region
    table. The directory identifies the result, so each file is named only by its array."""
    formats: dict[str, Format | None] = {
        name: "csv" if array["rows"] and array["columns"] else None
        for name, array in result["arrays"].items()
        if (len(array["shape"]) == 1 and "native" in array["formats"])
        or array["rows"]
        or result["kind"] == JobKind.ALIGNMENT
    }
    filenames: list[str] = []
    for name in [*formats, *(["regions"] if result.regions else [])]:
        path = result.save(name, directory, formats.get(name))
        stem, extension = _sanitize_name(name), _EXTENSION_PATTERN.findall(path.name)[0]
        while f"{stem}{extension}".casefold() in map(str.casefold, filenames):
            stem += "_"
        filenames.append(path.replace(directory / f"{stem}{extension}").name)
    return filenames


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)
