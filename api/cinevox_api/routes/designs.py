"""A model's design matrix, and the other arrays of its regression, as one .npz file."""

import io
import json
import zipfile
from collections.abc import Buffer, Iterator
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from cinevox_api.analyses.design import plan_design
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.analyses.uploaded_features import check_models_are_current
from cinevox_api.download_names import build_filename
from cinevox_api.middleware.auth import get_bearer_token
from cinevox_api.resources import BackendDep, convert_not_found_to_422, load_result
from cinevox_api.routes import downloads
from cinevox_api.routes.jobs import get_job
from cinevox_services.backend import Backend
from cinevox_services.db.database import get_result_or_raise
from cinevox_services.db.models import Job, Result
from cinevox_services.errors import RequestError, UnavailableError
from cinevox_services.jobs.dispatch import publish_ready_jobs
from cinevox_services.jobs.submission import submit_job
from cinevox_services.keys import Credential, get_grants
from cinevox_services.schemas.analyses.design import DesignRequest
from cinevox_services.schemas.base import Id, RequestModel
from cinevox_services.schemas.enums import ACTIVE_STATES, JobKind

router = APIRouter(tags=["results"])


class DesignQuery(RequestModel):
    recording: Id | None = Query(None, description="By default all training runs, as in the fit.")
    alignment: Id | None = Query(None, description="As in /evaluate.")
    wait: float = Query(600, ge=0, le=86400, description="Seconds to wait for the job.")


@router.get("/results/{id}/design", response_class=downloads.DownloadResponse)
async def get_design(
    backend: BackendDep, request: Request, id: str, query: Annotated[DesignQuery, Query()]
) -> Response:
    """The arrays of /designs for the model `id`, or those of the design `id`, as .npz.

    Unless they are stored, this runs the job, which requires the role `write`. Its result is
    cached, and does not block the deletion of its inputs.
    """
    result = await run_in_threadpool(load_result, backend, id)
    if result.kind != JobKind.DESIGN:
        job_id = await run_in_threadpool(_find_or_submit_job, backend, request, id, query)
        job = await get_job(request, job_id, query.wait)
        if job.state in ACTIVE_STATES:
            raise UnavailableError(f"Job {job_id} is {job.state} after {query.wait:g} s. Retry.")
        if job.result is None:
            raise RequestError(job.error or f"Job {job_id} was cancelled.")
        result = await run_in_threadpool(load_result, backend, job.result)
    elif query.recording or query.alignment:
        raise RequestError(f"{id} is a design; `recording` and `alignment` require a model.")
    filename = build_filename(result, "arrays.npz")
    return downloads.build_download_response(_iter_npz_chunks(backend, result), filename)


def _find_or_submit_job(
    backend: Backend, request: Request, model_id: str, query: DesignQuery
) -> str:
    with backend.database.begin_read() as session:
        get_result_or_raise(session, JobKind.MODEL, model_id)
        inputs = InputResolver(session, backend.settings)
        with convert_not_found_to_422():
            spec = plan_design(inputs, DesignRequest.from_attributes(query, model=model_id))
        check_models_are_current(inputs, spec)
        if job_id := session.scalar(select(Job.id).filter_by(key=spec.key)):
            return job_id
        credential = Credential(get_bearer_token(request))
        credential.require_role("write", get_grants(session, {credential})[credential])
    with convert_not_found_to_422():
        job = submit_job(backend, replace(spec, is_cached=True))
    publish_ready_jobs(backend)
    return job.id


class _ChunkBuffer(io.RawIOBase):
    """An unseekable file whose written `chunks` the caller removes."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def write(self, content: Buffer, /) -> int:
        self.chunks.append(bytes(content))
        return len(self.chunks[-1])


def _iter_npz_chunks(backend: Backend, result: Result) -> Iterator[bytes]:
    buffer = _ChunkBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("summary.json", json.dumps(result.summary))
        for name, manifest in result.arrays.items():
            array = backend.open_array(manifest)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                for chunk in array.iter_npy_chunks(array.dtype):
                    member.write(chunk)
                    yield from buffer.chunks
                    buffer.chunks.clear()
    yield from buffer.chunks
