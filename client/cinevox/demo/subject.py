"""A simulated subject on the fsaverage5 cortex, with planted memory windows.

Its vertices respond to the films' contrast and loudness, independently of any network. The regions
are geometric, and not anatomical claims.
"""

from importlib.metadata import distribution
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.cifti2.cifti2_axes import BrainModelAxis, LabelAxis, SeriesAxis
from scipy.signal import fftconvolve, lfilter
from scipy.stats import gamma

from cinevox.demo.stimuli import GRID_SIZE, PITCHES_HZ, Array, Film

# The visual regions: rings around the occipital pole, with their time constants in seconds.
TIME_CONSTANTS = {"instant": 0.0, "short": 2.0, "medium": 5.0, "long": 10.0}
REGIONS = (*TIME_CONSTANTS, "auditory", "silent")
_RING_RADII_DEGREES = (26, 39, 50, 60)
_AUDITORY_RADIUS_DEGREES = 18
# In mm, on the right hemisphere's pial surface.
_OCCIPITAL_POLE, _AUDITORY_CENTER = (15, -100, 0), (58, -18, 4)
_TR_SECONDS = 2
# The response is simulated in this many steps a second.
_STEP_RATE = 5
_NOISE_AUTOCORRELATION = 0.3


class SimulatedSubject:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        left, right = (_locate_regions(side) for side in ("left", "right"))
        self._labels, directions = (np.concatenate(pair) for pair in zip(left, right, strict=True))
        vertices = np.arange(len(left[0]))
        left_axis, right_axis = (
            BrainModelAxis.from_surface(vertices, len(vertices), name)
            for name in ("CortexLeft", "CortexRight")
        )
        self._vertex_axis = left_axis + right_axis
        # Tuning and signal amplitude vary smoothly over the cortex.
        waves: Array = np.sin(directions @ rng.normal(0, 5, (3, 4)) + rng.uniform(0, 7, 4))
        rows, columns = np.mgrid[:GRID_SIZE, :GRID_SIZE].reshape(2, -1, 1) * 2 / (GRID_SIZE - 1) - 1
        squared_distances: Array = (rows - waves[:, 0]) ** 2 + (columns - waves[:, 1]) ** 2
        self._patch_weights = np.exp(-squared_distances / 0.5)
        pitches = np.linspace(-1, 1, len(PITCHES_HZ))[:, None]
        self._pitch_weights = np.exp(-((pitches - waves[:, 2]) ** 2) / 0.5)
        self._signal_to_noise = 1.2 + 0.4 * waves[:, 3]

    def write_atlas(self, path: Path) -> Path:
        table = {index: (name, (0.5, 0.5, 0.5, 1)) for index, name in enumerate(REGIONS, 1)}
        axes = LabelAxis(["Simulated regions"], [table]), self._vertex_axis
        nib.Cifti2Image(self._labels[None].astype(np.float32) + 1, axes).to_filename(path)
        return path

    def write_run(self, path: Path, film: Film) -> Path:
        """Write one run. The signal has 0.8 to 1.6 times the standard deviation of the noise."""
        volume_count = len(film.contrast) // _TR_SECONDS
        white_noise = self._rng.standard_normal((volume_count, len(self._labels)), np.float32)
        values = lfilter([1], [1, -_NOISE_AUTOCORRELATION], white_noise, 0)
        values /= values.std()
        sources = [(film.contrast, tau, self._patch_weights) for tau in TIME_CONSTANTS.values()]
        sources.append((film.loudness, 0.0, self._pitch_weights))
        for label, (drive, tau, weights) in enumerate(sources):
            mask = self._labels == label
            signal: Array = _compute_response(drive, tau) @ weights[:, mask]
            values[:, mask] += signal / signal.std(0) * self._signal_to_noise[mask]
        axes = SeriesAxis(0, _TR_SECONDS, volume_count), self._vertex_axis
        nib.Cifti2Image((1000 + 10 * values).astype(np.float32), axes).to_filename(path)
        return path


def _compute_response(drive: Array, tau: float) -> Array:
    """Filter `drive` (second_count, channel_count) with the time constant `tau` in seconds, and
    with the canonical HRF."""
    decay = np.exp(-1 / (_STEP_RATE * tau)) if tau else 0.0
    state = lfilter([1 - decay], [1, -decay], drive.repeat(_STEP_RATE, 0), 0)
    lags = np.arange(0, 32, 1 / _STEP_RATE)
    hrf = gamma.pdf(lags, 6) - gamma.pdf(lags, 16) / 6
    return np.asarray(
        fftconvolve(state, hrf[:, None], axes=0)[: len(state) : _STEP_RATE * _TR_SECONDS]
    )


def _locate_regions(side: str) -> tuple[Array, Array]:
    """Return each vertex's index in `REGIONS`, and its unit vector on the spherical surface."""
    pial, sphere = (_load_coordinates(f"{name}_{side}") for name in ("pial", "sphere"))
    directions: Array = sphere / np.linalg.norm(sphere, axis=1, keepdims=True)

    def compute_angles(center: tuple[float, float, float]) -> Array:
        signs = np.array([-1 if side == "left" else 1, 1, 1])
        offsets: Array = pial - signs * center
        cosines: Array = directions @ directions[np.linalg.norm(offsets, axis=1).argmin()]
        return np.asarray(np.degrees(np.arccos(cosines.clip(-1, 1))))

    labels = np.digitize(compute_angles(_OCCIPITAL_POLE), _RING_RADII_DEGREES)
    labels[labels == len(_RING_RADII_DEGREES)] = REGIONS.index("silent")
    labels[compute_angles(_AUDITORY_CENTER) < _AUDITORY_RADIUS_DEGREES] = REGIONS.index("auditory")
    return labels, directions


def _load_coordinates(surface_name: str) -> Array:
    relative_path = f"nilearn/datasets/data/fsaverage5/{surface_name}.gii.gz"
    path = distribution("nilearn").locate_file(relative_path)
    return np.asarray(nib.GiftiImage.from_filename(str(path)).darrays[0].data, float)
