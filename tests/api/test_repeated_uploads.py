"""A repeated upload returns the stored resource, repairs it, or supersedes an earlier parse."""

import io
import json
import secrets

import nibabel as nib
import numpy as np
import pytest
from sqlalchemy import update

from cinevox import JobFailed, Refused
from cinevox_science.geometry.space import LEFT, RIGHT
from cinevox_services.db.models import Atlas, Blob, Recording, Result, Video
from cinevox_services.storage.arrays import StagedObjects
from tests.support.corruption import CORRUPTIONS, corrupt_object, read_object
from tests.support.harness import assert_problem_response, encode_npy, on_both_deployments
from tests.support.videos import write_quadrant_video

rng = np.random.default_rng(0)


def get_row(harness, table, id):
    with harness.backend.database.begin_read() as session:
        return session.get_one(table, id)


def get_tile_key(manifest):
    return manifest["tiles"][0][0]


def write_new_video(directory, name=None):
    seed = int(rng.integers(10**6, 10**9))
    directory.mkdir(exist_ok=True)
    return write_quadrant_video(directory / (name or f"{seed}.mp4"), 20, seed)[0]


def post_recording(harness, responses, files=None, **fields):
    files = {"file": encode_npy(responses), **(files or {})}
    return harness.http.post("/recordings", files=files, data={"subject": "s", "tr": "1", **fields})


def format_events(*stim_files):
    rows = (f"{10 * index}\t10\t{name}\n" for index, name in enumerate(stim_files))
    return "onset\tduration\tstim_file\n" + "".join(rows)


def mark_as_legacy(harness, id):
    """Set a recording to the state of a migrated one: reader version 1 and no checksums."""
    with harness.backend.database.begin_write() as session:
        session.execute(update(Recording).filter_by(id=id).values(reader_version=1))
        session.execute(update(Blob).filter_by(owner=id).values(checksums=None))


def replace_responses(harness, id, responses, axis=0):
    """Store `responses` in three tiles along `axis`, as an earlier parser's output."""
    staged = StagedObjects(harness.backend.store, f"uploads/{secrets.token_hex(8)}")
    writer = staged.create_writer(axis)
    for tile in np.array_split(responses, 3, axis):
        writer.append(tile)
    with harness.backend.database.begin_write() as session:
        recording = session.get_one(Recording, id)
        recording.arrays = {**recording.arrays, "responses": writer.manifest}
        staged.commit_objects(session, id)
    mark_as_legacy(harness, id)


def load_responses(harness, id):
    return harness.backend.open_array(get_row(harness, Recording, id).arrays["responses"]).load()


@pytest.fixture
def responses():
    return rng.normal(size=(24, 100)).astype(np.float32)


@pytest.fixture
def request_paths(harness):
    """The paths that the client has requested."""
    paths, hooks = [], harness.client.connection._http.event_hooks["request"]
    hooks.append(lambda request: paths.append(request.url.path))
    yield paths
    hooks.pop()


@on_both_deployments
def test_a_corrupted_video_is_not_served_and_is_repaired(harness, tmp_path):
    path = write_new_video(tmp_path)
    id = harness.client.upload_video(path)
    key, route = get_row(harness, Video, id).object_key, f"/videos/{id}/content"
    for index, corruption in enumerate(CORRUPTIONS):
        corrupt_object(harness.backend.settings.store_url, key, corruption)
        assert "Upload the same file again" in assert_problem_response(harness.http.get(route), 500)
        assert_problem_response(harness.http.get(route, headers={"Range": "bytes=0-9"}), 500)
        if index % 2:
            assert harness.client.upload_video(path) == id
        else:
            assert (
                harness.http.post("/videos", files={"file": path.read_bytes()}).status_code == 200
            )
        assert harness.http.get(route).content == path.read_bytes()


