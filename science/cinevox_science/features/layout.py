"""The time grid and the columns of user-supplied features."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from unicodedata import normalize

from cinevox_science.errors import InputError

RESAMPLED_RATE = 2.0
"""Rows per second of resampled features. At its Nyquist frequency the HRF's gain is below 1e-3."""
MAX_UNREDUCED_UNIT_COUNT = 256
"""Up to this column count, the PCA of tabular features retains all components."""
UPLOADED_ARCHITECTURE = "uploaded"
_MAX_LISTED_COUNT = 5


@dataclass(frozen=True)
class FeatureLayout:
    """The field names are stored.

    Attributes:
        rate: Rows per second.
        offset: Time of row 0, in seconds; row k is centered on `offset + k / rate`.
        columns: The names of all `column_count` columns, or none.
        categorical: The source columns that were expanded to indicators named `COLUMN=VALUE`.
        is_empty: Whether the source is a table of no annotations, whose columns have no type.
    """

    rate: float
    offset: float
    column_count: int
    columns: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    is_empty: bool = False

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        names = {key: tuple(fields[key]) for key in ("columns", "categorical")}
        return cls(**{**fields, **names})

    @property
    def numeric_columns(self) -> list[str]:
        prefixes = tuple(f"{name}=" for name in self.categorical)
        return [name for name in self.columns if not name.startswith(prefixes)]


def check_columns(layouts: Mapping[str, FeatureLayout]) -> None:
    """Require that all `layouts`, by display name, have the same source columns. Their order and
    their categories may differ."""
    (first_name, first), *others = sorted(layouts.items(), key=lambda item: item[1].is_empty)
    for name, layout in others:
        if difference := _describe_difference(first_name, first, name, layout):
            raise InputError(f"The features' columns differ between stimuli: {difference}.")
    columns = [layout.columns for layout in layouts.values()]
    variants = find_spelling_variants(name for names in columns for name in names)
    # Variants within one stimulus were declared to be distinct categories.
    if variants and not any(map(find_spelling_variants, columns)):
        raise InputError(
            f"The features' categories are spelled differently between stimuli: {variants}."
        )


def find_spelling_variants(names: Iterable[str]) -> list[str]:
    """Return the first two `names` that differ only in case, character width or a final period."""
    spellings: dict[str, str] = {}
    for name in names:
        key = normalize("NFKC", name).casefold().removesuffix(".")
        if (first := spellings.setdefault(key, name)) != name:
            return [first, name]
    return []


def merge_layouts(layouts: Mapping[str, FeatureLayout]) -> FeatureLayout:
    """Return a layout with the categories of all `layouts`. If their time grids differ, it has
    that of resampled features."""
    check_columns(layouts)
    layouts = {name: layout for name, layout in layouts.items() if not layout.is_empty} or layouts
    merged = first = next(iter(layouts.values()))
    if len({(layout.rate, layout.offset) for layout in layouts.values()}) > 1:
        merged = replace(merged, rate=RESAMPLED_RATE, offset=0.0)
    if len({layout.columns for layout in layouts.values()}) > 1:
        columns = sorted({name for layout in layouts.values() for name in layout.columns})
        categorical = tuple(sorted(first.categorical))
        merged = FeatureLayout(merged.rate, merged.offset, len(columns), (*columns,), categorical)
    return merged


def _describe_difference(a_name: str, a: FeatureLayout, b_name: str, b: FeatureLayout) -> str:
    a_names, b_names = ({*x.numeric_columns, *x.categorical} for x in (a, b))
    if not (a_names and b_names):
        if a_names == b_names and a.column_count == b.column_count:
            return ""
        a_count, b_count = (
            f"{x.column_count:,} {'named' if names else 'unnamed'} columns"
            for x, names in ((a, a_names), (b, b_names))
        )
        return f"{a_name} has {a_count}, and {b_name} has {b_count}"
    extras = (a_name, a_names - b_names), (b_name, b_names - a_names)
    if parts := [f"only {name} has {_list_names(sorted(only))}" for name, only in extras if only]:
        return ", and ".join(parts)
    if not b.is_empty and (names := {*a.categorical} ^ {*b.categorical}):
        text_name, number_name = (a_name, b_name)[:: 1 if min(names) in a.categorical else -1]
        return f"{min(names)!r} is categorical in {text_name} and numeric in {number_name}"
    return ""


def _list_names(names: Sequence[str]) -> str:
    excess = len(names) - _MAX_LISTED_COUNT
    return ", ".join(map(repr, names[:_MAX_LISTED_COUNT])) + f" and {excess:,} more" * (excess > 0)
