"""The outcome of a comparison, in sentences."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from cinevox_services.schemas.analyses.comparison import ComparisonResult, ComparisonSummary
from cinevox_services.schemas.base import Json, ModelReference

_OVERALL_ALPHA = 0.05
_REGION_Q = 0.05
_VOXEL_Q = 0.01  # The science's SIGNIFICANT_Q, whose package the gateway may not import.
_MAX_REGION_COUNT = 5


class Conclusion(BaseModel):
    text: str
    winner: Literal["a", "b"] | None = Field(
        description=f"The better model on average over all voxels, if p < {_OVERALL_ALPHA}."
    )
    is_tested: bool = Field(description="If false, `a_better` and `b_better` have no meaning.")


def build_conclusion(result: ComparisonResult) -> Conclusion:
    return describe_comparison(result.summary, result.regions, result.models)


def describe_comparison(
    summary: ComparisonSummary, regions: list[Json], models: list[ModelReference]
) -> Conclusion:
    labels = {model.side: model.label for model in models}
    a, b = (f"“{labels[side]}”" if side in labels else f"model {side}" for side in ("a", "b"))
    delta_z, p = summary.overall["delta_z"], summary.overall["p"]
    if delta_z is None:
        text = f"No test was possible: no voxel has a score under both {a} and {b}."
        return Conclusion(text=text, winner=None, is_tested=False)
    difference = f"The mean difference in Fisher's z, {a} minus {b}, is {delta_z:.3g}"
    if p is None:
        text = f"No test was possible: {_explain_missing_test(summary)}. {difference}, untested."
        return Conclusion(text=text, winner=None, is_tested=False)
    winner: Literal["a", "b"] | None = None if p >= _OVERALL_ALPHA else "a" if delta_z > 0 else "b"
    outcomes = {
        "a": f"{a} predicts better than {b}",
        "b": f"{b} predicts better than {a}",
        None: f"neither {a} nor {b} predicts significantly better",
    }
    unit = "subjects" if summary.unit == "subject" else "test videos"
    unit = "held-out parts" if summary.folds and summary.unit != "subject" else unit
    correction = ", corrected for shared training data" if (summary.se_factor or 1) > 1 else ""
    sentences = [
        f"On average over all voxels, {outcomes[winner]} (two-sided paired t test across "
        f"{summary.overall['n']} {unit}{correction}, p = {p:.2g}).",
        f"{difference}.",
        *_describe_regions(regions, a, b),
        _describe_voxels(summary, unit, a, b),
    ]
    return Conclusion(text=" ".join(sentences), winner=winner, is_tested=True)


def _explain_missing_test(summary: ComparisonSummary) -> str:
    if summary.test_videos < 2:
        return "one subject with one test video gives one sample, and a test requires two or more"
    if summary.folds == 2 and summary.unit != "subject":
        return "two folds of one subject train on each other, and a test requires three or more"
    if summary.overall["n"] < 2:
        return "only one sample has scores under both models, and a test requires two or more"
    return "the difference is the same in every sample"


def _describe_regions(rows: list[Json], a: str, b: str) -> Iterator[str]:
    if not (tested_rows := [row for row in rows if row.get("q") is not None]):
        return
    significant_rows = [row for row in tested_rows if row["q"] < _REGION_Q]
    significant_rows.sort(key=lambda row: -abs(row["delta_z"]))
    clauses = []
    for label, sign in ((a, 1), (b, -1)):
        if names := [row["region"] for row in significant_rows if sign * row["delta_z"] > 0]:
            remaining_count = len(names) - _MAX_REGION_COUNT
            suffix = f" and {remaining_count} more" if remaining_count > 0 else ""
            clauses.append(f"{label} is better in {', '.join(names[:_MAX_REGION_COUNT])}{suffix}")
    outcome = "; ".join(clauses) or "none differs significantly"
    yield f"By region (the same test, FDR q < {_REGION_Q} over {len(tested_rows)}), {outcome}."


def _describe_voxels(summary: ComparisonSummary, unit: str, a: str, b: str) -> str:
    """Unless subjects share training data, voxel tests take each test video as a sample."""
    has_several_videos = summary.test_videos > summary.subjects
    if summary.unit == "subject" and summary.se_factor is None and has_several_videos:
        unit = "all subjects' test videos"
    outcome = f"{a} is better in {summary.a_better:,} and {b} in {summary.b_better:,}"
    if not summary.a_better + summary.b_better:
        outcome = "none differs significantly"
    return f"By voxel (paired t tests across {unit}, FDR q < {_VOXEL_Q}), {outcome}."
