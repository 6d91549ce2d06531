"""Checks that the parts of a model file agree with each other."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.spec import SMOOTHING_TIME_CONSTANTS
from cinevox_science.formats.fingerprint import DESCRIPTOR_SIZE
from cinevox_science.geometry.space import Space, has_same_voxels
from cinevox_science.sharing.records import (
    AlignmentRecord,
    GeometryRecord,
    ModelRecord,
    RecordingRecord,
    ReductionRecord,
    SpaceRecord,
)
from cinevox_science.sharing.tensor_file import Tensor, iter_tensor_blocks, load_tensor


def check_model(model: ModelRecord) -> None:
    """Read every tensor once, in blocks."""
    for name in ("spaces", "reductions", "training", "time_constants"):
        _require(bool(getattr(model, name)), f"`{name}` is empty")
    voxel_count = _check_geometry("geometry", model.geometry)
    _check_options(model)
    for label, space in model.spaces.items():
        _check_space(f"spaces.{label}", space)
    expected_layers = {
        "/".join(filter(None, (label, layer))): (label, [layer] if layer else [*space.unit_counts])
        for label, space in sorted(model.spaces.items())
        for layer in (space.unit_counts if model.options.per_layer else [""])
    }
    layers = {n: (r.label, [x.name for x in r.layers]) for n, r in model.reductions.items()}
    _require_equal("the layers of `reductions`", [*layers.items()], [*expected_layers.items()])
    for name, reduction in model.reductions.items():
        _check_reduction(f"reductions.{name}", reduction, model)
    _check_weights(model, voxel_count)
    _check_arrays(model, voxel_count)
    for key, video in model.videos.items():
        if (fingerprint := video.fingerprint) is not None:
            shape = (*fingerprint.shape[:2], DESCRIPTOR_SIZE)
            _check_tensor(f"videos.{key}.fingerprint", fingerprint, shape, "u")
    _check_recordings([*model.training, *model.pool], model)
    if model.alignment:
        _check_alignment(model.alignment, model, voxel_count)
    else:
        _require_equal("the number of subjects", len(model.subjects), 1)
        is_same = all(has_same_voxels(r.space, model.geometry.space) for r in model.training)
        _require(is_same, "the voxels of `training` are not those of `geometry`")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InputError(f"The model file is inconsistent: {problem}.")


def _require_equal(name: str, actual: object, expected: object) -> None:
    _require(actual == expected, f"{name} is {actual!s:.200}; expected {expected!s:.200}")


def _check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    kind: str = "f",
    is_valid: Callable[[Array], Any] = np.isfinite,
) -> None:
    """`kind` is that of a NumPy dtype, and `is_valid` returns a mask of the values."""
    _require_equal(f"the shape of `{name}`", tensor.shape, shape)
    _require_equal(f"the dtype kind of `{name}`", tensor.dtype.kind, kind)
    for block in iter_tensor_blocks(tensor):
        if not (mask := is_valid(block)).all():
            _require(False, f"`{name}` contains {block[~mask][0]}")


def _is_finite_or_nan(values: Array) -> Array:
    return np.asarray(~np.isinf(values))


def _check_geometry(name: str, geometry: GeometryRecord) -> int:
    """Return the voxel count."""
    _check_tensor(f"{name}.positions", geometry.positions, geometry.positions.shape[:1], "i")
    space = geometry.to_space()
    _require_equal(f"`{name}.space`", geometry.space, space.to_description())
    _require(space.kind in ("volume", "surface", "parcels", "array"), f"`kind` is {space.kind!r}")
    sizes = np.full(len(space.positions), np.prod(space.shape))
    for structure, vertex_count in space.vertices.items():
        sizes[space.structures == structure] = vertex_count
    is_inside = bool(((space.positions >= 0) & (space.indices < sizes)).all())
    _require(is_inside, f"`{name}.positions` lie outside the grid")
    return len(space.positions)


def _check_options(model: ModelRecord) -> None:
    options, response = model.options, model.hemodynamics
    _require(1 <= response.peak <= 10, f"the HRF peak is {response.peak:g} s; expected 1 to 10")
    durations = (*response.delays, response.window_seconds)
    _require(all(0 <= d <= 30 for d in durations), f"delays and window are {durations}")
    _require(0 < options.variance <= 1, f"`variance` is {options.variance}")
    modes = (options.hemodynamics == "delays", options.hemodynamics == "none")
    _require_equal(
        "(has delays, is convolved)", (bool(response.delays), response.is_convolved), modes
    )
    time_constants = SMOOTHING_TIME_CONSTANTS if options.smoothing else (0.0,)
    _require_equal("`time_constants`", model.time_constants, time_constants)
    _require(not (options.smoothing and options.per_layer), "`smoothing` excludes `per_layer`")
    labels = [""] if len(model.spaces) == 1 else sorted(model.spaces)
    _require_equal("the labels of `spaces`", list(model.spaces), labels)


def _check_space(name: str, space: SpaceRecord) -> None:
    _require(space.rate > 0, f"`{name}.rate` is {space.rate}")
    if space.columns:
        _require_equal(
            f"the length of `{name}.columns`", len(space.columns), space.layout.column_count
        )
    if space.weights is not None:
        _require_equal(f"the dtype of `{name}.weights`", space.weights.dtype, np.uint8)
        digest = hashlib.sha256()
        for block in iter_tensor_blocks(space.weights):
            digest.update(block.tobytes())
        expected = space.extractor and space.extractor.weights_sha256
        _require_equal(f"the SHA-256 of `{name}.weights`", digest.hexdigest(), expected)


def _check_reduction(name: str, reduction: ReductionRecord, model: ModelRecord) -> None:
    for layer in reduction.layers:
        expected_count = model.spaces[reduction.label].unit_counts[layer.name]
        _require_equal(f"the unit count of {layer.name!r}", layer.units, expected_count)
        _require(min(layer.units, layer.scale) > 0, f"{layer.name!r} has no units or no scale")
    unit_count, count = sum(x.units for x in reduction.layers), reduction.components.shape[0]
    _check_tensor(f"{name}.mean", reduction.mean, (1, unit_count))
    _check_tensor(f"{name}.components", reduction.components, (count, unit_count))
    row_count = max((stop for _, stop in reduction.rows.values()), default=0)
    _check_tensor(f"{name}.scores", reduction.scores, (row_count + 1, count))
    _require(all(0 <= a < b for a, b in reduction.rows.values()), f"`{name}.rows` has no rows")
    videos = {event.video for r in (*model.training, *model.pool) for event in r.events}
    _require_equal(f"the videos of `{name}.rows`", sorted(reduction.rows), sorted(videos))


def _check_weights(model: ModelRecord, voxel_count: int) -> None:
    counts = [reduction.components.shape[0] for reduction in model.reductions.values()]
    counts = counts if model.options.per_layer else [sum(counts)]
    _require_equal("the length of `weights`", len(model.weights), len(counts))
    for index, (weights, count) in enumerate(zip(model.weights, counts, strict=True)):
        shape = (count * max(1, len(model.hemodynamics.delays)), voxel_count)
        _check_tensor(f"weights.{index}", weights, shape, is_valid=_is_finite_or_nan)
    band_count = len(model.reductions) * len(model.time_constants)
    for name in ("mixture", "pool_mixture"):
        if mixture := getattr(model, name):
            count = mixture.penalties.shape[0]
            shapes = (count, band_count), (count, voxel_count)
            _check_tensor(f"{name}.penalties", mixture.penalties, shapes[0], "f", lambda x: x > 0)
            _check_tensor(name, mixture.coefficients, shapes[1], "f", _is_finite_or_nan)


def _check_arrays(model: ModelRecord, voxel_count: int) -> None:
    options, count = model.options, len(model.reductions)
    has_bands = options.ridge == "banded" and count > 1 and not options.per_layer
    is_expected = {
        "alpha": True,
        "cv_r": True,
        "layer_r": options.per_layer,
        "best_layer": options.per_layer,
        "time_constant": options.smoothing,
        "space_weights": has_bands,
        "pool_weight": bool(model.pool),
    }
    _require_equal("`arrays`", sorted(model.arrays), sorted(filter(is_expected.get, is_expected)))
    for name, array in model.arrays.items():
        shape = (count, voxel_count) if name in ("layer_r", "space_weights") else (voxel_count,)
        _check_tensor(f"arrays.{name}", array, shape, is_valid=_is_finite_or_nan)
    for name, choices in (
        ("best_layer", np.arange(count) + 1),
        ("time_constant", np.array(model.time_constants)),
    ):
        values = load_tensor(model.arrays[name]) if name in model.arrays else choices
        is_valid = bool((np.isin(values, choices) | np.isnan(values)).all())
        _require(is_valid, f"`arrays.{name}` has values other than {choices.tolist()}")


def _check_recordings(recordings: Sequence[RecordingRecord], model: ModelRecord) -> None:
    for recording in recordings:
        run = recording.to_run("")
        _require(run.tr > 0, f"a recording's `tr` is {run.tr:g}")
        _require(len(run.volume_indices) > 0, "a recording has no volumes")
        Space.from_stored({"space": recording.space, "positions": np.empty(0)}, np.asarray)
        _require({"voxels", "mask_sha256"} <= recording.space.keys(), "a recording has no voxels")
        for event in run.events:
            _require(event.video in model.videos, f"`videos` lacks {event.video!r}")
            _require(event.start >= 0 < event.duration, f"a recording has the event {event}")


def _check_alignment(alignment: AlignmentRecord, model: ModelRecord, dimension_count: int) -> None:
    _check_recordings(alignment.training, model)
    subjects = sorted({r.subject for r in (*alignment.training, *model.training, *model.pool)})
    _require_equal("the subjects of `transforms`", sorted(alignment.transforms), subjects)
    if alignment.anchors is not None:
        _check_tensor("alignment.anchors", alignment.anchors, (dimension_count,), "i")
    for subject, transform in alignment.transforms.items():
        name = f"alignment.transforms.{subject}"
        voxel_count = _check_geometry(f"{name}.geometry", transform.geometry)
        spaces = [r.space for r in alignment.training if r.subject == subject]
        is_same = all(has_same_voxels(space, transform.geometry.space) for space in spaces)
        _require(bool(spaces) and is_same, f"`{name}.geometry` is not that of its recordings")
        starts, heights, widths = np.array([r[1:] for r in transform.regions]).reshape(-1, 3).T
        edges = [*starts.tolist(), dimension_count]
        _require_equal(f"the dimensions of `{name}`", edges, [0, *widths.cumsum().tolist()])
        _check_tensor(f"{name}.rotations", transform.rotations, (int(heights @ widths),))
        _check_tensor(f"{name}.voxels", transform.voxels, (int(heights.sum()),), "i")
        indices = load_tensor(transform.voxels)
        is_inside = 0 <= indices.min() <= indices.max() < voxel_count
        _require(bool(is_inside), f"`{name}.voxels` exceed the {voxel_count:,} voxels")
