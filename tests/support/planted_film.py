"""A simulated film: a texture that drifts in changing directions, and a tone of changing pitch."""

import av
import numpy as np
from scipy.ndimage import gaussian_filter

FRAME_RATE, FRAME_SIZE, SAMPLE_RATE = 15, 48, 16_000
_PITCHES_HZ = 220 * 2 ** (np.arange(8) / 2)
# One pixel per frame, as (rows, columns), counterclockwise from rightward.
_STEPS = np.array([(0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1)])


def write_planted_film(path, duration_seconds, rng):
    """Return, for each second, the direction in radians and the pitch in octaves above 220 Hz.
    The two change independently, about every 3 s."""
    directions, pitches = (
        rng.integers(8, size=duration_seconds + 1)[np.cumsum(rng.random(duration_seconds) < 1 / 3)]
        for _ in range(2)
    )
    texture = gaussian_filter(rng.normal(size=(FRAME_SIZE, FRAME_SIZE)), 1.2, mode="wrap")
    texture = np.clip(128 + 40 * texture / texture.std(), 0, 255).astype(np.uint8)
    phases = 2 * np.pi * np.cumsum(_PITCHES_HZ[pitches].repeat(SAMPLE_RATE)) / SAMPLE_RATE
    samples = (8000 * np.sin(phases)).astype(np.int16).reshape(duration_seconds, 1, -1)
    offsets = _STEPS[directions].repeat(FRAME_RATE, 0).cumsum(0)
    with av.open(str(path), "w") as container:
        video = container.add_stream("ffv1", rate=FRAME_RATE)
        video.cctx.width = video.cctx.height = FRAME_SIZE
        video.cctx.pix_fmt = "gray"
        audio = container.add_stream("pcm_s16le", rate=SAMPLE_RATE, layout="mono")
        for index, offset in enumerate(offsets):
            frame = av.VideoFrame.from_ndarray(np.roll(texture, offset, (0, 1)), format="gray")
            frame.pts = index
            container.mux(video.encode(frame))
            second, remainder = divmod(index, FRAME_RATE)
            if not remainder:
                sound = av.AudioFrame.from_ndarray(samples[second], "s16", "mono")
                sound.sample_rate, sound.pts = SAMPLE_RATE, second * SAMPLE_RATE
                container.mux(audio.encode(sound))
        container.mux([*video.encode(), *audio.encode()])
    return directions * np.pi / 4, pitches / 2
