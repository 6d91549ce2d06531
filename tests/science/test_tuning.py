"""Tuning is compared with planted receptive fields, weights and events, and with brute force."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from cinevox_science import (
    EncodingModel,
    FeatureSet,
    InputError,
    align_subjects,
    compute_tuning,
    extract_features,
    load_recording,
    summarize_group,
)
from cinevox_science.analyses import tuning
from cinevox_science.analyses.tuning_properties import SpaceDescription
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.geometry.regions import Atlas
from cinevox_science.tuning.layout import resolve_aspect_ratio
from tests.support.planted_fields import (
    draw_fields,
    generate_contrast_film,
    pool_pixels,
    simulate_voxels,
)
from tests.support.simulation import generate_ar1_noise
from tests.support.videos import write_video

GRID_SPEC = FeatureSpec("grid", ("fine", "coarse"), channel_counts=(2, 3))
COLUMNS = ("face", "loudness", "rare", "unrelated")
COLUMN_WEIGHTS = np.array([1, -0.002, 2, 0])


def create_recording(responses, features, subject="s", **options):
    durations = features.durations
    return load_recording(responses, subject, video="film", durations=durations, tr=1, **options)


def create_grid_features(rng, row_count=300):
    """Return independent units on grids of 8 × 8 and 4 × 4, and those of one fine channel."""
    fine, coarse = rng.normal(size=(row_count, 2, 8, 8)), rng.normal(size=(row_count, 48))
    layers = {"fine": fine.reshape(row_count, -1), "coarse": coarse}
    return FeatureSet({"film": layers}, origin="grid"), fine[:, 0]


def create_table(rng, row_count=500):
    values = rng.random((row_count, 4))
    return np.column_stack(
        [values[:, 0] < 0.4, 500 * values[:, 1], values[:, 2] < 0.05, values[:, 3]]
    )


@pytest.fixture(scope="module")
def table_study():
    """Voxels 0 to 9 have `COLUMN_WEIGHTS`, 10 to 19 the opposite, 20 is noise and 21 constant."""
    rng = np.random.default_rng(0)
    tables = {"film": create_table(rng), "other": create_table(rng, 100)}
    tables["other"][60:64] = 1, 0, 1, 0
    features = FeatureSet(tables, columns=COLUMNS)
    drives = np.outer(tables["film"] @ COLUMN_WEIGHTS, np.repeat([1, -1], 10))

    def simulate_subject(subject):
        responses = simulate_voxels(drives, 0.3, rng)
        extra = [generate_ar1_noise(rng, (500, 1), 0.3), np.zeros((500, 1))]
        return create_recording(np.hstack([responses, *extra]), features, subject)

    recordings = [simulate_subject(subject) for subject in "ab"]
    model = EncodingModel(hemodynamics="canonical").fit(features, recordings[0])
    return SimpleNamespace(tables=tables, features=features, recordings=recordings, model=model)


def assert_planted_column_ratios(result, tolerance=0.1):
    weights = result.column_weights[:, :10].mean(1)
    scales = np.array([1, 500, 1, 1])
    np.testing.assert_allclose(
        weights / weights[0] * scales, COLUMN_WEIGHTS * scales, atol=tolerance, rtol=tolerance
    )


def test_planted_receptive_fields_are_recovered_from_a_film(tmp_path):
    rng = np.random.default_rng(7)
    frames, contrast = generate_contrast_film(360, rng)
    path = write_video(tmp_path / "film.mkv", frames, 1, codec="ffv1", pixel_format="bgr0")
    features = extract_features({"film": path}, "motion-energy", layers=["sf16", "sf2to8"])
    fields = draw_fields(60, 64 / 36, rng)
    responses = simulate_voxels(pool_pixels(contrast, fields), 0.4, rng)
    responses = np.hstack([responses, generate_ar1_noise(rng, (360, 100), 0.3)])
    # The simulation has no response to the film's onset.
    recording = create_recording(responses, features, skip=20)
    result = compute_tuning(EncodingModel(hrf_peak=5).fit(features, recording), features)
    mask = np.isfinite(result.size[:60])
    assert mask.sum() >= 54 and result.aspect_ratio == 64 / 36
    for estimate, planted in zip((result.x, result.y), fields[:2, mask], strict=True):
        assert np.corrcoef(estimate[:60][mask], planted)[0, 1] > 0.95
        np.testing.assert_allclose(np.polyfit(planted, estimate[:60][mask], 1), (1, 0), atol=0.12)
    assert np.corrcoef(np.log(result.size[:60][mask]), np.log(fields[2, mask]))[0, 1] > 0.6
    for name, array in result.arrays.items():
        assert name == "selection_r" or np.isnan(array[..., 60:]).all(), name
    voxel = int(np.nanargmax(result.x + result.y))
    image = np.array(result.get_profile(voxel).receptive_field)
    row, column = np.unravel_index(image.argmax(), image.shape)
    assert row < 5 and column > 11


@pytest.mark.parametrize("options", [{}, {"per_layer": True}])
def test_positions_follow_the_crop_and_ignore_other_spaces(options):
    rng = np.random.default_rng(1)
    grid, images = create_grid_features(rng)
    table = FeatureSet({"film": rng.normal(size=(300, 2))})
    fields = draw_fields(20, 1, rng, (0.08, 0.15))
    others = [images.mean((1, 2)), table.values["film"]["features"][:, 0]]
    drives = np.column_stack([pool_pixels(images, fields), *others])
    model = EncodingModel(hemodynamics="canonical", **options)
    model.fit({"a": table, "b": grid}, create_recording(simulate_voxels(drives, 0.1, rng), grid))
    # The grid covers the central square of half the height of a frame twice as wide as high.
    spec = replace(GRID_SPEC, keeps_aspect_ratio=True, crop_fraction=0.5)
    spaces = {n: SpaceDescription(spec if n[0] == "b" else None) for n in model.fitted.reductions}
    result = tuning.compute_tuning(model.fitted, spaces, aspect_ratio=2, min_r=0.1)
    errors = np.array([result.x, result.y])[:, :20] - fields[:2] / 2
    assert np.isfinite(errors).mean() > 0.8 and np.nanmedian(np.hypot(*errors)) < 0.03
    assert np.isnan(result.x[20:]).all()
    assert np.ptp(result.receptive_field[:, 20]) < 0.5
    assert np.isnan(result.receptive_field[:, 21]).all()
    assert result.labels.layers[1:] == ["b/fine", "b/coarse"]
    assert result.layer_fraction[0, 21] > 0.9
    np.testing.assert_allclose(result.layer_fraction.sum(0), 1, atol=1e-4)


def test_layer_fractions_equal_brute_force():
    rng = np.random.default_rng(2)
    shared = rng.normal(size=(300, 5))
    layers = {
        name: shared @ rng.normal(size=(5, count)) + rng.normal(size=(300, count))
        for name, count in (("a", 20), ("b", 60), ("c", 9))
    }
    features = FeatureSet({"film": layers}, origin="test")
    responses = simulate_voxels(np.hstack([values[:, :2] for values in layers.values()]), 0.3, rng)
    model = EncodingModel(hrf_peak=5).fit(features, create_recording(responses, features))
    basis, start, parts = model.fitted.reductions[""].basis, 0, []
    for layer in basis.layers:
        unit_weights = basis.components[:, start : start + layer.units].T @ model.fitted.weights
        parts.append((layers[layer.name] - layers[layer.name].mean(0)) @ unit_weights * layer.scale)
        start += layer.units
    expected = np.sum(parts * sum(parts), 1) / np.sum(sum(parts) ** 2, 0)
    np.testing.assert_allclose(compute_tuning(model, features).layer_fraction, expected, atol=2e-3)


def test_column_weights_are_the_sustained_response_per_unit(table_study):
    result = compute_tuning(table_study.model, table_study.features)
    assert_planted_column_ratios(result)
    step = FeatureSet({"step": np.repeat([[0, 0, 0, 0], [0, 100, 0, 0]], 80, 0)}, columns=COLUMNS)
    prediction = table_study.model.predict(step).prediction
    np.testing.assert_allclose(
        100 * result.column_weights[1, :20], (prediction[-1] - prediction[70])[:20], rtol=2e-3
    )
    profile = result.get_profile(0, column_count=2)
    assert [column.name for column in profile.positive_columns] == ["face", "rare"]
    loudness = profile.negative_columns[0]
    assert loudness.standardized == pytest.approx(
        loudness.weight * table_study.tables["film"][:, 1].std(), rel=1e-4
    )
    assert np.isnan(result.x).all() and np.isnan(result.column_weights[:, 20:]).all()
    assert result.get_profile(20).most == [] and "1 of 21 voxels" in result.notes[0]


def test_clips_are_the_extreme_disjoint_windows_in_stimulus_time(table_study):
    result = compute_tuning(table_study.model, table_study.features, clip_count=3, voxels=[0])
    table = table_study.tables["film"]
    drive = (table - table.mean(0)) @ result.column_weights[:, 0]
    profile = result.get_profile(0)
    for sign, clips in ((1, profile.most), (-1, profile.least)):
        means = sign * np.convolve(drive, np.ones(4) / 4, "valid")
        for clip in clips:
            start = int(means.argmax())
            assert (clip.video, clip.start, clip.duration) == ("film", start, 4)
            assert clip.response == pytest.approx(sign * means[start], abs=1e-3)
            means[max(0, start - 3) : start + 4] = -np.inf
    assert len(profile.most) == 3 and np.isnan(result.clip_start[:, 1:]).all()


@pytest.mark.parametrize(
    "options", [{"hemodynamics": "delays"}, {"smoothing": True, "hrf_peak": 5, "ridge": "plain"}]
)
def test_other_videos_are_searched_with_any_temporal_model(table_study, options):
    model = EncodingModel(**options).fit(table_study.features, table_study.recordings[0])
    result = compute_tuning(model, table_study.features, videos=["other"])
    assert_planted_column_ratios(result, 0.2)
    for clip in (result.get_profile(0).most[0], result.get_profile(10).least[0]):
        assert (clip.video, clip.start) == ("other", 60)


def test_pooled_and_aligned_models_give_the_subjects_voxels(table_study):
    features, (a, b) = table_study.features, table_study.recordings
    pooled = EncodingModel(hrf_peak=5).fit(features, a, pool=b)
    assert_planted_column_ratios(compute_tuning(pooled, features))
    order = np.random.default_rng(0).permutation(22)
    permuted = create_recording(np.asarray(b.responses)[:, order], features, "b")
    alignment = align_subjects({"a": [a], "b": [permuted]})
    common = EncodingModel(hrf_peak=5).fit(features, [a, permuted], alignment=alignment)
    weights = compute_tuning(common, features, subject="b", min_r=-1).column_weights
    signs = np.sign(weights[0, np.argsort(order)[:20]])
    np.testing.assert_array_equal(signs, np.repeat([1, -1], 10))
    assert "common space" in compute_tuning(common, features).notes[-2]


def test_group_makes_no_test_of_shared_weights_or_angles(table_study):
    features, (a, b) = table_study.features, table_study.recordings
    models = [EncodingModel(hrf_peak=5).fit(features, x, pool=y) for x, y in ((a, b), (b, a))]
    results = [compute_tuning(model, features) for model in models]
    assert not summarize_group(results, "x").is_tested
    with pytest.raises(InputError, match="cyclic"):
        summarize_group(results, "polar_angle")


def test_a_region_has_the_tuning_of_its_mean_response(table_study):
    labels = np.array([1] * 5 + [0] * 5 + [2] * 10 + [3, 3]) - 1
    atlas = Atlas(table_study.model.fitted.space, labels, ["plus", "minus", "noise"])
    result = compute_tuning(table_study.model, table_study.features, atlas=atlas)
    face = result.get_profile("plus").positive_columns[0]
    assert face.weight == pytest.approx(result.column_weights[0, :5].mean(), rel=1e-4)
    assert [row["voxels_selected"] for row in result.regions] == [5, 10, 0]
    assert result.regions[1]["top_columns"].startswith("loudness")
    assert result.get_profile("noise").positive_columns == []


def test_invalid_requests_and_unknown_delays_are_reported(table_study):
    model, features, recording = table_study.model, table_study.features, table_study.recordings[0]
    with pytest.raises(InputError, match="indices from 0 to 21; got 3 to 22"):
        compute_tuning(model, features, voxels=[3, 22])
    with pytest.raises(InputError, match=r"aspect ratios from 1\.33 to 1\.78"):
        resolve_aspect_ratio([(640, 480), (1920, 1080)])
    assert compute_tuning(model, features, min_r=1).voxels_selected == 0
    convolved = compute_tuning(
        EncodingModel(hemodynamics="none").fit(features, recording), features
    )
    assert convolved.clip_start is None and "convolved already" in convolved.notes[0]
