"""Tuning and video excerpts through HTTP."""

import numpy as np
import pytest

from cinevox.study.analysis import StudyRunner
from cinevox.study.file import read_study
from cinevox_science.formats.media import probe_media
from tests.support.harness import assert_problem_response
from tests.support.planted_fields import simulate_voxels
from tests.support.videos import generate_numbered_frames, write_video


def test_excerpt_is_served_in_ranges(harness, tmp_path):
    path = write_video(tmp_path / "a.avi", generate_numbered_frames(41), 10, codec="mpeg4")
    route = f"/videos/{harness.client.upload_video(path)}/excerpt"
    query = {"start": 1, "duration": 2}
    whole = harness.http.get(route, params=query)
    assert whole.headers["content-type"] == "video/mp4"
    (excerpt_path := tmp_path / "excerpt.mp4").write_bytes(whole.content)
    assert probe_media(excerpt_path).duration == 2
    part = harness.http.get(route, params=query, headers={"Range": "bytes=100-199"})
    assert (part.status_code, part.content) == (206, whole.content[100:200])
    assert "lasts 4.1 s" in assert_problem_response(harness.http.get(route, params={"start": 9}))
    assert_problem_response(harness.http.get(route, params={"start": "nan"}))


def test_tuning_locates_the_quadrants_and_their_clips(study):
    harness = study.harness
    atlas = harness.client.upload_atlas(np.arange(40) % 4 + 1)
    result = harness.client.tuning(model=study.model, atlas=atlas, clip_seconds=2)
    # Voxel i responds to quadrant i % 4, in reading order.
    for name, signs in (("x", [-1, 1, -1, 1]), ("y", [1, 1, -1, -1])):
        values = result.array(name)
        np.testing.assert_allclose(values[:-1], 0.25 * np.tile(signs, 10)[:-1], atol=0.15)
        assert np.isnan(values[-1])
        np.testing.assert_array_equal(np.sign([row[name] for row in result["regions"]]), signs)
    assert result.array("receptive_field").shape == (256, 40)
    route = f"/results/{result.id}/tuning"
    for query in ({"voxel": 1}, {"region": result["regions"][1]["region"]}):
        profile = harness.http.get(route, params=query).json()
        assert list(profile["layer_fraction"]) == study.model.summary["layers"]
        assert profile["videos"][study.train_video]["has_file"]
        for key, state in (("most", 1), ("least", 0)):
            for clip in profile[key]:
                start = int(clip["start"])
                assert (study.train_quadrant_states[start : start + 2, 1] == state).all()
    assert harness.http.get(route, params={"voxel": 39}).json()["x"] is None
    assert_problem_response(harness.http.get(route, params={"voxel": 40}), 404)
    assert_problem_response(harness.http.get(route))
    response = harness.http.post("/tuning", json={"model": study.model.id, "voxels": [40]})
    assert "from 0 to 39" in assert_problem_response(response)
    assert "posterior medians" in harness.client.get(f"/results/{result.id}/description")["methods"]


def test_uploaded_columns_are_named_and_clips_come_from_other_stimuli(harness, tmp_path):
    client, rng, recordings, stimuli = harness.client, np.random.default_rng(5), [], []
    for name in ("tuning-train", "tuning-test"):
        table = rng.random((200, 3)) * (1, 100, 1)
        table[120:124, 1] += 100 * (name == "tuning-test")
        np.savetxt(path := tmp_path / f"{name}.csv", table, "%f", ",", header="a,b,c", comments="")
        stimuli.append(client.create_stimulus(name, 200))
        client.upload_features(path, video=stimuli[-1], name="tuning", rate=1)
        responses = simulate_voxels(np.outer(table[:, 1], [1, -1, 1]), 0.3, rng)
        recordings.append(client.upload_recording(responses, "tuning", video=stimuli[-1], tr=1))
    model = client.fit(recordings=recordings[:1], network="uploaded:tuning", hrf_peak=5)
    evaluation = client.evaluate(model=model, recordings=recordings[1:])
    result = client.tuning(model=model, evaluation=evaluation, voxels=[0, 1], videos=stimuli[1:])
    np.testing.assert_array_equal(result.array("selection_r"), evaluation.array("r"))
    profile = harness.http.get(f"/results/{result.id}/tuning", params={"voxel": 1}).json()
    column, clip = profile["negative_columns"][0], profile["least"][0]
    assert column["name"] == "b"
    assert column["standardized"] / column["weight"] == pytest.approx(100 / 12**0.5, rel=0.1)
    assert (clip["video"], clip["start"]) == (stimuli[1], 120)
    assert profile["videos"] == {stimuli[1]: {"name": "tuning-test", "has_file": False}}
    assert profile["receptive_field"] is None and np.isnan(result.array("x")).all()
    assert np.isnan(result.array("column_weights")[:, 2]).all()


@pytest.mark.parametrize("has_test_run", [True, False])
def test_a_study_estimates_tuning(harness, tmp_path, has_test_run):
    rng, sections = np.random.default_rng(6), []
    for run, is_test in enumerate((False, has_test_run)):
        np.save(tmp_path / f"table{run}.npy", table := rng.random((200, 2)))
        np.save(tmp_path / f"run{run}.npy", simulate_voxels(table, 0.3, rng))
        sections.append(f"""
            [stimuli."tuning study {run}"]
            duration = 200
            features.tuning-study = {{file = "table{run}.npy", rate = 1}}
            [[runs]]
            subject = "tuned"
            file = "run{run}.npy"
            video = "tuning study {run}"
            tr = 1
            test = {str(is_test).lower()}""")
    (path := tmp_path / "study.toml").write_text(
        'title = "Tuning"\ntuning.clip_count = 2\n'
        'models.table = {network = "uploaded:tuning-study", hrf_peak = 5}' + "".join(sections)
    )
    runner = StudyRunner(read_study(path))
    runner.run_analyses(harness.client)
    result = runner.results["table", "tuned", "tuning"]
    np.testing.assert_array_equal(result.array("column_weights").argmax(0), [0, 1])
    assert result.array("clip_start").shape == (4, 2)
