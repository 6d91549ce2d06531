import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.harness import LONG_IF_DISTRIBUTED, assert_problem_response, on_both_deployments
from tests.support.videos import write_video

FAST_NETWORK = {"network": "vgg16", "frame_size": 32}
SLOW_NETWORK = {"network": "vgg16", "frame_size": 224, "precision": "float32"}


def has_progress(job):
    return job["state"] == "running" and job["progress"] > 0


def prepare_fit_requests(harness, duration_seconds=60, subjects=("a",), **options):
    """Upload a video and one recording per subject. Return the video id and the request bodies."""
    video, _ = harness.create_video(duration_seconds)
    responses = np.random.default_rng(0).normal(size=(duration_seconds, 5))
    recordings = [
        harness.client.upload_recording(responses, subject, video=video, tr=1)
        for subject in subjects
    ]
    return video, [
        {"recordings": [recording], **FAST_NETWORK, **options} for recording in recordings
    ]


def query_video_jobs(harness, video, columns):
    query = f"SELECT {columns} FROM jobs WHERE CAST(parameters AS text) LIKE '%{video}%'"
    return harness.run_query(query)


def get_extraction_id(harness, video):
    return dict(query_video_jobs(harness, video, "kind, id"))["features"]


def list_running_processes(processes):
    _, remaining_processes = psutil.wait_procs(processes, timeout=0)
    return [process for process in remaining_processes if process.status() != "zombie"]


@on_both_deployments
def test_equal_requests_are_deduplicated_and_subjects_share_dependencies(harness):
    video, bodies = prepare_fit_requests(harness, subjects="ab")
    with ThreadPoolExecutor(6) as pool:
        job_ids = list(pool.map(lambda body: harness.submit_job("/models", **body), bodies * 3))
    assert len(set(job_ids)) == 2
    for job_id in job_ids[:2]:
        assert harness.get_job(job_id, wait=60)["state"] == "succeeded"
    assert harness.submit_job("/models", **bodies[0], variance=0.9) == job_ids[0]
    dependencies = query_video_jobs(harness, video, "kind, attempt")
    assert sorted(dependencies) == [("basis", 1), ("features", 1)]


@on_both_deployments
def test_fit_events_include_extraction_progress(harness):
    _, (body,) = prepare_fit_requests(harness, 40, frame_size=96)
    job_id = harness.submit_job("/models", **body)
    lines = harness.http.get(f"/jobs/{job_id}/events").text.splitlines()
    events = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]
    progress = [event["progress"] for event in events]
    assert progress == sorted(progress)
    assert any(event["state"] == "queued" and event["progress"] > 0 for event in events)
    assert events[-1] == harness.get_job(job_id)
    assert (events[-1]["state"], progress[-1]) == ("succeeded", 1)


@on_both_deployments
def test_dependency_is_cancelled_only_with_its_last_dependent(harness):
    video, bodies = prepare_fit_requests(harness, 600, "ab", **SLOW_NETWORK)
    first_id, second_id = (harness.submit_job("/models", **body) for body in bodies)
    extraction_id = get_extraction_id(harness, video)
    harness.wait_until(extraction_id, has_progress)
    assert harness.http.post(f"/jobs/{first_id}/cancel").json()["state"] == "cancelled"
    assert harness.get_job(extraction_id, wait=0.3)["state"] == "running"
    response = harness.http.post(f"/jobs/{extraction_id}/cancel")
    assert "is needed by" in assert_problem_response(response, 409)
    assert "is needed by" in assert_problem_response(harness.http.delete(f"/videos/{video}"), 409)
    next_id = harness.submit_job("/features", video=harness.create_video(2)[0], **FAST_NETWORK)
    compute_process = harness.get_compute_process()
    harness.http.post(f"/jobs/{second_id}/cancel")
    deadline = time.monotonic() + 5
    assert harness.get_job(extraction_id)["state"] == "cancelled"
    # The extraction has stopped once its process is killed, or the only worker starts the next job.
    while list_running_processes([compute_process]) and not harness.get_job(next_id)["started_at"]:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert harness.wait_until(next_id, lambda job: job["finished_at"])["state"] == "succeeded"
    resubmitted_id = harness.submit_job("/models", **bodies[0])
    assert resubmitted_id != first_id
    harness.http.post(f"/jobs/{resubmitted_id}/cancel")


@on_both_deployments
def test_corrupt_video_fails_dependent_jobs_with_its_file_name(harness, tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 255, (40, 64, 64, 3), np.uint8))
    path = write_video(tmp_path / "corrupt.mp4", frames, 1)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 9000] = bytes(9000)
    path.write_bytes(content)
    video = harness.client.upload_video(path)
    recording = harness.client.upload_recording(np.eye(40, 3), "a", video=video, tr=1)
    job_id = harness.submit_job("/models", recordings=[recording], **FAST_NETWORK)
    job = harness.get_job(job_id, wait=60)
    assert job["state"] == "failed"
    assert "corrupt.mp4 failed. The video is damaged or truncated at second" in job["error"]
    assert harness.http.delete(f"/jobs/{job_id}").status_code == 204


