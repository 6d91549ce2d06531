"""Locate a pipeline's output and the raw data set that it derives from."""

from collections.abc import Iterator
from pathlib import Path

from cinevox.datasets.bids.annex import NotFetchedError, read_json
from cinevox.datasets.bids.files import is_preprocessed
from cinevox.datasets.dataset import glob_visible
from cinevox.errors import Refused

_BOLD_SUFFIXES = ("_bold.nii.gz", "_bold.nii", "_bold.dtseries.nii", "_bold.func.gii")
_MAX_DEPTH = 4
_EXCLUDED_DIRECTORIES = ("code", "sourcedata", "stimuli")


def list_bold_paths(root: Path) -> list[Path]:
    paths = glob_visible(root, "sub-*/func/sub-*") + glob_visible(root, "sub-*/ses-*/func/sub-*")
    return [path for path in paths if path.name.endswith(_BOLD_SUFFIXES)]


def find_pipeline_root(directory: Path) -> Path:
    """Return the root of the preprocessed runs at or below `directory`, else that of raw runs."""
    if any(map(is_preprocessed, list_bold_paths(directory))):
        return directory
    candidates = list(filter(list_bold_paths, _walk_directories(directory)))
    roots = [
        root
        for root in candidates
        if "derivatives" in root.relative_to(directory).parts
        or any(map(is_preprocessed, list_bold_paths(root)))
    ] or ([directory] if directory in candidates else candidates)
    if not roots:
        raise Refused(f"{directory} has no runs such as sub-01/func/sub-01_task-movie_bold.nii.gz.")
    if len(roots) > 1:
        raise Refused(f"Several pipelines have runs. Specify one: {', '.join(map(str, roots))}.")
    return roots[0]


def find_raw_root(pipeline_root: Path, directory: Path) -> Path:
    """Return the nearest data set with `stimuli/`, else with events tables, else `pipeline_root`.

    `directory` is the one that the user specified: `pipeline_root` or one of its ancestors.
    """
    candidate_groups = list(_list_raw_candidates(pipeline_root, directory))
    for is_raw_root in (_has_stimuli, _has_events):
        for candidates in candidate_groups:
            roots = [*{root.resolve(): root for root in candidates if is_raw_root(root)}.values()]
            if len(roots) > 1:
                names = ", ".join(map(str, roots))
                raise Refused(f"Several raw data sets match. Specify one as `raw`: {names}.")
            if roots:
                return roots[0]
    return pipeline_root


def _walk_directories(directory: Path, depth: int = 0) -> Iterator[Path]:
    yield directory
    for child in glob_visible(directory, "*/") if depth < _MAX_DEPTH else []:
        if child.name not in _EXCLUDED_DIRECTORIES and not child.name.startswith("sub-"):
            yield from _walk_directories(child, depth + 1)


def _list_raw_candidates(pipeline_root: Path, directory: Path) -> Iterator[list[Path]]:
    """Yield groups of equally likely directories, nearest first."""
    yield from ([pipeline_root / name] for name in ("", "sourcedata", "sourcedata/raw"))
    yield _list_linked_datasets(pipeline_root)
    yield glob_visible(pipeline_root, "sourcedata/*/")
    for distance, ancestor in enumerate(pipeline_root.parents):
        is_project_root = "derivatives" in pipeline_root.relative_to(ancestor).parts[:1]
        if distance < 2 or is_project_root or ancestor.is_relative_to(directory):
            yield [ancestor]
        if is_project_root or ancestor.is_relative_to(directory):
            yield [ancestor / name for name in ("rawdata", "bids", "sourcedata")]
            yield glob_visible(ancestor, "sourcedata/*/")


def _list_linked_datasets(pipeline_root: Path) -> list[Path]:
    """Return the targets of `DatasetLinks`. Remote URIs become paths that do not exist."""
    path = pipeline_root / "dataset_description.json"
    try:
        links = read_json(path).get("DatasetLinks") if path.is_file() else None
    except NotFetchedError, Refused:
        return []
    targets = links.values() if isinstance(links, dict) else ()
    return [(pipeline_root / str(target).removeprefix("file://")).resolve() for target in targets]


def _has_stimuli(root: Path) -> bool:
    return (root / "stimuli").is_dir()


def _has_events(root: Path) -> bool:
    levels = ("", "sub-*/", "sub-*/func/", "sub-*/ses-*/", "sub-*/ses-*/func/")
    return any(any(root.glob(f"{level}*events.tsv")) for level in levels)