def test_corrupted_objects_fail_jobs_and_downloads(harness, tmp_path):
    path, store_url = write_new_video(tmp_path), harness.backend.settings.store_url
    request = {"video": harness.client.upload_video(path), "network": "vgg16", "frame_size": 32}
    corrupt_object(store_url, get_row(harness, Video, request["video"]).object_key, "bit_flip")
    with pytest.raises(JobFailed, match=f"of {request['video']} is corrupted"):
        harness.client.features(**request)
    harness.client.upload_video(path)
    result = harness.client.features(**request)
    expected = result.array("block5")
    corrupt_object(store_url, get_tile_key(get_row(harness, Result, result.id).arrays["block5"]))
    for query in ({}, {"format": "csv"}, {"row": 0}, {"voxel": 0}):
        response = harness.http.get(f"/results/{result.id}/arrays/block5", params=query)
        assert f"Delete {result.id} and send its request again" in assert_problem_response(
            response, 500
        )
    harness.client.delete(f"/results/{result.id}")
    assert np.array_equal(harness.client.features(**request).array("block5"), expected)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_repeated_upload_repairs_a_recording(harness, responses, is_legacy):
    id = harness.client.upload_recording(responses, "s", tr=1)
    key = get_tile_key(get_row(harness, Recording, id).arrays["responses"])
    # Without a checksum, a flipped bit cannot be distinguished from an earlier parser's output.
    for corruption in CORRUPTIONS.keys() - ({"bit_flip"} if is_legacy else set()):
        if is_legacy:
            mark_as_legacy(harness, id)
        original = corrupt_object(harness.backend.settings.store_url, key, corruption)
        assert harness.client.upload_recording(responses, "s", tr=1) == id
        assert read_object(harness.backend.settings.store_url, key) == original


def test_a_repeated_upload_repairs_an_atlas(harness):
    labels = rng.integers(1, 4, 50)
    id = harness.client.upload_atlas(labels)
    key = get_tile_key(get_row(harness, Atlas, id).arrays["labels"])
    original = corrupt_object(harness.backend.settings.store_url, key)
    assert harness.client.upload_atlas(labels) == id
    assert read_object(harness.backend.settings.store_url, key) == original


@pytest.mark.parametrize("axis", [0, 1])
def test_legacy_recording_is_reparsed_once(harness, responses, request_paths, axis):
    id = harness.client.upload_recording(responses, "s", tr=1)
    replace_responses(harness, id, responses, axis)
    request_paths.clear()
    assert [harness.client.upload_recording(responses, "s", tr=1) for _ in range(2)] == [id, id]
    assert request_paths == ["/recordings/lookup", "/recordings", "/recordings/lookup"]


@on_both_deployments
def test_incorrectly_parsed_recording_is_retained_and_superseded(harness, responses):
    old_id = harness.client.upload_recording(responses, "s", tr=1)
    replace_responses(harness, old_id, responses[::-1])
    new_id = harness.client.upload_recording(responses, "s", tr=1)
    assert new_id != old_id
    assert np.array_equal(load_responses(harness, new_id), responses)
    assert np.array_equal(load_responses(harness, old_id), responses[::-1])
    harness.client.delete(f"/recordings/{new_id}")
    for status in (201, 200):
        response = post_recording(harness, responses)
        assert (response.status_code, response.json()["id"]) == (status, new_id)
    harness.client.delete(f"/recordings/{old_id}")
    assert harness.client.upload_recording(responses, "s", tr=1) == new_id


def test_identical_annot_files_create_one_atlas_per_hemisphere(harness, tmp_path):
    colors = np.array([[10, 20, 30, 0], [40, 50, 60, 0]])
    ids = []
    for name in ("lh.aparc.annot", "rh.aparc.annot") * 2:
        nib.freesurfer.write_annot(tmp_path / name, np.arange(42) % 2, colors, ["V1", "V2"])
        ids.append(harness.client.upload_atlas(tmp_path / name))
    assert ids[:2] == ids[2:]
    structures = [list(harness.client.get(f"/atlases/{id}")["space"]["vertices"]) for id in ids[:2]]
    assert structures == [[LEFT], [RIGHT]]


def test_identical_mgh_files_create_one_recording_per_hemisphere(
    harness, responses, request_paths, tmp_path
):
    image = nib.MGHImage(responses.T[:, None, None, :], np.eye(4))
    paths = [tmp_path / name for name in ("lh.bold.mgh", "rh.bold.mgh")]
    for path in paths:
        nib.save(image, path)
    ids = [harness.client.upload_recording(path, "s", tr=1) for path in paths * 2]
    assert ids[:2] == ids[2:] and request_paths.count("/recordings") == 2
    structures = [list(get_row(harness, Recording, id).space["vertices"]) for id in ids[:2]]
    assert structures == [[LEFT], [RIGHT]]


