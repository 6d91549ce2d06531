"""The example study on the HCP movie data."""

import re

import numpy as np
import pytest

from cinevox.study.analysis import StudyRunner
from cinevox.study.file import read_study
from tests.support.harness import EXAMPLES_DIRECTORY


def test_example_study_predicts_one_subject(embedded_server, public_data, tmp_path):
    (tmp_path / "hcp-movies").symlink_to(public_data / "hcp-movies")
    text = (EXAMPLES_DIRECTORY / "hcp-movies.toml").read_text()
    text = re.sub(r'  { subject = "(?!100610).*\n|\[models.pooled\]\npool = true', "", text)
    (path := tmp_path / "study.toml").write_text(text)
    runner = StudyRunner(read_study(path))
    runner.run_analyses(embedded_server.client)
    (result,) = runner.results.values()
    assert [run["volumes"] for run in result.summary["runs"]] == [818, 815, 812, 798]
    assert result.summary["mean_r"] > 0.1 and result.summary["significant"] > 80
    r2_split = dict(zip(result.summary["features"], result.array("r2_split"), strict=True))
    assert sum(r2_split.values()) == pytest.approx(result.array("r2"), abs=1e-5)
    assert np.mean(r2_split["wordnet"]) > np.mean(r2_split["low_level"]) > 0
