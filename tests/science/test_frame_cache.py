import shutil
from dataclasses import replace
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

from cinevox_science import InputError
from cinevox_science.features.extract import extract_features
from cinevox_science.features.extractor import Media
from cinevox_science.formats import fingerprint, frame_cache, video
from cinevox_science.formats.frame_cache import FrameCache
from cinevox_science.formats.frame_format import FrameFormat, FrameRequest
from cinevox_science.formats.video import DECODING_VERSION
from tests.support.videos import generate_texture, write_video

SQUARE = FrameFormat((16, 16))
CROP = FrameFormat(shortest_edge=20, crop=(16, 16), resample="bicubic")
REQUESTS = (
    FrameRequest("sampled", SQUARE, 1),
    FrameRequest("sampled", CROP, 16, Fraction(1, 2)),
    FrameRequest("weighted", SQUARE, 5),
    FrameRequest("timed", FrameFormat(shortest_edge=12)),
)


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("video") / "a.mp4", generate_texture(40), 10)
    return Media(path, 4, DECODING_VERSION)


@pytest.fixture
def decode_starts(monkeypatch):
    """The start position of each pass over a video that a reader with a cache makes."""
    starts, iter_samples = [], frame_cache.iter_samples

    def record_start(path, selections, *arguments):
        starts.append(selections[0].start)
        return iter_samples(path, selections, *arguments)

    monkeypatch.setattr(frame_cache, "iter_samples", record_start)
    return starts


def read_frames(media, request, cache=None, start=0, count=None):
    media = replace(media, frame_cache=cache)
    if request.kind == "sampled":
        frames = media.sample_frames(request.rate, request.frame_format, start, phase=request.phase)
        items = ([(frame, 1)] for frame in frames)
    elif request.kind == "weighted":
        items = media.iter_weighted_frames(request.rate, request.frame_format, start)
    else:
        items = ([(f, times)] for f, *times in media.iter_timed_frames(request.frame_format, start))
    return [[(f.shape, f.tobytes(), value) for f, value in item] for item in islice(items, count)]


def assert_equal_without_cache(media, cache, requests=REQUESTS, start=0):
    for request in requests:
        assert read_frames(media, request, cache, start) == read_frames(media, request, None, start)


@pytest.mark.parametrize("first_request", REQUESTS)
def test_one_decode_serves_all_requests(tmp_path, media, decode_starts, first_request):
    cache, expected = FrameCache(tmp_path, "a", 10**9), read_frames(media, first_request)
    # The first reader stops at its last sample, without exhausting the iterator.
    writing_cache = replace(cache, pending_requests=REQUESTS)
    assert read_frames(media, first_request, writing_cache, count=len(expected)) == expected
    assert_equal_without_cache(media, cache)
    assert_equal_without_cache(media, cache, start=2)
    assert decode_starts == [0]
    cache.delete_entries(retained_requests=REQUESTS[:1])
    assert list(tmp_path.iterdir()) == [cache.get_path(REQUESTS[0])]


def test_library_fingerprints_the_frames_of_its_extraction(media, decode_starts, monkeypatch):
    expected = fingerprint.compute_fingerprint(media.path, media.duration)
    monkeypatch.delattr(video, "iter_samples")
    features = extract_features(media.path, "motion-energy")
    assert np.array_equal(features.fingerprints["a.mp4"], expected)
    assert decode_starts == [0]


def test_repeated_frame_is_stored_once(tmp_path, media):
    cache = FrameCache(tmp_path, "a", 10**9, (FrameRequest("sampled", SQUARE, 20),))
    read_frames(media, REQUESTS[0], cache)
    frames = list(replace(media, frame_cache=cache).sample_frames(20, SQUARE))
    assert (len(frames), len(set(map(id, frames)))) == (80, 40)


@pytest.mark.parametrize("fault", ["truncated", "zeroed", "flipped", "deleted"])
def test_damaged_entry_only_costs_a_decode(tmp_path, media, decode_starts, fault):
    cache = FrameCache(tmp_path, "a", 10**9, REQUESTS)
    read_frames(media, REQUESTS[0], cache)
    for path in tmp_path.iterdir():
        head, tail = np.array_split(np.fromfile(path, np.uint8), 2)
        tails = {"zeroed": tail * 0, "flipped": np.append(tail[0] ^ 1, tail[1:])}
        path.write_bytes(head.tobytes() + tails.get(fault, tail[:1]).tobytes())
    if fault == "deleted":
        shutil.rmtree(tmp_path)
    assert_equal_without_cache(media, cache)
    assert len(decode_starts) == 5
    assert all(decode_starts[1:]) == (fault != "deleted")


@pytest.mark.parametrize("max_bytes", [0, 500, 30_000])
def test_full_cache_stays_within_its_limit(tmp_path, media, max_bytes):
    assert_equal_without_cache(media, FrameCache(tmp_path, "a", max_bytes, REQUESTS))
    assert (
        max_bytes // 2 - 500 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= max_bytes
    )


def test_error_of_a_pending_request_is_raised_only_by_its_reader(tmp_path, media):
    invalid_request = FrameRequest("timed", FrameFormat((8, 8), crop=(9, 9)))
    cache = FrameCache(tmp_path, "a", 10**9, (invalid_request,))
    assert_equal_without_cache(media, cache, REQUESTS[:1])
    with pytest.raises(InputError, match="exceeds the resized frame"):
        read_frames(media, invalid_request, cache)


def test_reader_of_a_cached_prefix_reports_missing_frames(tmp_path, media):
    media, cache = replace(media, duration=4.9), FrameCache(tmp_path, "a", 10**9, REQUESTS)
    assert_equal_without_cache(media, cache, REQUESTS[:1])
    for request in REQUESTS[1:]:
        with pytest.raises(InputError, match="frames end at second 4"):
            read_frames(media, request, cache)
