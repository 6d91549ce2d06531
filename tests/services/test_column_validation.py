"""Validation of written values, on SQLite and Postgres."""

import math
import re
from functools import reduce

import pytest
from sqlalchemy import func, insert, select

from cinevox_services.db.models import Job, Result, Video
from cinevox_services.errors import RequestError
from cinevox_services.jobs.attempts import Attempt
from cinevox_services.jobs.submission import JobSpec, submit_job
from cinevox_services.schemas.enums import JobKind

VIDEO = {"id": "v", "name": "", "sha256": "", "object_key": ""}
VIDEO |= {"duration": 1.0, "width": 1, "height": 1, "frame_rate": 1.0}
RESULT = {"id": "r", "kind": JobKind.GROUP, "title": "", "summary": {}}
INVALID_VALUES = [
    (Video, "name", "a\0", r"name is 'a\x00', which contains the invalid character U+0000"),
    (Video, "name", "\udcff", "U+DCFF"),
    (Video, "duration", math.nan, "duration is nan"),
    (Video, "frame_rate", math.inf, "frame_rate is inf"),
    (Video, "width", 2**31, "width is outside the range of a 32-bit integer"),
    (Result, "notes", ["valid", "\ud800"], r"notes[1] is '\ud800'"),
    (Result, "summary", {"a": {"\0": 1}}, r"summary['a'] has a key that is '\x00'"),
    (Result, "summary", {"a": [(0, -math.inf)]}, "summary['a'][0][1] is -inf"),
    (Result, "summary", {"a": 10**5000}, "64-bit integer"),
    (Result, "summary", reduce(lambda inner, _: {"a": inner}, range(300), {}), "nested more than"),
]


def test_inserts_and_updates_reject_invalid_values_and_commit_nothing(backend):
    def add_row(session, table, fields):
        session.add(table(**fields))

    def insert_rows(session, table, fields):
        session.execute(insert(table), [fields])

    def update_row(session, table, fields):
        session.add(row := table(**valid_rows[table]))
        session.flush()
        for name, value in fields.items():
            setattr(row, name, value)

    valid_rows = {Video: VIDEO, Result: RESULT}
    for table, column, value, expected_message in INVALID_VALUES:
        for write_row in (add_row, insert_rows, update_row):
            with (
                pytest.raises(RequestError, match=re.escape(expected_message)),
                backend.database.begin_write() as session,
            ):
                write_row(session, table, valid_rows[table] | {column: value})
    with backend.database.begin_read() as session:
        for table in valid_rows:
            assert session.scalar(select(func.count()).select_from(table)) == 0


def test_valid_text_and_numbers_are_stored_unchanged(backend):
    summary = {"🧠": ["é\t\n", "\\ud800", "\\u0000", "\ufffd", 2**63 - 1, 1e308, None, True]}
    with backend.database.begin_write() as session:
        session.add(Result(**RESULT | {"title": "🧠", "summary": summary}))
    with backend.database.begin_read() as session:
        assert session.execute(select(Result.title, Result.summary)).one() == ("🧠", summary)


def test_job_error_escapes_invalid_characters(backend):
    job = submit_job(backend, JobSpec(JobKind.GROUP, "", {}, 1, []))
    Attempt.claim_job(backend, job.id).record_failure("No variable a\0\ud800.")
    with backend.database.begin_read() as session:
        assert session.get(Job, job.id).error == r"No variable a\x00\ud800."
