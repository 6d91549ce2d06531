"""Feature extraction without a server."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory, TemporaryFile
from typing import IO, Any, get_args

import numpy as np
import torch

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.extraction import extract_baseline, iter_feature_chunks
from cinevox_science.features.extractor import Extractor, ExtractorOptions, Media
from cinevox_science.features.feature_set import FeatureSet, FeatureSource
from cinevox_science.features.media_inputs import FilePath, Stimuli, Transcripts, load_stimuli
from cinevox_science.features.origin import FeatureOrigin
from cinevox_science.features.spec import FeatureSpec, Sampling
from cinevox_science.formats.fingerprint import FRAME_REQUEST, get_or_compute_fingerprint
from cinevox_science.formats.frame_cache import FrameCache
from cinevox_science.formats.hashing import hash_file
from cinevox_science.formats.video import DECODING_VERSION, count_samples
from cinevox_science.progress import Progress, ignore_progress, scale_progress

PRECISIONS = ("fast", "float32")
# The fingerprint of a six-hour video requires 1.3 GB of frames.
_MAX_FRAME_CACHE_BYTES = 2**31


def extract_features(
    videos: Stimuli,
    network: str = "vgg16",
    *,
    transcripts: Transcripts | None = None,
    weights: FilePath | None = None,
    weight_options: Mapping[str, Any] | None = None,
    frame_size: int | None = None,
    sampling: Sampling = "mean",
    layers: Sequence[str] | None = None,
    pooling: str | None = None,
    precision: str = "fast",
    decoding_version: int = DECODING_VERSION,
    progress: Progress = ignore_progress,
) -> FeatureSet:
    """Compute the arrays that the server would store for each video.

    Args:
        videos: A path, several paths (keyed by file name), or a mapping {name: path}. Sound
            files are accepted, and with a transcript so is a duration (seconds) for a path.
        network: A registered name, such as `vgg16`, `timm:NAME` or `hf:REPOSITORY`. With
            `weights`, an architecture: `process-memory` or `c3d`.
        transcripts: For a `transcript:` space: {name: path} of subtitles or tables of words, or
            one path for one video. `(path, offset)` adds `offset` seconds to every time.
        weights: The path of gate weights or of a C3D checkpoint.
        weight_options: `channels` and `mean`, to override a C3D checkpoint's preprocessing.
        frame_size: The frame side in pixels; the network's default if None.
        sampling: For image and recurrent networks: `mean` averages each row over its second,
            and `point` reads the frame at its start.
        layers: The layers to extract; by default all, or four of a transformer's.
        pooling: For transformers: the grid over which patches are averaged, `4x4` by default.
        precision: `fast` (networks compute in bfloat16 and int8, and store float16) or `float32`.
        decoding_version: An earlier one reproduces the frames of a model that was fitted with it.
        progress: Called with the completed fraction.

    Returns:
        Arrays (row_count, unit_count) by video and layer. They are column-major memory maps of a
        file in `TMPDIR`, which is deleted when the last of them is released.
    """
    if precision not in PRECISIONS:
        raise InputError(f"`precision` is {precision!r}; expected one of {PRECISIONS}.")
    if sampling not in get_args(Sampling):
        raise InputError(f"`sampling` is {sampling!r}; expected one of {get_args(Sampling)}.")
    if not 1 <= decoding_version <= DECODING_VERSION:
        raise InputError(
            f"`decoding_version` is {decoding_version}; this release has 1 to {DECODING_VERSION}."
        )
    with _import_network(network, weights, weight_options or {}) as (spec, weights_path):
        media, digests = load_stimuli(videos, transcripts, spec)
        media = {name: replace(m, decoding_version=decoding_version) for name, m in media.items()}
        layers = spec.resolve_layers([layers] if isinstance(layers, str) else layers)
        frame_size, sampling = spec.resolve_frame_size(frame_size), spec.resolve_sampling(sampling)
        pooling = spec.resolve_pooling(pooling)
        options = ExtractorOptions(
            spec.variant, weights_path, precision, frame_size, sampling, tuple(layers), pooling
        )
        extractor, origin = _load_extractor(spec, options, decoding_version)
        weights_content = np.memmap(weights_path, np.uint8, "r") if weights_path else None
        baseline = extract_baseline(extractor, layers)
        row_counts = {name: count_samples(m.duration, spec.rate) for name, m in media.items()}
        edges = np.cumsum([0, *row_counts.values()]) / sum(row_counts.values())
        with TemporaryFile() as file:
            # `FeatureSet` finds the fingerprints in their cache while this list references them.
            extents, fingerprints = {}, list[Array | None]()
            for name, start, stop in zip(media, edges, edges[1:], strict=False):
                video_progress = scale_progress(progress, start, stop)
                with _share_decoding(media[name], digests[name], fingerprints) as video:
                    chunks = iter_feature_chunks(
                        extractor, video, layers, spec.rate, progress=video_progress
                    )
                    extents[name] = _write_columns(file, chunks, layers, row_counts[name])
            file.flush()
            content = np.memmap(file, np.uint8)
    values = {
        name: {
            layer: content[extent].view(extractor.storage_dtype).reshape(-1, row_counts[name]).T
            for layer, extent in extents[name].items()
        }
        for name in media
    }
    return FeatureSet(
        values,
        rate=spec.rate,
        offset=spec.get_row_offset(sampling),
        baseline=baseline,
        durations={name: video.duration for name, video in media.items()},
        digests=digests,
        origin=str(origin),
        retains_all_components=spec.retains_all_components,
        source=FeatureSource(spec, extractor, media, weights_content),
    )


def restore_extractor(
    origin: FeatureOrigin, layers: Sequence[str], weights: Array | None
) -> tuple[FeatureSpec, Extractor]:
    """Load the extractor that `origin` describes. `weights` is that of its `FeatureSource`."""
    if origin.weights_sha256 and weights is None:
        raise InputError(
            f"The model lacks the weights of {origin.network} (SHA-256 {origin.weights_sha256}). "
            "Fit and save it again."
        )
    with NamedTemporaryFile(suffix=".safetensors") as file:
        if weights is not None:
            weights.tofile(file.name)
        source = None if weights is None else file.name
        with _import_network(origin.network, source, {}) as (spec, path):
            options = ExtractorOptions(
                spec.variant,
                path,
                origin.precision,
                origin.frame_size,
                origin.sampling,
                tuple(layers),
                origin.pooling,
            )
            extractor, actual = _load_extractor(spec, options, origin.decoding_version)
    if actual != origin:
        raise InputError(f"The extractor here is {actual}; the model's was {origin}.")
    return spec, extractor


@contextmanager
def _import_network(
    network: str, weights: FilePath | None, weight_options: Mapping[str, Any]
) -> Iterator[tuple[FeatureSpec, Path | None]]:
    """Yield the spec and, if there are `weights`, a temporary file with their converted form."""
    if not weights:
        yield registry.get_built_in_spec(network), None
        return
    with TemporaryDirectory() as directory:
        path = Path(directory, "weights")
        spec, notes = registry.import_weights(network, Path(weights), weight_options, path)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        yield spec, path


def _load_extractor(
    spec: FeatureSpec, options: ExtractorOptions, decoding_version: int
) -> tuple[Extractor, FeatureOrigin]:
    extractor = registry.load_extractor(spec.architecture, options)
    return extractor, FeatureOrigin(
        spec.name,
        extractor.provenance.source,
        hash_file(options.weights) if options.weights else None,
        options.frame_size,
        options.precision,
        decoding_version,
        options.sampling,
        options.pooling,
    )


@contextmanager
def _share_decoding(media: Media, digest: str, fingerprints: list[Array | None]) -> Iterator[Media]:
    """Yield `media` with a frame cache, and append the fingerprint of its decoded frames."""
    with TemporaryDirectory() as directory:
        cache = FrameCache(Path(directory), "video", _MAX_FRAME_CACHE_BYTES, (FRAME_REQUEST,))
        yield (media := replace(media, frame_cache=cache))
        if cache.get_path(FRAME_REQUEST).exists():
            frames = media.sample_frames(FRAME_REQUEST.rate, FRAME_REQUEST.frame_format)
            fingerprints.append(
                get_or_compute_fingerprint(media.path, media.duration, digest, frames)
            )


def _write_columns(
    output: IO[bytes], chunks: Iterable[dict[str, Array]], layers: Sequence[str], row_count: int
) -> dict[str, slice]:
    """Append each layer to `output` in column-major order, and return its byte range.

    The rows are spooled first: written in place, every chunk would rewrite most of the pages.
    """
    extents = {}
    with ExitStack() as stack:
        spools = {layer: stack.enter_context(TemporaryFile()) for layer in layers}
        for chunk in chunks:
            for layer, spool in spools.items():
                spool.write(chunk[layer].data)
        for layer, spool in spools.items():
            spool.flush()
            rows = np.memmap(spool, chunk[layer].dtype).reshape(row_count, -1)
            extents[layer] = slice(output.tell(), output.tell() + rows.nbytes)
            for columns in iter_column_blocks(rows.shape[1], row_count):
                output.write(torch.from_numpy(rows[:, columns]).T.contiguous().numpy().data)
            spool.close()
    return extents
