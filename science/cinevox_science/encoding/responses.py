"""Preprocessed training responses that several fits share."""

from collections.abc import Hashable

from cinevox_science.arrays import Array, iter_column_blocks
from cinevox_science.encoding.preprocessing import PreprocessedRepeats
from cinevox_science.encoding.smoothing import TemporaryFileSink


class ResponseCache:
    """Keeps each repeat group's mean z-scores in a temporary file, so that they are read and
    preprocessed once. One cache serves the fits of one subject with one value of `detrend`."""

    def __init__(self) -> None:
        self._means: dict[Hashable, Array] = {}

    def get_mean(self, group: PreprocessedRepeats, ignores_missing: bool) -> Array:
        """Return `group.read_mean` of all voxels as a memory map, (volume_count, voxel_count)."""
        repeats = group.repeat_group.repeats
        key = (
            ignores_missing,
            *((r.run, r.run.source, r.volume_positions.tobytes()) for r in repeats),
        )
        if key not in self._means:
            sink, row_count = TemporaryFileSink(), max(r.run.volume_count for r in repeats)
            for block in iter_column_blocks(group.voxel_count, row_count):
                sink.append(group.read_mean(block, ignores_missing))
            self._means[key] = sink.finish()
        return self._means[key]
