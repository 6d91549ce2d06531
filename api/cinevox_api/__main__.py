# ruff: noqa: E402
import gc

# Garbage collection during the imports frees almost nothing, and takes a fifth of their CPU time.
gc.disable()

import uvicorn

from cinevox_api.app import create_app, prepare_backend
from cinevox_services.backend import Backend
from cinevox_services.runtime.processes import exit_on_parent_exit, start_logging
from cinevox_services.runtime.startup import prepare_or_exit
from cinevox_services.settings import load_settings_or_exit

start_logging()
exit_on_parent_exit()
settings = load_settings_or_exit()
backend = Backend(settings)
app = create_app(backend)  # Imports the routes.
gc.freeze()
gc.enable()
# Before uvicorn installs its signal handlers, so that SIGTERM ends the wait.
prepare_or_exit(lambda: prepare_backend(backend))
uvicorn.run(
    app,
    host=settings.host,
    port=settings.port,
    log_config=None,
    access_log=False,
    timeout_graceful_shutdown=3,
)
