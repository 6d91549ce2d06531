import os
import stat

import pytest

from cinevox_api.app import prepare_backend
from cinevox_services.backend import Backend
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.settings import Settings
from cinevox_services.storage.backup import create_backup


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def find_readable_files(directory):
    """Return the names of the files under `directory` that a non-owner can read."""
    paths = [path for path in directory.iterdir() if get_mode(path) & 0o077]
    names = {path.name for path in paths if path.is_file()}
    return names.union(*(find_readable_files(path) for path in paths if path.is_dir()))


def create_user_directory(path):
    path.mkdir()
    (path / "notes.txt").write_text("A file that the user created.")
    return path


def start_backend(**settings):
    backend = Backend(Settings(**settings))
    prepare_backend(backend)
    with backend.celery.connection_for_write() as connection:
        connection.default_channel.queue_declare("algebra")
    return backend


def test_data_and_backups_are_private_in_existing_directory(tmp_path):
    data, backup = (create_user_directory(tmp_path / name) for name in ("data", "backup"))
    backend = start_backend(data=data)
    backend.store.put_object("uploads/a/b", b"content")
    assert {"catalog.db-wal", "catalog.db-shm", "queue.db"} <= {
        path.name for path in data.iterdir()
    }
    with create_temporary_directory(backend.settings):
        assert find_readable_files(data) == {"notes.txt"}
    create_backup(backend, backup)
    assert (backup / "catalog.db").exists()
    assert find_readable_files(backup) == {"notes.txt"}
    assert (get_mode(data), get_mode(backup)) == (0o755, 0o755)


def test_startup_restricts_world_readable_files(tmp_path):
    data = create_user_directory(tmp_path / "data")
    backend = start_backend(data=data)
    backend.store.put_object("uploads/a/b", b"content")
    (data / "copies").mkdir()
    for directory in ("copies", "spool"):
        (data / directory / "file").write_bytes(b"content")
    for path in data.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    assert {"catalog.db-wal", "b", "file"} <= find_readable_files(data)
    start_backend(data=data)
    assert find_readable_files(data) == {"notes.txt"}
    assert get_mode(data) == 0o755


def test_database_and_store_at_custom_urls_are_private(tmp_path):
    shared_directory = create_user_directory(tmp_path / "shared_directory")
    backend = start_backend(
        data=tmp_path / "data",
        database_url=f"sqlite:///{shared_directory}/study.db",
        broker_url=f"sqla+sqlite:///{shared_directory}/messages.db",
        store_url=shared_directory.as_uri(),
    )
    backend.store.put_object("uploads/a/b", b"content")
    backend.store.delete_objects(["uploads/a/b"])
    backend.store.put_object("uploads/c/d", b"content")
    # `identity` contains only a random id.
    assert find_readable_files(shared_directory) == {"notes.txt", "identity"}
    assert get_mode(shared_directory) == 0o755


def test_disk_cache_directory_is_private(tmp_path):
    Settings(data=tmp_path, store_url="s3://bucket").create_directories()
    assert get_mode(tmp_path / "copies") == 0o700
