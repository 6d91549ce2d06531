"""The geometry and the normalization that an image or video processor applies."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cinevox_science.errors import InputError
from cinevox_science.formats.frame_format import FrameFormat, Resample

# By the value of Pillow's `Resampling`.
_FILTERS: dict[int, Resample] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# From this size, processors with a `crop_pct` stretch the frame instead of cropping it.
_MIN_STRETCHED_SIZE = 384


@dataclass(frozen=True)
class Preprocessing:
    """`frame_format` gives square frames. `mean` and `std` are per channel, on a 0–1 scale."""

    frame_format: FrameFormat
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_processor(cls, processor: Any) -> Self:
        """Read a processor of transformers, whose attributes include its class's defaults."""
        scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        statistics = (processor.image_mean, processor.image_std)
        mean, std = (
            tuple((np.broadcast_to(values, 3) / scale).tolist())
            for values in (statistics if processor.do_normalize else (0, 1))
        )
        return cls(_read_frame_format(processor), mean, std)

    @property
    def frame_size(self) -> int:
        return (self.frame_format.crop or self.frame_format.compute_resized_shape(1, 1))[0]

    @property
    def spec_fields(self) -> dict[str, Any]:
        """The fields of `FeatureSpec` that the preprocessing determines."""
        return {
            "frame_size": self.frame_size,
            "frame_sizes": (self.frame_size,),
            "keeps_aspect_ratio": self.frame_format.size is None,
            "crop_fraction": self.frame_size / self.frame_format.compute_resized_shape(1, 1)[0],
        }

    def describe_steps(self) -> str:
        """Return a sentence of the methods text."""
        frame_format, size = self.frame_format, self.frame_size
        side = frame_format.compute_resized_shape(1, 1)[0]
        target = f"{side} × {side}" if frame_format.size else f"a shorter side of {side}"
        crop = f", cropped to the central {size} × {size} pixels" if frame_format.crop else ""
        return (
            f"As the model's configuration specifies, frames were resized to {target} pixels "
            f"({frame_format.resample}){crop} and normalized."
        )


def _read_frame_format(processor: Any) -> FrameFormat:
    size, crop_size = dict(processor.size or {}), dict(processor.crop_size or {})
    shape = (size["height"], size["width"]) if "height" in size else None
    edge, crop = size.get("shortest_edge"), None
    if processor.do_center_crop and "height" in crop_size:
        crop = crop_size["height"], crop_size["width"]
    if edge and (crop_fraction := getattr(processor, "crop_pct", None)):
        if edge < _MIN_STRETCHED_SIZE:
            edge, crop = int(edge / crop_fraction), (edge, edge)
        else:
            edge, shape = None, (edge, edge)
    # Without a crop, scaling to `edge` gives frames of the video's own aspect ratio.
    output_shape, resized_shape = crop or shape, shape or (edge or 0, edge or 0)
    is_square = output_shape and all(h == w for h, w in (output_shape, resized_shape))
    is_padded = crop and crop[0] > resized_shape[0]
    resample = _FILTERS.get(processor.resample)
    if not (processor.do_resize and is_square and resample) or is_padded:
        raise InputError(
            f"{type(processor).__name__} must resize frames to a square, or crop one from them; "
            f"got do_resize={processor.do_resize}, {size=}, {crop=}, resample={processor.resample}."
        )
    return FrameFormat(shape, None if shape else edge, None if crop == shape else crop, resample)
