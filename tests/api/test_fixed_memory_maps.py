"""Window maps of `vgg16-memory`, on the server and in the library. Data are simulated."""

import numpy as np
import pytest

import cinevox_science as science
from cinevox import Refused
from tests.support.natural import apply_leaky_integration
from tests.support.simulation import simulate_bold
from tests.support.videos import write_quadrant_video


def test_windows_are_mapped_without_gates(harness, tmp_path):
    """Four voxels have no memory, and four have a window of 24 s."""
    client, rng, runs, ids, paths = harness.client, np.random.default_rng(0), [], [], []
    for seed, seconds in ((810, 140), (811, 40)):
        path, states = write_quadrant_video(tmp_path / f"{seed}.mp4", seconds, seed)
        drives = np.hstack([apply_leaky_integration(states, tau) for tau in (0, 8)])
        signal = simulate_bold(drives, np.arange(0, seconds, 2), offset=0.5)
        responses = np.float32(signal / signal.std(0) + 0.1 * rng.normal(size=signal.shape))
        runs.append(science.load_recording(responses, "s", video=path, tr=2))
        ids.append(client.upload_recording(responses, "s", video=path, tr=2))
        paths.append(path)
    options = {"network": "vgg16-memory", "frame_size": 32, "layers": ["block4"]}
    model = client.fit(recordings=ids[:1], hrf_peak=5, **options)
    evaluation = client.evaluate(model=model, recordings=ids[1:])
    previous_job_ids = {job["id"] for job in client.items("jobs")}
    maps = client.maps(evaluation=evaluation, min_r=-1)
    assert [j["kind"] for j in client.items("jobs") if j["id"] not in previous_job_ids] == ["maps"]
    assert maps.array("trw")[:4].max() < 1
    np.testing.assert_allclose(np.median(maps.array("trw")[4:]), 24, rtol=1 / 3)
    assert maps.summary["horizon"] == 60 and "ple" not in maps["arrays"]
    assert "not that of Shi" in maps.notes[-1]
    report = maps.report(tmp_path / "report.html").read_text()
    assert "leaky integrators" in report and "not by the trained gates" in report
    with pytest.raises(Refused, match="windows of at most 60 s"):
        client.maps(evaluation=evaluation, horizon=90, min_r=-1)

    request = {"method": "weights", "min_r": -1, "horizon": 50}
    maps = client.maps(evaluation=evaluation, **request)
    features = science.extract_features(paths, **options)
    model = science.EncodingModel(hrf_peak=5).fit(features, runs[0])
    expected = science.compute_maps(model, features, model.evaluate(features, runs[1]), **request)
    assert (maps["arrays"].keys(), maps.notes) == (expected.arrays.keys(), expected.notes)
    np.testing.assert_allclose(maps.array("trw"), expected.trw, rtol=0.02)
    assert expected.trw[:4].mean() < expected.trw[4:].mean()
