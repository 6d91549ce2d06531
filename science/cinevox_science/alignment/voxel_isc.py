"""Intersubject correlation of held-out responses, in each subject's own voxels."""

from collections.abc import Iterable, Mapping

import numpy as np

from cinevox_science.alignment.common_space import CommonSpace, SubjectResponses
from cinevox_science.arrays import Array
from cinevox_science.geometry.space import gather_by_position
from cinevox_science.statistics.correlation import correlate_columns


def compute_aligned_voxel_isc(
    subjects: Mapping[str, SubjectResponses], space: CommonSpace, names: Iterable[str]
) -> dict[str, Array]:
    """Correlate each voxel of the subjects `names` with the other subjects' mean, rotated from the
    common space into that subject's voxels. A voxel that was not aligned is NaN."""
    transforms, isc = space.transforms, {}
    total = sum(transforms[name].to_common_space(s.test) for name, s in subjects.items())
    for name in names:
        transform, responses = transforms[name], subjects[name].test
        others = transform.to_subject_space(total - transform.to_common_space(responses))
        isc[name] = correlate_columns(responses, others)
    return isc


def compute_anatomical_voxel_isc(
    subjects: Mapping[str, SubjectResponses], names: Iterable[str]
) -> dict[str, Array]:
    """As `compute_aligned_voxel_isc`, with the others' mean at the same anatomical position."""
    positions = {name: s.positions for name, s in subjects.items() if s.positions is not None}
    union = np.unique(np.concatenate(list(positions.values())))
    total = np.zeros((len(next(iter(subjects.values())).test), len(union)), np.float32, "F")
    for name, subject in subjects.items():
        total[:, np.searchsorted(union, positions[name])] += np.nan_to_num(subject.test)
    isc = {}
    for name in names:
        responses = subjects[name].test
        others = gather_by_position(positions[name], union, total) - responses
        isc[name] = correlate_columns(responses, others)
    return isc
