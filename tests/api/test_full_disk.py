"""Behavior of the gateway and the worker when the disk is full."""

import errno
import shutil
import subprocess

import numpy as np
import pytest
from sqlalchemy.exc import OperationalError

from cinevox.local import LocalServer
from cinevox_api.app import prepare_backend
from cinevox_api.routes.jobs import cancel_job
from cinevox_services.backend import Backend
from cinevox_services.db.models import Job, Result
from cinevox_services.jobs import transitions
from cinevox_services.settings import Settings
from tests.support.harness import ServerHarness, assert_problem_response, encode_npy
from tests.support.large_fit import LargeFit
from tests.support.requirements import skip_or_fail
from tests.support.videos import generate_numbered_frames, write_video


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        skip_or_fail("root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill_disk(directory):
    with (directory / "filler").open("ab", buffering=0) as file, pytest.raises(OSError) as raised:
        while True:
            file.write(bytes(2**20))
    assert raised.value.errno == errno.ENOSPC


def test_cancellation_and_deletion_use_disk_reserve_when_wal_must_grow(small_disk):
    backend = Backend(Settings(data=small_disk / "data"))
    prepare_backend(backend)
    fit = LargeFit(backend, 20)
    job_id = fit.submit_job()
    with backend.database.engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
    fill_disk(small_disk)
    with (
        pytest.raises(OperationalError, match="disk is full"),
        backend.database.begin_write() as session,
    ):
        transitions.cancel_job_tree(session, session.get(Job, job_id))
    assert cancel_job(backend, job_id).state == "cancelled"
    fill_disk(small_disk)
    fit.delete_result(fit.network_id)
    with backend.database.begin_read() as session:
        assert session.get(Result, fit.network_id) is None
    backend.database.close()


@pytest.mark.long
def test_full_disk_returns_507_and_allows_deletion_and_restart(small_disk):
    with LocalServer(small_disk / "data") as server, ServerHarness(server) as harness:
        # Its features exceed the disk's size, but the network processes only one frame.
        video = harness.client.upload_video(
            write_video(small_disk / "static.mp4", generate_numbered_frames(1) * 40, 1)
        )
        for volume_count in (4000, 12_000):
            upload = {
                "files": {"file": encode_npy(np.ones((volume_count, 1000)))},
                "data": {"subject": "s", "tr": "1"},
            }
            assert "disk is full" in assert_problem_response(
                harness.http.post("/recordings", **upload), 507
            )
        headers = {
            "Tus-Resumable": "1.0.0",
            "Upload-Length": str(shutil.disk_usage(small_disk).free),
        }
        assert "are available" in assert_problem_response(
            harness.http.post("/uploads", headers=headers), 507
        )
        url = harness.http.post("/uploads", headers=headers | {"Upload-Length": "1"}).headers[
            "Location"
        ]
        job = harness.get_job(
            harness.submit_job("/features", video=video, network="vgg16"), wait=60
        )
        assert "disk is full" in job["error"]
        assert harness.list_objects() == harness.list_registered_objects()
        assert harness.run_query("PRAGMA integrity_check") == [("ok",)]

        rng = np.random.default_rng(0)
        recordings = [
            harness.client.upload_recording(rng.random((250, 1000)), "s", tr=1) for _ in range(6)
        ]
        # Each iteration consumes the space that the previous deletion freed.
        for recording in recordings[:4]:
            fill_disk(small_disk)
            assert harness.http.delete(f"/recordings/{recording}").status_code == 204

        fill_disk(small_disk)
        response = harness.http.patch(url, headers=headers | {"Upload-Offset": "0"}, content=b"x")
        assert "disk is full" in assert_problem_response(response, 507)

        harness.backend.database.close()
        server.stop()
        fill_disk(small_disk)
        server.start()
        for recording in recordings[4:]:
            fill_disk(small_disk)
            assert harness.http.delete(f"/recordings/{recording}").status_code == 204

        (small_disk / "filler").unlink()
        assert harness.client.get("/recordings")["items"] == []
        assert harness.list_objects() == harness.list_registered_objects()
        assert harness.run_query("PRAGMA integrity_check") == [("ok",)]
        features = harness.client.run("/features", video=video, network="vgg16", frame_size=32)
        assert features["summary"]["seconds"] == 40
