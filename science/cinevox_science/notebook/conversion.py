"""Results as pandas and xarray objects."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

from cinevox_science.errors import InputError
from cinevox_science.notebook.axes import VOXEL, Axis, ResultView, describe_axes


def import_optional(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        message = f"This requires {name}. Install it, or the extra `cinevox-client[notebook]`."
        raise ModuleNotFoundError(message, name=name) from error


def flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def find_tables(view: ResultView) -> dict[str, list[dict[str, Any]]]:
    """Return `regions` and each list of mappings in the summary, with flat rows."""
    return {
        name: [dict(flatten_mapping(row)) for row in rows]
        for name, rows in {"regions": view.regions, **view.summary}.items()
        if isinstance(rows, Sequence) and rows and isinstance(rows[0], Mapping)
    }


def build_dataset(view: ResultView, names: Sequence[str]) -> Any:
    xarray = import_optional("xarray")
    _check_names(names, list(view.arrays))
    variables, axes = {}, dict[str, Axis]()
    for name in names or view.arrays:
        dimensions = []
        for axis in describe_axes(view, name):
            # One name cannot denote two axes, or an axis and an array.
            is_free = axes.get(axis.name, axis) == axis and axis.name not in view.arrays
            dimensions.append(axis.name if is_free else f"{name}_{axis.name}")
            axes[dimensions[-1]] = axis
        variables[name] = dimensions, view.load_array(name)
    coordinates: dict[str, Any] = {name: list(axis.labels) for name, axis in axes.items()}
    for dimension, axis in axes.items():
        others = view.load_voxel_coordinates() if dimension == VOXEL else axis.coordinates
        coordinates |= {n: (dimension, v) for n, v in others.items() if n not in variables}
    scalars = {k: v for k, v in flatten_mapping(view.summary) if type(v) in (int, float, str)}
    attributes = {**scalars, "title": view.title, "notes": "\n".join(view.notes)}
    return xarray.Dataset(variables, coordinates, attributes)


def build_frame(view: ResultView, name: str | None) -> Any:
    pandas, tables = import_optional("pandas"), find_tables(view)
    if name is None:
        last_axes = {n: describe_axes(view, n) for n in view.arrays}
        maps = [n for n, axes in last_axes.items() if [axis.name for axis in axes] == [VOXEL]]
        if maps and view.kind != "design":
            columns = {**view.load_voxel_coordinates(), **{n: view.load_array(n) for n in maps}}
            return pandas.DataFrame(columns).rename_axis(VOXEL)
        if not (name := "design" if view.kind == "design" else next(iter(view.arrays), None)):
            return pandas.Series(dict(flatten_mapping(view.summary)), name=view.title)
    _check_names([name], [*view.arrays, *tables])
    if name not in view.arrays:
        frame = pandas.DataFrame(tables[name])
        return frame.set_index("region") if name == "regions" else frame
    indices = [_build_index(pandas, axis) for axis in describe_axes(view, name)]
    values = view.load_array(name)
    if values.ndim == 1:
        return pandas.Series(values, *indices, name=name)
    return pandas.DataFrame(values, *indices)


def _build_index(pandas: Any, axis: Axis) -> Any:
    """Times restart in each run, so `run` is their outer level."""
    if runs := axis.coordinates.get("run"):
        return pandas.MultiIndex.from_arrays([runs, axis.labels], names=["run", axis.name])
    return pandas.Index(axis.labels, name=axis.name)


def _check_names(names: Sequence[str], known_names: Sequence[str]) -> None:
    if unknown_names := [name for name in names if name not in known_names]:
        expected = ", ".join(known_names) or "no arrays"
        raise InputError(f"The result has no {unknown_names[0]!r}; it has {expected}.")
