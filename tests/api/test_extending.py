"""The manual's toy analysis and toy feature space, added to a copy of the source."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from cinevox.local import LocalServer
from cinevox_services.schemas.base import Schema
from cinevox_workers.output import TaskOutput
from tests.support.harness import ServerHarness, assert_problem_response
from tests.support.manual import read_code_blocks
from tests.support.simulation import simulate_bold
from tests.support.source_copy import SourceCopy

CALL_CLIENT_SCRIPT = """
import sys
from cinevox import Client
print(Client(progress=False).threshold(evaluation=sys.argv[1], min_r=0.6).id)
"""


@pytest.fixture
def source(tmp_path):
    source = SourceCopy(tmp_path)
    for block in read_code_blocks("extending.md"):
        (source.directory / block.partition("\n")[0].removeprefix("# ")).write_text(block)
    member = '    THRESHOLD = "threshold"\n'
    source.insert_before("cinevox_services/schemas/enums.py", "    DECODING = ", member)
    # The metadata that installing the manual's package would write.
    (metadata := source.directory / "quadrants-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: quadrants\nVersion: 1\n")
    (entry_points,) = read_code_blocks("extending.md", "toml")
    entry_points = entry_points.replace('"', "").replace("project.entry-points.", "")
    (metadata / "entry_points.txt").write_text(entry_points)
    return source


def run_python(source, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-P", *arguments],
        env=os.environ | source.environment | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.long
def test_toy_analysis_and_feature_space_reach_http_client_and_command(source, tmp_path):
    with (
        LocalServer(tmp_path / "data", source.environment) as server,
        ServerHarness(server) as harness,
    ):
        client, recordings = harness.client, []
        credentials = {"CINEVOX_URL": server.url, "CINEVOX_API_KEY": server.key}

        def run_command(*arguments):
            process = run_python(source, "-m", "cinevox", *arguments, "--json", **credentials)
            assert process.returncode == 0, process.stderr
            return json.loads(process.stdout)

        for seed in (1, 2):
            video, states = harness.create_video(100, seed)
            # The toy space samples each one-second frame at its start and 0.5 s later.
            signal = simulate_bold(states, np.arange(100) - 0.25, peak=5)
            noise = np.random.default_rng(seed).normal(size=(100, 6))
            responses = np.hstack([signal + 0.02 * noise[:, :4], noise[:, 4:]])
            recordings.append(client.upload_recording(responses, "s", video=video, tr=1))

        features = client.features(video=video, network="quadrants")
        assert features.array("luminance").shape == (200, 4)
        request = {"video": video, "network": "quadrants", "frame_size": 32}
        assert "no `frame_size`" in assert_problem_response(
            harness.http.post("/features", json=request)
        )
        model = run_command(
            "fit", "--network", "quadrants", "--variance", "1", "--recordings", recordings[0]
        )
        assert model["summary"]["training_seconds"] == 100
        evaluation = client.evaluate(model=model["id"], recordings=recordings[1:])
        assert evaluation.array("r")[:4].min() > 0.9

        result = client.wait(harness.submit_job("/threshold", evaluation=evaluation.id, min_r=0.6))
        assert result.array("is_above").tolist() == [1, 1, 1, 1, 0, 0]
        assert result.summary == {"voxel_count": 4}
        assert result["title"] == "Voxels of s above r = 0.6"
        methods = client.get(f"/results/{result.id}/description")["methods"]
        assert "luminance of quadrants were read 2 times a second" in methods
        assert "Voxels were selected at r > 0.6." in methods
        assert (
            run_command("threshold", "--evaluation", evaluation.id, "--min-r", "0.6")["id"]
            == result.id
        )
        process = run_python(source, "-c", CALL_CLIENT_SCRIPT, evaluation.id, **credentials)
        assert process.stdout.strip() == result.id, process.stderr


def test_missing_methods_text_prevents_gateway_start(source):
    path = source.directory / "cinevox_api/analyses/threshold.py"
    path.write_text(path.read_text().replace(", describe_methods)", ")"))
    assert (
        "argument: 'describe_methods'"
        in run_python(source, "-c", "import cinevox_api.routes.analyses").stderr
    )


@pytest.mark.parametrize("title", ["", None])
def test_missing_title_is_an_error(title):
    with pytest.raises(ValueError, match="`title`"):
        TaskOutput(title, Schema())
