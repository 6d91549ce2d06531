"""Concurrent lookups are batched into one query, which lowers the cost per request under load."""

import asyncio
from collections.abc import Callable, Mapping

from sqlalchemy.orm import Session

from cinevox_services.db.database import Database


class BatchLoader[Key, Value]:
    """One `fetch` runs at a time. Nothing is cached: it starts after the requests of its batch."""

    def __init__(
        self, database: Database, fetch: Callable[[Session, set[Key]], Mapping[Key, Value]]
    ) -> None:
        self._database, self._fetch_batch = database, fetch
        self._lock = asyncio.Lock()
        self._pending_keys: set[Key] = set()
        self._next_batch: asyncio.Task[Mapping[Key, Value]]

    async def load_value(self, key: Key) -> Value | None:
        if not self._pending_keys:
            self._next_batch = asyncio.create_task(self._run_batch())
        self._pending_keys.add(key)
        # A client that disconnects must not cancel the batch of the other clients.
        return (await asyncio.shield(self._next_batch)).get(key)

    async def _run_batch(self) -> Mapping[Key, Value]:
        async with self._lock:
            keys, self._pending_keys = self._pending_keys, set()
            return await asyncio.to_thread(self._fetch_values, keys)

    def _fetch_values(self, keys: set[Key]) -> Mapping[Key, Value]:
        with self._database.begin_read() as session:
            return self._fetch_batch(session, keys)
