"""`vgg16-memory` as a plain float32 loop, and its windows for simulated units."""

import numpy as np
import torch
from torch.nn import functional
from torchvision.transforms.functional import normalize

from cinevox_science.encoding.fitting import TrainingData
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.maps.likelihood.estimation import UnitSource, compute_likelihoods
from cinevox_science.maps.likelihood.hypotheses import list_fixed_window_hypotheses
from cinevox_science.progress import ignore_progress
from cinevox_science.timing.runs import Event, Run
from tests.support import planted, reference

GATES = [1, *(1 - np.exp(-0.2 / tau) for tau in (1, 2, 4, 8, 16))]


def normalize_frames(frames):
    """Convert uint8 frames (height, width, 3) to VGG16's input."""
    return normalize(torch.tensor(np.array(frames)).permute(0, 3, 1, 2) / 255, *reference.IMAGENET)


def compute_rows(trunk, frames, sampling):
    """Return {layer: (row_count, unit_count)} for normalized `frames` at 5 Hz."""
    gray = normalize_frames(np.full((1, *frames.shape[2:], 3), 128, np.uint8))
    steps, states = [], None
    for blocks in reference.iter_reference_blocks(trunk, torch.cat([gray, frames])):
        inputs = [functional.adaptive_avg_pool2d(x, min(x.shape[-1], 7)) for x in blocks]
        states = [
            [(1 - gate) * state + gate * x for gate, state in zip(GATES, layer, strict=True)]
            for layer, x in zip(states or [[x] * 6 for x in inputs], inputs, strict=True)
        ]
        steps.append([torch.cat(layer, 1) for layer in states])
    starts = range(0, len(frames), 5)
    return {
        layer: np.array([rows[i : i + (5 if sampling == "mean" else 1)].mean(0) for i in starts])
        for layer, rows in reference.convert_to_rows(steps[1:]).items()
    }


def compute_window_likelihoods(units, responses):
    """`units` (run_count, seconds, unit_count) have no memory."""
    names = list(map(str, range(len(units))))
    runs = [
        Run(n, planted.TR, responses.shape[1], (Event(n, 0, 0, units.shape[1]),)) for n in names
    ]
    return compute_likelihoods(
        {"trw": list_fixed_window_hypotheses("units")},
        {"units": UnitSource(FeatureSet(dict(zip(names, units, strict=True))))},
        TrainingData(runs, responses).repeat_groups,
        lambda group: group.read_repeats(slice(None))[0],
        ignore_progress,
    )["trw"]
