"""Path templates, subject selection, dry runs and BIDS derivatives. The data are simulated."""

import csv
import json
import re
from importlib.resources import files
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from cinevox import Refused
from cinevox.study.file import read_study
from cinevox.study.output_files import write_result_files
from cinevox.study.running import (
    _build_description,
    _format_subject_suffix,
    _select_reported_results,
)
from cinevox_services.backend import Backend
from cinevox_services.db.models import Job
from cinevox_services.settings import Settings
from tests.support import brains, replicas
from tests.support.command import invoke_command

SECOND_COUNT = 140
STUDY = """
[[runs]]
file = "sub-{subject}/sub-{subject}_task-film_run-{run}_space-T1w_*.nii"
video = "template film {run}"
test = [10]
[atlas]
file = "sub-{subject}/atlas.nii"
[every_model]
hrf_peak = 4
[models."true model"]
network = "uploaded:template signal"
pool = true
[models.null]
network = "uploaded:template noise"
""" + "".join(
    f"""
[stimuli."template film {run}"]
duration = {SECOND_COUNT}
features."template signal" = {{file = "signal{run}.npy", rate = 1}}
features."template noise" = {{file = "noise{run}.npy", rate = 1}}"""
    for run in (2, 10)
)


def get_run_path(subject, run):
    return Path(f"sub-{subject}/sub-{subject}_task-film_run-{run}_space-T1w_bold.nii")


@pytest.fixture
def study_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in (2, 10):
        states, noise = np.random.default_rng(run).integers(0, 2, (2, SECOND_COUNT, 4))
        np.save(f"signal{run}.npy", states)
        np.save(f"noise{run}.npy", noise)
        for index, subject in enumerate(("01", "02")):
            (path := get_run_path(subject, run)).parent.mkdir(exist_ok=True)
            times = np.arange(0.0, SECOND_COUNT, 2)
            responses = replicas.simulate_responses(states, times, run + index)
            brains.write_nifti_series(path, responses, replicas.BRAIN_MASK, 2)
            brains.write_nifti_volume(
                path.with_name("atlas.nii"), 1 + np.indices((3, 4, 5))[0] // 2
            )
    Path("study.toml").write_text(STUDY)
    return tmp_path


def read_runs(directory, block, filenames, subject_patterns=None):
    for filename in filenames:
        (directory / filename).parent.mkdir(exist_ok=True, parents=True)
        (directory / filename).touch()
    (directory / "study.toml").write_text(f"[[runs]]\n{block}")
    return read_study(directory / "study.toml").read_dataset(subject_patterns).runs


def test_one_block_gives_ten_subjects_whose_runs_are_paired_by_label(tmp_path):
    subjects, runs = range(1, 11), range(1, 13)
    filenames = [f"s{s}/run-{r:0{1 + s % 2}}_bold.npy" for s in subjects for r in runs]
    filenames += [f"movie{run}_final.mp4" for run in runs] + ["s1/._run-1_bold.npy"]
    block = 'file = "s{subject}/run-{run}_*.npy"\nvideo = "movie{run:d}*.mp4"\ntest = [2, 10]'
    directory = tmp_path / "[a]*"
    actual = [
        (run.subject, run.file.name, run.events[0].video.name, run.is_test)
        for run in read_runs(directory, block, filenames)
    ]
    assert actual == [
        (str(s), f"run-{r:0{1 + s % 2}}_bold.npy", f"movie{r}_final.mp4", r in (2, 10))
        for s in subjects
        for r in runs
    ]
    (directory / "s3/run-04_bold.npy").unlink()
    assert {run.subject for run in read_runs(directory, block, [], ["1*", "2"])} == {"1", "2", "10"}
    with pytest.raises(Refused, match=r"There is no file .*s3/run-0?4_\*\.npy"):
        read_runs(directory, block, [])


