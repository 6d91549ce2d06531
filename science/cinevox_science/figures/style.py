"""The maps of a result, with their labels and kinds of color scale, for the figures, the reports
and the page."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from cinevox_science.errors import InputError
from cinevox_science.figures.labels import LABELS as LABELS

_UNITS = {name: "s" for name, label in LABELS.items() if label.endswith("(s)")}
_UNITS |= {"prediction": "z", "measured": "z"}
# Differences, and other quantities whose sign is the finding.
_SIGNED_PATTERN = re.compile(
    r"x|y|column_weights|prediction|measured|tail|r2_unique|r2_shared|(.+_)?(t|amplitude)"
    r"|(.+_)?(delta|difference|contrast|change)(_.+)?"
)
_PROBABILITY_PATTERN = re.compile(r"(.+_)?[pq](_split|_unique)?")
# For 2-D arrays whose rows are maps, the summary key that names the rows.
_ROW_NAME_KEYS = {
    **dict.fromkeys(("layer_r", "layer_fraction"), "layers"),
    **dict.fromkeys(("r2_split", "p_split", "q_split", "space_weights"), "features"),
    **dict.fromkeys(("r2_unique", "p_unique", "q_unique"), "features"),
}
# For arrays of category numbers, counted from 1, the summary key that names the categories.
_CATEGORY_NAME_KEYS = {"best_layer": "layers", "winning_space": "features"}
# 2-D arrays that have named rows, but describe one voxel at a time.
_NON_MAP_PATTERN = re.compile(r"receptive_field|clip_.+")
ANGLE_NAMES = ("polar_angle",)
"""Angles in degrees, which have a cyclic colormap from −180 to 180."""
_TIME_SERIES_NAMES = ("prediction", "tail")


class ArrayStyle(TypedDict):
    """How to display an array. All values are JSON-serializable.

    Attributes:
        label: Axis label, including the unit.
        unit: "s" (seconds), "z" (standard deviations) or None.
        colormap: Name of a matplotlib colormap.
        percentiles: The percentiles of the finite values at which the color scale saturates.
        is_signed: Whether the color limits are symmetric about zero.
        is_logarithmic: Whether colors are linear in the logarithm of the values.
        is_probability: Whether a threshold is an upper bound, as for p-values.
    """

    label: str
    unit: str | None
    colormap: str
    percentiles: tuple[float, float]
    is_signed: bool
    is_logarithmic: bool
    is_probability: bool


@dataclass(frozen=True, kw_only=True)
class MapSpec:
    """One value per voxel: the 1-D `array`, or its `row`.

    Attributes:
        quantity: The name whose style applies. Maps of one quantity can share a color scale.
        categories: The names of the values 1, 2, …, or empty for a continuous map.
        q_array: The array with the q-values of this map; of a 2-D one, the same `row`.
        q_label: Names those q-values in a caption, and what they test if that is not this map.
        is_time_series: Whether each row of `array` is a map, one per volume.
    """

    array: str
    row: int | None = None
    label: str
    quantity: str
    categories: Sequence[str] = ()
    q_array: str | None = None
    q_label: str = "q"
    is_time_series: bool = False


def get_array_style(name: str) -> ArrayStyle:
    """Return the style of the array `name`. An unlisted name is its own label."""
    is_probability = bool(_PROBABILITY_PATTERN.fullmatch(name))
    is_signed = bool(_SIGNED_PATTERN.fullmatch(name)) and not is_probability
    unsigned_colormap = "twilight" if name in ANGLE_NAMES else "viridis"
    return ArrayStyle(
        label=LABELS.get(name, name),
        unit=_UNITS.get(name),
        colormap="RdBu_r" if is_signed else unsigned_colormap,
        percentiles=(1, 99),
        is_signed=is_signed,
        is_logarithmic=name == "alpha" or is_probability,
        is_probability=is_probability,
    )


def get_quantity(array_name: str, summary: Mapping[str, Any]) -> str:
    """A group's `mean` has the label and the color scale of the array that it averages."""
    if array_name == "mean":
        return str(summary.get("array", array_name))
    return "prediction" if array_name == "tail" else array_name


def list_map_specs(
    shapes: Mapping[str, Sequence[int]],
    summary: Mapping[str, Any],
    row_names_by_array: Mapping[str, Sequence[str] | None] | None = None,
) -> list[MapSpec]:
    """List the maps among the arrays of `shapes`, whose last axis is voxels. The rows of a 2-D
    array are maps if `row_names_by_array` or `summary` names them."""
    specs = []
    for name, shape in shapes.items():
        quantity = get_quantity(name, summary)
        label = LABELS.get(quantity, quantity)
        row_names = (row_names_by_array or {}).get(name)
        row_names = row_names or summary.get(_ROW_NAME_KEYS.get(name, "")) or []
        q_array = _get_q_array_name(name)
        fields: dict[str, Any] = {"array": name, "quantity": quantity}
        fields["q_array"] = q_array if q_array in shapes else None
        if q_array == "q" and "r" in shapes and name not in ("r", "p", "q"):
            fields["q_label"] = "accuracy q"
        if len(shape) == 1:
            if name == "mean":
                label += f": {summary['feature']}" if summary.get("feature") else ""
                label += ", mean across subjects"
            categories = summary.get(_CATEGORY_NAME_KEYS.get(name, "")) or ()
            specs.append(MapSpec(**fields, label=label, categories=tuple(categories)))
        elif (
            len(shape) == 2 and len(row_names) == shape[0] and not _NON_MAP_PATTERN.fullmatch(name)
        ):
            specs += [
                MapSpec(**fields, row=row, label=f"{label}: {row_name}")
                for row, row_name in enumerate(row_names)
            ]
        elif name in _TIME_SERIES_NAMES and "measured" not in shapes:
            specs.append(MapSpec(**fields, label=label, is_time_series=True))
    return specs


def _get_q_array_name(array_name: str) -> str:
    if array_name.startswith("contrast"):
        return "contrast_q"
    return "q" + "".join(re.findall(r"_split$|_unique$", array_name))


def find_map_spec(specs: Sequence[MapSpec], array_name: str, row: int | None) -> MapSpec:
    """Return the map that is the array `array_name`, or its `row`."""
    for spec in specs:
        is_row = row is not None if spec.is_time_series else row == spec.row
        if spec.array == array_name and is_row:
            return spec
    if not (matches := [spec for spec in specs if spec.array == array_name]):
        names = ", ".join(dict.fromkeys(spec.array for spec in specs)) or "none"
        raise InputError(f"{array_name!r} is not a map; the maps are {names}.")
    expected = "a volume index" if matches[0].is_time_series else f"0 to {len(matches) - 1}"
    expected = "none" if row is not None and matches[0].row is None else expected
    raise InputError(f"`row` is {row} for the map {array_name!r}; expected {expected}.")
