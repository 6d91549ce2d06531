"""Converting a decoded frame to a `FrameFormat`."""

import av
import numpy as np
from PIL import Image

from cinevox_science.arrays import Array
from cinevox_science.formats.frame_format import FrameFormat
from cinevox_science.formats.video_color import ColorConverter


class FrameResizer:
    """Resizes the frames of one video. Decoding version 1 always converts color before scaling."""

    def __init__(self, frame_format: FrameFormat, decoding_version: int) -> None:
        self._format = frame_format
        side = max(frame_format.size or (2 * (frame_format.shortest_edge or 0),))
        self._converter = ColorConverter(side, decoding_version)
        self._resample = Image.Resampling[frame_format.resample.replace("fast", "bilinear").upper()]

    def resize_frame(self, frame: av.VideoFrame) -> Array:
        """Return `frame` as displayed, in read-only uint8 RGB (height, width, 3)."""
        height, width = self._format.compute_resized_shape(
            *orient_shape(frame.height, frame.width, frame)
        )
        # Scaling first saves time only if it reduces the pixel count.
        scales_first = (
            self._format.resample == "fast" and height * width < frame.height * frame.width
        )
        target_shape = orient_shape(height, width, frame) if scales_first else None
        pixels = _orient_pixels(self._converter.convert_frame(frame, target_shape), frame)
        if pixels.shape[:2] != (height, width):
            pixels = np.asarray(Image.fromarray(pixels).resize((width, height), self._resample))
        crop_height, crop_width = self._format.crop or (height, width)
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
        pixels = pixels[top : top + crop_height, left : left + crop_width].copy()
        pixels.flags.writeable = False
        return pixels


def orient_shape(height: int, width: int, frame: av.VideoFrame) -> tuple[int, int]:
    """Return (height, width), swapped if the display matrix of `frame` swaps the axes."""
    height, width, _ = _orient_pixels(np.empty((height, width, 0)), frame).shape
    return height, width


def _orient_pixels(pixels: Array, frame: av.VideoFrame) -> Array:
    """Rotate and flip `pixels` (height, width, …) according to the frame's display matrix."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The matrix maps (x, y) to (a·x + c·y, b·x + d·y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
