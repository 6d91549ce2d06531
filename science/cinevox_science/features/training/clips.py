"""Labeled training clips, and a cache of their frames or features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats.video import count_samples, sample_frames

_CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Clip:
    """`duration` is in seconds."""

    name: str
    path: Path
    duration: float
    label: str

    def count_frames(self, rate: int) -> int:
        return count_samples(self.duration, rate)

    def iter_frames(self, rate: int, frame_size: int) -> Iterator[Array]:
        """Yield `rate` frames per second, as uint8 (frame_size, frame_size, 3)."""
        try:
            yield from sample_frames(self.path, rate, frame_size, self.count_frames(rate))
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error


class ClipCache[T]:
    """Caches per-frame values between epochs, up to 2 GiB. Other clips are computed again."""

    def __init__(
        self, compute: Callable[[Clip], Iterator[T]], rate: int, count_bytes: Callable[[T], int]
    ) -> None:
        self._compute, self._rate, self._count_bytes = compute, rate, count_bytes
        self._values, self._free_bytes = dict[Path, list[T]](), _CACHE_BYTES

    def iter_values(self, clip: Clip) -> Iterator[T]:
        if clip.path not in self._values:
            first_value = next(values := self._compute(clip))
            byte_count = clip.count_frames(self._rate) * self._count_bytes(first_value)
            if byte_count > self._free_bytes:
                return chain([first_value], values)
            self._free_bytes -= byte_count
            self._values[clip.path] = [first_value, *values]
        return iter(self._values[clip.path])
