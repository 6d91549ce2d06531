"""Reduce one feature space by PCA. Models of the same videos share the result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.arrays import Array, Matrix, Sink
from cinevox_science.encoding.eigenvectors import RANDOMIZED_RANKS, uses_exact_solver
from cinevox_science.encoding.hemodynamics import FeatureScores
from cinevox_science.encoding.reduction import Basis, fit_basis, project_features
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.progress import Progress, ignore_progress

_MAX_EXTRAPOLATION = 30


@dataclass(frozen=True, kw_only=True, repr=False)
class Reduction(AnalysisResult):
    """A PCA basis, and the scores of the videos that it was fitted on.

    Attributes:
        scores: (row_count + 1, component_count): the videos' rows, then the baseline's.
        rows: Each video's (start, stop) in `scores`.
        rate, offset: As in `FeatureSet`.
    """

    basis: Basis
    scores: Matrix
    rows: Mapping[str, tuple[int, int]]
    rate: float
    offset: float
    training_seconds: float

    @property
    def components(self) -> int:
        return self.basis.components.shape[0]

    @property
    def layer_components(self) -> dict[str, int]:
        return {layer.name: layer.components for layer in self.basis.layers}

    def load_training_scores(self) -> FeatureScores:
        scores = np.require(self.scores[:, :], requirements="W")
        by_video = {video: scores[start:stop] for video, (start, stop) in self.rows.items()}
        return FeatureScores(by_video, scores[-1:], self.offset, self.rate)

    def project_videos(
        self, features: FeatureSet, videos: Sequence[str], progress: Progress
    ) -> FeatureScores:
        inputs = [*(features.values[video] for video in videos), features.baseline]
        *scores, baseline = project_features(self.basis, inputs, progress)
        by_video = dict(zip(videos, scores, strict=True))
        for video, rows in by_video.items():
            self._check_range(video, rows)
        return FeatureScores(by_video, baseline, self.offset, self.rate)

    def _check_range(self, video: str, scores: Array) -> None:
        """Scaling amplifies a column that was nearly constant in training without limit."""
        if not (max_norm := math.hypot(*(layer.max_norm or 0 for layer in self.basis.layers))):
            return
        ratios = np.linalg.norm(scores, axis=1) / max_norm
        if ratios.max() > _MAX_EXTRAPOLATION:
            raise InputError(
                f"At second {self.offset + ratios.argmax() / self.rate:g} of {video!r}, the "
                f"features are {ratios.max():,.0f} times as far from their training mean as any "
                f"training row; the limit is {_MAX_EXTRAPOLATION}. A column is nearly constant in "
                "training, or changes its unit between videos. Remove or correct it, or use "
                'scaling="none" if all columns share a unit.'
            )


def reduce_features(
    features: FeatureSet,
    training_rows: Sequence[tuple[str, int, int]],
    *,
    variance: float,
    scaling: str,
    layer: str | None = None,
    sink: Sink | None = None,
    progress: Progress = ignore_progress,
) -> Reduction:
    """Fit a PCA within each layer and then across layers, or of `layer` alone.

    Args:
        features: The videos to score.
        training_rows: (video, start, stop) of the rows that determine the basis.
        variance: The fraction of the variance that each stage retains.
        scaling: "layer" scales each layer to a total variance of 1; "none" does not.
    """
    videos = sorted(features.values)
    edges = list(accumulate(map(features.count_rows, videos), initial=0))
    rows = dict(zip(videos, pairwise(edges), strict=True))
    # The baseline is the last row. It is scored, but does not determine the basis.
    training_mask = np.zeros(edges[-1] + 1, bool)
    for video, start, stop in training_rows:
        training_mask[slice(*rows[video])][start:stop] = True
    inputs = [*(features.values[video] for video in videos), features.baseline]
    layers = [layer] if layer else features.unit_counts
    is_tabular = features.is_tabular or features.retains_all_components
    basis, scores = fit_basis(
        [{name: values[name] for name in layers} for values in inputs],
        training_mask,
        variance=variance,
        scale_layers=scaling == "layer",
        use_second_stage=not layer,
        is_tabular=is_tabular,
        scale_units=features.is_tabular,
        sink=sink,
        progress=progress,
    )
    row_count = int(training_mask.sum())
    gram_size = min(row_count, max(features.unit_counts.values())) if is_tabular else row_count
    return Reduction(
        basis=basis,
        scores=scores,
        rows=rows,
        rate=features.rate,
        offset=features.offset,
        training_seconds=row_count if features.rate == 1 else row_count / features.rate,
        notes=[]
        if uses_exact_solver(gram_size)
        else _list_solver_notes(basis, row_count, variance),
    )


def _list_solver_notes(basis: Basis, row_count: int, variance: float) -> list[str]:
    return [
        f"With {row_count:,} training rows, the PCA used a seeded randomized solver, which retains "
        f"at most {RANDOMIZED_RANKS[-1]:,} components at each stage.",
        *(
            f"Those of {layer.name} explain {layer.explained:.1%} of its variance, not "
            f"{100 * variance:g}%."
            for layer in basis.layers
            if layer.explained < variance - 0.005
        ),
    ]
