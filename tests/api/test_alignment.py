from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from tests.support.data import upload_retinotopy
from tests.support.harness import assert_problem_response
from tests.support.simulation import compute_column_correlations, simulate_bold

NETWORK_OPTIONS = {"network": "vgg16", "frame_size": 32}
MODEL_OPTIONS = {"hemodynamics": "canonical", **NETWORK_OPTIONS}
VOXEL_COUNTS = {"a": 24, "b": 20, "c": 16, "d": 22, "e": 18, "new": 30}
REFERENCE_SUBJECTS = "abcde"


def align_arrays(harness, responses):
    """Align one (volume_count, voxel_count) array per subject, and return the summary."""
    subjects = {
        name: [harness.client.upload_recording(array, name, tr=1)]
        for name, array in responses.items()
    }
    return harness.client.run("/align", subjects=subjects)["summary"]


@pytest.mark.parametrize("is_shuffled", [False, True], ids=["anatomical", "shuffled"])
def test_alignment_isc_on_real_movie_responses(harness, public_data, is_shuffled):
    rng, training_spans, test_spans = np.random.default_rng(0), {}, {}
    for path in sorted((public_data / "partly-cloudy").glob("*.npy")):
        responses = np.load(path)[:, rng.permutation(268) if is_shuffled else slice(None)]
        recording = harness.client.upload_recording(responses, path.stem, tr=0.8)
        training_spans[path.stem] = [{"recording": recording, "stop": 200}]
        test_spans[path.stem] = [{"recording": recording, "start": 200}]
    summary = harness.client.run("/align", subjects=training_spans, test=test_spans)["summary"]
    if is_shuffled:
        assert summary["isc_before"] == pytest.approx(0.06, abs=0.015)
        assert summary["isc_after"] >= 0.17
    else:
        assert summary["isc_before"] == pytest.approx(0.287, abs=0.005)
        assert summary["isc_after"] >= summary["isc_before"] - 0.005


def test_alignment_of_rotated_subjects_reaches_theoretical_isc(harness):
    """The arrays have equal widths, so the prior toward the identity is a candidate."""
    rng = np.random.default_rng(0)
    signal, responses = rng.normal(size=(2000, 12)), {}
    for name in "xyz":
        rotation = stats.ortho_group.rvs(12, random_state=rng)
        responses[name] = signal @ rotation + 0.5 * rng.normal(size=signal.shape)
    summary = align_arrays(harness, responses)
    # The correlation of s + n₁ with 2s + n₂ + n₃, where each noise term has variance 0.25.
    assert summary["isc_after"] == pytest.approx(2 / np.sqrt(1.25 * 4.5), abs=0.015)
    assert abs(summary["isc_before"]) < 0.15
    assert summary["pull"] == 0


def test_drift_and_noise_without_signal_have_zero_isc(harness):
    rng, drift = np.random.default_rng(0), np.linspace(0, 30, 400)[:, None]
    responses = {name: drift * rng.normal(size=50) + rng.normal(size=(400, 50)) for name in "xyz"}
    assert abs(align_arrays(harness, responses)["isc_after"]) < 0.05


@pytest.fixture(scope="module")
def cohort(harness):
    """Simulated subjects with one latent signal, and different rotations and voxel counts.

    The model is fitted on a short video, so that one subject's data are insufficient.
    """
    rng, client = np.random.default_rng(0), harness.client
    videos, signals, rotations, responses = {}, {}, {}, {}
    for split, seconds, seed in (("align", 400, 21), ("fit", 60, 22), ("test", 200, 23)):
        videos[split], quadrant_states = harness.create_video(seconds, seed)
        signal = simulate_bold(quadrant_states, np.arange(seconds), offset=0.5)
        signals[split] = signal / signal[10:].std()
    for name, voxel_count in VOXEL_COUNTS.items():
        rotations[name] = stats.ortho_group.rvs(voxel_count, random_state=rng)[:4]
        responses[name] = {
            split: signal @ rotations[name] + 0.7 * rng.normal(size=(len(signal), voxel_count))
            for split, signal in signals.items()
        }

    def upload_run(name, split, array):
        return client.upload_recording(array, name, video=videos[split], tr=1, time_axis=0)

    ids = {
        name: {split: upload_run(name, split, array) for split, array in arrays.items()}
        for name, arrays in responses.items()
    }
    subjects = {name: [ids[name]["align"]] for name in REFERENCE_SUBJECTS}
    alignment = client.run("/align", subjects=subjects)
    recordings = [ids[name]["fit"] for name in REFERENCE_SUBJECTS]
    model = client.run("/models", recordings=recordings, alignment=alignment["id"], **MODEL_OPTIONS)
    return SimpleNamespace(
        videos=videos,
        rotations=rotations,
        responses=responses,
        ids=ids,
        upload_run=upload_run,
        alignment=alignment,
        model=model,
        extended_alignment=client.run(
            "/align", subjects={"new": [ids["new"]["align"]]}, base=alignment["id"]
        ),
    )


def compute_accuracy(harness, model, recording):
    return harness.client.run("/evaluate", model=model["id"], recordings=[recording]).array("r")


def predict_subject(harness, model, video, subject):
    return harness.client.run("/predict", model=model["id"], video=video, subject=subject)


def test_subject_predictions_differ_by_true_rotations(harness, cohort):
    predictions = {
        name: predict_subject(harness, cohort.model, cohort.videos["test"], name).array(
            "prediction"
        )
        for name in ("a", "c", "new")
    }
    latent_prediction = predictions.pop("a") @ cohort.rotations["a"].T
    for name, prediction in predictions.items():
        r = compute_column_correlations(prediction @ cohort.rotations[name].T, latent_prediction)
        assert r.min() > 0.95


