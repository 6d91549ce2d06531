"""Authentication, request size limits, pagination and server startup."""

import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cinevox import CinevoxError, Client
from cinevox.local import LocalServer
from cinevox_services.keys import derive_cookie
from tests.support.deployment import kill_process_tree
from tests.support.harness import assert_problem_response, create_http_client, on_both_deployments
from tests.support.videos import generate_numbered_frames, write_video


@on_both_deployments
def test_every_route_requires_key_with_sufficient_role(harness):
    keys = {
        role: harness.client.post("/keys", name=role, role=role)
        for role in ("read", "write", "admin")
    }
    harness.client.delete(f"/keys/{keys['admin']['id']}")
    assert "last admin" in assert_problem_response(harness.http.delete("/keys/key_first"), 409)
    assert keys["read"]["key"] not in harness.http.get("/keys").text + str(
        harness.run_query("SELECT * FROM api_keys")
    )
    with create_http_client(harness.server.url) as anonymous_client:
        assert anonymous_client.get("/health").status_code == 200
        paths = anonymous_client.get("/openapi.json").json()["paths"]
        protected_paths = paths.keys() - {"/health", "/logout"}
        routes = [
            (method, re.sub(r"{\w+}", "x", path))
            for path in protected_paths
            for method in paths[path]
        ]
        assert len(routes) > 25
        for method, path in routes:
            assert_problem_response(anonymous_client.request(method, path), 401)
            statuses = {
                role: anonymous_client.request(
                    method, path, headers={"Authorization": f"Bearer {key['key']}"}
                ).status_code
                for role, key in keys.items()
            }
            assert statuses["admin"] == 401
            assert (statuses["write"] == 403) == path.startswith("/keys")
            is_write = method != "get" and path != "/login"
            assert (statuses["read"] == 403) == (path.startswith("/keys") or is_write)
            anonymous_client.cookies.clear()


@on_both_deployments
def test_batched_requests_receive_matching_responses(harness):
    videos = [harness.create_video(3)[0] for _ in range(2)]
    jobs = [
        harness.submit_job("/features", video=video, network="vgg16", frame_size=32)
        for video in videos
    ]
    revoked_key = harness.client.post("/keys", name="revoked", role="read")
    harness.client.delete(f"/keys/{revoked_key['id']}")
    cases = 25 * [
        *((harness.server.key, job, 200) for job in jobs),
        *((harness.server.key, job, 404) for job in ("job_none", "%00")),
        *((key, jobs[0], 401) for key in (revoked_key["key"], derive_cookie(harness.server.key))),
    ]

    def send_request(case):
        key, job, _ = case
        return harness.http.get(f"/jobs/{job}", headers={"Authorization": f"Bearer {key}"})

    with ThreadPoolExecutor(20) as executor:
        for (_, job, status), response in zip(
            cases, executor.map(send_request, cases), strict=True
        ):
            assert response.status_code == status
            assert status != 200 or response.json()["id"] == job


def test_key_and_content_length_are_checked_before_body_is_read(harness):
    assert harness.send_upload_headers(10**11, "wrong") == 401
    assert harness.send_upload_headers(10**11, harness.server.key) == 413


def test_chunked_body_over_size_limit_is_rejected(harness):
    response = harness.http.post("/models", content=iter([b" " * 2**20] * 17))
    assert "larger than the limit" in assert_problem_response(response, 413)


@on_both_deployments
def test_duplicate_video_is_stored_once_and_name_is_preserved(harness, tmp_path):
    content = write_video(tmp_path / "a.mp4", generate_numbered_frames(12)).read_bytes()
    name = "../../<b>é.mp4"
    first, second = (
        harness.http.post("/videos", files={"file": (filename, content)})
        for filename in (name, "b.mp4")
    )
    assert (first.status_code, second.status_code) == (201, 200)
    assert first.json() == second.json()
    expected = {"name": name, "duration": pytest.approx(2.4), "width": 64, "height": 32}
    assert {field: first.json()[field] for field in expected} == expected


@on_both_deployments
def test_pagination_returns_each_resource_once(harness):
    for _ in range(5):
        harness.create_video(2)
    listed_ids, query = [], {"limit": 2}
    while True:
        page = harness.http.get("/videos", params=query).json()
        listed_ids += [video["id"] for video in page["items"]]
        if page["next"] is None:
            break
        query["cursor"] = page["next"]
    # The table also has the stimuli without a file, which /stimuli lists.
    rows = harness.run_query("SELECT id FROM videos WHERE object != ''")
    assert sorted(listed_ids) == sorted(id for (id,) in rows)
    assert "cursor" in assert_problem_response(harness.http.get("/videos", params={"cursor": "é"}))


def test_serve_creates_private_key_file_that_client_reads(tmp_path, monkeypatch):
    server = LocalServer(tmp_path / "data", {"CINEVOX_API_KEY": ""})
    with pytest.raises(CinevoxError, match="key is unknown"):
        server.start()
    server.key = (server.data_directory / "api-key").read_text()
    for path in (server.data_directory / "api-key", server.log_path):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    monkeypatch.setenv("CINEVOX_DATA", str(server.data_directory))
    monkeypatch.delenv("CINEVOX_API_KEY", raising=False)
    with server, Client(server.url) as client:
        assert client.get("/networks")["items"][0]["id"] == "vgg16"
        kill_process_tree(server.process)


def test_second_serve_on_same_data_directory_exits(embedded_server):
    command = [
        sys.executable,
        "-m",
        "cinevox",
        "serve",
        "--data",
        embedded_server.server.data_directory,
    ]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert "Another `cinevox serve`" in second.stderr
    assert embedded_server.http.get("/ready").status_code == 200
