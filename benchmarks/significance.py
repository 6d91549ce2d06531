"""False-positive rates of p, on simulated noise and on real responses to another film.

Usage: python -m benchmarks.significance [phase|block ...]
"""

import csv
import sys
from itertools import permutations

import numpy as np

from cinevox_science import EncodingModel, FeatureSet, load_recording
from cinevox_science.timing.runs import RESPONSE_TAIL_SECONDS
from tests.support.data import DATA_DIRECTORY
from tests.support.null import NOISE_KINDS, evaluate_noise

SEEDS, VOXEL_COUNT = range(100, 104), 5000
CONDITIONS = (
    {"volume_count": 75, "tr": 1.3},
    {"volume_count": 75, "tr": 0.8},
    {"volume_count": 75, "tr": 2.0},
    {"volume_count": 240, "tr": 2.0},
    {"volume_count": 600, "tr": 0.8},
    {"volume_count": 75, "tr": 1.3, "confound_count": 12},
    {"volume_count": 240, "tr": 2.0, "confound_count": 24},
    {"volume_count": 75, "tr": 1.3, "repeat_count": 4},
    {"volume_count": 75, "tr": 1.3, "video_count": 4},
    {"volume_count": 120, "tr": 2.0, "video_count": 2, "repeat_count": 2, "confound_count": 12},
)
HCP_DIRECTORY = DATA_DIRECTORY / "hcp-movies"
HCP_RUNS = ("1", "2", "3", "4")
CLIP_SECONDS = 160


def format_rates(p):
    return f"p < 0.05: {np.mean(p < 0.05):.2%}, < 0.01: {np.mean(p < 0.01):.2%}, " + (
        f"< 0.001: {np.mean(p < 0.001):.3%} of {np.size(p):,}"
    )


def measure_simulated_rates(null_method):
    for condition in CONDITIONS:
        for noise_kind in NOISE_KINDS:
            results = [
                evaluate_noise(seed, noise_kind, VOXEL_COUNT, **condition, null_method=null_method)
                for seed in SEEDS
            ]
            line = format_rates(np.array([arrays["p"] for arrays in results]))
            if "ceiling" in results[0]:
                ceiling = np.array([arrays["ceiling"] for arrays in results])
                line += f"; ceiling > 0: {np.mean(ceiling > 0):.1%}, mean {ceiling.mean():.3f}"
            print(null_method, condition, noise_kind, line)


def list_clip_starts():
    """Return each run's times from which one clip plays for `CLIP_SECONDS`, after the response to
    its onset. The clip that all runs share is too short to be among them."""
    starts = {run: [] for run in HCP_RUNS}
    with (HCP_DIRECTORY / "clips.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            start = int(row["start_tr"]) + int(RESPONSE_TAIL_SECONDS)
            if start + CLIP_SECONDS <= int(row["stop_tr"]):
                starts[row["run"][5]].append(start)
    return starts


def measure_real_rates(null_methods):
    """Fit on two runs. Score each of the other two on the other's features, both within clips and
    over whole runs, whose rest periods and final clip do predict each other."""
    rows = {run: np.load(HCP_DIRECTORY / f"features_run-{run}.npz")["wordnet"] for run in HCP_RUNS}
    features, clip_starts = FeatureSet(rows), list_clip_starts()
    p = {(method, scope): [] for method in null_methods for scope in ("within clips", "whole runs")}

    def load_span(responses, video, start, duration):
        events = [{"video": video, "start": start, "duration": duration}]
        return load_recording(responses, "s", events=events, durations=features.durations, tr=1)

    for path in sorted(HCP_DIRECTORY.glob("sub-*_run-1.npy")):
        responses = {run: np.load(str(path).replace("run-1", f"run-{run}")) for run in HCP_RUNS}
        for training_runs, test_runs in (("12", "34"), ("34", "12")):
            training = [load_span(responses[run][:790], run, 0, 790) for run in training_runs]
            model = EncodingModel(hemodynamics="canonical").fit(features, training)
            for run, video in permutations(test_runs):
                tests = [("whole runs", load_span(responses[run][:900], video, 0, 900))]
                for start in clip_starts[run]:
                    clip = responses[run][start : start + CLIP_SECONDS]
                    for video_start in clip_starts[video]:
                        # The prediction's own onset response is skipped.
                        recording = load_span(clip, video, video_start, CLIP_SECONDS)
                        tests.append(("within clips", recording.select_span(RESPONSE_TAIL_SECONDS)))
                for scope, recording in tests:
                    for method in null_methods:
                        evaluation = model.evaluate(features, recording, null_method=method)
                        p[method, scope].append(evaluation.p)
    for (method, scope), values in p.items():
        print(method, "real responses, wrong film,", scope, format_rates(np.array(values)))


def main():
    null_methods = sys.argv[1:] or ["phase", "block"]
    for null_method in null_methods:
        measure_simulated_rates(null_method)
    measure_real_rates(null_methods)


if __name__ == "__main__":
    main()
