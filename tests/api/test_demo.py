"""`cinevox demo` recovers what it plants, and labels it as simulated."""

import json
import re
import subprocess
import sys

import pytest

from cinevox.demo.study import WINDOWS


@pytest.mark.long
def test_demo_recovers_the_planted_windows_and_feature_spaces(tmp_path, monkeypatch):
    monkeypatch.delenv("CINEVOX_URL", raising=False)
    command = [sys.executable, "-m", "cinevox", "demo", "--folder", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "serve --data" in output
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert all("simulated" in result["title"] for result in results.values())
    captions = re.findall("<(?:fig)?caption>(.*?)<", (tmp_path / "report.html").read_text())
    # The first is that of the table of subjects.
    assert len(captions) > 10 and all("simulated" in caption for caption in captions[1:])

    rows = results["vision/simulated/maps"]["regions"]
    windows = {row["region"]: row for row in rows if row["map"] == "trw"}
    estimates = [windows[region]["estimate"] for region in WINDOWS]
    assert estimates == sorted(estimates)
    assert estimates[0] < 2 and WINDOWS["long"] / 2 < estimates[-1] < 2 * WINDOWS["long"]
    rows = results["vision and sound/simulated/evaluation"]["regions"]
    winners = {row["region"]: row["winning_space"] for row in rows if row["region"] != "silent"}
    assert winners == {**dict.fromkeys(WINDOWS, "vision"), "auditory": "sound"}
