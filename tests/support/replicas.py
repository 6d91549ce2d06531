"""Small simulated data sets in the layouts of real ones."""

import json

import h5py
import numpy as np

from tests.support import brains
from tests.support.simulation import simulate_bold
from tests.support.videos import write_quadrant_video

BRAIN_MASK = np.arange(60).reshape(3, 4, 5) % 3 > 0
MOTION_COLUMNS = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
# Of the 24 voxels, 0 is NaN, 8 and 9 are in several masks, and 20 to 23 contain only noise.
VIM2_SIGNAL_VOXELS = [*range(1, 8), *range(10, 20)]


def simulate_responses(quadrant_states, times, seed, voxel_count=40):
    """Voxel i responds to quadrant i % 4 of `quadrant_states`, (second_count, 4), with an HRF
    that peaks at 4 s. `times` is in seconds; the result has shape (len(times), voxel_count)."""
    signal = np.tile(simulate_bold(quadrant_states, times, 4, offset=0.5), voxel_count // 4)
    return (100 + signal + 0.1 * np.random.default_rng(seed).normal(size=signal.shape)).astype("f4")


def _create_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_bids_dataset(root):
    """Two subjects, each with two movie runs and a rest run, in fMRIPrep's three output formats."""
    quadrant_states = {}
    for run in (1, 2):
        video_path = _create_parent(root / f"stimuli/films/{run}.mp4")
        _, quadrant_states[run] = write_quadrant_video(video_path, 120, 70 + run)
    header = "onset\tduration\tstim_file\n"
    (root / "task-movie_run-01_events.tsv").write_text(f"{header}6\t120\tfilms/1.mp4\n")
    for subject in (1, 2):
        prefix = f"sub-0{subject}/func/sub-0{subject}_task"
        events_path = _create_parent(root / f"{prefix}-movie_run-02_events.tsv")
        events_path.write_text(f"{header}{4 * subject}\tn/a\tfilms/2.mp4\n")
        for run, onset in ((1, 6), (2, 4 * subject), (3, 0)):
            task = f"movie_run-{run}" if run < 3 else "rest"
            states, times = quadrant_states[run if run < 3 else 1], 1 + 2 * np.arange(68) - onset
            responses = simulate_responses(states, times, 9 * subject + run)
            stem = _create_parent(root / f"derivatives/fmriprep/{prefix}-{task}")
            _write_fmriprep_run(stem, responses, run)
    return root


def _write_fmriprep_run(stem, responses, run):
    def get_path(suffix):
        return stem.with_name(f"{stem.name}_{suffix}")

    volume_path = get_path("space-MNI_desc-preproc_bold.nii.gz")
    brains.write_nifti_series(volume_path, responses, BRAIN_MASK, 2)
    mask = BRAIN_MASK | (np.arange(60).reshape(3, 4, 5) == 3 * run)
    brains.write_nifti_volume(get_path("space-MNI_desc-brain_mask.nii.gz"), mask)
    cifti_path = get_path("space-fsLR_den-91k_bold.dtseries.nii")
    brains.write_cifti(cifti_path, responses, brains.build_cortex_axis(40), 2)
    for side, values in (("Left", responses[:, :25]), ("Right", responses[:, 25:])):
        brains.write_gifti(get_path(f"hemi-{side[0]}_space-fsaverage5_bold.func.gii"), values, side)
    sidecar = json.dumps({"RepetitionTime": 2, "StartTime": 1})
    for version in ("space-MNI_desc-preproc", "space-fsLR_den-91k", "hemi-L_space-fsaverage5"):
        get_path(f"{version}_bold.json").write_text(sidecar)
    motion, header = np.random.default_rng(run).normal(size=(68, 6)), "\t".join(MOTION_COLUMNS)
    confounds_path = get_path("desc-confounds_timeseries.tsv")
    np.savetxt(confounds_path, motion, delimiter="\t", header=header, comments="")


def write_purdue_dataset(root):
    """The headers' TR is wrong, as in the real files."""
    for seed, segment in enumerate(("seg1", "test1")):
        video_path = _create_parent(root / f"stimuli/{segment}.mp4")
        _, quadrant_states = write_quadrant_video(video_path, 480, 80 + seed)
        for subject in (1, 2):
            directory = root / f"subject{subject}/fmri/{segment}"
            for repeat, volume_count, separator in ((1, 245, "_"), (2, 246, ".")):
                # According to the README, every run ends 12 s after the 480 s movie.
                times = 492 - 2.0 * np.arange(volume_count, 0, -1)
                values = simulate_responses(
                    quadrant_states, times, 10 * subject + 2 * seed + repeat
                )
                path = _create_parent(directory / f"cifti/{segment}_{repeat}_Atlas.dtseries.nii")
                brains.write_cifti(path, values, brains.build_cortex_axis(40), 1)
                path = _create_parent(directory / f"mni/{segment}_{repeat}{separator}mni.nii.gz")
                brains.write_nifti_series(path, values, BRAIN_MASK, 1)
    return root


def write_vim2_dataset(root, run_seconds=20):
    """The stimulus has four textured quadrants that switch on and off at random each second.

    Each of `VIM2_SIGNAL_VOXELS` responds to one quadrant, a different one in each subject, with an
    HRF that peaks at 4 s. Only the second subject's masks include voxel 20.

    Returns the arrays by variable name, in h5py's axis order, with the second subject's responses.
    "signal" is the noise-free test response to each quadrant, (4, volume_count).
    """
    rng, arrays, signals = np.random.default_rng(0), {}, {}
    texture = rng.integers(-120, 120, (3, 16, 8))
    root.mkdir(exist_ok=True)
    with h5py.File(root / "Stimuli.mat", "w") as file:
        for name, run_count in (("st", 12), ("sv", 9)):
            states = rng.integers(0, 2, (run_count, run_seconds, 4))
            contrast = states.reshape(-1, 1, 2, 2).repeat(8, 2).repeat(4, 3)
            file[name] = arrays[name] = (128 + contrast * texture).astype(np.uint8).repeat(15, 0)
            times = np.arange(run_seconds)
            signals[name] = np.concatenate([simulate_bold(run, times, 4, 0.5) for run in states]).T
    voxel_indices = np.array(VIM2_SIGNAL_VOXELS)
    for subject in (1, 2):
        with h5py.File(root / f"VoxelResponses_subject{subject}.mat", "w") as file:
            for name, signal in (
                ("rt", signals["st"]),
                ("rva", signals["sv"][:, None].repeat(2, 1)),
            ):
                responses = 0.15 * rng.standard_normal((24, *signal.shape[1:]), np.float32)
                responses[voxel_indices] += signal[(voxel_indices + subject) % 4]
                responses[0] = np.nan
                file[name] = arrays[name] = responses
            # Every voxel of the last mask is also in another, so its label is not in the atlas.
            regions = {"v1lh": range(10), "v2rh": range(8, 19 + subject), "v3": [8, 9]}
            for name, region_voxels in regions.items():
                file[f"roi/{name}"] = 1.0 * np.isin(np.arange(24), region_voxels).reshape(2, 3, 4)
    return arrays | {"signal": signals["sv"]}
