"""End-to-end tests of the `cinevox` command."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

from cinevox import JobFailed
from cinevox.cli import app
from cinevox.cli.output import print_table
from cinevox.datasets.dataset import Event
from cinevox.study.file import read_study
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from tests.support import brains, replicas
from tests.support.command import invoke_command
from tests.support.deployment import find_free_port
from tests.support.harness import on_both_deployments
from tests.support.videos import write_quadrant_video

STUDY = """
title = "A <b>simulated</b> study"
[data]
layout = "bids"
folder = "bids"
space = "MNI"
test = ["2.*"]
[atlas]
file = "atlas.nii"
names = ["=A1", "<i>b</i>"]
[networks.gates]
weights = "gates.safetensors"
[every_model]
frame_size = 32
[models.cnn]
network = "vgg16"
[models."../recurrent"]
network = "gates"
[maps]
min_r = 0.3
horizon = 5
[decode]
"""


def run_command(directory, *arguments, server=None, exit_code=0, **variables):
    """Return the standard output, or the standard error if `exit_code` is not 0."""
    environment = {name: os.environ[name] for name in os.environ if not name.startswith("CINEVOX_")}
    if server:
        environment |= {"CINEVOX_URL": server.url, "CINEVOX_API_KEY": server.key}
    command, environment = (
        [Path(sys.executable).with_name("cinevox"), *arguments],
        environment | variables,
    )
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == exit_code, process.stderr
    assert "Traceback" not in process.stderr
    return process.stderr if exit_code else process.stdout.strip()


@pytest.mark.parametrize(
    ("statement", "excluded_modules"),
    [
        ("import cinevox.cli", {"numpy", "httpx", "rich.table", "tenacity", "torch"}),
        ("from cinevox import Client", {"pandas", "scipy", "torch"}),
    ],
)
def test_import_loads_no_heavy_module(statement, excluded_modules):
    program = f"{statement}; import sys; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not excluded_modules.intersection(loaded_modules)


@pytest.mark.long
def test_study_runs_and_reruns_only_changed_analyses(harness, tmp_path, monkeypatch):
    """test_study_files.py runs a study on its own embedded server."""

    def run_study():
        return json.loads(
            invoke_command("run", "study.toml", "--json", server=harness.server).stdout
        )

    monkeypatch.chdir(tmp_path)
    replicas.write_bids_dataset(tmp_path / "bids")
    brains.write_nifti_volume(tmp_path / "atlas.nii", 1 + np.arange(60).reshape(3, 4, 5) // 30)
    (tmp_path / "gates.safetensors").write_bytes(
        write_gates({name: np.zeros(shape) for name, shape in GATE_SHAPES.items()})
    )
    (tmp_path / "study.toml").write_text(STUDY)
    first_results = run_study()["results"]
    assert {name.rpartition("/")[2] for name in first_results} >= {
        "model",
        "evaluation",
        "comparison",
        "maps",
        "trw",
        "decoding",
    }
    output_directory = tmp_path / "study-results"
    r = nib.load(output_directory / "maps/cnn/sub-01/evaluation/r.nii.gz").get_fdata()
    assert r[replicas.BRAIN_MASK].min() > 0.8
    assert [path.name for path in output_directory.iterdir() if path.is_dir()] == ["maps"]
    comparison = first_results["../recurrent against cnn/comparison"]
    assert comparison["title"].startswith("../recurrent against cnn in 2 subjects")
    with (output_directory / "maps/cnn/sub-01/evaluation/regions.csv").open() as file:
        assert next(csv.DictReader(file))["region"] == "'=A1"
    report = (output_directory / "report.html").read_text()
    assert "<b>" not in report and "<i>" not in report
    assert report.count("data:image/png") > 20
    assert "moved from the canonical 5 s" in report and "peaked at 4 s" in report
    assert "Confounds were regressed out of all" in report

    (tmp_path / "study.toml").write_text(STUDY.replace("[decode]", "").replace("= 0.3", "= 0.4"))
    second_results = run_study()["results"]
    changed_kinds = {
        name.rpartition("/")[2]
        for name in second_results
        if second_results[name]["id"] != first_results[name]["id"]
    }
    assert changed_kinds == {"maps", "level", "trw", "ple"}
    assert not list(output_directory.glob("maps/**/decoding/*"))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[models.a]\nnetwork = 'vgg16'\nframesize = 3", "models.a: framesize: unknown key"),
        ("[[runs]]\nsubject = 's'\nfile = 'a.npy'", "a.npy has no `video` or `events`"),
        ("[[runs]]\nsubject = 's'\nfile = 'a.npy'\nonset = 1", "runs.1: expected either `video`"),
        ("[[runs]]\nsubject = 's'\nfile = 'a.npy'\nvideo = 'a.mp4'", "There is no file"),
        ("[[runs]]\nsubject = 's'\nfile = 'a.npy'\nvideo = 'a.mp4'\ntr = 0", "runs.1.tr: "),
        ("[data]\nlayout = 'bids'\ndirectory = '.'", "data.folder: Field required"),
        ("title = ", "not valid TOML"),
    ],
)
def test_invalid_study_is_rejected_before_any_output(tmp_path, monkeypatch, text, expected_message):
    monkeypatch.chdir(tmp_path)
    Path("study.toml").write_text(text)
    result = CliRunner().invoke(app, ["run", "study.toml"])
    assert (result.exit_code, expected_message in result.stderr) == (3, True), result.stderr
    assert not Path("study-results").exists()


def test_study_run_keys_become_upload_fields(tmp_path):
    (tmp_path / "study.toml").write_text(
        "[every_run]\nsubject = 's'\nfile = 'a.npy'\n"
        "[[runs]]\nvideo = 'a.mp4'\nonset = 2\nmask = 'mask.nii'\nskip = 3\nstop = 9\n"
        "[[runs]]\ntest = true\nstart = 1\n"
        "events = [{video = 'a.mp4'}, {video = 'a.mp4', onset = 8, start = 0, duration = 4}]"
    )
    train, test = (section.to_run({}) for section in read_study(tmp_path / "study.toml").runs)
    video = tmp_path / "a.mp4"
    assert (train.subject, train.file, train.events) == ("s", tmp_path / "a.npy", [Event(video, 2)])
    assert (train.fields, test.fields) == ({"mask": tmp_path / "mask.nii", "skip": 3}, {})
    assert test.events == [Event(video, 0, None, None), Event(video, 8, 0, 4)]
    assert [(run.is_test, run.start, run.stop) for run in (train, test)] == [
        (False, 0, 9),
        (True, 1, None),
    ]


def test_table_prints_long_and_markup_like_cells_verbatim(capsys):
    name = "[bold]:smile:" + "x" * 300
    print_table(("id", "name"), [(0.123456, name), (None, "a\x1b[2Jb")])
    lines = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    assert lines == ["id      name", f"0.1235  {name}", "–       a?[2Jb"]


@pytest.mark.long
def test_commands_compose_and_return_documented_exit_codes(embedded_server, tmp_path):
    def run_remote(*arguments, **options):
        return run_command(tmp_path, *arguments, server=embedded_server.server, **options)

    _, quadrant_states = write_quadrant_video(tmp_path / "a.mp4", 200, seed=91)
    brains.write_nifti_series(
        tmp_path / "a.nii",
        replicas.simulate_responses(quadrant_states, np.arange(200.0), 0),
        replicas.BRAIN_MASK,
        1,
    )
    recording = run_remote("upload", "recording", "a.nii", "--subject", "s", "--video", "a.mp4")
    fit_arguments = (
        "fit",
        "--network",
        "vgg16",
        "--frame-size",
        "32",
        "--recordings",
        f"{recording}::120",
    )
    model = run_remote(*fit_arguments, "--no-detrend")
    assert json.loads(run_remote("show", model))["provenance"]["parameters"]["detrend"] is False
    job_id = run_remote(
        "evaluate", "--model", model, "--recordings", f"{recording}:130:", "--no-wait"
    )
    evaluation = json.loads(run_remote("wait", job_id, "--json"))
    assert (
        np.nanmedian(nib.load(tmp_path / run_remote("download", evaluation["id"], "r")).get_fdata())
        > 0.8
    )
    assert recording in run_remote("list", "recordings")
    assert "frame_size" in run_remote(*fit_arguments, "--frame-size", "33", exit_code=3)
    assert "needed by" in run_remote("delete", recording, exit_code=3).lower()
    run_remote("fit", exit_code=2)
    run_remote("list", "jobs", exit_code=4, CINEVOX_URL=f"http://127.0.0.1:{find_free_port()}")
    run_remote("list", "jobs", exit_code=5, CINEVOX_API_KEY="wrong")
    job_id = run_remote(
        "features", "--video", "a.mp4", "--network", "vgg16", "--frame-size", "448", "--no-wait"
    )
    run_remote("cancel", job_id)
    assert "cancelled" in run_remote("wait", job_id, exit_code=1)
    with pytest.raises(JobFailed):
        embedded_server.client.wait(job_id)


def test_dry_run_requires_no_server(tmp_path):
    root = replicas.write_purdue_dataset(tmp_path)
    output = run_command(tmp_path, "import", "purdue", root, "--dry-run")
    assert "test1_2_Atlas.dtseries.nii  test1.mp4 at 0 s" in output


@on_both_deployments
def test_video_is_served_in_ranges(harness):
    video, _ = harness.create_video(5, seed=92)
    content = (harness.directory / "quadrants-92.mp4").read_bytes()
    for byte_range, expected in (
        ("10-19", content[10:20]),
        ("-7", content[-7:]),
        ("30-", content[30:]),
    ):
        response = harness.http.get(
            f"/videos/{video}/content", headers={"Range": f"bytes={byte_range}"}
        )
        assert (response.status_code, response.content) == (206, expected)
    assert (
        harness.http.get(f"/videos/{video}/content", headers={"Range": "bytes=99999-"}).status_code
        == 416
    )
