"""The statement count under the write lock must be independent of the recording count."""

from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
from sqlalchemy import event, func, select, text

from cinevox_api.analyses.model import plan_model
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.routes.jobs import cancel_job
from cinevox_services.db.models import Blob, Job, JobDependency, Reference, Result
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import NotFoundError
from cinevox_services.jobs.attempts import Attempt
from cinevox_services.jobs.submission import JobSpec, submit_job
from cinevox_services.schemas.enums import JobKind
from tests.support.large_fit import LargeFit, observe_write_transactions, train_query_planner


def count_locked_statements(backend, recording_count):
    database, counts = backend.database, Counter()

    @contextmanager
    def count_operation(operation_name):
        def count_statement(*_):
            counts[operation_name] += 1

        @contextmanager
        def count_transaction():
            event.listen(database.engine, "before_cursor_execute", count_statement)
            yield
            event.remove(database.engine, "before_cursor_execute", count_statement)

        with observe_write_transactions(database, count_transaction):
            yield

    LargeFit(backend, recording_count).run_life_cycle(count_operation)
    return counts


def get_states(backend):
    with backend.database.begin_read() as session:
        return {job.label: (job.state, job.error) for job in session.scalars(select(Job))}


def build_spec(label, *dependencies):
    return JobSpec(JobKind.GROUP, label, {"label": label}, 1, [], dependencies)


def test_statement_count_is_independent_of_recording_count(backend):
    counts = count_locked_statements(backend, 2)
    assert count_locked_statements(backend, 30) == counts
    assert len(counts) == 10
    assert max(counts.values()) < 40
    with backend.database.begin_read() as session:
        assert session.scalars(select(Result.id)).all() == ["vgg16"]
        assert set(session.scalars(select(Job.state))) == {"cancelled", "failed"}
        for table in (Blob, Reference):
            assert session.scalar(select(func.count()).select_from(table)) == 0


@pytest.mark.parametrize("backend", ["servers"], indirect=True)
def test_postgres_row_count_is_linear_with_stale_statistics(backend):
    recording_count, write, row_counts = 200, backend.database.begin_write, []
    row_count_query = text(
        "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class "
        "WHERE relnamespace = 'public'::regnamespace"
    )

    @contextmanager
    def write_and_count_rows():
        with write() as session:
            initial_count = session.scalar(row_count_query)
            yield session
            row_counts.append(session.scalar(row_count_query) - initial_count)

    train_query_planner(backend)
    backend.database.begin_write = write_and_count_rows
    LargeFit(backend, recording_count).run_life_cycle(nullcontext)
    assert recording_count < max(row_counts) < recording_count**2 / 2


def test_submission_stores_all_dependencies_and_references(backend):
    fit = LargeFit(backend, 3, per_layer=True)
    with backend.database.begin_read() as session:
        root_spec = plan_model(InputResolver(session, backend.settings), fit.request)
    fit.submit_job()
    with backend.database.begin_read() as session:
        keys = dict(session.execute(select(Job.id, Job.key)).all())
        edges, references = (
            session.execute(select(table.__table__)).all() for table in (JobDependency, Reference)
        )
    specs = [root_spec, *root_spec.dependencies, *root_spec.dependencies[0].dependencies]
    assert sorted(keys.values()) == sorted(spec.key for spec in specs)
    assert {(keys[job_id], keys[dependency_id]) for job_id, dependency_id in edges} == {
        (spec.key, dependency.key) for spec in specs for dependency in spec.dependencies
    }
    assert {(keys[job_id], input_id) for job_id, input_id in references} == {
        (spec.key, input_id) for spec in specs for input_id in spec.input_ids if input_id
    }


def test_submission_rejects_input_deleted_after_planning(backend):
    fit = LargeFit(backend, 2)
    with backend.database.begin_read() as session:
        root_spec = plan_model(InputResolver(session, backend.settings), fit.request)
    fit.delete_result(fit.network_id)
    with pytest.raises(NotFoundError, match=fit.network_id):
        submit_job(backend, root_spec)
    assert get_states(backend) == {}


def test_failure_and_cancellation_skip_shared_and_requested_jobs(backend):
    failing, shared, requested, exclusive = map(
        build_spec, ("failing", "shared", "requested", "exclusive")
    )
    left, right = build_spec("left", failing, exclusive), build_spec("right", exclusive, shared)
    submit_job(backend, build_spec("root", left, right, exclusive, requested))
    other_root = submit_job(backend, build_spec("other_root", shared, requested))
    submit_job(backend, requested)
    Attempt.claim_job(backend, submit_job(backend, failing).id).record_failure("Invalid input.")
    expected_states = {"failing": ("failed", "Invalid input.")}
    expected_states |= dict.fromkeys(["left", "root"], ("failed", "failing failed. Invalid input."))
    expected_states |= dict.fromkeys(["right", "exclusive"], ("cancelled", None))
    expected_states |= dict.fromkeys(["other_root", "shared", "requested"], ("queued", None))
    assert get_states(backend) == expected_states
    cancel_job(backend, other_root.id)
    assert get_states(backend) == expected_states | dict.fromkeys(
        ["other_root", "shared"], ("cancelled", None)
    )


def test_select_strings_exceeds_bind_parameter_limit(backend):
    values = [*map(str, range(70_000)), "é'\"\\"]
    with backend.database.begin_read() as session:
        assert session.scalars(select_strings(values)).all() == values
