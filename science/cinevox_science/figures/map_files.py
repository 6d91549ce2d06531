"""A map of an analysis result as a figure file, for the library."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from cinevox_science.arrays import Array, Matrix
from cinevox_science.errors import InputError
from cinevox_science.figures.brain import plot_map
from cinevox_science.figures.layout import build_layout
from cinevox_science.figures.rendering import PRINT_DPI, FigureFormat, use_output_format
from cinevox_science.figures.scale import ScaleOptions
from cinevox_science.figures.style import find_map_spec, list_map_specs
from cinevox_science.figures.views import ViewOptions
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import Space

_ROW_NAME_FIELDS = {"amplitude": "stimuli", "set_amplitude": "sets", "column_weights": "columns"}


def write_map_figure(
    path: Path,
    arrays: Mapping[str, Matrix],
    summary: Mapping[str, Any],
    space: Space,
    name: str,
    *,
    row: int | None = None,
    atlas: Atlas | None = None,
    dpi: int = PRINT_DPI,
    **options: Any,
) -> None:
    """Write the array `name`, or its `row`, in the format of the suffix of `path`.

    `options` are the fields of `ScaleOptions` and `ViewOptions`.
    """
    if (format := path.suffix.removeprefix(".")) not in get_args(FigureFormat):
        raise InputError(f"`path` is {path}; expected the suffix .png, .svg or .pdf.")
    shapes = {key: a.shape for key, a in arrays.items() if a.shape[-1] == len(space.positions)}
    row_names = {key: summary.get(field) for key, field in _ROW_NAME_FIELDS.items()}
    contrast_names = [contrast.get("name", "") for contrast in summary.get("contrasts") or ()]
    row_names |= {key: contrast_names for key in shapes if key.startswith("contrast")}
    spec = find_map_spec(list_map_specs(shapes, summary, row_names), name, row)

    def get_values(array_name: str) -> Array:
        array = arrays[array_name]
        if row is None or len(array.shape) == 1:
            return np.asarray(array)
        return np.asarray(array[row : row + 1, :][0])

    scale_names = {field.name for field in fields(ScaleOptions)} & options.keys()
    scale_options = ScaleOptions(**{key: options.pop(key) for key in scale_names})
    q_values = get_values(spec.q_array) if spec.q_array else None
    layout, view_options = build_layout(space, atlas), ViewOptions(**options)
    with use_output_format(cast(FigureFormat, format), dpi):
        content = plot_map(get_values(name), spec, layout, scale_options, view_options, q_values)
    path.write_bytes(content)
