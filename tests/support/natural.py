"""Montages of the public natural clips, and voxels simulated from their features."""

from itertools import islice

import av
import numpy as np
from PIL import Image, ImageOps
from scipy.signal import lfilter

from tests.support.simulation import generate_ar1_noise, simulate_bold
from tests.support.videos import write_video

SOURCE_NAMES = (
    "big_buck_bunny_0_30.webm",
    "bikes.mp4",
    "chaplin.mp4",
    "no_duration.webm",
    "v_Basketball_g01_c01.avi",
)
FRAME_SIZE = 64
TR = 1.0


def load_sources(data_directory, size=FRAME_SIZE):
    sources = []
    for name in SOURCE_NAMES:
        with av.open(str(data_directory / "videos" / name)) as container:
            frame_step = round(container.streams.video[0].average_rate / 5)
            frames = islice(container.decode(video=0), 0, None, frame_step)
            sources.append([frame.to_image(width=3 * size, height=3 * size) for frame in frames])
    return sources


def write_montage(path, sources, duration_seconds, rng):
    """Write shots of 2 to 4.5 s, each with a random crop, since the clips total one minute."""
    frames, source_size = [], sources[0][0].width
    while len(frames) < duration_seconds * 5:
        source, frame_count = sources[rng.integers(len(sources))], rng.integers(10, 23)
        start, crop_size = (
            rng.integers(len(source) - frame_count),
            rng.integers(source_size // 2, source_size),
        )
        left, top = rng.integers(0, source_size + 1 - crop_size, 2)
        transform = ImageOps.mirror if rng.random() < 0.5 else Image.Image.copy
        box = (left, top, left + crop_size, top + crop_size)
        frames += [
            np.asarray(transform(image.resize((source_size // 3, source_size // 3), box=box)))
            for image in source[start : start + frame_count]
        ]
    return write_video(path, frames[: duration_seconds * 5], 5, crf="15")


def plant_drives(features, voxel_count, rng, unit_count=30):
    """Return neural drives (row_count, voxel_count). Each is the sum of `unit_count` random units
    of `features` whose standard deviation is above the median."""
    std = features.std(0)
    active_indices = np.flatnonzero(std > np.median(std))
    index_sets = (rng.choice(active_indices, unit_count) for _ in range(voxel_count))
    return np.stack([features[:, indices].sum(1) for indices in index_sets], 1)


def apply_leaky_integration(drive, tau):
    decay = np.exp(-1 / tau) if tau else 0
    return lfilter([1 - decay], [1, -decay], drive - drive.mean(0), axis=0)


def simulate_responses(drive, noise_std, rng):
    """Simulate one run's responses, with AR(1) noise of `noise_std` relative to the signal."""
    signal = simulate_bold(drive - drive.mean(0), np.arange(0, len(drive), TR))
    responses = signal / signal.std(0) + noise_std * generate_ar1_noise(rng, signal.shape, 0.3)
    return responses.astype(np.float32)
