"""The notebook methods of the library's results."""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from cinevox_science.errors import InputError
from cinevox_science.notebook.axes import ArrayInfo, ResultView
from cinevox_science.notebook.result import NotebookResult, PngImage

_MAIN_ARRAYS = ("r", "delta_z", "level", "mean", "mean_amplitude", "isc_after", "cv_r", "design")


class LibraryResult(NotebookResult):
    """The base of `AnalysisResult`, whose fields and properties form the summary."""

    def _build_view(self: Any) -> ResultView:
        from cinevox_science.formats.voxel_coordinates import compute_voxel_coordinates

        arrays, space = self.arrays, self.space
        voxel_count = len(space.positions) if space else None
        names = [f.name for f in fields(self)]
        names += [n for n in dir(type(self)) if isinstance(getattr(type(self), n), property)]
        values = {n: getattr(self, n) for n in names if n not in ("arrays", "notes", "regions")}
        summary = {name: value for name, value in values.items() if _is_plain(value)}
        if reductions := getattr(self, "reductions", None):
            summary["layers"] = list(reductions)
        if labels := getattr(self, "labels", None):
            summary |= {"layers": list(labels.layers), "columns": list(labels.columns)}
        if suffixes := getattr(self, "array_suffixes", None):
            summary["subjects"] = list(suffixes)
        title = type(self).__name__
        return ResultView(
            kind="design" if "design" in arrays else title.lower(),
            title=title,
            summary=summary,
            notes=self.notes,
            regions=self.regions,
            arrays={
                name: ArrayInfo(array.shape, _has_voxels(name, array.shape[-1], voxel_count))
                for name, array in arrays.items()
            },
            load_array=lambda name: _load_array(arrays[name]),
            load_voxel_coordinates=lambda: compute_voxel_coordinates(space) if space else {},
        )

    def plot(self: Any, name: str | None = None) -> PngImage:
        """Plot the array `name`, by default the main one. A map is drawn on the brain."""
        arrays = self._build_view().arrays
        name = name or next((n for n in (*_MAIN_ARRAYS, *arrays) if n in arrays), "")
        if name not in arrays:
            raise InputError(f"`name` is {name!r}; expected an array of {list(arrays)}.")
        if not (arrays[name].has_voxels and len(arrays[name].shape) == 1):
            return PngImage(self._plot_array(name))
        with TemporaryDirectory() as directory:
            self.save_map(name, path := Path(directory, "map.png"))
            return PngImage(path.read_bytes())


def _has_voxels(name: str, width: int, voxel_count: int | None) -> bool:
    return width == voxel_count and not re.match("region_|transform_|aligned_", name)


def _load_array(array: Any) -> Any:
    return np.asarray(array if isinstance(array, np.ndarray) else array[:, :])


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | np.generic)
