import io

import numpy as np

from cinevox_science.features.extract import extract_features
from cinevox_services.db.models import VideoFingerprint
from cinevox_services.storage.frame_cache import delete_unused_frames, get_frame_directory
from tests.support.videos import write_quadrant_video

SPACES = {
    "mean": {"network": "vgg16", "frame_size": 32, "layers": ["block4"]},
    "same_frames": {"network": "vgg16", "frame_size": 32, "layers": ["block5"]},
    "point": {"network": "vgg16", "frame_size": 64, "layers": ["block5"], "sampling": "point"},
    "motion": {"network": "motion-energy"},
}


def test_upcoming_recurrent_space_runs_first_and_yields_the_trunk_rows(harness):
    client, options = harness.client, {"frame_size": 32}
    path, _ = write_quadrant_video(harness.directory / "trunk.mp4", 4, 7003)
    request = {"video": client.upload_video(path), "network": "vgg16", **options}
    upcoming = [{"network": "vgg16-memory", "frame_size": size} for size in (64, 32)]
    actual = client.run("/features", **request, upcoming_features=upcoming)
    assert f"Read 4 rows of {request['video']}." in harness.server.log_path.read_text()
    for layer, values in extract_features({"a": path}, **options).values["a"].items():
        assert np.array_equal(actual.array(layer), values)
    assert list(actual["provenance"]["inputs"]) == [request["video"]]
    assert client.run("/features", **request).id == actual.id


def test_spaces_and_fingerprint_share_one_decode_per_video(harness):
    client, rng, videos = harness.client, np.random.default_rng(0), {}
    for seed in (7001, 7002):
        path, _ = write_quadrant_video(harness.directory / f"shared-{seed}.mp4", 24, seed)
        videos[client.upload_video(path)] = path
    recordings = [
        client.upload_recording(rng.normal(size=(24, 3)), "sharing", video=video, tr=1)
        for video in videos
    ]
    client.fit(recordings=recordings, features=SPACES, hrf_peak=5)
    log = harness.server.log_path.read_text()
    assert [log.count(f"Decoding {video}.") for video in videos] == [1, 1]
    directory = get_frame_directory(harness.backend.settings)
    assert not [path for video in videos for path in directory.glob(f"{video}.*")]

    video, path = videos.popitem()
    for options in SPACES.values():
        expected = extract_features({"a": path}, **options)
        actual = client.features(video=video, **options)
        for layer, values in expected.values["a"].items():
            assert np.array_equal(actual.array(layer), values)
    with harness.backend.database.begin_read() as session:
        content = session.get_one(VideoFingerprint, video).content
    assert np.array_equal(np.load(io.BytesIO(content)), expected.fingerprints["a"])

    (abandoned_entry := directory / f"{video}.2.0").touch()
    delete_unused_frames(harness.backend)
    assert not abandoned_entry.exists()
