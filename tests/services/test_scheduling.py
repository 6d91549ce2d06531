"""The order in which jobs are claimed. The tests act as the worker."""

from sqlalchemy import update

from cinevox_services.db.models import Job, Result, Video, generate_id
from cinevox_services.jobs.attempts import Attempt
from cinevox_services.jobs.scheduling import find_next_job, has_pending_jobs, should_preempt
from cinevox_services.jobs.submission import JobSpec, submit_job
from cinevox_services.request_context import KEY_ID
from cinevox_services.schemas.enums import JobKind, Queue
from cinevox_services.storage.arrays import StagedObjects


def build_spec(label, cost=1, dependencies=(), **options):
    return JobSpec(JobKind.GROUP, label, {"label": label}, cost, [], dependencies, **options)


def submit_jobs(backend, key_id, *specs):
    """Submit each spec later than the previous one, and mark all as published long ago."""
    for spec in specs:
        with KEY_ID.set(key_id):
            submit_job(backend, spec)
        with backend.database.begin_write() as session:
            session.execute(update(Job).values(created_at=Job.created_at - 1, published_at=1))


def claim_next_job(backend):
    job = find_next_job(backend)
    return job.label, Attempt.claim_job(backend, job.id)


def complete_attempt(attempt):
    result = Result(id=generate_id("result"), kind=JobKind.GROUP, title="", summary={})
    attempt.record_success(result, StagedObjects(attempt.backend.store, "jobs/test"))


def run_all_jobs(backend):
    labels = []
    while find_next_job(backend):
        label, attempt = claim_next_job(backend)
        complete_attempt(attempt)
        labels.append(label)
    return " ".join(labels)


def test_keys_alternate_and_urgent_jobs_come_first(backend):
    def build_prediction(label):
        return build_spec(label.upper(), 1, [build_spec(label)], is_urgent=True)

    submit_jobs(backend, "c", build_spec("c1"), build_spec("c2"))
    submit_jobs(backend, "a", *map(build_prediction, ("a1", "a2", "a3")), build_spec("a4"))
    submit_jobs(backend, "b", build_prediction("b1"))
    assert run_all_jobs(backend) == "a1 b1 A1 B1 a2 A2 a3 A3 c1 a4 c2"


def test_shared_job_is_scheduled_with_the_shorter_backlog(backend):
    submit_jobs(backend, "b", build_spec("b1"))
    submit_jobs(backend, "a", *map(build_spec, ("a1", "a2", "a3", "shared", "a4", "b1")))
    submit_jobs(backend, "c", build_spec("shared"))
    assert run_all_jobs(backend) == "b1 a1 shared a2 a3 a4"


def test_turns_are_counted_within_the_queues_of_a_worker(backend):
    for key in "ab":
        submit_jobs(backend, key, *(build_spec(key + i, queue=Queue.NETWORK) for i in "12"))
    submit_jobs(backend, "a", build_spec("other"))
    backend.settings.queues = [Queue.NETWORK]
    assert [claim_next_job(backend)[0] for _ in range(2)] == ["a1", "b1"]
    backend.settings.queues = [Queue.COMPUTE]
    assert run_all_jobs(backend) == "other"
    backend.settings.queues = [Queue.NETWORK]
    assert run_all_jobs(backend) == "a2 b2"


def test_extractions_of_one_video_are_consecutive(backend):
    fields = {"name": "", "duration": 1, "width": 1, "height": 1, "frame_rate": 1, "object_key": ""}
    with backend.database.begin_write() as session:
        session.add_all(Video(id=id, sha256=id, **fields) for id in "xy")
    for label in ("x1", "y1", "x2", "y2"):
        parameters = {"video": label[0], "label": label}
        submit_jobs(backend, "a", JobSpec(JobKind.FEATURES, label, parameters, 1, [label[0]]))
    assert run_all_jobs(backend) == "x1 x2 y1 y2"


def test_running_job_yields_to_urgent_job_or_to_shorter_job_of_another_key(backend):
    submit_jobs(backend, "a", build_spec("long", 100), build_spec("short", 1))
    _, attempt = claim_next_job(backend)
    assert not should_preempt(backend, attempt.job_id)
    submit_jobs(backend, "b", build_spec("medium", 30))
    assert should_preempt(backend, attempt.job_id)
    attempt.preempt_job()
    label, attempt = claim_next_job(backend)
    submit_jobs(backend, "b", build_spec("medium", 30))
    assert (label, should_preempt(backend, attempt.job_id)) == ("medium", False)
    submit_jobs(backend, "b", build_spec("urgent", 1000, is_urgent=True))
    assert should_preempt(backend, attempt.job_id)
    label, attempt = claim_next_job(backend)
    assert (label, should_preempt(backend, attempt.job_id)) == ("urgent", False)


def test_blocked_job_is_pending_only_while_another_runs(backend):
    submit_jobs(backend, "a", build_spec("blocked", 1, [build_spec("first")], queue=Queue.NETWORK))
    first_id = find_next_job(backend).id
    backend.settings.queues = [Queue.NETWORK]
    assert not has_pending_jobs(backend)
    attempt = Attempt.claim_job(backend, first_id)
    assert has_pending_jobs(backend)
    complete_attempt(attempt)
    claim_next_job(backend)[1].requeue_with_backoff()
    assert has_pending_jobs(backend)
