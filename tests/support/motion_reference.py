"""Motion energy by pymoten, in the order and the units of Cinevox's features."""

import av
import moten
import numpy as np
from moten.io import imagearray2luminance

from cinevox_science.features.gabor_pyramid import LAYER_FREQUENCIES, build_unit_properties

FRAME_SIZE = 96
AMPLITUDE_FLOOR = 0.1
_PARAMETER_NAMES = {
    "centerh": "x",
    "centerv": "y",
    "spatial_env": "size",
    "spatial_freq": "spatial_frequency",
    "temporal_freq": "temporal_frequency",
    "direction": "direction",
}


def list_unit_parameters():
    """Return (unit_count, 6), with the columns of `_PARAMETER_NAMES`, for all layers."""
    layers = [build_unit_properties(layer) for layer in LAYER_FREQUENCIES]
    names = _PARAMETER_NAMES.values()
    return np.vstack([np.column_stack([getattr(x, name) for name in names]) for x in layers])


def read_frames(path, frame_count=None):
    """Return uint8 (frame_count, 96, 96, 3)."""
    with av.open(str(path)) as container:
        frames = zip(range(frame_count or 10**9), container.decode(video=0), strict=False)
        return np.array(
            [
                frame.to_ndarray(width=FRAME_SIZE, height=FRAME_SIZE, format="rgb24")
                for _, frame in frames
            ]
        )


class ReferencePyramid:
    """pymoten's pyramid with the paper's spatial frequencies, for an integer `frame_rate`."""

    def __init__(self, frame_rate, mask_threshold=0.001):
        self.frame_rate = frame_rate
        self.pyramid = moten.pyramids.MotionEnergyPyramid(
            (FRAME_SIZE, FRAME_SIZE), frame_rate, spatial_frequencies=[0, 2, 4, 8, 16, 32]
        )
        # By default pymoten drops the pixels below 0.1% of a filter's peak, which is not separable.
        self.pyramid.mask_threshold = mask_threshold
        filters = {
            tuple(round(parameters[name], 6) for name in _PARAMETER_NAMES): parameters
            for parameters in self.pyramid.filters
        }
        # pymoten's `direction` is that of the impulse response, opposite to the preferred motion.
        units = list_unit_parameters()
        is_directional = (units[:, 3] > 0) & (units[:, 4] > 0)
        units[:, 5] = (units[:, 5] + 180 * is_directional) % 360
        self.filters = [filters.pop(tuple(row)) for row in units.round(6)]
        assert not filters

    def compute_amplitudes(self, frames, stride=1, batch_size=128):
        """Return every `stride`-th filter's amplitude in L*, (frame_count, filter_count).

        pymoten pads with black, and output n is centered on frame n − 1. So the first and the last
        frame are repeated, and the output is advanced by one frame.
        """
        margin, filters = self.frame_rate // 3 + 1, self.filters[::stride]
        lightness = imagearray2luminance(frames, dtype=np.float32)
        lightness = np.pad(lightness, [(margin, margin), (0, 0), (0, 0)], "edge")
        sums = self.pyramid.project_stimulus_batched(
            lightness, filters, output_nonlinearity=lambda x: x, batch_size=batch_size
        )
        gains = {size: self._compute_gain(size) for size in {f.spatial_env for f in filters}}
        # pymoten treats a frame as an impulse. Its display time attenuates high frequencies.
        factors = [
            np.sinc(f.temporal_freq / self.frame_rate) / gains[f.spatial_env] for f in filters
        ]
        return sums[margin + 1 :][: len(frames)] * factors

    def compute_rows(self, frames, **options):
        amplitudes = self.compute_amplitudes(frames, **options)
        return self.average_seconds(np.log1p(amplitudes / AMPLITUDE_FLOOR))

    def average_seconds(self, values):
        return values.reshape(-1, self.frame_rate, values.shape[1]).mean(1)

    def _compute_gain(self, size):
        """Half the sum of the envelope of a central filter."""
        changes = {"spatial_env": size, "spatial_freq": 0, "temporal_freq": 0}
        parameters = {**self.filters[0], "centerh": 0.5, "centerv": 0.5, **changes}
        _, spatial, _, temporal = self.pyramid.get_filter_spatiotemporal_quadratures(parameters)
        return spatial.sum() * temporal.sum() / 2


def correlate_columns(a, b):
    a, b = (x - x.mean(0) for x in (a, b))
    return (a * b).sum(0) / np.sqrt(np.square(a).sum(0) * np.square(b).sum(0))
