"""A backup is complete or rejected, and contains only verified objects."""

import hashlib
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from cinevox_services.backend import Backend
from cinevox_services.db.models import Blob, Result
from cinevox_services.deletion import delete_resource
from cinevox_services.errors import StoreMismatchError
from cinevox_services.runtime import maintenance
from cinevox_services.settings import Settings
from cinevox_services.storage import backup, backup_state
from cinevox_services.storage.arrays import StagedObjects
from cinevox_services.storage.checksums import CorruptedObjectError
from tests.support.corruption import corrupt_object
from tests.support.deployment import find_free_port

RELEASE_ARCHIVE = Path(__file__).parents[1] / "compatibility" / "bb705e8.tar.zst"


@pytest.fixture
def source(tmp_path):
    backend = Backend(Settings(data=tmp_path / "source"))
    backend.prepare()
    yield backend
    backend.database.close()


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Run a maintenance command in this process. Return whether it succeeded, and its output."""

    def run_main(*arguments, **settings):
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(f"CINEVOX_{name.upper()}", str(value))
            try:
                maintenance.main(*map(str, arguments))
            except SystemExit as error:
                return False, "".join([*capsys.readouterr(), str(error)])
        return True, "".join(capsys.readouterr())

    return run_main


@pytest.fixture
def legacy_data(tmp_path):
    """A data directory written by bb705e8. Without `queue.db`, its backups have this layout."""
    with tarfile.open(RELEASE_ARCHIVE) as archive:
        members = (member for member in archive if member.name.startswith("./data/"))
        archive.extractall(tmp_path, members)
    (tmp_path / "data" / "queue.db").unlink()
    return tmp_path / "data"


def add_result(backend, id):
    """Store a result with one object that contains its id 1,000 times. Return the object's key."""
    staged_objects = StagedObjects(backend.store, f"jobs/{id}/1")
    key = staged_objects.put_bytes(id.encode() * 1000)
    with backend.database.begin_write() as session:
        session.add(Result(id=id, kind="test", title="", summary={}))
        staged_objects.commit_objects(session, id)
    return key


def delete_result(backend, id):
    with backend.database.begin_write() as session:
        keys = delete_resource(session, session.get(Result, id))
    backend.store.delete_objects(keys)


def read_result_ids(backend):
    with closing(backend.database), backend.database.begin_read() as session:
        for blob in session.scalars(select(Blob)).all():
            assert b"".join(backend.store.stream_object(blob.key)) == blob.owner.encode() * 1000
        return set(session.scalars(select(Result.id)))


def hash_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and "-shm" not in path.name)
    return {
        str(file.relative_to(directory)): hashlib.sha256(file.read_bytes()).digest()
        for file in files
    }


def execute_sql(directory, query):
    with closing(sqlite3.connect(directory / "catalog.db")) as connection, connection:
        return connection.execute(query).fetchall()


def capture_intermediate_states(source, directory):
    """Back up to `directory`, and copy it at each line of the backup at which it has changed.

    Each copy is the state of `directory` after a SIGKILL at that line.
    """
    copies, previous_hashes = [], hash_files(directory)

    def trace_line(frame, event, argument):
        nonlocal previous_hashes
        if frame.f_code.co_filename not in (backup.__file__, backup_state.__file__):
            return None
        hashes = {
            name: digest for name, digest in hash_files(directory).items() if "spool/" not in name
        }
        if hashes != previous_hashes:
            previous_hashes = hashes
            copies.append(shutil.copytree(directory, f"{directory}-{len(copies)}"))
        return trace_line

    previous_trace = sys.gettrace()
    sys.settrace(trace_line)
    try:
        backup.create_backup(source, directory)
    finally:
        sys.settrace(previous_trace)
    return [Path(copy) for copy in copies]


def restore_result_ids(directory):
    target = Backend(Settings(data=directory.with_name(f"{directory.name}-restored")))
    assert backup.restore_backup(directory, target).errors == []
    target.prepare()
    return read_result_ids(target)


