"""Convert the contents of source files into the files that tests read."""

import gzip
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import numpy as np
import scipy.io

from tests.support.videos import write_video

RETINOTOPY_TR = Fraction("1.317")
RETINOTOPY_UPSCALE_FACTOR = 4
ACTIONS_FRAME_RATE = 25
ACTIONS_TEST_ACTORS = ("lyova", "moshe", "shahar")
SHEN_PARCEL_COUNT = 268


def copy_files(contents: dict[str, bytes], output_directory: Path) -> None:
    for name, content in contents.items():
        (output_directory / name).write_bytes(content)


def write_grayscale_video(path: Path, frames: np.ndarray, rate: Fraction, **options: str) -> None:
    """Encode `frames`, with shape (frame_count, height, width) and values in [0, 1], as H.264."""
    luminance = np.round(frames * 255).astype(np.uint8)
    write_video(path, np.stack([luminance] * 3, axis=-1), rate, **options)


def convert_retinotopy(contents: dict[str, bytes], output_directory: Path) -> None:
    """Encode the stimulus with one frame per volume, and split the run into two halves."""
    copy_files(
        {name: contents[name] for name in ("LICENSE", "both-halves.tsv.gz")}, output_directory
    )
    table = np.loadtxt(BytesIO(gzip.decompress(contents["both-halves.tsv.gz"])), skiprows=1)
    responses = table[:, 1:].astype(np.float32)  # Column 0 is the volume index.
    # The stimulus has axes (volume, x, y), and y index 0 is the top of the screen.
    stimulus = np.load(BytesIO(contents["stimulus.npz"]))["arr_0"]
    frames = stimulus.transpose(0, 2, 1) / stimulus.max()
    frames = frames.repeat(RETINOTOPY_UPSCALE_FACTOR, 1).repeat(RETINOTOPY_UPSCALE_FACTOR, 2)
    midpoint = len(responses) // 2
    halves = {"train": slice(midpoint), "test": slice(midpoint, None)}
    for name, volume_slice in halves.items():
        np.save(output_directory / f"{name}.npy", responses[volume_slice])
    for name, volume_slice in (halves | {"both-halves": slice(None)}).items():
        path = output_directory / f"{name}.mp4"
        write_grayscale_video(path, frames[volume_slice], 1 / RETINOTOPY_TR, crf="10", bf="0")


def convert_actions(contents: dict[str, bytes], output_directory: Path) -> None:
    """Encode each silhouette sequence as a clip in UCF101's layout, and split by actor."""
    variables = scipy.io.loadmat(
        BytesIO(contents["masks.mat"]), variable_names=["original_masks"], simplify_cells=True
    )
    clips = []
    for clip_name, masks in variables["original_masks"].items():
        actor, label = clip_name.split("_")
        # A trailing digit is a repetition (lena_run2), except in the classes wave1 and wave2.
        if not label.startswith("wave"):
            label = label.rstrip("12")
        relative_path = f"{label}/{clip_name}.mp4"
        (output_directory / label).mkdir(exist_ok=True)
        frames = np.moveaxis(masks, 2, 0)
        write_grayscale_video(
            output_directory / relative_path, frames, Fraction(ACTIONS_FRAME_RATE), crf="16"
        )
        clips.append((label, relative_path, actor in ACTIONS_TEST_ACTORS))
    clips.sort()
    labels = sorted({label for label, _, _ in clips})
    class_ids = {label: class_id for class_id, label in enumerate(labels, start=1)}
    listings = {
        "classInd.txt": [f"{class_id} {label}" for label, class_id in class_ids.items()],
        "trainlist01.txt": [
            f"{path} {class_ids[label]}" for label, path, is_test in clips if not is_test
        ],
        "testlist01.txt": [path for _, path, is_test in clips if is_test],
    }
    for name, lines in listings.items():
        # UCF101's own lists have CRLF line endings.
        (output_directory / name).write_text("\n".join(lines) + "\n", newline="\r\n")


def convert_partly_cloudy(contents: dict[str, bytes], output_directory: Path) -> None:
    """Keep the Shen atlas's columns, which precede those of two subcortical atlases."""
    for name, content in contents.items():
        responses = np.load(BytesIO(content))[:, :SHEN_PARCEL_COUNT]
        np.save(output_directory / name, responses.astype(np.float32, order="C"))