def test_tables_give_values_by_run(tmp_path):
    block = """subject = ["a_b", 7]\nrun = [10, 2]\nfile = "{subject}-{run:02d}.npy"
        video = {2 = "two.mp4", 10 = "ten.mp4"}\nstop = {10 = 100, 02 = 20}"""
    filenames = ["a_b-02.npy", "a_b-10.npy", "7-02.npy", "7-10.npy", "two.mp4", "ten.mp4"]
    runs = read_runs(tmp_path, block, filenames)
    assert [(run.file.name, run.events[0].video.name, run.stop) for run in runs[:2]] == [
        ("a_b-10.npy", "ten.mp4", 100),
        ("a_b-02.npy", "two.mp4", 20),
    ]
    assert [run.subject for run in runs] == ["a_b", "a_b", "7", "7"]


@pytest.mark.parametrize(
    ("block", "filenames", "expected_message"),
    [
        ("video = 'm{run}*.mp4'", "a_1.npy m10.mp4", r"There is no file .*m1\*\.mp4"),
        ("video = 'm{run}*.mp4'", "a_1.npy m1a.mp4 m1b.mp4", "matches m1a.mp4, m1b.mp4"),
        ("video = 'm.mp4'", "a_1.npy a_01.npy", "a_01.npy and a_1.npy are ambiguous"),
        ("video = 'm.mp4'", "a_1.npy a_2.npy b_1.npy m.mp4", r"There is no file .*b_2\.npy\.$"),
        ("video = 'm.mp4'", "m.mp4", r"runs.1: No file matches .*\{subject\}_\{run\}.npy"),
        ("video = ['a.mp4', 'b.mp4']", "a_1.npy a_2.npy", "`video` is a list"),
        ("video = {1 = 'a.mp4'}", "a_1.npy a_2.npy", "`video` has no entry for run 2"),
        ("video = 'm.mp4'\ntest = [3]", "a_1.npy a_2.npy", "`test` lists run 3"),
        ("video = 'm.mp4'\ntr = 0", "a_1.npy a_2.npy", r"toml: runs\.1\.tr: [^;]*$"),
        (
            "video = 'm.mp4'\n[[runs]]\nsubject = 'a'\nfile = 'a_2.npy'\ntest = true",
            "a_1.npy a_2.npy",
            "a_2.npy is selected twice, by runs.1 and by runs.2",
        ),
        (
            "video = 'm.mp4'\n[[runs]]\nsubject = ['b', 'c']\nfile = 'x.npy'",
            "a_1.npy",
            r"runs.2: There are 2 values of `subject`, but `file` lacks \{subject\}",
        ),
        ("[[runs]]\nfile = '{subject}-{run}.nii'", "a_1.npy a-b-1.nii", "a-b-1.nii is ambiguous"),
    ],
)
def test_missing_or_ambiguous_file_is_named(tmp_path, block, filenames, expected_message):
    with pytest.raises(Refused, match=expected_message):
        read_runs(tmp_path, f"file = '{{subject}}_{{run}}.npy'\n{block}", filenames.split())


def test_dry_run_reads_every_file_and_writes_nothing(study_directory):
    original_paths = set(study_directory.rglob("*"))
    output = invoke_command("run", "study.toml", "--dry-run", "--bids").stdout
    assert re.search(r"02 +\S+_run-10_\S+ +template film 10 at 0 s +test", output)
    assert "No errors (subjects 2, runs 4, models 2)" in output
    get_run_path("01", 2).write_bytes(get_run_path("01", 2).read_bytes()[:2000])
    brains.write_nifti_series(get_run_path("01", 10), np.eye(20, 40), replicas.BRAIN_MASK, 2)
    brains.write_nifti_volume(Path("sub-02/atlas.nii"), np.ones((2, 2, 2)))
    np.save("noise2.npy", np.eye(50, 4))
    Path("study.toml").write_text(STUDY.replace("uploaded:template noise", "vgg61"))
    errors = invoke_command("run", "study.toml", "--dry-run", exit_code=3).stderr.splitlines()
    assert [error.partition(": ")[0] for error in errors] == [
        "models.null",
        "noise2.npy",
        *(str(get_run_path("01", run)) for run in (2, 10)),
        "Subject 02",
    ]
    assert set(study_directory.rglob("*")) == original_paths


