"""Sizes in listings, and `cinevox prune`. Data are simulated."""

import json
import re

import numpy as np
from sqlalchemy import select, update

from cinevox_services.db.models import Job, JobDependency, Result, Video
from cinevox_services.jobs.submission import JobSpec, get_or_create_job
from cinevox_services.schemas.enums import JobKind
from tests.support.command import invoke_command
from tests.support.corruption import corrupt_object
from tests.support.simulation import simulate_bold

NETWORK = {"network": "vgg16", "frame_size": 32, "layers": ["block4", "block5"]}


def run_command(harness, *arguments):
    return invoke_command(*arguments, server=harness.server).stdout


def mark_jobs_unused(harness, start_time):
    """Backdate this test's jobs, so that `unused_days=1` spares the cache of other tests."""
    with harness.backend.database.begin_write() as session:
        session.execute(update(Job).where(Job.created_at >= start_time).values(last_requested_at=0))


def get_upload_time(harness, video):
    return harness.run_query(f"SELECT created_at FROM videos WHERE id = '{video}'")[0][0]


def get_result_ids(harness):
    return {id for (id,) in harness.run_query("SELECT id FROM results")}


def test_predictions_and_maps_are_equal_after_prune(harness):
    client, rng, videos, recordings = harness.client, np.random.default_rng(0), [], []
    for seconds in (70, 40):
        video, states = harness.create_video(seconds)
        signal = simulate_bold(states, np.arange(seconds), offset=0.5)
        responses = signal / signal.std(0) + 0.1 * rng.normal(size=signal.shape)
        recordings.append(client.upload_recording(responses, "pruned", video=video, tr=1))
        videos.append(video)
    model = client.fit(recordings=recordings[:1], hrf_peak=5, **NETWORK)
    evaluation = client.evaluate(model=model, recordings=recordings[1:])

    def compute_arrays():
        results = [
            client.predict(model=model, video=videos[1]),
            client.maps(evaluation=evaluation, min_r=-1),
        ]
        arrays = {name: result.array(name) for result in results for name in result["arrays"]}
        for result in results:
            client.delete(f"/results/{result.id}")
        return arrays

    expected_arrays = compute_arrays()
    mark_jobs_unused(harness, get_upload_time(harness, videos[0]))
    result_ids = get_result_ids(harness)
    sizes = {entry["path"]: entry["size"] for entry in harness.backend.store.list_objects()}
    listed_sizes = {result["id"]: result["size_bytes"] for result in client.items("results")}
    plan = client.post("/prune", dry_run=True, unused_days=1)
    assert [item["kind"] for item in plan["items"]] == ["features"] * 2
    output = run_command(harness, "prune", "--dry-run", "--unused-days", "1")
    assert all(item["id"] in output for item in plan["items"])
    assert get_result_ids(harness) == result_ids

    assert json.loads(run_command(harness, "prune", "--unused-days", "1", "--json")) == plan
    pruned_ids, object_keys = {item["id"] for item in plan["items"]}, harness.list_objects()
    assert get_result_ids(harness) == result_ids - pruned_ids
    freed_bytes = sum(sizes[key] for key in sizes.keys() - object_keys - {"identity"})
    assert freed_bytes == plan["size_bytes"] == sum(listed_sizes[id] for id in pruned_ids) > 0
    manifests = str(harness.run_query("SELECT arrays, details FROM results"))
    assert set(re.findall(r"jobs/job_\w+/\d+/\w+", manifests)) <= object_keys
    np.testing.assert_equal(compute_arrays(), expected_arrays)
    assert re.search(rf"{videos[0]} .* \d+\.\d kB", run_command(harness, "list", "videos"))


def test_prune_keeps_results_that_are_used_or_cannot_be_recomputed(harness):
    cases = ("recomputable", "requested", "dependency", "source", "version", "device")
    videos = {case: harness.create_video(2)[0] for case in cases}
    ids = {case: harness.client.features(video=videos[case], **NETWORK).id for case in cases}
    with harness.backend.database.begin_write() as session:
        dependent = get_or_create_job(session, JobSpec(JobKind.GROUP, "", ids, 1, []), 100)
        dependent.not_before = 1e12
        jobs = {case: session.scalar(select(Job).filter_by(result=ids[case])) for case in cases}
        for case, job in jobs.items():
            job.is_requested = case == "requested"
        session.add(JobDependency(job_id=dependent.id, dependency_id=jobs["dependency"].id))
        for case, change in (
            ("version", {"parameters": {"features_version": 99}}),
            ("device", {"device": "cuda (H100)"}),
        ):
            result = session.get(Result, ids[case])
            result.provenance = result.provenance | change
        source_key = session.get(Video, videos["source"]).object_key
    corrupt_object(harness.backend.settings.store_url, source_key, "deleted")
    mark_jobs_unused(harness, get_upload_time(harness, videos["recomputable"]))
    try:
        report = harness.client.post("/prune", unused_days=1)
        assert [item["id"] for item in report["items"]] == [ids.pop("recomputable")]
        reasons = {item["id"]: item["reason"] for item in report["kept"]}
        expected = {"source": "is missing", "version": "version=99", "device": "cuda (H100)"}
        assert len(reasons) == 3
        assert all(text in reasons[ids[case]] for case, text in expected.items())
        assert get_result_ids(harness) >= set(ids.values())
    finally:
        harness.client.cancel(dependent.id)
        harness.client.delete(f"/jobs/{dependent.id}")
        harness.client.delete(f"/results/{ids['requested']}")
        for video in videos.values():
            harness.client.delete(f"/videos/{video}")
