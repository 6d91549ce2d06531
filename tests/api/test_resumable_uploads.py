"""Uploads by the tus protocol."""

import hashlib
import os
import socket
import time

import httpx
import numpy as np
import pytest

from cinevox import Client, Refused, resumable, uploading
from cinevox_api.uploads.resumable import delete_expired_uploads
from cinevox_science.formats.hashing import hash_file
from cinevox_services.schemas.uploads import UPLOAD_ID_MEDIA_TYPE
from tests.support.harness import assert_problem_response, create_http_client, encode_npy
from tests.support.proxy import FaultProxy
from tests.support.videos import generate_numbered_frames, write_video

TUS_HEADERS = {"Tus-Resumable": "1.0.0"}
PATCH_HEADERS = TUS_HEADERS | {"Content-Type": "application/offset+octet-stream"}


@pytest.fixture
def proxy(harness):
    with FaultProxy(httpx.URL(harness.server.url).port) as proxy:
        yield proxy


@pytest.fixture
def proxy_client(harness, proxy):
    with Client(f"http://127.0.0.1:{proxy.port}", harness.server.key, progress=False) as client:
        yield client


def use_chunk_size(monkeypatch, chunk_bytes):
    monkeypatch.setattr(resumable, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(uploading, "_MAX_MULTIPART_BYTES", chunk_bytes)


def write_padded_video(path, chunk_count, seed):
    """Append a `free` box of random bytes, which decoders skip."""
    write_video(path, generate_numbered_frames(5))
    rng = np.random.default_rng(seed)
    with path.open("ab") as file:
        file.write((8 + chunk_count * resumable.CHUNK_BYTES).to_bytes(4) + b"free")
        file.writelines(rng.bytes(resumable.CHUNK_BYTES) for _ in range(chunk_count))
    return path


def create_upload(harness, size_bytes, **headers):
    headers |= TUS_HEADERS | {"Upload-Length": str(size_bytes)}
    return harness.http.post("/uploads", headers=headers)


def send_bytes(harness, url, offset, content, **headers):
    headers |= PATCH_HEADERS | {"Upload-Offset": str(offset)}
    return harness.http.patch(url, headers=headers, content=content)


def post_reference(harness, route, url, headers=None, **fields):
    file = "name", url.rpartition("/")[2], UPLOAD_ID_MEDIA_TYPE
    return harness.http.post(route, files={"file": file}, data=fields, headers=headers)


@pytest.mark.parametrize(
    ("chunk_bytes", "chunk_count"),
    [(2**21, 6), pytest.param(resumable.CHUNK_BYTES, 120, marks=pytest.mark.long, id="2GB")],
)
def test_each_cut_resends_at_most_one_chunk(
    harness, proxy, proxy_client, tmp_path, monkeypatch, chunk_bytes, chunk_count
):
    use_chunk_size(monkeypatch, chunk_bytes)
    path = write_padded_video(tmp_path / "large.mp4", chunk_count, 0)
    size_bytes = path.stat().st_size
    proxy.cut_positions = [int(size_bytes * fraction) for fraction in (0.232, 0.497, 0.781)]
    video = harness.client.get(f"/videos/{proxy_client.upload_video(path)}")
    assert (video["sha256"], video["size_bytes"]) == (hash_file(path), size_bytes)
    assert (video["name"], proxy.cut_positions) == ("large.mp4", [])
    # The difference grows by the headers of each request, and by the bytes that are sent twice.
    excess_bytes = np.diff([position - offset for position, offset in proxy.upload_offsets])
    print(f"{size_bytes=}, {proxy.request_byte_count=}, {sorted(excess_bytes.tolist())[-4:]}")
    assert np.count_nonzero(excess_bytes > 5000) == 3
    assert excess_bytes.max() <= chunk_bytes + 5000
    assert proxy.request_byte_count <= size_bytes + 3 * chunk_bytes
    assert harness.client.get("/uploads")["items"] == []
    harness.client.delete(f"/videos/{video['id']}")
    path.unlink()


def test_new_client_reuses_the_uploads_of_a_rejected_form(
    harness, proxy, proxy_client, monkeypatch
):
    use_chunk_size(monkeypatch, 2**16)
    responses = np.random.default_rng(0).normal(size=(20, 2000)).astype(np.float32)
    stimulus = harness.client.create_stimulus("resumable", 20)
    with pytest.raises(Refused, match="`tr`"):
        harness.client.upload_recording(responses, "a", video=stimulus)
    recording = proxy_client.upload_recording(responses, "a", video=stimulus, tr=1)
    assert proxy.request_byte_count < 2**16
    multipart_response = harness.http.post(
        "/recordings",
        files={"file": encode_npy(responses)},
        data={"subject": "a", "video": stimulus, "tr": 1},
    )
    assert (multipart_response.status_code, multipart_response.json()["id"]) == (200, recording)
    upload = harness.client.upload_features(responses, stimulus, "resumable", 1)
    sha256 = harness.client.get(f"/features/uploads/{upload}")["sha256"]
    assert sha256 == hashlib.sha256(encode_npy(responses)).hexdigest()


def test_stalled_request_neither_blocks_nor_corrupts_its_successor(harness):
    content = encode_npy(np.arange(300_000) % 3)
    url = create_upload(harness, len(content)).headers["Location"]
    headers = PATCH_HEADERS | {"Upload-Offset": 0, "Content-Length": len(content), "Host": "x"}
    headers["Authorization"] = f"Bearer {harness.server.key}"
    lines = [f"PATCH {httpx.URL(url).path} HTTP/1.1", *(f"{n}: {v}" for n, v in headers.items())]
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=100) as stalled:
        stalled.sendall("\r\n".join([*lines, "", ""]).encode() + content[: 2**20])
        while harness.http.head(url, headers=TUS_HEADERS).headers["Upload-Offset"] != str(2**20):
            time.sleep(0.02)
        assert "incomplete" in assert_problem_response(
            post_reference(harness, "/atlases", url), 409
        )
        assert send_bytes(harness, url, 2**20, content[2**20 :]).status_code == 204
        stalled.sendall(bytes(2**20))
        assert stalled.recv(12).endswith(b"409")
    atlas = post_reference(harness, "/atlases", url).json()
    assert atlas["sha256"] == hashlib.sha256(content).hexdigest()
    assert harness.http.delete(url, headers=TUS_HEADERS).status_code == 204


