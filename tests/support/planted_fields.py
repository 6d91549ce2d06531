"""Films of random local contrast, and voxels with Gaussian receptive fields on their pixels."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.signal import fftconvolve

from tests.support.simulation import compute_hrf, generate_ar1_noise


def generate_contrast_film(frame_count, rng, height=36, width=64):
    """Return uint8 frames and their local contrast (frame_count, height, width). The contrast
    varies four times as much at the right edge as at the left, which attracts ridge weights."""
    envelope = gaussian_filter(rng.normal(size=(frame_count, height, width)), (0, 3, 3))
    contrast = np.clip(0.5 + 0.3 * envelope / envelope.std() * np.linspace(0.25, 1, width), 0, 1)
    texture = np.sin(np.add.outer(np.arange(height), np.arange(width)) * 1.2)
    luminance = (128 + 120 * contrast * texture).astype(np.uint8)
    return np.repeat(luminance[..., None], 3, -1), contrast


def draw_fields(voxel_count, aspect_ratio, rng, size_range=(0.05, 0.25)):
    """Return x, y and size, (3, voxel_count), in frame heights from the center with y upward."""
    x, y = rng.uniform(-0.4, 0.4, (2, voxel_count))
    return np.array([x * aspect_ratio, y, np.exp(rng.uniform(*np.log(size_range), voxel_count))])


def pool_pixels(images, fields):
    """Weight `images` (frame_count, height, width) by each Gaussian; (frame_count, field_count)."""
    _, height, width = images.shape
    x, y, size = fields[..., None, None]
    columns = (np.arange(width) + 0.5 - width / 2) / height
    rows = (height / 2 - np.arange(height)[:, None] - 0.5) / height
    weights = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * size**2)).astype(np.float32)
    return images.reshape(len(images), -1) @ weights.reshape(len(x), -1).T


def convolve_drives(drives, tr=1.0, peak=5.0):
    """Return the response at the onset of each row of `drives`, whose rows last `tr` seconds."""
    step_response = np.cumsum(compute_hrf(peak))
    samples = np.interp(np.arange(0, 70, tr), np.linspace(0, 70, len(step_response)), step_response)
    return fftconvolve(drives, np.diff(samples, prepend=0)[:, None], axes=0)[: len(drives)]


def simulate_voxels(drives, noise_std, rng):
    """Return responses at a TR of 1 s, with AR(1) noise of `noise_std` relative to the signal."""
    signal = convolve_drives(drives - drives.mean(0))
    noise = noise_std * generate_ar1_noise(rng, signal.shape, 0.3)
    return (signal / signal.std(0) + noise).astype(np.float32)
