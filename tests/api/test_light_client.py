"""The `cinevox-client` distribution, installed into a separate environment."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support import replicas

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys
from cinevox import Client

client = Client(progress=False)
model = client.fit(recordings=[sys.argv[1]], network="vgg16", frame_size=32)
print(client.predict(model=model, video=sys.argv[2]).array("prediction").shape)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("light-client")
    install_arguments = ["pip", "install", "--compile-bytecode", "-c", ROOT / "requirements.lock"]
    for arguments in (
        ["venv", directory],
        [*install_arguments, ROOT / "client", "--refresh-package", "cinevox-client"],
    ):
        python = sys.executable if arguments[0] == "venv" else directory
        subprocess.run([find_uv_bin(), *arguments, "--python", python], check=True)
    return directory


def run_program(environment, harness, executable, *arguments):
    variables = (
        {"CINEVOX_URL": harness.server.url, "CINEVOX_API_KEY": harness.server.key}
        if harness
        else {}
    )
    command = [environment / "bin" / executable, *arguments]
    variables["HOME"] = os.environ["HOME"]
    return subprocess.run(command, env=variables, cwd=environment, capture_output=True, text=True)


def test_installation_is_under_300_mb_without_heavy_packages(environment):
    files = [path for path in environment.rglob("*") if not path.is_symlink()]
    assert sum(path.stat().st_size for path in files) < 300 * 10**6
    for package in ("av", "h5py", "pandas", "scipy", "torch"):
        assert not list(environment.glob(f"lib/*/site-packages/{package}*"))


def test_client_imports_fits_and_predicts_on_a_remote_server(environment, harness, study, tmp_path):
    process = run_program(
        environment, harness, "python", "-c", PROGRAM, study.train_recording, study.test_video
    )
    assert process.stdout == "(100, 40)\n", process.stderr
    replicas.write_bids_dataset(tmp_path / "bids")
    process = run_program(
        environment, harness, "cinevox", "import", "bids", tmp_path / "bids", "--space", "MNI"
    )
    assert "recording_" in process.stdout, process.stderr


@pytest.mark.parametrize("command", ["serve", "worker", "demo"])
def test_server_commands_report_the_missing_server_packages(environment, command):
    process = run_program(environment, None, "cinevox", command)
    assert (process.returncode, "cinevox-client does not include" in process.stderr) == (3, True)


def test_version_and_requirements_match_the_full_distribution():
    full_project, client_project = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (ROOT, ROOT / "client")
    )
    assert client_project["version"] == full_project["version"]
    requirements = {
        *client_project["dependencies"],
        *client_project["optional-dependencies"]["vim2"],
    }
    assert requirements <= set(full_project["dependencies"])
