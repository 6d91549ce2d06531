"""Convert the HCP movie data: parcel time series, and three feature spaces at one row a second."""

import csv
import re
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np

MOVIES = ("MOVIE1_CC1", "MOVIE2_HO1", "MOVIE3_CC2", "MOVIE4_HO2")
LOW_LEVEL_COLUMNS = {"Brightness": "brightness", "Vibrance": "vibrance", "Optflow": "total_flow"}
COPIED_FILES = {
    "LICENSE": "LICENSE",
    "clips.csv": "video_tr_lookup.csv",
    "parcels.csv": "xilin_268parc_labels.csv",
}


def convert_hcp_movies(contents: dict[str, bytes], output_directory: Path) -> None:
    for name, source_name in COPIED_FILES.items():
        (output_directory / name).write_bytes(contents[source_name])
    for name, content in contents.items():
        if match := re.match(r"(\d{6})_MOVIE(\d)", name):
            responses = np.loadtxt(BytesIO(content))
            path = output_directory / f"sub-{match[1]}_run-{match[2]}.npy"
            np.save(path, (responses - responses.mean(0)).astype(np.float16))
    with h5py.File(BytesIO(contents["WordNetFeatures.hdf5"])) as labels:
        (output_directory / "synsets.txt").write_bytes(b"\n".join(labels["synsets"]) + b"\n")
        for run_number, movie in enumerate(MOVIES, 1):
            wordnet = labels[movie][:].astype(np.uint8)
            np.savez_compressed(
                output_directory / f"features_run-{run_number}.npz",
                wordnet=wordnet,
                low_level=average_frames(contents, movie, len(wordnet)),
                faces=average_faces(read_table(contents, "Face", movie), len(wordnet)),
            )


def read_table(contents: dict[str, bytes], extractor: str, movie: str) -> list[dict[str, str]]:
    text = contents[f"{extractor}Extractor_7T_{movie}_v2.csv"].decode()
    return list(csv.DictReader(text.splitlines()))


def average_frames(contents: dict[str, bytes], movie: str, duration: int) -> np.ndarray:
    """Return the mean of each of `LOW_LEVEL_COLUMNS` in each of `duration` seconds."""
    columns = []
    for extractor, column in LOW_LEVEL_COLUMNS.items():
        rows = read_table(contents, extractor, movie)
        seconds = [int(float(row["onset"])) for row in rows]
        sums = np.bincount(seconds, [float(row[column]) for row in rows], duration)
        columns.append(sums / np.bincount(seconds, minlength=duration))
    return np.column_stack(columns).astype(np.float32)


def average_faces(detections: list[dict[str, str]], duration: int) -> np.ndarray:
    """Return the mean count and total pixel area of the detected faces in each second."""
    totals = np.zeros((duration, 2), np.float32)
    for row in detections:
        top, right, bottom, left = map(int, re.findall(r"\d+", row["face_locations"]))
        values = np.array([1, (bottom - top) * (right - left)])
        totals[int(float(row["onset"]))] += float(row["duration"]) * values
    return totals
