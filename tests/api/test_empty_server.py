"""Tests that cannot use the shared servers. They share one server per deployment.

The deletion test runs first, because it requires an empty database and store.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cinevox.local import LocalServer
from cinevox_services.backend import Backend
from cinevox_services.db.models import FeatureUpload, Transcript, Video
from cinevox_services.settings import Settings
from cinevox_services.storage import backup
from tests.support.deployment import DistributedDeployment, run_cli
from tests.support.harness import SimulatedStudy, assert_problem_response


def test_deletion_in_dependency_order_frees_all_rows_and_objects(dedicated_server):
    harness = dedicated_server
    video, _ = harness.create_video(60)
    responses = np.random.default_rng(0).normal(size=(60, 5))
    recording = harness.client.upload_recording(responses, "a", video=video, tr=1)
    model = harness.client.fit(recordings=[recording], network="vgg16", frame_size=32).id
    assert recording in assert_problem_response(harness.http.delete(f"/videos/{video}"), 409)
    assert model in assert_problem_response(harness.http.delete(f"/recordings/{recording}"), 409)
    assert "built in" in assert_problem_response(harness.http.delete("/networks/vgg16"), 409)
    for route in (f"/models/{model}", f"/recordings/{recording}", f"/videos/{video}"):
        assert harness.http.delete(route).status_code == 204
        assert_problem_response(harness.http.get(route), 404)
    assert harness.list_objects() == set()
    query = "SELECT key FROM blobs UNION SELECT id FROM jobs UNION SELECT used FROM uses"
    assert harness.run_query(query) == []


def test_backup_restores_stimuli_and_uploads(dedicated_server, tmp_path):
    harness, values = dedicated_server, np.arange(20, dtype="f4").reshape(10, 2)
    clip = {"name": "logo", "onset": 1.0, "duration": 2.0, "start": 0.0}
    stimulus = harness.client.create_stimulus("saved", 10, [clip])
    upload_id = harness.client.upload_features(values, stimulus, "saved", 1, columns=["a", "b"])
    (tmp_path / "words.csv").write_text("onset,word\n1,saved\n")
    transcript_id = harness.client.upload_transcript(tmp_path / "words.csv", stimulus)
    backup.create_backup(harness.backend, tmp_path / "backup")
    target = Backend(Settings(data=tmp_path / "target"))
    backup.restore_backup(tmp_path / "backup", target)
    with target.database.begin_read() as session:
        upload = session.get(FeatureUpload, upload_id)
        words_key = session.get(Transcript, transcript_id).object_key
        assert session.get(Video, stimulus).shared_clips == [clip]
    assert (upload.is_current, upload.layout["columns"]) == (True, ["a", "b"])
    np.testing.assert_array_equal(target.open_array(upload.arrays["features"]).load(), values)
    assert json.loads((target.store.directory / words_key).read_text()) == [["saved", 1, 0]]
    target.close()


@pytest.mark.parametrize("dedicated_server", ["distributed"], indirect=True, scope="module")
@pytest.mark.long
def test_backup_opens_embedded_and_restores_to_distributed(dedicated_server, servers, tmp_path):
    harness, backup_directory = dedicated_server, tmp_path / "backup"
    settings = {"data": tmp_path / "cli-data", **harness.server.urls}
    assert run_cli("backup", backup_directory, **settings).returncode == 0
    study = SimulatedStudy(harness)
    assert run_cli("backup", backup_directory, **settings).returncode == 0
    assert "already contains data" in run_cli("restore", backup_directory, **settings).stderr

    def compute_prediction(client):
        result = client.run("/predict", model=study.model["id"], video=study.test_video)
        return result.array("prediction")

    expected = compute_prediction(harness.client)
    restored_stack = DistributedDeployment(servers, tmp_path / "restored")
    assert run_cli("restore", backup_directory, **settings | restored_stack.urls).returncode == 0
    with restored_stack, LocalServer(backup_directory) as local_server:
        for server in (restored_stack, local_server):
            with server.create_client(progress=False) as client:
                assert np.array_equal(compute_prediction(client), expected, equal_nan=True)
    assert "may have newer data" in run_cli("backup", backup_directory, **settings).stderr


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_schemathesis_finds_no_server_error_or_schema_mismatch(dedicated_server):
    harness = dedicated_server
    study = SimulatedStudy(harness)
    job_id = harness.submit_job(
        "/evaluate", model=study.model["id"], recordings=[study.test_recording]
    )
    existing_ids = {
        "results": harness.client.wait(job_id)["id"],
        "jobs": job_id,
        "models": study.model["id"],
        "videos": study.test_video,
        "recordings": study.test_recording,
        "networks": "vgg16",
    }
    (harness.directory / "schemathesis.toml").write_text(
        "".join(
            f'[[operations]]\ninclude-name-regex = "^GET /{collection}/"\n'
            f'parameters = {{ id = "{resource_id}", name = "r" }}\n'
            for collection, resource_id in existing_ids.items()
        )
    )
    aspects = ("status_code", "content_type", "response_schema")
    checks = ",".join(["not_a_server_error", *(f"{aspect}_conformance" for aspect in aspects)])
    executable = Path(sys.executable).with_name("schemathesis")
    command = [executable, "run", f"{harness.server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {harness.server.key}", "--checks", checks]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "0"]
    process = subprocess.run(command, cwd=harness.directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-8000:]
