"""The interface that a feature space implements. It imports no torch."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.spec import FeatureSpec, Sampling
from cinevox_science.formats.frame_format import FrameFormat, FrameRequest, FrameSelection, Sample
from cinevox_science.formats.words import TimedWord

if TYPE_CHECKING:
    from cinevox_science.formats.frame_cache import FrameCache

type WeightedFrames = list[tuple[Array, float]]
"""The uint8 frames (height, width, 3) of one interval, each with its seconds on screen."""
type TimedFrame = tuple[Array, float, float]
"""A uint8 frame (height, width, 3), and the start and the end of its display in seconds."""


@dataclass(frozen=True)
class ExtractorOptions:
    """`weights` is a file written by `convert_weights`; `frame_size` is in pixels.

    `sampling` is the result of `FeatureSpec.resolve_sampling`, `layers` of `resolve_layers` and
    `pooling` of `resolve_pooling`. An extractor may also yield layers that were not requested.
    """

    variant: str = ""
    weights: Path | None = None
    precision: str = "fast"
    frame_size: int | None = None
    sampling: Sampling = "point"
    layers: tuple[str, ...] = ()
    pooling: str | None = None


@dataclass(frozen=True)
class ExtractorProvenance:
    """`source` names the pretrained weights, and `precisions` the dtypes of the computation."""

    source: str = ""
    precisions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Media:
    """A media file, its `duration` in seconds, and the version of decoding to reproduce.

    `words` is its transcript, if it has one. A stimulus that has only a transcript has no file at
    `path`. `frame_cache` shares the decoding with other readers, and `worker_count` overrides the
    number of segments that are decoded at once; neither changes the frames.

    The methods import PyAV on first use, so that analyses of arrays run without it.
    """

    path: Path
    duration: float
    decoding_version: int
    words: tuple[TimedWord, ...] | None = field(default=None, repr=False)
    frame_cache: "FrameCache | None" = field(default=None, compare=False)
    worker_count: int | None = field(default=None, compare=False)

    def count_samples(self, rate: float) -> int:
        """Count the times 0, 1 / rate, … seconds that are within the duration."""
        from cinevox_science.formats.video import count_samples

        return count_samples(self.duration, rate)

    def sample_frames(
        self,
        rate: int | Fraction,
        frame_size: FrameFormat | int,
        start: int = 0,
        stop: int | None = None,
        phase: int | Fraction = 0,
    ) -> Iterator[Array]:
        """Yield the frame at (index + `phase`) / `rate` seconds, for indices `start` to `stop`.

        Frames are read-only uint8 RGB (height, width, 3). An integer `frame_size` is the side of a
        square. `phase` is in [0, 1). By default the samples end with the duration.
        """
        request = FrameRequest("sampled", FrameFormat.from_size(frame_size), rate, phase)
        return (sample.frames[0][0] for sample in self._iter_samples(request, start, stop))

    def iter_weighted_frames(
        self, rate: int, frame_size: FrameFormat | int, start: int = 0
    ) -> Iterator[WeightedFrames]:
        """Yield the frames that represent each interval of 1 / `rate` seconds, from index `start`.

        Continuous motion has one frame per interval, and each abrupt change adds one.
        """
        request = FrameRequest("weighted", FrameFormat.from_size(frame_size), rate)
        return (sample.frames for sample in self._iter_samples(request, start))

    def iter_timed_frames(
        self, frame_size: FrameFormat | int, start_time: float = 0.0
    ) -> Iterator[TimedFrame]:
        """Yield every frame whose display ends after `start_time` seconds.

        The display intervals are not empty, and partition 0 to `duration` seconds.
        """
        samples = self._iter_samples(
            FrameRequest("timed", FrameFormat.from_size(frame_size)), start_time
        )
        return ((sample.frames[0][0], sample.start, sample.stop) for sample in samples)

    def iter_audio(self, rate: int, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield the mono samples `start` to `stop` in consecutive float32 blocks of any length.

        Sample k is at k / `rate` seconds, and `stop` defaults to round(duration * rate). Samples
        outside the duration, including those at negative indices, are 0.
        """
        from cinevox_science.formats.audio import iter_samples

        return iter_samples(self.path, self.duration, rate, start, stop)

    def get_words(self) -> tuple[TimedWord, ...]:
        """Return the transcript's words in order of onset."""
        if self.words is None:
            raise InputError(
                f"{self.path.name} has no transcript. Pass `transcripts` to `extract_features`."
            )
        return self.words

    def _select_frames(self, request: FrameRequest) -> FrameSelection:
        """Select all samples of `request` that are within the duration."""
        stop = self.duration
        if request.kind != "timed":
            shifted = replace(self, duration=self.duration - request.phase / request.rate)
            stop = shifted.count_samples(float(request.rate))
        return FrameSelection(request, 0, stop, self.duration)

    def _iter_samples(
        self, request: FrameRequest, start: float, stop: int | None = None
    ) -> Iterator[Sample]:
        from cinevox_science.formats import frame_cache, frame_pipeline

        selection, cache = self._select_frames(request), self.frame_cache
        selection = replace(selection, start=start, stop=selection.stop if stop is None else stop)
        version, worker_count = self.decoding_version, self.worker_count
        if cache is None:
            samples = frame_pipeline.iter_samples(self.path, [selection], version, worker_count)
            return (sample for _, sample in samples)
        pending = [self._select_frames(pending) for pending in cache.pending_requests]
        return frame_cache.iter_shared_samples(
            self.path, selection, version, cache, pending, worker_count
        )


@dataclass
class ExtractionCheckpoint:
    """The number of rows extracted so far, and the extractor's state (tensors) after them."""

    row_count: int = 0
    state: Any = None


class Extractor(Protocol):
    """Computes one feature space. Subclass it to inherit the attributes' defaults.

    An extractor that implements `ExtractorOptions.sampling` sets `sampling` to it.
    """

    provenance: ExtractorProvenance = ExtractorProvenance()
    storage_dtype: DTypeLike = np.float32
    sampling: Sampling = "point"

    @abstractmethod
    def iter_chunks(
        self, media: Media, checkpoint: ExtractionCheckpoint
    ) -> Iterable[Mapping[str, ArrayLike]]:
        """Yield consecutive chunks {layer: (row_count, unit_count)}, as arrays or tensors.

        The row counts must sum to `media.count_samples(spec.rate)`. Further axes are
        flattened in C order. A resumable extractor starts at `checkpoint`, and advances it before
        each yield. Others ignore it.
        """

    @abstractmethod
    def compute_baseline(self) -> Mapping[str, ArrayLike]:
        """Return the features {layer: (1, unit_count)} while no stimulus is presented."""


@dataclass(frozen=True)
class FeatureSpace:
    """The object that a feature space registers.

    Args:
        get_spec: Returns the specification of a variant ("" for none).
        load_extractor: Creates the extractor.
        convert_weights: Only if users supply the weights: validates their file, given the import
            options, and returns the content of `ExtractorOptions.weights` and notes.
        get_frame_request: Returns the frames that the extractor will read, without loading its
            weights (`options.weights` is None), or None if it reads none. Optional: it lets
            several spaces share one decoding of a video.
    """

    get_spec: Callable[[str], FeatureSpec]
    load_extractor: Callable[[ExtractorOptions], Extractor]
    convert_weights: Callable[[Path, Mapping[str, Any]], tuple[bytes, list[str]]] | None = None
    get_frame_request: Callable[[ExtractorOptions], FrameRequest | None] | None = None
