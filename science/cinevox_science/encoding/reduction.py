"""Two-stage PCA (Eq. 5): within each layer, then across layers, collapsed into one basis.

There are usually far fewer rows than units, so each layer's components come from its row-by-row
Gram matrix. Features are read twice, one block of units at a time, and never loaded in full.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from cinevox_science.arrays import (
    BLOCK_ELEMENT_COUNT,
    Array,
    Matrix,
    MemorySink,
    Sink,
    iter_column_blocks,
)
from cinevox_science.compute.blocks import map_within_memory
from cinevox_science.compute.device import get_device, to_device, to_numpy
from cinevox_science.compute.linalg import SMALL_ROW_COUNT, add_gram, matmul
from cinevox_science.compute.threads import map_in_threads, prefetch_items
from cinevox_science.encoding.eigenvectors import compute_leading_eigenvectors, uses_exact_solver
from cinevox_science.errors import InputError
from cinevox_science.features.layout import MAX_UNREDUCED_UNIT_COUNT
from cinevox_science.progress import Progress, ignore_progress

LayerFeatures = Mapping[str, Matrix]
"""One video's features: {layer: (row_count, unit_count)}."""

# Gives blocks of 8,192 units. The basis is written and read in the same blocks, without copies.
_BLOCK_ROW_COUNT = BLOCK_ELEMENT_COUNT // 8192
# Tabular columns are scaled so that the baseline, which is the last row, is at most this far from
# their mean. Otherwise the onset response of a nearly constant column would set all penalties.
_MAX_BASELINE_DISTANCE = 30


@dataclass(frozen=True)
class LayerStatistics:
    """`units` is the layer's unit count, and `scale` multiplies the centered units. `components`
    is the first-stage component count, and `explained` their fraction of the layer's variance.
    If units are scaled singly, `max_norm` is the largest norm of a training row's scores."""

    name: str
    units: int
    scale: float
    components: int
    explained: float
    max_norm: float | None = None


@dataclass(frozen=True)
class Basis:
    """`mean` is (1, unit_count) and `components` is Bᵀ, (component_count, unit_count), with the
    layers concatenated. The components are orthonormal and apply to the centered, scaled units.
    For tabular features they include each unit's own scale, and are not orthonormal."""

    layers: tuple[LayerStatistics, ...]
    mean: Matrix
    components: Matrix

    def iter_unit_blocks(
        self, progress: Progress, row_count: int = 0
    ) -> Iterator[tuple[LayerStatistics, slice, slice]]:
        """Yield blocks of units as (layer, slice of the layer, slice of the basis). Blocks are
        narrower if the caller allocates a large `row_count` per unit."""
        offset = 0
        for layer in self.layers:
            for units in iter_column_blocks(layer.units, max(row_count, _BLOCK_ROW_COUNT)):
                yield layer, units, slice(offset + units.start, offset + units.stop)
                progress((offset + units.stop) / self.components.shape[1])
            offset += layer.units


@dataclass(frozen=True)
class _CenteredBlock:
    """`training` and `held_out` are (unit_count, row_count), minus the training `mean` and times
    any unit `scales`. Those two are (unit_count, 1)."""

    training: Tensor
    held_out: Tensor
    mean: Tensor
    scales: Tensor | None


class _BlockReader:
    """Reads the layers of `videos` in centered blocks of units. `progress` counts two passes."""

    def __init__(
        self,
        videos: Sequence[LayerFeatures],
        training_mask: Array,
        scale_units: bool,
        progress: Progress,
    ) -> None:
        self.unit_counts = {name: matrix.shape[1] for name, matrix in videos[0].items()}
        self.training_row_count = int(training_mask.sum())
        self._videos, self._training_mask, self._scale_units = videos, training_mask, scale_units
        self._progress, self._read_unit_count = progress, 0

    def map_blocks[R](self, layer: str, function: Callable[[_CenteredBlock], R]) -> Iterator[R]:
        """Yield `function` of each block of `layer`; see `map_within_memory`."""

        def process_units(parts: Sequence[Array], units: slice) -> R:
            return function(self._center_block([part[:, units] for part in parts], layer))

        unit_slices = iter_column_blocks(self.unit_counts[layer], _BLOCK_ROW_COUNT)
        blocks = ([video[layer][:, units] for video in self._videos] for units in unit_slices)
        for parts in prefetch_items(blocks):
            unit_count, bytes_per_unit = parts[0].shape[1], 12 * len(self._training_mask)
            process_part = partial(process_units, parts)
            yield from map_within_memory(process_part, slice(0, unit_count), bytes_per_unit)
            self._read_unit_count += unit_count
            self._progress(self._read_unit_count / (2 * sum(self.unit_counts.values())))

    def _center_block(self, parts: Sequence[Array], layer: str) -> _CenteredBlock:
        """Subtracting row 0 before the mean makes constant units exactly zero."""
        training, held_out = _split_rows(parts, self._training_mask)
        first_row = training[:, :1].clone()
        offset = training.sub_(first_row).mean(1, keepdim=True)
        training.sub_(offset)
        held_out.sub_(first_row + offset)
        scales = None
        if self._scale_units:
            scales = _compute_unit_scales(training, self.unit_counts[layer])
            if held_out.numel():
                scales.clamp_(max=_MAX_BASELINE_DISTANCE / held_out[:, -1:].abs())
            training.mul_(scales)
            held_out.mul_(scales)
        return _CenteredBlock(training, held_out, first_row + offset, scales)


