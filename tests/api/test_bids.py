"""The BIDS importer, on the layouts of CNeuroMod, BOLD Moments and bids-examples."""

import json

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

from cinevox import Refused
from cinevox.cli.studies import app
from cinevox.datasets.layouts import read_dataset
from cinevox.study.file import read_study
from tests.support import brains

EVENTS = "onset\tduration\tstim_file\n4\t60\tfilms/a.mp4\n"
RAW_FILES = {"events.tsv": EVENTS, "stimuli/films/a.mp4": ""}
BOLD = "space-MNI_desc-preproc_bold.nii.gz"
MASK = "space-MNI_desc-brain_mask.nii.gz"
CONFOUNDS = "desc-confounds_timeseries.tsv"
LEFT, RIGHT = (f"space-fsaverage5_hemi-{side}_bold.func.gii" for side in "LR")


def write_files(root, files):
    """`files` maps relative paths to text, or to a dictionary for JSON."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))


def write_scan(root, scan, *suffixes):
    """Create empty files for `scan`, such as `sub-01_task-a`, and return their paths."""
    levels = [pair for pair in scan.split("_") if pair.startswith(("sub-", "ses-"))]
    names = ["/".join([*levels, "func", f"{scan}_{suffix}"]) for suffix in suffixes]
    write_files(root, dict.fromkeys(names, ""))
    return [root / name for name in names]


def replace_with_link(path):
    path.unlink()
    path.symlink_to("../../.git/annex/objects/Xq/7f/MD5E-s1--0.nii.gz")


def replace_with_pointer(path):
    path.write_text("/annex/objects/MD5E-s1--0.nii.gz\n")


def list_run_names(root, **options):
    return [run.file.name for run in read_dataset("bids", root, **options).runs]


@pytest.fixture
def root(tmp_path):
    write_files(tmp_path, RAW_FILES)
    return tmp_path


@pytest.mark.parametrize(
    ("other_suffix", "selected_suffix", "space"),
    [
        (f"rec-mag_{BOLD}", f"rec-nordic_{BOLD}", "MNI_rec-nordic"),
        (f"rec-nordic_{BOLD}", BOLD, "MNI"),
        ("space-MNI_cohort-1_bold.nii", "space-MNI_cohort-2_bold.nii", "MNI_cohort-2"),
        ("space-MNI_res-1_bold.nii", "space-MNI_res-1.5_bold.nii", "MNI_res-1.5"),
        (BOLD, "space-MNI_desc-preproc-smooth_bold.nii.gz", "MNI_desc-preproc-smooth"),
        ("space-MNI_variant-a_bold.nii", "space-MNI_variant-b_bold.nii", "MNI_variant-b"),
        ("space-MNI_bold.nii.gz", "space-MNI_bold.nii", "MNI_ext-nii"),
        ("echo-1_bold.nii", "echo-02_bold.nii", "native_echo-2"),
    ],
)
def test_multiple_versions_of_a_scan_require_space(root, other_suffix, selected_suffix, space):
    write_scan(root, "sub-01_task-a", other_suffix, selected_suffix)
    with pytest.raises(Refused, match="Choose one version") as error:
        read_dataset("bids", root)
    assert space in str(error.value).removesuffix(".").partition("`space`: ")[2].split(", ")
    assert list_run_names(root, space=space) == [f"sub-01_task-a_{selected_suffix}"]


def test_different_scans_are_all_imported(root):
    scans = ["sub-01_task-a_acq-x", "sub-01_task-a_acq-y", "sub-02_task-a_rec-norm"]
    for scan in scans:
        write_scan(root, scan, BOLD)
    write_scan(root, "sub-03_task-a", "space-T1w_bold.nii", "copy_bold.nii")
    assert list_run_names(root, space="MNI") == [f"{scan}_{BOLD}" for scan in scans]
    notes = read_dataset("bids", root, space="MNI").notes
    assert "copy_bold.nii is excluded: it is not a BIDS name" in notes[0]
    assert "sub-03_task-a_space-T1w_bold.nii is excluded" in notes[1]


@pytest.mark.parametrize(
    ("bold", "mask"),
    [
        ("echo-2_desc-preproc_bold.nii.gz", "desc-brain_mask.nii.gz"),
        (f"echo-2_{BOLD}", MASK),
        (BOLD, f"echo-1_{MASK}"),
        (BOLD, "space-MNI_label-brain_mask.nii"),
        ("space-MNI_bold.nii", MASK),
    ],
)
def test_common_mask_intersects_masks_on_the_run_grid(root, bold, mask):
    masks = np.random.default_rng(0).random((2, 3, 4, 5)) > 0.3
    for index, values in enumerate(masks):
        other_grids = ("space-T1w_desc-brain_mask.nii", "space-MNI_res-1_desc-brain_mask.nii")
        paths = write_scan(root, f"sub-01_task-a_run-{index}", mask, bold, *other_grids)
        brains.write_nifti_volume(paths[0], values)
    for run in read_dataset("bids", root).runs:
        run.fields["mask"].write(root / "common.nii")
        assert np.array_equal(nib.load(root / "common.nii").get_fdata(), masks.all(0))


@pytest.mark.parametrize("remove_content", [replace_with_link, replace_with_pointer])
@pytest.mark.parametrize(
    ("space", "suffix"),
    [*(("MNI", suffix) for suffix in (BOLD, MASK, CONFOUNDS, "events.tsv")), ("fsaverage5", RIGHT)],
)
def test_partial_datalad_get_imports_the_complete_runs(root, space, suffix, remove_content):
    suffixes = (BOLD, MASK, CONFOUNDS, LEFT, RIGHT, "events.tsv")
    scans = [write_scan(root, f"sub-01_task-a_run-{index}", *suffixes) for index in (1, 2)]
    for paths in scans:
        paths[-1].write_text(EVENTS)
    missing_paths = [paths[suffixes.index(suffix)] for paths in scans]
    remove_content(missing_paths[0])
    dataset = read_dataset("bids", root, space=space, tr=2)
    assert ["run-2" in run.file.name for run in dataset.runs] == [True]
    assert f"datalad get {missing_paths[0]}" in dataset.notes[0]
    remove_content(missing_paths[1])
    with pytest.raises(Refused, match=f"(?s)No run has all its files.*{missing_paths[1].name}"):
        read_dataset("bids", root, space=space, tr=2)


def test_runs_of_unfetched_videos_produce_one_note(root):
    write_files(root, {"task-b_events.tsv": EVENTS.replace("a.mp4", "b.mp4")})
    write_files(root, {"stimuli/films/b.mp4": "/annex/objects/MD5E-s1--0.mp4"})
    for scan in ["sub-01_task-a", *(f"sub-01_task-b_run-{index}" for index in range(9))]:
        write_scan(root, scan, BOLD, MASK, CONFOUNDS)
    dataset = read_dataset("bids", root)
    assert len(dataset.runs) == len(dataset.notes) == 1
    assert dataset.notes[0].endswith("b.mp4`. The same applies to 8 more files.")


@pytest.mark.parametrize(
    ("pipeline", "raw", "argument"),
    [
        ("friends.fmriprep", "friends.fmriprep/sourcedata/friends", "friends.fmriprep"),
        ("derivatives/versionB/fmriprep", "", ""),
        ("derivatives/versionB/fmriprep", "", "derivatives/versionB"),
        ("derivatives/versionB/fmriprep", "", "derivatives/versionB/fmriprep/sub-01/.."),
        ("derivatives/fmriprep", "rawdata", ""),
        ("derivatives/fmriprep", "sourcedata/study", "derivatives/fmriprep"),
        ("outputs/fmriprep", "linked", "outputs/fmriprep"),
    ],
)
def test_pipeline_and_raw_roots_are_located(tmp_path, pipeline, raw, argument):
    write_files(tmp_path / raw, RAW_FILES)
    write_scan(tmp_path / raw, "sub-01_ses-1_task-a", "bold.nii")
    (path,) = write_scan(tmp_path / pipeline, "sub-01_ses-1_task-a", BOLD)
    description = {"DatasetLinks": {"raw": "../../linked", "atlas": "doi:10.0/atlas"}}
    other_files = {"dataset_description.json": description, "sourcedata/freesurfer/log": ""}
    write_files(tmp_path / pipeline, other_files)
    (run,) = read_dataset("bids", tmp_path / argument).runs
    assert (run.file, run.events[0].video) == (path, tmp_path / raw / "stimuli/films/a.mp4")


def test_ambiguous_roots_and_tables_are_rejected(tmp_path):
    for name in "ab":
        write_scan(tmp_path / f"derivatives/{name}/fmriprep", "sub-01_task-a_run-1", BOLD)
        write_files(tmp_path / f"sourcedata/{name}", RAW_FILES)
    with pytest.raises(Refused, match=r"Several pipelines .*a/fmriprep, .*b/fmriprep"):
        read_dataset("bids", tmp_path)
    with pytest.raises(Refused, match=r"`raw`: .*sourcedata/a, .*sourcedata/b"):
        read_dataset("bids", tmp_path / "derivatives/a")
    raw = tmp_path / "sourcedata/b"
    assert len(list_run_names(tmp_path / "derivatives/a", raw=raw)) == 1
    write_files(raw, {"task-a_events.tsv": EVENTS, "run-1_events.tsv": EVENTS.replace("4", "8", 1)})
    with pytest.raises(Refused, match="differ, and both apply"):
        read_dataset("bids", tmp_path / "derivatives/a", raw=raw)


def test_gifti_without_sidecar_inherits_scan_timing(root):
    pipeline = root / "derivatives/fmriprep"
    write_scan(pipeline, "sub-01_task-a_run-1", LEFT, RIGHT)

    def get_fields(**options):
        (run,) = read_dataset("bids", root, **options).runs
        return run.fields

    with pytest.raises(Refused, match="Specify `tr`"):
        get_fields()
    assert get_fields(tr=1.5)["tr"] == 1.5
    write_files(root, {"task-a_bold.json": {"RepetitionTime": 3}})
    assert get_fields()["sidecar"] == {"RepetitionTime": 3}
    write_files(root, {"sub-01/func/sub-01_task-a_run-01_echo-1_bold.json": {"RepetitionTime": 2}})
    assert get_fields()["sidecar"] == {"RepetitionTime": 2}
    timing = {"RepetitionTime": 2, "StartTime": 0.9}
    write_files(pipeline, {"sub-01/func/sub-01_task-a_run-1_space-MNI_bold.json": timing})
    assert get_fields()["sidecar"] == timing


@pytest.mark.parametrize(
    ("report", "expected_start", "has_note"),
    [("Applied", 0.75, True), ("Not applied", None, False), (None, None, True)],
)
def test_legacy_fmriprep_slice_timing_sets_the_start_time(root, report, expected_start, has_note):
    pipeline = root / "derivatives/fmriprep"
    write_scan(pipeline, "sub-01_task-a", BOLD)
    write_files(pipeline, {"bold.json": {"RepetitionTime": 2}})
    write_files(root, {"bold.json": {"RepetitionTime": 2, "SliceTiming": [0, 1, 0.5, 1.5]}})
    if report:
        html = f"<li>Slice timing correction: {report}</li>"
        write_files(pipeline, {"sub-01/figures/sub-01_task-a_desc-summary_bold.html": html})
    dataset = read_dataset("bids", root)
    assert dataset.runs[0].fields["sidecar"].get("StartTime") == expected_start
    assert any("StartTime" in note for note in dataset.notes) == has_note


def test_undecodable_bytes_in_unused_fields_are_ignored(root):
    write_scan(root, "sub-01_task-a", BOLD)
    (root / "events.tsv").write_bytes(b"onset\ttype\tstim_file\n4\t\xe5\xca\tstimuli\\films\\a.mp4")
    (root / "bold.json").write_bytes(b'{"InstitutionName": "Universit\xe9", "RepetitionTime": 2}')
    (run,) = read_dataset("bids", root).runs
    assert (run.events[0].video, run.events[0].onset) == (root / "stimuli/films/a.mp4", 4)
    assert run.fields["sidecar"] == {"RepetitionTime": 2}


def test_filters_select_the_same_runs_in_the_command_and_a_study(root):
    for subject in ("01", "02"):
        for session in ("001", "002", "003"):
            for task in ("s01e01", "s01e02", "s02e01"):
                write_scan(root, f"sub-{subject}_ses-{session}_task-{task}", BOLD)
    # The same file name in another directory is another video.
    write_files(root, {"task-s01e02_events.tsv": EVENTS.replace("films", "test")})
    write_files(root, {"stimuli/test/a.mp4": ""})
    expected = [
        f"sub-02_ses-00{session}_task-s01e0{episode}_{BOLD}"
        for session in (1, 3)
        for episode in (1, 2)
    ]
    options = "--subject 02 --session ses-001 --session 003 --task s01* --tr 1.49 --dry-run --json"
    result = CliRunner().invoke(app, ["import", "bids", str(root), *options.split()])
    runs = json.loads(result.stdout)["runs"]
    assert [(run["file"], run["tr"]) for run in runs] == [(name, 1.49) for name in expected]
    for subject_key in ('subject = "02"', 'subjects = ["sub-02"]'):
        (root / "study.toml").write_text(
            f'[data]\nlayout = "bids"\nfolder = "."\n{subject_key}\nsession = ["001", "003"]\n'
            'task = "s01*"\ntr = 1.49\ntest = ["test/*.mp4"]'
        )
        runs = read_study(root / "study.toml").read_dataset().runs
        assert [(run.file.name, run.fields["tr"]) for run in runs] == [
            (name, 1.49) for name in expected
        ]
        assert [run.is_test for run in runs] == [False, True] * 2
    with pytest.raises(Refused, match=r"`subject` '3' matches nothing.* sub-01, sub-02"):
        read_dataset("bids", root, subject="01,3")
