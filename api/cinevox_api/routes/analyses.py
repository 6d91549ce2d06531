"""Each analysis responds 202 with its job: a new one, or that of an equal request."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, BackgroundTasks, Depends, Request, Response
from pydantic import create_model
from structlog.contextvars import bind_contextvars

from cinevox_api.analyses.handler import load_handlers
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.analyses.uploaded_features import check_models_are_current
from cinevox_api.resources import BackendDep, convert_not_found_to_422
from cinevox_api.routes.jobs import JobResponse
from cinevox_api.routes.networks import resolve_network_id
from cinevox_services.jobs.dispatch import publish_ready_jobs
from cinevox_services.jobs.submission import JobSpec, submit_job
from cinevox_services.schemas.analyses import ANALYSES
from cinevox_services.schemas.base import AnalysisSpec
from cinevox_services.schemas.options import NetworkOptions, SchedulingHints

_logger = logging.getLogger(__name__)
router = APIRouter(tags=["analyses"])


async def _read_body(request: Request) -> bytes:
    return await request.body()


def _add_route(
    spec: AnalysisSpec, plan_job: Callable[[InputResolver, Any], JobSpec] | None
) -> None:
    assert plan_job is not None, f"{spec.route} has a request model but no `plan_job`."

    def submit_analysis(
        backend: BackendDep,
        request: Any,
        raw_body: Annotated[bytes, Depends(_read_body)],
        response: Response,
        background: BackgroundTasks,
    ) -> JobResponse:
        for options in (request, *request.upcoming_features):
            if isinstance(options, NetworkOptions):
                options.replace_networks(partial(resolve_network_id, backend))
        with convert_not_found_to_422():
            with backend.database.begin_read() as session:
                inputs = InputResolver(session, backend.settings, request.upcoming_features)
                job_spec = plan_job(inputs, request)
                check_models_are_current(inputs, job_spec)
            job = submit_job(backend, job_spec, (spec.route, json.loads(raw_body)), request.name)
        with backend.database.begin_read() as session:
            body = JobResponse.from_job(session, job)
        bind_contextvars(job_id=body.id)
        _logger.info("Accepted: %s", body.label)
        # Runs after the response, since publishing thousands of messages takes seconds.
        background.add_task(publish_ready_jobs, backend)
        response.headers["Location"] = f"/jobs/{body.id}"
        return body

    body_type = spec.body_type
    submit_analysis.__annotations__["request"] = create_model(
        body_type.__name__, __base__=(body_type, SchedulingHints), __doc__=body_type.__doc__
    )
    router.post(
        spec.route,
        status_code=202,
        name=plan_job.__name__.removeprefix("plan_"),
        description=spec.request_type.__doc__,
        openapi_extra={"x-analysis": {"name": spec.name, "label": spec.label}},
    )(submit_analysis)


for _kind, _spec in ANALYSES.items():
    _add_route(_spec, load_handlers()[_kind].plan_job)
