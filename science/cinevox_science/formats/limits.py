"""Size limits of recordings, checked on a file's declared shape before its values are read."""

from dataclasses import dataclass

from cinevox_science.errors import InputError

MAX_GRID_VOXEL_COUNT = 2**26
# GIFTI and MAT v5 cannot be read incrementally.
MAX_IN_MEMORY_BYTES = 8 * 10**8


@dataclass(frozen=True)
class Limits:
    """`max_bytes` bounds the values as float32, whatever their compression."""

    max_voxel_count: int = 2_000_000
    max_volume_count: int = 50_000
    max_bytes: int = 50 * 10**9

    def check_size(self, volume_count: int, voxel_count: int) -> None:
        if voxel_count > self.max_voxel_count:
            raise InputError(
                f"The recording has {voxel_count:,} voxels; the limit is {self.max_voxel_count:,}. "
                "Mask it, or send a `mask` with a NIfTI file."
            )
        if volume_count > self.max_volume_count:
            raise InputError(
                f"The recording has {volume_count:,} volumes; the limit is "
                f"{self.max_volume_count:,}."
            )
        if (byte_count := 4 * volume_count * voxel_count) > self.max_bytes:
            raise InputError(
                f"As float32, {volume_count:,} volumes of {voxel_count:,} voxels require "
                f"{byte_count:,} bytes; the limit is {self.max_bytes:,}."
            )

    def check_matrix_size(self, row_count: int, column_count: int) -> None:
        """Check a matrix whose time axis is unknown, in its more permissive orientation."""
        self.check_size(
            *sorted((row_count, column_count), reverse=self.max_volume_count > self.max_voxel_count)
        )


def check_in_memory_size(value_count: int, format_name: str, alternative_format: str) -> None:
    if 4 * value_count > MAX_IN_MEMORY_BYTES:
        raise InputError(
            f"The file contains {value_count:,} values; the limit for {format_name} is "
            f"{MAX_IN_MEMORY_BYTES // 4:,}. Save it as {alternative_format}."
        )