def fit_basis(
    videos: Sequence[LayerFeatures],
    training_mask: Array | None = None,
    *,
    variance: float = 0.9,
    scale_layers: bool = True,
    use_second_stage: bool = True,
    is_tabular: bool = False,
    scale_units: bool = True,
    sink: Sink | None = None,
    progress: Progress = ignore_progress,
) -> tuple[Basis, Array]:
    """Return the basis, and the scores (row_count, component_count) of the concatenated videos.

    Args:
        videos: Each video's features.
        training_mask: (row_count,), the rows to which the basis is fitted; all by default.
        variance: The fraction of variance that each stage retains.
        scale_layers: Whether each layer is first scaled to a total variance of 1.
        use_second_stage: Whether the layers' components are reduced by a second PCA.
        is_tabular: With `scale_layers`, each unit is first scaled by `_compute_unit_scales`. A
            layer of up to `MAX_UNREDUCED_UNIT_COUNT` units retains all of its components.
        scale_units: False omits that scaling of each unit.
        sink: Receives `Basis.components`.
        progress: Receives the completed fraction.
    """
    sink = sink or MemorySink()
    row_count = sum(next(iter(video.values())).shape[0] for video in videos)
    training_mask = np.ones(row_count, bool) if training_mask is None else training_mask
    scale_units = scale_units and is_tabular and scale_layers
    reader = _BlockReader(videos, training_mask, scale_units, progress)
    if (training_row_count := reader.training_row_count) < 2:
        raise InputError(f"PCA requires at least 2 training rows; got {training_row_count}.")

    layers, layer_scores, singular_values = [], [], []
    is_narrow = {
        name: is_tabular and n <= MAX_UNREDUCED_UNIT_COUNT for name, n in reader.unit_counts.items()
    }
    for name, unit_count in reader.unit_counts.items():
        is_tall = is_tabular and unit_count < training_row_count
        eigenvalues, eigenvectors, trace = _decompose_layer(
            reader, name, 1 if is_narrow[name] else variance, is_tall
        )
        scale = (trace / (training_row_count - 1)) ** -0.5 if scale_layers else 1.0
        fraction = float(eigenvalues.sum()) / trace
        singular_values.append(eigenvalues.sqrt())
        layer_scores.append(eigenvectors.mul_(singular_values[-1] * scale))
        max_norm = float(layer_scores[-1].norm(dim=1).max()) if scale_units else None
        layers.append(
            LayerStatistics(name, unit_count, scale, len(eigenvalues), fraction, max_norm)
        )

    stacked = torch.cat(layer_scores, 1).contiguous()
    del layer_scores, eigenvectors
    if is_tabular and (len(layers) == 1 or any(is_narrow.values())):
        use_second_stage = False
    axes = (
        _fit_axes(stacked, variance)
        if use_second_stage
        else torch.eye(stacked.shape[1]).to(stacked)
    )
    # Approximate eigenvectors give a valid basis, but its scores must be recomputed. So must those
    # of tabular features, whose weakest components amplify rounding errors.
    is_exact = uses_exact_solver(training_row_count) and not is_tabular
    held_out_scores = stacked.new_zeros(row_count - training_row_count, axes.shape[1])
    shape = training_row_count, axes.shape[1]
    training_scores = matmul(stacked, axes) if is_exact else stacked.new_zeros(shape)

    means, component_counts = [], [layer.components for layer in layers]
    splits = stacked.split(component_counts, 1), axes.split(component_counts), singular_values
    for layer, first_stage_scores, layer_axes, norms in zip(layers, *splits, strict=True):
        mixing = matmul(first_stage_scores, layer_axes / (layer.scale * norms[:, None] ** 2))
        blocks = reader.map_blocks(layer.name, partial(_compute_components, mixing, not is_exact))
        for components, mean, held_out_term, training_term in blocks:
            held_out_scores.add_(held_out_term, alpha=layer.scale)
            if training_term is not None:
                training_scores.add_(training_term, alpha=layer.scale)
            sink.append(components)
            means.append(mean)
    scores = np.empty((row_count, axes.shape[1]), np.float32)
    scores[training_mask] = to_numpy(training_scores)
    scores[~training_mask] = to_numpy(held_out_scores)
    return Basis(tuple(layers), np.hstack(means), sink.finish()), scores


