"""The values of one feature space for several videos."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinevox_science.arrays import Array, Matrix
from cinevox_science.errors import InputError
from cinevox_science.features.extractor import Extractor, Media
from cinevox_science.features.layout import FeatureLayout
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.fingerprint import get_or_compute_fingerprint

DEFAULT_LAYER = "features"


@dataclass(frozen=True)
class FeatureSource:
    """The extractor of a `FeatureSet` and its inputs by video name, which maps require.
    `weights` are the bytes of trained or imported weights, which a saved model includes."""

    spec: FeatureSpec
    extractor: Extractor
    media: Mapping[str, Media]
    weights: Array | None = None


class FeatureSet:
    """The values of one feature space for several videos.

    Args:
        values: For each video's name, an array (row_count, unit_count), or a mapping from layer
            names to such arrays. All videos must have the same layers and unit counts.
        rate: Rows per second.
        offset: Time of row 0, in seconds; row k is centered on `offset + k / rate`. By default
            row k covers the interval from `k / rate` to `(k + 1) / rate`.
        baseline: The features while no video is shown: (unit_count,), or a mapping of such arrays
            by layer. Zero by default.
        durations: Each video's duration in seconds; `row_count / rate` by default.
        digests: Each video's content hash, which identifies one video under two names. By default
            `values` are hashed.
        origin: The extractor and its options. A model rejects features of another origin.
        source: Set by `extract_features`. Its videos are recognized by their frames too.
        columns: The names of the units, if there is one layer.
        categorical: Set by `load_features`, as in `FeatureLayout`.
        is_tabular: Whether the columns may have different units. They are then scaled before the
            PCA, which retains all components of a narrow space. True unless there is an `origin`.
        retains_all_components: Whether the PCA treats the space as tabular, without scaling its
            columns. For one layer of up to `MAX_UNREDUCED_UNIT_COUNT` units of the same kind.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        rate: float = 1.0,
        offset: float | None = None,
        baseline: Any = None,
        *,
        durations: Mapping[str, float] | None = None,
        digests: Mapping[str, str] | None = None,
        origin: str = "",
        source: FeatureSource | None = None,
        columns: Sequence[str] = (),
        categorical: Sequence[str] = (),
        is_tabular: bool | None = None,
        retains_all_components: bool = False,
    ) -> None:
        if not (values and 0 < rate < np.inf and np.isfinite(offset or 0)):
            raise InputError(
                "A FeatureSet requires at least one video, a positive `rate` and a finite "
                f"`offset`; got {len(values)} videos, rate={rate} and offset={offset}."
            )
        # Extracted features were validated as they were written, and may exceed the memory.
        self.values: Mapping[str, Mapping[str, Matrix]] = (
            values if source else {n: _to_layers(f"values[{n!r}]", v) for n, v in values.items()}
        )
        self.rate, self.offset, self.origin = rate, 0.5 / rate if offset is None else offset, origin
        self.source, self.columns, self.categorical = source, tuple(columns), tuple(categorical)
        self.is_tabular = not origin if is_tabular is None else is_tabular
        self.retains_all_components = retains_all_components
        self.unit_counts = _count_units(next(iter(self.values.values())))
        if self.columns and [len(self.columns)] != list(self.unit_counts.values()):
            raise InputError(f"`columns` has {len(self.columns)} names; got {self.unit_counts}.")
        if baseline is None:
            baseline = {layer: np.zeros(count) for layer, count in self.unit_counts.items()}
        self.baseline = _to_layers("baseline", baseline, is_single_row=True)
        for name, layers in (*self.values.items(), ("baseline", self.baseline)):
            if _count_units(layers) != self.unit_counts:
                raise InputError(
                    f"{name!r} has the unit counts {_count_units(layers)}; expected "
                    f"{self.unit_counts}, as in the first video."
                )
        self.durations = durations or {name: self.count_rows(name) / rate for name in values}
        self.digests = digests or {
            name: compute_digest(layers) or name for name, layers in self.values.items()
        }
        # Computed now, since the files may be deleted before a model is fitted.
        fingerprints = {
            name: get_or_compute_fingerprint(media.path, media.duration, self.digests[name])
            for name, media in (source.media if source else {}).items()
        }
        self.fingerprints = {name: f for name, f in fingerprints.items() if f is not None}

    @property
    def layout(self) -> FeatureLayout:
        unit_count = sum(self.unit_counts.values())
        return FeatureLayout(self.rate, self.offset, unit_count, self.columns, self.categorical)

    def count_rows(self, video: str) -> int:
        return next(iter(self.values[video].values())).shape[0]

    def __repr__(self) -> str:
        return f"FeatureSet(videos={list(self.values)}, units={self.unit_counts}, rate={self.rate})"


def _to_layers(name: str, values: Any, is_single_row: bool = False) -> dict[str, Matrix]:
    """Validate one video's arrays. Stored arrays are not read."""
    layers = dict(values) if isinstance(values, Mapping) else {DEFAULT_LAYER: values}
    for layer, matrix in layers.items():
        is_array = hasattr(matrix, "__array__") or not hasattr(matrix, "shape")
        if not is_array:
            continue
        array = np.asarray(matrix)
        if array.ndim == 1:
            array = array[None] if is_single_row else array[:, None]
        if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "biuf":
            raise InputError(
                f"{name} must be numeric, with shape (row_count, unit_count); got {array.dtype} "
                f"with shape {array.shape}."
            )
        with np.errstate(over="ignore"):
            layers[layer] = array if array.dtype == np.float16 else array.astype("f4", copy=False)
        if not (is_finite := np.isfinite(layers[layer])).all():
            row, column = np.argwhere(~is_finite)[0]
            raise InputError(f"{name} has {array[row, column]} at row {row}, column {column}.")
    row_counts = {matrix.shape[0] for matrix in layers.values()}
    if len(row_counts) != 1 or (is_single_row and row_counts != {1}):
        expected = "one row" if is_single_row else "the same row count"
        raise InputError(f"Each layer of {name} must have {expected}; got {sorted(row_counts)}.")
    return layers


def _count_units(layers: Mapping[str, Matrix]) -> dict[str, int]:
    return {layer: matrix.shape[1] for layer, matrix in layers.items()}


def compute_digest(layers: Mapping[str, Matrix]) -> str:
    """Hash the values. Returns "" unless all are NumPy arrays."""
    if not all(isinstance(matrix, np.ndarray) for matrix in layers.values()):
        return ""
    digest = hashlib.sha256()
    for _, matrix in sorted(layers.items()):
        digest.update(np.ascontiguousarray(matrix[:, :]).data)
    return digest.hexdigest()
