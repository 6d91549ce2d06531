"""The vim-2 data set that Güçlü and van Gerven used."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import av
import h5py
import numpy as np

from cinevox.datasets.dataset import Atlas, Dataset, Event, GeneratedFile, Run, glob_visible
from cinevox.datasets.filters import Patterns, select_labels
from cinevox.errors import Refused

_FRAME_RATE = 15
_RECORDING_FIELDS = {"tr": 1.0, "skip": 6, "time_axis": 0}
# Split -> (stimulus variable, response variable, run count).
_SPLITS = {"train": ("st", "rt", 12), "test": ("sv", "rva", 9)}


def read_directory(root: Path, subject: Patterns = None) -> Dataset:
    stimulus_path, paths = root / "Stimuli.mat", glob_visible(root, "VoxelResponses_*.mat")
    if not (stimulus_path.is_file() and paths):
        raise Refused(f"{root} must contain Stimuli.mat and VoxelResponses_subject1.mat.")
    dataset, response_paths = Dataset(), {path.stem.partition("_")[2]: path for path in paths}
    subjects = select_labels(response_paths, subject, "subject", "subject")
    response_paths = {name: path for name, path in response_paths.items() if name in subjects}
    for split, (stimulus_variable, response_variable, run_count) in _SPLITS.items():
        frame_count = _read_shape(stimulus_path, stimulus_variable)[0]
        run_seconds = frame_count // (_FRAME_RATE * run_count)
        videos = []
        for index in range(run_count):
            interval = slice(index * run_seconds, (index + 1) * run_seconds)
            write_video = partial(_write_video, stimulus_path, stimulus_variable, interval)
            videos.append((GeneratedFile(f"{split}-{index + 1:02}.mkv", write_video), interval))
        for name, path in response_paths.items():
            _, *repeat_shape, volume_count = _read_shape(path, response_variable)
            if volume_count * _FRAME_RATE != frame_count or volume_count % run_count:
                raise Refused(
                    f"{path.name} has {volume_count} volumes in `{response_variable}`; expected "
                    f"{run_count} equal runs for the {frame_count} frames in "
                    f"`{stimulus_variable}` at {_FRAME_RATE} Hz."
                )
            for (video, interval), repeat in product(videos, np.ndindex(*repeat_shape)):
                stem = "-".join([name, video.name[:-4], *(str(index + 1) for index in repeat)])
                write_run = partial(_write_run, path, response_variable, (*repeat, interval))
                file, is_test = GeneratedFile(f"{stem}.npy", write_run), split == "test"
                dataset.runs.append(Run(name, file, [Event(video)], _RECORDING_FIELDS, is_test))
    for name, path in response_paths.items():
        _add_atlas(dataset, name, path)
    return dataset


def _read_shape(path: Path, variable: str) -> tuple[int, ...]:
    try:
        with h5py.File(path, "r") as file:
            return tuple(file[variable].shape)
    except (OSError, KeyError) as error:
        raise Refused(f"{path} is not an HDF5 file with the array `{variable}`.") from error


def _write_video(source_path: Path, variable: str, interval: slice, path: Path) -> None:
    """Encode `interval`, in seconds, losslessly and with deterministic bytes."""
    with h5py.File(source_path, "r") as file:
        frames = file[variable][interval.start * _FRAME_RATE : interval.stop * _FRAME_RATE]
    with av.open(str(path), "w", options={"fflags": "+bitexact"}) as container:
        stream: Any = container.add_stream("ffv1", rate=_FRAME_RATE, options={"flags": "+bitexact"})
        # HDF5 reverses MATLAB's axis order (row, column, channel).
        _, _, stream.cctx.width, stream.cctx.height = frames.shape
        stream.cctx.pix_fmt, stream.cctx.thread_count = "bgr0", 1
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels.T), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _write_run(source_path: Path, variable: str, index: tuple[Any, ...], path: Path) -> None:
    with h5py.File(source_path, "r") as file:
        np.save(path, file[variable][:, *index].astype(np.float32).T)


def _add_atlas(dataset: Dataset, subject: str, path: Path) -> None:
    """Convert the ROI masks, if there are any, to labels. A voxel in several masks gets label 0."""
    with h5py.File(path, "r") as file:
        if not (regions := dict(file.get("roi", {}))):
            return
        masks = np.array([np.nan_to_num(mask[()]).ravel() > 0 for mask in regions.values()])
    labels = np.where(masks.sum(0) == 1, masks.argmax(0) + 1, 0)
    atlas_file = GeneratedFile(f"{subject}-regions.npy", partial(np.save, arr=labels))
    dataset.atlases[subject] = Atlas(atlas_file, names=dict(enumerate(regions, 1)))
    if overlap_count := (masks.sum(0) > 1).sum():
        dataset.notes.append(f"{subject}: {overlap_count} voxels in several masks have no region.")
