"""Naming conventions of atlases: names of unlabeled voxels, hemisphere affixes, repeated names."""

import re
from collections import Counter

_AFFIX = r"(?:[lr]h?|left|right|ctx|wm|roi|\d+networks)"
_MEDIAL_WALL = r"(?:background.)?(?:freesurfer.defined.)?medial.?wall"
# `corpuscallosum`, in exactly this spelling, is the part of the medial wall that aparc labels.
_BACKGROUND = re.compile(
    rf"(?:{_AFFIX}[ _.-])*(?:\?\?\?|unknown|background|{_MEDIAL_WALL}|(?-i:corpuscallosum))"
    rf"(?:[ _.-]{_AFFIX})*",
    re.IGNORECASE,
)
_LABEL_ZERO = re.compile(
    r"[\W0_]*|bg|none|null|nan|n/?a|nothing|empty|void|air|other|rest|outside.*|clear.label"
    r"|un(labell?ed|classified|assigned|defined|used)|(no|not|non)[ _-].*|.*background.*",
    re.IGNORECASE,
)
_NAME_AFFIXES = re.compile(
    r"^(?:ctx[_-])?(?:[LR]|[lr]h)[_.-]|^(?:Left|Right)[ _-]|_ROI(?:-[lr]h)?$|_[LR]$"
)
_LABEL_SUFFIX = re.compile(r" \(label -?\d+\)$")


def is_background(name: str) -> bool:
    """Whether `name` denotes unlabeled voxels or the medial wall, regardless of its label."""
    return bool(_BACKGROUND.fullmatch(name.strip()))


def is_label_zero_name(name: str) -> bool:
    """Whether `name` is a conventional name for label 0, such as Yeo's NONE."""
    return is_background(name) or bool(_LABEL_ZERO.fullmatch(name.strip()))


def disambiguate_names(names: dict[int, str]) -> dict[int, str]:
    """Append its label to each name that is not unique: `V1 (label 181)`."""
    name_counts = Counter(names.values())
    duplicates = [(label, name) for label, name in names.items() if name_counts[name] > 1]
    return names | {label: f"{name} (label {label})" for label, name in duplicates}


def list_aliases(region: str) -> set[str]:
    """Return the names that select `region` in a group: with and without its affixes."""
    name = _LABEL_SUFFIX.sub("", region)
    return {region, name, remove_affixes(name)}


def remove_affixes(region: str) -> str:
    """Remove the hemisphere and `_ROI`: `L_V1_ROI` becomes `V1`."""
    return _NAME_AFFIXES.sub("", region)
