"""The WordNet labels that drive the HCP parcels best predicted by `faces`; see docs/hcp.md.

Usage: python -m benchmarks.hcp_tuning
"""

import csv

import numpy as np

from cinevox_science import EncodingModel, FeatureSet, compute_tuning, load_recording
from cinevox_science.geometry.regions import Atlas
from tests.support.data import DATA_DIRECTORY

DIRECTORY = DATA_DIRECTORY / "hcp-movies"
# Each run is cut before the clip that ends all of them.
STOP_SECONDS = {1: 818, 2: 815, 3: 812, 4: 798}
PARCEL_COUNT, LABEL_COUNT = 5, 8


def load_space(variable, columns=()):
    values = {}
    for run, stop in STOP_SECONDS.items():
        with np.load(DIRECTORY / f"features_run-{run}.npz") as file:
            values[f"movie{run}"] = file[variable][:stop]
    return FeatureSet(values, columns=columns)


def load_mean_recording(run, durations):
    """Average the z-scores of all subjects, whose parcels correspond."""
    paths = sorted(DIRECTORY.glob(f"sub-*_run-{run}.npy"))
    series = np.array([np.load(path)[: STOP_SECONDS[run]] for path in paths], np.float32)
    z_scores = (series - series.mean(1, keepdims=True)) / series.std(1, keepdims=True)
    return load_recording(z_scores.mean(0), "mean", video=f"movie{run}", durations=durations, tr=1)


def format_columns(columns):
    return ", ".join(f"{column.name} ({column.weight:+.3f})" for column in columns)


def main():
    faces = load_space("faces")
    wordnet = load_space("wordnet", (DIRECTORY / "synsets.txt").read_text().split())
    recordings = [load_mean_recording(run, faces.durations) for run in STOP_SECONDS]
    face_model = EncodingModel(hemodynamics="canonical").fit(faces, recordings)
    label_model = EncodingModel(hemodynamics="canonical").fit(wordnet, recordings)
    face_r, face_tuning = face_model.fitted.cv_r, compute_tuning(face_model, faces)
    face_effects = face_tuning.labels.column_stds @ face_tuning.column_weights
    parcels = list(csv.DictReader((DIRECTORY / "parcels.csv").read_text("utf-8-sig").splitlines()))
    labels = np.full(len(face_r), -1)
    groups = [
        np.argsort(-np.where(s * face_effects > 0, face_r, 0))[:PARCEL_COUNT] for s in (1, -1)
    ]
    labels[groups[0]], labels[groups[1]] = 0, 1
    atlas = Atlas(label_model.fitted.space, labels, ["rises with faces", "falls with faces"])
    tuning = compute_tuning(label_model, wordnet, atlas=atlas)
    for region, indices in zip(atlas.regions, groups, strict=True):
        profile = tuning.get_profile(region, LABEL_COUNT)
        print(f"{region}\n  positive: {format_columns(profile.positive_columns)}")
        print(f"  negative: {format_columns(profile.negative_columns)}")
        for index in indices.tolist():
            position = ", ".join(f"{float(parcels[index][f'MNI_{axis}']):.0f}" for axis in "XYZ")
            names = [column.name for column in tuning.get_profile(index, 4).positive_columns]
            print(
                f"  parcel {index + 1} at ({position}): faces r {face_r[index]:.2f}, labels r "
                f"{tuning.selection_r[index]:.2f}; {', '.join(names)}"
            )


if __name__ == "__main__":
    main()
