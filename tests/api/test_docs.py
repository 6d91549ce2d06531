import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import pytest

from cinevox_services.settings import Settings
from tests.support.manual import (
    DOCS_DIRECTORY,
    read_code_blocks,
    write_example_files,
    write_quickstart_files,
)


@pytest.fixture
def user_environment(embedded_server, tmp_path, monkeypatch):
    """An empty working directory, with the server's URL and key in the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CINEVOX_URL", embedded_server.server.url)
    monkeypatch.setenv("CINEVOX_API_KEY", embedded_server.server.key)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.mark.usefixtures("user_environment")
def test_quickstart_runs():
    write_quickstart_files()
    exec(quickstart := "\n".join(read_code_blocks("../README.md")), {})
    assert len(quickstart.splitlines()) <= 10
    assert nib.load("prediction.nii.gz").shape == (16, 22, 8, 3)


@pytest.mark.usefixtures("user_environment")
def test_example_study_and_its_commands_run():
    write_example_files()
    Path("study.toml").write_text("\n".join(read_code_blocks("studies.md", "toml")))
    subprocess.run(["bash", "-ec", "\n".join(read_code_blocks("studies.md", "sh"))], check=True)
    assert nib.load("prediction.nii.gz").shape == (16, 22, 8, 75)
    assert "Accuracy in s1" in Path("study-results/report.html").read_text()


@pytest.mark.usefixtures("user_environment")
@pytest.mark.parametrize("trains_gates", [False, pytest.param(True, marks=pytest.mark.long)])
def test_guide_runs(trains_gates):
    write_example_files()
    blocks, namespace = read_code_blocks("guide.md"), {}
    selected_blocks = [block for block in blocks if trains_gates or "client.train(" not in block]
    exec("\n".join(selected_blocks), namespace)
    assert namespace["cnn_score"]["summary"]["significant"] > 100
    for name in ("layers.png", "windows.png")[: 1 + trains_gates]:
        assert Path(name).read_bytes().startswith(b"\x89PNG")


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in DOCS_DIRECTORY.glob("*.md"))
    assert [name for name in Settings.model_fields if f"CINEVOX_{name.upper()}" not in text] == []