def test_dry_run_accepts_a_bids_data_set_and_rejects_a_test_video_that_is_trained_on(tmp_path):
    replicas.write_bids_dataset(tmp_path / "bids")
    text = "[data]\nlayout = 'bids'\nfolder = 'bids'\nspace = 'MNI'\ntest = ['2.*']\n"
    (path := tmp_path / "study.toml").write_text(text)
    manifest = json.loads(invoke_command("run", path, "--dry-run", "--subject=02", "--json").stdout)
    assert [run["subject"] for run in manifest["runs"]] == ["sub-02", "sub-02"]
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(2, 120, 5))[0])
    np.save(tmp_path / "b.npy", np.random.default_rng(1).normal(size=(120, 5)))
    path.write_text(
        "[[runs]]\nsubject = 's'\nrun = ['a', 'b']\nfile = '{run}.npy'\ntr = 1\ntest = ['b']\n"
        "video = 'bids/stimuli/films/1.mp4'"
    )
    assert "train" in invoke_command("run", path, "--dry-run", exit_code=3).stderr


def assert_valid_bids_names(root):
    """Check each name against the entities, their order and their formats in the BIDS schema."""
    schema = json.loads((files("ancpbids") / "schema/versions/schema_v1.11.0.json").read_text())
    entities = [schema["objects"]["entities"][name] for name in schema["rules"]["entities"]]
    formats = {name: entry["pattern"] for name, entry in schema["objects"]["formats"].items()}
    prefix = "".join(f"({e['name']}-{formats[e['format']]}_)?" for e in entities)
    paths = [path for path in root.glob("*/**/*") if path.is_file()]
    for path in paths:
        assert re.fullmatch(rf"{prefix}(statmap\.(nii\.gz|json)|regions\.(tsv|json))", path.name)
        subject = path.name.partition("_")[0]
        expected_directory = f"{subject}/func" if subject.startswith("sub-") else "group"
        assert path.parent == root / expected_directory
        sidecar = json.loads(path.with_name(f"{path.name.partition('.')[0]}.json").read_text())
        assert sidecar["Description"]
    description = json.loads((root / "dataset_description.json").read_text())
    required_keys = {"Name", "BIDSVersion", "GeneratedBy"}
    assert description.keys() >= required_keys and description["DatasetType"] == "derivative"
    return paths


@pytest.mark.long
def test_study_runs_on_an_embedded_server_and_a_subset_reproduces_it(harness, study_directory):
    process = invoke_command("run", "study.toml", "--bids")
    output_directory = study_directory / "study-results"
    directory_names = sorted(path.name for path in output_directory.iterdir() if path.is_dir())
    assert directory_names == ["derivatives", "maps", "server"]
    results = json.loads((output_directory / "results.json").read_text())["results"]
    # A second run finds these jobs by their keys.
    backend = Backend(Settings(data=output_directory / "server"))
    with backend.database.begin_read() as session:
        stored_ids = {job.result for job in session.query(Job) if job.key}
    backend.close()
    assert stored_ids >= {result["id"] for result in results.values()}

    assert results["true model/02/model"]["title"] == "true model, 02"
    assert results["true model/02/evaluation"]["title"] == "Accuracy in 02, true model"
    assert "“true model” predicts better than “null”" in process.stdout
    notes = [(name, note) for name, result in results.items() for note in result["notes"]]
    assert notes
    for name, note in notes:
        line = next(line for line in process.stderr.splitlines() if line.endswith(note))
        assert name.replace("/", " / ") in line

    root = output_directory / "derivatives/cinevox"
    paths = assert_valid_bids_names(root)
    stem = root / "sub-02/func/sub-02_task-film"
    r_path = Path(f"{stem}_space-T1w_desc-trueModelEvaluationR_statmap.nii.gz")
    expected_r = nib.load(r_path).get_fdata()
    assert expected_r[replicas.BRAIN_MASK].min() > 0.8
    with Path(f"{stem}_desc-trueModelEvaluation_regions.tsv").open() as file:
        actual_r = [float(row["r"]) for row in csv.DictReader(file, delimiter="\t")]
    regions = results["true model/02/evaluation"]["regions"]
    assert actual_r == pytest.approx([row["r"] for row in regions])

    r_path.unlink()
    arguments = "run", "study.toml", "--subject", "02", "--json"
    subset = json.loads(invoke_command(*arguments, server=harness.server).stdout)["results"]
    assert {name.split("/")[1] for name in subset} == {"02"}
    assert subset["true model/02/model"]["summary"]["pooled_subjects"] == ["01"]
    np.testing.assert_allclose(nib.load(r_path).get_fdata(), expected_r, atol=1e-4)
    assert set(assert_valid_bids_names(root)) > set(paths)
    assert {"report.html", "report_02.html"} <= {path.name for path in output_directory.iterdir()}