def _decompose_layer(
    reader: _BlockReader, name: str, variance: float, is_tall: bool
) -> tuple[Tensor, Tensor, float]:
    """Return the leading eigenvalues and eigenvectors of the layer's row-by-row Gram matrix, and
    its trace. With `is_tall` they are derived from the unit-by-unit matrix."""
    size, units = reader.unit_counts[name] if is_tall else reader.training_row_count, None
    gram = torch.zeros(size, size, device=get_device())
    if is_tall:
        units = torch.cat([*reader.map_blocks(name, lambda block: block.training)])
        add_gram(gram, units.T)
    else:
        list(reader.map_blocks(name, lambda block: add_gram(gram, block.training)))
    if not 0 < (trace := float(gram.diagonal().double().sum())) < np.inf:
        raise InputError(
            f"Layer {name!r} has total variance {trace:g} over {reader.training_row_count} "
            "training rows; PCA requires finite features that are not constant."
        )
    eigenvalues, eigenvectors = compute_leading_eigenvectors(gram, variance)
    if units is not None:
        eigenvectors = matmul(units.T, eigenvectors / eigenvalues.sqrt())
    return eigenvalues, eigenvectors, trace


def _compute_components(
    mixing: Tensor, score_training: bool, block: _CenteredBlock
) -> tuple[Array, Array, Tensor, Tensor | None]:
    """Return the block's columns of `Basis.components` and of `Basis.mean`, and its terms of the
    held-out and training scores. `mixing` is (training_row_count, component_count)."""
    components = matmul(block.training, mixing)
    return (
        to_numpy(components if block.scales is None else components * block.scales).T,
        to_numpy(block.mean).T,
        matmul(block.held_out.T, components),
        matmul(block.training.T, components) if score_training else None,
    )


def project_features(
    basis: Basis, videos: Sequence[LayerFeatures], progress: Progress = ignore_progress
) -> list[Array]:
    """Return each video's scores (row_count, component_count), in one pass over the basis."""
    row_counts = [video[basis.layers[0].name].shape[0] for video in videos]
    scores = torch.zeros(sum(row_counts), basis.components.shape[0], device=get_device())
    row_mask, mean = np.ones(sum(row_counts), bool), to_device(basis.mean[:, :], copy=False).T

    def project_units(layer: LayerStatistics, offset: int, units: slice) -> Tensor:
        columns = slice(offset + units.start, offset + units.stop)
        block = _split_rows([video[layer.name][:, units] for video in videos], row_mask)[0]
        components = to_device(basis.components[:, columns], copy=False)
        return matmul(block.sub_(mean[columns]).T, components.T).mul_(layer.scale)

    def project_block(unit_block: tuple[LayerStatistics, slice, slice]) -> Tensor:
        layer, units, columns = unit_block
        project_part = partial(project_units, layer, columns.start - units.start)
        return reduce(Tensor.add_, map_within_memory(project_part, units, 8 * sum(scores.shape)))

    # With few rows, memory-mapping the basis takes half the time and uses one core per block.
    map_blocks = map_in_threads if sum(row_counts) <= SMALL_ROW_COUNT else map
    for block_scores in map_blocks(project_block, basis.iter_unit_blocks(progress)):
        scores += block_scores
    return np.split(to_numpy(scores), np.cumsum(row_counts)[:-1])


def _split_rows(parts: Sequence[Array], row_mask: Array) -> list[Tensor]:
    """Return the rows of the concatenated `parts` inside and outside `row_mask`, each as float32
    (unit_count, row_count). A part is copied to the device whole, in its stored order and dtype."""
    sizes, offsets = (int(row_mask.sum()), int((~row_mask).sum())), [0, 0]
    outputs = [torch.empty(parts[0].shape[1], size, device=get_device()) for size in sizes]
    for part in parts:
        units, mask = to_device(part.T, None, copy=False), row_mask[sum(offsets) :][: len(part)]
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(mask)) + 1, len(part)]):
            index = int(not mask[start])
            columns = slice(offsets[index], offsets[index] + stop - start)
            outputs[index][:, columns] = units[:, start:stop]
            offsets[index] = columns.stop
    return outputs


def _compute_unit_scales(block: Tensor, unit_count: int) -> Tensor:
    """Return a factor for each centered unit in `block`, as a column; 0 for a constant unit.

    A unit gets the variance (mean absolute deviation / standard deviation)² / 4, which does not
    depend on its measurement scale. That is a 0/1 indicator's own variance, so hundreds of rare
    labels are not amplified as by z-scoring. The minimum is 1 / `unit_count` of the layer, so
    a layer of a few units is z-scored.
    """
    magnitudes = block.abs()
    deviations = magnitudes.mean(1, keepdim=True)
    # The division keeps the squares within the range of float32.
    ratios = magnitudes.div_(deviations).square_().mean(1, keepdim=True)
    variances = (0.25 / ratios).clamp(min=1 / unit_count)
    return ((variances / ratios).sqrt() / deviations).nan_to_num(0, posinf=0)


def _fit_axes(scores: Tensor, variance: float) -> Tensor:
    """Return the principal axes (column_count, component_count) of centered `scores`, from the
    smaller of their two Gram matrices."""
    is_tall = scores.shape[1] <= scores.shape[0]
    gram = scores.new_zeros(min(scores.shape), min(scores.shape))
    add_gram(gram, scores if is_tall else scores.T)
    eigenvalues, eigenvectors = compute_leading_eigenvectors(gram, variance)
    return eigenvectors if is_tall else matmul(scores.T, eigenvectors / eigenvalues.sqrt())
