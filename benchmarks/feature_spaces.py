"""Held-out accuracy of each feature space, and of their joint model, on real V1 responses.

Models run through HTTP with default options, except `hrf_peak`; see docs/retinotopy.md.
Usage: python -m benchmarks.feature_spaces [LABEL ...]
"""

import sys

import av
import numpy as np
from PIL.Image import Resampling

from benchmarks.measurement import run_server
from tests.support.data import DATA_DIRECTORY, upload_retinotopy

SPACES = {
    "pixels": "uploaded:pixels",
    "motion": "motion-energy",
    "vgg16": "vgg16",
    "dinov2": "hf:facebook/dinov2-small",
}
HRF_PEAK_SECONDS = 3


def upload_pixels(client, path):
    """Upload the mean gray level in 16 × 16 cells of each frame."""
    with av.open(str(path)) as container:
        rate = float(container.streams.video[0].average_rate)
        images = [frame.to_image().convert("L") for frame in container.decode(video=0)]
    rows = np.array(
        [np.ravel(image.resize((16, 16), Resampling.BOX)) for image in images], np.float32
    )
    client.upload_features(rows, video=client.upload_video(path), name="pixels", rate=rate)


def evaluate_spaces(client, features, train, test):
    model = client.fit(recordings=[train], features=features, hrf_peak=HRF_PEAK_SECONDS)
    return client.evaluate(model=model, recordings=[test])


def main():
    spaces = {label: SPACES[label] for label in sys.argv[1:] or SPACES}
    models = {label: {label: network} for label, network in spaces.items()}
    if len(spaces) > 1:
        models["joint"] = spaces
    with run_server() as (_, client, _):
        halves = upload_retinotopy(client, DATA_DIRECTORY)
        for name in ("train", "test"):
            upload_pixels(client, DATA_DIRECTORY / "retinotopy" / f"{name}.mp4")
        print("| Features | Median r, first half to second | Second to first | Significant |")
        print("|---|---|---|---|")
        for label, features in models.items():
            evaluations = [evaluate_spaces(client, features, *x) for x in (halves, halves[::-1])]
            r = " | ".join(f"{e.summary['median_r']:.2f}" for e in evaluations)
            counts = "; ".join(f"{e.summary['significant']:,}" for e in evaluations)
            print(f"| {label} | {r} | {counts} |")
        if len(spaces) > 1:
            splits = np.mean([np.nanmean(e.array("r2_split"), 1) for e in evaluations], 0)
            pairs = zip(evaluations[0].summary["features"], splits, strict=True)
            print("Mean r2_split of the joint model:", ", ".join(f"{n} {x:.3f}" for n, x in pairs))


if __name__ == "__main__":
    main()
