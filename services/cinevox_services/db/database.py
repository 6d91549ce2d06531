"""Database transactions. None may include computation, object store I/O or a blocking wait."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine, event, exists, select, text
from sqlalchemy.exc import InterfaceError, InternalError, OperationalError
from sqlalchemy.orm import Session

from cinevox_services.db.models import (
    Atlas,
    FeatureUpload,
    Recording,
    Resource,
    Result,
    Transcript,
    Video,
)
from cinevox_services.db.sql import select_strings
from cinevox_services.db.validation import ValidatingSession, parse_stored_json
from cinevox_services.errors import NotFoundError
from cinevox_services.runtime.permissions import create_private_database

DATABASE_CONNECTION_ERRORS = (InterfaceError, InternalError, OperationalError)
_WRITE_LOCK_ID = 0xC1E0
_POSTGRES_ARGUMENTS = {"connect_timeout": 5}
# The timeout keeps a frozen process from holding the write lock indefinitely. The rest prevents
# plans made for small tables, including those of foreign key checks, from scanning a table once
# per row after one transaction has added thousands of rows.
_POSTGRES_WRITER_ARGUMENTS = {
    **_POSTGRES_ARGUMENTS,
    "options": "-c idle_in_transaction_session_timeout=5s -c enable_seqscan=off -c jit=off",
    "prepare_threshold": None,
}


class Database:
    def __init__(self, url: str) -> None:
        self._is_sqlite = url.startswith("sqlite")
        self.file: Path | None = None
        connect = partial(create_engine, json_deserializer=parse_stored_json)
        if self._is_sqlite:
            self.engine = connect(url, connect_args={"timeout": 30}, max_overflow=-1)
            self.file = Path(self.engine.url.database or "")
            event.listen(self.engine, "do_connect", _create_sqlite_file)
            event.listen(self.engine, "connect", _configure_sqlite)
            self._read_engine = self.engine
        else:
            url = url.replace("postgresql://", "postgresql+psycopg://")
            connect = partial(connect, url, pool_pre_ping=True)
            self.engine = connect(connect_args=_POSTGRES_WRITER_ARGUMENTS)
            # Postgres gives each statement its own snapshot anyway. Ending a transaction would
            # only cost round trips, and make psycopg drop its prepared statements.
            options = {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True}
            self._read_engine = connect(pool_size=10, connect_args=_POSTGRES_ARGUMENTS, **options)

    @contextmanager
    def begin_read(self) -> Iterator[Session]:
        with Session(self._read_engine) as session:
            if self._is_sqlite:
                session.execute(text("BEGIN"))
            yield session

    @contextmanager
    def begin_snapshot(self) -> Iterator[Session]:
        """Open a transaction in which all reads see one consistent snapshot."""
        with Session(self.engine) as session:
            if self._is_sqlite:
                session.execute(text("BEGIN"))
            else:
                session.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
                session.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
            yield session

    @contextmanager
    def begin_write(self) -> Iterator[Session]:
        """Open a write transaction. A global lock serializes writers, preventing stale reads."""
        with ValidatingSession(self.engine, expire_on_commit=False) as session, session.begin():
            lock_statement = f"SELECT pg_advisory_xact_lock({_WRITE_LOCK_ID})"
            session.execute(text("BEGIN IMMEDIATE" if self._is_sqlite else lock_statement))
            yield session

    def close(self) -> None:
        self._read_engine.dispose()
        self.engine.dispose()

    def migrate_schema(self) -> None:
        config = Config()
        config.set_main_option("script_location", "cinevox_migrations:.")
        with self.begin_write() as session:
            config.attributes["connection"] = session.connection()
            command.upgrade(config, "head")


def _create_sqlite_file(_dialect: Any, _record: Any, arguments: list[str], _options: Any) -> None:
    create_private_database(Path(arguments[0]))


def _configure_sqlite(connection: Any, _: Any) -> None:
    # The driver would otherwise begin transactions late, after their first reads.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA foreign_keys=ON")


def get_or_raise[Row: Resource](session: Session, table: type[Row], id: str) -> Row:
    resource = session.get(table, id) if is_valid_id(id) else None
    if resource is None:
        raise build_not_found_error(table, id)
    return resource


def require_resources(session: Session, ids: Iterable[str]) -> None:
    """Raise `NotFoundError` unless each of `ids` is an upload or a result."""
    id_column = select_strings(ids).subquery().c[0]
    tables = (Video, Recording, Atlas, FeatureUpload, Transcript, Result)
    is_missing = [~exists().where(table.id == id_column) for table in tables]
    if missing_id := session.scalar(select(id_column).where(*is_missing).limit(1)):
        raise NotFoundError(f"There is no resource with the id {missing_id!r}; it was deleted.")


def is_valid_id(text: str) -> bool:
    """Whether `text` is safe to query: Postgres raises an error for NUL and surrogates."""
    return text.isascii() and text.isprintable()


def build_not_found_error(table: type[Resource], id: str) -> NotFoundError:
    return NotFoundError(f"There is no {table.__name__.lower()} with the id {id!r}.")


def get_result_or_raise(session: Session, kind: str, id: str) -> Result:
    result = session.get(Result, id) if is_valid_id(id) else None
    message = f"There is no {kind} with the id {id!r}"
    if result is None:
        hint = " That is a job's id; pass its `result` instead." if id.startswith("job_") else ""
        raise NotFoundError(f"{message}.{hint}")
    if result.kind != kind:
        raise NotFoundError(f"{message}; that is of kind {result.kind}.")
    return result
