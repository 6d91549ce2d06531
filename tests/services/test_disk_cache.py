import os

from cinevox_services.storage.disk_cache import DiskCache


def test_cache_enforces_size_limit_and_retains_recently_used_files(tmp_path):
    fetched_keys = []

    def get_file(key):
        def fetch_content():
            fetched_keys.append(key)
            return [key.encode() * 100]

        return DiskCache(tmp_path, 250).get(key, 100, fetch_content)

    assert get_file("a").read_bytes() == get_file("a").read_bytes() == b"a" * 100
    expired_path = get_file("b")
    assert get_file("c") is None
    os.utime(expired_path, (0, 0))
    assert get_file("c").read_bytes() == b"c" * 100
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]
    (tmp_path / "c").write_bytes(b"")
    assert get_file("c").read_bytes() == b"c" * 100
    assert fetched_keys == ["a", "b", "c", "c"]