def test_different_subject_selections_never_share_output_files():
    selections = (
        ["01", "02"],
        ["a b"],
        ["a-b"],
        list("abce"),
        list("abde"),
        ["x" * 51],
        ["x" * 52],
    )
    suffixes = [_format_subject_suffix(subjects) for subjects in selections]
    assert suffixes[0] == "_01_02" and len(set(suffixes)) == len(selections)


def test_dry_run_rejects_a_test_video_of_the_pool_and_invalid_experiments(study_directory):
    runs = """[[runs]]
subject = "{subject}"
file = "sub-{{subject}}/*_run-{{run}}_space-T1w_*.nii"
video = "template film {{run}}"
test = [{test}]
"""
    text = "".join(runs.format(subject=s, test=run) for s, run in (("01", 2), ("02", 10)))
    text += STUDY[STUDY.index("[atlas]") :]
    Path("study.toml").write_text(text.replace("pool = true", ""))
    invoke_command("run", "study.toml", "--dry-run")
    Image.new("RGB", (32, 32)).save("a.png")
    Path("b.png").write_bytes(Path("a.png").read_bytes()[:50])
    text += "\n[experiments.damaged]\nstimuli = ['a.png', 'b.png']"
    text += "\n[experiments.misspelt]\nsets = {x = 'a.png'}\ncontrasts = [{a = 'x', b = 'y'}]"
    Path("study.toml").write_text(text)
    errors = invoke_command("run", "study.toml", "--dry-run", exit_code=3).stderr.splitlines()
    expected = ["Subject 01", "Subject 02", "experiments.damaged", "experiments.misspelt"]
    assert [error.partition(": ")[0] for error in errors] == expected
    assert "train" in errors[0] and "b.png" in errors[2] and "['y']" in errors[3]


def test_report_counts_the_notes_and_results_that_exceed_its_limits():
    notes = [f"Note {index} {'x' * 190}." for index in range(30)]
    results = {(str(i),): {"subject": f"s{i}" if i else None} for i in range(1200)}
    assert _select_reported_results(results, notes) == [{"subject": None}]
    description = _build_description("Text.", notes, "results.json")
    assert len(description) <= 2000 and "only 1 of the study's 1,200 results" in description
    omitted_count = 30 - description.count("Note")
    assert description.endswith(f"x. {omitted_count} more notes are in results.json.")


def test_joint_maps_are_written_and_survive_a_second_name_of_their_directory(harness, tmp_path):
    """A link stands for a file system that ignores case."""
    client, rng = harness.client, np.random.default_rng(0)
    stimulus, values = client.create_stimulus("joint output", 120), rng.normal(size=(2, 120, 3))
    for label, rows in zip("ab", values, strict=True):
        client.upload_features(rows, stimulus, f"output {label}", 1)
    run = client.upload_recording(values[0] + rng.normal(size=(120, 3)), "s", video=stimulus, tr=1)
    features = {label: f"uploaded:output {label}" for label in "ab"}
    result = client.cross_validate(recordings=[run], features=features, hemodynamics="none")
    assert result["arrays"]["r2_split"]["rows"] == ["a", "b"]
    write_result_files({("cnn",): result}, tmp_path, [], False, None)
    if not (directory := tmp_path / "maps/CNN").exists():
        directory.symlink_to("cnn")
    write_result_files({("CNN",): result}, tmp_path, [], False, None)
    np.testing.assert_array_equal(np.load(directory / "r2_split.npy"), result.array("r2_split"))
