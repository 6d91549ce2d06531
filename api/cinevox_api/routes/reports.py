"""A result's description as JSON, and reports as self-contained HTML."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse

from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.download_names import build_filename
from cinevox_api.reporting.description import ResultDescription, describe_result
from cinevox_api.reporting.methods import add_ancestors, build_methods, build_methods_paragraph
from cinevox_api.reporting.report import CONTENT_POLICY, render_report
from cinevox_api.resources import BackendDep
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Result
from cinevox_services.schemas.base import Id, RequestModel

router = APIRouter(tags=["results"])


class ReportQuery(RequestModel):
    also: list[Id] = Query([], max_length=1000, description="Additional results to include.")
    title: str | None = Query(None, max_length=200)
    description: str | None = Query(None, max_length=2000)


class DescriptionResponse(ResultDescription):
    """The paragraphs of `methods` are separated by a blank line."""

    methods: str


@router.get("/results/{id:resource_id}/description")
def get_description(backend: BackendDep, id: str) -> DescriptionResponse:
    """A result's summary and tables as text, and its methods."""
    with backend.database.begin_read() as session:
        result = get_or_raise(session, Result, id)
        methods = build_methods_paragraph(InputResolver(session, backend.settings), [result])
    return DescriptionResponse(**dict(describe_result(result)), methods=methods)


@router.get("/results/{id:resource_id}/report", response_class=HTMLResponse)
def get_report(
    backend: BackendDep, id: str, query: Annotated[ReportQuery, Query()]
) -> HTMLResponse:
    """One HTML file with a summary, the methods, and each result's figures, tables and notes."""
    with backend.database.begin_read() as session:
        results = [get_or_raise(session, Result, key) for key in dict.fromkeys([id, *query.also])]
        sources = add_ancestors(session, results)
        methods = build_methods(InputResolver(session, backend.settings), sources)
    title = query.title or results[0].title
    headers = {"Content-Security-Policy": f"sandbox; {CONTENT_POLICY}"}
    if not query.also:
        filename = build_filename(results[0], "report.html")
        headers["Content-Disposition"] = f'inline; filename="{filename}"'
    html = render_report(backend, results, sources, methods, title, query.description)
    return HTMLResponse(html, headers=headers)
