"""A report's opening summary: accuracy by model and subject, and a few figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from cinevox_api.reporting.description import format_caption
from cinevox_api.reporting.formatting import shorten_labels
from cinevox_api.routes.figures import FigureQuery, get_style_name, load_space, render_figure
from cinevox_science.arrays import Array
from cinevox_science.figures import overview as plots
from cinevox_science.geometry.space import gather_by_position
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.schemas.analyses.evaluation import EvaluationDetails
from cinevox_services.schemas.base import get_models
from cinevox_services.schemas.enums import JobKind

_EVALUATION_KINDS = (JobKind.EVALUATION, JobKind.CROSS_VALIDATION)
# In order of priority.
_MAIN_MAPS = ("r", "trw", "winning_space", "best_layer", "delta_z", "level", "timescale")
_MAX_MAP_COUNT = 3
_MAX_TRACE_VOLUME_COUNT = 240

type EvaluationsByModel = dict[str, dict[str, Result]]
"""By a model's label, then by subject."""


@dataclass(frozen=True)
class AccuracyCell:
    result_id: str
    mean_r: float
    significant_count: int


@dataclass(frozen=True)
class Figure:
    caption: str
    png: bytes


@dataclass(frozen=True)
class Overview:
    """`cells` is by a model's label, then by subject. `means` has each model's mean over
    `subjects`, if there are several and it has them all."""

    subjects: list[str]
    cells: dict[str, dict[str, AccuracyCell]]
    means: dict[str, float]
    maps: list[Figure]
    plots: list[Figure]


def build_overview(
    backend: Backend, results: Sequence[Result], sources: Sequence[Result]
) -> Overview:
    """Summarize `results`. `sources` are those and their ancestors, whose evaluations count too."""
    evaluations = _index_evaluations(sources)
    cells = {
        label: {
            subject: AccuracyCell(
                result.id,
                float(np.nanmean(_load_array(backend, result, "r"))),
                result.summary["significant"],
            )
            for subject, result in by_subject.items()
        }
        for label, by_subject in evaluations.items()
    }
    subjects = list(dict.fromkeys(subject for column in cells.values() for subject in column))
    means = {
        label: float(np.mean([cell.mean_r for cell in column.values()]))
        for label, column in cells.items()
    }
    best_label = max(means, key=lambda label: (len(cells[label]), means[label]), default=None)
    best = next(iter(evaluations[best_label].values())) if best_label else None
    figures = [_plot_models(backend, evaluations, sources), best and _plot_trace(backend, best)]
    return Overview(
        subjects=subjects,
        cells=cells,
        means={label: means[label] for label in means if len(cells[label]) == len(subjects) > 1},
        maps=[
            _plot_map(backend, r, name)
            for r, name in [*_select_maps([*filter(None, [best]), *results])][:_MAX_MAP_COUNT]
        ],
        plots=[figure for figure in figures if figure],
    )


def _index_evaluations(results: Sequence[Result]) -> EvaluationsByModel:
    """Further evaluations with the same label and subject go into numbered columns."""
    evaluations: EvaluationsByModel = defaultdict(dict)
    results = [result for result in results if result.kind in _EVALUATION_KINDS]
    labels = shorten_labels(map(_get_label, results))
    for result in results:
        subject, label, number = result.summary["subject"], labels[_get_label(result)], 1
        while subject in evaluations[key := f"{label} ({number})" if number > 1 else label]:
            number += 1
        evaluations[key][subject] = result
    return dict(evaluations)


def _get_label(evaluation: Result) -> str:
    return get_models(evaluation.naming)[0].label


def _load_array(backend: Backend, result: Result, name: str) -> Array:
    return backend.open_array(result.arrays[name]).load()


def _select_maps(results: Sequence[Result]) -> Iterator[tuple[Result, str]]:
    """Yield a result and its figure's name for each of `_MAIN_MAPS`: a result across subjects if
    there is one, and otherwise the first. The model of `results[0]` takes precedence."""
    labels = {model.label for model in get_models(results[0].naming)}
    for map_name in _MAIN_MAPS:
        candidates = [
            (result, name)
            for result in results
            for name in (map_name, "mean")
            if name in result.arrays
            and "geometry" in result.details
            and get_style_name(result, name) == map_name
        ]
        if candidates:
            yield min(
                candidates,
                key=lambda candidate: (
                    bool(candidate[0].summary.get("subject")),
                    labels.isdisjoint(model.label for model in get_models(candidate[0].naming)),
                ),
            )


