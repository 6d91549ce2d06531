"""The importers, on replicas of each layout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import h5py
import numpy as np
import pytest

from cinevox import Refused
from cinevox.datasets.layouts import read_dataset
from cinevox.datasets.transfer import upload_dataset
from cinevox.study.analysis import StudyRunner, resolve_network_names
from cinevox.study.file import read_study
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from tests.support import brains, replicas
from tests.support.harness import EXAMPLES_DIRECTORY
from tests.support.simulation import compute_column_correlations
from tests.support.videos import write_quadrant_video


@pytest.fixture
def upload_routes(embedded_server):
    """The routes of the client's POST requests, other than lookups."""
    routes, hooks = [], embedded_server.client.connection._http.event_hooks["request"]

    def record_route(request):
        if request.method == "POST" and not request.url.path.endswith("/lookup"):
            routes.append(request.url.path)

    hooks.append(record_route)
    yield routes
    hooks.remove(record_route)


@pytest.fixture(scope="module")
def bids_root(tmp_path_factory):
    return replicas.write_bids_dataset(tmp_path_factory.mktemp("bids"))


@pytest.fixture(scope="module")
def purdue_root(tmp_path_factory):
    return replicas.write_purdue_dataset(tmp_path_factory.mktemp("purdue"))


@pytest.fixture(scope="module")
def vim2_replica(tmp_path_factory):
    """The root directory, and the arrays in its files."""
    root = tmp_path_factory.mktemp("vim-2")
    return root, replicas.write_vim2_dataset(root)


def run_study_text(client, directory, text):
    (directory / "study.toml").write_text(text)
    runner = StudyRunner(read_study(directory / "study.toml"))
    runner.run_analyses(client)
    return runner


@pytest.mark.parametrize("space", ["MNI", "fsLR", "fsaverage5"])
def test_bids_import_recovers_the_planted_timing(embedded_server, bids_root, space):
    client = embedded_server.client
    with pytest.raises(Refused, match="MNI, fsLR_den-91k, fsaverage5"):
        read_dataset("bids", bids_root)
    dataset = read_dataset("bids", bids_root / "derivatives" / "fmriprep", space=space)
    events = [(run.subject, run.events[0].video.name, run.events[0].onset) for run in dataset.runs]
    assert events == [
        ("sub-01", "1.mp4", 6),
        ("sub-01", "2.mp4", 4),
        ("sub-02", "1.mp4", 6),
        ("sub-02", "2.mp4", 8),
    ]
    assert sum("task-rest" in note for note in dataset.notes) == 2
    train_id, test_id = list(upload_dataset(client, dataset).recordings.values())[2:]
    model = client.fit(recordings=[train_id], network="vgg16", frame_size=32)
    expected = {"voxels": 40, "hrf_peak": 4, "runs_with_confounds": 1}
    assert {key: model.summary[key] for key in expected} == expected
    assert client.evaluate(model=model, recordings=[test_id]).summary["median_r"] > 0.85


def test_resumed_import_uploads_only_missing_files(
    embedded_server, purdue_root, tmp_path, upload_routes
):
    client, root = embedded_server.client, shutil.copytree(purdue_root, tmp_path / "purdue")
    dataset = read_dataset("purdue", root, space="mni")
    assert [run.events[0].onset for run in dataset.runs] == [-2, 0] * 4
    path, content = dataset.runs[3].file, dataset.runs[3].file.read_bytes()
    path.write_bytes(content[:-50])
    message = rf"1 of 8 recordings were rejected.\n.*{path.name}: .*truncated"
    with pytest.raises(Refused, match=message):
        upload_dataset(client, dataset)
    path.write_bytes(content)
    upload_routes.clear()
    ids = upload_dataset(client, dataset)
    assert upload_dataset(client, dataset) == ids
    assert upload_routes == ["/recordings"]
    assert {client.get(f"/recordings/{id}")["tr"] for id in ids.recordings.values()} == {2}