def test_interrupted_first_backup_is_rejected_and_resumable(source, tmp_path):
    add_result(source, "a"), add_result(source, "b")
    outcomes = []
    for directory in capture_intermediate_states(source, tmp_path / "backup"):
        try:
            assert restore_result_ids(directory) == {"a", "b"}
            outcomes.append("complete")
        except StoreMismatchError as error:
            outcomes.append("rejected")
            if (directory / "backup.json").exists():
                assert "incomplete backup" in str(error)
                with pytest.raises(StoreMismatchError, match="incomplete backup"):
                    Backend(Settings(data=directory)).prepare()
            else:
                assert not (directory / "catalog.db").exists()
            assert backup.create_backup(source, directory).errors == []
            assert restore_result_ids(directory) == {"a", "b"}
    assert outcomes.count("rejected") >= 6
    assert outcomes == sorted(outcomes, reverse=True) and outcomes[-1] == "complete"


def test_interrupted_update_restores_consistent_snapshot(source, tmp_path):
    add_result(source, "a"), add_result(source, "b")
    backup.create_backup(source, tmp_path / "backup")
    delete_result(source, "a"), add_result(source, "c")
    states = capture_intermediate_states(source, tmp_path / "backup")
    snapshots = ["".join(sorted(restore_result_ids(directory))) for directory in states]
    assert set(snapshots) == {"ab", "bc"} and snapshots == sorted(snapshots)


def test_serve_rejects_incomplete_backup(source, tmp_path):
    corrupt_object(source.settings.store_url, add_result(source, "a"))
    assert backup.create_backup(source, tmp_path / "backup").errors
    command = [sys.executable, "-m", "cinevox", "serve", "--data", tmp_path / "backup"]
    process = subprocess.run(
        [*command, "--port", find_free_port()], capture_output=True, timeout=60
    )
    assert (process.returncode, b"incomplete backup" in process.stderr) == (1, True)
    assert not (tmp_path / "backup" / "queue.db").exists()


@pytest.mark.parametrize("command_name", ["backup", "verify", "restore"])
def test_command_on_missing_directory_creates_no_files(run_command, tmp_path, command_name):
    is_success, output = run_command(command_name, tmp_path / "backup", data=tmp_path / "typo")
    assert not is_success and str(tmp_path) in output
    assert list(tmp_path.iterdir()) == []


def test_corruption_is_reported_and_repaired(run_command, source, tmp_path):
    directory, data = tmp_path / "backup", source.settings.data
    key = add_result(source, "a")
    is_success, output = run_command("backup", directory, data=data)
    assert is_success and "results: 1. Verified: 1 object (1,000 bytes). Copied: 1 object" in output
    assert "Copied: 0 objects" in run_command("backup", directory, data=data)[1]

    corrupt_object((directory / "objects").as_uri(), key)
    is_success, output = run_command("restore", directory, data=tmp_path / "target")
    assert not is_success and f"{key} of a is corrupted" in output
    assert execute_sql(tmp_path / "target", "SELECT id FROM results") == []
    assert "Copied: 1 object" in run_command("backup", directory, data=data)[1]

    new_key = add_result(source, "b")
    for corrupted_key in (key, new_key):
        corrupt_object(source.settings.store_url, corrupted_key)
    is_success, output = run_command("backup", directory, data=data)
    assert not is_success and new_key in output and "retains its previous snapshot" in output
    is_success, output = run_command("restore", directory, data=tmp_path / "target")
    assert is_success and "did not finish" in output
    assert read_result_ids(Backend(Settings(data=tmp_path / "target"))) == {"a"}

    is_success, output = run_command("verify", data=data)
    assert not is_success and "Repaired: 0. Corrupted: 2." in output
    delete_result(source, "b")
    is_success, output = run_command("verify", directory, data=data)
    assert is_success and "Repaired: 1. Corrupted: 0." in output
    assert read_result_ids(source) == {"a"}


def test_backup_retries_snapshot_after_concurrent_deletion(source, tmp_path):
    add_result(source, "a"), add_result(source, "b")

    def delete_after_first_copy(frame, event, argument):
        if event == "return" and frame.f_code.co_name == "move_file":
            sys.setprofile(None)
            delete_result(source, "b")

    sys.setprofile(delete_after_first_copy)
    assert backup.create_backup(source, tmp_path / "backup").errors == []
    assert sys.getprofile() is None
    assert restore_result_ids(tmp_path / "backup") == {"a"}


