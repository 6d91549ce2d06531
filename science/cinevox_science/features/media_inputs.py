"""The stimuli of `extract_features`: their files, durations and transcripts."""

import hashlib
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path

from cinevox_science.errors import InputError
from cinevox_science.features.extractor import Media
from cinevox_science.features.presentation import Stimulus
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.hashing import hash_file
from cinevox_science.formats.media import MediaInfo, has_modality, probe_timed_media
from cinevox_science.formats.transcripts import read_transcript
from cinevox_science.formats.video import DECODING_VERSION
from cinevox_science.formats.words import TimedWord, encode_words

type FilePath = str | os.PathLike[str]
type Stimuli = FilePath | Iterable[FilePath] | Mapping[str, FilePath | float]
type TranscriptSource = FilePath | tuple[FilePath, float]
type Transcripts = TranscriptSource | Mapping[str, TranscriptSource]


def load_stimuli(
    videos: Stimuli, transcripts: Transcripts | None, spec: FeatureSpec
) -> tuple[dict[str, Media], dict[str, str]]:
    """Return each stimulus and its content hash, by name, after checking that it has the part that
    `spec` reads. The other arguments are those of `extract_features`."""
    sources = _resolve_sources(videos)
    transcript_sources = _resolve_transcripts(transcripts, list(sources))
    stimuli, digests = {}, {}
    for name, source in sources.items():
        if isinstance(source, Path):
            path, info = source, probe_timed_media(source)
            duration, has_frames, has_sound = info.duration, info.kind == "video", info.has_sound
        else:
            path, duration, has_frames, has_sound = Path(os.devnull), source, False, False
        if spec.modality == "picture" and not has_frames:
            raise InputError(f"{spec.name} requires frames, but {name!r} is not a video.")
        if spec.modality == "sound" and has_sound is False:
            raise InputError(
                f"{spec.name} requires sound, but {name!r} has no audio stream, or a silent one."
            )
        words = None
        if spec.modality == "words":
            if name not in transcript_sources:
                raise InputError(f"{spec.name} requires words, but `transcripts` lacks {name!r}.")
            words = _read_words(transcript_sources[name], duration)
        stimuli[name] = Media(path, duration, DECODING_VERSION, words)
        digests[name] = (
            hash_file(source)
            if isinstance(source, Path)
            else hashlib.sha256(encode_words(words or ())).hexdigest()
        )
    return stimuli, digests


def load_presented_stimuli(
    files: Sequence[tuple[str, Path, MediaInfo]],
    image_duration: float | None,
    transcripts: Transcripts | None,
    spec: FeatureSpec,
    decoding_version: int,
) -> list[Stimulus]:
    """Return the stimuli of an experiment as `spec` reads them. `files` have a name each."""
    sources, stimuli = _resolve_transcripts(transcripts, [name for name, _, _ in files]), []
    for name, path, info in files:
        duration, words = info.duration or image_duration or 0.0, None
        is_present = has_modality(spec.modality, info.kind, info.has_sound)
        if spec.modality == "words" and (is_present := is_present or name in sources):
            if name not in sources:
                raise InputError(f"{spec.name} requires words, but `transcripts` lacks {name!r}.")
            words = _read_words(sources[name], duration)
        load_media = partial(Media, path, duration, decoding_version, words) if is_present else None
        stimuli.append(Stimulus(name, duration, info.kind == "image", load_media))
    return stimuli


def _resolve_sources(videos: Stimuli) -> dict[str, Path | float]:
    """Return each stimulus's path, or its duration in seconds if it has no file."""
    if not isinstance(videos, Mapping):
        paths = [Path(videos)] if isinstance(videos, str | os.PathLike) else list(map(Path, videos))
        videos = {path.name: path for path in paths}
        if len(videos) < len(paths):
            ((name, count),) = Counter(path.name for path in paths).most_common(1)
            raise InputError(
                f"`videos` has {count} files named {name!r}; pass a mapping {{name: path}}."
            )
    if not videos:
        raise InputError("`videos` is empty; expected at least one path.")
    sources: dict[str, Path | float] = {}
    for name, source in videos.items():
        if isinstance(source, str | os.PathLike):
            sources[name] = _require_file(source, "videos")
        elif isinstance(source, Real) and 0 < float(source) < math.inf:
            sources[name] = float(source)
        else:
            raise InputError(f"`videos[{name!r}]` is {source!r}; expected a path or a duration.")
    return sources


def _resolve_transcripts(
    transcripts: Transcripts | None, names: list[str]
) -> Mapping[str, TranscriptSource]:
    if transcripts is None or isinstance(transcripts, Mapping):
        return transcripts or {}
    if len(names) > 1 or isinstance(transcripts, list):
        raise InputError(f"`transcripts` must be a mapping {{name: path}}, for {names[:10]}.")
    return {names[0]: transcripts}


def _read_words(source: TranscriptSource, duration: float) -> tuple[TimedWord, ...]:
    file, offset = source if isinstance(source, tuple) else (source, None)
    path = _require_file(file, "transcripts")
    try:
        transcript = read_transcript(path, duration, offset)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from error
    for note in transcript.notes:
        warnings.warn(f"{path.name}: {note}", stacklevel=4)
    return transcript.words


def _require_file(file: FilePath, parameter_name: str) -> Path:
    if not Path(file).is_file():
        raise InputError(f"`{parameter_name}` contains {str(file)!r}, which is not a file.")
    return Path(file)
