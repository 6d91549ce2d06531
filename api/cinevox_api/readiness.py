"""The checks behind `/ready`, which must respond within 3 s even if a server is unresponsive."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cinevox_services.backend import Backend
from cinevox_services.jobs.recovery import list_active_workers

_log = logging.getLogger(__name__)

# Authentication queries the database, and precedes the probes.
AUTHENTICATION_TIMEOUT_SECONDS = 1.0
_PROBE_TIMEOUT_SECONDS = 1.5

type _Statuses = dict[str, bool]


class ReadinessProbes:
    """Concurrent requests share each running probe, so a hung server blocks only one thread."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._probes: dict[str, Callable[[], _Statuses]] = {
            "database": self._probe_database,
            "store": self._probe_store,
            "broker": self._probe_broker,
        }
        self._executor = ThreadPoolExecutor(len(self._probes), "readiness")
        self._futures: dict[str, asyncio.Future[_Statuses]] = {}

    async def get_statuses(self) -> _Statuses:
        """Whether each component responded in time. `worker` is absent if `database` is false."""
        loop = asyncio.get_running_loop()
        for name in self._probes:
            if name not in self._futures or self._futures[name].done():
                self._futures[name] = loop.run_in_executor(self._executor, self._run_probe, name)
        futures = dict(self._futures)
        await asyncio.wait(futures.values(), timeout=_PROBE_TIMEOUT_SECONDS)
        statuses: _Statuses = {}
        for name, future in futures.items():
            statuses |= future.result() if future.done() else {name: False}
        return statuses

    def _run_probe(self, name: str) -> _Statuses:
        try:
            return self._probes[name]()
        except Exception as error:
            _log.warning("The readiness probe of the %s raised %s", name, type(error).__name__)
            return {name: False}

    def _probe_database(self) -> _Statuses:
        with self._backend.database.begin_read() as session:
            return {"database": True, "worker": bool(list_active_workers(session))}

    def _probe_store(self) -> _Statuses:
        self._backend.store.check_connection()
        return {"store": True}

    def _probe_broker(self) -> _Statuses:
        with self._backend.celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0, timeout=_PROBE_TIMEOUT_SECONDS)
        return {"broker": True}
