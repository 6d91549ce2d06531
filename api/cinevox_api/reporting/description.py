"""A result's summary, tables and figure captions as text, for the web page and the report."""

from pydantic import BaseModel

from cinevox_api.analyses.conclusion import build_conclusion
from cinevox_api.analyses.group import has_invalid_zero_test
from cinevox_api.reporting.formatting import Table, build_tables, format_label, format_summary
from cinevox_api.routes.figures import list_result_figures
from cinevox_services.db.models import Result
from cinevox_services.schemas.analyses.comparison import ComparisonResult
from cinevox_services.schemas.analyses.group import GroupResult
from cinevox_services.schemas.enums import JobKind

# Maps that reports exclude.
_SECONDARY_MAPS = {"alpha", "n", "p", "q", "se", "t"}
_SECONDARY_SUFFIXES = ("_low", "_high", "_censored")
_FIGURE_CAPTIONS = {
    "regions": "By region",
    "layers": "Layers by region",
    "variance": "Explained variance by region",
    "accumulation": "Fraction of information accumulated, by window length",
}


class ResultDescription(BaseModel):
    """`labels` has the display name of each of `facts`, and `captions` that of each figure and
    array. `conclusion` is that of a comparison."""

    facts: dict[str, str]
    labels: dict[str, str]
    conclusion: str | None
    tables: list[Table]
    captions: dict[str, str]
    main_figures: list[str]


def describe_result(result: Result) -> ResultDescription:
    summary, regions, conclusion = dict(result.summary), result.regions, None
    if result.kind == JobKind.COMPARISON:
        conclusion = build_conclusion(ComparisonResult.from_row(result))
        if not conclusion.is_tested:
            del summary["a_better"], summary["b_better"]
    elif result.kind == JobKind.GROUP:
        summary["array"] = format_label(summary["array"])
        if has_invalid_zero_test(GroupResult.from_row(result)):
            regions = [{k: row[k] for k in row if k not in ("t", "p", "q")} for row in regions]
    names, (facts, labels) = list_result_figures(result), format_summary(summary)
    excluded_names = _SECONDARY_MAPS | ({"r"} if result.kind == JobKind.MAPS else set())
    return ResultDescription(
        facts=facts,
        labels=labels,
        conclusion=conclusion.text if conclusion else None,
        tables=build_tables(regions, summary),
        captions={name: format_caption(result, name) for name in (*names, *result.arrays)},
        main_figures=[
            name
            for name in names
            if name not in excluded_names and not name.endswith(_SECONDARY_SUFFIXES)
        ],
    )


def format_caption(result: Result, name: str) -> str:
    """Return the display name of the figure or array `name`."""
    if (result.kind, name) == (JobKind.GROUP, "mean"):
        return f"{format_label(result.summary['array'])}, mean across subjects"
    return _FIGURE_CAPTIONS.get(name) or format_label(name)
