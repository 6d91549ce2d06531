"""The arrays and the region table of an alignment."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cinevox_science.alignment.common_space import SubjectResponses
from cinevox_science.alignment.transforms import Transform
from cinevox_science.arrays import Array, Matrix, Sink
from cinevox_science.geometry.regions import Region
from cinevox_science.geometry.space import Space, gather_by_position
from cinevox_science.statistics.inference import compute_nan_mean
from cinevox_science.statistics.tables import Row

type VoxelIsc = Mapping[str, Mapping[str, Array]]
"""By map name and then by subject, (voxel_count,) in that subject's voxels."""


def get_array_suffixes(subjects: Sequence[str]) -> dict[str, str]:
    """Return each subject's part of an array's name: the subject's own name if all are valid in
    URLs and file names, and otherwise the index."""
    is_valid = all(re.fullmatch(r"[A-Za-z0-9_-]{1,50}", subject) for subject in subjects)
    is_valid &= len({subject.lower() for subject in subjects}) == len(subjects)
    return {subject: subject if is_valid else str(i) for i, subject in enumerate(subjects)}


def write_subject_arrays(
    subject: SubjectResponses, transform: Transform, create_sink: Callable[[], Sink]
) -> dict[str, Matrix]:
    """Return the transform's entries (entry_count, 3) as voxel, dimension and value, and the
    aligned responses (volume_count, dimension_count)."""
    matrix, sink = transform.to_sparse_matrix(), create_sink()
    for column in (*matrix.coords, matrix.data):
        sink.append(column.astype(np.float32)[:, None])
    arrays = {"transform": sink.finish()}
    for name, responses in (("aligned_training", subject.training), ("aligned_test", subject.test)):
        if len(responses):
            (sink := create_sink()).append(transform.to_common_space(responses))
            arrays[name] = sink.finish()
    return arrays


def build_group_maps(isc: VoxelIsc, spaces: Mapping[str, Space], union: Space) -> dict[str, Array]:
    """Return each map in `union`: the subjects' mean, and one row per subject."""
    arrays = {}
    for name, maps in isc.items():
        rows = [gather_by_position(union.positions, spaces[s].positions, maps[s]) for s in maps]
        arrays[name] = compute_nan_mean(stacked := np.array(rows, np.float32)).astype(np.float32)
        if name != "isc_change":
            arrays[f"subject_{name}"] = stacked
    return arrays


def build_isc_table(isc: VoxelIsc, regions: Mapping[str, Sequence[Region]]) -> list[Row]:
    """Average each map over a subject's voxels in each region, and then over the subjects.

    It has no standard errors, since every subject's ISC depends on the other subjects' responses.
    """
    values = defaultdict[tuple[str, bool], list[list[float]]](list)
    for subject, subject_regions in regions.items():
        maps = np.array([maps[subject] for maps in isc.values()])
        for region in subject_regions:
            selected = maps[:, region.voxel_indices]
            selected = selected[:, np.isfinite(selected).all(0)]
            if voxel_count := selected.shape[1]:
                values[region.name, region.is_group].append([voxel_count, *selected.mean(1)])
    rows = []
    for (name, is_group), subject_values in values.items():
        mean_count, *means = np.mean(subject_values, 0).tolist()
        row = {"region": name, "group": is_group, "voxels": round(mean_count)}
        rows.append(row | dict(zip(isc, means, strict=True)))
    return rows
