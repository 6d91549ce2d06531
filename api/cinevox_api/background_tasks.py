"""Periodic tasks that every gateway runs: job recovery and storage cleanup."""

import logging
from collections.abc import Callable
from functools import partial
from threading import Event, Thread

from cinevox_api.uploads.resumable import delete_expired_uploads
from cinevox_services.backend import Backend
from cinevox_services.db.disk_reserve import refill_reserve, write_with_reserve
from cinevox_services.deletion import evict_cached_results
from cinevox_services.jobs.recovery import recover_stalled_jobs
from cinevox_services.runtime.temporary_directories import delete_abandoned_directories
from cinevox_services.storage.frame_cache import delete_unused_frames
from cinevox_services.storage.garbage_collection import delete_orphaned_objects

_log = logging.getLogger(__name__)

_RECOVERY_INTERVAL_SECONDS = 1
# After an outage, workers have this long to renew their leases before recovery resumes.
_LEASE_GRACE_SECONDS = 5


def start_background_tasks(backend: Backend, stop_event: Event) -> None:
    for schedule in (
        (recover_stalled_jobs, _RECOVERY_INTERVAL_SECONDS),
        (_run_cleanup, backend.settings.tidy_seconds),
    ):
        Thread(target=_run_periodically, args=(*schedule, backend, stop_event), daemon=True).start()


def _run_cleanup(backend: Backend) -> None:
    delete_abandoned_directories(backend.settings)
    delete_expired_uploads(backend.settings)
    delete_unused_frames(backend)
    evict = partial(evict_cached_results, max_bytes=backend.settings.max_cache_bytes)
    backend.store.delete_objects(write_with_reserve(backend.database, evict))
    delete_orphaned_objects(backend, backend.settings.orphan_grace_seconds)
    refill_reserve(backend.database)


def _run_periodically(
    task: Callable[[Backend], None], interval_seconds: float, backend: Backend, stop_event: Event
) -> None:
    is_healthy = True
    while not stop_event.wait(interval_seconds):
        try:
            if not is_healthy:
                backend.database.engine.connect().close()
                stop_event.wait(_LEASE_GRACE_SECONDS)
            task(backend)
            is_healthy = True
        except Exception as error:
            _log.warning("The task %s failed and will be retried: %r", task.__name__, error)
            is_healthy = False
