"""Alignments and their subjects' transforms."""

import numpy as np

from cinevox_science.alignment.common_space import CommonSpace
from cinevox_science.alignment.transforms import RegionRotation, Transform
from cinevox_science.analyses.alignment import Alignment
from cinevox_services.schemas.analyses.alignment import AlignedSubject, AlignmentResult
from cinevox_services.schemas.options import Span
from cinevox_workers.context import TaskContext
from cinevox_workers.repositories.inputs import load_recording_infos, load_space, store_space


def store_aligned_subject(
    context: TaskContext, alignment: Alignment, subject: str, spans: list[Span]
) -> AlignedSubject:
    rotations = alignment.common_space.transforms[subject].rotations
    return AlignedSubject(
        regions=[
            (r.name, r.first_dimension, len(r.rotation), r.rotation.shape[1]) for r in rotations
        ],
        voxels=context.store_array(np.concatenate([r.voxel_indices for r in rotations])),
        rotations=context.store_array(np.concatenate([r.rotation.ravel() for r in rotations])),
        geometry=store_space(context, alignment.spaces[subject]),
        training_spans=spans,
    )


def load_alignment(context: TaskContext, id: str | None) -> Alignment | None:
    """Each subject's transform is loaded on first access."""
    if id is None:
        return None
    result = context.get_result(AlignmentResult, id)
    members, manifest = result.details.subjects, result.details.anchors

    class LazyTransforms(dict[str, Transform]):
        def __missing__(self, subject: str) -> Transform:
            return self.setdefault(subject, _load_transform(context, members[subject]))

    anchors = context.open_array(manifest).load() if manifest else None
    return Alignment(
        space_id=result.space_id,
        common_space=CommonSpace(LazyTransforms(), anchors, result.summary.pull),
        spaces={name: load_space(context, member.geometry) for name, member in members.items()},
        training=load_recording_infos(context, result.training_spans),
    )


def _load_transform(context: TaskContext, member: AlignedSubject) -> Transform:
    indices, values = (context.open_array(m).load() for m in (member.voxels, member.rotations))
    rotations = []
    for name, first_dimension, row_count, column_count in member.regions:
        rotation = values[: row_count * column_count].reshape(row_count, -1)
        rotations.append(RegionRotation(name, indices[:row_count], first_dimension, rotation))
        indices, values = indices[row_count:], values[rotation.size :]
    return Transform(rotations, member.geometry["space"]["voxels"])