def test_purdue_onsets_recover_the_planted_hrf_peak(embedded_server, purdue_root):
    dataset = read_dataset("purdue", purdue_root, subject="1")
    dataset.runs = [run for run in dataset.runs if not run.is_test]
    assert [(run.events[0].onset, run.fields["skip"]) for run in dataset.runs] == [(-2, 1), (0, 2)]
    recording_ids = list(upload_dataset(embedded_server.client, dataset).recordings.values())
    model = embedded_server.client.fit(recordings=recording_ids, network="vgg16", frame_size=32)
    assert model.summary["hrf_peak"] == 4
    assert model.summary["median_cv_r"] > 0.85


def test_purdue_excludes_the_mistimed_run(tmp_path):
    for subject in (2, 3):
        for repeat in (8, 9):
            path = tmp_path / f"subject{subject}/fmri/test2/cifti/test2_{repeat}_Atlas.dtseries.nii"
            path.parent.mkdir(parents=True, exist_ok=True)
            brains.write_cifti(path, np.zeros((246, 4), "f4"), brains.build_cortex_axis(4), 1)
    (tmp_path / "stimuli").mkdir()
    (tmp_path / "stimuli/test2.mp4").touch()
    dataset = read_dataset("purdue", tmp_path)
    assert [(run.subject, run.file.name[:7]) for run in dataset.runs] == [
        ("subject2", "test2_8"),
        ("subject2", "test2_9"),
        ("subject3", "test2_8"),
    ]
    assert "subject3's test2_9 is excluded" in dataset.notes[0]
    path.with_name("test2_8_Atlas.dtseries.nii").write_bytes(b"not an image")
    with pytest.raises(Refused, match=r"Cannot read .*test2_8"):
        read_dataset("purdue", tmp_path)


def test_importers_work_without_the_server_dependencies(tmp_path):
    program = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["av", "h5py", "scipy", "pandas", "matplotlib", "torch"]))
import cinevox.datasets.actions, cinevox.datasets.bids, cinevox.datasets.purdue, cinevox.study.file
from cinevox.datasets.layouts import read_dataset
read_dataset("vim2", Path())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Refused: The vim2 importer requires the 'av' package" in process.stderr


def test_vim2_is_split_into_lossless_runs(embedded_server, vim2_replica, tmp_path, upload_routes):
    root, arrays = vim2_replica
    dataset = read_dataset("vim2", root)
    assert [sum(run.is_test == is_test for run in dataset.runs) for is_test in (False, True)] == [
        24,
        36,
    ]
    dataset.runs = dataset.runs[-3:]
    ids, run = upload_dataset(embedded_server.client, dataset), dataset.runs[-1]
    (tmp_path / "a.mkv").write_bytes(
        embedded_server.http.get(f"/videos/{ids.videos[run.events[0].video]}/content").content
    )
    with av.open(str(tmp_path / "a.mkv")) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(frames, arrays["sv"][-300:].transpose(0, 3, 2, 1))
    run.file.write(tmp_path / "run.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "run.npy"), arrays["rva"][:, 1, -20:].T)
    dataset.atlases["subject1"].file.write(tmp_path / "atlas.npy")
    assert np.load(tmp_path / "atlas.npy").tolist() == [1] * 8 + [0] * 2 + [2] * 10 + [0] * 4
    upload_routes.clear()
    upload_dataset(embedded_server.client, dataset)
    assert set(upload_routes) == {"/atlases"}


def test_ucf101_split_lists_define_clips_and_labels(public_data, tmp_path):
    shutil.copytree(public_data / "ucf101-lists", tmp_path / "ucfTrainTestlist")
    (tmp_path / "UCF-101").mkdir()
    with pytest.raises(Refused, match=r"no file .*UCF-101/ApplyEyeMakeup/.*, and 13315 more"):
        read_dataset("actions", tmp_path)
    clips = read_dataset("actions", public_data / "actions").clips
    assert [sum(clip.split == split for clip in clips) for split in ("train", "validation")] == [
        63,
        30,
    ]
    assert all(clip.label == clip.video.parent.name for clip in clips)


def test_class_directories_are_split_and_conflicting_list_is_rejected(tmp_path):
    for path in (
        tmp_path / label / f"{index} a.AVI" for label in ("run", "sit") for index in range(4)
    ):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / "run" / "._0 a.AVI").touch()
    assert [clip.split for clip in read_dataset("actions", tmp_path).clips] == [
        *["train"] * 3,
        "validation",
    ] * 2
    (tmp_path / "classInd.txt").write_text("1 run\n2 sit\n")
    (tmp_path / "trainlist01.txt").write_text("\ufeffrun\\0 a.AVI 1\r\n\r\nsit/0 a.AVI\t1\r\n")
    with pytest.raises(Refused, match=r"Line 3 .* which is 'run' in classInd.txt"):
        read_dataset("actions", tmp_path)


