"""Declarations of the frames that an extractor reads. They are hashable, and import no decoder."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, Self

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError

Resample = Literal["fast", "nearest", "bilinear", "bicubic", "lanczos"]
GRAY_LEVEL = 128
"""The 8-bit level of the screen while no stimulus is presented."""


@dataclass(frozen=True)
class FrameFormat:
    """The geometry of uint8 RGB frames (height, width, 3), applied after rotation.

    Args:
        size: The (height, width) to resize to, regardless of the aspect ratio.
        shortest_edge: Instead of `size`, the length of the shorter side. The aspect ratio is kept,
            and the longer side is rounded down.
        crop: The (height, width) of a center crop of the resized frame.
        resample: `fast` is an antialiased bilinear filter that reduces frames before color
            conversion. The others are Pillow's filters on full-resolution RGB, as in an image
            processor.
    """

    size: tuple[int, int] | None = None
    shortest_edge: int | None = None
    crop: tuple[int, int] | None = None
    resample: Resample = "fast"

    def __post_init__(self) -> None:
        if (self.size is None) == (self.shortest_edge is None):
            raise InputError(f"Expected either `size` or `shortest_edge`; got {self}.")

    @classmethod
    def from_size(cls, size: Self | int) -> Self:
        """Return the format of a square with a side of `size` pixels, or `size` if it is one."""
        return cls((size, size)) if isinstance(size, int) else size

    def compute_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) of a frame after resizing and before cropping."""
        edge, shorter_side = self.shortest_edge or 0, min(height, width)
        shape = self.size or (edge * height // shorter_side, edge * width // shorter_side)
        if self.crop and (self.crop[0] > shape[0] or self.crop[1] > shape[1]):
            raise InputError(f"crop={self.crop} exceeds the resized frame's shape {shape}.")
        return shape


@dataclass(frozen=True)
class FrameRequest:
    """The arguments with which an extractor calls one of the frame methods of `Media`.

    `kind` is `sampled` for `sample_frames`, `weighted` for `iter_weighted_frames` and `timed` for
    `iter_timed_frames`, which has no `rate` (Hz). Sample k is at (k + `phase`) / `rate` seconds.
    """

    kind: Literal["sampled", "weighted", "timed"]
    frame_format: FrameFormat
    rate: int | Fraction = 0
    phase: int | Fraction = 0

    def get_position(self, time: Fraction | float) -> float:
        """Return the first position at or after `time` seconds.

        Positions are the indices of samples or intervals, or seconds for `timed` frames.
        """
        return float(time) if self.kind == "timed" else math.ceil(time * self.rate - self.phase)


@dataclass(frozen=True)
class FrameSelection:
    """The samples of `request` whose `stop` position is above `start` and at most `stop`.

    `duration` is the video's, in seconds; the last interval or timed frame ends there.
    """

    request: FrameRequest
    start: float
    stop: float
    duration: float = math.inf


class Sample(NamedTuple):
    """The frames from position `start` to `stop`, each with its weight.

    A frame is uint8 RGB (height, width, 3). Only a `weighted` request has several per sample, and
    its weights are seconds on screen.
    """

    start: float
    stop: float
    frames: list[tuple[Array, float]]
