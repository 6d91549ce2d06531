"""FreeSurfer annotation files, in which a vertex's label is the packed RGB of a color table row."""

from pathlib import Path

import numpy as np
from nibabel.freesurfer.io import read_annot

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError


def read_annotation(path: Path) -> tuple[Array, dict[int, str]]:
    """Return each vertex's color table index, −1 if it has none, and the names by index.

    nibabel's own indices are not used: they assign a color that is not in the table to a
    neighboring row, and do not match its list of names if the table's indices have gaps.
    """
    try:
        vertex_colors, color_table, encoded_names = read_annot(path, orig_ids=True)
    except MemoryError:
        raise
    except Exception as error:  # nibabel raises plain Exception for an invalid color table.
        raise InputError(f"The annot file is corrupt or truncated: {error}") from error
    decoded_names = [name.decode(errors="replace") for name in encoded_names]
    name_count, indices = len(decoded_names), np.arange(len(color_table))
    if len(indices) != name_count:
        # Gaps are rows of zeros, as is the usual black entry at index 0.
        indices = np.flatnonzero(color_table.any(axis=1))
        if len(indices) < name_count:
            indices = np.union1d([0], indices)
    if len(indices) != name_count:
        raise InputError(f"The annot file has {name_count} names for {len(indices)} colors.")
    names = dict(zip(indices.tolist(), decoded_names, strict=True))
    colors, color_indices = np.unique(vertex_colors, return_inverse=True)
    labels = np.full(len(colors), -1)
    for color_index, color in enumerate(colors):
        matches = indices[color_table[indices, 4] == color] if color else []
        if len(matches) > 1:
            raise InputError(
                f"The annot file assigns {names[matches[0]]!r} and {names[matches[1]]!r} the same "
                "color, so their vertices cannot be distinguished. Assign distinct colors."
            )
        labels[color_index] = matches[0] if len(matches) else -1
    return labels[color_indices], names
