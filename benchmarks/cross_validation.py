"""`cv_r` on noise, and the selection of the HRF's peak on simulated and on real responses.

Usage: python -m benchmarks.cross_validation [noise | peaks | movies ...]
"""

import sys
from collections import Counter

import numpy as np

from cinevox_science import EncodingModel, FeatureSet, load_recording
from tests.support.data import DATA_DIRECTORY
from tests.support.simulation import generate_ar1_noise, simulate_bold

VOXEL_COUNT = 500
NOISE_GENERATORS = {
    "AR(1) 0.3": lambda rng, shape: generate_ar1_noise(rng, shape, 0.3),
    "AR(1) 0.8": lambda rng, shape: generate_ar1_noise(rng, shape, 0.8),
    "slow + white": lambda rng, shape: (
        generate_ar1_noise(rng, shape, 0.95) + rng.normal(size=shape)
    ),
}
# The volume at which each run's repeated clip begins.
MOVIE_STOPS = (818, 815, 812, 798)


def generate_features(rng, videos, seconds):
    """Return four layers of 30 autocorrelated units, whose variances fall as 1 / rank."""
    scale = np.arange(1, 31) ** -0.5
    return FeatureSet(
        {
            video: {layer: generate_ar1_noise(rng, (seconds, 30), 0.6) * scale for layer in "abcd"}
            for video in videos
        },
        offset=0.0,
    )


def measure_noise():
    print(f"Median cv_r of simulated noise: {', '.join(NOISE_GENERATORS)}")
    # Run count, clips per run, seconds per clip, TR, and `per_layer`.
    for run_count, clip_count, seconds, tr, per_layer in (
        (1, 1, 99, 1.317, False),
        (1, 1, 99, 1.317, True),
        (1, 1, 480, 2.0, False),
        (1, 1, 480, 2.0, True),
        (3, 1, 480, 0.8, False),
        (6, 1, 240, 2.0, False),
        (2, 12, 20, 2.0, False),
        (2, 80, 3, 1.0, False),
    ):
        rng = np.random.default_rng([100, run_count, clip_count, seconds])
        run_videos = [[f"{run}-{clip}" for clip in range(clip_count)] for run in range(run_count)]
        features = generate_features(rng, np.ravel(run_videos).tolist(), seconds)
        shape = round(clip_count * seconds / tr), VOXEL_COUNT
        recordings = [
            load_recording(
                np.hstack([generate(rng, shape) for generate in NOISE_GENERATORS.values()]),
                "noise",
                events=[{"video": video, "onset": i * seconds} for i, video in enumerate(videos)],
                durations=features.durations,
                tr=tr,
            )
            for videos in run_videos
        ]
        cv_r = EncodingModel(per_layer=per_layer).fit(features, recordings).fitted.cv_r
        medians = np.median(cv_r.reshape(-1, VOXEL_COUNT), 1)
        print(
            f"  {run_count} runs of {clip_count} x {seconds} s, TR {tr:g} s, {per_layer=}:",
            *(f"{median:+.3f}" for median in medians),
        )


def measure_peaks(seed_count=10):
    """A fifth of the voxels respond, with noise of 1.5 times the signal. Half of the noise
    variance comes from five sources that all voxels share."""
    print(f"Selected HRF peaks of {seed_count} simulations")
    for run_count, seconds in ((1, 100), (1, 480), (4, 480)):
        for peak in (3.0, 5.0, 7.0):
            selected_peaks = []
            for seed in range(seed_count):
                rng = np.random.default_rng([300, run_count, seconds, int(peak), seed])
                features = generate_features(rng, map(str, range(run_count)), seconds)
                weights = rng.normal(size=(30, VOXEL_COUNT))
                mixing, recordings = rng.normal(size=(5, VOXEL_COUNT)) / 5**0.5, []
                for video, layers in features.values.items():
                    signal = simulate_bold(layers["a"], np.arange(0, seconds, 2.0), peak) @ weights
                    signal *= (np.arange(VOXEL_COUNT) % 5 == 0) / signal.std(0)
                    noise = generate_ar1_noise(rng, signal.shape, 0.3)
                    noise += generate_ar1_noise(rng, (len(signal), 5), 0.7) @ mixing
                    responses = signal + 1.5 * noise / 2**0.5
                    recordings.append(
                        load_recording(
                            responses, "s", video=video, durations=features.durations, tr=2
                        )
                    )
                selected_peaks.append(EncodingModel().fit(features, recordings).fitted.hrf_peak)
            counts = dict(sorted(Counter(selected_peaks).items()))
            print(f"  {run_count} x {seconds} s, planted {peak:g} s: {counts}")


def measure_movies():
    """Fit the WordNet labels of runs 1 to 3, and test on run 4."""
    directory, rows = DATA_DIRECTORY / "hcp-movies", []
    features = FeatureSet(
        {
            str(run): np.load(directory / f"features_run-{run}.npz")["wordnet"][:stop]
            for run, stop in enumerate(MOVIE_STOPS, 1)
        }
    )
    print("HCP films: peak; mean cv_r; held-out r, default and canonical; r(cv_r, held-out r)")
    for subject in sorted({path.name.split("_")[0] for path in directory.glob("sub-*")}):
        *training, test = (
            load_recording(
                np.load(directory / f"{subject}_run-{run}.npy")[:stop].astype(np.float32),
                subject,
                video=str(run),
                durations=features.durations,
                tr=1,
            )
            for run, stop in enumerate(MOVIE_STOPS, 1)
        )
        models = [EncodingModel(hrf_peak=peak).fit(features, training) for peak in (None, 5)]
        r, canonical_r = (model.evaluate(features, test).r for model in models)
        fitted = models[0].fitted
        correlation = np.corrcoef(fitted.cv_r, r)[0, 1]
        rows.append([fitted.cv_r.mean(), r.mean(), canonical_r.mean(), correlation])
        print(f"  {subject}: {fitted.hrf_peak:g} s", *(f"{value:.3f}" for value in rows[-1]))
    print("  mean:", *(f"{value:.3f}" for value in np.mean(rows, 0)))


if __name__ == "__main__":
    sections = {"noise": measure_noise, "peaks": measure_peaks, "movies": measure_movies}
    for name in sys.argv[1:] or sections:
        sections[name]()
