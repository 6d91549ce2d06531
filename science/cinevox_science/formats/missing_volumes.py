"""Volumes that contain no finite value. One such volume would exclude every voxel from a fit."""

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError

_MAX_LISTED_COUNT = 10


class MissingVolumeDetector:
    """Accumulates per-volume statistics over chunks that are consecutive along `axis`."""

    def __init__(self, volume_count: int, axis: int) -> None:
        self._axis = axis
        self._next_volume_index = 0
        self._finite_counts = np.zeros(volume_count, np.int64)
        self._signal_mask = np.zeros(volume_count, bool)

    def add_chunk(self, chunk: Array) -> None:
        """`chunk` has shape (volume_count, voxel_count)."""
        volume_slice = slice(self._next_volume_index, self._next_volume_index + len(chunk))
        if self._axis == 0:
            self._next_volume_index = volume_slice.stop
        finite_mask = np.isfinite(chunk)
        self._finite_counts[volume_slice] += finite_mask.sum(axis=1)
        self._signal_mask[volume_slice] |= (finite_mask & (chunk != 0)).any(axis=1)

    def check_volumes(self, used_indices: range) -> list[str]:
        """Reject missing volumes in `used_indices`, and return notes on the others."""
        if not self._finite_counts.any():
            raise InputError(
                f"Every value in the recording's {len(self._finite_counts):,} volumes is NaN or "
                "infinite. Check the file and `mask`."
            )
        # In an unmasked image, a missing volume can still be 0 outside the brain.
        missing_mask = ~self._signal_mask & (self._finite_counts < self._finite_counts.max())
        missing_indices = np.flatnonzero(missing_mask).tolist()
        if invalid_indices := [index for index in missing_indices if index in used_indices]:
            raise InputError(
                f"{_format_volumes(invalid_indices)}, which would exclude every voxel. Interpolate "
                "censored volumes and list them in `confounds`, or set `skip` for leading ones."
            )
        note = f"{_format_volumes(missing_indices)}; they are not used."
        return [note] if missing_indices else []


def _format_volumes(indices: list[int]) -> str:
    listing = ", ".join(map(str, indices[:_MAX_LISTED_COUNT]))
    if len(indices) > _MAX_LISTED_COUNT:
        listing += f" and {len(indices) - _MAX_LISTED_COUNT:,} more"
    subject = "volume at index" if len(indices) == 1 else "volumes at indices"
    return f"The values of the {subject} {listing} (from 0) are NaN or infinite"
