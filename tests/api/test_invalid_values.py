"""No input may break a listing or cause a 500, on either database."""

import io
import json

import nibabel as nib
import numpy as np
import scipy.io
from sqlalchemy import insert

from cinevox_services.db.models import Atlas, Result
from tests.support.harness import assert_problem_response, encode_npy, on_both_deployments

pytestmark = on_both_deployments

LISTINGS = ("videos", "recordings", "atlases", "networks", "jobs", "results", "keys")
JSON_HEADERS = {"Content-Type": "application/json"}


def assert_listings_succeed(harness):
    assert {harness.http.get(f"/{name}?limit=1000").status_code for name in LISTINGS} == {200}


def post_atlas(harness, names):
    return harness.http.post(
        "/atlases", files={"file": encode_npy(np.array([1, 2, 2])), "names": names}
    )


def post_recording(harness, **files):
    files = {"file": encode_npy(np.eye(20, 3)), **files}
    return harness.http.post("/recordings", files=files, data={"subject": "s", "tr": "1"})


def test_invalid_characters_and_numbers_are_rejected_before_the_commit(harness):
    atlas_ids = harness.run_query("SELECT id FROM atlases")
    for names in (json.dumps(["\ud800", "c"]), json.dumps(["a\0b", "c"]), "1\ta\0b\n2\tc\n"):
        assert_problem_response(post_atlas(harness, names))
    assert harness.run_query("SELECT id FROM atlases") == atlas_ids

    scipy.io.savemat(matlab_file := io.BytesIO(), {"abcd": np.eye(20, 3)})
    content = matlab_file.getvalue().replace(b"abcd", b"a\0cd")
    assert "U+0000" in assert_problem_response(post_recording(harness, file=content))

    image = nib.Nifti1Image(np.random.default_rng(0).random((2, 2, 2, 20), np.float32), np.eye(4))
    content = bytearray(image.to_bytes())
    content[292:296] = np.float32(np.nan).tobytes()  # srow_x[3], a translation in the affine
    assert_problem_response(post_recording(harness, file=bytes(content)))

    clips = [
        {"video": harness.create_video(2 + index)[0], "label": 10**30 if index == 0 else 1}
        for index in range(3)
    ]
    body = {"architecture": "c3d", "train": clips[:2], "validation": clips[2:]}
    assert "64-bit integer" in assert_problem_response(
        harness.http.post("/networks/train", json=body)
    )
    for route, body in (
        ("/keys", r'{"name": "\ud800"}'),
        ("/keys", r'{"name": "a", "\ud800": 1}'),
        ("/features", r'{"video": "\ud800", "network": "vgg16"}'),
        ("/features", r'{"video": "\u0000", "network": "vgg16:\u0000"}'),
        ("/predict", '{"video": "a", "model": "b", "tr": NaN}'),
        ("/features", f'{{"video": "a", "network": "vgg16", "frame_size": {"9" * 5000}}}'),
    ):
        assert_problem_response(harness.http.post(route, content=body, headers=JSON_HEADERS))
    assert_listings_succeed(harness)


def test_event_onset_above_json_field_limit_can_be_listed(harness):
    events = f"onset\tduration\tstim_file\n2000000\t20\t{harness.create_video(20)[0]}\n"
    response = post_recording(harness, events=events, sidecar='{"StartTime": 2000000}')
    assert (response.status_code, response.json()["events"][0]["onset"]) == (201, 2e6)
    assert_listings_succeed(harness)
    harness.client.delete(f"/recordings/{response.json()['id']}")


def test_deeply_nested_json_is_rejected_in_every_field(harness):
    for depth in (500, 20_000, 300_000):
        nested = "[" * depth + "]" * depth
        body = f'{{"network": "vgg16", "recordings": {nested}}}'
        assert_problem_response(harness.http.post("/models", content=body, headers=JSON_HEADERS))
        assert_problem_response(post_atlas(harness, nested))
        assert_problem_response(post_recording(harness, events=nested))
        assert_problem_response(post_recording(harness, sidecar=f'{{"StartTime": {nested}}}'))


def test_unvalidated_rows_can_be_listed_and_deleted(harness):
    names = ["\ud800", "\ud801", "a\0", "🧠"]
    expected = [r"\ud800", r"\ud801", r"a\x00", "🧠"]
    atlas = {"id": "atlas_invalid", "key": "", "name": "", "sha256": "", "space": {}, "arrays": {}}
    result = {"id": "result_invalid", "kind": "test", "title": "", "summary": {"\ud800": 10**30}}
    with harness.backend.database.begin_write() as session:
        session.execute(insert(Atlas.__table__), atlas | {"regions": names})
        session.execute(insert(Result.__table__), result | {"notes": names})
    assert_listings_succeed(harness)
    for route, field in (
        ("/atlases/atlas_invalid", "regions"),
        ("/results/result_invalid", "notes"),
    ):
        assert harness.client.get(route)[field] == expected
        assert harness.http.delete(route).status_code == 204
        assert_problem_response(harness.http.get(route), 404)
