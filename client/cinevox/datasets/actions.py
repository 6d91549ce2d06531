"""Labeled clips: UCF101's class directories and split lists, or class directories only."""

import re
from collections.abc import Iterator
from pathlib import Path

from cinevox.datasets.dataset import Clip, Dataset, glob_visible, read_text
from cinevox.errors import Refused

_EXTENSION = r"\.(?:3gp|asf|avi|flv|m2ts|m4v|mkv|mov|mp4|mpe?g|mts|og[gv]|ts|webm|wmv)"
_SEPARATORS = " \t,;\"'\xa0"
_VIDEO_NAME = re.compile(rf"{_EXTENSION}$", re.IGNORECASE)
_CLIP_LINE = re.compile(rf"(.+{_EXTENSION})[{_SEPARATORS}]*(\d+)?(?:\.0+)?", re.IGNORECASE)
_CLASS_LINE = re.compile(rf"(\d+)[{_SEPARATORS}]+(.+)")


def read_directory(root: Path) -> Dataset:
    list_paths = [*glob_visible(root, "trainlist01.txt"), *glob_visible(root, "*/trainlist01.txt")]
    dataset = _read_split_lists(root, list_paths[0].parent) if list_paths else _read_classes(root)
    for split in ("train", "validation"):
        if not any(clip.split == split for clip in dataset.clips):
            raise Refused(f"{root} has no {split} clips; expected a directory of videos per class.")
    return dataset


def _read_split_lists(root: Path, list_directory: Path) -> Dataset:
    class_names = {}
    if (class_path := list_directory / "classInd.txt").exists():
        matches = (_CLASS_LINE.fullmatch(line) for _, line in _read_lines(class_path))
        class_names = {int(match[1]): match[2] for match in matches if match}
    video_directory = _find_subdirectory(root, "UCF-101", "UCF101") or root
    clips = [
        Clip(video_directory / name, label, split)
        for split, filename in (("train", "trainlist01.txt"), ("validation", "testlist01.txt"))
        for name, label in _parse_split_list(list_directory / filename, class_names)
    ]
    return Dataset(clips=list(dict.fromkeys(clips)))


def _parse_split_list(path: Path, class_names: dict[int, str]) -> list[tuple[str, str]]:
    """Return each clip's path and class. In a test list, only the directory names the class."""
    entries: list[tuple[str, str]] = []
    for line_number, line in _read_lines(path):
        location = f"Line {line_number} of {path}"
        if not (match := _CLIP_LINE.fullmatch(line.replace("\\", "/"))):
            if re.search(rf"{_EXTENSION}\b|\w/\w", line, re.IGNORECASE) and entries:
                raise Refused(f"{location} is {line!r}; expected a video and a class number.")
            continue
        video, number = match.groups()
        directory_label = Path(video).parent.name
        label = class_names and number and class_names.get(int(number), f"number {number}")
        if directory_label and label and directory_label.casefold() != label.casefold():
            raise Refused(
                f"{location} assigns {video} to class {number}, which is {label!r} in classInd.txt."
            )
        if not (label := directory_label or label or number):
            raise Refused(f"{location} specifies no class for {video}.")
        entries.append((video, label))
    return entries


def _read_lines(path: Path) -> list[tuple[int, str]]:
    lines = enumerate((line.strip(_SEPARATORS) for line in read_text(path).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def _read_classes(root: Path) -> Dataset:
    validation_root = _find_subdirectory(root, "validation", "val", "test")
    if validation_root and (root / "train").is_dir():
        clips = [
            Clip(path, label, split)
            for split, directory in (("train", root / "train"), ("validation", validation_root))
            for label, paths in _list_class_videos(directory)
            for path in paths
        ]
        return Dataset(clips=clips)
    clips = [
        Clip(path, label, "train" if index < max(1, len(paths) * 3 // 4) else "validation")
        for label, paths in _list_class_videos(root)
        for index, path in enumerate(paths)
    ]
    note = "There is no list of test clips, so each class's last quarter by name is for validation."
    return Dataset(clips=clips, notes=[note])


def _list_class_videos(root: Path) -> Iterator[tuple[str, list[Path]]]:
    for directory in glob_visible(root, "*/"):
        paths = glob_visible(directory, "*")
        yield directory.name, [path for path in paths if _VIDEO_NAME.search(path.name)]


def _find_subdirectory(root: Path, *names: str) -> Path | None:
    return next((root / name for name in names if (root / name).is_dir()), None)
