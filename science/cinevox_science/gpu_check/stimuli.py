"""Generated films, and the other input files of the check."""

from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image

from cinevox_science.arrays import Array
from cinevox_science.formats.gates import GATE_SHAPES, write_gates

RUN_SECONDS, RUN_COUNT, CLIP_COUNT = 48, 3, 6
_FRAME_RATE, _SAMPLE_RATE = 25, 16_000


@dataclass(frozen=True)
class InputFiles:
    """Clip k and run k are generated from the seeds RUN_COUNT + k and k."""

    directory: Path

    @property
    def runs(self) -> list[Path]:
        return [self.directory / f"run{index}.mp4" for index in range(RUN_COUNT)]

    @property
    def clips(self) -> list[Path]:
        return [self.directory / f"clip{index}.mp4" for index in range(CLIP_COUNT)]

    @property
    def hd_film(self) -> Path:
        return self.directory / "hd.mp4"

    @property
    def image(self) -> Path:
        return self.directory / "image.png"

    @property
    def gates(self) -> Path:
        return self.directory / "gates.safetensors"

    @property
    def transcript(self) -> Path:
        return self.directory / "words.tsv"

    def write(self, hd_seconds: int) -> None:
        for seed, path in enumerate([*self.runs, *self.clips]):
            _write_film(path, seed, RUN_SECONDS if seed < RUN_COUNT else 2, 96, 64)
        _write_film(self.hd_film, 0, hd_seconds, 1280, 720)
        Image.fromarray(generate_colors(0, 1)[0]).resize((96, 64)).save(self.image)
        rng = np.random.default_rng(0)
        gates = {layer: rng.uniform(-0.002, 0.002, shape) for layer, shape in GATE_SHAPES.items()}
        self.gates.write_bytes(write_gates(gates))
        self.transcript.write_text("onset\tword\n0.2\tA\n0.7\tgenerated\n1.4\ttranscript\n")


def generate_colors(seed: int, seconds: int) -> Array:
    """Return the colors of a film's 2 × 3 panels in each second, as uint8 (seconds, 2, 3, 3)."""
    return np.random.default_rng(seed).integers(32, 192, (seconds, 2, 3, 3), np.uint8)


def _write_film(path: Path, seed: int, seconds: int, width: int, height: int) -> None:
    """A texture drifts over colored panels, and the first panel's color sets a tone's pitch."""
    colors = generate_colors(seed, seconds)
    noise = np.random.default_rng(seed).integers(0, 64, (36, 64, 3), np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((width, height)))
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", _FRAME_RATE, {"preset": "veryfast"})
        audio = container.add_stream("aac", _SAMPLE_RATE, layout="mono")
        video.codec_context.width, video.codec_context.height = width, height
        for second, panels in enumerate(colors):
            image = Image.fromarray(panels).resize((width, height), Image.Resampling.NEAREST)
            for index in range(second * _FRAME_RATE, (second + 1) * _FRAME_RATE):
                pixels = np.asarray(image) + np.roll(texture, index, 1)
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        pitches = 10.0 * colors[:, 0, 0, 0].repeat(_SAMPLE_RATE)
        samples = 0.5 * np.sin(2 * np.pi * pitches.cumsum() / _SAMPLE_RATE)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate = _SAMPLE_RATE
        container.mux([*video.encode(), *audio.encode(frame), *audio.encode()])
