import io

import nibabel as nib
import numpy as np
import pytest
from nibabel.cifti2.cifti2_axes import BrainModelAxis, SeriesAxis
from PIL import Image
from scipy import stats

from cinevox import Refused
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from tests.support.harness import assert_problem_response

GRID_SHAPE = (3, 4, 5)


def save_nifti(path, values):
    nib.save(nib.Nifti1Image(values.astype(np.float32), np.eye(4)), path)
    return path


def assert_figure_is_not_blank(png):
    assert np.asarray(Image.open(io.BytesIO(png))).std() > 10


@pytest.fixture(scope="module")
def constant_gate_network(harness):
    """A network whose gate weights are all zero, so that every gate is 0.5."""
    path = harness.directory / "zero.safetensors"
    path.write_bytes(write_gates({layer: np.zeros(shape) for layer, shape in GATE_SHAPES.items()}))
    return harness.client.upload_network(path)


@pytest.fixture(scope="module")
def atlas(harness):
    labels = np.arange(60).reshape(GRID_SHAPE) // 20 + 1
    return harness.client.upload_atlas(
        save_nifti(harness.directory / "atlas.nii", labels), names=["$\\x$", "_b", "c"]
    )


@pytest.fixture(scope="module")
def subjects(harness, study, constant_gate_network):
    """Three subjects, with different masks, and both networks evaluated on two test videos."""
    stimuli = [
        (study.train_video, study.train_quadrant_states),
        (study.test_video, study.test_quadrant_states),
        harness.create_video(80),
    ]
    subjects = []
    for index in range(3):
        mask = np.random.default_rng(index).permutation(60).reshape(GRID_SHAPE) < 40
        mask_path, recordings = save_nifti(harness.directory / "mask.nii", mask), []
        for video, quadrant_states in stimuli:
            responses = study.simulate_responses(quadrant_states, seed=100 + index, noise=1)
            volumes = np.zeros((*GRID_SHAPE, len(responses)))
            volumes[mask] = responses.T
            path = save_nifti(harness.directory / "bold.nii", volumes)
            recordings.append(
                harness.client.upload_recording(
                    path, f"s{index}", mask=mask_path, video=video, tr=1.5
                )
            )
        subject = {"mask": mask.ravel(), "recordings": recordings}
        # The test runs are listed in opposite orders, so /compare must pair them by content.
        for name, network, step in (("a", constant_gate_network, 1), ("b", "vgg16", -1)):
            model = harness.client.run(
                "/models", recordings=recordings[:1], network=network, frame_size=32
            )
            subject[name] = harness.client.run(
                "/evaluate", model=model["id"], recordings=recordings[1:][::step]
            )
        subjects.append(subject)
    return subjects


def scatter_to_grid(subject, result, name):
    values = np.atleast_2d(result.array(name))
    grid_values = np.full((len(values), 60), np.nan)
    grid_values[:, subject["mask"]] = values
    return grid_values


def compute_union_mask(subjects):
    return np.any([subject["mask"] for subject in subjects], 0)


@pytest.mark.long
def test_gates_of_one_half_give_one_second_window(harness, subjects, atlas):
    maps = harness.client.maps(evaluation=subjects[0]["a"], atlas=atlas, method="weights")
    assert maps.array("trw")[:-1].tolist() == [1.0] * 39
    accumulation = maps.array("accumulation")
    assert accumulation.shape == (40 * 5, 40)
    np.testing.assert_allclose(accumulation[:, 0], 1 - 0.5 ** np.arange(1, 201), atol=1e-6)
    assert np.isnan(maps.array("ple")).all()
    short_horizon_maps = harness.client.run(
        "/maps", evaluation=subjects[0]["a"]["id"], horizon=1, min_r=0
    )
    assert short_horizon_maps["summary"]["horizon"] == 1


