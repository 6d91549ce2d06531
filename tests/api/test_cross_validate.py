"""/cross-validate, and the analyses that take its result."""

import json
import subprocess
import sys

import numpy as np
import pytest

from cinevox.errors import Refused
from cinevox.study.analysis import StudyRunner
from cinevox.study.file import read_study
from cinevox_science import (
    EncodingModel,
    compute_maps,
    cross_validate,
    extract_features,
    load_recording,
)
from tests.support.folds import SimulatedFilms
from tests.support.harness import SimulatedStudy

OPTIONS = SimulatedStudy.NETWORK_OPTIONS | {"hrf_peak": 4}


@pytest.fixture(scope="module")
def recordings(study):
    return [study.train_recording, study.test_recording]


@pytest.fixture(scope="module")
def result(harness, recordings):
    return harness.client.cross_validate(recordings=recordings, **OPTIONS)


def test_a_fold_equals_a_fit_and_its_evaluation(harness, recordings, result):
    client = harness.client
    model = client.fit(recordings=recordings[:1], **OPTIONS)
    evaluation = client.evaluate(model=model, recordings=recordings[1:])
    assert result["arrays"].keys() == evaluation["arrays"].keys() | {"fold_cv_r"}
    np.testing.assert_allclose(result.array("run_r")[1], evaluation.array("r"), atol=2e-3)
    assert [run["fold"] for run in result.summary["runs"]] == [1, 2]
    assert result.summary["significant"] == 39 and result.summary["voxels_left_out"] == 1
    assert result.id in [row["id"] for row in client.items("results", kind="cross_validation")]
    decoding = client.decode(model=model, recordings=recordings[1:])
    assert client.decode(evaluation=evaluation).id == decoding.id


def test_other_analyses_accept_it(harness, recordings, result):
    client = harness.client
    late = client.cross_validate(recordings=recordings, **OPTIONS | {"hrf_peak": 9})
    comparison = client.compare(a=[result], b=[late])
    assert comparison.summary["overall"]["delta_z"] > 0.3
    assert np.isnan(comparison.array("p")).all() and "Two folds" in " ".join(comparison["notes"])
    decoding = client.decode(evaluation=result, window=4)
    assert decoding.summary["accuracy"] > 0.5 > 20 * decoding.summary["chance"]
    assert client.decode(model=result, recordings=recordings, window=4).id == decoding.id
    maps = client.maps(evaluation=result, comparison=comparison)
    assert np.isfinite(maps.array("level")).sum() == 39
    methods = client.get(f"/results/{maps.id}/description")["methods"]
    assert "cross-validated in 2 folds" in methods and "without a test" in methods
    assert harness.http.get(f"/results/{decoding.id}/report?also={result.id}").status_code == 200
    with pytest.raises(Refused, match="keeps no weights"):
        client.maps(evaluation=result, method="weights")
    with pytest.raises(Refused, match="must be those of"):
        client.decode(evaluation=result, recordings=recordings[:1])


def test_the_command_and_the_library_agree_on_blocks_of_one_run(harness, study, monkeypatch):
    monkeypatch.setenv("CINEVOX_URL", harness.server.url)
    monkeypatch.setenv("CINEVOX_API_KEY", harness.server.key)
    arguments = "cross-validate --network vgg16 --frame-size 32 --hrf-peak 4 --json --recordings"
    command = [sys.executable, "-m", "cinevox", *arguments.split(), study.test_recording]
    result = harness.client.result(json.loads(subprocess.check_output(command))["id"])
    assert (result.summary["fold_unit"], result.summary["folds"]) == ("block", 5)
    path, model = harness.directory / "quadrants-2.mp4", EncodingModel(hrf_peak=4)
    responses = study.simulate_responses(study.test_quadrant_states, seed=2)
    features = extract_features(path, "vgg16", frame_size=32)
    expected = cross_validate(model, features, load_recording(responses, "s", video=path, tr=1.5))
    np.testing.assert_allclose(result.array("r"), expected.r, atol=0.01)
    assert result.array("prediction").shape == responses.shape and expected.median_r > 0.6
    assert compute_maps(model, features, expected).voxels_mapped == expected.significant > 30


def test_invalid_requests_are_rejected(harness, study, recordings):
    other = study.upload_recording(study.test_video, study.test_quadrant_states, 9, "other")
    for fields, message in (
        ({"recordings": [*recordings, other]}, "with the others in `pool`"),
        ({"recordings": [{"recording": recordings[0], "stop": 40}]}, "too few to cross-validate"),
        ({"recordings": recordings, "unique_variance": True}, "several `features`"),
        ({"recordings": recordings, "pool": [other]}, "only one fold's test video"),
    ):
        with pytest.raises(Refused, match=message):
            harness.client.cross_validate(**fields, **OPTIONS)


def test_a_study_with_no_test_run_is_cross_validated_and_pooled(harness, tmp_path):
    films = SimulatedFilms(0, video_count=3, duration=80, widths=(4, 4))
    signals = films.draw_signals(20)
    text = """
        every_model = { hemodynamics = "canonical" }
        models.noise = { network = "uploaded:space1" }
        models.both = { features = { a = "uploaded:space0", b = "uploaded:space1" }, pool = true }
        evaluate = { unique_variance = true }
        decode = { window = 4 }
    """
    for video in films.durations:
        text += f"stimuli.{video}.duration = 80\n"
        for label, space in films.features.items():
            np.save(tmp_path / f"{video}-{label}.npy", space.values[video]["features"])
            text += (
                f"stimuli.{video}.features.{label} = {{ file = '{video}-{label}.npy', rate = 1 }}\n"
            )
    for subject in "xyz":
        for run, video in zip(films.simulate_runs(20, signals), films.durations, strict=True):
            np.save(tmp_path / (name := f"{subject}-{video}.npy"), run.responses[:, :])
            text += f"[[runs]]\nsubject = '{subject}'\nfile = '{name}'\nvideo = '{video}'\ntr = 2\n"
    (tmp_path / "study.toml").write_text(text)
    runner = StudyRunner(read_study(tmp_path / "study.toml"))
    runner.run_analyses(harness.client)
    results = runner.results
    both = results["both", "x", "cross_validation"]
    assert both.summary["pooled_subjects"] == ["y", "z"] and both.summary["significant"] > 15
    assert both.array("r2_unique")[0].mean() > 0.25 > 5 * abs(both.array("r2_unique")[1].mean())
    group = results["both", "group", "r2_split of a"]
    expected = [results["both", s, "cross_validation"].array("r2_split")[0] for s in "xyz"]
    np.testing.assert_allclose(group.array("mean"), np.mean(expected, 0), atol=1e-6)
    assert (group.array("se") > 1.05 * np.std(expected, 0, ddof=1) / 3**0.5).all()
    assert "se_factor" not in results["noise", "group", "r"].summary
    comparison = results["both against noise", "comparison"]
    assert comparison.summary["se_factor"] == pytest.approx(group.summary["se_factor"])
    assert (
        "pooled subjects share" in harness.client.get(f"/results/{group.id}/description")["methods"]
    )
    assert results["both", "x", "decoding"].summary["accuracy"] > 0.3
    with pytest.raises(Refused, match="`feature` must be one of"):
        harness.client.group(results=group["provenance"]["parameters"]["results"], array="r2_split")
