"""Compare the receptive fields of `compute_tuning` with planted ones, and with a Gaussian pRF fit
to real V1 responses.

Usage: python -m benchmarks.prf
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

from cinevox_science import EncodingModel, compute_tuning, extract_features, load_recording
from tests.support.data import DATA_DIRECTORY
from tests.support.planted_fields import (
    convolve_drives,
    draw_fields,
    generate_contrast_film,
    pool_pixels,
    simulate_voxels,
)
from tests.support.simulation import generate_ar1_noise
from tests.support.videos import write_video

DIRECTORY = DATA_DIRECTORY / "retinotopy"
VIDEO_PATH = DIRECTORY / "both-halves.mp4"
TR, HRF_PEAK, FRAME_SIZE = 1.317, 3, 96
# The source's grid_coordinates.tsv has 45 rows that are 0.2271° apart.
FRAME_HEIGHT_DEGREES = 45 * 0.2271
MIN_REFERENCE_R2 = 0.3


def load_responses():
    return np.vstack([np.load(DIRECTORY / f"{half}.npy") for half in ("train", "test")])


def standardize_series(series):
    """Remove a quadratic drift from each column, and scale it to a norm of 1."""
    drift = np.linalg.qr(np.vander(np.linspace(-1, 1, len(series)), 3))[0]
    residuals = series - drift @ (drift.T @ series)
    return (residuals / np.maximum(np.linalg.norm(residuals, axis=0), 1e-9)).astype(np.float32)


def fit_gaussian_prfs(responses):
    """Search a grid of Gaussians on the stimulus's pixels for the highest correlation with each
    vertex (Dumoulin and Wandell, 2008). Return (x, y, size) in frame heights, and R²."""
    with av.open(VIDEO_PATH) as container:
        frames = [
            frame.to_ndarray(format="gray")[2::4, 2::4] for frame in container.decode(video=0)
        ]
    apertures = np.array(frames, np.float32) / 255
    x, y = np.linspace(-8 / 9, 8 / 9, 65), np.linspace(-0.5, 0.5, 37)
    targets = standardize_series(responses)
    best_r, best_fields = np.zeros(responses.shape[1]), np.zeros((3, responses.shape[1]))
    for size in np.geomspace(0.02, 0.5, 12):
        fields = np.reshape(np.meshgrid(x, y, size), (3, -1))
        predictions = convolve_drives(pool_pixels(apertures, fields), TR, HRF_PEAK)
        correlations = standardize_series(predictions).T @ targets
        is_better = correlations.max(0) > best_r
        best_r[is_better] = correlations.max(0)[is_better]
        best_fields[:, is_better] = fields[:, correlations.argmax(0)[is_better]]
    return best_fields, best_r**2


def print_agreement(label, tuning, reference, is_reliable):
    mask = is_reliable & np.isfinite(tuning.size)
    estimates = np.array([tuning.x, tuning.y, tuning.size])[:, mask] * FRAME_HEIGHT_DEGREES
    expected = reference[:, mask] * FRAME_HEIGHT_DEGREES
    x_r, y_r, size_r = (np.corrcoef(pair)[0, 1] for pair in zip(estimates, expected, strict=True))
    median, upper = np.percentile(np.hypot(*(estimates - expected)[:2]), [50, 90])
    x_slope, y_slope = (np.polyfit(expected[i], estimates[i], 1)[0] for i in range(2))
    print(
        f"{label}: {tuning.voxels_selected} selected, {tuning.voxels_localized} localized, "
        f"{mask.sum()} of them among the reference's {is_reliable.sum()}; r of x {x_r:.2f}, y "
        f"{y_r:.2f}, size {size_r:.2f}; slopes {x_slope:.2f}, {y_slope:.2f}; distance "
        f"{median:.2f}° (90th percentile {upper:.2f}°); median size {np.median(estimates[2]):.2f}° "
        f"against {np.median(expected[2]):.2f}°"
    )


def print_v1_agreement():
    responses = load_responses()
    reference, r2 = fit_gaussian_prfs(responses)
    features = extract_features({"bar": VIDEO_PATH}, "vgg16", frame_size=FRAME_SIZE)
    recording = load_recording(responses, "V1", video="bar", durations=features.durations, tr=TR)
    for variance in (0.9, 0.99):
        model = EncodingModel(hrf_peak=HRF_PEAK, variance=variance).fit(features, recording)
        tuning = compute_tuning(model, features)
        print_agreement(f"{variance=}", tuning, reference, r2 > MIN_REFERENCE_R2)


def print_planted_recovery(seconds=600, voxel_count=300, noise_count=2000):
    rng = np.random.default_rng(2027)
    frames, contrast = generate_contrast_film(seconds, rng)
    fields = draw_fields(voxel_count, 64 / 36, rng)
    signal = simulate_voxels(pool_pixels(contrast, fields), 1, rng)
    responses = np.hstack([signal, generate_ar1_noise(rng, (seconds, noise_count), 0.3)])
    with TemporaryDirectory() as directory:
        path = write_video(
            Path(directory, "film.mkv"), frames, 1, codec="ffv1", pixel_format="bgr0"
        )
        features = extract_features({"film": path}, "motion-energy")
        recording = load_recording(
            responses, "s", video="film", durations=features.durations, tr=1, skip=20
        )
        tuning = compute_tuning(EncodingModel(hrf_peak=5).fit(features, recording), features)
    estimates = np.array([tuning.x, tuning.y, tuning.size])[:, :voxel_count]
    mask = np.isfinite(estimates[2])
    pairs = zip(estimates[:, mask], fields[:, mask], strict=True)
    print(
        f"Planted: {mask.sum()} of {voxel_count} localized; r of x, y and size "
        f"{np.round([np.corrcoef(pair)[0, 1] for pair in pairs], 3)}; median distance "
        f"{np.nanmedian(np.hypot(*(estimates - fields)[:2])):.3f} frame heights; median size ratio "
        f"{np.nanmedian(estimates[2] / fields[2]):.2f}; noise voxels selected "
        f"{np.isfinite(tuning.layer_fraction[0, voxel_count:]).sum()} of {noise_count}"
    )


def main():
    print_planted_recovery()
    print_v1_agreement()


if __name__ == "__main__":
    main()
