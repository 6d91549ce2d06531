"""Parses uploads in the sandbox, and writes their values as tiles in the input's directory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from cinevox_science.arrays import Array
from cinevox_science.features.files import FeatureFile, FeatureFileOptions, read_feature_file
from cinevox_science.formats import atlas, media, transcripts  # noqa: F401  (preloaded for the sandbox)
from cinevox_science.formats.recording import ReadOptions
from cinevox_science.timing.reading import RunFile, read_run_file
from cinevox_science.timing.runs import Event
from cinevox_services.storage.arrays import encode_tile

RESPONSE_DTYPE = FEATURE_DTYPE = "<f4"

type TileFile = tuple[Path, tuple[int, ...]]


def convert_recording(
    path: Path,
    options: ReadOptions,
    events: Sequence[Event],
    skipped_volume_count: int,
    confounds: tuple[str, list[str] | None] | None,
) -> RunFile[TileFile]:
    """Call `read_run_file`. Each chunk of the result is the path and the shape of a tile."""
    tile_indices = count()

    def write_tile(chunk: Array) -> TileFile:
        tile_path = path.with_name(f"tile-{next(tile_indices)}")
        tile_path.write_bytes(encode_tile(chunk, RESPONSE_DTYPE))
        return tile_path, chunk.shape

    return read_run_file(path, options, events, skipped_volume_count, confounds, write_tile)


def convert_features(
    path: Path, options: FeatureFileOptions
) -> tuple[Path, tuple[int, ...], FeatureFile]:
    """Call `read_feature_file`. Return a tile's path and shape, and the result without its rows."""
    content, tile_path = read_feature_file(path, options), path.with_name("tile")
    tile_path.write_bytes(encode_tile(content.values, FEATURE_DTYPE))
    return tile_path, content.values.shape, replace(content, values=content.values[:0])
