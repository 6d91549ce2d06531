"""Reads are verified, on a directory and on S3."""

from itertools import combinations, starmap

import numpy as np
import pytest

from cinevox_services.storage.arrays import StagedObjects
from cinevox_services.storage.checksums import BLOCK_BYTES, CorruptedObjectError
from cinevox_services.storage.verification import verify_objects
from tests.support.corruption import CORRUPTIONS, corrupt_object, flip_last_bit

CONTENT = np.random.default_rng(0).bytes(5 * BLOCK_BYTES + 123)


def commit_object(backend, content=CONTENT):
    staged_objects = StagedObjects(backend.store, "jobs/job_1/1")
    key = staged_objects.put_bytes(content)
    with backend.database.begin_write() as session:
        staged_objects.commit_objects(session, "model_1")
    return key


def test_ranges_around_block_boundaries_equal_slices(backend):
    key = commit_object(backend)
    offsets = [0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, 4 * BLOCK_BYTES + 1, len(CONTENT)]
    for start, stop in combinations(offsets, 2):
        assert backend.store.read_range(key, start, stop, len(CONTENT)) == CONTENT[start:stop]
        assert b"".join(backend.store.stream_object(key, (start, stop))) == CONTENT[start:stop]


def test_every_read_path_detects_corruption(backend, tmp_path):
    store, size = backend.store, len(CONTENT)
    for corruption in CORRUPTIONS:
        key = commit_object(backend)
        assert store.read_range(key, 0, size, size) == CONTENT
        corrupt_object(backend.settings.store_url, key, corruption)
        message = f"{key} of model_1 is corrupted.*Delete model_1"
        with pytest.raises(CorruptedObjectError, match=message):
            store.read_range(key, size - 8, size, size)
        with pytest.raises(CorruptedObjectError, match=message):
            list(store.stream_object(key))
        with pytest.raises(CorruptedObjectError, match=message):
            store.fetch_file(key, tmp_path)
    intact_key = commit_object(backend)
    report = verify_objects(backend)
    assert [record.key for record in report.verified] == [intact_key]
    assert len(report.errors) == len(CORRUPTIONS)


def test_range_read_verifies_only_overlapping_blocks(backend):
    key = commit_object(backend)
    corrupt_object(backend.settings.store_url, key, "bit_flip")
    assert (
        backend.store.read_range(key, 9, 5 * BLOCK_BYTES, len(CONTENT))
        == CONTENT[9 : 5 * BLOCK_BYTES]
    )


def test_staged_object_is_verified(backend):
    key = StagedObjects(backend.store, "jobs/job_1/1").put_bytes(CONTENT)
    corrupt_object(backend.settings.store_url, key)
    with pytest.raises(CorruptedObjectError):
        backend.store.read_range(key, 0, 8, len(CONTENT))


@pytest.mark.parametrize("backend", ["servers"], indirect=True)
def test_corrupted_cache_entry_is_downloaded_again(backend, tmp_path):
    backend.store.enable_disk_cache(tmp_path / "cache", 10**8)
    key, size = commit_object(backend), len(CONTENT)
    assert backend.store.read_range(key, 0, size, size) == CONTENT
    (cached_file,) = (tmp_path / "cache").iterdir()
    cached_file.write_bytes(flip_last_bit(CONTENT))
    for _ in range(2):
        assert backend.store.read_range(key, 0, size, size) == CONTENT
    assert cached_file.read_bytes() == CONTENT


@pytest.mark.parametrize("backend", ["embedded"], indirect=True)
@pytest.mark.parametrize("axis", [0, 1])
def test_row_ranges_equal_slices(backend, axis):
    array = np.arange(42.0).reshape(7, 6)
    writer = StagedObjects(backend.store, "jobs/job_1/1").create_writer(axis)
    for tile in np.array_split(array, 3, axis):
        writer.append(tile)
    for rows in starmap(slice, combinations(range(8), 2)):
        assert np.array_equal(writer.finish().read_rows(rows), array[rows])
