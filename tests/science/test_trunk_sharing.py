"""VGG16's rows from a recurrent pass equal those of its own pass, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest

from cinevox_science.features import registry
from cinevox_science.features.extraction import iter_feature_chunks
from cinevox_science.features.extractor import ExtractionCheckpoint, ExtractorOptions, Media
from cinevox_science.features.networks.frame_extractor import get_frame_request
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.formats.frame_cache import FrameCache
from cinevox_science.formats.video import DECODING_VERSION
from tests.support.videos import write_video

OPTIONS = ExtractorOptions(frame_size=32, sampling="mean")


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """Images that recur within a second, and a last second that is incomplete."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (4, 8, 8, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    path, frames = tmp_path_factory.mktemp("video") / "a.mp4", images[rng.integers(4, size=27)]
    write_video(path, frames, 8, codec="png", pixel_format="rgb24")
    return Media(path, 27 / 8, DECODING_VERSION)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, run_trunk = [], Vgg16.__call__

    def record_size(trunk, frames):
        sizes.append(len(frames))
        return run_trunk(trunk, frames)

    monkeypatch.setattr(Vgg16, "__call__", record_size)
    return sizes


def extract_rows(architecture, options, media, cache=None, start=0):
    extractor, media = (
        registry.load_extractor(architecture, options),
        replace(media, frame_cache=cache),
    )
    (chunk,) = iter_feature_chunks(extractor, media, Vgg16.layers, 1, ExtractionCheckpoint(start))
    return np.hstack(list(chunk.values()))


def fill_cache(directory, options, media):
    """Return the cache, and the recurrent network's rows."""
    cache = FrameCache(directory, "a", 10**9, (get_frame_request(options),))
    return replace(cache, pending_requests=()), extract_rows("vgg16-memory", options, media, cache)


@pytest.mark.parametrize(("sampling", "precision"), [("mean", "float32"), ("point", "fast")])
def test_trunk_does_not_run_again(tmp_path, media, batch_sizes, sampling, precision):
    options = replace(OPTIONS, sampling=sampling, precision=precision)
    expected = extract_rows("vgg16", options, media)
    cache, recurrent_rows = fill_cache(tmp_path, options, media)
    assert np.array_equal(recurrent_rows, extract_rows("vgg16-memory", options, media))
    cache.delete_entries(retained_requests=[get_frame_request(options)])
    batch_sizes.clear()
    assert np.array_equal(extract_rows("vgg16", options, media, cache), expected)
    assert np.array_equal(extract_rows("vgg16", options, media, cache, start=2), expected[2:])
    assert batch_sizes == []
    cache.delete_entries()
    assert list(tmp_path.iterdir()) == []


def test_truncated_entry_and_other_options_are_computed(tmp_path, media):
    cache, _ = fill_cache(tmp_path, OPTIONS, media)
    entry = max(tmp_path.iterdir(), key=lambda path: len(path.name))
    entry.write_bytes(entry.read_bytes()[: entry.stat().st_size * 2 // 3])
    for change in ({}, {"precision": "float32"}, {"sampling": "point"}, {"frame_size": 64}):
        options = replace(OPTIONS, **change)
        expected = extract_rows("vgg16", options, media)
        assert np.array_equal(extract_rows("vgg16", options, media, cache), expected)
