"""Every analysis on Postgres, Redis and S3 with production threading, against the embedded server.

The other tests check the embedded server's results against independent references.
"""

import numpy as np
import pytest

from tests.support.faults import upload_random_gates
from tests.support.simulation import simulate_bold


def run_every_analysis(harness):
    client, rng = harness.client, np.random.default_rng(0)
    videos = {"train": harness.create_video(60, seed=40), "test": harness.create_video(30, seed=41)}
    runs = {}
    for subject in "ab":
        for split, (video, quadrant_states) in videos.items():
            signal = np.tile(
                simulate_bold(quadrant_states, np.arange(len(quadrant_states)), offset=0.5), 3
            )
            responses = signal + 0.05 * rng.normal(size=signal.shape)
            responses[:, -1] = 0
            runs[subject, split] = client.upload_recording(responses, subject, video=video, tr=1)
    atlas = client.upload_atlas(np.arange(12) // 6 + 1, names=["front", "back"])
    network = upload_random_gates(harness, rng)

    def fit_model(subject, network="vgg16", **options):
        recordings, options = [runs[subject, "train"]], {"frame_size": 32, **options}
        return client.fit(recordings=recordings, network=network, precision="float32", **options)

    def evaluate_model(model, subject):
        return client.evaluate(model=model, recordings=[runs[subject, "test"]], atlas=atlas)

    cnn_evaluations = [evaluate_model(fit_model(subject), subject) for subject in "ab"]
    recurrent_evaluation = evaluate_model(fit_model("a", network), "a")
    alignment = client.align(
        subjects={subject: [runs[subject, "train"]] for subject in "ab"}, atlas=atlas
    )
    common_model = fit_model("a", alignment=alignment, per_layer=True, hemodynamics="canonical")
    return [
        *cnn_evaluations,
        recurrent_evaluation,
        client.compare(a=[recurrent_evaluation], b=cnn_evaluations[:1], atlas=atlas),
        client.group(results=cnn_evaluations, array="r", atlas=atlas),
        client.maps(
            evaluation=recurrent_evaluation, min_r=0.5, horizon=4, timescale=True, atlas=atlas
        ),
        client.predict(model=common_model, video=videos["test"][0], subject="b"),
        client.decode(model=common_model, recordings=[runs["b", "test"]], window=5),
    ]


@pytest.mark.long
def test_distributed_results_equal_embedded_results(embedded_server, distributed_server):
    results = [run_every_analysis(harness) for harness in (embedded_server, distributed_server)]
    assert "OMP_NUM_THREADS" not in distributed_server.get_compute_process().environ()
    for expected, actual in zip(*results, strict=True):
        assert (actual["arrays"], actual["figures"]) == (expected["arrays"], expected["figures"])
        assert len(actual.regions) == len(expected.regions)
        # Ranks and test statistics amplify rounding, and are derived from the other arrays.
        for name in expected["arrays"].keys() - {"t", "p", "q", "rank"}:
            np.testing.assert_allclose(
                actual.array(name), expected.array(name), atol=2e-3, rtol=2e-3, err_msg=name
            )
    first_result, *other_results = results[1]
    report = first_result.report(
        distributed_server.directory / "report.html", other_results
    ).read_text()
    assert report.count("data:image/png") > len(other_results)
