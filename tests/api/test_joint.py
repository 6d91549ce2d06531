"""Banded ridge, pooling and the variance partition on the server. Data are simulated."""

import numpy as np
import pytest

from cinevox import Refused
from cinevox_science import EncodingModel
from tests.support.spaces import PlantedSpaces

DURATIONS = {"joint-train": 200, "joint-other": 100, "joint-test": 120}
TRAIN, OTHER, TEST = DURATIONS


def test_pooled_model_of_uploaded_spaces_matches_the_library(embedded_server, tmp_path):
    client = embedded_server.client
    planted = PlantedSpaces(DURATIONS, {"a": 6, "b": 2}, np.repeat([[1, 0], [0, 1]], 10, 1))
    runs, ids = {}, {}
    for video, seconds in DURATIONS.items():
        stimulus = client.create_stimulus(video, seconds)
        for label, space in planted.features.items():
            rows = space.values[video]["features"]
            client.upload_features(rows, video=stimulus, name=f"joint-{label}", rate=1)
        for subject in "st":
            responses = planted.simulate_responses(video, 0.5).astype(np.float32)
            runs[subject, video] = planted.load_run(video, responses, subject)
            ids[subject, video] = client.upload_recording(responses, subject, video=stimulus, tr=1)
    np.save(atlas := tmp_path / "atlas.npy", np.arange(20) // 10 + 1)
    options = {"hemodynamics": "canonical", "recordings": [ids["s", TRAIN]]}
    options["features"] = {label: f"uploaded:joint-{label}" for label in "ba"}
    model = client.fit(**options, pool=[ids["t", TRAIN]])
    evaluation = client.evaluate(
        model=model,
        recordings=[ids["s", TEST]],
        atlas=client.upload_atlas(atlas),
        unique_variance=True,
    )
    library = EncodingModel(hemodynamics="canonical")
    library.fit(planted.features, runs["s", TRAIN], pool=runs["t", TRAIN])
    expected = library.evaluate(planted.features, runs["s", TEST], unique_variance=True)
    assert evaluation["arrays"].keys() == expected.arrays.keys()
    for name in ("r2", "r2_split", "r2_unique", "winning_space", "space_weights", "pool_weight"):
        np.testing.assert_allclose(evaluation.array(name), expected.arrays[name], atol=2e-3)
    for result in (model, evaluation):
        assert result.summary["features"] == ["a", "b"]
        assert result.summary["pooled_subjects"] == ["t"]
    assert [row["winning_space"] for row in evaluation.regions] == ["a", "b"]
    assert evaluation.figure("variance").startswith(b"\x89PNG")
    report = evaluation.report(tmp_path / "report.html").read_text()
    for phrase in ("banded ridge", "pooled with t", "product measure", "refitted without it"):
        assert phrase in report

    # The pool's other video is training video, although the subject's training runs lack it.
    model = client.fit(**options, pool=[ids["t", OTHER]])
    with pytest.raises(Refused, match="seconds 0 to 100 of video"):
        client.evaluate(model=model, recordings=[ids["s", OTHER]])
    with pytest.raises(Refused, match="must be of other subjects"):
        client.fit(**options, pool=[ids["s", OTHER]])

    model = client.fit(
        network="uploaded:joint-a", recordings=[ids["s", TRAIN]], hemodynamics="none"
    )
    assert (model.summary["ridge"], model.summary["hrf_peak"]) == ("banded", None)
    with pytest.raises(Refused, match="several feature spaces"):
        client.evaluate(model=model, recordings=[ids["s", TEST]], unique_variance=True)
