"""Synthetic features whose spectrum falls as a power law, as those of natural video do."""

import numpy as np
import torch
from scipy.fft import idct

UNIT_COUNTS = {"block2": 401_408, "block3": 200_704, "block4": 100_352, "block5": 25_088}


def iter_synthetic_features(row_count, unit_count, slope, seed, block_size=8192):
    """Yield float16 blocks (row_count, block_size). The k-th eigenvalue is about k ** -slope."""
    rng = np.random.default_rng(seed)
    amplitudes = np.arange(1, row_count + 1, dtype=np.float32) ** (-slope / 2)
    for start in range(0, unit_count, block_size):
        spectrum = rng.random((min(block_size, unit_count - start), row_count), np.float32) - 0.5
        rows = idct(spectrum * amplitudes, norm="ortho", overwrite_x=True, workers=2)
        yield torch.from_numpy(rows).mul_(100).add_(3).half().numpy().T