def test_upload_belongs_to_its_key_and_expires(harness):
    other_key = harness.client.post("/keys", name="other", role="write")["key"]
    other = {"Authorization": f"Bearer {other_key}"}
    url = create_upload(harness, 1).headers["Location"]
    assert send_bytes(harness, url, 0, b"x", **other).status_code == 404
    assert send_bytes(harness, url, 0, b"x").status_code == 204
    for method in ("HEAD", "DELETE"):
        assert harness.http.request(method, url, headers=TUS_HEADERS | other).status_code == 404
    assert "no upload" in assert_problem_response(
        post_reference(harness, "/videos", url, other), 409
    )
    assert harness.http.get("/uploads", headers=other).json() == {"items": []}
    with create_http_client(harness.server.url) as anonymous_client:
        assert anonymous_client.head(url, headers=TUS_HEADERS).status_code == 401
    settings = harness.backend.settings
    (path,) = settings.temporary_directory.rglob(url.rpartition("/")[2])
    for age_hours, status in ((23, 200), (25, 404)):
        os.utime(path, (0, time.time() - age_hours * 3600))
        assert harness.http.head(url, headers=TUS_HEADERS).status_code == status
        delete_expired_uploads(settings)
        assert len(list(path.parent.glob(f"{path.name}*"))) == 2 * (status == 200)


def test_limits_and_invalid_requests(harness):
    assert "limit" in assert_problem_response(create_upload(harness, 10**11), 413)
    assert "greater than" in assert_problem_response(create_upload(harness, -1))
    assert "required" in assert_problem_response(harness.http.post("/uploads", headers=TUS_HEADERS))
    for name in ("Upload-Concat", "Upload-Defer-Length"):
        assert name in assert_problem_response(create_upload(harness, 1, **{name: "1"}))
    assert "concatenation" not in harness.http.options("/uploads").headers["Tus-Extension"]

    url = create_upload(harness, 2, **{"Upload-Metadata": "sha256 MDA="}).headers["Location"]
    override = TUS_HEADERS | {"X-HTTP-Method-Override": "DELETE"}
    assert harness.http.get(url, headers=override).status_code in (405, 422)
    assert "exceed" in assert_problem_response(send_bytes(harness, url, 0, b"abc"), 400)
    assert_problem_response(send_bytes(harness, url, 1, b"b"), 409)
    assert send_bytes(harness, url, 0, b"ab").status_code == 204
    assert "expected 00" in assert_problem_response(post_reference(harness, "/videos", url))
    assert harness.http.head(url, headers=TUS_HEADERS).status_code == 404

    url = create_upload(harness, 2**24 + 1).headers["Location"]
    assert send_bytes(harness, url, 0, bytes(2**24 + 1)).status_code == 204
    response = post_reference(
        harness, "/transcripts", url, video=harness.client.create_stimulus("resumable", 20)
    )
    assert "limit, 16,777,216" in assert_problem_response(response, 413)
    harness.http.delete(url, headers=TUS_HEADERS)