# test_hcp.py runs the HCP example.
@pytest.mark.parametrize(
    "example", sorted({p.name for p in EXAMPLES_DIRECTORY.glob("*.toml")} - {"hcp-movies.toml"})
)
def test_example_study_resolves_its_input_files(tmp_path, purdue_root, vim2_replica, example):
    (tmp_path / "purdue").symlink_to(purdue_root)
    (tmp_path / "vim-2").symlink_to(vim2_replica[0])
    for name in [
        "c3d-sports1m.pth",
        "glasser.dlabel.nii",
        *(
            f"retinotopy/{split}{suffix}"
            for split in ("train", "test")
            for suffix in (".npy", ".mp4")
        ),
        *(f"{root}/walk/{index}.avi" for root in ("UCF101", "actions") for index in range(2)),
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    study = read_study(Path(shutil.copy(EXAMPLES_DIRECTORY / example, tmp_path)))
    StudyRunner(study)
    assert {run.is_test for run in study.read_dataset().runs} == {False, True}


@pytest.mark.long
def test_guclu_study_recovers_the_planted_responses(embedded_server, vim2_replica, tmp_path):
    """VGG16 at 32 pixels replaces the C3D checkpoint."""
    (tmp_path / "vim-2").symlink_to(vim2_replica[0])
    text = re.sub(
        r"(?s)\[networks.*?(?=\[align)", "", (EXAMPLES_DIRECTORY / "guclu-2017.toml").read_text()
    )
    text = text.replace('"c3d"', '"vgg16"\nframe_size = 32')
    text += "[models.late]\nnetwork = 'vgg16'\nframe_size = 32\nhrf_peak = 8\ndetrend = false"
    runner = run_study_text(embedded_server.client, tmp_path, text)
    results, signal_voxels = runner.results, replicas.VIM2_SIGNAL_VOXELS
    alignment = results["alignment",].summary
    assert alignment["subjects"] == ["subject1", "subject2"]
    # A voxel responds to independent quadrants in the two subjects, until they are aligned.
    assert abs(alignment["isc_before"]) < 0.15 and alignment["isc_after"] > 0.45
    assert results["layers", "model"].summary["hrf_peak"] == 4
    r_maps = []
    for number, subject in enumerate(alignment["subjects"], 1):
        with h5py.File(vim2_replica[0] / f"VoxelResponses_{subject}.mat") as file:
            responses = file["rva"][signal_voxels].mean(1)
        signal = vim2_replica[1]["signal"][(np.array(signal_voxels) + number) % 4]
        scored_mask = np.arange(signal.shape[1]) % 20 >= 6
        oracle_r = compute_column_correlations(signal.T[scored_mask], responses.T[scored_mask])
        evaluation = results["layers", subject, "evaluation"]
        r_maps.append(r := evaluation.array("r"))
        # The oracle predicts the planted signal itself, so a fitted model can only approach it.
        relative_r = r[signal_voxels] / oracle_r
        assert relative_r.mean() > 0.88 and 0.75 < relative_r.min() <= relative_r.max() < 1.03
        assert np.isnan(r[[0, 8, 9, 21, 22, 23]]).all()
        assert np.isnan(r[20]) if number == 1 else abs(r[20]) < 0.3
        region_sizes = {row["region"]: row["voxels"] for row in evaluation.regions}
        assert region_sizes == {"v1lh": 7, "v2rh": 9 + number}
        decoding = results["layers", subject, "decoding"].summary
        assert decoding["candidates"] == 9 * 14
        assert decoding["accuracy"] > 15 * decoding["chance"] and decoding["median_rank"] <= 5
        comparison = results["late against layers", subject, "comparison"]
        assert (comparison.array("delta_z")[signal_voxels] < 0).all()
        assert [row["region"] for row in comparison.regions] == ["v1lh", "v2rh"]
    # The arrays have equal widths, so they match by voxel. The atlases differ, so neither applies.
    group = results["layers", "group", "r"]
    expected_mean = np.mean(r_maps, 0)[signal_voxels]
    np.testing.assert_allclose(group.array("mean")[signal_voxels], expected_mean, atol=1e-6)
    assert group.regions == results["late against layers", "comparison"].regions == []
    assert sum("atlases differ" in note for note in runner.notes) == 1


def write_array_runs(directory, voxel_counts):
    """Write a training and a test run per subject, and return their [[runs]] sections."""
    text = ""
    for run, is_test in enumerate(("false", "true")):
        _, quadrant_states = write_quadrant_video(directory / f"{run}.mp4", 120, 71 + run)
        for subject, voxel_count in enumerate(voxel_counts):
            seed = 2 * subject + run
            values = replicas.simulate_responses(quadrant_states, np.arange(120), seed, voxel_count)
            np.save(directory / f"{seed}.npy", values)
            text += f"[[runs]]\nsubject = 's{subject}'\nfile = '{seed}.npy'\ntr = 1\n"
            text += f"video = '{run}.mp4'\ntest = {is_test}\n"
    return text


@pytest.mark.long
def test_study_fits_a_model_on_several_feature_spaces(embedded_server, tmp_path):
    gates = {name: np.zeros(shape) for name, shape in GATE_SHAPES.items()}
    (tmp_path / "gates.safetensors").write_bytes(write_gates(gates))
    text = """
        [networks.gates]
        weights = "gates.safetensors"
        [models.both.features]
        cnn = {network = "vgg16", frame_size = 32}
        memory = {network = "gates", frame_size = 32, layers = ["block2"]}
    """
    client = embedded_server.client
    results = run_study_text(client, tmp_path, text + write_array_runs(tmp_path, [8])).results
    spaces = results["both", "s0", "model"]["provenance"]["parameters"]["features"]
    assert {label: space["network"] for label, space in spaces.items()} == {
        "cnn": "vgg16",
        "memory": client.upload_network(tmp_path / "gates.safetensors"),
    }
    assert results["both", "s0", "evaluation"].summary["median_r"] > 0.85


def test_study_network_names_are_resolved_in_features():
    network_ids = {"gates": "network_1"}
    features = {"a": "gates", "b": {"network": "gates", "layers": ["block3"]}, "gates": "vgg16"}
    assert resolve_network_names({"features": features, "detrend": False}, network_ids) == {
        "features": {
            "a": {"network": "network_1"},
            "b": {"network": "network_1", "layers": ["block3"]},
            "gates": {"network": "vgg16"},
        },
        "detrend": False,
    }
    assert features["a"] == features["b"]["network"] == "gates"


@pytest.mark.parametrize("voxel_counts", [(8, 8), (8, 12)])
def test_study_matches_bare_arrays_only_of_equal_width(embedded_server, tmp_path, voxel_counts):
    text = "[every_model]\nnetwork = 'vgg16'\nframe_size = 32\n[models.fitted]\n"
    text += "[models.canonical]\nhemodynamics = 'canonical'\n[maps]\nhorizon = 5\n"
    text += write_array_runs(tmp_path, voxel_counts)
    results = run_study_text(embedded_server.client, tmp_path, text).results
    # /maps rejects `horizon` for a network without gates, so the study must omit it.
    assert ("fitted", "s0", "maps") in results
    comparison_subjects = [name[1:-1] for name in results if name[-1] == "comparison"]
    if voxel_counts[0] != voxel_counts[1]:
        assert comparison_subjects == [("s0",), ("s1",)]
        assert not [name for name in results if "group" in name]
        return
    assert comparison_subjects == [()]
    r = np.array([results["fitted", subject, "evaluation"].array("r") for subject in ("s0", "s1")])
    group = results["fitted", "group", "r"]
    np.testing.assert_allclose(group.array("mean"), r.mean(0), atol=1e-6)
    assert any("geometry" in note for note in group.notes)
    # The planted HRF peaks at 4 s, and the canonical one at 5 s.
    comparison = results["canonical against fitted", "comparison"]
    assert (comparison.array("delta_z") < 0).all()
    assert any("geometry" in note for note in comparison.notes)
