"""The dimensions and coordinates of a result's arrays."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.formats.gates import GATE_FRAME_RATE

VOXEL = "voxel"
# By pattern of array names: the dimension of the first axis, and of the second unless it is voxels.
_DIMENSIONS = {
    "prediction|measured": ("time",),
    "tail": ("tail_time",),
    "accumulation": ("window",),
    "layer_r|layer_fraction": ("layer",),
    "run_r": ("run_index",),
    "fold_cv_r": ("fold",),
    r"space_weights|\w+_(split|unique)": ("feature_space",),
    "weights": ("regressor",),
    "amplitude": ("stimulus",),
    "region_amplitude": ("stimulus", "region"),
    "set_amplitude": ("set",),
    "contrast(_[tpq])?": ("contrast_name",),
    r"subject_isc_\w+": ("subject",),
    "receptive_field": ("grid_cell",),
    "column_weights": ("column",),
    r"clip_\w+": ("clip",),
    "similarity|rank": ("observed_window", "predicted_window"),
    "(cnn_)?loss": ("epoch",),
}
_DESIGN_DIMENSIONS = {
    "design|regressors|times|run": ("volume", "regressor"),
    "responses": ("volume", VOXEL),
    "nuisance|confounds": ("volume",),
    "band|delay|weights": ("regressor", VOXEL),
    "alpha": (VOXEL,),
    "penalties": ("candidate", "band_index"),
    "mixture": ("candidate", VOXEL),
    "pool_design": ("pool_volume", "regressor"),
    "pool_responses": ("pool_volume", VOXEL),
    "pool_penalties": ("pool_candidate", "band_index"),
    "pool_mixture": ("pool_candidate", VOXEL),
}
# By dimension: the summary key of its labels.
_LABEL_KEYS = {
    "layer": "layers",
    "feature_space": "features",
    "stimulus": "stimuli",
    "set": "sets",
    "column": "columns",
    "subject": "subjects",
}


@dataclass(frozen=True)
class ArrayInfo:
    """`rows` and `columns` label the first and the last axis. `has_voxels` is whether the last
    axis is the voxels of the result's space."""

    shape: tuple[int, ...]
    has_voxels: bool
    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None


@dataclass(frozen=True)
class ResultView:
    """What the client and the library both know of a result. Names are those of the HTTP API."""

    kind: str
    title: str
    summary: Mapping[str, Any]
    notes: Sequence[str]
    regions: Sequence[Mapping[str, Any]]
    arrays: Mapping[str, ArrayInfo]
    load_array: Callable[[str], Array]
    load_voxel_coordinates: Callable[[], Mapping[str, Array]]


@dataclass(frozen=True)
class Axis:
    """`labels` index the dimension `name`; `coordinates` are further values along it."""

    name: str
    labels: Sequence[Any]
    coordinates: Mapping[str, Sequence[Any]] = field(default_factory=dict)


def describe_axes(view: ResultView, name: str) -> list[Axis]:
    """An axis that no table lists is named after its array, and labeled by index."""
    array = view.arrays[name]
    table = _DESIGN_DIMENSIONS if view.kind == "design" else _DIMENSIONS
    names = next((names for key, names in table.items() if re.fullmatch(key, name)), ())
    if view.kind == "features":
        names = ("time", f"{name}_unit")
    defaults = (f"{name}_row", f"{name}_column")
    dimensions = [*names, *defaults[len(names) :]][: len(array.shape)]
    if array.has_voxels:
        dimensions[-1] = VOXEL
    all_labels = [array.rows, array.columns][-len(array.shape) :]
    return [
        Axis(dimension, labels) if labels else _build_axis(view, dimension, size)
        for dimension, size, labels in zip(dimensions, array.shape, all_labels, strict=True)
    ]


def _build_axis(view: ResultView, dimension: str, size: int) -> Axis:
    summary, indices = view.summary, np.arange(size)
    labels = summary.get(_LABEL_KEYS.get(dimension, ""))
    if view.kind == "features":
        row_times = summary.get("offset", 0) + indices / summary.get("rate", 1)
        labels = row_times.tolist() if dimension == "time" else summary.get("columns")
    elif dimension == "time" and "runs" in summary:
        runs = summary["runs"]
        times = [run.get("start", 0) + np.arange(run["volumes"]) * run["tr"] for run in runs]
        run_indices = np.repeat(np.arange(len(runs)), [*map(len, times)])
        return Axis(dimension, np.concatenate(times).tolist(), {"run": run_indices.tolist()})
    elif dimension in ("time", "tail_time"):
        start_index = view.arrays["prediction"].shape[0] if dimension == "tail_time" else 0
        labels = ((start_index + indices) * summary["tr"]).tolist()
    elif dimension == "window":
        labels = ((indices + 1) / GATE_FRAME_RATE).tolist()
    elif dimension == "epoch":
        labels = range(1, size + 1)
    elif dimension == "region":
        labels = [row["region"] for row in view.regions]
    elif dimension == "run_index":
        recordings = [", ".join(run["recordings"]) for run in summary["runs"]]
        return Axis(dimension, range(size), {"recordings": recordings})
    elif dimension == "band_index":
        bands = summary["bands"]
        coordinates = {f"band_{k}": [band[k] for band in bands] for k in ("name", "time_constant")}
        return Axis(dimension, range(size), coordinates)
    is_labeled = isinstance(labels, Sequence) and len(labels) == size
    return Axis(dimension, labels if labels and is_labeled else range(size))
