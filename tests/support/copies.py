"""Montages of the public action clips, and altered copies of them."""

import av
import numpy as np
from PIL import Image

from cinevox_science.formats.fingerprint import compute_fingerprint
from cinevox_science.formats.media import probe_media
from cinevox_science.timing.runs import Event, Run
from tests.support.videos import write_video

CLIP_FRAME_RATE = 15


def load_clip(path, size=(96, 72)):
    with av.open(str(path)) as container:
        width, height = size
        frames = container.decode(video=0)
        return [frame.to_ndarray(format="rgb24", width=width, height=height) for frame in frames]


def generate_block_frames(seed, frame_count):
    """Generate frames (32, 32, 3) of 4 × 4 random colors."""
    colors = np.random.default_rng(seed).integers(0, 256, (frame_count, 4, 4, 3), np.uint8)
    return list(colors.repeat(8, 1).repeat(8, 2))


def resize_frames(frames, size):
    return [np.asarray(Image.fromarray(frame).resize(size)) for frame in frames]


def resample_frames(frames, rate):
    indices = np.arange(len(frames) * rate // CLIP_FRAME_RATE) * CLIP_FRAME_RATE // rate
    return [frames[index] for index in indices], rate


def add_bars(frames, rows, columns):
    return [np.pad(frame, ((rows, rows), (columns, columns), (0, 0))) for frame in frames]


# Each returns the arguments of `write_video`: the frames, and their rate.
ALTERATIONS = {
    "re-encoded": lambda frames: (frames, CLIP_FRAME_RATE),
    "rescaled": lambda frames: (resize_frames(frames, (64, 64)), CLIP_FRAME_RATE),
    "24 Hz": lambda frames: resample_frames(frames, 24),
    "10 Hz": lambda frames: resample_frames(frames, 10),
    "color range": lambda frames: (
        [(16 + frame * (219 / 255)).astype(np.uint8) for frame in frames],
        CLIP_FRAME_RATE,
    ),
    "letterbox": lambda frames: (add_bars(frames, 12, 0), CLIP_FRAME_RATE),
    "pillarbox": lambda frames: (add_bars(frames, 0, 17), CLIP_FRAME_RATE),
    "offset 0.07 s": lambda frames: (frames[1:], CLIP_FRAME_RATE),
    "offset 2.47 s": lambda frames: (frames[37:], CLIP_FRAME_RATE),
}


def load_run(path):
    """Return a run that shows the entire stimulus at `path`, with a TR of 1 s."""
    duration = probe_media(path).duration
    return build_run(path.stem, compute_fingerprint(path, duration), duration)


def build_run(video, fingerprint, duration):
    events = (Event(video, 0, 0, duration),)
    return Run(video, 1.0, int(duration), events, fingerprints={video: fingerprint})


def write_run(path, frames, rate=CLIP_FRAME_RATE, crf=28):
    return load_run(write_video(path, frames, rate, crf=str(crf), preset="veryfast"))