def _plot_map(backend: Backend, result: Result, name: str) -> Figure:
    """A voxel without signal has an arbitrary category, so those maps are thresholded."""
    caption, query = format_caption(result, name), FigureQuery()
    if name in ("winning_space", "best_layer") and result.kind in _EVALUATION_KINDS:
        query = FigureQuery(max_q=_get_significance_level(result))
        caption += f", where accuracy has q < {query.max_q:g}"
    return Figure(f"{caption} · {result.title}", render_figure(backend, result, name, query))


def _get_significance_level(evaluation: Result) -> float:
    return EvaluationDetails.parse_stored(evaluation.details).significance_level


def _select_pairs(
    evaluations: EvaluationsByModel, sources: Sequence[Result]
) -> list[tuple[Result, Result]]:
    """Return the (b, a) of the first comparison, or else the evaluations of the first two models
    that were tested on the same volumes."""
    by_id = {result.id: result for result in sources}
    for comparison in (result for result in sources if result.kind == JobKind.COMPARISON):
        parameters = comparison.provenance["parameters"]
        return [(by_id[b], by_id[a]) for a, b in zip(parameters["a"], parameters["b"], strict=True)]
    for first, second in combinations(evaluations.values(), 2):
        pairs = [(first[subject], second[subject]) for subject in first if subject in second]
        if pairs and all(
            sorted(x.details["viewings"]) == sorted(y.details["viewings"]) for x, y in pairs
        ):
            return pairs
    return []


def _plot_models(
    backend: Backend, evaluations: EvaluationsByModel, sources: Sequence[Result]
) -> Figure | None:
    if not (pairs := _select_pairs(evaluations, sources)):
        return None
    x_parts, y_parts = [], []
    for x, y in pairs:
        x_positions, y_positions = (
            load_space(backend, result.details["geometry"]).positions for result in (x, y)
        )
        x_parts.append(_load_array(backend, x, "r"))
        y_parts.append(gather_by_position(x_positions, y_positions, _load_array(backend, y, "r")))
    subjects = list(dict.fromkeys(x.summary["subject"] for x, _ in pairs))
    title = subjects[0] if len(subjects) == 1 else f"{len(subjects)} subjects"
    columns = {r.id: label for label, column in evaluations.items() for r in column.values()}
    x_label, y_label = (
        "; ".join(dict.fromkeys(columns[result.id] for result in side))
        for side in zip(*pairs, strict=True)
    )
    png = plots.plot_model_scatter(
        np.concatenate(x_parts), np.concatenate(y_parts), x_label, y_label, title
    )
    return Figure(f"Each voxel's accuracy (r): {y_label} against {x_label} · {title}", png)


def _plot_trace(backend: Backend, evaluation: Result) -> Figure:
    """Plot the first test run of a typical voxel, since the best voxel's r is biased upward."""
    r, q = (_load_array(backend, evaluation, name) for name in ("r", "q"))
    significant_indices = np.flatnonzero(q < _get_significance_level(evaluation))
    indices = significant_indices if significant_indices.size else np.flatnonzero(np.isfinite(r))
    voxel_index = int(indices[np.argsort(r[indices])[len(indices) // 2]])
    run = evaluation.summary["runs"][0]
    volume_count = min(run["volumes"], _MAX_TRACE_VOLUME_COUNT)
    measured, predicted = (
        backend.open_array(evaluation.arrays[name])[:, voxel_index : voxel_index + 1]
        for name in ("measured", "prediction")
    )
    png = plots.plot_response_trace(
        run["start"] + run["tr"] * np.arange(volume_count),
        measured[:volume_count, 0],
        predicted[:volume_count, 0],
        f"{evaluation.summary['subject']}, voxel {voxel_index}",
    )
    population = "the significant voxels" if significant_indices.size else "all voxels"
    caption = f"The voxel with the median accuracy of {population} (r = {r[voxel_index]:.2f})"
    return Figure(f"{caption}, in the first test run · {evaluation.title}", png)
