"""One process's connections to the database, the object store and the broker."""

from functools import cached_property
from pathlib import Path

from celery import Celery
from sqlalchemy import make_url, select

from cinevox_services.db.database import Database
from cinevox_services.db.models import Blob, Identity, generate_id
from cinevox_services.errors import StoreMismatchError
from cinevox_services.jobs.broker import create_celery_app
from cinevox_services.runtime.permissions import create_private_database
from cinevox_services.schemas.base import Json
from cinevox_services.settings import Settings
from cinevox_services.storage.arrays import StoredArray
from cinevox_services.storage.backup_state import reject_incomplete_backup
from cinevox_services.storage.store import Store

_IDENTITY_KEY = "identity"


class Backend:
    def __init__(self, settings: Settings) -> None:
        settings.create_directories()
        self.settings = settings
        self.database = Database(settings.database_url)
        self.store = Store(settings.store_url, self.database)

    def prepare(self) -> None:
        """Migrate the database, and verify that its identity matches the store's. With another
        installation's database, garbage collection would delete every object as an orphan."""
        reject_incomplete_backup(self.settings.data)
        self.database.migrate_schema()
        with self.database.begin_write() as session:
            identity = session.scalar(select(Identity.id))
            if identity is None:
                session.add(Identity(id=(identity := generate_id("catalog"))))
            has_objects = session.scalar(select(Blob.key).limit(1)) is not None
        store_identity = self.read_store_identity()
        if store_identity is None and not has_objects:
            self.write_store_identity(identity)
        elif store_identity != identity:
            raise StoreMismatchError(
                "The database and the object store have different identities. Check "
                "CINEVOX_DATABASE_URL and CINEVOX_STORE_URL, or restore a backup."
            )

    def read_store_identity(self) -> str | None:
        try:
            return b"".join(self.store.stream_object(_IDENTITY_KEY)).decode()
        except FileNotFoundError:
            return None

    def write_store_identity(self, identity: str) -> None:
        self.store.put_object(_IDENTITY_KEY, identity.encode())

    @cached_property
    def celery(self) -> Celery:
        if self.settings.broker_url.startswith("sqla+sqlite"):
            url = make_url(self.settings.broker_url.removeprefix("sqla+"))
            create_private_database(Path(url.database or ""))
        return create_celery_app(self.settings)

    def close(self) -> None:
        """Close the idle connections to the database and the broker. Later use reopens them."""
        self.database.close()
        if "celery" in vars(self):
            # kombu shares one pool per URL within a process, so the pool must remain usable.
            pool = self.celery.pool
            pool.resize(pool.limit, reset=True)

    def open_array(self, manifest: Json) -> StoredArray:
        return StoredArray(self.store, manifest)
