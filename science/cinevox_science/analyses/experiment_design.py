"""The rows, sets and contrasts of an experiment in silico. The gateway imports this module."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cinevox_science.errors import InputError

DEFAULT_IMAGE_SECONDS = 1.0
IMAGE_SECONDS_RANGE = (0.1, 60.0)

type Labels = str | Sequence[str]


@dataclass(frozen=True)
class Contrast:
    """The stimuli of the sets `a` minus those of the sets `b`. The indices are rows."""

    name: str
    a: list[str]
    b: list[str]
    a_indices: list[int]
    b_indices: list[int]


@dataclass(frozen=True)
class ExperimentDesign:
    """`stimuli` has one key per row. `sets` lists the rows of each set's distinct stimuli."""

    stimuli: list[str]
    sets: dict[str, list[int]]
    contrasts: list[Contrast]


def resolve_design(
    stimuli: Sequence[str],
    sets: Mapping[str, Sequence[str]] | None = None,
    contrasts: Sequence[Mapping[str, Labels]] | None = None,
) -> ExperimentDesign:
    """The rows are `stimuli`, then the other members of `sets`.

    Each of `contrasts` has the keys `a` and `b`. By default two sets are contrasted with each
    other, and each of three or more with all others.
    """
    keys, set_indices = list(stimuli), {}
    indices = {key: index for index, key in reversed(list(enumerate(keys)))}
    for label, members in (sets or {}).items():
        if not members:
            raise InputError(f"The set {label!r} is empty.")
        for key in members:
            if indices.setdefault(key, len(keys)) == len(keys):
                keys.append(key)
        set_indices[label] = sorted({indices[key] for key in members})
    labels = list(set_indices)
    if contrasts is None:
        leading_labels = labels if len(labels) > 2 else labels[: len(labels) - 1]
        contrasts = [{"a": a, "b": [b for b in labels if b != a]} for a in leading_labels]
    resolved = [_resolve_contrast(contrast, set_indices, keys) for contrast in contrasts]
    return ExperimentDesign(keys, set_indices, list({c.name: c for c in resolved}.values()))


def _resolve_contrast(
    contrast: Mapping[str, Labels], sets: Mapping[str, list[int]], keys: Sequence[str]
) -> Contrast:
    if not isinstance(contrast, Mapping) or contrast.keys() != {"a", "b"}:
        raise InputError(f"`contrasts` contains {contrast!r}; expected the keys `a` and `b`.")
    a, b = ([x] if isinstance(x, str) else list(x) for x in (contrast["a"], contrast["b"]))
    if not (a and b and {*a, *b} <= sets.keys()):
        raise InputError(f"A contrast has a={a} and b={b}; expected labels of `sets`, {[*sets]}.")
    a_indices, b_indices = ({i for label in side for i in sets[label]} for side in (a, b))
    is_rest = len(b) > 2 and {*a, *b} == sets.keys()
    name = f"{' + '.join(a)} vs {'all others' if is_rest else ' + '.join(b)}"
    if shared_indices := a_indices & b_indices:
        raise InputError(
            f"{len(shared_indices):,} stimuli, such as {keys[min(shared_indices)]}, are on both "
            f"sides of the contrast {name!r}. Files with equal content are one stimulus. Remove "
            "them from one set, or give `contrasts` between disjoint sets."
        )
    return Contrast(name, a, b, sorted(a_indices), sorted(b_indices))


def resolve_image_duration(duration: float | None, has_images: bool) -> float | None:
    """Return the seconds for which each still image is presented; None if there is none."""
    if duration is None:
        return DEFAULT_IMAGE_SECONDS if has_images else None
    if not has_images:
        raise InputError(
            f"`duration` is {duration:g}, but it applies to still images, and no stimulus is one. "
            "A clip is presented in full."
        )
    low, high = IMAGE_SECONDS_RANGE
    if not low <= duration <= high:
        raise InputError(f"`duration` is {duration:g}; expected {low:g} to {high:g} seconds.")
    return duration


def check_hemodynamics(is_convolved: bool, network: str) -> None:
    """Reject user-supplied features that are regressors already."""
    if is_convolved:
        raise InputError(
            f"The model takes {network} as convolved (hemodynamics='none'), so the response after "
            "the end of a stimulus is unknown, and it has no amplitude. Predict each `video`."
        )


def label_rows(keys: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """Return the name of each of `keys`, with the key if another stimulus has that name too."""
    counts = Counter(names[key] for key in set(keys))
    return [f"{names[key]} ({key})" if counts[names[key]] > 1 else names[key] for key in keys]
