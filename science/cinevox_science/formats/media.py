"""The kind and the properties of a stimulus file: a video, a sound file or a still image."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats.audio import has_audible_sound, measure_sound_file
from cinevox_science.formats.frame_format import GRAY_LEVEL
from cinevox_science.formats.video import MAX_PIXEL_COUNT, MAX_SECONDS, probe_video
from cinevox_science.formats.video_container import has_video_stream

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP")
_BACKGROUND_COLOR = (GRAY_LEVEL, GRAY_LEVEL, GRAY_LEVEL, 255)


@dataclass(frozen=True)
class MediaInfo:
    """The fields of `VideoInfo` are 0 where they do not apply. `has_sound` is False for a silent
    stream too, and None if that is unknown."""

    kind: Literal["video", "sound", "image"]
    duration: float = 0.0
    width: int = 0
    height: int = 0
    frame_rate: float = 0.0
    has_sound: bool | None = False


def probe_media(
    path: Path, max_pixels: int = MAX_PIXEL_COUNT, max_seconds: float = MAX_SECONDS
) -> MediaInfo:
    """Identify a file by its content, and measure it."""
    with suppress(UnidentifiedImageError):
        height, width, _ = read_image(path, max_pixels).shape
        return MediaInfo("image", width=width, height=height)
    if not has_video_stream(path):
        duration = measure_sound_file(path, max_seconds)
        return MediaInfo("sound", duration, has_sound=has_audible_sound(path, duration))
    info, has_sound = probe_video(path, max_pixels, max_seconds), None
    # Damaged sound fails only the jobs that read it.
    with suppress(InputError):
        has_sound = has_audible_sound(path, info.duration)
    return MediaInfo("video", **asdict(info), has_sound=has_sound)


def probe_media_files(
    files: Iterable[tuple[str, Path]],
    max_pixels: int = MAX_PIXEL_COUNT,
    max_seconds: float = MAX_SECONDS,
) -> list[MediaInfo]:
    """Call `probe_media` for each (name, path). An error starts with the file's name."""
    infos = []
    for name, path in files:
        try:
            infos.append(probe_media(path, max_pixels, max_seconds))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    return infos


def has_modality(modality: str, kind: str, has_sound: bool | None) -> bool:
    """Whether a file of `kind` can have the part that a space reads. If it cannot, the space is at
    its baseline: an image or a silent clip has no sound or speech, and a sound file no picture."""
    return kind != "sound" if modality == "picture" else kind != "image" and has_sound is not False


def probe_timed_media(path: Path) -> MediaInfo:
    """Call `probe_media`, and reject a still image."""
    if (info := probe_media(path)).kind == "image":
        raise InputError(
            f"{path.name} is a still image; expected a video or a sound file. "
            "`predict_amplitudes` takes images."
        )
    return info


def read_image(path: Path, max_pixels: int = MAX_PIXEL_COUNT) -> Array:
    """Return a still image as uint8 RGB (height, width, 3), in its EXIF orientation and on a gray
    background. Raises `UnidentifiedImageError` for another kind of file."""
    with _convert_image_errors(max_pixels), Image.open(path, formats=_IMAGE_FORMATS) as file:
        if file.width * file.height > max_pixels:
            raise Image.DecompressionBombError
        # The further frames of a camera's JPEG file are previews.
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise InputError("The image is animated. Save it as a video, or save one frame.")
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    background = Image.new("RGBA", image.size, _BACKGROUND_COLOR)
    return np.asarray(Image.alpha_composite(background, image.convert("RGBA")).convert("RGB"))


@contextmanager
def _convert_image_errors(max_pixels: int) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError:
        raise InputError(f"The image exceeds the limit of {max_pixels:,} pixels.") from None
    except (UnidentifiedImageError, InputError):
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"The image is damaged or truncated: {error}.") from error