@pytest.mark.long
def test_fit_and_client_survive_shutdown_and_sigkill_and_no_process_outlives_serve(start_server):
    harness = start_server("embedded", shutdown_seconds=100)
    video, (body,) = prepare_fit_requests(harness, 240, frame_size=64)
    job_id = harness.submit_job("/models", **body)
    extraction_id = get_extraction_id(harness, video)
    harness.wait_until(extraction_id, has_progress)
    (compute_process := harness.get_compute_process()).suspend()
    row_count = round(240 * harness.get_job(extraction_id)["progress"])
    results = []
    client_thread = threading.Thread(target=lambda: results.append(harness.client.wait(job_id)))
    client_thread.start()
    # As Slurm does, signal every process.
    for process in harness.list_processes():
        process.terminate()
    while "Waiting for a checkpoint" not in harness.server.log_path.read_text():
        time.sleep(0.05)
    compute_process.resume()
    assert harness.server.process.wait() == 0
    assert not results
    query = f"SELECT state, crashes, checkpoint FROM jobs WHERE id = '{extraction_id}'"
    ((state, crash_count, checkpoint),) = harness.run_query(query)
    assert (state, crash_count) == ("queued", 0)
    assert json.loads(checkpoint)["progress"]["seconds"] >= row_count > 0

    harness.server.start()
    harness.wait_until(extraction_id, lambda job: has_progress(job) and job["progress"] > 0.5)
    for process in harness.list_processes():
        process.kill()
    harness.server.process.wait()

    harness.server.start()
    assert harness.get_job(job_id, wait=120)["state"] == "succeeded"
    client_thread.join()
    assert results[0].array("cv_r").shape == (5,)
    assert len(harness.client.get("/models")["items"]) == 1
    assert len(harness.client.get("/features")["items"]) == 1
    assert harness.list_objects() == harness.list_registered_objects()

    serve_process, *descendants = harness.list_processes()
    serve_process.kill()
    deadline = time.monotonic() + 30
    while list_running_processes(descendants) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert list_running_processes(descendants) == []


@pytest.mark.long
@on_both_deployments
def test_job_fails_after_three_crashes_and_worker_continues(harness):
    job_id = harness.submit_job("/features", video=harness.create_video(600)[0], **SLOW_NETWORK)
    query = f"SELECT crashes FROM jobs WHERE id = '{job_id}'"
    for crash_count in (1, 2, 3):
        harness.wait_until(job_id, lambda job: job["stage"] == "extracting features")
        harness.get_compute_process().kill()
        harness.wait_until(
            job_id, lambda _, expected=crash_count: harness.run_query(query) == [(expected,)]
        )
    assert "crashed or was killed 3 times" in harness.get_job(job_id, wait=30)["error"]
    result = harness.client.run("/features", video=harness.create_video(3)[0], **FAST_NETWORK)
    assert result["arrays"]["block5"]["shape"] == [3, 512]


@pytest.mark.parametrize("harness", LONG_IF_DISTRIBUTED, indirect=True)
def test_prediction_preempts_running_and_queued_extractions(harness, study):
    videos = [harness.create_video(400)[0] for _ in range(4)]
    extraction_ids = [
        harness.submit_job("/features", video=video, network="vgg16", frame_size=96)
        for video in videos
    ]
    harness.wait_until(extraction_ids[0], has_progress)
    harness.client.run("/predict", model=study.model["id"], video=harness.create_video(10)[0])
    extractions = [harness.get_job(job_id) for job_id in extraction_ids]
    for job_id in extraction_ids:
        harness.http.post(f"/jobs/{job_id}/cancel")
    assert [job["result"] for job in extractions] == [None] * 4


def train_and_extract(harness, on_submit):
    """Return the loss and the features. `on_submit` receives the id of each of the two jobs."""

    def run_job(route, **body):
        job_id = harness.submit_job(route, frame_size=32, **body)
        on_submit(job_id)
        return harness.client.wait(job_id)

    clips = [
        {"video": harness.create_video(3, seed)[0], "label": seed % 2} for seed in range(50, 55)
    ]
    options = {"architecture": "process-memory", "epochs": 6}
    network = run_job("/networks/train", train=clips[1:], validation=clips[:1], **options)
    features = run_job("/features", video=harness.create_video(160, 60)[0], network=network["id"])
    return network.array("loss"), features.array("block5")


@pytest.mark.long
def test_training_and_extraction_resume_from_checkpoints_with_equal_results(
    start_server, embedded_server
):
    harness = start_server("embedded", checkpoint_seconds=0)

    def interrupt_job(job_id):
        harness.wait_until(job_id, lambda job: job["progress"] > 0.5)
        harness.get_compute_process().kill()
        ((checkpoint,),) = harness.run_query(f"SELECT checkpoint FROM jobs WHERE id = '{job_id}'")
        progress = json.loads(checkpoint)["progress"]
        assert min(progress.get(unit, 99) for unit in ("epochs", "seconds")) >= 2

    resumed_arrays = train_and_extract(harness, interrupt_job)
    expected_arrays = train_and_extract(embedded_server, lambda _: None)
    for actual, expected in zip(resumed_arrays, expected_arrays, strict=True):
        assert np.array_equal(actual, expected)
    assert harness.run_query("SELECT attempt FROM jobs") == [(2,), (2,)]
    ((extraction_id,),) = harness.run_query("SELECT id FROM jobs WHERE kind = 'features'")
    object_keys = [key for key in harness.list_registered_objects() if extraction_id in key]
    assert {key.split("/")[2] for key in object_keys} == {"1", "2"}