def test_common_model_outperforms_single_subject_models(harness, cohort):
    assert cohort.alignment["summary"]["dimensions"] == 24
    assert cohort.alignment["summary"]["isc_before"] is None
    for ids in cohort.ids.values():
        subject_model = harness.client.run("/models", recordings=[ids["fit"]], **MODEL_OPTIONS)
        common_r = compute_accuracy(harness, cohort.model, ids["test"])
        assert common_r.mean() > compute_accuracy(harness, subject_model, ids["test"]).mean()


def test_added_subject_is_predicted_and_decoded(harness, cohort):
    result = predict_subject(harness, cohort.model, cohort.videos["test"], "new")
    responses = cohort.responses["new"]["test"]
    assert result["summary"]["alignment"] == cohort.extended_alignment["id"]
    assert compute_column_correlations(result.array("prediction"), responses).mean() > 0.3

    def decode_recordings(*recordings):
        request = {"model": cohort.model["id"], "recordings": recordings, "window": 10}
        return harness.client.run("/decode", **request)["summary"]

    subject_summary = decode_recordings(cohort.ids["new"]["test"])
    cohort_summary = decode_recordings(*(ids["test"] for ids in cohort.ids.values()))
    shuffled_responses = np.random.default_rng(0).permutation(responses)
    null_summary = decode_recordings(cohort.upload_run("new", "test", shuffled_responses))
    assert cohort_summary["accuracy"] > subject_summary["accuracy"] > 20 * subject_summary["chance"]
    _, max_hit_count = stats.binom.interval(0.99, 191, null_summary["chance"])
    assert null_summary["accuracy"] * 191 <= max_hit_count


def test_alignment_fit_and_voxel_selection_are_independent_of_test_volumes(harness, cohort):
    outputs = []
    for is_modified in (False, True):
        subjects = {}
        for name in "abc":
            responses = cohort.responses[name]["align"].copy()
            if is_modified:
                responses[300:] = -5 * responses[300:, ::-1]
            subjects[name] = [cohort.upload_run(name, "align", responses)]
        alignment = harness.client.run("/align", subjects=subjects)
        spans = [{"recording": ids[0], "stop": 300} for ids in subjects.values()]
        model = harness.client.run(
            "/models", recordings=spans, alignment=alignment["id"], **NETWORK_OPTIONS
        )
        prediction = predict_subject(harness, model, cohort.videos["test"], "b")
        decoding = harness.client.run(
            "/decode", model=model["id"], recordings=[cohort.ids["a"]["test"]], voxels=8
        )
        outputs.append((prediction.array("prediction"), decoding.array("similarity")))
    for expected, actual in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_regions_are_aligned_separately_with_per_subject_atlases(harness, cohort):
    labels = {name: np.arange(VOXEL_COUNTS[name]) % 3 for name in "ab"}
    atlases = {name: harness.client.upload_atlas(values) for name, values in labels.items()}
    subjects = {name: [cohort.ids[name]["align"]] for name in "ab"}
    alignment = harness.client.run("/align", subjects=subjects, atlas=atlases)
    assert (alignment["summary"]["pieces"], alignment["summary"]["dimensions"]) == (2, 16)
    options = {"alignment": alignment["id"], "per_layer": True, **NETWORK_OPTIONS}
    model = harness.client.run("/models", recordings=[cohort.ids["a"]["fit"]], **options)
    r = compute_accuracy(harness, model, cohort.ids["b"]["test"])
    assert np.array_equal(np.isnan(r), labels["b"] == 0)
    assert np.nanmean(r) > 0.2


def test_invalid_alignment_requests_are_rejected(harness, cohort):
    ids, model = cohort.ids, {"model": cohort.model["id"]}
    one_subject = {"a": [ids["a"]["align"]]}
    oversized_subjects = {
        name: [harness.client.upload_recording(np.eye(50, 5001) * scale, name, tr=1)]
        for scale, name in enumerate("xy", 1)
    }
    swapped_subjects = {"a": [ids["b"]["fit"]], "b": [ids["a"]["fit"]]}
    for route, body, expected_message in [
        ("/align", {"subjects": one_subject}, "at least two"),
        ("/align", {"subjects": {**one_subject, "b": [ids["b"]["test"]]}}, "same stimulus"),
        ("/align", {"subjects": swapped_subjects}, "is of subject 'b'"),
        ("/align", {"subjects": one_subject, "base": cohort.alignment["id"]}, "already in"),
        ("/align", {"subjects": oversized_subjects}, "Send an `atlas`"),
        ("/evaluate", {**model, "recordings": one_subject["a"]}, "alignment used seconds 0 to 300"),
        ("/decode", {**model, "recordings": [ids["new"]["fit"]]}, "used seconds 0 to 60"),
        ("/predict", {**model, "video": cohort.videos["test"], "subject": "z"}, "'z' is not in"),
    ]:
        assert expected_message in assert_problem_response(harness.http.post(route, json=body))


def test_decoding_accuracy_on_real_responses_exceeds_chance(harness, public_data):
    training_run, test_run = upload_retinotopy(harness.client, public_data)
    model = harness.client.run(
        "/models", recordings=[training_run], network="vgg16", frame_size=64, hrf_peak=3
    )
    summary = harness.client.run("/decode", model=model["id"], recordings=[test_run])["summary"]
    _, max_chance_hit_count = stats.binom.interval(0.99, 75, summary["chance_within_one"])
    assert summary["chance"] == 1 / 75
    assert summary["accuracy_within_one"] * 75 > max_chance_hit_count
