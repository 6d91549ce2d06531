"""The application factory, and the initialization of its backend."""

import gc
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from cinevox_api import error_handlers
from cinevox_api.background_tasks import start_background_tasks
from cinevox_api.batching import BatchLoader
from cinevox_api.middleware.auth import AuthMiddleware
from cinevox_api.middleware.request_log import RequestLogMiddleware
from cinevox_api.readiness import ReadinessProbes
from cinevox_api.routes import health, jobs, networks, page, uploads
from cinevox_api.uploads import sandbox
from cinevox_services.backend import Backend
from cinevox_services.db.disk_reserve import refill_reserve, release_reserve
from cinevox_services.keys import set_first_key
from cinevox_services.naming import backfill_naming
from cinevox_services.runtime.temporary_directories import delete_abandoned_directories

# In the order of the OpenAPI document.
_ROUTE_MODULES = (
    *("videos", "video_batches", "stimuli", "features", "transcripts"),
    *("recordings", "atlases", "networks"),
    *("models", "designs", "coordinates"),
    *("uploads", "analyses", "tuning", "jobs", "storage"),
    *("results", "figures", "brain_maps", "timeline", "reports"),
    *("keys", "auth", "workers", "metrics", "health"),
)


def create_app(backend: Backend) -> FastAPI:
    """Build the gateway on `backend`, which must pass `prepare_backend` before the app starts."""
    settings = backend.settings

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # Before `tempdir` is set, since that path may be too long for the sandbox's Unix socket.
        sandbox.start_sandbox_server()
        tempfile.tempdir = str(settings.temporary_directory)
        stop_event = threading.Event()
        start_background_tasks(backend, stop_event)
        # A full collection would otherwise traverse every imported module, and stall all requests.
        gc.freeze()
        yield
        stop_event.set()

    app = FastAPI(
        title="Cinevox",
        summary="Voxel-wise encoding models of fMRI responses to video.",
        version=version("cinevox"),
        lifespan=lifespan,
        redoc_url=None,
    )
    app.state.backend = backend
    app.state.job_loader = BatchLoader(backend.database, jobs.fetch_jobs)
    app.state.readiness = ReadinessProbes(backend)
    app.add_middleware(AuthMiddleware, backend=backend)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "HEAD", "POST", "PATCH", "DELETE"],
            allow_headers=["Authorization", *uploads.REQUEST_HEADERS],
            expose_headers=[
                "Content-Disposition",
                "Location",
                "X-Request-ID",
                *uploads.RESPONSE_HEADERS,
            ],
        )
    app.add_middleware(RequestLogMiddleware)
    error_handlers.install_error_handlers(app)
    app.include_router(health.public_router)
    for module_name in _ROUTE_MODULES:
        app.include_router(
            import_module(f"cinevox_api.routes.{module_name}").router,
            dependencies=[AuthMiddleware.openapi_security],
            responses=error_handlers.ERROR_RESPONSES,
        )
    app.include_router(uploads.create_protocol_router(settings))
    page.mount_page(app)
    return app


def prepare_backend(backend: Backend) -> None:
    """Migrate the database and add its built-in rows. Idempotent, and works on a full disk."""
    delete_abandoned_directories(backend.settings)
    release_reserve(backend.database)
    backend.prepare()
    backfill_naming(backend.database)
    networks.add_built_in_network(backend, "vgg16")
    if backend.settings.api_key:
        with backend.database.begin_write() as session:
            set_first_key(session, backend.settings.api_key.get_secret_value())
    refill_reserve(backend.database)
