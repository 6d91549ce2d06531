import os
import subprocess
import sys
from pathlib import Path

import pytest

from cinevox_services.runtime.temporary_directories import (
    create_temporary_directory,
    delete_abandoned_directories,
)
from cinevox_services.settings import Settings

# The process id in a directory's name is invalid on another host or in another container.
OWNER_PROGRAM = """
import sys
from pathlib import Path
from types import SimpleNamespace
from cinevox_services.runtime.temporary_directories import create_temporary_directory
settings = SimpleNamespace(temporary_directory=Path(sys.argv[1]))
with create_temporary_directory(settings) as directory:
    print(directory, flush=True)
    input()
"""
UNUSED_PID = 2**22 + 1


@pytest.fixture
def settings(tmp_path):
    settings = Settings(data=tmp_path)
    settings.create_directories()
    return settings


def test_directory_is_deleted_only_after_owner_exits_regardless_of_pid(settings):
    command = [sys.executable, "-c", OWNER_PROGRAM, settings.temporary_directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        original_directory = Path(owner.stdout.readline().decode().strip())
        directory = original_directory.rename(settings.temporary_directory / f"{UNUSED_PID}-a")
        original_directory.with_suffix(".lock").rename(directory.with_suffix(".lock"))
        delete_abandoned_directories(settings)
        assert directory.exists()
        owner.kill()
        os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
        delete_abandoned_directories(settings)
        assert list(settings.temporary_directory.iterdir()) == []


def test_cleanup_deletes_unlocked_directory_and_retains_locked_one(settings):
    (unlocked_directory := settings.temporary_directory / "1-k3j_x9ab").mkdir()
    with create_temporary_directory(settings) as directory:
        delete_abandoned_directories(settings)
        assert (Path(directory).exists(), unlocked_directory.exists()) == (True, False)
    assert list(settings.temporary_directory.iterdir()) == []
