import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import create_engine

from cinevox_services.runtime import startup


def test_startup_retries_busy_database_and_logs_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(startup, "_RETRY_SECONDS", 0)
    engine = create_engine(f"sqlite:///{tmp_path}/test.db", connect_args={"timeout": 0})
    attempt_count = 0

    def create_table():
        nonlocal attempt_count
        attempt_count += 1
        if attempt_count == 3:
            lock_owner.rollback()
        with engine.connect() as connection:
            connection.exec_driver_sql("CREATE TABLE test (id)")

    with closing(sqlite3.connect(tmp_path / "test.db")) as lock_owner:
        lock_owner.execute("BEGIN EXCLUSIVE")
        startup.prepare_or_exit(create_table)
    engine.dispose()
    assert attempt_count == 3
    assert caplog.messages == ["Waiting for the database or the object store: database is locked"]


def test_startup_exits_on_permanent_sqlite_error(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/missing/test.db")
    with pytest.raises(SystemExit, match="SQLITE_CANTOPEN"):
        startup.prepare_or_exit(engine.connect)