def test_backup_files_are_private(source, tmp_path):
    add_result(source, "a")
    (directory := tmp_path / "backup").mkdir(mode=0o755)
    backup.create_backup(source, directory)
    assert [path.name for path in directory.iterdir() if path.stat().st_mode & 0o077] == []


def test_restore_succeeds_without_existing_bucket(run_command, source, servers, tmp_path):
    add_result(source, "a")
    backup.create_backup(source, tmp_path / "backup")
    urls = servers.create_urls()
    urls["store_url"] = urls["store_url"].replace("@cinevox/", "@absent-bucket/")
    is_success, output = run_command(
        "backup", tmp_path / "second", data=tmp_path / "target", **urls
    )
    assert not is_success and "contains no installation" in output
    target = Backend(Settings(data=tmp_path / "target", **urls))
    assert len(backup.restore_backup(tmp_path / "backup", target).copied) == 1
    target.prepare()
    assert read_result_ids(target) == {"a"}
    assert run_command("backup", tmp_path / "second", data=tmp_path / "target", **urls)[0]
    assert restore_result_ids(tmp_path / "second") == {"a"}


def test_restore_does_not_modify_revision_1_backup(run_command, legacy_data, tmp_path):
    hashes = hash_files(legacy_data)
    assert run_command("restore", legacy_data, data=tmp_path / "target")[0]
    assert hash_files(legacy_data) == hashes
    assert hash_files(tmp_path / "target" / "objects") == hash_files(legacy_data / "objects")
    query = "SELECT id FROM results ORDER BY id"
    assert execute_sql(tmp_path / "target", query) == execute_sql(legacy_data, query) != []


@pytest.mark.parametrize("has_identity", [False, True])
def test_interrupted_revision_1_backup_is_rejected(legacy_data, has_identity):
    # bb705e8 inserted the rows last. Its `restore` then added an identity to the backup.
    for (table,) in execute_sql(legacy_data, "SELECT name FROM sqlite_master WHERE type='table'"):
        if table != "alembic_version" and not (has_identity and table == "identity"):
            execute_sql(legacy_data, f"DELETE FROM {table}")
    (legacy_data / "objects" / "identity").unlink()
    with pytest.raises(StoreMismatchError, match="incomplete backup"):
        restore_result_ids(legacy_data)
    with pytest.raises(StoreMismatchError, match="incomplete backup"):
        Backend(Settings(data=legacy_data)).prepare()


def test_verify_uses_sha256_or_adds_checksums_for_revision_1_objects(run_command, legacy_data):
    store_url = (legacy_data / "objects").as_uri()
    video_key, weights_key, array_key, zeroed_key = (
        execute_sql(legacy_data, query)[0][0]
        for query in (
            "SELECT object FROM videos",
            "SELECT details ->> 'weights' FROM results WHERE digest IS NOT NULL",
            "SELECT arrays ->> '$.responses.tiles[0][0]' FROM recordings",
            "SELECT arrays ->> '$.positions.tiles[0][0]' FROM recordings",
        )
    )
    for key in (video_key, weights_key):
        corrupt_object(store_url, key, "bit_flip")
    corrupt_object(store_url, zeroed_key)
    backend = Backend(Settings(data=legacy_data))
    backend.prepare()
    with pytest.raises(CorruptedObjectError, match="SHA-256"):
        backend.store.stream_object(video_key, (0, 10))
    is_success, output = run_command("verify", data=legacy_data)
    assert not is_success and "Corrupted: 2." in output and weights_key in output
    assert f"{zeroed_key} of recording_" in output
    corrupt_object(store_url, array_key, "bit_flip")
    assert "Corrupted: 3." in run_command("verify", data=legacy_data)[1]


def test_backup_does_not_overwrite_differing_revision_1_object(legacy_data, tmp_path):
    directory = Path(shutil.copytree(legacy_data, tmp_path / "backup"))
    query = "SELECT arrays ->> '$.responses.tiles[0][0]' FROM recordings"
    key = execute_sql(legacy_data, query)[0][0]
    source = Backend(Settings(data=legacy_data))
    original = corrupt_object(source.settings.store_url, key, "bit_flip")
    assert [error.record.key for error in backup.create_backup(source, directory).errors] == [key]
    assert (directory / "objects" / key).read_bytes() == original
    source.store.put_object(key, original)
    report = backup.create_backup(source, directory)
    assert (report.errors, report.copied) == ([], [])
