"""Borrowing strength from other subjects with `pool`. All data are simulated."""

import nibabel as nib
import numpy as np
import pytest
from scipy.stats import ortho_group

from cinevox_science import EncodingModel, InputError, align_subjects, load_recording
from cinevox_science.analyses.pooling import select_mixing_volumes
from cinevox_science.timing.repeats import group_repeats
from tests.support.spaces import PlantedSpaces

DURATIONS = {"train": 200, "other": 200, "test": 150}
VOXEL_COUNT = 64


@pytest.fixture
def planted():
    return PlantedSpaces(DURATIONS, {"a": 20, "b": 4}, np.full((2, VOXEL_COUNT), 0.25))


def simulate_run(planted, video, subject="s", noise_variance=2, voxel_indices=slice(None)):
    responses = planted.simulate_responses(video, noise_variance)[:, voxel_indices]
    return planted.load_run(video, responses, subject)


def fit_model(planted, recordings, **arguments):
    model = EncodingModel(variance=1, hemodynamics="canonical")
    return model.fit(planted.features, recordings, **arguments)


@pytest.mark.parametrize("videos", [["train"], ["other"], ["train", "other"]], ids=str)
def test_pool_is_used_only_where_it_helps(planted, videos):
    """The second half of the others' voxels has unrelated tuning."""
    indices, train = np.arange(VOXEL_COUNT) % 32, simulate_run(planted, "train")
    pool = [simulate_run(planted, v, s, 0.3, indices) for v in videos for s in "tu"]
    test = simulate_run(planted, "test", noise_variance=0.01)
    alone, pooled = (fit_model(planted, train, pool=runs) for runs in ([], pool))
    evaluation = pooled.evaluate(planted.features, test)
    gains = (evaluation.r - alone.evaluate(planted.features, test).r).reshape(2, 32).mean(1)
    assert gains[0] > 0.15 and gains[1] > -0.04
    weights = pooled.fitted.pool_weight.reshape(2, 32).mean(1)
    assert weights[0] > 0.7 and weights[1] < 0.4
    assert evaluation.pooled_subjects == pooled.fitted.pooled_subjects == ["t", "u"]


def test_shared_response_that_the_features_cannot_predict_does_not_raise_cv_r():
    """The pool has other timing, so its volumes are matched to the subject's by video time."""
    planted = PlantedSpaces({"train": 240}, {"a": 60, "b": 4}, np.zeros((2, 200)))
    responses = planted.simulate_responses("train", 1)
    other = load_recording(
        responses[::2], "t", video="train", durations=planted.durations, tr=2
    ).select_span(40)
    model = fit_model(planted, planted.load_run("train", responses), pool=other)
    assert abs(model.fitted.cv_r.mean()) < 0.05


def test_video_that_the_pool_saw_is_not_held_out(planted, tmp_path):
    model = fit_model(
        planted, simulate_run(planted, "train"), pool=simulate_run(planted, "test", "t")
    )
    model.save(tmp_path / "model")
    for candidate in (model, EncodingModel.load(tmp_path / "model")):
        with pytest.raises(InputError, match="seconds 0 to 150 of video test"):
            candidate.evaluate(planted.features, simulate_run(planted, "test"))
        with pytest.raises(InputError, match="not 't'"):
            candidate.evaluate(planted.features, simulate_run(planted, "other", "t"))
    pool = [
        simulate_run(planted, "train", "t"),
        simulate_run(planted, "test", "t").select_span(0, 12),
    ]
    model = fit_model(planted, simulate_run(planted, "train"), pool=pool)
    (run,) = model.evaluate(planted.features, simulate_run(planted, "test")).runs
    assert run["scored_volumes"] == 150 - 12 - 16


def test_voxels_are_matched_by_position_whatever_the_masks(planted, tmp_path):
    def load_masked(subject, voxels, noise_variance):
        responses = planted.simulate_responses("train", noise_variance).astype(np.float32)
        volumes, mask = responses.T.reshape(4, 4, 4, -1), np.zeros(VOXEL_COUNT, np.uint8)
        mask[voxels] = 1
        paths = tmp_path / f"{subject}.nii", tmp_path / f"{subject}-mask.nii"
        for values, path in zip((volumes, mask.reshape(4, 4, 4)), paths, strict=True):
            nib.save(nib.Nifti1Image(values, np.eye(4)), path)
        return planted.load_run("train", paths[0], subject, mask=paths[1])

    train = load_masked("s", slice(48), 2)
    pool = [load_masked("t", slice(16, 40), 0.1), load_masked("u", slice(32, 64), 0.1)]
    alone, pooled = (fit_model(planted, train, pool=runs).fitted for runs in ([], pool))
    is_absent = np.unravel_index(train.space.indices, (4, 4, 4))[0] == 0
    np.testing.assert_array_equal(pooled.pool_weight == 0, is_absent)
    np.testing.assert_allclose(pooled.weights[:, is_absent], alone.weights[:, is_absent], atol=1e-6)
    assert pooled.pool_weight[~is_absent].min() > 0.5


def test_pool_is_mapped_through_an_alignment():
    planted = PlantedSpaces(DURATIONS, {"a": 40, "b": 4}, np.full((2, 8), 0.5))
    train = simulate_run(planted, "train", noise_variance=1)
    rotation = ortho_group.rvs(8, random_state=0)
    pool = [
        planted.load_run(video, planted.simulate_responses(video, 0.1) @ rotation, "t")
        for video in ("train", "other")
    ]
    alignment = align_subjects({"s": [train], "t": pool[:1]})
    test = simulate_run(planted, "test", noise_variance=0.01)
    alone, pooled = (
        fit_model(planted, train, alignment=alignment, pool=runs).evaluate(planted.features, test)
        for runs in ([], pool)
    )
    assert pooled.median_r > alone.median_r + 0.03
    assert np.all((pooled.pool_weight > 0.3) & (pooled.pool_weight < 1))


def test_volumes_that_an_alignment_used_do_not_determine_the_pool_weight(planted):
    train = simulate_run(planted, "train")
    groups = group_repeats([train.select_span(20).run])
    mask, notes = select_mixing_volumes(groups, [train.select_span(0, 150)])
    assert mask.tolist() == [False] * 130 + [True] * 50 and not notes
    mask, notes = select_mixing_volumes(groups, [train.select_span(0, 190)])
    assert mask is None and "all but 10 s" in notes[0]


def test_invalid_pools_are_rejected(planted):
    responses = planted.simulate_responses("train", 1)
    train = planted.load_run("train", responses)
    for pool, message in (
        (simulate_run(planted, "other"), "must be of other subjects"),
        (planted.load_run("train", responses, "t"), "same volumes twice"),
        (simulate_run(planted, "train", "t", voxel_indices=slice(10)), "cannot be matched"),
    ):
        with pytest.raises(InputError, match=message):
            fit_model(planted, train, pool=pool)
    with pytest.raises(InputError, match="`pool` requires ridge='banded'"):
        pool = simulate_run(planted, "train", "t")
        EncodingModel(ridge="plain").fit(planted.features, train, pool=pool)
