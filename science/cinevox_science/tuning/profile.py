"""One voxel's or region's column of a tuning result, with names. Imports no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cinevox_science.arrays import Array

IMAGE_SIDE = 16
"""The row and column count of a receptive field's image, which covers the whole frame."""
CLIP_NAMES = ("clip_video", "clip_start", "clip_duration", "clip_response")
POSITION_NAMES = ("x", "y", "size", "x_error", "y_error", "eccentricity", "polar_angle")


@dataclass(frozen=True)
class Clip:
    """`start` and `duration` are in seconds of `video`, with no hemodynamic delay. `response` is
    the predicted sustained response in z units, relative to the mean of the training video."""

    video: str
    start: float
    duration: float
    response: float


@dataclass(frozen=True)
class ColumnWeight:
    """The predicted sustained response in z units: `weight` per unit of the column, and
    `standardized` per standard deviation in training, if the training features were available."""

    name: str
    weight: float
    standardized: float | None


@dataclass(frozen=True)
class TuningProfile:
    """Values that are NaN in `Tuning` are None or empty here.

    Attributes:
        receptive_field: Rows from the top of the frame, each from the left.
        most, least: The clips with the highest and the lowest response, the extreme first.
        positive_columns, negative_columns: The columns with the largest weights of each sign, in
            descending order of the magnitude of `standardized`, or without it of `weight`.
    """

    selection_r: float | None
    x: float | None
    y: float | None
    size: float | None
    x_error: float | None
    y_error: float | None
    eccentricity: float | None
    polar_angle: float | None
    receptive_field: list[list[float]] | None
    layer_fraction: dict[str, float]
    most: list[Clip]
    least: list[Clip]
    positive_columns: list[ColumnWeight]
    negative_columns: list[ColumnWeight]


@dataclass(frozen=True)
class RowLabels:
    """The names of the rows of `layer_fraction` and of `column_weights`, the standard deviations
    of those columns, and the videos that `clip_video` indexes."""

    layers: Sequence[str]
    columns: Sequence[str]
    column_stds: Sequence[float] | None
    videos: Sequence[str]


def list_row_names(labels: RowLabels, clip_count: int) -> dict[str, list[str]]:
    """Return the names of the rows of each 2-D array of a result."""
    ranks = [f"{side} {rank + 1}" for side in ("most", "least") for rank in range(clip_count)]
    cells = range(IMAGE_SIDE)
    return dict.fromkeys(CLIP_NAMES, ranks) | {
        "receptive_field": [f"row {row} column {column}" for row in cells for column in cells],
        "layer_fraction": list(labels.layers),
        "column_weights": list(labels.columns),
    }


def build_profile(
    values: Mapping[str, Array], labels: RowLabels, column_count: int = 10
) -> TuningProfile:
    """`values` contains each array of a result at one index of its last axis."""
    numbers = {name: float(values.get(name, np.nan)) for name in ("selection_r", *POSITION_NAMES)}
    image, fractions = values["receptive_field"], values["layer_fraction"]
    most, least = _list_clips(values, labels.videos)
    positive_columns, negative_columns = _rank_columns(values, labels, column_count)
    return TuningProfile(
        **{name: None if math.isnan(number) else number for name, number in numbers.items()},
        receptive_field=None if np.isnan(image).any() else image.reshape(IMAGE_SIDE, -1).tolist(),
        layer_fraction={}
        if np.isnan(fractions).any()
        else dict(zip(labels.layers, fractions.tolist(), strict=True)),
        most=most,
        least=least,
        positive_columns=positive_columns,
        negative_columns=negative_columns,
    )


def _rank_columns(
    values: Mapping[str, Array], labels: RowLabels, column_count: int
) -> list[list[ColumnWeight]]:
    """Return the `positive_columns` and the `negative_columns` of a profile."""
    weights, stds = values.get("column_weights", np.empty(0)), labels.column_stds
    effects = weights * stds if stds else weights
    return [
        [
            ColumnWeight(labels.columns[i], float(weights[i]), float(effects[i]) if stds else None)
            for i in np.argsort(-sign * effects)[:column_count]
            if sign * effects[i] > 0
        ]
        for sign in (1, -1)
    ]


def _list_clips(values: Mapping[str, Array], videos: Sequence[str]) -> list[list[Clip]]:
    if "clip_video" not in values:
        return [[], []]
    table = np.column_stack([values[name] for name in CLIP_NAMES])
    return [
        [
            # Times are stored as float32.
            Clip(videos[int(video)], round(start, 3), round(duration, 3), response)
            for video, start, duration, response in half.tolist()
            if not math.isnan(video)
        ]
        for half in np.split(table, 2)
    ]
