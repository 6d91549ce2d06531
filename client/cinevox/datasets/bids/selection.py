"""Select runs by subject, session and task, and one version of each scan."""

from collections.abc import Sequence

from cinevox.datasets.bids.files import SCAN_ENTITIES, BidsFile, Entities, ScanKey, normalize_label
from cinevox.datasets.filters import Patterns, select_labels
from cinevox.errors import Refused

# Runs that differ in these entities are never imported together, even if they are different scans.
_PROCESSING_ENTITIES = ("space", "res", "den", "desc", "echo", "part")


def filter_runs(files: Sequence[BidsFile], **filters: Patterns) -> list[BidsFile]:
    """Select the files that match all `filters`: `subject`, `session` and `task`."""
    selected_files = list(files)
    for option, patterns in filters.items():
        if patterns:
            entity = {"subject": "sub", "session": "ses"}.get(option, option)
            candidates = [file for file in files if entity in file.entities]
            labels = {file: f"{entity}-{file.entities[entity]}" for file in candidates}
            matches = select_labels(labels.values(), patterns, option, f"{entity}-")
            selected_files = [file for file in selected_files if labels.get(file) in matches]
    if not selected_files:
        criteria = " and ".join(f"`{name}` {value!r}" for name, value in filters.items() if value)
        raise Refused(f"No run matches {criteria} together.")
    return selected_files


def select_version(files: Sequence[BidsFile], space: str | None) -> list[BidsFile]:
    """Return one file for each scan and hemisphere.

    `space` is a space label, optionally followed by other entities: `MNIInfant_cohort-2`. Two
    versions of one scan have the same noise, so as repeats they would inflate the noise ceiling.
    """
    requested_version = _parse_version(space) if space else {}
    candidates = [file for file in files if requested_version.items() <= _get_version(file).items()]
    versions = _group_by_version(candidates)
    if len(versions) == 1:
        return candidates
    for name, version_files in versions.items():
        if _parse_version(name) == requested_version:
            return version_files
    prefix = "" if candidates else f"No run has the version {space!r}. "
    names = ", ".join(sorted(versions or _group_by_version(files)))
    raise Refused(f"{prefix}Choose one version of the runs as `space`: {names}.")


def _get_version(file: BidsFile) -> Entities:
    """Return the entities that distinguish `file` from other files of its scan and hemisphere."""
    version = {"space": "native", "desc": "preproc", **file.entities, "ext": file.extension[1:]}
    return {name: label for name, label in version.items() if name not in (*SCAN_ENTITIES, "hemi")}


def _parse_version(name: str) -> Entities:
    space, *pairs = name.removeprefix("space-").split("_")
    entities = (pair.partition("-") for pair in pairs)
    return {"space": space} | {key: normalize_label(key, label) for key, _, label in entities}


def _group_by_version(files: Sequence[BidsFile]) -> dict[str, list[BidsFile]]:
    """Name the versions by the processing entities, and by others that vary within one scan."""
    first_versions: dict[ScanKey, Entities] = {}
    varying_entities: set[str] = set()
    for file in files:
        version = _get_version(file)
        key = (*file.scan, *(version.get(name) for name in _PROCESSING_ENTITIES))
        differences = version.items() ^ first_versions.setdefault(key, version).items()
        varying_entities |= {name for name, _ in differences}
    groups: dict[str, list[BidsFile]] = {}
    for file in files:
        version = _get_version(file)
        pairs = [
            f"{name}-{version[name]}"
            for name in (*_PROCESSING_ENTITIES, *sorted(varying_entities))
            if name in version and (name, version[name]) != ("desc", "preproc")
        ]
        groups.setdefault("_".join(pairs).removeprefix("space-"), []).append(file)
    return groups