def test_events_resolve_video_aliases(harness, responses, request_paths, tmp_path):
    path = write_new_video(tmp_path)
    id = harness.client.upload_video(path)
    harness.http.post("/videos", files={"file": (f"http-{path.name}", path.read_bytes())})
    request_paths.clear()
    assert harness.client.upload_video(path.copy(tmp_path / f"client-{path.name}")) == id
    assert request_paths == ["/videos/lookup"]
    for stim_file in (f"http-{path.name}", f"stimuli/client-{path.name}"):
        recording = post_recording(harness, responses, events=format_events(stim_file)).json()
        assert recording["video"] == id
        harness.client.delete(f"/recordings/{recording['id']}")
    harness.client.delete(f"/videos/{id}")
    assert harness.run_query(f"SELECT name FROM video_aliases WHERE video = '{id}'") == []


def test_the_client_does_not_reuse_events_that_resolve_differently(harness, responses, tmp_path):
    name = f"{secrets.token_hex(8)}.mp4"
    (events := tmp_path / "events.tsv").write_text(format_events(name))
    harness.client.upload_video(write_new_video(tmp_path / "a", name))
    harness.client.upload_recording(responses, "s", tr=1, events=events)
    harness.client.upload_video(write_new_video(tmp_path / "b", name))
    with pytest.raises(Refused, match=f"Several videos are called {name}"):
        harness.client.upload_recording(responses, "s", tr=1, events=events)


def test_paths_with_one_basename_stay_distinct(harness, responses, tmp_path):
    name = f"{secrets.token_hex(8)}.mp4"
    events = format_events(f"stimuli/a/{name}", f"b\\{name}")
    first_path, second_path = (write_new_video(tmp_path / part, name) for part in "ab")
    ids = [harness.client.upload_video(first_path)]
    assert "match the same video" in assert_problem_response(
        post_recording(harness, responses, events=events)
    )
    files = {"file": (f"b/{name}", second_path.read_bytes())}
    ids.append(harness.http.post("/videos", files=files).json()["id"])
    recording = post_recording(harness, responses, events=events).json()
    assert [event["video"] for event in recording["events"]] == ids


def test_invalid_utf8_in_an_unused_events_column_is_ignored(harness, responses, tmp_path):
    id = harness.client.upload_video(write_new_video(tmp_path))
    table = f"onset\tduration\ttrial_type\tstim_file\n2\t20\tbloc \xe5\t{id}\n"
    ids = [
        post_recording(harness, responses, {"events": table.encode(encoding)}).json()["id"]
        for encoding in ("latin-1", "utf-8")
    ]
    assert ids[0] == ids[1]
    table = table.replace("\n2", "\n2\xe5").encode("latin-1")
    assert "onset" in assert_problem_response(post_recording(harness, responses, {"events": table}))


@pytest.mark.parametrize(
    ("value", "expected_indices"),
    [
        ("[tr]*_x", [0, 1]),
        ("c_[0,2], rot_x", [1, 2, 4]),
        (["[t]rans_x", "c_1"], [0, 3]),
        (json.dumps(["c_0", "c_2"]), [2, 4]),
    ],
)
def test_confound_patterns_are_split_at_top_level_commas(
    harness, responses, value, expected_indices
):
    confounds, table = rng.integers(0, 99, (24, 5)), io.StringIO()
    np.savetxt(table, confounds, "%d", "\t", header="trans_x\trot_x\tc_0\tc_1\tc_2", comments="")
    response = post_recording(
        harness, responses, confounds=table.getvalue(), confound_columns=value
    )
    assert response.status_code == 201, response.text
    stored = harness.backend.open_array(
        get_row(harness, Recording, response.json()["id"]).arrays["confounds"]
    )
    assert sorted(stored.load().T.tolist()) == sorted(confounds.T[expected_indices].tolist())
