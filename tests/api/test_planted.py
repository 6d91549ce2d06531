"""Parameter recovery from voxels that are simulated on natural video."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import spearmanr

from tests.support import natural

VIDEO_COUNT, TRAINING_RUN_COUNT, VIDEO_SECONDS, VOXEL_COUNT = 16, 12, 120, 60
# `natural` simulates rows that are centered on whole seconds.
EXTRACTION = {"frame_size": 32, "sampling": "point"}
LAYERS = ("block2", "block3", "block4", "block5")


@pytest.fixture(scope="module")
def experiment(harness, public_data):
    rng, sources = np.random.default_rng(0), natural.load_sources(public_data)
    paths = [
        natural.write_montage(
            harness.directory / f"montage-{index}.mp4", sources, VIDEO_SECONDS, rng
        )
        for index in range(VIDEO_COUNT)
    ]
    videos = [harness.client.upload_video(path) for path in paths]

    def extract_features(network):
        results = [
            harness.client.run("/features", video=video, network=network, **EXTRACTION)
            for video in videos
        ]
        return {layer: np.vstack([result.array(layer) for result in results]) for layer in LAYERS}

    def upload_runs(subject, drive, noise_std):
        subject_rng = np.random.default_rng(list(subject.encode()))
        runs = [
            natural.simulate_responses(run_drive, noise_std, subject_rng)
            for run_drive in np.split(drive, VIDEO_COUNT)
        ]
        pairs = zip(runs, videos, strict=True)
        return [
            harness.client.upload_recording(run, subject, video=video, tr=natural.TR, time_axis=0)
            for run, video in pairs
        ]

    def fit_and_evaluate(recordings, network):
        model_options = {
            "network": network,
            **EXTRACTION,
            "hemodynamics": "canonical",
        }
        model = harness.client.run(
            "/models", recordings=recordings[:TRAINING_RUN_COUNT], **model_options
        )
        test_recordings = recordings[TRAINING_RUN_COUNT:]
        return harness.client.run("/evaluate", model=model["id"], recordings=test_recordings)["id"]

    return SimpleNamespace(
        cnn_features=extract_features("vgg16"),
        extract_features=extract_features,
        upload_runs=upload_runs,
        fit_and_evaluate=fit_and_evaluate,
    )


@pytest.fixture(scope="module")
def recurrent_features(experiment, trained_network):
    return experiment.extract_features(trained_network.id)


def compute_rank_correlation(maps, name, expected):
    values = maps.array(name)
    assert np.isfinite(values).mean() > 0.9
    return spearmanr(values, expected, nan_policy="omit").statistic


@pytest.mark.long
def test_time_constants_are_recovered(harness, experiment):
    rng, taus = np.random.default_rng(1), (0, 2, 4, 8)
    drives = [
        np.split(
            natural.plant_drives(experiment.cnn_features["block4"], VOXEL_COUNT, rng), VIDEO_COUNT
        )
        for _ in taus
    ]
    filtered_drives = [
        np.vstack([natural.apply_leaky_integration(run_drive, tau) for run_drive in drive])
        for drive, tau in zip(drives, taus, strict=True)
    ]
    evaluation = experiment.fit_and_evaluate(
        experiment.upload_runs("time constants", np.hstack(filtered_drives), 1), "vgg16"
    )
    maps = harness.client.run("/maps", evaluation=evaluation, timescale=True)
    assert compute_rank_correlation(maps, "timescale", np.repeat(taus, VOXEL_COUNT)) >= 0.9


@pytest.mark.long
def test_levels_are_recovered(harness, experiment):
    rng = np.random.default_rng(2)
    drive = np.hstack(
        [natural.plant_drives(experiment.cnn_features[layer], VOXEL_COUNT, rng) for layer in LAYERS]
    )
    maps = harness.client.run(
        "/maps",
        evaluation=experiment.fit_and_evaluate(experiment.upload_runs("layers", drive, 1), "vgg16"),
    )
    assert compute_rank_correlation(maps, "level", np.repeat([1, 2, 3, 4], VOXEL_COUNT)) >= 0.9
    medians = np.nanmedian(maps.array("level").reshape(4, -1), 1)
    np.testing.assert_allclose(medians, [1, 2, 3, 4], atol=0.5)
    assert "trw" not in maps["arrays"]


@pytest.mark.long
def test_recurrent_model_outperforms_cnn_on_voxels_simulated_from_its_states(
    harness, experiment, trained_network, recurrent_features
):
    """The test is across subjects, because four test videos lack the power for this effect."""
    rng, recurrent_ids, cnn_ids = np.random.default_rng(3), [], []
    for subject in range(5):
        layers = [
            features[layer]
            for features in (recurrent_features, experiment.cnn_features)
            for layer in LAYERS
        ]
        drive = np.hstack([natural.plant_drives(units, VOXEL_COUNT // 4, rng) for units in layers])
        recordings = experiment.upload_runs(f"networks {subject}", drive, 1)
        recurrent_ids.append(experiment.fit_and_evaluate(recordings, trained_network.id))
        cnn_ids.append(experiment.fit_and_evaluate(recordings, "vgg16"))
    atlas = harness.client.upload_atlas(np.repeat([1, 2], VOXEL_COUNT), names=["states", "cnn"])
    comparison = harness.client.run("/compare", a=recurrent_ids, b=cnn_ids, atlas=atlas)
    recurrent_row, cnn_row = comparison["regions"]
    assert recurrent_row["delta_z"] > max(0, cnn_row["delta_z"])
    assert recurrent_row["p"] < 0.05
    maps = harness.client.run("/maps", evaluation=recurrent_ids[0], comparison=comparison["id"])
    ple, delta_z = maps.array("ple"), comparison.array("delta_z")
    expected = np.corrcoef(ple[np.isfinite(ple)], delta_z[np.isfinite(ple)])[0, 1]
    assert maps["summary"]["ple"]["correlation_with_delta_z"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
def test_noise_causes_no_region_differences(
    harness, experiment, trained_network, recurrent_features
):
    rng, results = np.random.default_rng(4), []
    atlas = harness.client.upload_atlas(np.repeat([1, 2, 3], 150), names=["0.3", "1", "3"])
    for subject in range(4):
        drive = natural.plant_drives(recurrent_features["block2"], 450, rng)
        recordings = experiment.upload_runs(f"noise {subject}", drive, np.repeat([0.3, 1, 3], 150))
        results.append(
            harness.client.run(
                "/maps",
                evaluation=experiment.fit_and_evaluate(recordings, trained_network.id),
                atlas=atlas,
            )
        )
    for name in ("level", "trw"):
        group = harness.client.run(
            "/group", results=[result["id"] for result in results], array=name, atlas=atlas
        )
        subject_contrasts = [
            row
            for result in results
            for row in result["summary"]["contrasts"]
            if row["map"] == name
        ]
        assert min(contrast["q"] for contrast in group["summary"]["contrasts"]) > 0.01
        assert min(contrast["q"] for contrast in subject_contrasts) > 0.01


@pytest.mark.long
def test_per_layer_models_recover_each_voxels_layer(harness, experiment):
    """The weights have both signs, because a sum of units tracks contrast in every layer."""
    rng = np.random.default_rng(5)
    features = [experiment.cnn_features[layer] for layer in LAYERS]
    drive = np.hstack(
        [units @ rng.normal(size=(units.shape[1], VOXEL_COUNT)) for units in features]
    )
    recordings = experiment.upload_runs("per layer", drive, 1)
    model_options = {"network": "vgg16", **EXTRACTION, "per_layer": True}
    model = harness.client.run(
        "/models", recordings=recordings[:TRAINING_RUN_COUNT], **model_options
    )
    atlas = harness.client.upload_atlas(np.repeat([1, 2, 3, 4], VOXEL_COUNT))
    result = harness.client.run(
        "/evaluate", model=model["id"], recordings=recordings[TRAINING_RUN_COUNT:], atlas=atlas
    )
    for layer, row in zip(LAYERS, result["regions"], strict=True):
        assert (
            max(LAYERS, key=row["layer_r"].get)
            == max(LAYERS, key=row["best_layer_share"].get)
            == layer
        )
    best_layer, layer_r = model.array("best_layer").astype(int), result.array("layer_r")
    np.testing.assert_allclose(
        result.array("r"), layer_r[best_layer - 1, np.arange(len(best_layer))], atol=1e-5
    )
    assert result.figure("layers").startswith(b"\x89PNG")