@pytest.mark.filterwarnings("ignore")
def test_comparison_across_subjects_matches_scipy(harness, subjects, atlas):
    request = {side: [subject[side]["id"] for subject in subjects] for side in "ab"}
    result = harness.client.run("/compare", **request, atlas=atlas, groups={"front": ["_b", "c"]})
    z_a = np.arctanh([scatter_to_grid(subject, subject["a"], "run_r") for subject in subjects])
    z_b = np.arctanh(
        [scatter_to_grid(subject, subject["b"], "run_r")[::-1] for subject in subjects]
    )
    expected = stats.ttest_1samp((z_a - z_b).reshape(6, 60), 0, nan_policy="omit")
    np.testing.assert_allclose(
        result.array("t"), expected.statistic[compute_union_mask(subjects)], rtol=2e-3, atol=1e-3
    )
    front_row = result["regions"][0]
    subject_means = np.nanmean((z_a - z_b)[..., 20:], (1, 2))
    assert (front_row["region"], front_row["n"], result["summary"]["unit"]) == (
        "front",
        3,
        "subject",
    )
    assert front_row["p"] == pytest.approx(stats.ttest_1samp(subject_means, 0).pvalue, rel=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_group_matches_voxels_by_position(harness, subjects):
    result = harness.client.run(
        "/group", results=[subject["b"]["id"] for subject in subjects], array="r"
    )
    r = np.vstack([scatter_to_grid(subject, subject["b"], "r") for subject in subjects])[
        :, compute_union_mask(subjects)
    ]
    np.testing.assert_allclose(result.array("mean"), np.nanmean(r, 0), atol=1e-6)
    np.testing.assert_allclose(result.array("se"), stats.sem(r, nan_policy="omit"), atol=1e-6)
    np.testing.assert_array_equal(result.array("n"), np.isfinite(r).sum(0))
    assert result["title"].startswith("Held-out accuracy (r) across 3 subjects, vgg16")


@pytest.mark.long
def test_group_of_windows_averages_region_estimates(harness, subjects, atlas):
    """The voxels have no memory, although every gate gives a window of 1 s."""
    maps = [harness.client.maps(evaluation=subject["a"], atlas=atlas) for subject in subjects]
    group = harness.client.group(results=maps, array="trw", atlas=atlas)
    estimates = [[row["estimate"] for row in m.regions if row["map"] == "trw"] for m in maps]
    assert [row["mean"] for row in group.regions] == pytest.approx(np.mean(estimates, 0), rel=1e-4)
    assert np.nanmedian(group.array("mean")) < 1.2
    assert min(row["p"] for row in group.summary["contrasts"]) > 0.05
    assert np.isnan(group.array("p")).all() and "p" not in group.regions[0]
    maps[0] = harness.client.maps(evaluation=subjects[0]["a"], atlas=atlas, method="weights")
    with pytest.raises(Refused, match="one `method`"):
        harness.client.group(results=maps, array="trw")


@pytest.mark.long
def test_every_figure_renders(harness, subjects, atlas):
    first_subject = subjects[0]
    maps = [
        harness.client.run("/maps", evaluation=subject["a"]["id"], atlas=atlas)
        for subject in subjects
    ]
    model, test_recordings = first_subject["a"]["summary"]["model"], first_subject["recordings"][1:]
    for result in (
        harness.client.run("/evaluate", model=model, recordings=test_recordings, atlas=atlas),
        harness.client.run(
            "/compare", a=[first_subject["a"]["id"]], b=[first_subject["b"]["id"]], atlas=atlas
        ),
        harness.client.run(
            "/group",
            results=[subject_maps["id"] for subject_maps in maps],
            array="trw",
            atlas=atlas,
        ),
        maps[0],
    ):
        assert "regions" in result["figures"]
        pngs = [result.figure(name) for name in result["figures"]]
        assert len(set(pngs)) == len(pngs)
        for png in pngs:
            assert_figure_is_not_blank(png)


def test_invalid_comparison_group_and_map_requests_are_rejected(harness, study, subjects, atlas):
    first_ids, second_ids = (
        {side: subject[side]["id"] for side in "ab"} for subject in subjects[:2]
    )
    model = subjects[0]["b"]["summary"]["model"]
    single_run = subjects[0]["recordings"][1:2]
    single_run_id = harness.client.run("/evaluate", model=model, recordings=single_run)["id"]
    noise = np.random.default_rng(0).normal(size=(100, 40))
    noise_recording = harness.client.upload_recording(
        noise, "simulated", video=study.test_video, tr=1.5
    )
    noise_evaluation_id = harness.client.run(
        "/evaluate", model=study.model["id"], recordings=[noise_recording]
    )["id"]
    for route, body, expected_message in [
        (
            "/compare",
            {"a": [first_ids["a"], second_ids["a"]], "b": [first_ids["b"]]},
            "must pair up",
        ),
        ("/compare", {"a": [first_ids["a"]], "b": [second_ids["b"]]}, "same order of subjects"),
        ("/compare", {"a": [first_ids["a"]], "b": [single_run_id]}, "do not pair up"),
        ("/compare", {"a": [first_ids["a"]], "b": [first_ids["a"]]}, "the same model"),
        ("/compare", {"a": [first_ids["a"]] * 2, "b": [first_ids["b"]] * 2}, "same volumes twice"),
        (
            "/group",
            {"results": [first_ids["a"], first_ids["b"]], "array": "r"},
            "one for each subject",
        ),
        (
            "/group",
            {"results": [first_ids["a"], noise_evaluation_id], "array": "r"},
            "cannot be matched",
        ),
        ("/group", {"results": [first_ids["a"], second_ids["a"]], "array": "trw"}, "no map 'trw'"),
        (
            "/evaluate",
            {"model": study.model["id"], "recordings": [study.test_recording], "atlas": atlas},
            "another space",
        ),
        ("/maps", {"evaluation": noise_evaluation_id}, "no voxel is significant"),
        ("/maps", {"evaluation": first_ids["a"], "horizon": 100}, "lasts only 80 s"),
        ("/maps", {"evaluation": first_ids["a"], "groups": {"g": ["c"]}}, "need an atlas"),
        (
            "/maps",
            {"evaluation": first_ids["a"], "atlas": atlas, "groups": {"g": ["V1"]}},
            "atlas lacks",
        ),
    ]:
        assert expected_message in assert_problem_response(harness.http.post(route, json=body))


def test_glasser_groups_localize_responses_in_cifti_recording(harness, study, public_data):
    """Only the simulated early visual cortex responds."""
    atlas_path = public_data / "brain-files" / "glasser.dlabel.nii"
    image = nib.Nifti2Image.from_filename(atlas_path)
    labels, cortex = (image.header.extensions[0].get_content().get_axis(axis) for axis in (0, 1))
    early_keys = [
        key for key, (name, _) in labels.label[0].items() if name[2:-4] in ("V1", "V2", "V3", "V4")
    ]
    responsive_indices = np.flatnonzero(np.isin(image.get_fdata().ravel(), early_keys))
    brain_axis = cortex + BrainModelAxis.from_mask(np.ones(GRID_SHAPE), "thalamus_left", np.eye(4))
    recordings, rng = [], np.random.default_rng(0)
    for video, quadrant_states in (
        (study.train_video, study.train_quadrant_states),
        (study.test_video, study.test_quadrant_states),
    ):
        signal = study.compute_signal(quadrant_states)
        values = rng.standard_normal((len(signal), len(brain_axis)), np.float32)
        values[:, responsive_indices] += signal[:, responsive_indices % 4]
        path = harness.directory / "run.dtseries.nii"
        nib.save(nib.Cifti2Image(values, (SeriesAxis(0, 1.5, len(values)), brain_axis)), path)
        recordings.append(harness.client.upload_recording(path, "cortex", video=video))
    model = harness.client.run("/models", recordings=recordings[:1], **study.NETWORK_OPTIONS)["id"]
    result = harness.client.run(
        "/evaluate",
        model=model,
        recordings=recordings[1:],
        atlas=harness.client.upload_atlas(atlas_path),
    )
    groups = {row["region"]: row for row in result["regions"] if row["group"]}
    assert len(result["regions"]) == 363
    assert groups["early"]["voxels"] == len(responsive_indices)
    assert (
        groups["early"]["r"]
        > 0.5
        > 0.05
        > max(abs(groups[name]["r"]) for name in ("ventral", "dorsal"))
    )
    for name in ("r", "regions"):
        assert_figure_is_not_blank(result.figure(name))


def test_null_method_selects_the_test_and_its_methods_text(harness, study):
    request = {"model": study.model["id"], "recordings": [study.test_recording]}
    phase, block = (harness.client.evaluate(**request, null_method=m) for m in ("phase", "block"))
    assert harness.client.evaluate(**request).id == phase.id
    np.testing.assert_array_equal(phase.array("r"), block.array("r"))
    assert (phase.summary["block_seconds"], block.summary["block_seconds"]) == (None, 19.5)
    assert np.nanmax(phase.array("p")) < 1e-6 < np.nanmin(block.array("p"))
    for result, expected_text in ((phase, "phase randomization"), (block, "permuting blocks")):
        assert expected_text in harness.http.get(f"/results/{result.id}/report").text
