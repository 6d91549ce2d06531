"""Generated films, whose picture and sound vary independently."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

GRID_SIZE = 3
PITCHES_HZ = (300, 900, 2700)
_FRAME_SIZE = 96
_STRIPE_PIXELS = 16
_SAMPLE_RATE = 16_000
# A network computes a repeated frame once, so this bounds the time of feature extraction.
_STEP_SECONDS = 2
_CHANGE_PROBABILITY = 0.6


@dataclass(frozen=True)
class Film:
    """`contrast` (second_count, patch_count) and `loudness` (second_count, pitch_count) are from 0
    to 1, and constant within each second."""

    contrast: Array
    loudness: Array

    @classmethod
    def generate(cls, second_count: int, rng: np.random.Generator) -> Film:
        return cls(
            _generate_scenes(second_count, GRID_SIZE**2, [0, 0, 0.5, 1], rng),
            _generate_scenes(second_count, len(PITCHES_HZ), [0, 1], rng),
        )

    def write_video(self, path: Path) -> Path:
        """Write a grid of gratings with a chord, at one frame a second."""
        rows, columns = np.mgrid[:_FRAME_SIZE, :_FRAME_SIZE]
        row_cells, column_cells = (
            rows * GRID_SIZE // _FRAME_SIZE,
            columns * GRID_SIZE // _FRAME_SIZE,
        )
        grating: Array = np.sin(2 * np.pi * (rows + columns) / _STRIPE_PIXELS)
        pixel_contrast: Array = self.contrast[:, GRID_SIZE * row_cells + column_cells]
        frames = (128 + 120 * pixel_contrast * grating).astype(np.uint8)
        phases: Array = np.outer(PITCHES_HZ, np.arange(_SAMPLE_RATE)) * (2 * np.pi / _SAMPLE_RATE)
        samples = (self.loudness @ (0.05 * np.sin(phases))).astype(np.float32)
        with av.open(str(path), "w") as container:
            # Lossless encoding keeps repeated frames identical.
            video = container.add_stream("libx264", rate=1, options={"qp": "0"})
            video.codec_context.width = video.codec_context.height = _FRAME_SIZE
            audio = container.add_stream("aac", _SAMPLE_RATE, {"aac_coder": "fast"}, layout="mono")
            for pixels, second_samples in zip(frames, samples, strict=True):
                sound = av.AudioFrame.from_ndarray(second_samples[None], "fltp", "mono")
                sound.sample_rate = _SAMPLE_RATE
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="gray")))
                container.mux(audio.encode(sound))
            container.mux([*video.encode(), *audio.encode()])
        return path


def _generate_scenes(
    second_count: int, channel_count: int, levels: list[float], rng: np.random.Generator
) -> Array:
    """Return (second_count, channel_count). Each channel draws a new level at random times."""
    step_count = second_count // _STEP_SECONDS
    has_change = rng.random((step_count, channel_count)) < _CHANGE_PROBABILITY
    draws = rng.choice(levels, (step_count + 1, channel_count))
    return np.take_along_axis(draws, np.cumsum(has_change, 0, int), 0).repeat(_STEP_SECONDS, 0)
