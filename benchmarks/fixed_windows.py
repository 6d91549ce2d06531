"""The recovery of planted windows by `vgg16-memory`, through HTTP with default settings.

All responses are simulated, from VGG16's units through a leaky integrator. The movies are those of
`windows`, with another seed. Usage: python -m benchmarks.fixed_windows [SEED]
"""

import sys

import numpy as np

from benchmarks.measurement import get_job_durations, run_server
from benchmarks.windows import FRAME_SIZE, write_movies
from tests.support import planted, reference

WINDOWS = (0.2, 3, 6, 12, 24, 48)
HRFS = (("canonical", 4), ("canonical", 5), ("canonical", 6), ("glover", 5), ("gamma", 5))
REGION_VOXEL_COUNT, RANDOM_REGION_COUNT = 10, 80
OPTIONS = {"network": "vgg16-memory", "frame_size": FRAME_SIZE}


def plant_regions(pool, rng):
    """Return the responses, and each region's window: a grid of HRFs and windows with noise equal
    to the signal, then regions with a random window, HRF and noise."""
    conditions = [(window, hrf, 1.0, "ar1") for hrf in HRFS for window in WINDOWS]
    for _ in range(RANDOM_REGION_COUNT):
        window = np.exp(rng.uniform(np.log(0.8), np.log(48))) if rng.random() < 0.8 else WINDOWS[0]
        hrf = rng.choice(planted.HRF_SHAPES), rng.uniform(4, 6)
        conditions.append((window, hrf, rng.uniform(0.5, 1.5), rng.choice(planted.NOISE_KINDS)))
    responses = []
    for window, hrf, noise_std, kind in conditions:
        drives, _, _ = pool.draw_drives(rng, REGION_VOXEL_COUNT, 0)
        signal = planted.convolve_rows(drives, *hrf, window / 3 if window > WINDOWS[0] else 0)
        responses.append(planted.add_noise(signal, noise_std, rng, kind))
    return np.concatenate(responses, 2), np.array([window for window, *_ in conditions])


def print_medians(maps):
    estimates = maps.array("trw")[: len(HRFS) * len(WINDOWS) * REGION_VOXEL_COUNT]
    table = np.nanmedian(estimates.reshape(len(HRFS), len(WINDOWS), -1), 2)
    print(f"{maps.summary['method']}: median trw for windows of {WINDOWS} s")
    for (shape, peak), row in zip(HRFS, table, strict=True):
        print(f"  {shape} {peak} s: {', '.join(f'{value:.1f}' for value in row)}")


def print_coverage(maps, windows):
    first_region, is_covered = len(windows) - RANDOM_REGION_COUNT, []
    low, high = (maps.array(f"trw_{end}").reshape(len(windows), -1) for end in ("low", "high"))
    voxel_mask = (low - 1e-4 <= windows[:, None]) & (windows[:, None] <= high)
    voxel_mask = voxel_mask[first_region:][~np.isnan(low[first_region:])]
    for row in maps.regions:
        if row["map"] == "trw" and (index := int(row["region"]) - 1) >= first_region:
            is_covered.append(row["low"] - 1e-4 <= windows[index] <= row["high"])
    print(
        f"90% intervals cover {voxel_mask.mean():.1%} of {len(voxel_mask)} random voxels, and "
        f"{np.mean(is_covered):.1%} of {len(is_covered)} regions"
    )


def main():
    rng = np.random.default_rng(int(sys.argv[1]) if sys.argv[1:] else 202)
    with run_server() as (_, client, directory):
        videos = list(map(client.upload_video, write_movies(directory, rng)))
        results = [client.features(video=video, **OPTIONS) for video in videos]
        # The first sixth of each layer has no memory.
        layers = [
            np.array([np.hsplit(result.array(layer), 6)[0] for result in results], np.float32)
            for layer in reference.LAYERS
        ]
        units = np.concatenate(layers, 2)
        levels = np.repeat([1, 2, 3, 4], [layer.shape[2] for layer in layers])
        responses, windows = plant_regions(planted.UnitPool(units, units, None, levels), rng)
        *training, test = (
            client.upload_recording(run, "planted", video=video, tr=planted.TR, time_axis=0)
            for run, video in zip(responses, videos, strict=True)
        )
        np.save(directory / "atlas.npy", np.arange(responses.shape[2]) // REGION_VOXEL_COUNT + 1)
        atlas = client.upload_atlas(directory / "atlas.npy")
        model = client.fit(recordings=training, **OPTIONS)
        evaluation = client.evaluate(model=model, recordings=[test])
        maps = client.maps(evaluation=evaluation, atlas=atlas)
        print(
            f"{maps.summary['voxels_mapped']:,} of {responses.shape[2]:,} voxels mapped in "
            f"{get_job_durations(client, 'maps')[0]:.0f} s"
        )
        print_medians(maps)
        print_medians(client.maps(evaluation=evaluation, method="weights"))
        print_coverage(maps, windows)


if __name__ == "__main__":
    main()
