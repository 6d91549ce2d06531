"""Renders results as one self-contained HTML file."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from cinevox_api.reporting.description import ResultDescription, describe_result
from cinevox_api.reporting.methods import Paragraph
from cinevox_api.reporting.overview import Figure, build_overview
from cinevox_api.routes.figures import render_figure
from cinevox_services.backend import Backend
from cinevox_services.db.models import Result
from cinevox_services.schemas.base import get_subject

CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# This many columns of numbers fit the width of A4 paper.
_MAX_COLUMN_COUNT = 10
_MAX_CONCLUSION_COUNT = 3
_TEMPLATES = Environment(
    loader=PackageLoader("cinevox_api", "reporting"), autoescape=True, undefined=StrictUndefined
)
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()


@dataclass(frozen=True)
class _Section:
    result: Result
    description: ResultDescription
    figures: list[Figure]


def render_report(
    backend: Backend,
    results: Sequence[Result],
    sources: Sequence[Result],
    methods: Sequence[Paragraph],
    title: str,
    description: str | None,
) -> str:
    """`sources` are `results` and their ancestors. The sections are grouped by subject."""
    chapters: dict[str | None, list[_Section]] = defaultdict(list, {None: []})
    for result in results:
        chapters[get_subject(result.naming)].append(_build_section(backend, result))
    sections = [section for chapter in chapters.values() for section in chapter]
    conclusions = [section for section in sections if section.description.conclusion]
    return _TEMPLATES.get_template("report.html").render(
        title=title,
        description=description,
        overview=build_overview(backend, results, sources),
        conclusions=conclusions[:_MAX_CONCLUSION_COUNT],
        methods=methods,
        chapters={subject: chapter for subject, chapter in chapters.items() if chapter},
        section_ids={result.id for result in results},
        titles={result.id: result.title for result in sources},
        max_column_count=_MAX_COLUMN_COUNT,
        policy=CONTENT_POLICY,
    )


def _build_section(backend: Backend, result: Result) -> _Section:
    description = describe_result(result)
    figures = [
        Figure(
            f"{description.captions[name]} · {result.title}", render_figure(backend, result, name)
        )
        for name in description.main_figures
    ]
    return _Section(result, description, figures)
