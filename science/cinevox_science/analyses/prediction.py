"""Predict every voxel's response to one video."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.model import FittedModel
from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.arrays import Matrix, MemorySink, Sink, iter_column_blocks
from cinevox_science.encoding.fitting import apply_weights
from cinevox_science.encoding.hemodynamics import build_design_matrix
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.formats.video import count_samples
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.timing.runs import Event


@dataclass(frozen=True, kw_only=True, repr=False)
class Prediction(AnalysisResult):
    """`prediction` is (volume_count, voxel_count) in z units, every `tr` seconds from the onset.

    It ends with the video. `tail` continues it on the same time grid, with no stimulus, until the
    response has returned to baseline.
    """

    prediction: Matrix
    tail: Matrix
    tr: float


def predict_responses(
    model: FittedModel,
    features: Mapping[str, FeatureSet],
    video: str,
    *,
    duration: float,
    tr: float,
    subject: str | None = None,
    alignment: Alignment | None = None,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> Prediction:
    """`duration` and `tr` are in seconds. A common-space model is mapped to `subject`'s voxels."""
    weights, space = model.get_weights(subject, alignment)
    scores = model.project_videos(features, [video], scale_progress(progress, 0, 0.7))
    volume_count = count_samples(duration, 1 / tr)
    settling_time = model.hemodynamics.compute_settling_time(min(s.rate for s in scores))
    times = np.arange(math.ceil((duration + settling_time) / tr) + 1) * tr
    design = build_design_matrix(scores, [Event(video, 0, 0, duration)], times, model.hemodynamics)
    sink, tail_sink, excluded_count = create_sink(), create_sink(), 0
    for block in iter_column_blocks(
        weights.shape[1], max(design.shape), scale_progress(progress, 0.7, 1)
    ):
        predicted = apply_weights(design, weights[:, block])
        excluded_count += int(np.isnan(predicted[0]).sum())
        sink.append(predicted[:volume_count])
        tail_sink.append(predicted[volume_count:])
    notes = []
    if model.alignment and subject is None:
        notes.append("This is in the common space. Give `subject` for that subject's voxels.")
    if excluded_count:
        notes.append(f"{excluded_count:,} voxels were excluded from the model and are NaN.")
    return Prediction(
        prediction=sink.finish(), tail=tail_sink.finish(), tr=tr, space=space, notes=notes
    )
