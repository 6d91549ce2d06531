"""A small simulated volume whose regions integrate the stimulus with planted time constants.

Its voxels respond to stimulus contrast, independently of any network.
"""

from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.signal import fftconvolve, lfilter
from scipy.stats import gamma

from cinevox_science.arrays import Array

FRAME_RATE = 5
GRID_SIZE = 3
TR = 1.0
TIME_CONSTANTS = {"instant": 0.0, "short": 2.0, "medium": 4.0, "long": 8.0}
_SHAPE = (16, 22, 8)


class SimulatedSubject:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in _SHAPE), indexing="ij")
        self._mask = x**2 + y**2 + (0.7 * z) ** 2 < 1
        # Regions are ordered from posterior to anterior; x and z encode the visual field.
        self._labels = np.where(self._mask, np.digitize(y, [-0.5, -0.15, 0.15, 0.5]) + 1, 0)
        rows, columns = np.meshgrid(*[np.linspace(1, -1, GRID_SIZE)] * 2, indexing="ij")
        dz, dx = rows[..., None] - z[self._mask], columns[..., None] - x[self._mask]
        self._receptive_fields = np.exp(-(dz**2 + dx**2) / 0.5)

    def write_mask(self, path: Path) -> Path:
        return _save_nifti(self._mask.astype(np.uint8), path)

    def write_atlas(self, path: Path) -> Path:
        return _save_nifti(self._labels.astype(np.uint8), path)

    def write_run(self, path: Path, contrast: Array) -> Path:
        """Write one run, with autocorrelated noise of the same variance as the signal.

        `contrast` has shape (frame_count, 3, 3), at `FRAME_RATE`.
        """
        drive = np.tensordot(contrast, self._receptive_fields, 2)
        filtered_drive, labels = np.zeros_like(drive), self._labels[self._mask]
        for label, tau in enumerate(TIME_CONSTANTS.values(), 1):
            decay, mask = np.exp(-1 / (FRAME_RATE * tau)) if tau else 0.0, labels == label
            filtered_drive[:, mask] = lfilter([1 - decay], [1, -decay], drive[:, mask], 0)
        lags = np.arange(0, 32, 1 / FRAME_RATE)
        hrf = gamma.pdf(lags, 6) - gamma.pdf(lags, 16) / 6
        signal = fftconvolve(filtered_drive, hrf[:, None], axes=0)[
            : len(drive) : round(TR * FRAME_RATE)
        ]
        noise = lfilter([1], [1, -0.3], self._rng.normal(size=signal.shape), 0)
        signal /= np.where(labels > len(TIME_CONSTANTS), np.inf, signal.std(0))
        volumes = np.zeros((*_SHAPE, len(signal)), np.float32)
        volumes[self._mask] = 1000 + 10 * (signal + noise / noise.std()).T
        return _save_nifti(volumes, path)


def _save_nifti(values: Array, path: Path) -> Path:
    affine = np.diag([8.0, 8.0, 8.0, 1.0])
    affine[:3, 3] = -4 * (np.array(_SHAPE) - 1)
    image = nib.Nifti1Image(values, affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = TR
    nib.save(image, path)
    return path
